"""The backend in plain torch, for any device. The others are tested against it.

Its counters stay on the host, where their arithmetic costs no launches and float64 is always to be had.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sparsewise.backends import backlog as layout
from sparsewise.backends import reference_history
from sparsewise.backends.formula import (
    COLUMN_STRIDE,
    LOW_PRECISION,
    Coefficients,
    Formula,
    arithmetic_dtype,
    at_step,
    mix,
)
from sparsewise.backends.protocol import Arrays, Bags, Groups, out_of_range

NAME, ON_DEVICE = "torch", False
Moments = dict[str, Tensor]


def check_ids(ids: Tensor, row_count: int) -> None:
    # Elsewhere this would wait for the device, whose own indexing asserts the same.
    if ids.is_cpu and ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < row_count:
        raise out_of_range(ids, row_count)


def is_summed(gradient: Tensor, ids: Tensor) -> bool:
    """A claim to be coalesced is checked where that is free."""
    check_ids(ids, gradient.shape[0])
    return gradient.is_coalesced() and (not ids.is_cpu or bool((ids[:, 1:] > ids[:, :-1]).all()))


def sum_duplicates(
    ids: Tensor, values: Tensor, row_count: int, padding: int = -1, wait: bool = True
) -> tuple[Tensor, Tensor]:
    check_ids(ids, row_count)
    ids = ids.reshape(-1)
    if padding >= 0:
        (kept,) = (ids != padding).nonzero(as_tuple=True)
        ids, values = ids[kept], values[kept]
    rows, places = torch.unique(ids.long(), return_inverse=True)
    addends = values.to(arithmetic_dtype(values.dtype))
    sums = addends.new_zeros(len(rows), *values.shape[1:])
    if sums.is_cuda:
        sums.index_put_((places,), addends, accumulate=True)  # index_add_ has no fixed order on CUDA
    else:
        sums.index_add_(0, places, addends)
    return rows[None], sums.to(values.dtype)


def sum_groups(values: Tensor, shape: torch.Size, padding: int, groups: Groups) -> tuple[Tensor, Tensor]:
    (ids,) = groups
    assert ids is not None
    return sum_duplicates(ids, values.view(ids.numel(), *shape[1:]), shape[0], padding)


def gather(table: Arrays, ids: Tensor, padding: int, learning: bool, wait: bool) -> tuple[Tensor, Groups]:
    check_ids(ids, len(table.weight))
    rows, table = ids.reshape(-1).long(), table._replace(weight=table.weight.data)
    # Not a view of a flat result: autograd would forbid changing that in place.
    output = table.weight.new_empty((*ids.shape, *table.weight.shape[1:]))
    flat = output.view(len(rows), *table.weight.shape[1:])
    if table.backlog is None:
        torch.index_select(table.weight, 0, rows, out=flat)
    else:
        flat = torch.view_as_real(flat) if flat.is_complex() else flat
        table = _as_real(table)
        flat.copy_(_narrow(_read(table, rows)[0], table, rows, stepped=False))
    return output, (ids.clone() if learning else None,)


def pool(table: Arrays, ids: Tensor, bags: Bags, padding: int, learning: bool, wait: bool) -> None:
    return None


def catch_up(table: Arrays, rows: Tensor) -> None:
    table, rows = _as_real(table), rows.to(table.weight.device)
    _write(table, rows, *_read(table, rows), stepped=False)


def step(table: Arrays, rows: Tensor, gradient: Tensor, formula: Formula, skip: Tensor | None) -> None:
    if skip is not None and skip.item():
        return
    table, rows, backlog = _as_real(table), rows.reshape(-1), table.backlog
    assert table.step is not None
    if backlog is not None and (due := backlog.due()) is not None:
        catch_up(table, due)
    f = at_step(Formula._make(map(float, formula)), _steps_taken(table) + 1, float)
    weight, moments = _read(table, rows)
    gradient = torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient
    weight = _apply(f, weight, _flat(gradient).to(weight.dtype), moments)
    _write(table, rows, weight, moments, stepped=True)
    table.step.add_(1)
    if backlog is not None:
        reference_history.advance(backlog, f, table.square is not None, weight.dtype)


def _write(table: Arrays, rows: Tensor, weight: Tensor, moments: Moments, stepped: bool) -> None:
    # Whatever takes memory comes before the first write, so that running out of it changes nothing.
    writes = [(table.weight, rows, _narrow(weight, table, rows, stepped))]
    slots = _slots(table, rows)
    for role, values in moments.items():
        stored = getattr(table, role)
        values = values.reshape(len(rows), *stored.shape[1:]).to(stored.device)
        writes.append((stored, slots.to(stored.device), values))
    if table.backlog is not None:
        last, now = table.backlog.last, table.backlog.clock.tolist()[0]
        writes.append((last, rows.to(last.device), last[rows.to(last.device)].clamp(min=now + stepped)))
    for stored, places, values in writes:
        stored.index_copy_(0, places, values)
    if table.slots is not None and not stepped:
        for role in moments:
            getattr(table, role)[0].zero_()  # unseen rows share this slot


def _apply(f: Coefficients, weight: Tensor, gradient: Tensor, moments: Moments) -> Tensor:
    """In as few operators as it can, since each is a launch."""
    g = gradient if f.sign == 1 else -gradient
    if f.l2:
        g = g.add(weight, alpha=f.l2)
    if f.shrink != 1:
        weight.mul_(f.shrink)
    direction = g
    if "mean" in moments:
        mean = moments["mean"].mul_(f.mean_keep).add_(g, alpha=f.mean_gain)
        if f.mean_share:
            direction = g.add(mean, alpha=f.mean_share) if f.gradient_share else mean
    if "square" in moments:
        square = moments["square"].mul_(f.square_keep).addcmul_(g, g, value=f.square_gain)
    elif "row_square" in moments:
        square = moments["row_square"].mul_(f.square_keep)
        square.add_(g.square().mean(1, keepdim=True), alpha=f.square_gain)
    else:
        return weight.sub_(direction, alpha=f.lr)
    if "peak" in moments:
        square = torch.maximum(moments["peak"], square, out=moments["peak"])
    if f.centered:
        square = square.addcmul(mean, mean, value=-1)
    root = square.sqrt().add_(f.eps / f.root_scale)
    if "velocity" not in moments:
        return weight.addcdiv_(direction, root, value=-f.lr / f.root_scale)
    velocity = moments["velocity"].mul_(f.velocity_keep).addcdiv_(direction, root, value=1 / f.root_scale)
    return weight.sub_(velocity, alpha=f.lr)


def _read(table: Arrays, rows: Tensor) -> tuple[Tensor, Moments]:
    """Caught-up copies of the rows' weights and moments, as matrices."""
    weight = _flat(table.weight.index_select(0, rows)).to(arithmetic_dtype(table.weight.dtype))
    slots = _slots(table, rows)
    moments = {
        role: _flat(stored.index_select(0, slots.to(stored.device))).to(weight.device)
        for role in ("mean", "square", "row_square", "peak", "velocity")
        if (stored := getattr(table, role)) is not None
    }
    if table.backlog is not None:
        weight = _catch_up(reference_history.missed_by(table.backlog, rows.cpu()), weight, moments)
    return weight, moments


