"""Extends the history of missed steps by one step, on the host. `backends.backlog` explains its entries."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sparsewise.backends.backlog import (
    ANCHOR,
    CLOSE_EVERY,
    MAX_PAIRS,
    MEAN_MEAN,
    MEAN_WEIGHT,
    NEGLIGIBLE,
    PAIR_SPAN,
    PAIRS,
    SMALLEST_E,
    SQUARE_SQUARE,
    SUMS,
    TERMS,
    WEIGHT_MEAN,
    WEIGHT_WEIGHT,
    WORTH_A_PAIR,
)
from sparsewise.backends.formula import Coefficients
from sparsewise.backends.numba.jit import cached, inner


@inner
def _reset(entry: np.ndarray) -> None:
    for column in range(len(entry)):
        entry[column] = TERMS < column < ANCHOR and column % 2 == 1
    entry[WEIGHT_WEIGHT] = entry[MEAN_MEAN] = entry[SQUARE_SQUARE] = 1.0


@inner
def _follow_with(entry: np.ndarray, later: Any) -> None:
    for top, bottom in ((WEIGHT_WEIGHT, MEAN_WEIGHT), (WEIGHT_MEAN, MEAN_MEAN)):
        weight, mean = entry[top], entry[bottom]
        entry[top] = later[WEIGHT_WEIGHT] * weight + later[WEIGHT_MEAN] * mean
        entry[bottom] = later[MEAN_WEIGHT] * weight + later[MEAN_MEAN] * mean
    entry[SQUARE_SQUARE] *= later[SQUARE_SQUARE]
    for term in range(TERMS, TERMS + 4 * int(entry[PAIRS]), 2):
        entry[term] *= later[WEIGHT_WEIGHT]
    for column in range(SUMS, SUMS + 4):
        entry[column] *= later[WEIGHT_WEIGHT]


@inner
def _drifts(entry: np.ndarray) -> bool:
    return entry[MEAN_MEAN] > max(NEGLIGIBLE * math.sqrt(entry[SQUARE_SQUARE]), 1e-25)


@inner
def _add_term(entry: np.ndarray, lr: float, root_scale: float, eps: float) -> None:
    root_keep = math.sqrt(entry[SQUARE_SQUARE])
    size = entry[MEAN_MEAN] / root_keep
    inverse_e = root_scale * root_keep / max(eps, SMALLEST_E)
    far = not entry[ANCHOR] / PAIR_SPAN < inverse_e < entry[ANCHOR] * PAIR_SPAN
    if entry[PAIRS] == 0 or (far and size > WORTH_A_PAIR and entry[PAIRS] < MAX_PAIRS):
        entry[PAIRS] += 1
        entry[ANCHOR] = inverse_e
        entry[SUMS] = entry[SUMS + 1] = entry[SUMS + 2] = entry[SUMS + 3] = 0.0
    addend, offset = lr * size / root_scale, inverse_e / entry[ANCHOR] - 1
    for power in range(4):
        entry[SUMS + power] += addend
        addend *= offset
    total = entry[SUMS]
    if total < 1e-300:  # only steps with a learning rate of 0 so far
        return
    # Two nodes and weights with the same total, mean, variance and skew as the terms.
    centre, second, third = entry[SUMS + 1] / total, entry[SUMS + 2] / total, entry[SUMS + 3] / total
    variance = second - centre * centre
    low, high, low_share = 0.0, 0.0, 0.5
    if variance > 1e-12:
        skew = (third - 3 * centre * variance - centre**3) / (2 * variance)
        radius = math.sqrt(skew * skew + variance)
        low, high, low_share = skew - radius, skew + radius, (skew + radius) / (2 * radius)
    term = TERMS + 4 * (int(entry[PAIRS]) - 1)
    entry[term], entry[term + 2] = total * low_share, total * (1 - low_share)
    entry[term + 1] = 1 / (entry[ANCHOR] * max(1 + centre + low, 1e-12))
    entry[term + 3] = 1 / (entry[ANCHOR] * max(1 + centre + high, 1e-12))


@inner
def _idle_step(f: Coefficients, drifts: bool, double: bool) -> tuple[float, ...]:
    """The linear part of what `f` does to a row whose gradient is 0."""
    # Dense training multiplies by the rounded factor; near 1, that changes the decay by up to several percent.
    shrink = f.shrink if double else np.float64(np.float32(f.shrink))
    pull = f.mean_gain * f.l2
    if drifts:
        return shrink, 0.0, 0.0, f.mean_keep, f.square_keep
    keep = shrink - f.lr * (f.gradient_share * f.l2 + f.mean_share * pull)
    return keep, -f.lr * f.mean_share * f.mean_keep, pull, f.mean_keep, 1.0


@cached
def advance(history: np.ndarray, clock: np.ndarray, f: Coefficients, drifts: bool, double: bool) -> None:
    """Add the step after the present one."""
    ring, now, step = len(history) - 1, clock[0], _idle_step(f, drifts, double)
    shared, first_open = history[ring], max(clock[1], now + 2 - ring)
    for past in range(first_open, now + 1):
        entry = history[past % ring]
        _follow_with(entry, step)
        if drifts and _drifts(entry):
            _add_term(entry, f.lr, f.root_scale, f.eps)
    _follow_with(shared, step)
    now += 1
    _reset(history[now % ring])
    if now % CLOSE_EVERY == 0:
        for past in range(max(0, now + 1 - ring), first_open):
            _follow_with(history[past % ring], shared)
        _reset(shared)
        while first_open < now and not (drifts and _drifts(history[first_open % ring])):
            first_open += 1
    clock[0], clock[1] = now, first_open
