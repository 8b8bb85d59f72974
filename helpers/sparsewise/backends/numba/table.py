"""A table as compiled code sees it, and how one of its rows catches up.

numba drops the code for an absent array only where that array is an argument. So a function that tests one for
None takes it by itself, even if it also takes the table.
"""

from __future__ import annotations

from typing import Any, NamedTuple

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
from sparsewise.backends.formula import mix
from sparsewise.backends.numba.jit import inner
from sparsewise.backends.numba.memory import array_at, mapped, row_of
from sparsewise.backends.numba.precision import widen

_mix = inner(mix)


class Addresses(NamedTuple):
    """`protocol.Arrays` by address. It crosses into numba as a plain tuple, which is quicker to pass."""

    stored: Any  # the weight's dtype
    real: Any  # the dtype of the moments and the arithmetic
    row_count: int
    width: int
    weight: int
    mean: int | None
    square: int | None
    slots: int | None
    last: int | None
    history: int | None
    entries: int
    clock: int | None
    step: int  # 0 if there is no count
    seed: int
    first_row: int
    row_step: int


class Table(NamedTuple):
    weight: Any
    mean: Any
    square: Any
    slots: Any
    last: Any
    history: Any
    now: int
    first_open: int
    noise_key: int
    first_row: int
    row_step: int


@inner
def _read_clock(clock_at: Any) -> Any:
    if clock_at is None:
        return np.int64(0), np.int64(0)
    clock = array_at(clock_at, (2,), np.int64)
    return clock[0], clock[1]


@inner
def table_at(at: Addresses, stepped: bool) -> Table:
    """A moment may have fewer rows than it is given here; only its width is used."""
    now, first_open = _read_clock(at.clock)
    steps_taken = np.int64(array_at(at.step, (1,), np.float64)[0]) if at.step else 0
    shape, key = (at.row_count, at.width), _mix(at.seed) + steps_taken
    return Table(
        array_at(at.weight, shape, at.stored),
        array_at(at.mean, shape, at.real),
        array_at(at.square, shape, at.real),
        array_at(at.slots, (at.row_count,), np.int32),
        array_at(at.last, (at.row_count,), np.int32),
        array_at(at.history, (at.entries, ENTRY_SIZE), np.float64),
        now,
        first_open,
        _mix(key + 1 if stepped else ~key),
        at.first_row,
        at.row_step,
    )


@inner
def row_key(table: Table, row: int) -> int:
    """For the noise that rounds this row."""
    return _mix(_mix(table.first_row + row * table.row_step) + table.noise_key)


@inner
def rows_of(table: Table, row: int) -> Any:
    """Pointers to its weight, mean and square."""
    slot = mapped(table.slots, row)
    return row_of(table.weight, row), row_of(table.mean, slot), row_of(table.square, slot)


@inner
def catch_up(
    table: Table, since: int, stored: Any, mean: Any, square: Any, weight: Any, real: Any, commit: bool
) -> None:
    """Write the row `stored`, caught up, to `weight`; with `commit`, catch its moments up in place."""
    history, ring, width = table.history, len(table.history) - 1, table.weight.shape[1]
    entry = row_of(history, np.uint32(since) % np.uint32(ring))
    present = np.int64(np.uint32(table.now) % np.uint32(ring))
    rest = row_of(history, ring if since < table.first_open else present)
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
