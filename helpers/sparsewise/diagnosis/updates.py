"""Compares a parameter before and after one optimizer step."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparsewise._torch import never_compiled
from sparsewise.backends.formula import LOW_PRECISION
from sparsewise.diagnosis.report import Finding
from sparsewise.diagnosis.trail import Trail, is_finite, nonzero_rows
from sparsewise.diagnosis.training import Training
from sparsewise.nn import eager
from sparsewise.optim.base import SparseOptimizer
from sparsewise.table.state import table_of

_ROWS_SAMPLED = 1024


def rows_with_gradient(gradient: Tensor) -> Tensor:
    if gradient.is_sparse:
        return gradient._indices()[0].unique()
    return nonzero_rows(gradient)


def listed(rows: Tensor) -> str:
    return ", ".join(map(str, rows[:5].tolist())) + ", ..." * (len(rows) > 5)


@never_compiled
def _read(parameter: Tensor, rows: Tensor | None) -> Tensor:
    """Current values, without passing for a read by the user."""
    if rows is None:
        eager.whole(parameter)
        return parameter.detach()
    with torch.no_grad():
        return eager.gather(parameter, rows, -1) if table_of(parameter) else parameter[rows]


def is_lazy(optimizer: Optimizer, parameter: Tensor) -> bool:
    """Whether the dense optimizer would move rows that this one, given a sparse gradient, leaves alone."""
    if not isinstance(optimizer, SparseOptimizer):
        return isinstance(optimizer, torch.optim.SparseAdam)
    group = next(group for group in optimizer.param_groups if any(p is parameter for p in group["params"]))
    moves_on = group["weight_decay"] or group.get("momentum") or group.get("betas", [0])[0]
    return bool(moves_on) and not optimizer._matches_dense


class Update:
    """Made just before the step. It keeps a sample of rows, never a copy of the table."""

    def __init__(self, training: Training, optimizer: Optimizer, trail: Trail, lr: object) -> None:
        parameter = trail.parameter
        self.training, self.optimizer, self.parameter = training, optimizer, parameter
        gradient = parameter.grad
        assert gradient is not None
        gradient = gradient.detach()
        by_rows = gradient.is_sparse and gradient.sparse_dim() > 0
        gradient = gradient.coalesce() if by_rows else gradient
        self.rows = rows_with_gradient(gradient) if by_rows else None
        self.was_finite, self.finite_gradient = is_finite(_read(parameter, self.rows)), is_finite(gradient)
        self.sample = self.masked = None
        if trail.pushed and len(applied := nonzero_rows(gradient)):
            pushed = torch.cat(trail.pushed).unique()
            masked = pushed[~torch.isin(pushed, applied)][:_ROWS_SAMPLED]
            self.masked = (masked, _read(parameter, masked)) if len(masked) else None
        is_table = by_rows or training.lookup_layers(parameter)
        rounds_stochastically = by_rows and isinstance(optimizer, SparseOptimizer)
        if parameter.dtype in LOW_PRECISION and is_table and lr and not rounds_stochastically:
            rows = rows_with_gradient(gradient)[:_ROWS_SAMPLED]
            self.sample = rows, _read(parameter, rows), gradient.index_select(0, rows).to_dense() != 0

    def findings(self) -> Iterator[Finding]:
        about, dtype = (self.parameter, self.optimizer), self.parameter.dtype
        state = self.optimizer.state.get(self.parameter, {})
        if self.was_finite and not is_finite(_read(self.parameter, self.rows)):
            squares = (state.get(key) for key in ("exp_avg_sq", "square_avg", "sum"))
            if self.finite_gradient and any(s is not None and s.dtype == torch.float16 for s in squares):
                yield self.training.finding("fp16-moments", *about)
            else:
                source = (
                    "its own state or step size" if self.finite_gradient else "a gradient that is not finite"
                )
                yield self.training.finding("nan-update", *about, source=source)
        elif self.sample is not None:
            rows, before, pushed = self.sample
            unmoved = _read(self.parameter, rows) == before
            share = unmoved[pushed & before.isfinite()].float().mean().item()
            if share > 0.5:
                name = str(dtype).removeprefix("torch.")
                yield self.training.finding("updates-rounded-away", *about, share=share, dtype=name)
        if self.masked is not None:
            rows, before = self.masked
            moved = rows[nonzero_rows((_read(self.parameter, rows) != before) & before.isfinite())]
            if len(moved):
                yield self.training.finding("masked-rows-move", *about, rows=listed(moved))
        for key, value in state.items():
            if isinstance(value, Tensor) and value.is_sparse:
                yield self.training.finding("momentum-grows", *about, key=key)
