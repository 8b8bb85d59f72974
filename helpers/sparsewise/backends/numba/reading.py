"""Lookups: rows one by one or summed in bags, caught up on the way out.

Copying rows waits for memory and sorting does not, so one thread sorts the ids for the backward pass meanwhile.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsewise.backends.numba.grouping import any_outside, group
from sparsewise.backends.numba.jit import cached, inner
from sparsewise.backends.numba.memory import (
    array_at,
    copy,
    look_ahead,
    prefetch,
    prefetch_rows,
    row_of,
    worth_streaming,
)
from sparsewise.backends.numba.precision import store, widen, workspace
from sparsewise.backends.numba.summing import scaled
from sparsewise.backends.numba.table import Addresses, Table, catch_up, row_key, rows_of, table_at
from sparsewise.backends.numba.threads import scratch_rows, share, split


@inner
def _id_near(ids: Any, position: int) -> Any:
    return row_of(ids, 0)[min(position, len(ids) - 1)]


@inner
def _fetch(
    table: Table, last: Any, ids: Any, position: int, early: int, scratch: Any, spare: Any, part: int
) -> Any:
    """The row of `ids[position]`: in the table if it is current, or else caught up in `spare`."""
    row, soon, width = ids[position], _id_near(ids, position + early), table.weight.shape[1]
    if last is None:
        prefetch_rows((row_of(table.weight, soon),), width)
        return row_of(table.weight, row)
    prefetch((row_of(table.slots, 0), row_of(last, 0)), _id_near(ids, position + 2 * early))
    if last[soon] < table.now:
        prefetch_rows(rows_of(table, soon), width)
    else:
        prefetch_rows((row_of(table.weight, soon),), width)
    if last[row] >= table.now:
        return row_of(table.weight, row)
    target = row_of(spare, part)
    work = workspace(target, row_of(scratch, part))
    catch_up(table, last[row], *rows_of(table, row), work, scratch.dtype.type, False)
    store(work, target, width, row_key(table, row))
    return target


@inner
def _read(
    part: int, parts: int, scratch: Any, spare: Any, ids: Any, table: Table, padding: int, groups_at: int, output: Any,
    streaming: bool, bounds: Any, scales: Any,
) -> None:  # fmt: skip
    if part == 0 and groups_at:
        group(np.int64(ids.ctypes.data), len(ids), len(table.weight), padding, groups_at)
    width, early = output.shape[1], look_ahead(output, (table.weight, table.mean, table.square))
    for place in range(len(output) * part // parts, len(output) * (part + 1) // parts):
        if bounds is None:
            if not streaming:
                prefetch_rows((row_of(output, place + early),), width)
            source = _fetch(table, table.last, ids, place, early, scratch, spare, part)
            copy(source, row_of(output, place), width, streaming)
        else:
            total = workspace(row_of(output, place), row_of(scratch, parts + part))
            for column in range(width):
                total[column] = 0
            for position in range(bounds[place], bounds[place + 1]):
                if ids[position] != padding:
                    source = _fetch(table, table.last, ids, position, early, scratch, spare, part)
                    for column in range(width):
                        total[column] += scaled(scales, position, widen(source[column]))
            store(total, row_of(output, place), width, None)


@cached
def describe_bags(
    ids_at: int, count: int, bounds_at: int, bound_count: int, padding: int, bags_at: int, shares_at: Any, real: Any
) -> bool:  # fmt: skip
    """Fill in each id's bag and, for a mean, its share. False if the bounds do not divide the ids."""
    ids, bounds = array_at(ids_at, (count,), np.int64), array_at(bounds_at, (bound_count,), np.int64)
    bags, shares = array_at(bags_at, (count,), np.int32), array_at(shares_at, (count,), real)
    if len(bounds) < 2 or bounds[0] != 0 or bounds[len(bounds) - 1] != len(ids):
        return False
    for bag in range(len(bounds) - 1):
        if not bounds[bag] <= bounds[bag + 1] <= len(ids):
            return False
        size = 0
        for position in range(bounds[bag], bounds[bag + 1]):
            bags[position] = bag
            size += ids[position] != padding
        if shares_at is not None:
            for position in range(bounds[bag], bounds[bag + 1]):
                shares[position] = 1 / max(size, 1)
    return True


@cached
def read(
    openmp: int, allowed: int, addresses: Any, ids_at: int, count: int, padding: int, groups_at: int, output_at: int,
    bag_count: int, bounds_at: Any, scales_at: Any,
) -> bool:  # fmt: skip
    """Without bounds, each id has its own output row. False, with nothing read, if an id is outside the table."""
    at, ids = Addresses(*addresses), array_at(ids_at, (count,), np.int64)
    if any_outside(ids, at.row_count):
        return False
    threads, parts = split(count, at.width, allowed)
    space = scratch_rows(2 * parts, at.width, at.real), scratch_rows(parts, at.width, at.stored)
    output = array_at(output_at, (count if bounds_at is None else bag_count, at.width), at.stored)
    work = ids, table_at(at, False), padding, groups_at, output, worth_streaming(output, threads)
    bags = array_at(bounds_at, (bag_count + 1,), np.int64), array_at(scales_at, (count,), at.real)
    share(_read, openmp, threads, parts, space + work + bags)
    return True
