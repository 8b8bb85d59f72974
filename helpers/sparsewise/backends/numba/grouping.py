"""Checks a batch's ids, and sorts them so that equal ones lie together."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import register_jitable

from sparsewise.backends.numba.jit import cached, inner
from sparsewise.backends.numba.memory import array_at, row_of

_MOST_DIGIT_BITS = 12  # a count for each digit still fits the fastest cache
_FEWEST_COUNTS = 64


@register_jitable
def shape_of_groups(count: int) -> tuple[int, int]:
    """Of the int64 array that `group` fills.

    Its rows are the positions in sorted order, the distinct ids, and where each one's positions start. The last
    number of the second row says how many ids are distinct.
    """
    return 3, count + _FEWEST_COUNTS


@inner
def any_outside(ids: Any, row_count: int) -> bool:
    outside = 0
    for position in range(len(ids)):  # a loop that cannot end early vectorises
        outside += int(np.uint64(ids[position]) >= np.uint64(row_count))
    return outside > 0


@cached
def survey(ids_at: int, count: int, row_count: int) -> tuple[bool, bool]:
    """Whether an id is outside the table, and whether the ids strictly ascend."""
    ids = array_at(ids_at, (count,), np.int64)
    descents = 0
    for position in range(len(ids) - 1):
        descents += ids[position] >= ids[position + 1]
    return any_outside(ids, row_count), descents == 0


@inner
def _bit_length(number: int) -> int:
    bits = 1
    while number >> bits > 0:
        bits += 1
    return bits


@cached
def count_distinct(groups_at: int, room: int) -> int:
    return array_at(groups_at, (3, room), np.int64)[1, -1]


@cached
def group(ids_at: int, length: int, row_count: int, padding: int, groups_at: int) -> bool:
    """Radix-sort the ids other than `padding` into groups, keeping equal ones in order.

    False if one is outside the table.
    """
    ids = array_at(ids_at, (length,), np.int64)
    groups = array_at(groups_at, shape_of_groups(length), np.int64)
    if any_outside(ids, row_count):
        return False
    id_bits, position_bits = _bit_length(row_count - 1), _bit_length(len(ids))
    most_bits = min(_MOST_DIGIT_BITS, _bit_length(groups.shape[1]) - 1)
    passes = (id_bits + most_bits - 1) // most_bits
    digit_bits = (id_bits + passes - 1) // passes
    mask = (1 << digit_bits) - 1
    keys, spare = row_of(groups, passes % 2), row_of(groups, 1 - passes % 2)
    kept = len(ids)
    if padding < 0:
        for position in range(len(ids)):
            keys[position] = (ids[position] << position_bits) | position
    else:
        kept = 0
        for position in range(len(ids)):
            keys[kept] = (ids[position] << position_bits) | position
            kept += ids[position] != padding
    count = row_of(groups, 2)
    for shift in range(position_bits, position_bits + id_bits, digit_bits):
        for digit in range(mask + 1):
            count[digit] = 0
        for place in range(kept):
            count[(keys[place] >> shift) & mask] += 1
        start = 0
        for digit in range(mask + 1):
            start, count[digit] = start + count[digit], start
        for place in range(kept):
            key = keys[place]
            digit = (key >> shift) & mask
            slot = count[digit]
            count[digit] = slot + 1
            spare[slot] = key
        keys, spare = spare, keys
    rows, starts = row_of(groups, 1), row_of(groups, 2)
    distinct, previous = 0, -1
    for place in range(kept):
        row = keys[place] >> position_bits
        keys[place] &= (1 << position_bits) - 1
        rows[distinct], starts[distinct] = row, place
        distinct += row != previous
        previous = row
    starts[distinct] = kept
    groups[1, -1] = distinct
    return True
