"""Reading rows of a table: caught up where needed, with a gradient of one stored row per distinct id."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsewise.eager import never_compiled
from sparsewise.gradients import as_gradient
from sparsewise.kernels import kernels_for, reference
from sparsewise.kernels.formula import Table

_ID_DTYPES = (torch.int64, torch.int32)


class Lagging(Protocol):
    """A table whose rows may have missed steps."""

    parameter: Tensor

    def table(self) -> Table: ...
    def flush(self) -> None: ...
    def set_rows_aside(self) -> None: ...
    def commit(self, rows: Tensor) -> None: ...
    def current_weight(self) -> Tensor | None: ...


class _LaggingTables(weakref.WeakValueDictionary[int, Lagging]):
    data: dict[int, weakref.ref[Lagging]]

    def get(self, key: int) -> Lagging | None:  # type: ignore[override]
        """Every lookup and step asks, and the parent's method raises an exception for each miss."""
        return held() if (held := self.data.get(key)) else None


lagging = _LaggingTables()  # by id(parameter)
read_by_rows: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def _table(weight: Tensor) -> Table:
    owner = lagging.get(id(weight))
    return Table(weight) if owner is None else owner.table()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, batch: tuple[Tensor, int, bool]) -> Tensor:
        ids, padding, learning = batch  # as one argument, which autograd need not look into
        ctx.shape, ctx.padding, kernels = weight.shape, padding, kernels_for(weight)
        if kernels is reference or not learning:
            ctx.save_for_backward(ids, None)
            return kernels.gather(_table(weight), ids)
        groups = kernels.room_for_groups(ids)
        ctx.save_for_backward(ids, groups)
        return kernels.gather(_table(weight), ids, groups, padding)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (ids, groups), values = ctx.saved_tensors, upstream.contiguous()
        # Under create_graph=True, only torch's own operations can be differentiated again.
        kernels = reference if values.requires_grad and torch.is_grad_enabled() else kernels_for(values)
        if kernels is reference or groups is None:
            values = values.view(ids.numel(), *ctx.shape[1:])
            rows, sums = kernels.sum_duplicates(ids, values, ctx.shape[0], ctx.padding)
        else:
            rows, sums = kernels.sum_groups(values, ctx.shape[1:], groups)
        return as_gradient(rows, sums, ctx.shape, hand_over=True), None