def _catch_up(missed: Tensor, weight: Tensor, moments: Moments) -> Tensor:
    pairs = int(missed[:, layout.PAIRS].max()) if len(missed) else 0
    column = missed.to(weight.dtype).to(weight.device).T[:, :, None]
    caught_up = weight * column[layout.WEIGHT_WEIGHT]
    mean, square = moments.get("mean"), moments.get("square")
    if mean is not None and square is not None:
        root = square.sqrt()
        for term in range(layout.TERMS, layout.TERMS + 4 * pairs, 2):
            caught_up -= mean * (column[term] / (root + column[term + 1]))
        mean *= column[layout.MEAN_MEAN]
        square *= column[layout.SQUARE_SQUARE]
    elif mean is not None:
        caught_up += mean * column[layout.WEIGHT_MEAN]
        mean.mul_(column[layout.MEAN_MEAN]).add_(weight * column[layout.MEAN_WEIGHT])
    return caught_up


def _narrow(weight: Tensor, table: Arrays, rows: Tensor, stepped: bool) -> Tensor:
    """Rows in the table's shape and dtype, rounded up or down at random so that the mean is kept."""
    dtype = table.weight.dtype
    if dtype in LOW_PRECISION:
        key = noise_key(table.seed, _steps_taken(table), stepped)
        whole_rows = table.first_row + rows * table.row_step
        columns = torch.arange(weight.shape[1], device=weight.device) * COLUMN_STRIDE
        noise = (mix(mix(mix(whole_rows) + key)[:, None] + columns) >> 8).float() * 2.0**-24
        info = torch.finfo(dtype)
        power_of_two = (weight.view(torch.int32) & 0x7F800000).view(torch.float32)
        spacing = (power_of_two * info.eps).clamp(max(info.tiny * info.eps, 2.0**-126), 2.0**120)
        units = weight / spacing
        below = units.floor()
        weight = ((below + (noise < units - below)) * spacing).to(dtype)
    return weight.reshape(len(rows), *table.weight.shape[1:])


def noise_key(seed: int, steps_taken: int, stepped: bool) -> int:
    """A step and a catch-up round with different noise."""
    return mix(mix(seed) + steps_taken + 1 if stepped else ~(mix(seed) + steps_taken))


def _steps_taken(table: Arrays) -> int:
    return 0 if table.step is None else int(table.step)


def _as_real(table: Arrays) -> Arrays:
    """Unseen by autograd. Like torch's optimizers, treat a complex number as two real ones."""
    table = table._replace(weight=table.weight.data)
    if not table.weight.is_complex():
        return table
    return Arrays._make(
        torch.view_as_real(x) if isinstance(x, Tensor) and x.is_complex() else x for x in table
    )


def _slots(table: Arrays, rows: Tensor) -> Tensor:
    return rows if table.slots is None else table.slots[rows].long()


def _flat(rows: Tensor) -> Tensor:
    return rows.reshape(len(rows), math.prod(rows.shape[1:]))
