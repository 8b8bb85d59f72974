"""The backend for a GPU. A small step is bound by the host, so it makes few launches, and one wait at most."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends.formula import Formula
from sparsewise.backends.protocol import Arrays, Bags, Groups, out_of_range
from sparsewise.backends.triton import history, reading, stepping, summing
from sparsewise.backends.triton.hyperparameters import OnDevice

NAME, ON_DEVICE = "triton", True
INTERPRETED = not isinstance(summing.to_keys, triton.JITFunction)

_CHUNK = 16  # sorted ids that one lane sums
_PARTS_AT_ONCE = 32
_MOST_IDS, _MOST_ROWS = 2**30 - 1, 2**31 - 2
# Elements a program. No result depends on it, and the interpreter is far quicker with few large programs.
TILE = 1 << 17 if INTERPRETED else 1024


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any) -> None:
    if INTERPRETED:
        with np.errstate(all="ignore"):  # lanes that are masked out compute too
            kernel[grid](*arguments)
    elif device.index == torch.cuda.current_device():
        kernel[grid](*arguments)
    else:
        with torch.cuda.device(device):
            kernel[grid](*arguments)


def try_out(device: torch.device) -> None:
    """Raises if kernels cannot be built for the device."""
    if not (INTERPRETED or device.type == "cuda"):
        raise RuntimeError("it needs a GPU")
    _keys(torch.zeros(1, dtype=torch.int64, device=device), None, 1, -1)


@functools.cache
def _power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def _tiles(count: int, width: int, most_columns: int = 1024) -> tuple[tuple[int, int], int, int]:
    """The grid, and each program's rows and columns."""
    columns = min(_power_of_two(width), most_columns)
    lanes = max(1, TILE // columns)
    lanes = min(lanes, _power_of_two(count)) if INTERPRETED else lanes
    return (max(1, -(-count // lanes)), max(1, -(-width // columns))), lanes, columns


def _table(table: Arrays) -> tuple[Any, ...]:
    """The first arguments of each kernel that reads rows."""
    weight, mean, square, _, _, _, slots, step, backlog, seed, _, _ = table
    if backlog is None:
        return weight, mean, square, slots, step, None, None, None, 0, seed
    return weight, mean, square, slots, step, *backlog, backlog.history.shape[0] - 1, seed


def _keys(ids: Tensor, bounds: Tensor | None, row_count: int, padding: int) -> Tensor:
    count, bag_count = ids.numel(), 0 if bounds is None else bounds.numel() - 1
    if count > _MOST_IDS or row_count > _MOST_ROWS:
        raise ValueError(
            f"The GPU kernels take up to {_MOST_IDS:,} ids at once and {_MOST_ROWS:,} rows, not {count:,} and "
            f"{row_count:,}. Split the batch or the table, or set SPARSEWISE_KERNELS=torch."
        )
    keys = torch.empty(count, dtype=torch.int16 if row_count < 2**15 else torch.int32, device=ids.device)
    grid, lanes, _ = _tiles(count, 1)
    launch(summing.to_keys, grid, ids.device, ids, bounds, keys, count, row_count, padding, bag_count, lanes)
    return keys


def _group(
    ids: Tensor, bounds: Tensor | None, row_count: int, padding: int, learning: bool, wait: bool
) -> Groups | None:
    """Check the ids and, if `learning`, sort them. None if the bounds do not divide them into bags."""
    count, device = ids.numel(), ids.device
    if not count:
        return ids.new_empty(0), None, None, None, ids.new_empty(0, 0)
    keys = _keys(ids, bounds, row_count, padding)
    if learning:
        keys, order = keys.sort(stable=True)
        places = torch.empty(count, dtype=torch.int32, device=device)
        filler, (grid, lanes, _) = None if wait else places.new_empty(1), _tiles(count, 1)
        launch(summing.mark_runs, grid, device, keys, places, filler, count, row_count, padding, lanes)
        verdict = places.cumsum_(0)[-1]
    else:
        verdict = keys.min()
    if not wait:
        _torch.assert_without_waiting(verdict >= 0, "sparsewise: an id or an offset is out of range.")
        room = min(count, row_count)
    elif (room := int(verdict)) < 0:
        if ((ids < 0) | (ids >= row_count)).any():
            raise out_of_range(ids, row_count)
        return None
    # The last one is empty: its shape carries the number of rows that the sums will have.
    return (keys, order, places, filler, keys.new_empty(room, 0)) if learning else ()


def gather(table: Arrays, ids: Tensor, padding: int, learning: bool, wait: bool) -> tuple[Tensor, Groups]:
    ids, weight = ids.contiguous(), table.weight
    row_count, *row_shape = weight.shape
    groups = _group(ids, None, row_count, padding, learning, wait)
    output, count, width = weight.new_empty((*ids.shape, *row_shape)), ids.numel(), math.prod(row_shape)
    if count and width:
        grid, *tile = _tiles(count, width)
        launch(
            reading.gather, grid, weight.device, *_table(table), ids, output, count, row_count, width, *tile
        )
    return output, (*(groups or ()), None, None, None)


def pool(
    table: Arrays, ids: Tensor, bags: Bags, padding: int, learning: bool, wait: bool
) -> tuple[Tensor, Groups] | None:
    ids, bounds, weight = ids.contiguous(), bags.bounds.contiguous(), table.weight
    (row_count, width), count, bag_count = weight.shape, ids.numel(), bounds.numel() - 1
    if bag_count < 1 or (groups := _group(ids, bounds, row_count, padding, learning, wait)) is None:
        return None
    scales = None if bags.scales is None else bags.scales.contiguous()
    sources = ids.new_empty(count, dtype=torch.int32) if learning else None
    sizes = weight.new_empty(bag_count, dtype=torch.float32) if bags.mean else None
    output, (grid, *tile) = weight.new_empty(bag_count, width), _tiles(bag_count, width)
    launch(
        reading.pool, grid, weight.device, *_table(table), ids, bounds, scales, sources, sizes, output, count,
        row_count, padding, bag_count, width, *tile,
    )  # fmt: skip
    return output, (*groups, sources, scales, sizes)


def sum_groups(values: Tensor, shape: torch.Size, padding: int, groups: Groups) -> tuple[Tensor, Tensor]:
    # A saved-tensor hook may have repacked them.
    keys, order, places, filler, room, *bags = (
        each if each is None else each.contiguous() for each in groups
    )
    assert keys is not None and room is not None
    count, (row_count, *row_shape), device = keys.shape[0], shape, values.device
    rows = torch.empty(1, room.shape[0], dtype=torch.int64, device=device)
    sums, width, chunks = (
        values.new_empty(room.shape[0], *row_shape),
        math.prod(row_shape),
        -(-count // _CHUNK),
    )
    if room.shape[0]:
        parts = values.new_empty(2 * chunks, width, dtype=torch.float32)
        grid, *tile = _tiles(chunks, width, 256)
        launch(
            summing.sum_chunks, grid, device, keys, order, places, filler, *bags, values, parts, rows, sums, count,
            row_count, room.shape[0], width, _CHUNK, *tile,
        )  # fmt: skip
        if chunks > 1:
            columns = min(tile[1], 128)
            lanes = min(tile[0], max(1, TILE // (columns * _PARTS_AT_ONCE)))
            launch(
                summing.sum_long_runs, (-(-chunks // lanes), max(1, -(-width // columns))), device, keys, places,
                parts, sums, count, row_count, width, _CHUNK, lanes, _PARTS_AT_ONCE, columns,
            )  # fmt: skip
    _torch.marks(rows)["summed"] = True  # looking at them would be a wait
    return rows, sums


def sum_duplicates(
    ids: Tensor, values: Tensor, row_count: int, padding: int = -1, wait: bool = True
) -> tuple[Tensor, Tensor]:
    if values.shape[0] != ids.numel():
        raise ValueError(f"Values of shape {tuple(values.shape)} need one row for each of {ids.numel()} ids.")
    groups = _group(ids.contiguous(), None, row_count, padding, True, wait)
    return sum_groups(
        values, torch.Size((row_count, *values.shape[1:])), padding, (*(groups or ()), *[None] * 3)
    )


def is_summed(gradient: Tensor) -> bool:
    return "summed" in _torch.marks(gradient._indices())


def _update(table: Arrays, rows: Tensor | None, count: int, *step: Tensor | None) -> None:
    weight, row_count = table.weight, table.weight.shape[0]
    width = math.prod(weight.shape[1:])
    (programs, _), *tile = _tiles(count, width)
    extras = table.row_square, table.peak, table.velocity
    launch(
        stepping.update, (programs,), weight.device, *_table(table), *extras, rows, *(step or [None] * 4), count,
        row_count, width, *tile,
    )  # fmt: skip


def catch_up(table: Arrays, rows: Tensor) -> None:
    _update(table, rows.contiguous(), rows.numel())


def step(table: Arrays, rows: Tensor, gradient: Tensor, formula: Formula, skip: Tensor | None) -> None:
    assert table.step is not None
    device, backlog, rate = table.weight.device, table.backlog, None
    if isinstance(formula.lr, Tensor) and formula.lr.device == device:
        rate, formula = formula.lr, formula._replace(lr=0.0)
    kept = _torch.marks(table.step)
    known = kept.get("formula") or kept.setdefault("formula", OnDevice(device))
    known.send(formula)
    if backlog is not None:
        _update(table, None, table.weight.shape[0] // backlog.sweeps + 1)
    _, _, _, _, steps, _, *record, _ = _table(table)
    counting = known.numbers, rate, steps, *record, table.square is not None, 512 if INTERPRETED else 128
    skip = None if skip is None else skip.to(device)
    try:
        _update(table, rows.contiguous(), rows.numel(), gradient.contiguous(), known.numbers, rate, skip)
        launch(history.count_step, (1,), device, *counting)
    except BaseException:  # an interrupt may have come between the two
        launch(history.count_step, (1,), device, *counting)
        raise
