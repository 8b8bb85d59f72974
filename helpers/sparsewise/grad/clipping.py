"""torch's two gradient clips, for any mix of sparse and dense gradients."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from types import GeneratorType

import torch
from torch import Tensor

from sparsewise._torch import holds_data
from sparsewise.backends import backend_for
from sparsewise.grad.ownership import as_list, coalesce_grads_


def _with_gradients(parameters: Tensor | Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each gradient and its stored numbers, with duplicates summed."""
    listed = as_list(parameters)
    if not listed and isinstance(parameters, GeneratorType):
        warnings.warn("Nothing to clip: the generator is used up. Pass a new one, or a list.", stacklevel=3)
    coalesce_grads_(listed)
    gradients = [gradient.detach() for parameter in listed if (gradient := parameter.grad) is not None]
    return [(gradient, gradient._values() if gradient.is_sparse else gradient) for gradient in gradients]


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`; return the norm they had.

    >>> table = torch.nn.Embedding(5, 1, sparse=True)
    >>> table(torch.tensor([2, 2, 2])).sum().backward()
    >>> clip_grad_norm_(table.parameters(), 1.0)
    tensor(3.)
    """
    gradients, norm_type = _with_gradients(parameters), float(norm_type)
    measured = [
        # The zeros that are not stored decide a negative norm, and the norm of an empty gradient.
        values.new_zeros(1)
        if values.numel() < gradient.numel() and (norm_type < 0 or not values.numel())
        else values
        for gradient, values in gradients
    ]
    norm = torch.nn.utils.get_total_norm(measured, norm_type, error_if_nonfinite, foreach)
    factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
    free_to_read = factor.is_cpu and holds_data(factor) and not backend_for(factor).ON_DEVICE
    if not (free_to_read and factor == 1):
        for _, values in gradients:
            values.mul_(factor.to(values.device))
    return norm


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp each element of the summed gradients to ±`clip_value`. `foreach` cannot change the result."""
    if not clip_value >= 0:
        raise ValueError(f"clip_value is {clip_value}. It bounds a magnitude, so pass 0 or more.")
    for _, values in _with_gradients(parameters):
        values.clamp_(-float(clip_value), float(clip_value))
