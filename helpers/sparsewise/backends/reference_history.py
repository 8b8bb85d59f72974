"""The reference's history of missed steps, in plain torch. `backlog` explains its entries."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparsewise.backends.backlog import (
    ANCHOR,
    CLOSE_EVERY,
    MAX_PAIRS,
    MEAN_MEAN,
    NEGLIGIBLE,
    PAIR_SPAN,
    PAIRS,
    SMALLEST_E,
    SQUARE_SQUARE,
    SUMS,
    TERMS,
    WEIGHT_WEIGHT,
    WORTH_A_PAIR,
    Backlog,
    no_steps,
)
from sparsewise.backends.formula import Coefficients


def missed_by(backlog: Backlog, rows: Tensor) -> Tensor:
    """For each row, one entry for all the steps that it has missed."""
    (now, first_open), history = backlog.clock.tolist(), backlog.history
    last, ring = backlog.last[rows].long().clamp(max=now), len(history) - 1
    # Closed entries lack the shared one. Open ones lack nothing, which is what the present step's entry does.
    lacking = torch.where(last < first_open, ring, now % ring)
    return _followed_by(history[last % ring], history[lacking])


def advance(backlog: Backlog, f: Coefficients, drifts: bool, dtype: torch.dtype) -> None:
    """Add the step after the present one. `drifts` says that the rule is Adam's, and `dtype` is the arithmetic's."""
    (now, first_open), history = backlog.clock.tolist(), backlog.history
    ring = len(history) - 1

    def places(start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=history.device) % ring

    first_open = max(first_open, now + 2 - ring)
    still_open, step = places(first_open, now + 1), history.new_tensor(_idle_step(f, drifts, dtype))
    entries = _followed_by(history[still_open], step)
    drifting = entries[:, MEAN_MEAN] > (NEGLIGIBLE * entries[:, SQUARE_SQUARE].sqrt()).clamp(min=1e-25)
    if drifts:
        entries[drifting] = _with_term(entries[drifting], f)
    history[still_open] = entries
    history[ring] = _followed_by(history[ring], step)
    now += 1
    history[now % ring] = no_steps(1, history.device)
    if now % CLOSE_EVERY == 0:
        closed = places(max(0, now + 1 - ring), first_open)
        history[closed] = _followed_by(history[closed], history[ring])
        history[ring] = no_steps(1, history.device)
        first_open = first_open + drifting.tolist().index(True) if drifts and drifting.any() else now
    backlog.clock.copy_(backlog.clock.new_tensor([now, first_open]))


def _idle_step(f: Coefficients, drifts: bool, dtype: torch.dtype) -> list[float]:
    """The linear part of what `f` does to a row whose gradient is 0, as an entry's first five columns."""
    shrink: Any = torch.tensor(f.shrink, dtype=dtype, device="cpu").tolist()  # rounded, as in dense training
    if drifts:
        return [shrink, 0.0, 0.0, f.mean_keep, f.square_keep]
    pull = f.mean_gain * f.l2
    keep = shrink - f.lr * (f.gradient_share * f.l2 + f.mean_share * pull)
    return [keep, -f.lr * f.mean_share * f.mean_keep, pull, f.mean_keep, 1.0]


def _followed_by(entries: Tensor, later: Tensor) -> Tensor:
    """`later` adds no drift. It only scales what `entries` have."""
    first, second = entries[..., :4].unflatten(-1, (2, 2)), later[..., :4].unflatten(-1, (2, 2))
    both = entries.clone()
    both[..., :4] = (second @ first).flatten(-2)
    both[..., SQUARE_SQUARE] *= later[..., SQUARE_SQUARE]
    for sizes in slice(TERMS, ANCHOR, 2), slice(SUMS, None):
        both[..., sizes] *= later[..., WEIGHT_WEIGHT, None]
    return both


def _with_term(entries: Tensor, f: Coefficients) -> Tensor:
    """Add this step's drift to each entry's growing pair, or to a new pair if `e` has moved far."""
    pairs, anchor, sums = entries[:, PAIRS], entries[:, ANCHOR], entries[:, SUMS:]
    root_keep = entries[:, SQUARE_SQUARE].sqrt()
    size = entries[:, MEAN_MEAN] / root_keep
    inverse_e = f.root_scale * root_keep / max(f.eps, SMALLEST_E)
    near = (anchor / PAIR_SPAN < inverse_e) & (inverse_e < anchor * PAIR_SPAN)
    new_pair = (pairs == 0) | (~near & (size > WORTH_A_PAIR) & (pairs < MAX_PAIRS))
    pairs += new_pair
    anchor.copy_(torch.where(new_pair, inverse_e, anchor))
    sums.masked_fill_(new_pair[:, None], 0.0)
    powers = torch.arange(4, device=entries.device)
    sums += (f.lr * size / f.root_scale)[:, None] * (inverse_e / anchor - 1)[:, None] ** powers
    columns = TERMS + 4 * (pairs.long()[:, None] - 1) + powers
    moved = sums[:, :1] >= 1e-300  # False after only steps with a learning rate of 0
    return torch.where(moved, entries.scatter(1, columns, _pair_for(sums, anchor)), entries)


def _pair_for(sums: Tensor, anchor: Tensor) -> Tensor:
    """Two terms, as (a, e, a, e), with the same total, mean, variance and skew as those that were summed."""
    total = sums[:, 0]
    centre, second, third = (sums[:, 1:] / total[:, None]).unbind(1)
    variance = second - centre * centre
    spread = variance > 1e-12
    skew = torch.where(spread, (third - 3 * centre * variance - centre**3) / (2 * variance), 0.0)
    radius = torch.where(spread, (skew * skew + variance).sqrt(), 0.0)
    low_share = torch.where(spread, (skew + radius) / (2 * radius), 0.5)
    low_e = 1 / (anchor * (1 + centre + (skew - radius)).clamp(min=1e-12))
    high_e = 1 / (anchor * (1 + centre + (skew + radius)).clamp(min=1e-12))
    return torch.stack([total * low_share, low_e, total * (1 - low_share), high_e], 1)
