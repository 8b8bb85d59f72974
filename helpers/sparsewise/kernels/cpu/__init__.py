"""The fused CPU kernels, behind the same functions as `reference`.

On a small batch this file's Python costs as much as the kernels, so it makes few calls, and passes tensors by
address. Each is contiguous, on the CPU, of the dtype that its kernel assumes, and held in a variable meanwhile.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsewise.kernels.cpu import grouping, reading, stepping, summing
from sparsewise.kernels.cpu.buffers import allocate
from sparsewise.kernels.cpu.threads import OPENMP, allowed
from sparsewise.kernels.formula import Formula, Table, arithmetic_dtype, out_of_range

# How each dtype is stored, and computed with. numba has no 16-bit floats, so they travel as integers.
_DTYPES = {
    torch.float32: (np.dtype(np.float32), np.dtype(np.float32)),
    torch.float64: (np.dtype(np.float64), np.dtype(np.float64)),
    torch.bfloat16: (np.dtype(np.uint16), np.dtype(np.float32)),
    torch.float16: (np.dtype(np.int16), np.dtype(np.float32)),
}
_NO_BACKLOG = None, None, 0, 0, 0


class Bags(NamedTuple):
    bounds: Tensor
    sources: Tensor  # the bag of each id
    scales: Tensor | None


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _ids(ids: Tensor) -> Tensor:
    if not ids.is_cpu:
        raise RuntimeError(
            f"The ids are on {ids.device} and the table is on the CPU. Move them to one device."
        )
    return ids if ids.dtype is torch.int64 and ids.is_contiguous() else ids.long().contiguous()


def _addresses(table: Table, shape: torch.Size) -> tuple[Any, ...]:
    """The arguments of `table_at`."""
    weight, mean, square, _, _, _, slots, backlog, noise_key = table
    behind: tuple[Any, ...] = _NO_BACKLOG
    if backlog is not None:
        last, history, now, first_open, _, _ = backlog
        behind = last.data_ptr(), history.data_ptr(), history.shape[0], now, first_open
    return (
        *_DTYPES[weight.dtype],
        shape[0],
        _width(shape),
        weight.data_ptr(),
        None if mean is None else mean.data_ptr(),
        None if square is None else square.data_ptr(),
        None if slots is None else slots.data_ptr(),
        *behind,
        noise_key,
    )


def _width(shape: tuple[int, ...]) -> int:
    return shape[1] if len(shape) == 2 else math.prod(shape[1:])


def _refusal(ids: Tensor, row_count: int) -> IndexError:
    return out_of_range(int(ids[(ids < 0) | (ids >= row_count)][0]), row_count)


def are_distinct_rows(ids: Tensor, row_count: int) -> bool:
    ids = _ids(ids)
    outside, ascending = grouping.survey(ids.data_ptr(), ids.numel(), row_count)
    if outside:
        raise _refusal(ids, row_count)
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


def sum_duplicates(ids: Tensor, values: Tensor, row_count: int, padding: int = -1) -> tuple[Tensor, Tensor]:
    ids, (count, *row_shape) = _ids(ids), values.shape
    if count != ids.numel():
        raise ValueError(f"Values of shape {tuple(values.shape)} need one row for each of {ids.numel()} ids.")
    groups = allocate(grouping.shape_of_groups(count), torch.int64)
    distinct = grouping.group(ids.data_ptr(), count, row_count, padding, groups.data_ptr())
    if distinct < 0:
        raise _refusal(ids, row_count)
    return _add_up(values, row_shape, groups, distinct)


def room_for_groups(ids: Tensor) -> Tensor:
    """For `gather` or `pool` to sort the ids into, and `sum_groups` to read."""
    return allocate(grouping.shape_of_groups(ids.numel()), torch.int64)


def sum_groups(
    values: Tensor,
    row_shape: tuple[int, ...],
    groups: Tensor,
    sources: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`sum_duplicates` of ids that are sorted already. With the `sources` of bags, `values` has a row a bag."""
    groups = _ids(groups)  # a saved-tensor hook may have repacked them
    distinct = grouping.count_distinct(groups.data_ptr(), groups.shape[1])
    if sources is None:
        return _add_up(values, row_shape, groups, distinct)
    sources = sources.int().contiguous()
    scales = None if scales is None else scales.to(arithmetic_dtype(values.dtype)).contiguous()
    return _add_up(values, row_shape, groups, distinct, sources.data_ptr(), _address(scales))


def gather(table: Table, ids: Tensor, groups: Tensor | None = None, padding: int = -1) -> Tensor:
    """With `groups`, it also sorts the ids other than `padding` into them."""
    ids, shape = _ids(ids), table.weight.shape
    row_count, *row_shape = shape
    output = allocate((*ids.shape, *row_shape), table.weight.dtype)
    if not reading.gather(
        OPENMP, allowed(), _addresses(table, shape), ids.data_ptr(), ids.numel(), padding,
        0 if groups is None else groups.data_ptr(), output.data_ptr(),
    ):  # fmt: skip
        raise _refusal(ids, row_count)
    return output


def describe_bags(
    ids: Tensor, bounds: Tensor, padding: int, mean: bool, weights: Tensor | None, like: Tensor
) -> Bags | None:
    """None if `bounds` does not divide `ids` into bags."""
    ids, real, count = _ids(ids), arithmetic_dtype(like.dtype), ids.numel()
    shares = allocate((count,), real) if mean else None
    scales = shares if weights is None else allocate((count,), real).copy_(weights)
    bags = Bags(_ids(bounds).clone(), allocate((count,), torch.int32), scales)
    valid = reading.describe_bags(
        ids.data_ptr(), count, bags.bounds.data_ptr(), bounds.numel(), padding, bags.sources.data_ptr(),
        _address(shares), _DTYPES[real][1],
    )  # fmt: skip
    return bags if valid else None


def pool(table: Table, ids: Tensor, bags: Bags, groups: Tensor | None, padding: int) -> Tensor:
    ids, shape, bag_count = _ids(ids), table.weight.shape, bags.bounds.numel() - 1
    output = allocate((bag_count, shape[1]), table.weight.dtype)
    if not reading.pool(
        OPENMP, allowed(), _addresses(table, shape), ids.data_ptr(), ids.numel(), padding,
        0 if groups is None else groups.data_ptr(), output.data_ptr(), bag_count, bags.bounds.data_ptr(),
        _address(bags.scales),
    ):  # fmt: skip
        raise _refusal(ids, shape[0])
    return output


def update(table: Table, rows: Tensor, gradient: Tensor | None, formula: Formula) -> None:
    """`rows` must have passed `are_distinct_rows`."""
    rows, (weight, _, _, row_square, peak, velocity, _, _, _) = _ids(rows), table
    gradient_at = stored = None
    if gradient is not None:
        gradient = gradient.contiguous()
        gradient_at, stored = gradient.data_ptr(), _DTYPES[gradient.dtype][0]
    stepping.update(
        OPENMP,
        allowed(),
        _addresses(table, weight.shape),
        tuple(map(float, formula)),
        rows.data_ptr(),
        rows.numel(),
        gradient_at,
        stored,
        None if row_square is None else row_square.data_ptr(),
        None if peak is None else peak.data_ptr(),
        None if velocity is None else velocity.data_ptr(),
    )
    torch.autograd.graph.increment_version(weight)
