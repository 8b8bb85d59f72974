"""The fused update: each row is fetched once, caught up, stepped and rounded."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsewise.kernels.cpu.catch_up import catch_up, rows_of, slot_of
from sparsewise.kernels.cpu.memory import AT_ONCE, look_ahead, prefetch, prefetch_rows, row_of
from sparsewise.kernels.cpu.precision import load, row_key, store, widen, workspace
from sparsewise.kernels.cpu.threads import share
from sparsewise.kernels.formula import Formula
from sparsewise.kernels.jit import cached, inner


@inner(fastmath={"reassoc"})
def _add_in_any_order(total: float, addend: float) -> float:
    return total + addend


@inner
def _effective(f: Formula, gradient: Any, weight: float) -> float:
    g = f.sign * widen(gradient)
    return g + f.l2 * weight if f.l2 else g  # 0 * inf would be NaN


@inner
def _step_row(
    f: Formula, gradient: Any, weight: Any, mean: Any, square: Any, row_square: Any, peak: Any, velocity: Any,
    width: int, real: Any,
) -> None:  # fmt: skip
    if row_square is not None:
        total = real(0)
        for column in range(width):
            g = _effective(f, gradient[column], weight[column])
            total = _add_in_any_order(total, g * g)
        row_square[0] = row_square[0] * f.square_keep + f.square_gain * (total / real(width))
        row_scale = real(1) / (np.sqrt(row_square[0]) * f.root_scale + f.eps)
    for column in range(width):
        old = weight[column]
        direction = g = _effective(f, gradient[column], old)
        m = real(0)
        if mean is not None:
            mean[column] = m = mean[column] * f.mean_keep + f.mean_gain * g
            if f.mean_share:
                direction = g + f.mean_share * m if f.gradient_share else m
        if square is not None:
            square[column] = v = square[column] * f.square_keep + f.square_gain * g * g
            if peak is not None:
                peak[column] = v = np.maximum(peak[column], v)
            direction /= np.sqrt(v - m * m if f.centered else v) * f.root_scale + f.eps
        if row_square is not None:
            direction *= row_scale
        if velocity is not None:
            velocity[column] = direction = velocity[column] * f.velocity_keep + direction
        weight[column] = old * f.shrink - f.lr * direction


@inner
def _rows_at(position: int, rows: Any, gradient: Any, weight: Any, mean: Any, square: Any, slots: Any) -> Any:
    return (*rows_of(row_of(rows, 0)[position], weight, mean, square, slots), row_of(gradient, position))


@inner
def _update(
    part: int, parts: int, scratch: Any, rows: Any, gradient: Any, coefficients: Any, row_square: Any, peak: Any,
    velocity: Any, weight: Any, mean: Any, square: Any, slots: Any, last: Any, history: Any, now: int,
    first_open: int, noise_key: int,
) -> None:  # fmt: skip
    c, real, width = coefficients, scratch.dtype.type, weight.shape[1]
    f = Formula(c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8], c[9], c[10], c[11], c[12], c[13])
    stop = len(rows) * (part + 1) // parts
    early = look_ahead(weight, 2 + (mean is not None) + (square is not None))
    for position in range(len(rows) * part // parts, stop):
        prefetch((row_of(slots, 0), row_of(last, 0)), rows[min(position + 2 * early + AT_ONCE, stop - 1)])
        prefetch((row_of(row_square, 0),), rows[min(position + early, stop - 1)])
        if position % AT_ONCE == 0:
            for soon in range(position + early, position + early + AT_ONCE):
                prefetch(_rows_at(min(soon, stop - 1), rows, gradient, weight, mean, square, slots), 0)
        coming = _rows_at(min(position + early, stop - 1), rows, gradient, weight, mean, square, slots)
        prefetch_rows(coming, width, 1)

        row = rows[position]
        slot = slot_of(slots, row)
        stored = row_of(weight, row)
        work = workspace(stored, row_of(scratch, part))
        m, v = row_of(mean, slot), row_of(square, slot)
        if weight.itemsize == 2:
            load(stored, work, width)
        if last is not None:
            if last[row] != now:
                catch_up(
                    work,
                    work,
                    m,
                    v,
                    width,
                    history,
                    last[row],
                    now,
                    first_open,
                    real,
                    slots is None or slot > 0,
                )
            last[row] = now + (gradient is not None)
        if gradient is not None:
            extras = row_of(row_square, slot), row_of(peak, slot), row_of(velocity, slot)
            _step_row(f, row_of(gradient, position), work, m, v, *extras, width, real)
        store(work, stored, width, row_key(noise_key, row))


@cached
def update(openmp: int, threads: int, parts: int, *arguments: Any) -> None:
    share(_update, openmp, threads, parts, arguments)
