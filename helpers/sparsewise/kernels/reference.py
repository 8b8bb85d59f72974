"""The row operations in plain torch, for any device. The fused kernels are tested against these."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sparsewise.kernels import formula as layout
from sparsewise.kernels.formula import LOW_PRECISION, Formula, Table, arithmetic_dtype, mix, out_of_range


def check_ids(ids: Tensor, row_count: int) -> None:
    # Elsewhere this would wait for the device, whose own indexing asserts the same.
    if ids.is_cpu and ids.numel():
        for extreme in map(int, torch.aminmax(ids)):
            if not 0 <= extreme < row_count:
                raise out_of_range(extreme, row_count)


def are_distinct_rows(ids: Tensor, row_count: int) -> bool:
    """Check a gradient's claim to be coalesced, where that is free."""
    check_ids(ids, row_count)
    return not ids.is_cpu or bool((ids[..., 1:] > ids[..., :-1]).all())


def sum_duplicates(ids: Tensor, values: Tensor, row_count: int, padding: int = -1) -> tuple[Tensor, Tensor]:
    """The distinct ids in ascending order and each one's summed values, in new memory.

    `values` has a row for each id. The ids may come in any shape, and leave in a sparse tensor's: (1, n).
    """
    check_ids(ids, row_count)
    ids = ids.reshape(-1)
    if padding >= 0:
        kept = ids != padding
        ids, values = ids[kept], values[kept]
    rows, places = torch.unique(ids.long(), return_inverse=True)
    addends = values.to(arithmetic_dtype(values.dtype))
    sums = addends.new_zeros(len(rows), *values.shape[1:])
    if sums.is_cuda:
        sums.index_put_((places,), addends, accumulate=True)  # index_add_ has no fixed order on CUDA
    else:
        sums.index_add_(0, places, addends)
    return rows[None], sums.to(values.dtype)


def gather(table: Table, ids: Tensor) -> Tensor:
    """Rows as they are once caught up. The table is left as it is."""
    check_ids(ids, len(table.weight))
    rows = ids.reshape(-1).long()
    # Not a view of a flat result: autograd would forbid changing that in place.
    output = table.weight.new_empty((*ids.shape, *table.weight.shape[1:]))
    flat = output.view(len(rows), *table.weight.shape[1:])
    if table.backlog is None:
        torch.index_select(table.weight, 0, rows, out=flat)
    else:
        flat = torch.view_as_real(flat) if flat.is_complex() else flat
        table = _as_real(table)
        flat.copy_(_narrow(_read(table, rows)[0], table, rows))
    return output


def update(table: Table, rows: Tensor, gradient: Tensor | None, formula: Formula) -> None:
    """Catch the distinct `rows` up and then, if there is a gradient, apply `formula` to them."""
    table, rows = _as_real(table), rows.reshape(-1)
    weight, moments = _read(table, rows)
    if gradient is not None:
        gradient = torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient
        weight = _apply(formula, weight, _flat(gradient).to(weight.dtype), moments)
    table.weight.index_copy_(0, rows, _narrow(weight, table, rows))
    slots = _slots(table, rows)
    for role, values in moments.items():
        stored = getattr(table, role)
        stored.index_copy_(0, slots, values.reshape(len(rows), *stored.shape[1:]))
        if table.slots is not None:
            stored[0] = 0
    if table.backlog is not None:
        table.backlog.last.index_fill_(0, rows, table.backlog.now + (gradient is not None))


def _apply(f: Formula, weight: Tensor, gradient: Tensor, moments: dict[str, Tensor]) -> Tensor:
    g = gradient if f.sign == 1 else -gradient
    if f.l2:
        g = g.add(weight, alpha=f.l2)
    direction = g
    if "mean" in moments:
        mean = moments["mean"].mul_(f.mean_keep).add_(g, alpha=f.mean_gain)
        if f.mean_share:
            direction = g.add(mean, alpha=f.mean_share) if f.gradient_share else mean
    square = None
    if "square" in moments:
        square = moments["square"].mul_(f.square_keep).addcmul_(g, g, value=f.square_gain)
    elif "row_square" in moments:
        square = moments["row_square"].mul_(f.square_keep)
        square.add_(g.square().mean(1, keepdim=True), alpha=f.square_gain)
    if square is not None:
        if "peak" in moments:
            square = torch.maximum(moments["peak"], square, out=moments["peak"])
        if f.centered:
            square = square.addcmul(mean, mean, value=-1)
        direction = direction / square.sqrt().mul_(f.root_scale).add_(f.eps)
    if "velocity" in moments:
        direction = moments["velocity"].mul_(f.velocity_keep).add_(direction)
    if f.shrink != 1:
        weight.mul_(f.shrink)
    return weight.sub_(direction, alpha=f.lr)


