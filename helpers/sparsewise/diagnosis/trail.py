"""Follows one parameter's gradient from its arrival to its use."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsewise.table.shard import shard_of

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def local(tensor: Tensor) -> Tensor:
    """This rank's part, if it is a DTensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def is_whole(parameter: Tensor) -> bool:
    return not hasattr(parameter, "to_local") and shard_of(parameter) is None


def numbers_in(gradient: Tensor) -> Tensor:
    if gradient.layout == torch.strided:
        return local(gradient.detach())
    return gradient.detach()._values() if gradient.is_sparse else gradient.detach().values()


def is_empty(gradient: Tensor | None) -> bool:
    return gradient is None or not numbers_in(gradient).count_nonzero()


def is_finite(tensor: Tensor) -> bool:
    """Without a temporary of the tensor's size."""
    numbers = numbers_in(tensor)
    numbers = torch.view_as_real(numbers.resolve_conj()) if numbers.is_complex() else numbers
    if not numbers.numel() or numbers.dtype not in _FLOATS:
        return True
    return bool(numbers.amin().isfinite() and numbers.amax().isfinite())


def nonzero_rows(gradient: Tensor) -> Tensor:
    if gradient.is_sparse:
        gradient = gradient.detach().coalesce()
        return gradient._indices()[0][nonzero_rows(gradient._values())].unique()
    gradient = numbers_in(gradient)
    flat = gradient.reshape(len(gradient), gradient.shape[1:].numel())
    return torch.cat([piece.any(1) for piece in flat.split(1 << 14)]).nonzero()[:, 0]


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Slices of one buffer, as after `torch.cat`, lie side by side or interleaved but start apart."""
    return first.device == second.device and first.numel() > 0 and first.data_ptr() == second.data_ptr()


def _differs(now: Tensor, before: Tensor) -> bool:
    return now.shape == before.shape and not bool(((now == before) | before.isnan()).all())


class _Arrival(NamedTuple):
    ids: Tensor
    values: Tensor
    ids_then: Tensor
    values_then: Tensor


class Trail:
    def __init__(self, parameter: Tensor, in_lookup_layer: bool) -> None:
        self.parameter, self.in_lookup_layer = parameter, in_lookup_layer
        self.reached = self.ever_filled = self.ever_applied = False
        self.arriving = False  # while the parameter's hooks have the gradient
        self.backward_pass = 0  # the last one that reached it
        self.readers: set[tuple[str, bool]] = set()  # the operations in that pass, and whether each is sparse
        self._restart()

    def _restart(self) -> None:
        self.parts = 0  # backward passes summed in the present gradient
        self.used = False  # unscaled or stepped on
        self.applied_by: object = None  # the optimizer that stepped on it since the last arrival
        self.faults: set[str] = set()  # they count only if this gradient is used, not cleared
        self.pushed: list[Tensor] = []  # a table's rows that had a gradient before any hook saw it
        self._arrived: _Arrival | None = None

    def is_sparse(self) -> bool:
        gradient = self.parameter.grad
        return any(sparse for _, sparse in self.readers) or (gradient is not None and gradient.is_sparse)

    def before_backward(self, everyone: Iterable[Trail]) -> None:
        if is_empty(self.parameter.grad):
            self._restart()
        else:
            self.look_for_tampering(everyone)

    def before_arrival(self, gradient: Tensor | None) -> None:
        """FSDP2 sets a gradient by itself, and calls only `after_arrival`."""
        self.reached = self.arriving = True
        if gradient is not None and (gradient.sparse_dim() > 0 or self.in_lookup_layer):
            self.pushed.append(nonzero_rows(gradient))

    def after_arrival(self, backward_pass: int) -> None:
        gradient = self.parameter.grad
        if self.used:
            self.faults.add("missing-zero-grad")
        self.parts, self.backward_pass = self.parts + 1, backward_pass
        self.applied_by = self._arrived = None
        self.reached, self.arriving = True, False
        self.ever_filled = self.ever_filled or not is_empty(gradient)
        if gradient is not None and gradient.is_sparse:
            ids, values = gradient._indices(), numbers_in(gradient)
            self._arrived = _Arrival(ids, values, ids.clone(), values.clone())

    def look_for_tampering(self, everyone: Iterable[Trail]) -> None:
        """Sharing memory does no harm until somebody writes to it, so compare with what arrived."""
        gradient, arrived = self.parameter.grad, self._arrived
        if arrived is None or gradient is None or not gradient.is_sparse:
            return
        if _overlap(arrived.ids, gradient._indices()) and _differs(arrived.ids, arrived.ids_then):
            self.faults.add("ids-overwritten")
        if _differs(arrived.values, arrived.values_then):
            for other in everyone:
                if other is not self and other._arrived and _overlap(arrived.values, other._arrived.values):
                    self.faults.add("shared-gradient")
