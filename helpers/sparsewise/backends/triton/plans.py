"""The launches behind each call. A small step is bound by the host, so it makes few, and one wait at most."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends.formula import Formula
from sparsewise.backends.protocol import Arrays, Bags, Groups, out_of_range
from sparsewise.backends.triton import grouping, history, launching, reading, stepping, summing
from sparsewise.backends.triton.hyperparameters import as_numbers

FEW_IDS = 1024  # one program sorts up to this many
summed: weakref.WeakSet[Any] = weakref.WeakSet()  # the memory of the rows that `sum_groups` gave


class Form(NamedTuple):
    """What a compiled kernel assumes of a table."""

    device: torch.device
    dtype: torch.dtype
    width: int
    aligned: bool = True  # to 16 bytes, which allows wider loads
    moments: tuple[str, ...] = ()
    lags: bool = False


class Kind(NamedTuple):
    """All that decides which variants of the kernels a call launches."""

    call: str
    table: Form
    # Of a lookup's ids, keys, bounds and scales, or of a step's rows, gradient, rate and skip.
    dtypes: tuple[Any, ...]
    learning: bool = False
    mean: bool = False


def _rows_of(table: Arrays, stepped: bool = False) -> tuple[Any, ...]:
    """The first arguments of each kernel that reads rows."""
    if (backlog := table.backlog) is None and not stepped:
        return table.weight, None, None, None, None, None, None, None, 0, 0, 0, 0
    lag = (None, None, None, 0) if backlog is None else (*backlog, backlog.history.shape[0] - 1)
    noise = table.seed, table.first_row, table.row_step
    return table.weight, table.mean, table.square, table.slots, table.step, *lag, *noise


class Plan:
    """A backend for one kind of call. Each kernel is compiled at its first launch."""

    def __init__(self, kind: Kind) -> None:
        self.kind, (device, _, width, *_), scale = kind, kind.table, launching.TILE_SCALE

        def tiled(kernel: Any, elements: int, most_columns: int) -> launching.Launcher:
            columns = min(triton.next_power_of_2(width or 1), most_columns)
            blocks = 1 if kernel is stepping.update else max(1, -(-width // columns))  # it walks whole rows
            lanes = scale * max(1, elements // max(columns, 4))
            return launching.Launcher(kernel, device, blocks, width=width, lanes=lanes, columns=columns)

        self._group_few = launching.Launcher(grouping.group_few, device, lanes=FEW_IDS)
        self._to_keys = launching.Launcher(grouping.to_keys, device, lanes=1024 * scale)
        self._mark_runs = launching.Launcher(grouping.mark_runs, device, lanes=1024 * scale)
        self._count_step = launching.Launcher(history.count_step, device, lanes=min(128 * scale, 512))
        self._gather = tiled(reading.gather, 1024, 1024)
        self._pool = tiled(reading.pool, 128 if kind.table.lags else 512, 128)
        self._sum_chunks = tiled(summing.sum_chunks, 512, 256)
        self._sum_long_runs = tiled(summing.sum_long_runs, 64, 128)
        self._update, self._catch_up = tiled(stepping.update, 1024, 1024), tiled(stepping.update, 1024, 1024)

    def note(self, ids: Tensor, bounds: Tensor | None, row_count: int, padding: int) -> Tensor:
        """The notes that `grouping` describes if it is learning, or else just the keys."""
        count, bag_count = ids.numel(), 0 if bounds is None else bounds.numel() - 1
        if self.kind.learning:
            notes = ids.new_empty(3 * count + 1, dtype=torch.int32)
            if count <= FEW_IDS:
                self._group_few(count, ids, bounds, notes, count, row_count, padding, bag_count)
                return notes
        keys = ids.new_empty(count, dtype=self.kind.dtypes[1])
        self._to_keys(count, ids, bounds, keys, count, row_count, padding, bag_count)
        if not self.kind.learning:
            return keys
        self._mark_runs(count, *keys.sort(stable=True), notes, count, row_count, padding)
        notes[-count:].cumsum_(0)
        return notes

    def groups(self, notes: Tensor, ids: Tensor, row_count: int, wait: bool) -> Groups | None:
        """Hear the verdict on the ids. None if they are sound, but the bounds do not divide them into bags."""
        if room := min(ids.numel(), row_count or 1):
            verdict = notes[-1] if self.kind.learning else notes.min()
            if not wait:
                _torch.assert_without_waiting(verdict >= 0, "sparsewise: an id or an offset is out of range.")
            elif (room := int(verdict.item())) < 0:
                if ((ids < 0) | (ids >= row_count)).any():
                    raise out_of_range(ids, row_count)
                return None
        # The second is empty: its shape carries the number of rows that the sums will have.
        return (notes, notes.new_empty(room, 0)) if self.kind.learning else ()

    def gather(self, table: Arrays, ids: Tensor, padding: int, learning: bool, wait: bool) -> Any:
        (row_count, *row_shape), ids, count = table.weight.shape, ids.contiguous(), ids.numel()
        notes = self.note(ids, None, row_count, padding)
        output = table.weight.new_empty((*ids.shape, *row_shape))
        self._gather(count, *_rows_of(table), ids, output, count, row_count)
        return output, self.groups(notes, ids, row_count, wait)  # the wait comes after every launch

    def pool(self, table: Arrays, ids: Tensor, bags: Bags, padding: int, learning: bool, wait: bool) -> Any:
        ids, bounds = ids.contiguous(), bags.bounds.contiguous()
        scales = None if bags.scales is None else bags.scales.contiguous()
        if learning and scales is not None and scales is bags.scales:
            scales = scales.clone()  # the caller may refill its own before the backward pass
        (row_count, width), count, bag_count = table.weight.shape, ids.numel(), bounds.numel() - 1
        sources = ids.new_empty(count, dtype=torch.int32) if learning else None
        sizes = ids.new_empty(bag_count, dtype=torch.float32) if bags.mean else None
        notes, output = self.note(ids, bounds, row_count, padding), table.weight.new_empty((bag_count, width))
        batch = ids, bounds, sources, scales, sizes
        self._pool(bag_count, *_rows_of(table), *batch, output, count, row_count, padding, bag_count)
        groups = self.groups(notes, ids, row_count, wait)
        return None if groups is None else (output, (*groups, sources, scales, sizes))

    def sum_duplicates(self, ids: Tensor, values: Tensor, row_count: int, padding: int, wait: bool) -> Any:
        groups = self.groups(self.note(ids.contiguous(), None, row_count, padding), ids, row_count, wait)
        return sum_groups(values, torch.Size((row_count, *values.shape[1:])), padding, groups)

    def catch_up(self, table: Arrays, rows: Tensor) -> None:
        count, row_count = rows.numel(), table.weight.shape[0]
        self._catch_up(count, *_rows_of(table), rows.contiguous(), count, row_count, *_NO_STEP)

    def step(
        self, table: Arrays, rows: Tensor, gradient: Tensor, formula: Formula, skip: Tensor | None
    ) -> None:
        rate = formula.lr if self.kind.dtypes[2] else None
        how = as_numbers(formula if rate is None else formula._replace(lr=0.0)), rate, skip
        count, row_count, first = rows.numel(), table.weight.shape[0], _rows_of(table, stepped=True)
        if table.backlog is not None:  # the kernel reads the clock, to see whose turn it is
            due = row_count // table.backlog.sweeps + 1
            self._catch_up(due, *first, None, due, row_count, *_NO_STEP)
        moments = table.row_square, table.peak, table.velocity
        self._update(count, *first, rows.contiguous(), count, row_count, *moments, gradient, *how)
        _, _, squares, _, steps, _, entries, clock, ring, *_ = first
        self._count_step(self._count_step.lanes, squares, steps, entries, clock, ring, *how)


_NO_STEP = (None,) * 7


@functools.cache
def _summer(device: torch.device, dtype: torch.dtype, width: int, *bag_dtypes: Any) -> Plan:
    return Plan(Kind("sum_groups", Form(device, dtype, width), bag_dtypes))


def sum_groups(values: Tensor, shape: torch.Size, padding: int, groups: Any) -> tuple[Tensor, Tensor]:
    """Its kernels are checked with the lookup's."""
    notes, bags = groups[0], groups[2:]
    count, room, row_shape = notes.numel() // 3, groups[1].shape[0], shape[1:]
    rows, sums = notes.new_empty(1, room, dtype=torch.int64), values.new_empty(room, *row_shape)
    if room:
        values = values.clone() if values.data_ptr() % 16 else values  # too rare for kernels of its own
        chunks, width = -(-count // summing.CHUNK.value), row_shape.numel()
        plan = _summer(values.device, values.dtype, width, *[getattr(each, "dtype", None) for each in bags])
        parts = notes.new_empty(2 * chunks * width, dtype=torch.float32)
        plan._sum_chunks(
            chunks, notes, *(bags or [None] * 3), values, parts, rows, sums, count, shape[0], room
        )
        if chunks > 1:
            plan._sum_long_runs(chunks, notes, parts, sums, count, shape[0])
    summed.add(rows.untyped_storage())
    return rows, sums
