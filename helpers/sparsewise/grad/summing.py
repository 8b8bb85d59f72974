"""Sums a sparse gradient's duplicate ids."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends import backend_for, reference
from sparsewise.backends.protocol import Backend


def may_wait(parameter: Tensor, backend: Backend) -> bool:
    """False while a capturable optimizer holds it, if the backend can do without waiting."""
    if not backend.ON_DEVICE:
        return True
    optimizer = _torch.marks(parameter).get("capturable")
    return optimizer is None or optimizer() is None


def as_gradient(
    indices: Tensor, values: Tensor, shape: torch.Size, coalesced: bool = True, *, hand_over: bool = False
) -> Tensor:
    """Of a backend's sums. With `hand_over`, the parameter's hook will not copy it."""
    if hand_over:
        _torch.marks(values)["handed over"] = coalesced
    return _torch.sparse_tensor(indices, values, shape, coalesced)


def summed_copy(parameter: Tensor, gradient: Tensor) -> Tensor:
    if gradient.sparse_dim() != 1 or gradient.requires_grad:
        return gradient.clone().coalesce()
    values, shape = gradient._values().contiguous(), gradient.shape
    wait = may_wait(parameter, backend := backend_for(values))
    return as_gradient(*backend.sum_duplicates(gradient._indices(), values, shape[0], -1, wait), shape, wait)


def rows_and_values(
    gradient: Tensor, backend: Backend | None = None, wait: bool = True
) -> tuple[Tensor, Tensor]:
    """Any sparse COO gradient as a backend's sums, with its ids checked."""
    indices, values = gradient._indices(), gradient._values()
    if gradient.sparse_dim() == 1:
        if (backend or backend_for(values)).is_summed(gradient):
            return indices, values
        values = values.contiguous()
        return backend_for(values).sum_duplicates(indices, values, gradient.shape[0], -1, wait)
    rows, places = indices[0].unique(return_inverse=True)
    reference.check_ids(rows, gradient.shape[0])
    filled = values.new_zeros(len(rows), *gradient.shape[1:])
    return rows[None], filled.index_put_((places, *indices[1:]), values, accumulate=True)
