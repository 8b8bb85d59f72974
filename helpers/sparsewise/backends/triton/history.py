"""Reads and extends the history of missed steps on the device. `backends.backlog` explains its entries."""

import triton
import triton.language as tl

from sparsewise.backends import backlog
from sparsewise.backends.triton.hyperparameters import at_step
from sparsewise.backends.triton.launching import kernel
from sparsewise.backends.triton.numbers import root

WEIGHT_WEIGHT, WEIGHT_MEAN = tl.constexpr(backlog.WEIGHT_WEIGHT), tl.constexpr(backlog.WEIGHT_MEAN)
MEAN_WEIGHT, MEAN_MEAN = tl.constexpr(backlog.MEAN_WEIGHT), tl.constexpr(backlog.MEAN_MEAN)
SQUARE_SQUARE, PAIRS = tl.constexpr(backlog.SQUARE_SQUARE), tl.constexpr(backlog.PAIRS)
TERMS, MAX_PAIRS = tl.constexpr(backlog.TERMS), tl.constexpr(backlog.MAX_PAIRS)
ANCHOR, SUMS, ENTRY_SIZE = map(tl.constexpr, (backlog.ANCHOR, backlog.SUMS, backlog.ENTRY_SIZE))
NEGLIGIBLE, WORTH_A_PAIR = tl.constexpr(backlog.NEGLIGIBLE), tl.constexpr(backlog.WORTH_A_PAIR)
PAIR_SPAN, SMALLEST_E = tl.constexpr(backlog.PAIR_SPAN), tl.constexpr(backlog.SMALLEST_E)
CLOSE_EVERY = tl.constexpr(backlog.CLOSE_EVERY)


@triton.jit
def _linear(entry: tl.tensor, real: tl.constexpr) -> tl.tuple:
    return (
        tl.load(entry + WEIGHT_WEIGHT).to(real),
        tl.load(entry + WEIGHT_MEAN).to(real),
        tl.load(entry + MEAN_WEIGHT).to(real),
        tl.load(entry + MEAN_MEAN).to(real),
        tl.load(entry + SQUARE_SQUARE).to(real),
    )


@triton.jit
def _followed_by(first: tl.tuple, later: tl.tuple) -> tl.tuple:
    return (
        later[0] * first[0] + later[1] * first[2],
        later[0] * first[1] + later[1] * first[3],
        later[2] * first[0] + later[3] * first[2],
        later[2] * first[1] + later[3] * first[3],
        later[4] * first[4],
    )


