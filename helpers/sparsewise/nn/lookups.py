"""Reading rows of a table: caught up where needed, with a gradient of one stored row per distinct id."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsewise import _torch
from sparsewise._torch import never_compiled
from sparsewise.backends import backend_for, passes_gate, reference
from sparsewise.backends.protocol import Bags
from sparsewise.grad.ownership import may_wait
from sparsewise.match_dense.lag import lag_of, memory_of, past_the_guard
from sparsewise.nn import compiled, eager, flow
from sparsewise.table.shard import shard_of

_ID_DTYPES = (torch.int64, torch.int32)


def _is_compiling(weight: Tensor) -> bool:
    """Older versions of torch do not say so while they trace with a guarded table's stand-in."""
    return torch.compiler.is_compiling() or "_stand_in" in weight.__dict__


def _gather(weight: Tensor, ids: Tensor, padding: int) -> Tensor:
    if _is_compiling(weight):
        return compiled.gather(weight, ids, padding)
    return _summable(eager.look_up(weight, ids, padding))


def _summable(output: Tensor) -> Tensor:
    if output.dtype is torch.float16 and output.is_cpu and output.requires_grad:
        flow.sum_in_float32(output.grad_fn)
    return output


def rows(parameter: Tensor, index: Tensor | slice | int | Sequence[int]) -> Tensor:
    """A copy of `parameter[index]` whose gradient is sparse. Plain indexing gives a dense one.

    So does a table computed in a way that takes no sparse gradient, such as a slice or a `cat` of parameters.

    >>> vectors = torch.nn.Parameter(torch.zeros(1000, 3))
    >>> rows(vectors, slice(10, 12)).sum().backward()
    >>> vectors.grad.coalesce().indices()
    tensor([[10, 11]])
    """
    if parameter.dim() == 0:
        raise ValueError(
            "rows() got a scalar, which has no rows. Pass a parameter with at least one dimension."
        )
    ids = as_ids(index, parameter)
    if ids.dtype not in _ID_DTYPES:
        raise TypeError(
            f"rows() takes int64 or int32 ids or a slice, not {ids.dtype}. "
            "Use ids.long(), or mask.nonzero()[:, 0] for a mask."
        )
    if not torch.compiler.is_compiling() and shard_of(parameter) is not None:
        raise ValueError("rows() got one rank's part of a sharded table. Call its layer instead.")
    return _gather(parameter, ids, -1) if _is_ours(parameter, ids) else parameter[ids]


def as_ids(index: Tensor | slice | int | Sequence[int], table: Tensor) -> Tensor:
    if isinstance(index, slice):
        span = range(*index.indices(table.shape[0]))
        return torch.arange(len(span), device=table.device) * span.step + span.start
    ids = torch.as_tensor(index, device=table.device)
    return ids if ids.numel() else ids.long()


def _is_ours(weight: Tensor, ids: Tensor) -> bool:
    """Any other lookup is left to torch."""
    if _is_compiling(weight):
        return not (_torch.is_exporting() or hasattr(weight, "device_mesh")) and ids.layout is torch.strided
    return passes_gate(memory_of(weight), ids) and not _needs_dense(weight)


def _needs_dense(weight: Tensor) -> bool:
    """Whether the table was computed in a way that takes no sparse gradient."""
    return (node := weight.grad_fn) is not None and not flow.takes_sparse(node)


def _padding_row(
    ids: Tensor, weight: Tensor, padding_idx: int | None, max_norm: float | None, norm_type: float
) -> int | None:
    """Apply `max_norm`, and return the padding row or -1. None leaves the lookup, or its refusal, to torch."""
    shape = weight.shape
    if (
        not _is_ours(weight, ids)
        or ids.dtype not in _ID_DTYPES
        or ids.device != weight.device
        or len(shape) != 2
        or (padding_idx is not None and not -shape[0] <= padding_idx < shape[0])
    ):
        return None
    if max_norm is not None and ids.numel():  # CUDA cannot renormalise no rows
        _renormalise(weight, ids, max_norm, norm_type)
    return -1 if padding_idx is None else padding_idx % shape[0]


