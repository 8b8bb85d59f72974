"""Gives each parameter a sparse gradient of its own, with one stored row per distinct id.

torch's sparse gradients share memory with each other and with the batch's ids, and hold duplicates. By the
time of `step()`, GradScaler and DDP have already worked on them, so they are mended as they arrive.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparsewise.eager import never_compiled
from sparsewise.kernels import kernels_for
from sparsewise.kernels.formula import LOW_PRECISION

_unshared: set[weakref.ref[torch.UntypedStorage]] = set()  # faster than a WeakSet


def as_gradient(indices: Tensor, values: Tensor, shape: torch.Size, *, hand_over: bool = False) -> Tensor:
    """A coalesced tensor of ascending, distinct `indices`. With `hand_over`, the hook will not copy it."""
    if hand_over:
        _unshared.add(weakref.ref(values.untyped_storage(), _unshared.discard))
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, is_coalesced=True, check_invariants=False
    )


def _summed_copy(gradient: Tensor) -> Tensor:
    if gradient.sparse_dim() != 1 or gradient.requires_grad:
        return gradient.clone().coalesce()
    values, shape = gradient._values().contiguous(), gradient.shape
    rows, sums = kernels_for(values).sum_duplicates(gradient._indices(), values, shape[0])
    return as_gradient(rows, sums, shape)


@never_compiled  # a compiled training step would trace the kernels
def _take_over(parameter: Tensor) -> None:
    gradient = parameter.grad
    if gradient is None or not gradient.is_sparse:
        return
    if _unshared and (storage := weakref.ref(gradient._values().untyped_storage())) in _unshared:
        _unshared.discard(storage)
        gradient._coalesced_(True)  # autograd drops the flag when it stores a gradient
    else:
        parameter.grad = _summed_copy(gradient)
    if gradient.dtype in LOW_PRECISION and gradient.is_cpu:
        GradientGuard._by_parameter[id(parameter)].accumulate_for_torch()


@never_compiled
def _join(parameter: Tensor, arriving: tuple[Tensor | None]) -> tuple[Tensor] | None:
    held, (new,) = parameter.grad, arriving
    if held is None or new is None or not (held.is_sparse and new.is_sparse):
        return None
    parameter.grad = None
    return ((held.float() + new.float()).coalesce().to(held.dtype),)


class GradientGuard:
    """Keeps the hook on a parameter for as long as some optimizer holds the guard."""

    _by_parameter: ClassVar[weakref.WeakValueDictionary[int, GradientGuard]] = weakref.WeakValueDictionary()

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        trainable = parameter.requires_grad
        parameter.requires_grad_(True)  # a frozen parameter takes no hook, but may be unfrozen later
        weakref.finalize(self, parameter.register_post_accumulate_grad_hook(_take_over).remove)
        parameter.requires_grad_(trainable)
        self.accumulator: Any = None

    def accumulate_for_torch(self) -> None:
        """torch lacks some CPU kernels to add two 16-bit sparse tensors, so join them before it tries."""
        node = torch.autograd.graph.get_gradient_edge(self.parameter).node
        if node is not self.accumulator:
            self.accumulator = node  # the hook lives only as long as its node
            weakref.finalize(self, node.register_prehook(partial(_join, self.parameter)).remove)

    @classmethod
    def on(cls, parameters: Iterable[Tensor]) -> list[GradientGuard]:
        return [
            cls._by_parameter.get(id(parameter))
            or cls._by_parameter.setdefault(id(parameter), cls(parameter))
            for parameter in parameters
            if parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex())
        ]


def as_list(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


@never_compiled
def coalesce_grads_(parameters: Tensor | Iterable[Tensor]) -> None:
    """Replace each sparse gradient by a coalesced one that shares no memory. Dense ones stay as they are.

    >>> table = torch.nn.Embedding(5, 1, sparse=True)
    >>> table(torch.tensor([3, 1, 3])).sum().backward()
    >>> coalesce_grads_(table.parameters())
    >>> table.weight.grad.indices().tolist(), table.weight.grad.values().tolist()
    ([[1, 3]], [[1.0], [2.0]])
    """
    for parameter in as_list(parameters):
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse:
            guarded = id(parameter) in GradientGuard._by_parameter
            if not (guarded and gradient.is_coalesced()):
                parameter.grad = _summed_copy(gradient)


def rows_and_values(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Any sparse COO gradient's ascending, distinct rows, of shape (1, n) and in range, and their values."""
    indices, values = gradient._indices(), gradient._values()
    if gradient.sparse_dim() == 1:
        values = values.contiguous()
        kernels = kernels_for(values)
        if gradient.is_coalesced() and kernels.are_distinct_rows(indices, gradient.shape[0]):
            return indices, values
        return kernels.sum_duplicates(indices, values, gradient.shape[0])
    rows, places = indices[0].unique(return_inverse=True)
    kernels_for(values).are_distinct_rows(rows, gradient.shape[0])
    filled = values.new_zeros(len(rows), *gradient.shape[1:])
    return rows[None], filled.index_put_((places, *indices[1:]), values, accumulate=True)
