"""The fused CPU kernels, behind the same functions as `reference`.

On a small batch this file's Python costs as much as the kernels, so it makes few calls into torch.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsewise.kernels.cpu import grouping, reading, stepping, summing
from sparsewise.kernels.cpu.arrays import allocate, borrow, working_space
from sparsewise.kernels.cpu.threads import OPENMP, split
from sparsewise.kernels.formula import Formula, Table, arithmetic_dtype, out_of_range

_APART = 32  # unused elements between threads' scratch rows, so that they share no cache line
_NO_GROUPS = np.empty((3, 0), np.int64)  # None would compile each lookup twice


class Bags(NamedTuple):
    bounds: np.ndarray
    sources: Tensor  # the bag of each id
    scales: Tensor | None


def _optional(tensor: Tensor | None) -> np.ndarray | None:
    return None if tensor is None else borrow(tensor)


def _ids(ids: Tensor) -> np.ndarray:
    if not ids.is_cpu:
        raise RuntimeError(
            f"The ids are on {ids.device} and the table is on the CPU. Move them to one device."
        )
    if ids.dtype == torch.int64 and ids.is_contiguous():
        return borrow(ids, (ids.numel(),))
    return ids.to(torch.int64, memory_format=torch.contiguous_format, copy=True).numpy().reshape(-1)


def _arrays(table: Table, row_count: int, width: int) -> tuple[Any, ...]:
    weight, mean, square, _, _, _, slots, backlog, noise_key = table
    behind: tuple[Any, ...] = (None, None, 0, 0)
    if backlog is not None:
        behind = (borrow(backlog.last), borrow(backlog.history), backlog.now, backlog.first_open)
    # The kernels find a moment's row by its width alone, so the count of rows need not be the moment's own.
    shape = row_count, width
    return (
        borrow(weight, shape),
        None if mean is None else borrow(mean, shape),
        None if square is None else borrow(square, shape),
        None if slots is None else borrow(slots),
        *behind,
        noise_key,
    )


def _real(dtype: torch.dtype) -> type:
    return np.float64 if dtype == torch.float64 else np.float32


def _team(rows: int, width: int, dtype: torch.dtype) -> tuple[int, int, int, np.ndarray]:
    """How every threaded kernel's arguments begin. Each part gets two scratch rows, `part` and `parts + part`."""
    threads, parts = split(rows * width)
    return OPENMP, threads, parts, np.empty((2 * parts, width + _APART), _real(dtype))


def _refuse(outside: int, batch: np.ndarray, row_count: int) -> None:
    if outside >= 0:
        raise out_of_range(batch[outside], row_count)


def are_distinct_rows(ids: Tensor, row_count: int) -> bool:
    outside, ascending = grouping.survey(batch := _ids(ids), row_count)
    _refuse(outside, batch, row_count)
    return ascending


def _add_up(
    values: Tensor, row_shape: tuple[int, ...], groups: Any, sources: Any = None, scales: Any = None
) -> tuple[Tensor, Tensor]:
    distinct, dtype, width = groups.item(1, -1), values.dtype, math.prod(row_shape)
    sums = allocate((distinct, *row_shape), dtype)
    addends = borrow(values, (values.numel() // max(width, 1), width))
    team = _team(groups.item(2, distinct), width, dtype)
    summing.add_up(*team, groups, addends, sources, scales, borrow(sums, (distinct, width)))
    return torch.from_numpy(groups[1:2, :distinct].copy()), sums


def sum_duplicates(ids: Tensor, values: Tensor, row_count: int, padding: int = -1) -> tuple[Tensor, Tensor]:
    batch, shape = _ids(ids), values.shape
    if shape[0] != len(batch):
        raise ValueError(f"Values of shape {tuple(shape)} need one row for each of {len(batch)} ids.")
    groups = working_space(grouping.shape_of_groups(len(batch)), torch.int64)
    _refuse(grouping.group(batch, row_count, padding, groups), batch, row_count)
    return _add_up(values, shape[1:], groups)


def room_for_groups(ids: Tensor) -> Tensor:
    """For `gather` or `pool` to sort the ids into, and `sum_groups` to read."""
    return torch.from_numpy(working_space(grouping.shape_of_groups(ids.numel()), torch.int64))


def sum_groups(
    values: Tensor,
    row_shape: tuple[int, ...],
    groups: Tensor,
    sources: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`sum_duplicates` of ids that are sorted already. With the `sources` of bags, `values` has a row a bag."""
    # A saved-tensor hook may have repacked them.
    packed = [None if tensor is None else tensor.contiguous() for tensor in (groups, sources, scales)]
    return _add_up(values, row_shape, *map(_optional, packed))


def gather(table: Table, ids: Tensor, groups: Tensor | None = None, padding: int = -1) -> Tensor:
    """With `groups`, it also sorts the ids other than `padding` into them."""
    batch, dtype, (row_count, *row_shape) = _ids(ids), table.weight.dtype, table.weight.shape
    count, width = len(batch), math.prod(row_shape)
    output = allocate((*ids.shape, *row_shape), dtype)
    outside = reading.gather(
        *_team(count, width, dtype),
        batch,
        _arrays(table, row_count, width),
        padding,
        _NO_GROUPS if groups is None else borrow(groups),
        borrow(output, (count, width)),
    )
    _refuse(outside, batch, row_count)
    return output


def describe_bags(
    ids: Tensor, bounds: Tensor, padding: int, mean: bool, weights: Tensor | None, like: Tensor
) -> Bags | None:
    """None if `bounds` does not divide `ids` into bags."""
    real, count = arithmetic_dtype(like.dtype), ids.numel()
    shares = allocate((count,), real) if mean else None
    scales = shares if weights is None else allocate((count,), real).copy_(weights)
    bags = Bags(_ids(bounds).copy(), allocate((count,), torch.int32), scales)
    valid = reading.describe_bags(_ids(ids), bags.bounds, padding, borrow(bags.sources), _optional(shares))
    return bags if valid else None


def pool(table: Table, ids: Tensor, bags: Bags, groups: Tensor | None, padding: int) -> Tensor:
    batch, dtype, (row_count, width) = _ids(ids), table.weight.dtype, table.weight.shape
    output = allocate((len(bags.bounds) - 1, width), dtype)
    matrix, team = borrow(output), _team(len(batch), width, dtype)
    outside = reading.pool(
        *team,
        batch,
        _arrays(table, row_count, width),
        padding,
        _NO_GROUPS if groups is None else borrow(groups),
        matrix,
        bags.bounds,
        _optional(bags.scales),
        np.empty(team[-1].shape, matrix.dtype),
    )
    _refuse(outside, batch, row_count)
    return output


def update(table: Table, rows: Tensor, gradient: Tensor | None, formula: Formula) -> None:
    """`rows` must have passed `are_distinct_rows`, and `gradient` must have the weight's dtype."""
    batch, dtype, (row_count, *row_shape) = _ids(rows), table.weight.dtype, table.weight.shape
    count, width = len(batch), math.prod(row_shape)
    gradient = None if gradient is None else gradient.contiguous()
    stepping.update(
        *_team(count, width, dtype),
        batch,
        None if gradient is None else borrow(gradient, (count, width)),
        np.array(tuple(formula), _real(dtype)),
        None if table.row_square is None else borrow(table.row_square, (row_count, 1)),
        None if table.peak is None else borrow(table.peak, (row_count, width)),
        None if table.velocity is None else borrow(table.velocity, (row_count, width)),
        *_arrays(table, row_count, width),
    )
    torch.autograd.graph.increment_version(table.weight)
