"""Lookup layers whose weight is one rank's part of the table. They fetch a batch's rows from their owners."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sparsewise import _torch
from sparsewise.backends.protocol import out_of_range
from sparsewise.distributed.deal import Deal
from sparsewise.distributed.overflow import watch_gradient
from sparsewise.nn import lookups
from sparsewise.nn.collection import EmbeddingCollection
from sparsewise.nn.layers import Embedding, EmbeddingBag, SparsifiedEmbedding
from sparsewise.nn.sparsify import holders, looks_up_sparsely
from sparsewise.table.shard import shard_of

_BAD_IDS = -1  # in place of a count of ids


def shard(model: nn.Module, mesh: Any = None) -> set[nn.Parameter]:
    """Split each sparse table of `model` over the ranks, in place. Call it before you build the optimizer.

    Returns the split parameters, for `fully_shard(model, ignored_params=...)`. `wrap` finds them by itself.
    A table on the meta device gets values as `nn.Embedding` would, and is never whole on any rank.

    Args:
        mesh: A DeviceMesh of all ranks, which says whether the parts live on CPUs or GPUs. By default they go to
            the current GPU if the process group has NCCL or a table is on a GPU.
    """
    names = {module: repr(name or "the table") for name, module in model.named_modules()}
    tables = {
        weight: layers
        for weight, layers in holders(model).items()
        if any(looks_up_sparsely(layer, weight) for layer in layers)
    }
    if not tables:
        raise ValueError("The model has no sparse table to shard. Pass sparse=True, or call sparsify(model).")
    for weight, layers in tables.items():
        for layer in layers:
            if obstacle := _obstacle(layer, weight):
                raise ValueError(f"{names[layers[0]]} cannot be sharded: {obstacle.format(names[layer])}.")
    device = _device_of_parts(mesh, any(weight.is_cuda for weight in tables))
    outline = [(names[layers[0]], tuple(weight.shape), weight.dtype) for weight, layers in tables.items()]
    Deal(str(outline), 0, device).meet("shard")
    parts = {_split(weight, layers, names[layers[0]], device) for weight, layers in tables.items()}
    # Or stock DDP would overwrite every rank's rows with rank 0's.
    _torch.hide_from_ddp(model, _torch.hidden_from_ddp(model) | names_of_parts(model))
    return parts


def require_process_group(caller: str) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "There is no process group. Launch with torchrun, and call "
            f"torch.distributed.init_process_group() before sparsewise.distributed.{caller}."
        )


def names_of_parts(model: nn.Module) -> set[str]:
    return {name for name, each in model.named_parameters(remove_duplicate=False) if shard_of(each)}


def _obstacle(layer: Any, weight: Tensor) -> str | None:
    if shard_of(weight) or hasattr(weight, "device_mesh"):
        return "it is sharded already. Call shard once, and before fully_shard"
    if not looks_up_sparsely(layer, weight):
        return "it is tied to {}, which needs the whole table. Untie them, or pass sparse=False"
    if type(layer) not in _SHARDED:
        return "{} is a subclass, which may use the whole weight. Let a module of your own hold a plain layer"
    if layer.scale_grad_by_freq:
        return "scale_grad_by_freq would count each rank's ids apart. Turn it off"
    if weight.grad is not None or _torch.gradient_hooks(weight):
        return "it is in use by an optimizer or a wrapper. Call shard before you build those"
    return None


def _device_of_parts(mesh: Any, on_a_gpu: bool) -> torch.device:
    require_process_group("shard")
    if mesh is None:
        kind = "cuda" if on_a_gpu or "nccl" in dist.get_backend_config() else "cpu"
    elif mesh.size() == dist.get_world_size():
        kind = mesh.device_type
    else:
        raise ValueError(
            f"The mesh has {mesh.size()} of the {dist.get_world_size()} ranks, and nothing would keep the others' "
            "tables in step. Pass a mesh of all ranks."
        )
    return torch.empty(0, device=kind).device


def _split(weight: Any, layers: list[Any], name: str, device: torch.device) -> nn.Parameter:
    deal = Deal(name, len(weight), device)
    rows = torch.empty(deal.spare_row + 1, weight.shape[1], dtype=weight.dtype, device=device)
    has_values = deal.meet("fill", not weight.is_meta)[0]  # rank 0's count, as in DDP
    if has_values:
        deal.fill(rows, weight if deal.first_row == 0 else rows[:0], deal.spans(deal.row_count))
    else:
        deal.draw(rows)
    part = nn.Parameter(rows, weight.requires_grad) if weight.is_meta else weight
    part.data = rows
    vars(part).update(vars(weight), shard=deal)
    watch_gradient(deal, part)
    for layer in layers:
        layer.__class__, layer.weight = _SHARDED[type(layer)], part
        if not has_values:
            layer._fill_padding_idx_with_zero()
    return part


class _SendRows(torch.autograd.Function):
    """Rows go to the ranks that asked for them, and each rank's share of the mean gradient comes back."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, deal: Deal, asked: list[int], asking: list[int]) -> Tensor:
        ctx.deal, ctx.asked, ctx.asking = deal, asked, asking
        ctx.makes_dense = True  # so the lookup in these rows may use the kernels, whose gradient is sparse
        return deal.exchange(rows, asked, asking)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.deal.meet("backpropagate through")
        returned = ctx.deal.exchange(gradient.to_dense(), ctx.asking, ctx.asked)
        # Dividing before the owner adds them up keeps a mean finite whose sum is not.
        return returned.div_(ctx.deal.row_step), None, None, None


