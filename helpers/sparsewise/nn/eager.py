"""A lookup and its backward pass, by the table's backend. Its tensors have passed the gate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise._torch import never_compiled
from sparsewise.backends import kernels_for, passes_gate, reference
from sparsewise.backends.protocol import Arrays, Backend, Bags
from sparsewise.grad.ownership import may_wait
from sparsewise.grad.summing import as_gradient
from sparsewise.match_dense.lag import lag_of

T = TypeVar("T")


def read(weight: Tensor, lookup: Callable[[Backend, Arrays], T]) -> T:
    """Run a lookup on rows that may lag."""
    lag = lag_of(weight)
    return lookup(kernels_for(weight), Arrays(weight)) if lag is None else lag.read(weight, lookup)


@never_compiled
def look_up(weight: Tensor, ids: Tensor, padding: int, bags: Bags | None = None) -> Any:
    """The rows, or their sums in `bags`. None leaves those bags to torch."""
    learning = weight.requires_grad and torch.is_grad_enabled()

    def lookup(backend: Backend, arrays: Arrays) -> Tensor | None:
        wait = not backend.ON_DEVICE or (weight.requires_grad and may_wait(weight))
        found: Any
        if bags is None:
            found = backend.gather(arrays, ids, padding, learning, wait)
        elif (found := backend.pool(arrays, ids, bags, padding, learning, wait)) is None:
            return None
        return _join(weight, (found, ids, bags, padding, backend, wait)) if learning else found[0]

    return read(weight, lookup)


class _Lookup(torch.autograd.Function):
    """Joins a finished lookup to the graph."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, lookup: tuple[Any, ...]) -> Tensor:
        # As one argument, which autograd need not look into.
        (output, ctx.groups), ids, bags, ctx.padding, ctx.backend, ctx.wait = lookup
        bounds, scales, ctx.mean = bags or (None, None, False)
        ctx.shape = weight.shape
        # torch refuses ids that were changed in place, and so do we. The groups are not saved with them:
        # kernels index by those unchecked, and a saved-tensor hook may round what it packs.
        ctx.save_for_backward(ids, bounds, scales)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        # Unpacking may repeat a checkpointed forward pass, which the guard has to see.
        return _gradient_of_table(ctx, upstream, *ctx.saved_tensors), None


_join = _torch.apply_outside_functorch(_Lookup)
_torch.skip_frames(_Lookup.backward)


@never_compiled
def _gradient_of_table(ctx: Any, upstream: Tensor, ids: Tensor, bounds: Any, scales: Any) -> Tensor:
    groups = ctx.groups
    if not _torch.keeps_graph():
        ctx.groups = None
    upstream = upstream.contiguous() if upstream.layout is torch.strided else upstream.to_dense()
    if passes_gate(upstream) and not (upstream.requires_grad and torch.is_grad_enabled()):
        rows, sums = ctx.backend.sum_groups(upstream, ctx.shape, ctx.padding, groups)
        return as_gradient(rows, sums, ctx.shape, ctx.wait, hand_over=True)
    ids = ids.reshape(-1)
    if bounds is not None:
        ids, upstream = _out_of_bags(ids, upstream, Bags(bounds, scales, ctx.mean), ctx.padding)
    return _summed_by_torch(ids, upstream, ctx.shape, ctx.padding)


def _out_of_bags(ids: Tensor, upstream: Tensor, bags: Bags, padding: int) -> tuple[Tensor, Tensor]:
    """The ids that are in a bag, and each one's share of its bag's gradient."""
    bag = torch.repeat_interleave(bags.bounds.diff())
    ids = ids[: len(bag)]
    shares = (ids != padding).to(upstream.dtype)
    if bags.scales is not None:
        shares = shares * bags.scales[: len(bag)]
    if bags.mean:
        sizes = torch.bincount(bag[ids != padding], minlength=len(bags.bounds))
        shares = shares / sizes.clamp(min=1)[bag]
    return ids, upstream.index_select(0, bag) * shares[:, None]


def _summed_by_torch(ids: Tensor, upstream: Tensor, shape: torch.Size, padding: int) -> Tensor:
    """With operators that torch can batch, trace and differentiate again."""
    values = upstream.reshape(len(ids), *shape[1:]).clone()  # torch's lazy zeros get memory
    if _torch.is_plain(values):
        return as_gradient(*reference.sum_duplicates(ids, values, shape[0], padding), shape)
    is_padding = (ids == padding).view(-1, *[1] * (len(shape) - 1))
    return values.new_zeros(shape).index_add(0, ids, values.masked_fill(is_padding, 0))
