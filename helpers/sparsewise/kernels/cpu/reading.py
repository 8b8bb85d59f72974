"""Lookups: rows one by one or summed in bags, caught up on the way out.

Copying rows waits for memory and sorting does not, so one thread sorts the ids for the backward pass meanwhile.
"""

from __future__ import annotations

from typing import Any

from sparsewise.kernels.cpu.catch_up import catch_up, rows_of, slot_of
from sparsewise.kernels.cpu.grouping import first_outside, group
from sparsewise.kernels.cpu.memory import AT_ONCE, look_ahead, prefetch, prefetch_rows, row_of
from sparsewise.kernels.cpu.precision import row_key, store, widen, workspace
from sparsewise.kernels.cpu.summing import scaled
from sparsewise.kernels.cpu.threads import share
from sparsewise.kernels.jit import cached, inner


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
        prefetch_rows((row_of(weight, ahead),), width, 0)
    else:
        if position % AT_ONCE == 0:
            for soon in range(position + early, position + early + AT_ONCE):
                prefetch((row_of(slots, 0), row_of(last, 0)), _id_near(ids, soon + early + AT_ONCE))
                prefetch(rows_of(_id_near(ids, soon), weight, mean, square, slots), 0)
        if last[ahead] == now:
            prefetch_rows((row_of(weight, ahead),), width, 1)
        else:
            prefetch_rows(rows_of(ahead, weight, mean, square, slots), width, 1)
        if last[row] != now:
            slot = slot_of(slots, row)
            work = workspace(target, row_of(scratch, part))
            moments = row_of(mean, slot), row_of(square, slot)
            real = scratch.dtype.type
            catch_up(
                row_of(weight, row), work, *moments, width, history, last[row], now, first_open, real, False
            )
            store(work, target, width, row_key(noise_key, row))
            return target, True
    return row_of(weight, row), False


@inner
def _rows_read(weight: Any, mean: Any, square: Any, *_: Any) -> int:
    return 1 + (mean is not None) + (square is not None)


@inner
def _gather(
    part: int, parts: int, scratch: Any, ids: Any, table: Any, padding: int, groups: Any, output: Any
) -> None:
    if part == 0 and groups.size:
        group(ids, len(table[0]), padding, groups)
    early = look_ahead(output, _rows_read(*table))
    for position in range(len(ids) * part // parts, len(ids) * (part + 1) // parts):
        target = row_of(output, position)
        prefetch_rows((row_of(output, position + early),), output.shape[1], 0)
        source, written = _fetch(ids, position, early, target, scratch, part, *table)
        if not written:
            for column in range(output.shape[1]):
                target[column] = source[column]


@inner
def _pool(
    part: int, parts: int, scratch: Any, ids: Any, table: Any, padding: int, groups: Any, output: Any, bounds: Any,
    scales: Any, spare: Any,
) -> None:  # fmt: skip
    if part == 0 and groups.size:
        group(ids, len(table[0]), padding, groups)
    width, early = output.shape[1], look_ahead(output, _rows_read(*table))
    for bag in range(len(output) * part // parts, len(output) * (part + 1) // parts):
        total = workspace(row_of(output, bag), row_of(scratch, parts + part))
        for column in range(width):
            total[column] = 0
        for position in range(bounds[bag], bounds[bag + 1]):
            if ids[position] != padding:
                source, _ = _fetch(ids, position, early, row_of(spare, part), scratch, part, *table)
                for column in range(width):
                    total[column] += scaled(scales, position, widen(source[column]))
        store(total, row_of(output, bag), width, None)


@cached
def describe_bags(ids: Any, bounds: Any, padding: int, bags: Any, shares: Any) -> bool:
    """Fill in each id's bag and, for a mean, its share. False if `bounds` does not divide `ids`."""
    if len(bounds) < 2 or bounds[0] != 0 or bounds[len(bounds) - 1] != len(ids):
        return False
    for bag in range(len(bounds) - 1):
        if not bounds[bag] <= bounds[bag + 1] <= len(ids):
            return False
        size = 0
        for position in range(bounds[bag], bounds[bag + 1]):
            bags[position] = bag
            size += ids[position] != padding
        if shares is not None:
            for position in range(bounds[bag], bounds[bag + 1]):
                shares[position] = 1 / max(size, 1)
    return True


@cached
def gather(openmp: int, threads: int, parts: int, scratch: Any, ids: Any, table: Any, *rest: Any) -> int:
    """Returns `first_outside`, and reads nothing unless that is -1. So does `pool`."""
    outside = first_outside(ids, len(table[0]))
    if outside < 0:
        share(_gather, openmp, threads, parts, (scratch, ids, table, *rest))
    return outside


@cached
def pool(openmp: int, threads: int, parts: int, scratch: Any, ids: Any, table: Any, *rest: Any) -> int:
    outside = first_outside(ids, len(table[0]))
    if outside < 0:
        share(_pool, openmp, threads, parts, (scratch, ids, table, *rest))
    return outside
