"""Applies missed steps to one row."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsewise.backends.backlog import (
    ENTRY_SIZE,
    MEAN_MEAN,
    MEAN_WEIGHT,
    PAIRS,
    SQUARE_SQUARE,
    TERMS,
    WEIGHT_MEAN,
    WEIGHT_WEIGHT,
)
from sparsewise.backends.numba.jit import inner
from sparsewise.backends.numba.memory import array_at, row_of
from sparsewise.backends.numba.precision import noise_key, widen


@inner
def _read_clock(clock_at: Any) -> Any:
    if clock_at is None:
        return np.int64(0), np.int64(0)
    clock = array_at(clock_at, (2,), np.int64)
    return clock[0], clock[1]


@inner
def table_at(
    stepped: bool, stored: Any, real: Any, row_count: int, width: int, weight_at: int, mean_at: Any, square_at: Any,
    slots_at: Any, last_at: Any, history_at: Any, entries: int, clock_at: Any, step_at: int, seed: int,
) -> Any:  # fmt: skip
    """A table's arrays, from their addresses. A moment may have fewer rows; only its width is used."""
    now, first_open = _read_clock(clock_at)
    steps_taken = np.int64(array_at(step_at, (1,), np.float64)[0]) if step_at else 0
    return (
        array_at(weight_at, (row_count, width), stored),
        array_at(mean_at, (row_count, width), real),
        array_at(square_at, (row_count, width), real),
        array_at(slots_at, (row_count,), np.int32),
        array_at(last_at, (row_count,), np.int32),
        array_at(history_at, (entries, ENTRY_SIZE), np.float64),
        now,
        first_open,
        noise_key(seed, steps_taken, stepped),
    )


@inner
def slot_of(slots: Any, row: int) -> Any:
    if slots is None:
        return np.int64(row)
    return np.int64(slots[row])


@inner
def rows_of(row: int, weight: Any, mean: Any, square: Any, slots: Any) -> Any:
    slot = slot_of(slots, row)
    return row_of(weight, row), row_of(mean, slot), row_of(square, slot)


@inner
def catch_up(
    stored: Any, weight: Any, mean: Any, square: Any, width: int, history: Any, since: int, now: int,
    first_open: int, real: Any, commit: bool,
) -> None:  # fmt: skip
    """Write the row `stored`, caught up, to `weight`; with `commit`, catch its moments up in place."""
    ring = len(history) - 1
    entry = row_of(history, np.uint32(since) % np.uint32(ring))
    rest = row_of(history, ring if since < first_open else np.int64(np.uint32(now) % np.uint32(ring)))
    keep = real(rest[WEIGHT_WEIGHT] * entry[WEIGHT_WEIGHT] + rest[WEIGHT_MEAN] * entry[MEAN_WEIGHT])
    mean_keep = real(rest[MEAN_WEIGHT] * entry[WEIGHT_MEAN] + rest[MEAN_MEAN] * entry[MEAN_MEAN])
    if mean is not None and square is None:
        push = real(rest[WEIGHT_WEIGHT] * entry[WEIGHT_MEAN] + rest[WEIGHT_MEAN] * entry[MEAN_MEAN])
        pull = real(rest[MEAN_WEIGHT] * entry[WEIGHT_WEIGHT] + rest[MEAN_MEAN] * entry[MEAN_WEIGHT])
        for column in range(width):
            old = widen(stored[column])
            weight[column] = old * keep + mean[column] * push
            if commit:
                mean[column] = mean[column] * mean_keep + old * pull
        return
    for column in range(width):
        weight[column] = widen(stored[column]) * keep
    if mean is not None and square is not None:
        for term in range(TERMS, TERMS + 4 * int(entry[PAIRS]), 4):
            a, b = real(entry[term] * rest[WEIGHT_WEIGHT]), real(entry[term + 2] * rest[WEIGHT_WEIGHT])
            e, f = real(entry[term + 1]), real(entry[term + 3])
            for column in range(width):
                root = np.sqrt(square[column])
                weight[column] -= mean[column] * (a / (root + e) + b / (root + f))
        if commit:
            square_keep = real(entry[SQUARE_SQUARE] * rest[SQUARE_SQUARE])
            for column in range(width):
                mean[column] *= mean_keep
                square[column] *= square_keep
