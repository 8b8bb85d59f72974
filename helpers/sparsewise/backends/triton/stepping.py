"""The fused update: each row is fetched once, caught up, stepped and rounded, by one program."""

import triton
import triton.language as tl

from sparsewise.backends import backlog
from sparsewise.backends.triton.history import caught_up
from sparsewise.backends.triton.hyperparameters import at_step
from sparsewise.backends.triton.launching import kernel
from sparsewise.backends.triton.numbers import at_random, load, root, store

_SWEEP_EVERY = tl.constexpr(backlog.SWEEP_EVERY)


@triton.jit
def _effective(f: tl.tuple, gradient: tl.tensor, weight: tl.tensor) -> tl.tensor:
    g = gradient * f.sign
    return tl.where(f.l2 != 0, g + weight * f.l2, g)  # 0 * inf would be NaN


@kernel
def update(
    weights: tl.tensor, means: tl.tensor, squares: tl.tensor, slots: tl.tensor, steps: tl.tensor, last: tl.tensor,
    history: tl.tensor, clock: tl.tensor, ring: int, seed: int, first_row: int, row_step: int,
    rows: tl.tensor, count: int, row_count: int, row_squares: tl.tensor, peaks: tl.tensor, velocities: tl.tensor,
    gradients: tl.tensor, f: tl.tuple, rate: tl.tensor, skip: tl.tensor, width: tl.constexpr, lanes: tl.constexpr,
    columns: tl.constexpr,
) -> None:  # fmt: skip
    """Without `gradients` it only catches rows up; without `rows` too, those whose turn the clock says it is."""
    position = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    if rows is None:
        sweeps, now = (ring - 1) // _SWEEP_EVERY, tl.load(clock)
        turn = now // _SWEEP_EVERY % sweeps
        row = row_count * turn // sweeps + position
        there = (row < row_count * (turn + 1) // sweeps) & (now % _SWEEP_EVERY == 0)
    else:
        row = tl.load(rows + position, position < count, other=-1)
        before = tl.load(rows + position - 1, (position > 0) & (position < count), other=-1)
        there = (row >= 0) & (row < row_count) & (row != before)
    if gradients is not None:
        lr, shrink, mean_gain, root_scale = at_step(f, rate, steps, tl.float32)
        if skip is not None:
            there &= tl.load(skip).to(tl.int32) == 0
    if last is not None:
        since, now = tl.load(last + row, there, other=0), tl.load(clock)
        behind = there & (since < now)
        if gradients is None:
            there = behind
    slot, has_place = row, there
    if slots is not None:
        slot = tl.load(slots + row, there, other=0).to(tl.int64)
        has_place = there & (slot > 0)
    if row_squares is not None:
        totals = tl.zeros((lanes, columns), tl.float32)
        for start in range(0, width, columns):
            column = (start + tl.arange(0, columns))[None, :]
            inside = there[:, None] & (column < width)
            decays = column < tl.where(f.l2 != 0, width, 0)
            decayed = load(weights + row[:, None] * width + column, inside & decays)
            g = _effective(f, load(gradients + position[:, None] * width + column, inside), decayed)
            totals += g * g
        row_square = load(row_squares + slot, there) * f.square_keep + f.square_gain * (
            tl.sum(totals, 1) / width
        )

    for start in range(0, width, columns):
        place = start + tl.arange(0, columns)
        wide = (place < width)[None, :]
        inside, kept = there[:, None] & wide, has_place[:, None] & wide
        stored, at = weights + row[:, None] * width + place[None, :], slot[:, None] * width + place[None, :]
        weight = load(stored, inside)
        mean = tl.zeros_like(weight) if means is None else load(means + at, inside)
        square = tl.zeros_like(weight) if squares is None else load(squares + at, inside)
        if last is not None:
            weight, mean, square = caught_up(
                weight, mean, square, since, behind, history, clock, ring, squares is not None
            )
        if gradients is not None:
            direction = _effective(
                f, load(gradients + position[:, None] * width + place[None, :], inside), weight
            )
            if squares is not None:
                square = square * f.square_keep + f.square_gain * direction * direction
            if means is not None:
                mean = mean * f.mean_keep + mean_gain * direction
                mixed = tl.where(f.gradient_share != 0, direction + f.mean_share * mean, mean)
                direction = tl.where(f.mean_share != 0, mixed, direction)
            if squares is not None:
                variance = tl.where(f.centered != 0, square - mean * mean, square)
                if peaks is not None:
                    variance = tl.maximum(
                        load(peaks + at, inside), variance, propagate_nan=tl.PropagateNan.ALL
                    )
                    tl.store(peaks + at, variance, kept)
                direction /= root(variance) * root_scale + f.eps
            if row_squares is not None:
                direction /= (root(row_square) * root_scale + f.eps)[:, None]
            if velocities is not None:
                direction += load(velocities + at, inside) * f.velocity_keep
                tl.store(velocities + at, direction, kept)
            weight = weight * shrink - lr * direction
        weight = at_random(
            weight, weights, first_row + row * row_step, place, steps, seed, gradients is not None
        )
        store(stored, weight, inside)
        if means is not None:
            tl.store(means + at, mean, kept)
        if squares is not None:
            tl.store(squares + at, square, kept)

    if row_squares is not None or last is not None:
        tl.debug_barrier()  # each of a row's threads has read these by now, and one of them writes
    if row_squares is not None:
        tl.store(row_squares + slot, row_square, there)
    if last is not None:
        tl.store(last + row, (now if gradients is None else now + 1).to(tl.int32), there)
