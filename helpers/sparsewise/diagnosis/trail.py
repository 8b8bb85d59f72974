"""Follows one parameter's gradient from its arrival to its use, and notes the faults on the way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparsewise.diagnosis import graph
from sparsewise.diagnosis.training import Training
from sparsewise.match_dense import is_matched, was_flushed
from sparsewise.table.shard import shard_of

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_GROWTH = 10  # stored rows per row of the table
_MANY_ROWS = 10_000
_HUGE_BYTES = 256 << 20  # below this, a dense lookup layer may be a fair choice
_FEW_USED = 0.1


def local(tensor: Tensor) -> Tensor:
    """This rank's part, if it is a DTensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def is_whole(parameter: Tensor) -> bool:
    return not hasattr(parameter, "to_local") and shard_of(parameter) is None


def numbers_in(gradient: Tensor) -> Tensor:
    if gradient.layout == torch.strided:
        return local(gradient.detach())
    return gradient.detach()._values() if gradient.is_sparse else gradient.detach().values()


def in_pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same few rows of each at a time, so that no temporary is as big as a table."""
    rows = 1 + (1 << 20) // max(1, tensors[0].shape[1:].numel())
    return zip(*(torch.atleast_1d(each.detach()).split(rows) for each in tensors), strict=True)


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
    return torch.cat([piece.any(1) for (piece,) in in_pieces(flat)]).nonzero()[:, 0]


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
    def __init__(self, parameter: Tensor, training: Training, everyone: Iterable[Trail]) -> None:
        self.parameter, self.training, self._everyone = parameter, training, everyone
        self.reached = self.ever_filled = self.ever_applied = False
        self.arriving = False  # while the parameter's hooks have the gradient
        self.backward_pass = 0  # the last one that reached it
        self.flushed: list[bool] = []  # for each step, whether a read of the whole matched table came first
        self._read_sparsely = False  # in the last loss that it was part of
        self._dense_readers: set[str] = set()  # the operations there that give it a dense gradient
        self._copies: dict[graph.Node, int] = {}  # how many steps it had taken when each was first seen
        self._restart()

    def _restart(self) -> None:
        self.pushed: list[Tensor] = []  # a table's rows that had a gradient before any hook saw it
        self._parts = 0  # backward passes summed in the present gradient
        self._used = False  # unscaled or stepped on
        self._applied_by: Optimizer | None = None  # since the last arrival
        self._faults: set[str] = set()  # they count only if this gradient is used, not cleared
        self._arrived: _Arrival | None = None

    def is_sparse(self) -> bool:
        gradient = self.parameter.grad
        return self._read_sparsely or (gradient is not None and gradient.is_sparse)

    def before_backward(self, readers: list[graph.Node]) -> None:
        if is_empty(self.parameter.grad):
            self._restart()
        self._look_for_tampering()
        if readers:
            self._read_sparsely = any(map(graph.gives_sparse, readers))
            self._dense_readers = {graph.operation(node) for node in readers if not graph.gives_sparse(node)}
        steps = len(self.flushed)
        for node in readers:
            if graph.operation(node) in graph.COPIES and self._copies.setdefault(node, steps) < steps:
                self.training.note("reads-a-copy", self.parameter)

    def before_arrival(self, gradient: Tensor | None) -> None:
        """FSDP2 sets a gradient by itself, and calls only `after_arrival`."""
        self.reached = self.arriving = True
        if gradient is not None and (gradient.sparse_dim() > 0 or self.parameter in self.training.tables):
            self.pushed.append(nonzero_rows(gradient))

    def after_arrival(self, backward_pass: int) -> None:
        gradient = self.parameter.grad
        if self._used:
            self._faults.add("missing-zero-grad")
        self._parts, self.backward_pass = self._parts + 1, backward_pass
        self._applied_by = self._arrived = None
        self.reached, self.arriving = True, False
        self.ever_filled = self.ever_filled or not is_empty(gradient)
        if gradient is not None and gradient.is_sparse:
            ids, values = gradient._indices(), numbers_in(gradient)
            self._arrived = _Arrival(ids, values, ids.clone(), values.clone())
        elif gradient is not None and gradient.layout == torch.strided and self._dense_readers:
            self._judge_dense(gradient)

    def _judge_dense(self, gradient: Tensor) -> None:
        """It is a fault where a sparse gradient was meant, or would pay."""
        parameter, tables, note = self.parameter, self.training.tables, self.training.note
        if self._read_sparsely or any(layer.sparse for layer in tables.get(parameter, [])):
            note("dense-gradient", parameter, operations=", ".join(sorted(self._dense_readers)))
        elif parameter.dim() > 1 and self._dense_readers <= graph.LOOKUPS | graph.INDEXING:
            used, rows = len(nonzero_rows(gradient)), len(parameter)
            if not 0 < used <= _FEW_USED * rows:
                return
            if self._dense_readers & graph.LOOKUPS and parameter.nbytes < _HUGE_BYTES:
                if sum(map(len, tables)) >= _MANY_ROWS:
                    note("dense-tables", parameter)
            elif rows >= _MANY_ROWS:
                note("mostly-zero-gradient", parameter, used=used, rows=rows)

    def _look_for_tampering(self) -> None:
        """Sharing memory does no harm until somebody writes to it, so compare with what arrived."""
        gradient, arrived = self.parameter.grad, self._arrived
        if arrived is None or gradient is None or not gradient.is_sparse:
            return
        if _overlap(arrived.ids, gradient._indices()) and _differs(arrived.ids, arrived.ids_then):
            self._faults.add("ids-overwritten")
        if _differs(arrived.values, arrived.values_then):
            for other in self._everyone:
                if other is not self and other._arrived and _overlap(arrived.values, other._arrived.values):
                    self._faults.add("shared-gradient")

    def before_use(self) -> None:
        self._look_for_tampering()
        self._used = True
        if not is_empty(self.parameter.grad):
            for code in self._faults:
                self.training.note(code, self.parameter)

    def before_step(self, optimizer: Optimizer, gradient: Tensor) -> None:
        parameter, note = self.parameter, self.training.note
        self.before_use()
        self.flushed.append(is_matched(parameter) and was_flushed(parameter))
        if is_empty(gradient):
            return
        if self._applied_by not in (None, optimizer) and self._parts:
            note("stepped-twice", parameter, optimizer)
        self._applied_by, self.reached, self.ever_applied = optimizer, True, True
        if gradient.is_sparse and self._parts > 1 and "missing-zero-grad" not in self._faults:
            stored, rows = gradient._nnz(), gradient.shape[: gradient.sparse_dim()].numel()
            if stored > _GROWTH * rows:
                note("gradient-grows", parameter, parts=self._parts, stored=stored, rows=rows)
