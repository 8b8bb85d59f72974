"""The fused update: each row is fetched once, caught up, stepped and rounded."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsewise.backends.formula import Coefficients, Formula, at_step
from sparsewise.backends.numba.catch_up import catch_up, rows_of, slot_of, table_at
from sparsewise.backends.numba.history import advance
from sparsewise.backends.numba.jit import cached, inner
from sparsewise.backends.numba.lanes import (
    half_line,
    maximum,
    one_number,
    put,
    quarter_line,
    read,
    sqrt,
    whole_line,
)
from sparsewise.backends.numba.memory import array_at, row_of
from sparsewise.backends.numba.precision import row_key, store, widened
from sparsewise.backends.numba.prefetching import AT_ONCE, look_ahead, prefetch, prefetch_rows
from sparsewise.backends.numba.threads import scratch_rows, share, split

_at_step = inner(at_step)


@inner(fastmath={"reassoc"})
def _add_in_any_order(total: float, addend: float) -> float:
    return total + addend


@inner
def _effective(f: Coefficients, gradient: Any, weight: Any) -> Any:
    g = f.sign * gradient
    return g + f.l2 * weight if f.l2 else g  # 0 * inf would be NaN


@inner
def _step_span(
    f: Coefficients, at: int, span: Any, row_scale: float, gradient: Any, weight: Any, mean: Any, square: Any,
    row_square: Any, peak: Any, velocity: Any,
) -> None:  # fmt: skip
    old = read(weight, at, span)
    direction = g = m = _effective(f, read(gradient, at, span), old)
    if mean is not None:
        m = put(mean, at, read(mean, at, span) * f.mean_keep + f.mean_gain * g)
        if f.mean_share:
            direction = g + f.mean_share * m if f.gradient_share else m
    if square is not None:
        v = put(square, at, read(square, at, span) * f.square_keep + f.square_gain * g * g)
        if peak is not None:
            v = put(peak, at, maximum(read(peak, at, span), v))
        direction = direction / (sqrt(v - m * m if f.centered else v) * f.root_scale + f.eps)
    if row_square is not None:
        direction = direction * row_scale
    if velocity is not None:
        direction = put(velocity, at, read(velocity, at, span) * f.velocity_keep + direction)
    put(weight, at, old * f.shrink - f.lr * direction)


@inner
def _step_while_it_fits(
    f: Coefficients, at: int, width: int, span: Any, count: int, row_scale: float, rows: Any
) -> int:
    while at + count <= width:
        _step_span(f, at, span, row_scale, *rows)
        at += count
    return at


@inner
def _step_row(
    f: Coefficients, gradient: Any, weight: Any, mean: Any, square: Any, row_square: Any, peak: Any, velocity: Any,
    width: int, real: Any, coming: Any, following: Any,
) -> None:  # fmt: skip
    """With each line that it steps, it asks for one of the `coming` rows, and one of the `following`.

    A processor may ignore a prefetch. Asking for each line three times takes a seventh off the update on Zen 4.
    """
    row_scale = real(1)
    if row_square is not None:
        total = real(0)
        for column in range(width):
            g = _effective(f, gradient[column], weight[column])
            total = _add_in_any_order(total, g * g)
        row_square[0] = row_square[0] * f.square_keep + f.square_gain * (total / real(width))
        row_scale = real(1) / (np.sqrt(row_square[0]) * f.root_scale + f.eps)
    rows, at = (gradient, weight, mean, square, row_square, peak, velocity), 0
    line, in_line = whole_line(weight)
    while at + in_line <= width:
        prefetch(coming, at)
        _step_span(f, at, line, row_scale, *rows)
        prefetch(following, at)
        at += in_line
        prefetch(coming, min(at, width - 1))
    if at < width:
        prefetch(coming, width - 1)
        at = _step_while_it_fits(f, at, width, *half_line(weight), row_scale, rows)
        at = _step_while_it_fits(f, at, width, *quarter_line(weight), row_scale, rows)
        _step_while_it_fits(f, at, width, *one_number(weight), row_scale, rows)


@inner
def _rows_at(position: int, rows: Any, gradient: Any, weight: Any, mean: Any, square: Any, slots: Any) -> Any:
    return (*rows_of(row_of(rows, 0)[position], weight, mean, square, slots), row_of(gradient, position))


@inner
def _update(
    part: int, parts: int, scratch: Any, rows: Any, gradient: Any, f: Coefficients, row_square: Any, peak: Any,
    velocity: Any, weight: Any, mean: Any, square: Any, slots: Any, last: Any, history: Any, now: int,
    first_open: int, noise_key: int,
) -> None:  # fmt: skip
    real, width = scratch.dtype.type, weight.shape[1]
    stop = len(rows) * (part + 1) // parts
    early = look_ahead(weight, 2 + (mean is not None) + (square is not None))
    for position in range(len(rows) * part // parts, stop):
        prefetch((row_of(slots, 0), row_of(last, 0)), rows[min(position + 2 * early + AT_ONCE, stop - 1)])
        prefetch((row_of(row_square, 0),), rows[min(position + early, stop - 1)])
        if position % AT_ONCE == 0:
            for soon in range(position + early, position + early + AT_ONCE):
                prefetch(_rows_at(min(soon, stop - 1), rows, gradient, weight, mean, square, slots), 0)
        coming = _rows_at(min(position + early, stop - 1), rows, gradient, weight, mean, square, slots)

        row = rows[position]
        slot = slot_of(slots, row)
        stored = row_of(weight, row)
        work = widened(stored, row_of(scratch, part), width)
        m, v = row_of(mean, slot), row_of(square, slot)
        if last is not None:
            if last[row] < now:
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
            last[row] = max(last[row], now + (gradient is not None))
        if gradient is None:
            prefetch_rows(coming, width, 1)
        else:
            g = widened(row_of(gradient, position), row_of(scratch, parts + part), width)
            extras = row_of(row_square, slot), row_of(peak, slot), row_of(velocity, slot)
            following = _rows_at(min(position + 1, stop - 1), rows, gradient, weight, mean, square, slots)
            _step_row(f, g, work, m, v, *extras, width, real, coming, following)
        store(work, stored, width, row_key(noise_key, row))


@inner
def _record(history: Any, clock_at: Any, formula: Formula, step: float, square: Any, double: bool) -> None:
    if history is not None:
        clock = array_at(clock_at, (2,), np.int64)
        advance(history, clock, _at_step(formula, step, np.float64), square is not None, double)


@cached
def update(
    openmp: int, allowed: int, table: Any, c: Any, rows_at: int, count: int, gradient_at: Any, gradient_dtype: Any,
    row_square_at: Any, peak_at: Any, velocity_at: Any,
) -> None:  # fmt: skip
    """Without a gradient it only catches the rows up. Being one native call, it cannot be interrupted."""
    real, row_count, width, clock_at, step_at = table[1], table[2], table[3], table[11], table[12]
    formula, step = Formula(*c), array_at(step_at, (1,), np.float64)
    threads, parts = split(count, width, allowed)
    scratch, arrays = scratch_rows(2 * parts, width, real), table_at(gradient_at is not None, *table)
    arguments = (
        scratch,
        array_at(rows_at, (count,), np.int64),
        array_at(gradient_at, (count, width), gradient_dtype),
        _at_step(formula, step[0] + 1, real.type),
        array_at(row_square_at, (row_count, 1), real),
        array_at(peak_at, (row_count, width), real),
        array_at(velocity_at, (row_count, width), real),
    )
    share(_update, openmp, threads, parts, arguments + arrays)
    if gradient_at is not None:
        step[0] += 1
        _record(arrays[5], clock_at, formula, step[0], arrays[2], scratch.itemsize == 8)
