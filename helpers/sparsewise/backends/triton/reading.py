"""Lookups: rows one by one or summed in bags, caught up on the way out. An id outside the table reads nothing."""

import triton
import triton.language as tl

from sparsewise.backends.triton.history import caught_up
from sparsewise.backends.triton.launching import kernel
from sparsewise.backends.triton.numbers import at_random, load, store

DEPTH = tl.constexpr(8)


@triton.jit
def _fetch(
    weights: tl.tensor, means: tl.tensor, squares: tl.tensor, slots: tl.tensor, steps: tl.tensor, last: tl.tensor,
    history: tl.tensor, clock: tl.tensor, ring: int, seed: int, first_row: int, row_step: int, row: tl.tensor,
    there: tl.tensor, column: tl.tensor, width: tl.constexpr,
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
        weight = at_random(weight, weights, first_row + row * row_step, column, steps, seed, False)
    return weight


@kernel
def gather(
    weights: tl.tensor, means: tl.tensor, squares: tl.tensor, slots: tl.tensor, steps: tl.tensor, last: tl.tensor,
    history: tl.tensor, clock: tl.tensor, ring: int, seed: int, first_row: int, row_step: int, ids: tl.tensor,
    output: tl.tensor, count: int, row_count: int, width: tl.constexpr, lanes: tl.constexpr, columns: tl.constexpr,
) -> None:  # fmt: skip
    position = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    column = tl.program_id(1) * columns + tl.arange(0, columns)
    row = tl.load(ids + position, position < count, other=-1).to(tl.int64)
    there = (row >= 0) & (row < row_count)
    weight = _fetch(
        weights, means, squares, slots, steps, last, history, clock, ring, seed, first_row, row_step, row, there,
        column, width,
    )  # fmt: skip
    inside = (position < count)[:, None] & (column < width)[None, :]
    store(output + position[:, None] * width + column[None, :], weight, inside)


@kernel
def pool(
    weights: tl.tensor, means: tl.tensor, squares: tl.tensor, slots: tl.tensor, steps: tl.tensor, last: tl.tensor,
    history: tl.tensor, clock: tl.tensor, ring: int, seed: int, first_row: int, row_step: int, ids: tl.tensor,
    bounds: tl.tensor, sources: tl.tensor, scales: tl.tensor, sizes: tl.tensor, output: tl.tensor, count: int,
    row_count: int, padding: int, bag_count: int, width: tl.constexpr, lanes: tl.constexpr, columns: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane's bag is read `DEPTH` ids at a time, into that many running sums.

    For the backward pass, `sources` gets each id's bag. `sizes`, given for a mean, gets each bag's divisor.
    """
    first_bag, reader = tl.program_id(0).to(tl.int64) * lanes, tl.arange(0, lanes * DEPTH)
    column = tl.program_id(1) * columns + tl.arange(0, columns)
    its_bag, leads = first_bag + reader // DEPTH, tl.program_id(1) == 0
    start = tl.maximum(tl.load(bounds + its_bag, its_bag < bag_count, other=0), 0).to(tl.int64)
    stop = tl.minimum(tl.load(bounds + its_bag + 1, its_bag < bag_count, other=0), count).to(tl.int64)
    position, left = tl.minimum(start, count) + reader % DEPTH, tl.max(tl.maximum(stop, 0) - start)
    totals, counts = tl.zeros((lanes * DEPTH, columns), tl.float32), tl.zeros((lanes * DEPTH,), tl.float32)
    row = tl.load(ids + position, position < stop, other=-1).to(tl.int64)
    while left > 0:
        # The next ids travel beside these rows.
        coming = tl.load(ids + position + DEPTH, position + DEPTH < stop, other=-1).to(tl.int64)
        there = (row >= 0) & (row < row_count) & (row != padding)
        weight = _fetch(
            weights, means, squares, slots, steps, last, history, clock, ring, seed, first_row, row_step, row, there,
            column, width,
        )  # fmt: skip
        if scales is not None:
            weight *= load(scales + position, there)[:, None]
        if sources is not None:
            tl.store(sources + position, its_bag.to(tl.int32), there & leads)
        totals, counts = totals + weight, counts + there.to(tl.float32)
        row, position, left = coming, position + DEPTH, left - DEPTH
    bag, total = first_bag + tl.arange(0, lanes), tl.sum(tl.reshape(totals, (lanes, DEPTH, columns)), 1)
    if sizes is not None:
        size = tl.maximum(tl.sum(tl.reshape(counts, (lanes, DEPTH)), 1), 1.0)
        tl.store(sizes + bag, size, (bag < bag_count) & leads)
        total /= size[:, None]
    inside = (bag < bag_count)[:, None] & (column < width)[None, :]
    store(output + bag[:, None] * width + column[None, :], total, inside)
