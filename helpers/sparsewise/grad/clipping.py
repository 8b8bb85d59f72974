"""torch's two gradient clips, for any mix of sparse, dense and sharded gradients."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from sparsewise._torch import holds_data, never_compiled
from sparsewise.backends import backend_for
from sparsewise.grad.ownership import as_list, coalesce_grads_
from sparsewise.table.shard import Shard, shard_of


class _Gradients:
    """The stored numbers of each gradient, with duplicates summed, sorted by which ranks hold them."""

    def __init__(self, parameters: Tensor | Iterable[Tensor]) -> None:
        listed = as_list(parameters)
        if not listed and isinstance(parameters, GeneratorType):
            warnings.warn(
                "Nothing to clip: the generator is used up. Pass a new one, or a list.", stacklevel=5
            )
        self.whole: list[Tensor] = []
        self.of_shards: list[Tensor] = []
        self.by_mesh: defaultdict[Any, list[Any]] = defaultdict(list)  # DTensors, as FSDP2 makes them
        self.shard: Shard | None = None  # any one can speak for all
        self.has_unstored_zeros = False
        for parameter in listed:
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse:
                coalesce_grads_(parameter)
                self._add_sparse(parameter.grad, shard_of(parameter))
            elif hasattr(gradient, "device_mesh"):
                self.by_mesh[gradient.device_mesh].append(gradient)
            else:
                self.whole.append(gradient)

    def _add_sparse(self, gradient: Any, shard: Shard | None) -> None:
        values = gradient._values()
        self.has_unstored_zeros |= values.numel() < gradient.numel()
        if shard is not None:
            self.shard = shard
            self.of_shards.append(values)
        else:  # torch has no infinity norm of an empty tensor
            self.whole.append(values if values.numel() else values.new_zeros(1))

    def norm(self, norm_type: float, foreach: bool | None) -> Tensor:
        """The same number on every rank."""
        norms = [get_total_norm(self.whole, norm_type, foreach=foreach)] if self.whole else []
        for gradients in self.by_mesh.values():
            norm: Any = get_total_norm(gradients, norm_type, foreach=foreach)
            norms.append(norm.full_tensor())
        if self.shard is not None:
            here = get_total_norm(self.of_shards, norm_type, foreach=foreach)
            norms.append(self.shard.joint_norm(here, norm_type))
        if norm_type < 0 and self.has_unstored_zeros:
            return torch.zeros_like(norms[0])
        return norms[0] if len(norms) == 1 else get_total_norm(norms, norm_type)

    def on_this_rank(self) -> list[list[Tensor]]:
        """In lists of one device and dtype, each of which torch can change with one launch."""
        local = [gradient.to_local() for gradients in self.by_mesh.values() for gradient in gradients]
        alike = defaultdict(list)
        for values in (*self.whole, *self.of_shards, *local):
            alike[values.device, values.dtype].append(values)
        return list(alike.values())


@never_compiled
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`; return the norm they had.

    With sharded tables or DTensors, the norm is that of the whole model, and every rank must call this.

    >>> table = torch.nn.Embedding(5, 1, sparse=True)
    >>> table(torch.tensor([2, 2, 2])).sum().backward()
    >>> clip_grad_norm_(table.parameters(), 1.0)
    tensor(3.)
    """
    gradients = _Gradients(parameters)
    norm = gradients.norm(float(norm_type), foreach)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"The gradients' norm is non-finite ({norm.item()}), so they cannot be clipped. "
            "Skip this step, or pass error_if_nonfinite=False to scale them anyway."
        )
    factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
    free_to_read = factor.is_cpu and holds_data(factor) and not backend_for(factor).ON_DEVICE
    if not (free_to_read and factor == 1):
        for alike in gradients.on_this_rank():
            torch._foreach_mul_(alike, factor.to(alike[0].device))
    return norm


@never_compiled
@torch.no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp each element of the summed gradients to ±`clip_value`. `foreach` cannot change the result."""
    if not clip_value >= 0:
        raise ValueError(f"clip_value is {clip_value}. It bounds a magnitude, so pass 0 or more.")
    for alike in _Gradients(parameters).on_this_rank():
        torch._foreach_clamp_min_(alike, -float(clip_value))
        torch._foreach_clamp_max_(alike, float(clip_value))
