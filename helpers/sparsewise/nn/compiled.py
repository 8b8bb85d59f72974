"""Lookups as operators, for `torch.compile`.

Inductor crashes on sparse tensors in a graph. So all of a graph's lookups of one table hang on one autograd node,
their gradients are summed by one operator, and the compiler is told that its result is dense with strides of 0, as
a sparse tensor's are. Only the graph's output takes that result, so it reaches the parameter as any gradient does.
Where the graph would go on to compute with it, as for a tied output layer or around a branch, it really is dense.
The operators ask the host whether rows lag, so each is kept out of the compiler's CUDA graphs.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends import backend_for, is_capturing, passes_gate
from sparsewise.grad.summing import as_gradient
from sparsewise.match_dense.lag import memory_of, up_to_date
from sparsewise.nn import eager

_TAGS = tuple(filter(None, [getattr(torch.Tag, "cudagraph_unsafe", None)]))
_library = torch.library.Library("sparsewise", "DEF")
for _schema in (
    "lookup(Tensor weight, Tensor ids, int padding) -> Tensor",
    "current_rows(Tensor weight, Tensor ids) -> Tensor",
    "current_table(Tensor weight) -> Tensor",
    "sum_rows(Tensor[] ids, Tensor[] values, int[] paddings, SymInt[] shape, bool sparse) -> Tensor",
):
    _library.define(_schema, tags=_TAGS)
_operators = torch.ops.sparsewise


def gather(weight: Tensor, ids: Tensor, padding: int) -> Tensor:
    return _operators.lookup(weight, ids, padding)


def whole(weight: Tensor) -> Tensor:
    """A current copy of the table, through which the gradient passes."""
    return _operators.current_table(weight)


def _lookup(weight: Tensor, ids: Tensor, padding: int) -> Tensor:
    if _torch.holds_data(weight):  # a backend that runs the graph as it is
        if passes_gate(memory_of(weight), ids):
            return eager.look_up(weight, ids, padding)
        return torch.embedding(weight, ids, padding)
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return _operators.current_rows(weight, ids)
    notes = vars(weight) if _torch.is_being_differentiated_ahead(weight) else {}
    if "lookups" not in notes:
        notes["lookups"] = _Lookups(weight)
    return _Arrive.apply(notes["lookups"].join, notes["lookups"], (weight, ids, padding))


class _Lookups:
    """One table's lookups in a graph. They send the table one blank gradient, and a hook fills it in."""

    def __init__(self, weight: Tensor) -> None:
        self.shape, self.arrived = weight.shape, list[Any]()
        is_input = weight.grad_fn is None or not weight.grad_fn.next_functions
        # The branch of a `cond`, say, is differentiated apart, and its caller computes with the result.
        self.may_be_sparse = is_input and _torch.is_being_differentiated_ahead(weight)
        self.blank: Tensor | None = None
        self.join = _Join.apply(weight, self)
        weight.register_hook(self.fill_in)

    def fill_in(self, total: Tensor) -> Tensor:
        if not self.arrived:
            return total
        (ids, values, paddings), self.arrived = zip(*self.arrived, strict=True), []
        alone = self.may_be_sparse and total is self.blank
        gradient = _operators.sum_rows(ids, values, paddings, self.shape, alone)
        return gradient if total is self.blank else gradient + total


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, lookups: _Lookups) -> Tensor:
        ctx.lookups = weakref.proxy(lookups)
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, zero: Tensor) -> tuple[Tensor, None]:
        ctx.lookups.blank = zero.expand(ctx.lookups.shape)
        return ctx.lookups.blank, None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, join: Tensor, lookups: _Lookups, lookup: tuple[Tensor, Tensor, int]) -> Tensor:
        ctx.lookups, (weight, ids, ctx.padding) = lookups, lookup
        ctx.save_for_backward(ids)
        return _operators.current_rows(weight, ids)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        ctx.lookups.arrived.append((*ctx.saved_tensors, upstream, ctx.padding))
        return upstream.new_zeros(()), None, None


@_torch.never_compiled
def _current_rows(weight: Tensor, ids: Tensor) -> Tensor:
    wait = not is_capturing(weight)
    return eager.read(weight, lambda backend, arrays: backend.gather(arrays, ids, -1, False, wait))[0]


@_torch.never_compiled
def _current_table(weight: Tensor) -> Tensor:
    return up_to_date(weight).clone()


@_torch.never_compiled
def _sum_rows(
    ids: list[Tensor], values: list[Tensor], paddings: list[int], shape: list[int], sparse: bool
) -> Tensor:
    # All padding becomes one row: that of the lookups if they agree, or else one past the table.
    padding = paddings[0] if len(set(paddings)) == 1 else shape[0]
    ids = [
        each.masked_fill(each == own, padding) if own != padding else each
        for each, own in zip(ids, paddings, strict=True)
    ]
    flat = [each.reshape(keys.numel(), *shape[1:]) for keys, each in zip(ids, values, strict=True)]
    joined = torch.cat(flat) if len(flat) > 1 else flat[0].contiguous()
    keys, wait = torch.cat([each.reshape(-1) for each in ids]), not is_capturing(joined)
    rows, sums = backend_for(joined).sum_duplicates(keys, joined, max(shape[0], padding + 1), padding, wait)
    gradient = as_gradient(rows, sums, torch.Size(shape), wait, hand_over=True)
    return gradient if sparse else gradient.to_dense()


def _like_sum_rows(ids: Any, values: list[Tensor], paddings: Any, shape: list[int], sparse: bool) -> Tensor:
    return values[0].new_empty_strided(shape, [0] * len(shape)) if sparse else values[0].new_empty(shape)


_library.impl("lookup", _lookup, "CompositeImplicitAutograd")
for _name, _real, _fake in (
    ("current_rows", _current_rows, lambda weight, ids: weight.new_empty(*ids.shape, *weight.shape[1:])),
    ("current_table", _current_table, torch.empty_like),
    ("sum_rows", _sum_rows, _like_sum_rows),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparsewise::{_name}", _fake, lib=_library)
torch.library.register_autograd("sparsewise::current_table", lambda _, upstream: upstream, lib=_library)
