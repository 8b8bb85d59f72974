"""Compares a parameter before and after one optimizer step."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparsewise.backends.formula import LOW_PRECISION
from sparsewise.diagnosis.report import Finding
from sparsewise.diagnosis.trail import is_finite
from sparsewise.diagnosis.training import Training
from sparsewise.optim.base import SparseOptimizer

_ROWS_SAMPLED = 1024


def rows_with_gradient(gradient: Tensor) -> Tensor:
    if gradient.is_sparse:
        return gradient._indices()[0].unique()
    flat = gradient.detach().reshape(len(gradient), -1)
    return torch.cat([piece.any(1) for piece in flat.split(_ROWS_SAMPLED * 16)]).nonzero()[:, 0]


def is_lazy(optimizer: Optimizer, parameter: Tensor) -> bool:
    """Whether the dense optimizer would move rows that this one, given a sparse gradient, leaves alone."""
    if not isinstance(optimizer, SparseOptimizer):
        return isinstance(optimizer, torch.optim.SparseAdam)
    group = next(group for group in optimizer.param_groups if any(p is parameter for p in group["params"]))
    moves_on = group["weight_decay"] or group.get("momentum") or group.get("betas", [0])[0]
    return bool(moves_on) and not optimizer._matches_dense


class Update:
    """Made just before the step. It keeps a sample of rows, never a copy of the table."""

    def __init__(self, training: Training, optimizer: Optimizer, parameter: Tensor, lr: object) -> None:
        self.training, self.optimizer, self.parameter = training, optimizer, parameter
        gradient = parameter.grad
        assert gradient is not None
        gradient = gradient.detach()
        by_rows = gradient.is_sparse and gradient.sparse_dim() > 0
        gradient = gradient.coalesce() if by_rows else gradient
        self.rows = rows_with_gradient(gradient) if by_rows else ...
        self.was_finite, self.finite_gradient = is_finite(self._weights()), is_finite(gradient)
        self.sample = None
        is_table = by_rows or training.lookup_layers(parameter)
        rounds_stochastically = by_rows and isinstance(optimizer, SparseOptimizer)
        if parameter.dtype in LOW_PRECISION and is_table and lr and not rounds_stochastically:
            rows = rows_with_gradient(gradient)[:_ROWS_SAMPLED]
            self.sample = rows, parameter.detach()[rows], gradient.index_select(0, rows).to_dense() != 0

    def _weights(self) -> Tensor:
        return self.parameter.detach()[self.rows]

    def findings(self) -> Iterator[Finding]:
        about, dtype = (self.parameter, self.optimizer), self.parameter.dtype
        state = self.optimizer.state.get(self.parameter, {})
        if self.was_finite and not is_finite(self._weights()):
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
            unmoved = self.parameter.detach()[rows] == before
            share = unmoved[pushed & before.isfinite()].float().mean().item()
            if share > 0.5:
                name = str(dtype).removeprefix("torch.")
                yield self.training.finding("updates-rounded-away", *about, share=share, dtype=name)
        for key, value in state.items():
            if isinstance(value, Tensor) and value.is_sparse:
                yield self.training.finding("momentum-grows", *about, key=key)
