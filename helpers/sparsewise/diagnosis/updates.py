"""Compares a parameter before and after one optimizer step."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparsewise.diagnosis.trail import Trail, is_finite, nonzero_rows
from sparsewise.diagnosis.training import OURS, Seen
from sparsewise.match_dense import is_matched
from sparsewise.nn import lookups

_ROWS_SAMPLED = 1024


def listed(rows: Tensor) -> str:
    return ", ".join(map(str, rows[:5].tolist())) + ", ..." * (len(rows) > 5)


@torch.no_grad()
def _read(parameter: Tensor, rows: Tensor | None) -> Tensor:
    """Under `match_dense`, only a lookup reads rows without flushing the table."""
    if rows is None:
        return parameter.detach()
    return lookups.rows(parameter, rows) if is_matched(parameter) else parameter[rows]


def is_lazy(optimizer: Optimizer, parameter: Tensor) -> bool:
    """Whether the dense optimizer would move rows that this one, given a sparse gradient, leaves alone."""
    if not isinstance(optimizer, OURS):
        return isinstance(optimizer, torch.optim.SparseAdam)
    group = next(group for group in optimizer.param_groups if any(p is parameter for p in group["params"]))
    moves_on = group["weight_decay"] or group.get("momentum") or group.get("betas", [0])[0]
    return bool(moves_on) and not is_matched(parameter)


class Update:
    """Made just before the step. It keeps a sample of rows, never a copy of the table."""

    def __init__(self, optimizer: Optimizer, trail: Trail, lr: object) -> None:
        parameter = trail.parameter
        self.optimizer, self.parameter = optimizer, parameter
        gradient = parameter.grad
        assert gradient is not None
        gradient = gradient.detach()
        by_rows = gradient.is_sparse and gradient.sparse_dim() > 0
        gradient = gradient.coalesce() if by_rows else gradient
        self.rows = gradient._indices()[0].unique() if by_rows else None
        self.was_finite, self.finite_gradient = is_finite(_read(parameter, self.rows)), is_finite(gradient)
        self.sample = self.masked = None
        is_table = by_rows or trail.in_lookup_layer
        if not is_table or not len(applied := nonzero_rows(gradient)):
            return
        if trail.pushed:
            pushed = torch.cat(trail.pushed).unique()
            masked = pushed[~torch.isin(pushed, applied)][:_ROWS_SAMPLED]
            self.masked = (masked, _read(parameter, masked)) if len(masked) else None
        rounds_stochastically = by_rows and isinstance(optimizer, OURS)
        if parameter.dtype in (torch.float16, torch.bfloat16) and lr and not rounds_stochastically:
            rows = applied[:_ROWS_SAMPLED]
            self.sample = rows, _read(parameter, rows), gradient.index_select(0, rows).to_dense() != 0

    def findings(self) -> Iterator[Seen]:
        about, dtype = (self.parameter, self.optimizer), self.parameter.dtype
        # A look at its state would flush a matched table, whose moments are dense and in float32 anyway.
        state = {} if is_matched(self.parameter) else self.optimizer.state.get(self.parameter, {})
        if self.was_finite and not is_finite(_read(self.parameter, self.rows)):
            squares = (state.get(key) for key in ("exp_avg_sq", "square_avg", "sum"))
            if self.finite_gradient and any(s is not None and s.dtype == torch.float16 for s in squares):
                yield Seen("fp16-moments", *about)
            else:
                source = (
                    "its own state or step size" if self.finite_gradient else "a gradient that is not finite"
                )
                yield Seen("nan-update", *about, source=source)
        elif self.sample is not None:
            rows, before, pushed = self.sample
            unmoved = _read(self.parameter, rows) == before
            share = unmoved[pushed & before.isfinite()].float().mean().item()
            if share > 0.5:
                name = str(dtype).removeprefix("torch.")
                yield Seen("updates-rounded-away", *about, dtype=name)
        if self.masked is not None:
            rows, before = self.masked
            moved = rows[nonzero_rows((_read(self.parameter, rows) != before) & before.isfinite())]
            if len(moved):
                yield Seen("masked-rows-move", *about, rows=listed(moved))
        if any(isinstance(value, Tensor) and value.is_sparse for value in state.values()):
            yield Seen("momentum-grows", *about)