@never_compiled
def _renormalise(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> None:
    if not may_wait(weight) and backend_for(memory_of(weight)).ON_DEVICE:
        raise ValueError(
            "max_norm waits for the device, which capturable=True forbids. Normalise the rows that the layer "
            "returns, or leave capturable False."
        )
    distinct = ids.long().unique()
    reference.check_ids(distinct.cpu(), len(weight))
    if (lag := lag_of(weight)) is not None:
        lag.catch_up(weight, distinct)
    torch.embedding_renorm_(past_the_guard(weight).detach(), distinct, max_norm, norm_type)
    _torch.count_a_write([weight])


def sparse_embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    """`torch.nn.functional.embedding`, or None for a lookup that is left to it."""
    ids = input.values() if input.layout is torch.jagged else input
    if not sparse or (padding := _padding_row(ids, weight, padding_idx, max_norm, norm_type)) is None:
        return None
    output = _gather(weight, ids, padding)
    if scale_grad_by_freq and output.requires_grad:
        ordered, wanted = ids.reshape(-1).sort().values, ids.contiguous()
        counts = torch.searchsorted(ordered, wanted, right=True) - torch.searchsorted(ordered, wanted)
        shares = counts.reciprocal().to(output.dtype)[..., None]
        # Both give the same values with a share of the gradient, but `lerp` makes NaN of an infinity.
        output = torch.where(output.isfinite(), output.detach().lerp(output, shares), output * shares)
    if ids is input:
        return output
    return torch.nested.nested_tensor_from_jagged(output, **_torch.raggedness(input))


def sparse_embedding_bag(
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
) -> Tensor | None:
    """`torch.nn.functional.embedding_bag`, or None for a lookup that is left to it."""
    if not sparse or scale_grad_by_freq:
        return None
    if input.layout is torch.jagged and offsets is None and _is_flat(input, per_sample_weights):
        input, offsets, include_last_offset = input.values(), input.offsets(), True  # type: ignore[attr-defined]
        per_sample_weights = None if per_sample_weights is None else per_sample_weights.values()
    if (padding := _padding_row(input, weight, padding_idx, max_norm, norm_type)) is None:
        return None
    compiling = _is_compiling(weight)
    bags = None if compiling else _bags(input, weight, offsets, mode, per_sample_weights, include_last_offset)
    if bags is not None and (pooled := eager.look_up(weight, input, padding, bags)) is not None:
        return _summable(pooled)
    # torch pools a small table of just this batch's rows, with any option.
    ids = input.reshape(-1)
    if compiling or not ids.is_cpu:  # counting the distinct ids would be another wait
        looked_up, places = ids, torch.arange(ids.shape[0], device=ids.device, dtype=ids.dtype)
    else:
        looked_up, places = ids.unique(return_inverse=True)
    small, places = _gather(weight, looked_up, padding), places.to(ids.dtype)
    if padding >= 0:
        places, small = places.masked_fill(ids == padding, small.shape[0]), F.pad(small, (0, 0, 0, 1))
    return F.embedding_bag(
        places.view(input.shape), small, offsets, None, 2, False, mode, False, per_sample_weights,
        include_last_offset, -1 if padding >= 0 else None,
    )  # fmt: skip


def _is_flat(jagged: Any, scales: Tensor | None) -> bool:
    """Whether these bags, and their weights, lie end to end."""
    return jagged.dim() == 2 and jagged.lengths() is None and (scales is None or scales.shape == jagged.shape)


def _bags(
    ids: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    mode: str,
    scales: Tensor | None,
    has_last_offset: bool,
) -> Bags | None:
    """None for bags that no fused kernel pools."""
    if mode not in ("sum", "mean") or not (count := ids.numel()):
        return None
    if not all(each is None or _torch.is_plain(each) for each in (offsets, scales)):
        return None
    if scales is not None:
        if mode != "sum" or scales.requires_grad or (scales.shape, scales.dtype) != (ids.shape, weight.dtype):
            return None
        scales = scales.reshape(-1).to(ids.device)
    if ids.dim() == 2 and offsets is None:
        return Bags(torch.arange(0, count + 1, ids.shape[1], device=ids.device), scales, mode == "mean")
    if ids.dim() != 1 or offsets is None or (offsets.dim(), offsets.device) != (1, ids.device):
        return None
    if offsets.dtype not in _ID_DTYPES:
        return None
    return Bags(offsets if has_last_offset else F.pad(offsets, (0, 1), value=count), scales, mode == "mean")


def _torch_can_be_sparse(input: Tensor, weight: Tensor, options: dict[str, Any]) -> bool:
    is_bag = "mode" in options
    if options.get("scale_grad_by_freq") or options.get("mode") == "max" or (input.is_nested and not is_bag):
        return False
    if hasattr(weight, "device_mesh"):
        return False
    return torch.compiler.is_compiling() or not (_torch.is_transformed(weight) or _needs_dense(weight))


def _either(ours: Callable[..., Tensor | None], torchs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """What is left to torch gets a dense gradient where its backward pass would fail on a sparse one."""
    names = tuple(inspect.signature(ours).parameters)[2:]

    def lookup(ids: Tensor, weight: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if not (isinstance(ids, Tensor) and isinstance(weight, Tensor)):  # as under torch.fx
            return torchs(ids, weight, *arguments, **options)
        if torch.compiler.is_compiling():
            output = ours(ids, weight, *arguments, **options)
        else:  # or a guarded table would be asked about each look at its shape
            output = _torch.unguarded(ours, (), (ids, weight, *arguments), options)
        if output is not None:
            return output
        options = {**dict(zip(names, arguments, strict=False)), **options}
        sparse = options.pop("sparse", False) and _torch_can_be_sparse(ids, weight, options)
        return torchs(ids, weight, sparse=sparse, **options)

    return lookup


embedding = _either(sparse_embedding, F.embedding)
embedding_bag = _either(sparse_embedding_bag, F.embedding_bag)
