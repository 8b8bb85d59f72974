"""A lookup and its backward pass, by the table's backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsewise._torch import never_compiled
from sparsewise.backends import backend_for, reference
from sparsewise.backends.protocol import Arrays, Backend, Bags
from sparsewise.grad.summing import as_gradient, may_wait
from sparsewise.table.state import table_of


def read(weight: Tensor, backend: Backend, lookup: Callable[..., Any], *arguments: Any) -> Any:
    """Call one of the backend's lookups, on rows that may lag."""
    if (table := table_of(weight)) is None:
        return lookup(Arrays(weight), *arguments)
    if table.optimizer() is None:  # nothing will step it again, so its moments can go
        table.locked(table.release)
    return table.locked(table.read, weight, backend, lookup, *arguments)


@never_compiled
def whole(weight: Tensor) -> None:
    """Make all of its memory current."""
    if (table := table_of(weight)) is not None:
        table.locked(table.show if table.optimizer() is not None else table.release)


class _Lookup(torch.autograd.Function):
    """Joins a finished lookup to the graph."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, lookup: tuple[Any, ...]) -> Tensor:
        # As one argument, which autograd need not look into.
        (output, groups), ids, ctx.padding, ctx.backend, ctx.wait, ctx.pooled = lookup
        ctx.shape = weight.shape
        ctx.save_for_backward(ids, *groups)  # torch refuses ids that were changed in place, and so do we
        return output

    @staticmethod
    @never_compiled
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (ids, *groups), values, backend, coalesced = (
            ctx.saved_tensors,
            upstream.contiguous(),
            ctx.backend,
            ctx.wait,
        )
        if (
            values.requires_grad and torch.is_grad_enabled()
        ):  # only torch's own operations can be differentiated
            if ctx.pooled:
                raise RuntimeError(
                    "A bag's gradient cannot be differentiated again, as in torch. Use an Embedding."
                )
            backend, groups, coalesced = reference, [ids], True
        rows, sums = backend.sum_groups(values, ctx.shape, ctx.padding, groups)
        return as_gradient(rows, sums, ctx.shape, coalesced, hand_over=True), None


@never_compiled
def gather(weight: Tensor, ids: Tensor, padding: int) -> Tensor:
    backend, learning = backend_for(weight), weight.requires_grad and torch.is_grad_enabled()
    wait = may_wait(weight, backend)
    found = read(weight, backend, backend.gather, ids, padding, learning, wait)
    return _Lookup.apply(weight, (found, ids, padding, backend, wait, False)) if learning else found[0]


@never_compiled
def pool(weight: Tensor, ids: Tensor, padding: int, bags: Bags) -> Tensor | None:
    backend, learning = backend_for(weight), weight.requires_grad and torch.is_grad_enabled()
    wait = may_wait(weight, backend)
    if (found := read(weight, backend, backend.pool, ids, bags, padding, learning, wait)) is None:
        return None
    return _Lookup.apply(weight, (found, ids, padding, backend, wait, True)) if learning else found[0]
