"""Sums the gradient rows of each distinct id."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsewise.backends.numba.jit import cached, inner
from sparsewise.backends.numba.memory import (
    array_at,
    copy,
    look_ahead,
    mapped,
    prefetch_rows,
    row_of,
    worth_streaming,
)
from sparsewise.backends.numba.precision import widen, write
from sparsewise.backends.numba.threads import scratch_rows, share, split

_BLOCK_ELEMENTS = 256  # sums are written a few at a time, so that reading goes on meanwhile


@inner
def _first_of_part(starts: Any, distinct: int, part: int, parts: int) -> int:
    """Split so that each thread reads and writes equally many rows, however skewed the ids."""
    goal = (starts[distinct] + distinct) * part // parts
    low, high = 0, distinct
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if starts[middle] + middle < goal else (low, middle)
    return low


@inner
def scaled(scales: Any, position: int, value: float) -> float:
    if scales is None:
        return value
    return value * scales[position]


@inner
def _add_up(
    part: int, parts: int, scratch: Any, groups: Any, values: Any, sources: Any, scales: Any, sums: Any, block: int,
    streaming: bool,
) -> None:  # fmt: skip
    """One thread sums each id's rows in batch order, so the thread count cannot change a bit."""
    order, starts = row_of(groups, 0), row_of(groups, 2)
    distinct, width = sums.shape
    stop = _first_of_part(starts, distinct, part + 1, parts)
    early, final = look_ahead(values, (values,)), starts[distinct] - 1
    totals = row_of(scratch, part)
    for start in range(_first_of_part(starts, distinct, part, parts), stop, block):
        end, index = min(start + block, stop), start
        for element in range((end - start) * width):
            totals[element] = 0
        # One loop for a block of ids: how often each repeats is a branch that no processor predicts.
        for place in range(starts[start], starts[end]):
            soon = mapped(sources, order[min(place + early, final)])
            prefetch_rows((row_of(values, soon),), width)
            if not streaming:
                prefetch_rows((row_of(sums, index + early),), width)
            position = order[place]
            addend, offset = row_of(values, mapped(sources, position)), (index - start) * width
            for column in range(width):
                totals[offset + column] += scaled(scales, position, widen(addend[column]))
            index += place + 1 == starts[index + 1]
        write(totals, row_of(sums, start), (end - start) * width, streaming)


@cached
def add_up(
    openmp: int, allowed: int, stored: Any, real: Any, groups_at: int, room: int, width: int, values_at: int,
    sources_at: Any, scales_at: Any, rows_at: int, sums_at: int,
) -> None:  # fmt: skip
    groups = array_at(groups_at, (3, room), np.int64)
    distinct = groups[1, -1]
    count, block = groups[2, distinct], max(1, _BLOCK_ELEMENTS // max(1, width))
    copy(row_of(groups, 1), row_of(array_at(rows_at, (distinct,), np.int64), 0), distinct, False)
    values, sums = array_at(values_at, (room, width), stored), array_at(sums_at, (distinct, width), stored)
    bags = array_at(sources_at, (room,), np.int32), array_at(scales_at, (room,), real)
    threads, parts = split(count, width, allowed)
    scratch, streaming = scratch_rows(parts, block * width, real), worth_streaming(sums, threads)
    share(_add_up, openmp, threads, parts, (scratch, groups, values, *bags, sums, block, streaming))
