"""Sums a sparse gradient's duplicate ids."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends import backend_for, reference
from sparsewise.backends.protocol import Backend

# Whether each is coalesced, by the storage of its values: nothing else lasts when autograd stores a gradient.
_handed_over: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()


def as_gradient(
    rows: Tensor, values: Tensor, shape: torch.Size, coalesced: bool = True, *, hand_over: bool = False
) -> Tensor:
    """Of a backend's sums. With `hand_over`, the first parameter that it reaches takes it without a copy."""
    if hand_over:
        _handed_over[values.untyped_storage()] = coalesced
    return _torch.sparse_tensor(rows, values, shape, coalesced)


def claim(gradient: Tensor) -> bool:
    """Whether it was handed over, and so needs neither a sum nor a copy."""
    coalesced = _handed_over.pop(gradient._values().untyped_storage(), None)
    if coalesced is not None:
        gradient._coalesced_(coalesced)  # autograd drops the flag when it stores a gradient
    return coalesced is not None


def summed(ids: Tensor, values: Tensor, row_count: int, wait: bool) -> tuple[Tensor, Tensor]:
    values = values.contiguous()
    backend = backend_for(values) if _torch.is_plain(ids) else reference
    return backend.sum_duplicates(ids, values, row_count, -1, wait)


def summed_copy(gradient: Tensor, wait: bool) -> Tensor:
    if gradient.sparse_dim() != 1 or gradient.requires_grad:
        return gradient.clone().coalesce()
    rows, values = summed(gradient._indices(), gradient._values(), gradient.shape[0], wait)
    return as_gradient(rows, values, gradient.shape, wait)


def rows_and_values(
    gradient: Tensor, backend: Backend | None = None, wait: bool = True
) -> tuple[Tensor, Tensor]:
    """Any sparse COO gradient as a backend's sums, with its ids checked."""
    indices, values = gradient._indices(), gradient._values()
    if gradient.sparse_dim() == 1:
        if _torch.is_plain(values) and (backend or backend_for(values)).is_summed(gradient, indices):
            return indices, values
        return summed(indices, values, gradient.shape[0], wait)
    rows, places = indices[0].unique(return_inverse=True)
    reference.check_ids(rows, gradient.shape[0])
    filled = values.new_zeros(len(rows), *gradient.shape[1:])
    return rows[None], filled.index_put_((places, *indices[1:]), values, accumulate=True)
