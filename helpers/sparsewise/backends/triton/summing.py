"""Sums the gradient rows of each distinct id, in a fixed order and without atomics.

The sorted ids are cut into chunks. One kernel sums the runs of equal ids within each chunk, and a second
finishes those that cross chunks, so that a hot id is shared among many programs.
"""

import triton
import triton.language as tl

from sparsewise.backends.triton.numbers import load, store

BAD = tl.constexpr(-(2**30))  # makes the count of distinct ids negative


@triton.jit(do_not_specialize=["count", "row_count", "padding", "bag_count"])
def to_keys(
    ids: tl.tensor, bounds: tl.tensor, keys: tl.tensor, count: int, row_count: int, padding: int, bag_count: int,
    lanes: tl.constexpr,
) -> None:  # fmt: skip
    """Narrow ids, which sort faster. A bad id or bound gives -1, which sorts first, and padding sorts last."""
    position = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    inside = position < count
    row = tl.load(ids + position, inside, other=0).to(tl.int64)
    bad = (row < 0) | (row >= row_count)
    if bounds is not None:
        bag = tl.where(inside, position, bag_count)
        while tl.min(bag) < bag_count:
            there = bag < bag_count
            start, stop = tl.load(bounds + bag, there, other=0), tl.load(bounds + bag + 1, there, other=0)
            bad |= there & (
                (start > stop) | (bag == 0) & (start != 0) | (bag == bag_count - 1) & (stop != count)
            )
            bag += count
    key = tl.where(bad, -1, tl.where(row == padding, row_count, row))
    tl.store(keys + position, key.to(keys.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count", "row_count", "padding"])
def mark_runs(
    keys: tl.tensor, starts: tl.tensor, filler: tl.tensor, count: int, row_count: int, padding: int,
    lanes: tl.constexpr,
) -> None:  # fmt: skip
    """1 where a run of sorted keys starts. `filler` gets the last row, or the padding row if there is no other."""
    position = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    inside = position < count
    key = tl.load(keys + position, inside, other=0).to(tl.int32)
    before = tl.load(keys + position - 1, inside & (position > 0), other=-2).to(tl.int32)
    mark = ((key != before) & (key < row_count)).to(tl.int32)
    tl.store(starts + position, tl.where((position == 0) & (key < 0), BAD, mark), inside)
    if filler is not None:
        after = tl.load(keys + position + 1, position + 1 < count, other=0).to(tl.int32)
        is_last = (key < row_count) & ((position == count - 1) | (after == row_count))
        alone = (position == 0) & (key == row_count)
        tl.store(filler + position * 0, tl.where(alone, padding, key), inside & (is_last | alone))


@triton.jit
def _key_at(keys: tl.tensor, position: tl.tensor, count: int, row_count: int) -> tl.tensor:
    """-1 for no row."""
    key = tl.load(keys + position, (position >= 0) & (position < count), other=-1).to(tl.int32)
    return tl.where(key < row_count, key, -1)


@triton.jit(do_not_specialize=["count", "row_count", "room"])
def sum_chunks(
    keys: tl.tensor, order: tl.tensor, places: tl.tensor, filler: tl.tensor, sources: tl.tensor, scales: tl.tensor,
    sizes: tl.tensor, values: tl.tensor, parts: tl.tensor, rows: tl.tensor, sums: tl.tensor, count: int,
    row_count: int, room: int, width: tl.constexpr, length: tl.constexpr, lanes: tl.constexpr,
    columns: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane walks one chunk. Its part of a run from an earlier chunk, and into a later one, go to `parts`."""
    chunk = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    column = tl.program_id(1) * columns + tl.arange(0, columns)
    wide, leads = (column < width)[None, :], tl.program_id(1) == 0
    carried = _key_at(keys, chunk * length - 1, count, row_count)
    key = _key_at(keys, chunk * length, count, row_count)
    total = tl.zeros((lanes, columns), tl.float32)
    for offset in tl.static_range(length):
        position, there = chunk * length + offset, key >= 0
        source = tl.load(order + position, there, other=0)
        if scales is not None:
            scale = load(scales + source, there)
        if sources is not None:
            source = tl.load(sources + source, there, other=0).to(tl.int64)
        addend = load(values + source[:, None] * width + column[None, :], there[:, None] & wide)
        if scales is not None:
            addend *= scale[:, None]
        if sizes is not None:
            addend /= tl.load(sizes + source, there, other=1.0)[:, None]
        total += addend
        after = _key_at(keys, position + 1, count, row_count)
        place = tl.load(places + position, there, other=0).to(tl.int64) - 1
        ends = there & (key != after) & (place >= 0)
        whole = ends & (key != carried)
        tl.store(rows + place, key.to(tl.int64), ends & leads)
        store(sums + place[:, None] * width + column[None, :], total, whole[:, None] & wide)
        unfinished = there & ~whole if offset == length - 1 else ends & ~whole
        part = 2 * chunk + (key != carried).to(tl.int64)
        tl.store(parts + part[:, None] * width + column[None, :], total, unfinished[:, None] & wide)
        total, key = tl.where(ends[:, None], 0.0, total), after
    if filler is not None:
        distinct, last = tl.load(places + count - 1), tl.maximum(tl.load(filler), 0).to(tl.int64)
        for offset in tl.static_range(length):
            place = chunk * length + offset
            spare = (place >= distinct) & (place < room)
            tl.store(rows + place, last, spare & leads)
            store(
                sums + place[:, None] * width + column[None, :], tl.zeros_like(total), spare[:, None] & wide
            )


@triton.jit(do_not_specialize=["count", "row_count"])
def sum_long_runs(
    keys: tl.tensor, places: tl.tensor, parts: tl.tensor, sums: tl.tensor, count: int, row_count: int,
    width: tl.constexpr, length: tl.constexpr, lanes: tl.constexpr, stride: tl.constexpr, columns: tl.constexpr,
) -> None:  # fmt: skip
    """The lane of the chunk where a run starts adds the later chunks' parts, `stride` at a time."""
    chunk = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    column = tl.program_id(1) * columns + tl.arange(0, columns)
    wide, last = (column < width)[None, :], chunk * length + length - 1
    key = _key_at(keys, last, count, row_count)
    owns = (key >= 0) & (key == _key_at(keys, last + 1, count, row_count))
    owns &= key != _key_at(keys, chunk * length - 1, count, row_count)
    total = tl.load(
        parts + (2 * chunk + 1)[:, None] * width + column[None, :], owns[:, None] & wide, other=0.0
    )
    goes_on, later = owns, chunk + 1
    while tl.max(goes_on.to(tl.int32)) > 0:
        others = later[:, None] + tl.arange(0, stride)[None, :]
        same = goes_on[:, None] & (_key_at(keys, others * length, count, row_count) == key[:, None])
        at = parts + 2 * others[:, :, None] * width + column[None, None, :]
        total += tl.sum(tl.load(at, same[:, :, None] & wide[:, None, :], other=0.0), 1)
        later += stride
        goes_on &= _key_at(keys, later * length, count, row_count) == key
    place = tl.load(places + last, owns, other=0).to(tl.int64) - 1
    store(sums + place[:, None] * width + column[None, :], total, (owns & (place >= 0))[:, None] & wide)