class _Sharded(nn.Module):
    """What the sharded layers have in common."""

    weight: Tensor
    padding_idx: int | None
    max_norm: float | None
    norm_type: float

    def _deal(self) -> Deal:
        if not isinstance(deal := shard_of(self.weight), Deal):
            raise RuntimeError(
                "A sharded table's weight was replaced. Pass what shard() returned to fully_shard as "
                "ignored_params, and change the weight only in place."
            )
        return deal

    @_torch.no_compiler_inside
    def _fetch(self, input: Tensor, skipped: int | None = None) -> tuple[Tensor, Tensor, int]:
        """Each id's place in a small table of this batch's rows, that table, and the place of the id `skipped`."""
        deal, ids = self._deal(), input.values() if input.is_nested else input
        ranks, longest = deal.row_step, deal.row_count // deal.row_step + 2
        learning = self.weight.requires_grad and torch.is_grad_enabled()
        action = "look up rows, with gradients, in" if learning else "look up rows, without gradients, in"
        if problem := _problem_with(ids, deal):
            deal.meet(action, _BAD_IDS)
            raise problem
        # Sorted, these keys fall into one run for each owner. A repeated id travels once.
        flat = ids.reshape(-1).long()
        spare = flat.new_full((1,), deal.first_row * longest + deal.spare_row)
        keys, places = torch.cat([flat % ranks * longest + flat // ranks, spare]).unique(return_inverse=True)
        counts = torch.searchsorted(keys, torch.arange(ranks + 1, device=keys.device) * longest).diff()
        asking, asked = counts.tolist(), [int(count) for count in deal.meet(action, counts)]
        if _BAD_IDS in asked:
            raise IndexError(
                f"Rank {asked.index(_BAD_IDS)} gave {deal.name} an id that it cannot look up. Its error says which."
            )
        wanted, padding = deal.exchange(keys % longest, asking, asked), deal.local_row(self.padding_idx)
        rows = lookups.embedding(wanted, self.weight, padding, self.max_norm, self.norm_type, sparse=True)
        places, spare_place = places[:-1].view(ids.shape).to(ids.dtype), sum(asking[: deal.first_row + 1]) - 1
        if skipped is not None:
            places = places.masked_fill(ids == skipped, spare_place)
        if input.is_nested:
            places = torch.nested.nested_tensor_from_jagged(places, **_torch.raggedness(input))
        return places, _SendRows.apply(rows, deal, asked, asking), spare_place

    def _gather(self, ids: Tensor) -> Tensor:
        places, rows, _ = self._fetch(ids)
        return lookups.embedding(places, rows, sparse=True)

    def _pool(self, ids: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None) -> Tensor:
        places, rows, padding = self._fetch(ids, self.padding_idx)
        return lookups.embedding_bag(
            places,
            rows,
            offsets,
            mode=self.mode,
            sparse=True,
            per_sample_weights=per_sample_weights,
            include_last_offset=getattr(self, "include_last_offset", False),
            padding_idx=None if self.padding_idx is None else padding,
        )

    def reset_parameters(self) -> None:
        self._deal().draw(self.weight)
        self._fill_padding_idx_with_zero()

    def _fill_padding_idx_with_zero(self) -> None:
        if (row := self._deal().local_row(self.padding_idx)) is not None:
            self.weight.detach()[row] = 0

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self._deal().to_checkpoint(self.weight.detach())

    def _load_from_state_dict(self, saved: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        if (key := f"{prefix}weight") in saved:
            saved = {**saved, key: self._deal().from_checkpoint(saved[key])}
            self._deal().unowned_version = None  # this write is no optimizer's
        super()._load_from_state_dict(saved, prefix, {**metadata, "assign_to_params_buffers": False}, *rest)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"{self._deal().name} is sharded, so one rank cannot copy or pickle it. Save the model's state_dict() "
            "with torch.distributed.checkpoint, and load that into the unsharded model."
        )


def _problem_with(ids: Tensor, deal: Deal) -> Exception | None:
    if ids.dtype not in (torch.int64, torch.int32):
        return TypeError(f"Ids must be int64 or int32, not {ids.dtype}. Use ids.long().")
    if ids.device != deal.device:
        return ValueError(f"{deal.name} is on {deal.device}, and its ids are on {ids.device}. Move the ids.")
    if ids.numel() and not all(0 <= end < deal.row_count for end in torch.stack(ids.aminmax()).tolist()):
        return IndexError(f"In {deal.name}, {out_of_range(ids, deal.row_count)}")
    return None


class ShardedEmbedding(_Sharded, Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return self._gather(input)


class ShardedEmbeddingBag(_Sharded, EmbeddingBag):
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._pool(input, offsets, per_sample_weights)


class ShardedEmbeddingCollection(EmbeddingCollection, ShardedEmbedding):
    _gather, _pool = _Sharded._gather, _Sharded._pool

    def table(self, name: str) -> NoReturn:
        raise RuntimeError(
            f"Table {name!r} is sharded, so no rank holds it. Look its rows up by calling the layer."
        )


_SHARDED = {
    nn.Embedding: ShardedEmbedding,
    SparsifiedEmbedding: ShardedEmbedding,
    Embedding: ShardedEmbedding,
    nn.EmbeddingBag: ShardedEmbeddingBag,
    EmbeddingBag: ShardedEmbeddingBag,
    EmbeddingCollection: ShardedEmbeddingCollection,
}
