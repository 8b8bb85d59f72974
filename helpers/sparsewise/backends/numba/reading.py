"""Lookups: rows one by one or summed in bags, caught up on the way out.

Copying rows waits for memory and sorting does not, so one thread sorts the ids for the backward pass meanwhile.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsewise.backends.numba.catch_up import catch_up, rows_of, slot_of, table_at
from sparsewise.backends.numba.grouping import any_outside, group
from sparsewise.backends.numba.jit import cached, inner
from sparsewise.backends.numba.memory import array_at, copy, row_of, worth_streaming
from sparsewise.backends.numba.precision import row_key, store, widen, workspace
from sparsewise.backends.numba.prefetching import (
    AT_ONCE,
    look_ahead,
    prefetch,
    prefetch_rows,
    prefetch_scattered,
)
from sparsewise.backends.numba.summing import scaled
from sparsewise.backends.numba.threads import scratch_rows, share, split


@inner
def _id_near(ids: Any, position: int) -> Any:
    return row_of(ids, 0)[min(position, len(ids) - 1)]


@inner
def _fetch(
    ids: Any, position: int, early: int, target: Any, scratch: Any, part: int, weight: Any, mean: Any, square: Any,
    slots: Any, last: Any, history: Any, now: int, first_open: int, noise_key: int,
) -> Any:  # fmt: skip
    """The row of `ids[position]`: in the table if it is current, or else caught up in `target`."""
    row, ahead, width = ids[position], _id_near(ids, position + early), weight.shape[1]
    if last is None:
        prefetch_scattered(weight, row_of(ids, 0), None, position, len(ids) - 1, early)
    else:
        if position % AT_ONCE == 0:
            for soon in range(position + early, position + early + AT_ONCE):
                prefetch((row_of(slots, 0), row_of(last, 0)), _id_near(ids, soon + early + AT_ONCE))
                prefetch(rows_of(_id_near(ids, soon), weight, mean, square, slots), 0)
        if last[ahead] >= now:
            prefetch_rows((row_of(weight, ahead),), width, 1)
        else:
            prefetch_rows(rows_of(ahead, weight, mean, square, slots), width, 1)
        if last[row] < now:
            slot = slot_of(slots, row)
            work = workspace(target, row_of(scratch, part))
            moments = row_of(mean, slot), row_of(square, slot)
            real = scratch.dtype.type
            catch_up(
                row_of(weight, row), work, *moments, width, history, last[row], now, first_open, real, False
            )
            store(work, target, width, row_key(noise_key, row))
            return target
    return row_of(weight, row)


@inner
def _rows_read(weight: Any, mean: Any, square: Any, *_: Any) -> int:
    return 1 + (mean is not None) + (square is not None)


@inner
def _sort_meanwhile(part: int, ids: Any, table: Any, padding: int, groups_at: int) -> None:
    if part == 0 and groups_at:
        group(np.int64(ids.ctypes.data), len(ids), len(table[0]), padding, groups_at)


@inner
def _gather(
    part: int, parts: int, scratch: Any, spare: Any, ids: Any, table: Any, padding: int, groups_at: int, output: Any,
    streaming: bool,
) -> None:  # fmt: skip
    _sort_meanwhile(part, ids, table, padding, groups_at)
    width, early = output.shape[1], look_ahead(output, _rows_read(*table))
    for position in range(len(ids) * part // parts, len(ids) * (part + 1) // parts):
        if not streaming:
            prefetch_rows((row_of(output, position + early),), width, 0)
        source = _fetch(ids, position, early, row_of(spare, part), scratch, part, *table)
        copy(source, row_of(output, position), width, streaming)


@inner
def _pool(
    part: int, parts: int, scratch: Any, spare: Any, ids: Any, table: Any, padding: int, groups_at: int, output: Any,
    bounds: Any, scales: Any,
) -> None:  # fmt: skip
    _sort_meanwhile(part, ids, table, padding, groups_at)
    width, early = output.shape[1], look_ahead(output, _rows_read(*table))
    for bag in range(len(output) * part // parts, len(output) * (part + 1) // parts):
        total = workspace(row_of(output, bag), row_of(scratch, parts + part))
        for column in range(width):
            total[column] = 0
        for position in range(bounds[bag], bounds[bag + 1]):
            if ids[position] != padding:
                source = _fetch(ids, position, early, row_of(spare, part), scratch, part, *table)
                for column in range(width):
                    total[column] += scaled(scales, position, widen(source[column]))
        store(total, row_of(output, bag), width, None)


@cached
def describe_bags(
    ids_at: int,
    count: int,
    bounds_at: int,
    bound_count: int,
    padding: int,
    bags_at: int,
    shares_at: Any,
    real: Any,
) -> bool:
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
def gather(
    openmp: int,
    allowed: int,
    table: Any,
    ids_at: int,
    count: int,
    padding: int,
    groups_at: int,
    output_at: int,
) -> bool:
    """False, with nothing read, if an id is outside the table. So is `pool`."""
    stored, real, row_count, width = table[0], table[1], table[2], table[3]
    ids, output = array_at(ids_at, (count,), np.int64), array_at(output_at, (count, width), stored)
    if any_outside(ids, row_count):
        return False
    threads, parts = split(count, width, allowed)
    space = scratch_rows(parts, width, real), scratch_rows(parts, width, stored)
    work = ids, table_at(False, *table), padding, groups_at, output, worth_streaming(output, threads)
    share(_gather, openmp, threads, parts, space + work)
    return True


@cached
def pool(
    openmp: int, allowed: int, table: Any, ids_at: int, count: int, padding: int, groups_at: int, output_at: int,
    bag_count: int, bounds_at: int, scales_at: Any,
) -> bool:  # fmt: skip
    stored, real, row_count, width = table[0], table[1], table[2], table[3]
    ids, output = array_at(ids_at, (count,), np.int64), array_at(output_at, (bag_count, width), stored)
    if any_outside(ids, row_count):
        return False
    threads, parts = split(count, width, allowed)
    space = scratch_rows(2 * parts, width, real), scratch_rows(parts, width, stored)
    bags = array_at(bounds_at, (bag_count + 1,), np.int64), array_at(scales_at, (count,), real)
    share(
        _pool,
        openmp,
        threads,
        parts,
        (*space, ids, table_at(False, *table), padding, groups_at, output, *bags),
    )
    return True
