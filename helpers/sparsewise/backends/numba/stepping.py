"""The fused update: each row is fetched once, caught up, stepped and rounded."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsewise.backends.formula import Coefficients, Formula, at_step
from sparsewise.backends.numba.history import advance
from sparsewise.backends.numba.jit import NoOverlap, cached, inner
from sparsewise.backends.numba.memory import (
    CACHE_LINE,
    array_at,
    look_ahead,
    mapped,
    prefetch,
    prefetch_rows,
    row_of,
)
from sparsewise.backends.numba.precision import store, widened
from sparsewise.backends.numba.table import Addresses, Table, catch_up, row_key, rows_of, table_at
from sparsewise.backends.numba.threads import scratch_rows, share, split

_at_step = inner(at_step)
_SPAN = CACHE_LINE // 4  # columns


@inner(fastmath={"reassoc"})
def _add_in_any_order(total: float, addend: float) -> float:
    return total + addend


@inner
def _effective(f: Coefficients, gradient: float, weight: float) -> float:
    g = f.sign * gradient
    return g + f.l2 * weight if f.l2 else g  # 0 * inf would be NaN


@inner(pipeline_class=NoOverlap)
def _step_span(
    f: Coefficients, start: int, count: int, row_scale: float, gradient: Any, weight: Any, mean: Any, square: Any,
    row_square: Any, peak: Any, velocity: Any,
) -> None:  # fmt: skip
    for column in range(start, start + count):
        old = weight[column]
        direction = g = m = _effective(f, gradient[column], old)
        if mean is not None:
            m = mean[column] = mean[column] * f.mean_keep + f.mean_gain * g
            if f.mean_share:
                direction = g + f.mean_share * m if f.gradient_share else m
        if square is not None:
            v = square[column] = square[column] * f.square_keep + f.square_gain * g * g
            if peak is not None:
                v = peak[column] = np.maximum(peak[column], v)
            direction /= np.sqrt(v - m * m if f.centered else v) * f.root_scale + f.eps
        if row_square is not None:
            direction *= row_scale
        if velocity is not None:
            direction = velocity[column] = velocity[column] * f.velocity_keep + direction
        weight[column] = old * f.shrink - f.lr * direction


@inner
def _step_row(
    f: Coefficients, gradient: Any, weight: Any, mean: Any, square: Any, row_square: Any, peak: Any, velocity: Any,
    width: int, real: Any, coming: Any,
) -> None:  # fmt: skip
    """It asks for the `coming` rows a line at a time, so that memory works while it computes.

    A processor may ignore a prefetch, so each line is asked for twice.
    """
    row_scale = real(1)
    if row_square is not None:
        total = real(0)
        for column in range(width):
            g = _effective(f, gradient[column], weight[column])
            total = _add_in_any_order(total, g * g)
        row_square[0] = row_square[0] * f.square_keep + f.square_gain * (total / real(width))
        row_scale = real(1) / (np.sqrt(row_square[0]) * f.root_scale + f.eps)
    rows, start = (gradient, weight, mean, square, row_square, peak, velocity), 0
    while start + _SPAN <= width:
        prefetch(coming, start)
        _step_span(f, start, _SPAN, row_scale, *rows)
        start += _SPAN
        prefetch(coming, min(start, width - 1))
    if start < width:
        prefetch(coming, width - 1)
        _step_span(f, start, width - start, row_scale, *rows)


@inner
def _update(
    part: int, parts: int, scratch: Any, table: Table, last: Any, rows: Any, gradient: Any, f: Coefficients,
    row_square: Any, peak: Any, velocity: Any,
) -> None:  # fmt: skip
    real, width = scratch.dtype.type, table.weight.shape[1]
    stop = len(rows) * (part + 1) // parts
    early = look_ahead(table.weight, (table.weight, table.mean, table.square, gradient))
    for position in range(len(rows) * part // parts, stop):
        soon, later = min(position + early, stop - 1), min(position + 2 * early, stop - 1)
        prefetch((row_of(table.slots, 0), row_of(last, 0), row_of(row_square, 0)), rows[later])
        coming = (*rows_of(table, rows[soon]), row_of(gradient, soon))
        prefetch(coming, 0)

        row = rows[position]
        slot = mapped(table.slots, row)
        stored, mean, square = rows_of(table, row)
        work = widened(stored, row_of(scratch, part), width)
        if last is not None:
            if last[row] < table.now:
                has_moments = slot > 0 or table.slots is None  # unseen rows share slot 0
                catch_up(table, last[row], work, mean, square, work, real, has_moments)
            last[row] = max(last[row], table.now + (gradient is not None))
        if gradient is None:
            prefetch_rows(coming, width)
        else:
            g = widened(row_of(gradient, position), row_of(scratch, parts + part), width)
            extras = row_of(row_square, slot), row_of(peak, slot), row_of(velocity, slot)
            _step_row(f, g, work, mean, square, *extras, width, real, coming)
        store(work, stored, width, row_key(table, row))


@inner
def _record(table: Table, clock_at: Any, formula: Formula, step: float, double: bool) -> None:
    if clock_at is not None:
        clock = array_at(clock_at, (2,), np.int64)
        advance(table.history, clock, _at_step(formula, step, np.float64), table.square is not None, double)


@cached
def update(
    openmp: int, allowed: int, addresses: Any, numbers: Any, rows_at: int, count: int, gradient_at: Any,
    gradient_dtype: Any, row_square_at: Any, peak_at: Any, velocity_at: Any,
) -> None:  # fmt: skip
    """Without a gradient it only catches the rows up."""
    at, formula = Addresses(*addresses), Formula(*numbers)
    table, step = table_at(at, gradient_at is not None), array_at(at.step, (1,), np.float64)
    threads, parts = split(count, at.width, allowed)
    scratch = scratch_rows(2 * parts, at.width, at.real)
    arguments = (
        scratch,
        table,
        table.last,
        array_at(rows_at, (count,), np.int64),
        array_at(gradient_at, (count, at.width), gradient_dtype),
        _at_step(formula, step[0] + 1, at.real.type),
        array_at(row_square_at, (at.row_count, 1), at.real),
        array_at(peak_at, (at.row_count, at.width), at.real),
        array_at(velocity_at, (at.row_count, at.width), at.real),
    )
    share(_update, openmp, threads, parts, arguments)
    if gradient_at is not None:
        step[0] += 1
        _record(table, at.clock, formula, step[0], scratch.itemsize == 8)
