"""Checks a batch's ids and sorts them, so that equal ones form runs.

The result is one int32 array of `notes`: a filler row, and then three parts with an entry for each sorted id.
They are its key, its position in the batch, and the number of runs so far, which a bad id makes negative.
"""

import triton
import triton.language as tl

from sparsewise.backends.triton.launching import kernel

BAD = tl.constexpr(-(2**30))


@triton.jit
def parts_of(notes: tl.tensor, count: int) -> tl.tuple:
    keys = notes + 1
    return keys, keys + count, keys + count + count


@triton.jit
def _keys(
    ids: tl.tensor, bounds: tl.tensor, position: tl.tensor, count: int, row_count: int, padding: int, bag_count: int,
) -> tl.tensor:  # fmt: skip
    """A bad id or bound gives -1, which sorts first, and padding sorts last."""
    row = tl.load(ids + position, position < count, other=0).to(tl.int64)
    bad = (row < 0) | (row >= row_count)
    if bounds is not None:
        bag = tl.where(position < count, position, bag_count)
        while tl.min(bag) < bag_count:
            there = bag < bag_count
            start, stop = tl.load(bounds + bag, there, other=0), tl.load(bounds + bag + 1, there, other=0)
            bad |= there & (
                (start > stop) | (bag == 0) & (start != 0) | (bag == bag_count - 1) & (stop != count)
            )
            bag += count
    return tl.where(bad, -1, tl.where(row == padding, row_count, row))


@triton.jit
def _note(
    notes: tl.tensor, position: tl.tensor, source: tl.tensor, key: tl.tensor, before: tl.tensor, after: tl.tensor,
    count: int, row_count: int, padding: int,
) -> tl.tensor:  # fmt: skip
    """Gives 1 where a run starts. The filler is the last row, or the padding row if there is no other."""
    keys, order, _ = parts_of(notes, count)
    inside, first = position < count, position == 0
    tl.store(keys + position, key, inside)
    tl.store(order + position, source.to(tl.int32), inside)
    is_last = (key < row_count) & ((position == count - 1) | (after == row_count))
    alone = first & (key == row_count)
    tl.store(notes + position * 0, tl.where(alone, padding, key), inside & (is_last | alone))
    starts = (first | (key != before)) & (key < row_count)
    return tl.where(first & (key < 0), BAD, starts.to(tl.int32))


@kernel
def group_few(
    ids: tl.tensor, bounds: tl.tensor, notes: tl.tensor, count: int, row_count: int, padding: int, bag_count: int,
    lanes: tl.constexpr,
) -> None:  # fmt: skip
    """All of it in one program, by a bitonic sort. Each key carries its position, which makes the sort stable."""
    position = tl.arange(0, lanes)
    unsorted = _keys(ids, bounds, position.to(tl.int64), count, row_count, padding, bag_count)
    pair, size = (tl.where(position < count, unsorted, row_count) << 32) + position, 1
    while size < count:
        stride, size = size, 2 * size
        while stride > 0:
            other = tl.gather(pair, position ^ stride, 0)
            takes_lower = ((position & stride) == 0) == ((position & size) == 0)
            pair = tl.where(takes_lower == (pair < other), pair, other)
            stride //= 2
    key = (pair >> 32).to(tl.int32)
    before = tl.gather(key, tl.maximum(position - 1, 0), 0)
    after = tl.gather(key, tl.minimum(position + 1, lanes - 1), 0)
    starts = _note(notes, position, pair, key, before, after, count, row_count, padding)
    tl.store(parts_of(notes, count)[2] + position, tl.cumsum(starts, 0), position < count)


@kernel
def to_keys(
    ids: tl.tensor, bounds: tl.tensor, keys: tl.tensor, count: int, row_count: int, padding: int, bag_count: int,
    lanes: tl.constexpr,
) -> None:  # fmt: skip
    """Narrow keys, which torch sorts faster than ids."""
    position = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    key = _keys(ids, bounds, position, count, row_count, padding, bag_count)
    tl.store(keys + position, key.to(keys.dtype.element_ty), position < count)


@kernel
def mark_runs(
    keys: tl.tensor, order: tl.tensor, notes: tl.tensor, count: int, row_count: int, padding: int,
    lanes: tl.constexpr,
) -> None:  # fmt: skip
    """After torch's sort. The last part of the notes still needs its cumulative sum."""
    position = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    inside = position < count
    key = tl.load(keys + position, inside, other=0).to(tl.int32)
    before = tl.load(keys + position - 1, inside & (position > 0), other=0).to(tl.int32)
    after = tl.load(keys + position + 1, position + 1 < count, other=0).to(tl.int32)
    source = tl.load(order + position, inside, other=0)
    starts = _note(notes, position, source, key, before, after, count, row_count, padding)
    tl.store(parts_of(notes, count)[2] + position, starts, inside)