def _read(table: Table, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Caught-up copies of the rows' weights and moments, as matrices."""
    weight = _flat(table.weight.index_select(0, rows)).to(arithmetic_dtype(table.weight.dtype))
    slots = _slots(table, rows)
    moments = {
        role: _flat(stored.index_select(0, slots))
        for role in ("mean", "square", "row_square", "peak", "velocity")
        if (stored := getattr(table, role)) is not None
    }
    if table.backlog is not None:
        weight = _catch_up(table.backlog, rows, weight, moments)
    return weight, moments


def _catch_up(backlog: layout.Backlog, rows: Tensor, weight: Tensor, moments: dict[str, Tensor]) -> Tensor:
    last, history = backlog.last[rows].long(), backlog.history
    ring = len(history) - 1
    entry = history[last % ring]
    # The entry of the present step changes nothing, which is all that open entries lack.
    rest = history[torch.where(last < backlog.first_open, ring, backlog.now % ring)]
    matrix = (rest[:, :4].view(-1, 2, 2, 1) * entry[:, :4].view(-1, 1, 2, 2)).sum(2).to(weight.dtype)
    caught_up = weight * matrix[:, 0, :1]
    mean, square = moments.get("mean"), moments.get("square")
    if mean is not None and square is not None:
        root = square.sqrt()
        for term in range(layout.TERMS, layout.TERMS + 4 * backlog.pairs, 2):
            size = (entry[:, term] * rest[:, layout.WEIGHT_WEIGHT]).to(weight.dtype)
            caught_up -= mean * (size[:, None] / (root + entry[:, term + 1, None].to(weight.dtype)))
        mean *= matrix[:, 1, 1:]
        square *= (entry[:, layout.SQUARE_SQUARE] * rest[:, layout.SQUARE_SQUARE]).to(weight.dtype)[:, None]
    elif mean is not None:
        caught_up += mean * matrix[:, 0, 1:]
        mean.mul_(matrix[:, 1, 1:]).add_(weight * matrix[:, 1, :1])
    return caught_up


def _narrow(weight: Tensor, table: Table, rows: Tensor) -> Tensor:
    """Rows in the table's shape and dtype, rounded up or down at random so that the mean is kept."""
    dtype = table.weight.dtype
    if dtype in LOW_PRECISION:
        columns = torch.arange(weight.shape[1], device=weight.device) * layout.COLUMN_STRIDE
        noise = (mix(mix(mix(rows) + table.noise_key)[:, None] + columns) >> 8).float() * 2.0**-24
        info = torch.finfo(dtype)
        power_of_two = (weight.view(torch.int32) & 0x7F800000).view(torch.float32)
        spacing = (power_of_two * info.eps).clamp(max(info.tiny * info.eps, 2.0**-126), 2.0**120)
        units = weight / spacing
        below = units.floor()
        weight = ((below + (noise < units - below)) * spacing).to(dtype)
    return weight.reshape(len(rows), *table.weight.shape[1:])


def _as_real(table: Table) -> Table:
    """Like torch's optimizers, treat a complex number as two real ones."""
    if not table.weight.is_complex():
        return table
    return Table._make(
        torch.view_as_real(x) if isinstance(x, Tensor) and x.is_complex() else x for x in table
    )


def _slots(table: Table, rows: Tensor) -> Tensor:
    return rows if table.slots is None else table.slots[rows].long()


def _flat(rows: Tensor) -> Tensor:
    return rows.reshape(len(rows), math.prod(rows.shape[1:]))