@triton.jit
def caught_up(
    weight: tl.tensor, mean: tl.tensor, square: tl.tensor, since: tl.tensor, behind: tl.tensor, history: tl.tensor,
    clock: tl.tensor, ring: int, drifts: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile of rows, of which those that are `behind` get the steps that they missed."""
    now, first_open = tl.load(clock).to(tl.int32), tl.load(clock + 1).to(tl.int32)
    since = tl.where(behind, since, now)
    entry = history + (since % ring).to(tl.int64) * ENTRY_SIZE
    # The entry of the present step changes nothing, which is all that open entries lack.
    rest = _linear(
        history + tl.where(since < first_open, ring, now % ring).to(tl.int64) * ENTRY_SIZE, tl.float32
    )
    keep, push, pull, mean_keep, square_keep = _followed_by(_linear(entry, tl.float32), rest)
    result = weight * keep[:, None]
    if drifts:
        rooted, term, pairs = root(square), 0, tl.max(tl.load(entry + PAIRS).to(tl.int32))
        while term < 4 * pairs:
            size = tl.load(entry + TERMS + term).to(tl.float32) * rest[0]
            result -= mean * (
                size[:, None] / (rooted + tl.load(entry + TERMS + term + 1).to(tl.float32)[:, None])
            )
            term += 2
        moved = mean * mean_keep[:, None]
    else:
        result += mean * push[:, None]
        moved = mean * mean_keep[:, None] + weight * pull[:, None]
    stale = behind[:, None]
    return tl.where(stale, result, weight), tl.where(stale, moved, mean), square * square_keep[:, None]


@triton.jit
def _reset(entry: tl.tensor) -> None:
    column = tl.arange(0, 32)
    is_e = (column > TERMS) & (column < ANCHOR) & (column % 2 == 1)
    ones = (column == WEIGHT_WEIGHT) | (column == MEAN_MEAN) | (column == SQUARE_SQUARE) | is_e
    tl.store(entry + column, ones.to(tl.float64), column < ENTRY_SIZE)


@triton.jit
def _follow(entry: tl.tensor, there: tl.tensor, later: tl.tuple) -> tl.tuple:
    """Every lane loads before any stores: Triton may give one address to several threads."""
    linear = _followed_by(_linear(entry, tl.float64), later)
    column = tl.arange(0, 32)[None, :]
    scaled = (column >= TERMS) & (column < ANCHOR) & (column % 2 == 0) | (column >= SUMS) & (
        column < ENTRY_SIZE
    )
    sizes = tl.load(entry[:, None] + column, there[:, None] & scaled, other=0.0)
    tl.debug_barrier()
    tl.store(entry[:, None] + column, sizes * later[0], there[:, None] & scaled)
    for place in tl.static_range(5):
        tl.store(entry + place, linear[place], there)
    tl.debug_barrier()
    return linear


@triton.jit
def _add_term(
    entry: tl.tensor, there: tl.tensor, mean_keep: tl.tensor, square_keep: tl.tensor, lr: tl.tensor,
    root_scale: tl.tensor, eps: tl.tensor,
) -> None:  # fmt: skip
    """Fold one step's drift into the pair that is growing, for many entries at once."""
    root_keep = tl.sqrt(tl.where(there, square_keep, 1.0))
    size, inverse_e = mean_keep / root_keep, root_scale * root_keep / tl.maximum(eps, SMALLEST_E)
    pairs, anchor = tl.load(entry + PAIRS), tl.load(entry + ANCHOR)
    far = (inverse_e <= anchor / PAIR_SPAN) | (inverse_e >= anchor * PAIR_SPAN)
    fresh = (pairs == 0) | (far & (size > WORTH_A_PAIR) & (pairs < MAX_PAIRS))
    pairs, anchor = pairs + fresh.to(tl.float64), tl.where(fresh, inverse_e, anchor)
    addend, offset = lr * size / root_scale, inverse_e / anchor - 1
    total = tl.where(fresh, 0.0, tl.load(entry + SUMS)) + addend
    first = tl.where(fresh, 0.0, tl.load(entry + SUMS + 1)) + addend * offset
    second = tl.where(fresh, 0.0, tl.load(entry + SUMS + 2)) + addend * offset * offset
    third = tl.where(fresh, 0.0, tl.load(entry + SUMS + 3)) + addend * offset * offset * offset
    tl.debug_barrier()
    tl.store(entry + PAIRS, pairs, there)
    growing = (anchor, total, first, second, third)
    for place in tl.static_range(5):
        tl.store(entry + ANCHOR + place, growing[place], there)
    there &= total > 0
    divisor = tl.where(there, total, 1.0)
    centre = first / divisor
    variance = second / divisor - centre * centre
    spread = variance > 1e-12
    variance = tl.where(spread, variance, 1.0)
    skew = (third / divisor - 3 * centre * variance - centre * centre * centre) / (2 * variance)
    radius = tl.sqrt(skew * skew + variance)
    low, high = tl.where(spread, skew - radius, 0.0), tl.where(spread, skew + radius, 0.0)
    low_share = tl.where(spread, (skew + radius) / (2 * radius), 0.5)
    term = entry + TERMS + 4 * (pairs.to(tl.int32) - 1)
    tl.store(term, total * low_share, there)
    tl.store(term + 1, 1 / (anchor * tl.maximum(1 + centre + low, 1e-12)), there)
    tl.store(term + 2, total * (1 - low_share), there)
    tl.store(term + 3, 1 / (anchor * tl.maximum(1 + centre + high, 1e-12)), there)


@triton.jit
def _advance(
    f: tl.tuple, rate: tl.tensor, steps: tl.tensor, history: tl.tensor, clock: tl.tensor, ring: int,
    drifts: tl.constexpr, lanes: tl.constexpr,
) -> None:  # fmt: skip
    lr, shrink, mean_gain, root_scale = at_step(f, rate, steps, tl.float64)
    l2, mean_keep = tl.cast(f.l2, tl.float64), tl.cast(f.mean_keep, tl.float64)
    if drifts:
        idle = (shrink, l2 * 0, l2 * 0, mean_keep, tl.cast(f.square_keep, tl.float64))
    else:
        pull = mean_gain * l2
        keep = shrink - lr * (l2 * f.gradient_share + pull * f.mean_share)
        idle = (keep, -lr * f.mean_share * mean_keep, pull, mean_keep, l2 * 0 + 1)
    now = tl.load(clock) + 1
    first_open = tl.maximum(tl.load(clock + 1), now + 1 - ring)
    start, first_drifting = first_open, now
    while start <= now:  # the lane of `now` takes the entry that the closed ones share
        past = start + tl.arange(0, lanes)
        entry = history + tl.where(past < now, past % ring, ring) * ENTRY_SIZE
        linear = _follow(entry, past <= now, idle)
        if drifts:
            moving = (past < now) & (linear[3] > tl.maximum(tl.sqrt(linear[4]) * NEGLIGIBLE, 1e-25))
            _add_term(entry, moving, linear[3], linear[4], lr, root_scale, tl.cast(f.eps, tl.float64))
            first_drifting = tl.minimum(first_drifting, tl.min(tl.where(moving, past, now)))
        start += lanes
    _reset(history + now % ring * ENTRY_SIZE)
    if now % CLOSE_EVERY == 0:
        shared = history + ring * ENTRY_SIZE
        lacking, start = _linear(shared, tl.float64), tl.maximum(now + 1 - ring, 0)
        while start < first_open:
            closed = start + tl.arange(0, lanes)
            _follow(history + closed % ring * ENTRY_SIZE, closed < first_open, lacking)
            start += lanes
        tl.debug_barrier()
        _reset(shared)
        first_open = first_drifting
    tl.store(clock, now)
    tl.store(clock + 1, first_open)


@kernel
def count_step(
    squares: tl.tensor, steps: tl.tensor, history: tl.tensor, clock: tl.tensor, ring: int, f: tl.tuple,
    rate: tl.tensor, skip: tl.tensor, lanes: tl.constexpr,
) -> None:  # fmt: skip
    """One program, after `update`, all of whose programs read the counters."""
    taken = tl.load(steps)
    tl.debug_barrier()
    if True if skip is None else tl.load(skip).to(tl.int32) == 0:
        if history is not None:
            _advance(f, rate, steps, history, clock, ring, squares is not None, lanes)
        tl.store(steps, taken + 1)
