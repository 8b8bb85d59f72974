"""Lookups: rows one by one or summed in bags, caught up on the way out. An id outside the table reads nothing."""

import triton
import triton.language as tl

from sparsewise.backends.triton.history import caught_up
from sparsewise.backends.triton.numbers import at_random, load, store


@triton.jit
def _fetch(
    weights: tl.tensor, means: tl.tensor, squares: tl.tensor, slots: tl.tensor, steps: tl.tensor, last: tl.tensor,
    history: tl.tensor, clock: tl.tensor, ring: int, seed: int, row: tl.tensor, there: tl.tensor, column: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    wide = (column < width)[None, :]
    weight = load(weights + row[:, None] * width + column[None, :], there[:, None] & wide)
    if last is not None:
        since = tl.load(last + row, there, other=0)
        behind = there & (since < tl.load(clock))
        slot = row if slots is None else tl.load(slots + row, behind, other=0).to(tl.int64)
        at, mean, square = (
            slot[:, None] * width + column[None, :],
            tl.zeros_like(weight),
            tl.zeros_like(weight),
        )
        if means is not None:
            mean = load(means + at, behind[:, None] & wide)
        if squares is not None:
            square = load(squares + at, behind[:, None] & wide)
        weight, mean, square = caught_up(
            weight, mean, square, since, behind, history, clock, ring, squares is not None
        )
        weight = at_random(weight, weights, row, column, steps, seed, False)
    return weight


@triton.jit(do_not_specialize=["ring", "seed", "count", "row_count"])
def gather(
    weights: tl.tensor, means: tl.tensor, squares: tl.tensor, slots: tl.tensor, steps: tl.tensor, last: tl.tensor,
    history: tl.tensor, clock: tl.tensor, ring: int, seed: int, ids: tl.tensor, output: tl.tensor, count: int,
    row_count: int, width: tl.constexpr, lanes: tl.constexpr, columns: tl.constexpr,
) -> None:  # fmt: skip
    position = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    column = tl.program_id(1) * columns + tl.arange(0, columns)
    row = tl.load(ids + position, position < count, other=-1).to(tl.int64)
    there = (row >= 0) & (row < row_count)
    weight = _fetch(
        weights, means, squares, slots, steps, last, history, clock, ring, seed, row, there, column, width
    )
    inside = (position < count)[:, None] & (column < width)[None, :]
    store(output + position[:, None] * width + column[None, :], weight, inside)


@triton.jit(do_not_specialize=["ring", "seed", "count", "row_count", "padding", "bag_count"])
def pool(
    weights: tl.tensor, means: tl.tensor, squares: tl.tensor, slots: tl.tensor, steps: tl.tensor, last: tl.tensor,
    history: tl.tensor, clock: tl.tensor, ring: int, seed: int, ids: tl.tensor, bounds: tl.tensor, scales: tl.tensor,
    sources: tl.tensor, sizes: tl.tensor, output: tl.tensor, count: int, row_count: int, padding: int,
    bag_count: int, width: tl.constexpr, lanes: tl.constexpr, columns: tl.constexpr,
) -> None:  # fmt: skip
    """For the backward pass, `sources` gets each id's bag. `sizes`, given for a mean, gets each bag's divisor."""
    bag = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    column = tl.program_id(1) * columns + tl.arange(0, columns)
    inside, leads = bag < bag_count, tl.program_id(1) == 0
    position = tl.maximum(tl.load(bounds + bag, inside, other=0), 0).to(tl.int64)
    stop = tl.minimum(tl.load(bounds + bag + 1, inside, other=0), count).to(tl.int64)
    total, size = tl.zeros((lanes, columns), tl.float32), tl.zeros((lanes,), tl.float32)
    while tl.max(stop - position) > 0:
        row = tl.load(ids + position, position < stop, other=-1).to(tl.int64)
        there = (row >= 0) & (row < row_count) & (row != padding)
        weight = _fetch(
            weights, means, squares, slots, steps, last, history, clock, ring, seed, row, there, column, width
        )
        if scales is not None:
            weight *= load(scales + position, there)[:, None]
        if sources is not None:
            tl.store(sources + position, bag.to(tl.int32), there & leads)
        total, size, position = total + weight, size + there.to(tl.float32), position + 1
    if sizes is not None:
        size = tl.maximum(size, 1.0)
        tl.store(sizes + bag, size, inside & leads)
        total /= size[:, None]
    store(output + bag[:, None] * width + column[None, :], total, inside[:, None] & (column < width)[None, :])
