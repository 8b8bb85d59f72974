"""Many tables of one width in one parameter."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsewise import _torch
from sparsewise.backends.protocol import out_of_range
from sparsewise.nn import lookups
from sparsewise.nn.layers import Embedding

Ids = Tensor | tuple[Tensor, Tensor]  # for bags, also ids and their offsets


class EmbeddingCollection(Embedding):
    """Named tables that share one lookup and one update. Each takes ids from 0, as a layer of its own would.

    >>> tables = EmbeddingCollection({"user": 1000, "item": 500}, 64)
    >>> tables(torch.tensor([[999, 0], [3, 499]])).shape  # ids of shape [batch, tables]
    torch.Size([2, 2, 64])
    >>> tables({"item": torch.tensor([7, 8, 9])})["item"].shape
    torch.Size([3, 64])

    With a `mode`, ids of shape [batch, tables, bag] are pooled over their last dimension. In a dict, a table's
    bags are then ids of shape [batch, bag], or `(ids, offsets)`.
    """

    def __init__(
        self,
        sizes: Mapping[str, int],
        embedding_dim: int,
        mode: str | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not (
            isinstance(sizes, Mapping) and sizes and all(operator.index(size) > 0 for size in sizes.values())
        ):
            raise ValueError(
                f"Got the sizes {sizes!r}. Pass each table's name and rows, as in {{'user': 1000}}."
            )
        if mode not in (None, "sum", "mean", "max"):
            raise ValueError(f"Unknown mode {mode!r}. Choose 'sum', 'mean' or 'max' for bags, or None.")
        self.sizes, self.mode = {name: int(size) for name, size in sizes.items()}, mode
        *starts, total = 0, *itertools.accumulate(self.sizes.values())
        self.starts = dict(zip(self.sizes, starts, strict=True))
        super().__init__(total, embedding_dim, device=device, dtype=dtype)
        self._place_spans()

    def _place_spans(self) -> None:
        # Not a buffer, which `to_empty` would wipe and DDP would send on each step.
        self._spans = torch.tensor(
            [[*self.starts.values()], [*self.sizes.values()]], device=self.weight.device
        )

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)
        self._place_spans()
        return self

    @classmethod
    def from_layers(cls, layers: Mapping[str, nn.Embedding | nn.EmbeddingBag]) -> EmbeddingCollection:
        """Copy layers that agree in width, mode, dtype and device."""
        kinds = set()
        for name, layer in layers.items():
            if not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                raise TypeError(
                    f"{name!r} is a {type(layer).__name__}. Pass Embedding or EmbeddingBag layers."
                )
            for option, plain in ("padding_idx", None), ("max_norm", None), ("scale_grad_by_freq", False):
                if getattr(layer, option) is not plain:
                    raise ValueError(
                        f"{name!r} has {option}, which a collection lacks. Keep it as its own layer."
                    )
            if getattr(layer, "include_last_offset", False):
                raise ValueError(f"{name!r} has include_last_offset. Turn it off, and pass offsets[:-1].")
            weight = layer.weight
            kinds.add(
                (
                    weight.shape[1],
                    getattr(layer, "mode", None),
                    weight.dtype,
                    weight.device,
                    weight.requires_grad,
                )
            )
        if len(kinds) != 1 or len({id(layer.weight) for layer in layers.values()}) < len(layers):
            raise ValueError(
                "The layers must have weights of their own, and one width, mode, dtype, device and requires_grad; "
                f"got {sorted(map(str, kinds))}. Make a collection for each kind."
            )
        ((width, mode, dtype, device, trainable),) = kinds
        sizes = {name: len(layer.weight) for name, layer in layers.items()}
        collection = cls(sizes, width, mode, device="meta", dtype=dtype).to_empty(device=device)
        for name, layer in layers.items():
            collection.table(name).detach().copy_(layer.weight.detach())
        return collection.requires_grad_(trainable)

    def table(self, name: str) -> Tensor:
        """That table's rows, as a view of the parameter."""
        return self.weight[self.starts[self._known(name)] : self.starts[name] + self.sizes[name]]

    def _known(self, name: str) -> str:
        if name not in self.starts:
            raise KeyError(f"There is no table {name!r}. Choose from {', '.join(map(repr, self.sizes))}.")
        return name

    def forward(self, input: Tensor | Mapping[str, Ids]) -> Any:
        if self._spans.device != self.weight.device:  # the weight was assigned
            self._place_spans()
        try:
            return self._stacked(input) if isinstance(input, Tensor) else self._named(input)
        except IndexError:
            by_name = (
                input
                if isinstance(input, Mapping)
                else dict(zip(self.sizes, input.unbind(-2 if self.mode else -1), strict=True))
            )
            for name, given in by_name.items():
                ids = given if isinstance(given, Tensor) else given[0]
                if ((ids < 0) | (ids >= self.sizes[name])).any():
                    raise IndexError(f"Table {name!r}: {out_of_range(ids, self.sizes[name])}") from None
            raise

    def _stacked(self, ids: Tensor) -> Tensor:
        place = -2 if self.mode else -1
        if ids.dim() < -place or ids.shape[place] != len(self.sizes):
            raise ValueError(
                f"Got ids of shape {tuple(ids.shape)}. Pass [batch, {len(self.sizes)}{', bag' if self.mode else ''}], "
                "with the tables in their order, or a dict."
            )
        if self.mode is None:
            return self._gather(_shifted(ids, *self._spans))
        shifted = _shifted(ids, *self._spans[:, :, None])
        return self._pool(shifted.flatten(0, -2), None, None).view(*ids.shape[:-1], self.embedding_dim)

    # Every lookup passes through one of these two, which a sharded collection overrides.
    def _gather(self, ids: Tensor) -> Tensor:
        return super().forward(ids)

    def _pool(self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        return lookups.embedding_bag(
            ids, self.weight, offsets, mode=self.mode, sparse=self.sparse, per_sample_weights=weights
        )

    def _named(self, named: Mapping[str, Ids]) -> dict[str, Tensor]:
        flat, spans, offsets, firsts, shapes, before = [], [], [], [], [], 0
        columns = dict(zip(self.sizes, self._spans.split(1, 1), strict=True))
        for name, given in named.items():
            ids, starts = (given, None) if isinstance(given, Tensor) else given
            if ids.dim() != (2 if starts is None else 1) if self.mode else starts is not None:
                raise ValueError(
                    f"Table {name!r}: bags need a mode, and ids of shape [batch, bag] or (ids, offsets)."
                )
            if self.mode and starts is None:
                starts = torch.arange(ids.shape[0], device=ids.device) * ids.shape[1]
            elif starts is not None:
                firsts.append(starts[:1] if len(starts) else starts.new_full((1,), ids.numel()))
            if starts is not None:
                offsets.append(starts + before)
            flat.append(ids.reshape(-1))
            spans.append(columns[self._known(name)].expand(2, ids.numel()))
            shapes.append(ids.shape if starts is None else starts.shape)
            before += ids.numel()
        if not named:
            return {}
        ids = _shifted(torch.cat(flat), *torch.cat(spans, 1))
        starts = torch.cat(offsets) if self.mode else None
        if firsts and starts is not None:  # or a bag would reach into another table's ids
            valid = (torch.cat(firsts) == 0).all() & (starts.diff() >= 0).all()
            _torch.assert_without_waiting(
                valid, "Each table's offsets must start at 0 and rise, within its ids."
            )
        found = self._gather(ids) if starts is None else self._pool(ids, starts, None)
        parts = zip(named, found.split([shape.numel() for shape in shapes]), shapes, strict=True)
        return {name: part.view(*shape, self.embedding_dim) for name, part, shape in parts}

    def extra_repr(self) -> str:
        return f"{self.sizes}, {self.embedding_dim}, mode={self.mode!r}"


def _shifted(ids: Tensor, start: Tensor, size: Tensor) -> Tensor:
    """An id outside its own table becomes -1, so the lookup's one check finds it with no further wait."""
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"Ids must be int64 or int32, not {ids.dtype}. Use ids.long().")
    return (ids + start).masked_fill_((ids < 0) | (ids >= size), -1)
