"""Compares a parameter before and after one optimizer step."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparsewise.backends.formula import LOW_PRECISION
from sparsewise.diagnosis.report import listed
from sparsewise.diagnosis.trail import Trail, is_finite, is_whole, nonzero_rows
from sparsewise.diagnosis.training import OURS
from sparsewise.match_dense import is_matched
from sparsewise.nn import lookups
from sparsewise.optim.rules import Group

_ROWS_SAMPLED = 1024


@torch.no_grad()
def _read(parameter: Tensor, rows: Tensor | None) -> Tensor:
    """Under `match_dense`, only a lookup reads rows without flushing the table."""
    if rows is None:
        return parameter.detach()
    return lookups.rows(parameter, rows) if is_matched(parameter) else parameter[rows]


def _is_lazy(optimizer: Optimizer, group: Group) -> bool:
    """Whether the dense optimizer would move rows that this one, given a sparse gradient, leaves alone."""
    if not isinstance(optimizer, OURS):
        return isinstance(optimizer, torch.optim.SparseAdam)
    return bool(group["weight_decay"] or group.get("momentum") or group.get("betas", [0])[0])


def across_step(trail: Trail, gradient: Tensor, optimizer: Optimizer, group: Group) -> Iterator[None]:
    """The step is taken at the `yield`. Only a sample of rows is kept over it, never a copy of the table."""
    parameter, note = trail.parameter, trail.training.note
    if gradient.is_sparse and trail.ever_applied and _is_lazy(optimizer, group) and not is_matched(parameter):
        note("lazy-updates", parameter, optimizer)
    if not is_whole(parameter):
        return
    by_rows = gradient.is_sparse and gradient.sparse_dim() > 0
    gradient = gradient.coalesce() if by_rows else gradient
    touched = gradient._indices()[0].unique() if by_rows else None
    was_finite, finite_gradient = is_finite(_read(parameter, touched)), is_finite(gradient)
    masked = sample = None
    if (by_rows or parameter in trail.training.tables) and len(applied := nonzero_rows(gradient)):
        pushed = torch.cat([applied, *trail.pushed]).unique()
        masked = pushed[~torch.isin(pushed, applied)][:_ROWS_SAMPLED]
        masked_before = _read(parameter, masked)
        rounds_to_nearest = parameter.dtype in LOW_PRECISION and not (by_rows and isinstance(optimizer, OURS))
        if rounds_to_nearest and group.get("lr"):
            sample = applied[:_ROWS_SAMPLED]
            sample_before = _read(parameter, sample)
            should_move = (gradient.index_select(0, sample).to_dense() != 0) & sample_before.isfinite()

    yield

    # A look at its state would flush a matched table, whose moments are dense and in float32 anyway.
    state = {} if is_matched(parameter) else optimizer.state.get(parameter, {})
    if was_finite and not is_finite(_read(parameter, touched)):
        squares = (state.get(key) for key in ("exp_avg_sq", "square_avg", "sum"))
        if not finite_gradient:
            note("nan-update", parameter, optimizer, source="a gradient that is not finite")
        elif any(square is not None and square.dtype == torch.float16 for square in squares):
            note("fp16-moments", parameter, optimizer)
        else:
            note("nan-update", parameter, optimizer, source="its own state or step size")
    elif sample is not None and (_read(parameter, sample) == sample_before)[should_move].float().mean() > 0.5:
        note("updates-rounded-away", parameter, optimizer, dtype=str(parameter.dtype).removeprefix("torch."))
    if masked is not None:
        moved = masked[nonzero_rows((_read(parameter, masked) != masked_before) & masked_before.isfinite())]
        if len(moved):
            note("masked-rows-move", parameter, optimizer, rows=listed(moved))
    if any(isinstance(value, Tensor) and value.is_sparse for value in state.values()):
        note("momentum-grows", parameter, optimizer)
