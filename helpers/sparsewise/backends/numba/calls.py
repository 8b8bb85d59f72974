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
from sparsewise.backends.numba.threads import OPENMP, allowed
from sparsewise.backends.pages import on_huge_pages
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
_NO_BAGS = 0, None, None
_NO_STEP = tuple(Formula(0.0))


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _ids(ids: Tensor) -> Tensor:
    if not ids.is_cpu:
        raise RuntimeError(
            f"The ids are on {ids.device} and the table is on the CPU. Move them to one device."
        )
    return ids if ids.dtype is torch.int64 and ids.is_contiguous() else ids.long().contiguous()


def _addresses(table: Arrays) -> tuple[Any, ...]:
    """The fields of `table.Addresses`."""
    weight, mean, square, slots, step = table.weight, table.mean, table.square, table.slots, table.step
    row_count, *row_shape = weight.shape
    behind: tuple[Any, ...] = _NO_BACKLOG
    if table.backlog is not None:
        last, history, clock = table.backlog
        behind = last.data_ptr(), history.data_ptr(), history.shape[0], clock.data_ptr()
    return (
        *_DTYPES[weight.dtype],
        row_count,
        math.prod(row_shape),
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


def is_summed(gradient: Tensor, ids: Tensor) -> bool:
    if not gradient.is_coalesced():
        return False
    ids, row_count = _ids(ids), gradient.shape[0]
    outside, ascending = grouping.survey(ids.data_ptr(), ids.numel(), row_count)
    if outside:
        raise out_of_range(ids, row_count)
    return ascending


def sum_duplicates(
    ids: Tensor, values: Tensor, row_count: int, padding: int = -1, wait: bool = True
) -> tuple[Tensor, Tensor]:
    ids, count = _ids(ids), ids.numel()
    if values.shape[0] != count:
        raise ValueError(f"Values of shape {tuple(values.shape)} need one row for each of {count} ids.")
    order = ids.new_empty(size=grouping.shape_of_groups(count))
    if not grouping.group(ids.data_ptr(), count, row_count, padding, order.data_ptr()):
        raise out_of_range(ids, row_count)
    return sum_groups(values, values.shape, padding, (order, None, None))


def sum_groups(values: Tensor, shape: torch.Size, padding: int, groups: Any) -> tuple[Tensor, Tensor]:
    (order, sources, scales), (_, *row_shape) = groups, shape
    groups_at, room = order.data_ptr(), order.shape[1]
    distinct = grouping.count_distinct(groups_at, room)
    rows, sums = order.new_empty(1, distinct), on_huge_pages(values.new_empty(distinct, *row_shape))
    summing.add_up(
        OPENMP, allowed(), *_DTYPES[values.dtype], groups_at, room, math.prod(row_shape), values.data_ptr(),
        _address(sources), _address(scales), rows.data_ptr(), sums.data_ptr(),
    )  # fmt: skip
    return rows, sums


def _read(
    table: Arrays, ids: Tensor, padding: int, learning: bool, output: Tensor, bags: Any
) -> Tensor | None:
    """Fill `output`, and give the ids' groups if `learning`."""
    count = ids.numel()
    order = ids.new_empty(size=grouping.shape_of_groups(count)) if learning else None
    if not reading.read(
        OPENMP, allowed(), _addresses(table), ids.data_ptr(), count, padding,
        0 if order is None else order.data_ptr(), on_huge_pages(output).data_ptr(), *bags,
    ):  # fmt: skip
        raise out_of_range(ids, len(table.weight))
    return order


def gather(table: Arrays, ids: Tensor, padding: int, learning: bool, wait: bool) -> tuple[Tensor, Groups]:
    ids, (_, *row_shape) = _ids(ids), table.weight.shape
    output = table.weight.new_empty(size=(*ids.shape, *row_shape))
    return output, (_read(table, ids, padding, learning, output, _NO_BAGS), None, None)


def pool(
    table: Arrays, ids: Tensor, bags: Bags, padding: int, learning: bool, wait: bool
) -> tuple[Tensor, Groups] | None:
    ids, bounds, real = _ids(ids), _ids(bags.bounds), arithmetic_dtype(table.weight.dtype)
    count, bag_count = ids.numel(), bounds.numel() - 1
    sources = ids.new_empty(count, dtype=torch.int32)
    shares = ids.new_empty(count, dtype=real) if bags.mean else None
    scales = shares if bags.scales is None else ids.new_empty(count, dtype=real).copy_(bags.scales)
    if not reading.describe_bags(
        ids.data_ptr(), count, bounds.data_ptr(), bag_count + 1, padding, sources.data_ptr(), _address(shares),
        _DTYPES[real][1],
    ):  # fmt: skip
        return None
    output = table.weight.new_empty(bag_count, table.weight.shape[1])
    order = _read(table, ids, padding, learning, output, (bag_count, bounds.data_ptr(), _address(scales)))
    return output, (order, sources, scales)


def catch_up(table: Arrays, rows: Tensor) -> None:
    rows, addresses = _ids(rows), _addresses(table)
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
        _addresses(table),
        tuple(map(float, formula)),
        rows.data_ptr(),
        rows.numel(),
        gradient.data_ptr(),
        _DTYPES[gradient.dtype][0],
        None if row_square is None else row_square.data_ptr(),
        None if peak is None else peak.data_ptr(),
        None if velocity is None else velocity.data_ptr(),
    )
