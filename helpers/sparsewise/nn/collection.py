"""Many tables of one width in one parameter."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsewise import _torch
from sparsewise.backends.protocol import out_of_range
from sparsewise.nn import lookups
from sparsewise.nn.layers import Embedding
from sparsewise.table.shard import whole_shape

Ids = Tensor | tuple[Tensor, Tensor]  # for bags, also ids and their offsets
_SPACING = 256  # between the names' bytes as floats, so that they survive averaging, noise and 16 bits
_NO_NAMES = torch.zeros(0, device="cpu")


class _Request(NamedTuple):
    """What one table is asked for."""

    ids: Tensor  # flat
    offsets: Tensor | None
    weights: Tensor | None


class EmbeddingCollection(Embedding):
    """Named tables that share one lookup and one update. Each takes ids from 0, as a layer of its own would.

    >>> tables = EmbeddingCollection({"user": 1000, "item": 500}, 64)
    >>> tables(torch.tensor([[999, 0], [3, 499]])).shape  # ids of shape [batch, tables]
    torch.Size([2, 2, 64])
    >>> tables({"item": torch.tensor([7, 8, 9])})["item"].shape
    torch.Size([3, 64])

    With a `mode`, ids of shape [batch, tables, bag] are pooled over their last dimension. In a dict, a table's
    bags are then ids of shape [batch, bag], jagged ids, or `(ids, offsets)`. `per_sample_weights` has the form
    of the ids: a tensor, or a dict for the tables that have weights.
    """

    _spans: Tensor  # each table's first row, and its size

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
        if isinstance(embedding_dim, Mapping | list | tuple):
            raise TypeError(f"Got the widths {embedding_dim}. Make one collection for each width.")
        if mode not in (None, "sum", "mean", "max"):
            raise ValueError(f"Unknown mode {mode!r}. Choose 'sum', 'mean' or 'max' for bags, or None.")
        self.sizes, self.mode = {name: int(size) for name, size in sizes.items()}, mode
        *starts, total = 0, *itertools.accumulate(self.sizes.values())
        self.starts = dict(zip(self.sizes, starts, strict=True))
        super().__init__(total, embedding_dim, device=device, dtype=dtype)

    @classmethod
    def from_layers(cls, layers: Mapping[str, nn.Embedding | nn.EmbeddingBag]) -> EmbeddingCollection:
        """Copy layers that agree in width, mode, dtype and device."""
        kinds = {_kind_of(name, layer) for name, layer in layers.items()}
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

    def extra_repr(self) -> str:
        return f"{self.sizes}, {self.embedding_dim}, mode={self.mode!r}"

    # Which rows are whose: the parameter tells the optimizer, and the state_dict tells whoever loads it.

    def _describe_weight(self) -> None:
        if (weight := self._parameters.get("weight")) is not None:
            vars(weight)["table_sizes"] = self.sizes
            self._place_spans(weight.device)

    def _place_spans(self, device: torch.device) -> None:
        """Not a buffer, which `to_empty` would wipe and DDP would send on each step. A CUDA graph may read it."""
        if "_spans" not in vars(self) or self._spans.device != device:
            with torch.inference_mode(False):
                self._spans = torch.tensor([[*self.starts.values()], [*self.sizes.values()]], device=device)
            self._write_names()

    def _write_names(self) -> None:
        """As text in a tensor, because safetensors takes nothing else."""
        with torch.inference_mode(False):
            codes = [byte * _SPACING for byte in self._layout().encode()]
            self._extra_state = self._own_names = self._spans.new_tensor(codes, dtype=torch.float32)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        shape = whole_shape(param) if name == "weight" and param is not None else ()
        if len(shape) == 2 and shape[0] > self.num_embeddings:
            raise ValueError(
                f"The tables {self.sizes} cannot take a weight of {shape[0]} rows. To grow them, build a larger "
                "collection, and copy each `table(name)` into it."
            )
        super().register_parameter(name, param)
        self._describe_weight()

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self._check_names()
        super()._apply(*arguments, **options)
        self._describe_weight()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_extra_state": _NO_NAMES, **state, "_own_names": None})  # so they are checked
        self._describe_weight()

    def _layout(self) -> str:
        return "{" + ", ".join(f"'{name}': {size}" for name, size in self.sizes.items()) + "}"

    def get_extra_state(self) -> Tensor:
        with contextlib.suppress(ValueError):  # other tables' rows keep their names
            self._check_names()
        return self._extra_state

    def set_extra_state(self, state: Tensor) -> None:
        """Another order is refused, not sorted out: the layers that follow have learned the columns' order."""
        if (saved := _layout_in(state)) not in (None, self._layout()):
            raise ValueError(
                f"The checkpoint holds the tables {saved}, but this collection has {self._layout()}. Build it with "
                "the checkpoint's names and sizes, in that order."
            )

    def _check_names(self) -> None:
        """Some loaders write straight into the `state_dict`'s tensors, and `functional_call` swaps them."""
        names = self._extra_state
        if names is not self._own_names or names._version:
            self.set_extra_state(names)
            _torch.in_plain_context(self._write_names)

    def _load_from_state_dict(self, saved: Any, prefix: str, *rest: Any) -> None:
        key = f"{prefix}_extra_state"
        saved = {key: _NO_NAMES, **saved}  # a checkpoint may lack the names
        self.set_extra_state(saved[key])  # torch would ask only after it has copied the rows
        super()._load_from_state_dict(saved, prefix, *rest)
        self._describe_weight()
        self._write_names()

    # Lookups. A bad id or offset becomes an id past the last table, so one check finds it with no further wait.

    def forward(self, input: Tensor | Mapping[str, Ids], per_sample_weights: Any = None) -> Any:
        if isinstance(self.weight, torch.fx.Proxy):
            raise TypeError("torch.fx cannot follow an EmbeddingCollection. Give it sparsewise.plain(model).")
        if not torch.compiler.is_compiling():
            self._check_names()
        if self._spans.device != self.weight.device:  # the weight was moved behind the layer's back
            self._place_spans(self.weight.device)
        named = isinstance(input, Mapping)
        if per_sample_weights is not None:
            if self.mode != "sum":
                raise ValueError(f"per_sample_weights need mode='sum', as in torch, not {self.mode!r}.")
            if isinstance(per_sample_weights, Mapping) != named:
                raise TypeError("Pass ids and per_sample_weights alike: two tensors, or two dicts.")
        try:
            if isinstance(input, Mapping):
                return self._named(input, per_sample_weights or {})
            return self._stacked(input, per_sample_weights)
        except IndexError:
            self._name_the_mistake(input)
            raise

    def _gather(self, ids: Tensor) -> Tensor:
        return lookups.embedding(ids, self.weight, sparse=self.sparse)

    def _pool(self, ids: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None) -> Tensor:
        return lookups.embedding_bag(
            ids,
            self.weight,
            offsets,
            mode=self.mode,
            sparse=self.sparse,
            per_sample_weights=per_sample_weights,
        )

    def _shifted(self, ids: Tensor, start: Tensor, size: Tensor) -> Tensor:
        # Not -1, which ONNX takes for the last row.
        return (ids + start).masked_fill_((ids < 0) | (ids >= size), self.num_embeddings)

    def _stacked(self, ids: Tensor, weights: Tensor | None) -> Tensor:
        _check_ids(ids, weights)
        place = -2 if self.mode else -1
        if ids.is_nested or ids.dim() < -place or ids.shape[place] != len(self.sizes):
            raise ValueError(
                f"Got ids of shape {tuple(ids.shape)}. Pass [batch, {len(self.sizes)}{', bag' if self.mode else ''}], "
                "with the tables in their order, or a dict."
            )
        if self.mode is None:
            return self._gather(self._shifted(ids, *self._spans))
        bags = self._shifted(ids, *self._spans[:, :, None]).flatten(0, -2)
        pooled = self._pool(bags, None, None if weights is None else weights.flatten(0, -2))
        return pooled.view(*ids.shape[:-1], self.embedding_dim)

    def _named(self, named: Mapping[str, Any], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if stray := [name for name in weights if name not in named]:
            raise KeyError(f"Got per_sample_weights for {stray}, but no ids.")
        if not named:
            return {}
        requests = [self._request(name, given, weights.get(name)) for name, given in named.items()]
        columns = dict(zip(self.sizes, self._spans.split(1, 1), strict=True))
        counts = [request.ids.numel() for request in requests]
        spans = [columns[name].expand(2, count) for name, count in zip(named, counts, strict=True)]
        ids = self._shifted(torch.cat([request.ids for request in requests]), *torch.cat(spans, 1))
        if self.mode is None:
            parts = self._gather(ids).split(counts)
            return {name: _like(named[name], part) for name, part in zip(named, parts, strict=True)}
        offsets, valid = _joined_offsets(requests)
        if not ids.numel():  # no id is there to carry the bad news
            self._name_the_mistake(named)
        scales = torch.cat([self._weights_of(request) for request in requests]) if weights else None
        pooled = self._pool(ids.where(valid, self.num_embeddings), offsets * valid, scales)
        bag_counts = [each.offsets.numel() for each in requests if each.offsets is not None]
        return dict(zip(named, pooled.split(bag_counts), strict=True))

    def _weights_of(self, request: _Request) -> Tensor:
        if request.weights is None:
            return torch.ones_like(request.ids, dtype=self.weight.dtype)
        return request.weights

    def _request(self, name: str, given: Any, weights: Tensor | None) -> _Request:
        self._known(name)
        ids, offsets = given if isinstance(given, tuple | list) and len(given) == 2 else (given, None)
        _check_ids(ids, weights)
        if self.mode is None:
            if offsets is not None:
                raise ValueError(
                    f"Table {name!r} got offsets, but the collection has no mode. Pass mode='sum'."
                )
        elif ids.dim() != (2 if offsets is None else 1):
            raise ValueError(
                f"Table {name!r}: pass ids of shape [batch, bag], or flat ids with their offsets."
            )
        elif ids.is_nested:
            offsets = ids.contiguous().offsets()[:-1]
        elif offsets is None:
            offsets = torch.arange(ids.shape[0], device=ids.device) * ids.shape[1]
        elif offsets.dim() != 1 or offsets.is_floating_point():
            raise ValueError(f"Table {name!r}: offsets must be integers, one for each bag.")
        return _Request(_flat(ids), offsets, None if weights is None else _flat(weights))

    def _name_the_mistake(self, input: Tensor | Mapping[str, Ids]) -> None:
        if isinstance(input, Tensor):
            columns = input.movedim(-2 if self.mode else -1, 0).reshape(len(self.sizes), 1, -1)
            input = dict(zip(self.sizes, columns, strict=True))
        for name, given in input.items():
            request = self._request(name, given, None)
            if ((request.ids < 0) | (request.ids >= self.sizes[name])).any():
                raise IndexError(f"Table {name!r}: {out_of_range(request.ids, self.sizes[name])}") from None
            if self.mode and not _joined_offsets([request])[1]:
                raise RuntimeError(
                    f"Table {name!r}: its offsets must start at 0 and rise, within its {len(request.ids)} ids."
                ) from None


def _layout_in(names: Tensor) -> str | None:
    """None if there is none to read, as after arithmetic on a whole `state_dict`."""
    if not _torch.is_plain(names):
        return None
    codes = _torch.in_plain_context(lambda: (names / _SPACING).round().byte().tolist())
    text = bytes(codes).decode(errors="replace")
    return text if text.startswith("{'") and text.endswith("}") else None


def _kind_of(name: str, layer: Any) -> tuple[Any, ...]:
    if not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        raise TypeError(f"{name!r} is a {type(layer).__name__}. Pass Embedding or EmbeddingBag layers.")
    for option, plain in ("padding_idx", None), ("max_norm", None), ("scale_grad_by_freq", False):
        if getattr(layer, option) is not plain:
            raise ValueError(f"{name!r} has {option}, which a collection lacks. Keep it as its own layer.")
    if getattr(layer, "include_last_offset", False):
        raise ValueError(f"{name!r} has include_last_offset. Turn it off, and pass offsets[:-1].")
    weight = layer.weight
    return weight.shape[1], getattr(layer, "mode", None), weight.dtype, weight.device, weight.requires_grad


def _check_ids(ids: Any, weights: Tensor | None) -> None:
    if not isinstance(ids, Tensor):
        raise TypeError(
            f"Pass ids as a tensor, or (ids, offsets), and weights as per_sample_weights, not {ids!r:.80}."
        )
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"Ids must be int64 or int32, not {ids.dtype}. Use ids.long().")
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(
            f"per_sample_weights of shape {tuple(weights.shape)} need the shape of their ids, {tuple(ids.shape)}. "
            "If both are jagged, build them on one tensor of offsets."
        )


def _flat(tensor: Tensor) -> Tensor:
    return (tensor.contiguous().values() if tensor.is_nested else tensor).reshape(-1)


def _like(ids: Tensor, rows: Tensor) -> Tensor:
    if not ids.is_nested:
        return rows.unflatten(0, ids.shape) if ids.dim() else rows[0]
    ids = ids.contiguous()
    return torch.nested.nested_tensor_from_jagged(_like(ids.values(), rows), **_torch.raggedness(ids))


def _joined_offsets(requests: list[Any]) -> tuple[Tensor, Tensor]:
    """Where each bag starts among all the ids, and whether every bag keeps to its own table's."""
    joined, firsts, before = [], [], 0
    for ids, offsets, _ in requests:
        joined.append(offsets.long() + before)
        firsts.append(offsets[:1] if offsets.numel() else offsets.new_full((1,), ids.numel()))
        before += ids.numel()
    bounds = torch.cat([*joined, joined[0].new_full((1,), before)])
    return bounds[:-1], (torch.cat(firsts) == 0).all() & (bounds[:-1] <= bounds[1:]).all()