class _Pool(torch.autograd.Function):
    """Sums bags without a row per id, forwards or backwards. Only the fused kernels have this."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, bags: Any, padding: int, learning: bool) -> Tensor:
        ctx.shape, ctx.kernels = weight.shape, kernels_for(weight)
        groups = ctx.kernels.room_for_groups(ids) if learning else None
        ctx.save_for_backward(ids, groups, bags.sources, bags.scales)
        return ctx.kernels.pool(_table(weight), ids, bags, groups, padding)

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        _, *sorted_bags = ctx.saved_tensors  # torch refuses ids that were changed in place, and so do we
        rows, sums = ctx.kernels.sum_groups(upstream.contiguous(), ctx.shape[1:], *sorted_bags)
        return as_gradient(rows, sums, ctx.shape, hand_over=True), None, None, None, None


def _is_learning(weight: Tensor) -> bool:
    return weight.requires_grad and torch.is_grad_enabled()


@torch.library.custom_op("sparsewise::current_rows", mutates_args=())
def _current_rows(weight: Tensor, ids: Tensor) -> Tensor:
    # A compiled graph passes an alias of the parameter, so it is known by its address.
    weight = next(
        (t.parameter for t in lagging.values() if t.parameter.data_ptr() == weight.data_ptr()), weight
    )
    read_by_rows.add(weight.untyped_storage())
    return kernels_for(weight).gather(_table(weight), ids)


@_current_rows.register_fake
def _(weight: Tensor, ids: Tensor) -> Tensor:
    return weight.new_empty(*ids.shape, *weight.shape[1:])


@never_compiled
def _untraced(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """After a graph break the compiler would trace the kernels, and keep its first answer on which tables lag."""
    return function(*arguments, **options)


def _gather(weight: Tensor, ids: Tensor, padding: int = -1) -> Tensor:
    if not torch.compiler.is_compiling() or weight.dim() != 2:
        return _untraced(_Gather.apply, weight, (ids, padding, _is_learning(weight)))
    # The compiler can trace torch's own sparse backward, so the gradient comes from there.
    stored = torch.embedding(weight, ids, padding, False, True)
    return _current_rows(weight.detach(), ids) + (stored - stored.detach())


def rows(parameter: Tensor, index: Tensor | slice | int | Sequence[int]) -> Tensor:
    """A copy of `parameter[index]` whose gradient is sparse. Plain indexing gives a dense one.

    >>> vectors = torch.nn.Parameter(torch.zeros(1000, 3))
    >>> rows(vectors, slice(10, 12)).sum().backward()
    >>> vectors.grad.coalesce().indices()
    tensor([[10, 11]])
    """
    if parameter.dim() == 0:
        raise ValueError(
            "rows() got a scalar, which has no rows. Pass a parameter with at least one dimension."
        )
    if isinstance(index, slice):
        span = range(*index.indices(parameter.shape[0]))
        ids = torch.arange(len(span), device=parameter.device) * span.step + span.start
    else:
        ids = torch.as_tensor(index, device=parameter.device)
        ids = ids if ids.numel() else ids.long()
    if ids.dtype not in _ID_DTYPES:
        raise TypeError(
            f"rows() takes int64 or int32 ids or a slice, not {ids.dtype}. "
            "Use ids.long(), or mask.nonzero()[:, 0] for a mask."
        )
    if not torch.compiler.is_compiling():
        read_by_rows.add(parameter.untyped_storage())
    return _gather(parameter, ids)


def _leave_to_torch(ids: Tensor, weight: Tensor, padding_idx: int | None) -> bool:
    """True for arguments that torch should refuse in its own words, and while a model is being exported."""
    return (
        ids.dtype not in _ID_DTYPES
        or ids.is_nested
        or ids.device != weight.device
        or weight.dim() != 2
        or weight.is_meta
        or (padding_idx is not None and not -weight.shape[0] <= padding_idx < weight.shape[0])
        or torch.jit.is_tracing()
        # Older compilers take is_exporting() as always true, which would leave rows stale.
        or (torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True))
    )


def _commit(weight: Tensor, ids: Tensor) -> None:
    if (owner := lagging.get(id(weight))) is not None:
        owner.commit(ids.long().unique())


def _prepare(
    ids: Tensor, weight: Tensor, padding_idx: int | None, max_norm: float | None, norm_type: float
) -> int:
    """Apply `max_norm`, and return the padding row or -1."""
    if max_norm is not None:
        _untraced(_commit, weight, ids)
        torch.embedding_renorm_(weight.detach(), ids.contiguous(), max_norm, norm_type)
    return -1 if padding_idx is None else padding_idx % weight.shape[0]


def _flushed(weight: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and (owner := lagging.get(id(weight))) is not None:
        owner.flush()
    return weight


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`torch.nn.functional.embedding`."""
    if not sparse or scale_grad_by_freq or _leave_to_torch(input, weight, padding_idx):
        return F.embedding(
            input, _flushed(weight), padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        )
    return _gather(weight, input, _prepare(input, weight, padding_idx, max_norm, norm_type))


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding_bag`."""
    options: dict[str, Any] = {
        "offsets": offsets,
        "scale_grad_by_freq": scale_grad_by_freq,
        "mode": mode,
        "per_sample_weights": per_sample_weights,
        "include_last_offset": include_last_offset,
    }
    if not sparse or scale_grad_by_freq or _leave_to_torch(input, weight, padding_idx):
        options.update(max_norm=max_norm, norm_type=norm_type, sparse=sparse, padding_idx=padding_idx)
        return F.embedding_bag(input, _flushed(weight), **options)
    padding = _prepare(input, weight, padding_idx, max_norm, norm_type)
    ids = input.reshape(-1)
    if torch.compiler.is_compiling():
        looked_up, places = ids, torch.arange(ids.shape[0], device=ids.device, dtype=ids.dtype)
    elif (bags := _untraced(_fused_bags, input, weight, padding, **options)) is not None:
        return _untraced(_Pool.apply, weight, ids, bags, padding, _is_learning(weight))
    else:
        looked_up, places = ids.unique(return_inverse=True)
    # torch pools a small table of just this batch's rows, with any option.
    small, places = _gather(weight, looked_up, padding), places.to(ids.dtype)
    if padding >= 0:
        places = places.masked_fill(ids == padding, small.shape[0])
        small, options["padding_idx"] = F.pad(small, (0, 0, 0, 1)), -1
    return F.embedding_bag(places.view(input.shape), small, **options)


def _fused_bags(
    ids: Tensor,
    weight: Tensor,
    padding: int,
    *,
    offsets: Tensor | None,
    mode: str,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    **_: Any,
) -> Any:
    """The bags as the fused kernels need them, or None if they cannot pool these."""
    kernels, scales = kernels_for(weight), per_sample_weights
    if kernels is reference or mode not in ("sum", "mean") or not ids.numel():
        return None
    if scales is not None:
        if mode != "sum" or scales.requires_grad or (scales.shape, scales.dtype) != (ids.shape, weight.dtype):
            return None
        scales = scales.reshape(-1)
    if ids.dim() == 2 and offsets is None:
        bounds = torch.arange(0, ids.numel() + 1, ids.shape[1], device="cpu")
    elif ids.dim() == 1 and offsets is not None and offsets.dim() == 1 and offsets.dtype in _ID_DTYPES:
        bounds = offsets if include_last_offset else F.pad(offsets, (0, 1), value=ids.numel())
    else:
        return None
    return kernels.describe_bags(ids.reshape(-1), bounds, padding, mode == "mean", scales, weight)
