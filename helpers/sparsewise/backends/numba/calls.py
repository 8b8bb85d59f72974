"""The backend for a CPU.

On a small batch this file's Python costs as much as the kernels, so it makes few calls, and passes tensors by
address. Each is contiguous, on the CPU, of the dtype that its kernel assumes, and held in a variable meanwhile.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsewise.backends.formula import Formula, arithmetic_dtype
from sparsewise.backends.numba import grouping, reading, stepping, summing
from sparsewise.backends.numba.buffers import allocate
from sparsewise.backends.numba.threads import OPENMP, allowed
from sparsewise.backends.protocol import Arrays, Bags, Groups, out_of_range

NAME, ON_DEVICE = "numba", False

# How each dtype is stored, and computed with. numba has no 16-bit floats, so they travel as integers.
_DTYPES = {
    torch.float32: (np.dtype(np.float32), np.dtype(np.float32)),
    torch.float64: (np.dtype(np.float64), np.dtype(np.float64)),
    torch.bfloat16: (np.dtype(np.uint16), np.dtype(np.float32)),
    torch.float16: (np.dtype(np.int16), np.dtype(np.float32)),
}
_NO_BACKLOG = None, None, 0, None
_NO_STEP = tuple(Formula(0.0))


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _ids(ids: Tensor) -> Tensor:
    if not ids.is_cpu:
        raise RuntimeError(
            f"The ids are on {ids.device} and the table is on the CPU. Move them to one device."
        )
    return ids if ids.dtype is torch.int64 and ids.is_contiguous() else ids.long().contiguous()


def _addresses(table: Arrays, shape: torch.Size) -> tuple[Any, ...]:
    """The fields of `table.Addresses`."""
    weight, mean, square, slots, step = table.weight, table.mean, table.square, table.slots, table.step
    behind: tuple[Any, ...] = _NO_BACKLOG
    if table.backlog is not None:
        last, history, clock = table.backlog
        behind = last.data_ptr(), history.data_ptr(), history.shape[0], clock.data_ptr()
    return (
        *_DTYPES[weight.dtype],
        shape[0],
        _width(shape),
        weight.data_ptr(),
        None if mean is None else mean.data_ptr(),
        None if square is None else square.data_ptr(),
        None if slots is None else slots.data_ptr(),
        *behind,
        0 if step is None else step.data_ptr(),
        table.seed,
        table.first_row,
        table.row_step,
    )


def _width(shape: tuple[int, ...]) -> int:
    return shape[1] if len(shape) == 2 else math.prod(shape[1:])


def is_summed(gradient: Tensor) -> bool:
    if not gradient.is_coalesced():
        return False
    ids, row_count = _ids(gradient._indices()), gradient.shape[0]
    outside, ascending = grouping.survey(ids.data_ptr(), ids.numel(), row_count)
    if outside:
        raise out_of_range(ids, row_count)
    return ascending


def _add_up(
    values: Tensor,
    row_shape: list[int] | tuple[int, ...],
    groups: Tensor,
    distinct: int,
    sources: int | None = None,
    scales: int | None = None,
) -> tuple[Tensor, Tensor]:
    dtype = values.dtype
    rows, sums = allocate((1, distinct), torch.int64), allocate((distinct, *row_shape), dtype)
    summing.add_up(
        OPENMP, allowed(), *_DTYPES[dtype], groups.data_ptr(), groups.shape[1], math.prod(row_shape),
        values.data_ptr(), sources, scales, rows.data_ptr(), sums.data_ptr(),
    )  # fmt: skip
    return rows, sums


def sum_duplicates(
    ids: Tensor, values: Tensor, row_count: int, padding: int = -1, wait: bool = True
) -> tuple[Tensor, Tensor]:
    ids, (count, *row_shape) = _ids(ids), values.shape
    if count != ids.numel():
        raise ValueError(f"Values of shape {tuple(values.shape)} need one row for each of {ids.numel()} ids.")
    groups = allocate(grouping.shape_of_groups(count), torch.int64)
    distinct = grouping.group(ids.data_ptr(), count, row_count, padding, groups.data_ptr())
    if distinct < 0:
        raise out_of_range(ids, row_count)
    return _add_up(values, row_shape, groups, distinct)


def sum_groups(values: Tensor, shape: torch.Size, padding: int, groups: Groups) -> tuple[Tensor, Tensor]:
    order, sources, scales = groups
    assert order is not None
    order = _ids(order)  # a saved-tensor hook may have repacked these
    distinct = grouping.count_distinct(order.data_ptr(), order.shape[1])
    if sources is None:
        return _add_up(values, shape[1:], order, distinct)
    sources = sources.int().contiguous()
    scales = None if scales is None else scales.to(arithmetic_dtype(values.dtype)).contiguous()
    return _add_up(values, shape[1:], order, distinct, sources.data_ptr(), _address(scales))


def gather(table: Arrays, ids: Tensor, padding: int, learning: bool, wait: bool) -> tuple[Tensor, Groups]:
    ids, shape = _ids(ids), table.weight.shape
    (row_count, *row_shape), count = shape, ids.numel()
    order = allocate(grouping.shape_of_groups(count), torch.int64) if learning else None
    output = allocate((*ids.shape, *row_shape), table.weight.dtype)
    if not reading.gather(
        OPENMP, allowed(), _addresses(table, shape), ids.data_ptr(), count, padding,
        0 if order is None else order.data_ptr(), output.data_ptr(),
    ):  # fmt: skip
        raise out_of_range(ids, row_count)
    return output, (order, None, None)


def pool(
    table: Arrays, ids: Tensor, bags: Bags, padding: int, learning: bool, wait: bool
) -> tuple[Tensor, Groups] | None:
    ids, bounds, shape, dtype = _ids(ids), _ids(bags.bounds), table.weight.shape, table.weight.dtype
    real, count, bag_count = arithmetic_dtype(dtype), ids.numel(), bounds.numel() - 1
    sources, shares = allocate((count,), torch.int32), allocate((count,), real) if bags.mean else None
    scales = shares if bags.scales is None else allocate((count,), real).copy_(bags.scales)
    if not reading.describe_bags(
        ids.data_ptr(), count, bounds.data_ptr(), bag_count + 1, padding, sources.data_ptr(), _address(shares),
        _DTYPES[real][1],
    ):  # fmt: skip
        return None
    order = allocate(grouping.shape_of_groups(count), torch.int64) if learning else None
    output = allocate((bag_count, shape[1]), dtype)
    if not reading.pool(
        OPENMP, allowed(), _addresses(table, shape), ids.data_ptr(), count, padding,
        0 if order is None else order.data_ptr(), output.data_ptr(), bag_count, bounds.data_ptr(), _address(scales),
    ):  # fmt: skip
        raise out_of_range(ids, shape[0])
    return output, (order, sources, scales)


def catch_up(table: Arrays, rows: Tensor) -> None:
    rows, addresses = _ids(rows), _addresses(table, table.weight.shape)
    stepping.update(OPENMP, allowed(), addresses, _NO_STEP, rows.data_ptr(), rows.numel(), *[None] * 5)


def step(table: Arrays, rows: Tensor, gradient: Tensor, formula: Formula, skip: Tensor | None) -> None:
    if skip is not None and skip.item():
        return
    row_square, peak, velocity = table.row_square, table.peak, table.velocity
    if table.backlog is not None and (due := table.backlog.due()) is not None:
        catch_up(table, due)
    rows, gradient = _ids(rows), gradient.contiguous()
    stepping.update(
        OPENMP,
        allowed(),
        _addresses(table, table.weight.shape),
        tuple(map(float, formula)),
        rows.data_ptr(),
        rows.numel(),
        gradient.data_ptr(),
        _DTYPES[gradient.dtype][0],
        None if row_square is None else row_square.data_ptr(),
        None if peak is None else peak.data_ptr(),
        None if velocity is None else velocity.data_ptr(),
    )
