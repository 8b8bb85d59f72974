"""Sums the gradient rows of each distinct id."""

from __future__ import annotations

from typing import Any

from sparsewise.kernels.cpu.memory import look_ahead, prefetch_rows, row_of
from sparsewise.kernels.cpu.precision import store, widen, workspace
from sparsewise.kernels.cpu.threads import share
from sparsewise.kernels.jit import cached, inner

_BLOCK_BYTES = 4096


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
def _source(sources: Any, position: int) -> int:
    if sources is None:
        return position
    return sources[position]


@inner
def scaled(scales: Any, position: int, value: float) -> float:
    if scales is None:
        return value
    return value * scales[position]


@inner
def _add_up(
    part: int, parts: int, scratch: Any, groups: Any, values: Any, sources: Any, scales: Any, sums: Any
) -> None:
    """One thread sums each id's rows in batch order, so the thread count cannot change a bit."""
    order, starts = row_of(groups, 0), row_of(groups, 2)
    distinct, width = sums.shape
    first, stop = (
        _first_of_part(starts, distinct, part, parts),
        _first_of_part(starts, distinct, part + 1, parts),
    )
    early, final = look_ahead(values, 1), starts[distinct] - 1
    block = 1 if sums.itemsize == 2 else max(1, _BLOCK_BYTES // max(1, sums.strides[0]))
    for start in range(first, stop, block):
        end, index = min(start + block, stop), start
        totals = workspace(row_of(sums, start), row_of(scratch, part))
        for element in range((end - start) * width):
            totals[element] = 0
        # One loop for a block of ids: how often each repeats is a branch that no processor predicts.
        for place in range(starts[start], starts[end]):
            coming = row_of(values, _source(sources, order[min(place + early, final)]))
            prefetch_rows((coming,), width, 0)
            prefetch_rows((row_of(sums, index + block + early),), width, 0)
            position = order[place]
            addend = row_of(values, _source(sources, position))
            total = workspace(row_of(sums, index), totals)
            for column in range(width):
                total[column] += scaled(scales, position, widen(addend[column]))
            index += place + 1 == starts[index + 1]
        store(totals, row_of(sums, start), width, None)


@cached
def add_up(openmp: int, threads: int, parts: int, *arguments: Any) -> None:
    share(_add_up, openmp, threads, parts, arguments)
