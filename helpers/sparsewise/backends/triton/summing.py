"""Sums the gradient rows of each distinct id, in a fixed order and without atomics.

The sorted ids are cut into chunks. One kernel sums the runs of equal ids within each chunk, and a second
finishes those that cross chunks, so that a hot id is shared among many programs.
"""

import triton
import triton.language as tl

from sparsewise.backends.triton.grouping import parts_of
from sparsewise.backends.triton.launching import kernel
from sparsewise.backends.triton.numbers import load, store

CHUNK, STRIDE = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def _key_at(keys: tl.tensor, position: tl.tensor, count: int, row_count: int) -> tl.tensor:
    """-1 for no row."""
    key = tl.load(keys + position, (position >= 0) & (position < count), other=-1)
    return tl.where(key < row_count, key, -1)


@kernel
def sum_chunks(
    notes: tl.tensor, sources: tl.tensor, scales: tl.tensor, sizes: tl.tensor, gradients: tl.tensor,
    parts: tl.tensor, rows: tl.tensor, sums: tl.tensor, count: int, row_count: int, room: int, width: tl.constexpr,
    lanes: tl.constexpr, columns: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane walks one chunk. Its part of a run from an earlier chunk, and into a later one, go to `parts`."""
    keys, order, places = parts_of(notes, count)
    chunk = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    column = tl.program_id(1) * columns + tl.arange(0, columns)
    wide, leads, first = (column < width)[None, :], tl.program_id(1) == 0, chunk * CHUNK
    distinct, carried = tl.load(places + count - 1), _key_at(keys, first - 1, count, row_count)
    key, total = _key_at(keys, first, count, row_count), tl.zeros((lanes, columns), tl.float32)
    # All loads come before any store, which the compiler would not move them past.
    walked = ()
    for offset in tl.static_range(CHUNK):
        position, there = first + offset, key >= 0
        source = tl.load(order + position, position < count, other=0).to(tl.int64)
        if scales is not None:
            scale = load(scales + source, there)
        if sources is not None:
            source = tl.load(sources + source, there, other=0).to(tl.int64)
        addend = load(gradients + source[:, None] * width + column[None, :], there[:, None] & wide)
        if scales is not None:
            addend *= scale[:, None]
        if sizes is not None:
            addend /= tl.load(sizes + source, there, other=1.0)[:, None]
        total += addend
        after = _key_at(keys, position + 1, count, row_count)
        place = tl.load(places + position, position < count, other=0) - 1
        ends = there & (key != after) & (place >= 0)
        walked += ((total, key, place, ends),)  # type: ignore[assignment]
        total, key = tl.where(ends[:, None], 0.0, total), after
    for offset in tl.static_range(CHUNK):
        total, key, place, ends = walked[offset]
        whole = ends & (key != carried)
        tl.store(rows + place, key.to(tl.int64), ends & leads)
        store(sums + place.to(tl.int64)[:, None] * width + column[None, :], total, whole[:, None] & wide)
        unfinished = (key >= 0) & ~whole if offset == CHUNK - 1 else ends & ~whole
        part = 2 * chunk + (key != carried).to(tl.int64)
        tl.store(parts + part[:, None] * width + column[None, :], total, unfinished[:, None] & wide)
    if distinct < room:  # the host did not wait to learn their number
        filler, zeros = tl.maximum(tl.load(notes), 0).to(tl.int64), tl.zeros_like(total)
        for later in range(CHUNK):
            spare = (first + later >= distinct) & (first + later < room)
            tl.store(rows + first + later, filler, spare & leads)
            store(sums + (first + later)[:, None] * width + column[None, :], zeros, spare[:, None] & wide)


@kernel
def sum_long_runs(
    notes: tl.tensor, parts: tl.tensor, sums: tl.tensor, count: int, row_count: int, width: tl.constexpr,
    lanes: tl.constexpr, columns: tl.constexpr,
) -> None:  # fmt: skip
    """The lane of the chunk where a run starts adds the later chunks' parts, `STRIDE` at a time."""
    keys, _, places = parts_of(notes, count)
    chunk = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    column = tl.program_id(1) * columns + tl.arange(0, columns)
    wide, last = (column < width)[None, :], chunk * CHUNK + CHUNK - 1
    key = _key_at(keys, last, count, row_count)
    owns = (key >= 0) & (key == _key_at(keys, last + 1, count, row_count))
    owns &= key != _key_at(keys, chunk * CHUNK - 1, count, row_count)
    if tl.max(owns.to(tl.int32)) > 0:
        place = tl.load(places + last, owns, other=0).to(tl.int64) - 1
        at = parts + (2 * chunk + 1)[:, None] * width + column[None, :]
        total = tl.load(at, owns[:, None] & wide, other=0.0)
        others = chunk[:, None] + 1 + tl.arange(0, STRIDE)[None, :]
        same = owns[:, None] & (_key_at(keys, others * CHUNK, count, row_count) == key[:, None])
        while tl.max(same.to(tl.int32)) > 0:
            # The next keys travel beside these parts.
            coming = _key_at(keys, (others + STRIDE) * CHUNK, count, row_count)
            later = parts + 2 * others[:, :, None] * width + column[None, None, :]
            total += tl.sum(tl.load(later, same[:, :, None] & wide[:, None, :], other=0.0), 1)
            others, same = others + STRIDE, same & (coming == key[:, None])
        store(sums + place[:, None] * width + column[None, :], total, (owns & (place >= 0))[:, None] & wide)
