"""A copy of a model for serving, made of torch's own layers.

TorchScript compiles the collection here, so its methods keep to the Python that TorchScript knows.
"""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from sparsewise.nn.collection import EmbeddingCollection
from sparsewise.nn.layers import Embedding, EmbeddingBag, SparsifiedEmbedding
from sparsewise.nn.sparsify import LOOKUP_LAYERS, holders

Model = TypeVar("Model", bound=nn.Module)
_TORCHS = {Embedding: nn.Embedding, SparsifiedEmbedding: nn.Embedding, EmbeddingBag: nn.EmbeddingBag}


def plain(model: Model) -> Model:
    """A copy of `model` with current rows, whose tables are torch's own dense layers.

    It scripts, traces, exports and quantizes as any model does. A collection keeps its call, and holds one layer
    for each table.

    >>> plain(nn.Sequential(Embedding(9, 4)))[0].__class__
    <class 'torch.nn.modules.sparse.Embedding'>
    """
    holders(model)  # refuses what is no model
    served = copy.deepcopy(model)
    for layer in list(served.modules()):
        kind = type_before_parametrizations(layer)
        if kind is EmbeddingCollection:
            _split(layer, is_inside=layer is not served)
        elif kind in _TORCHS:
            _become(layer, _TORCHS[kind])
        elif isinstance(layer, Embedding | EmbeddingBag):
            raise TypeError(
                f"plain() would lose what {kind.__name__} adds to sparsewise's layer. "
                "Let a module of your own hold the layer, in place of a subclass."
            )
        if isinstance(layer, LOOKUP_LAYERS):
            layer.sparse = False
    return served


def _become(layer: nn.Module, kind: type[nn.Module]) -> None:
    """A parametrized layer has a subclass of its own, whose properties compute the weight."""
    own = type(layer)
    layer.__class__ = type(own.__name__, (kind,), dict(vars(own))) if is_parametrized(layer) else kind


def _split(collection: Any, is_inside: bool) -> None:
    """In place, so that its hooks stay, and each place that holds it sees the change."""
    collection._check_names()
    tables, frozen, mode = nn.ModuleDict(), not collection.weight.requires_grad, collection.mode
    for place, name in enumerate(collection.sizes):
        rows = collection.table(name).detach().clone()
        # With its place, so that a checkpoint in another order does not load. A module's name can have no dot.
        key = f"table_{place}_{quote(str(name)).replace('.', '%2E')}"
        if mode is None:
            tables[key] = nn.Embedding.from_pretrained(rows, frozen)
        else:
            tables[key] = nn.EmbeddingBag.from_pretrained(rows, frozen, mode=mode)
    if is_parametrized(collection):
        del collection.parametrizations
    else:
        del collection.weight
    del collection._spans, collection._extra_state, collection._own_names
    collection.__class__ = PlainCollection
    collection.tables, collection.names = tables.train(collection.training), list(collection.sizes)
    collection.has_bags = mode is not None
    if is_inside:  # a scripted caller must know whether it gets a tensor or a dict
        collection.__overloads__ = {"forward": ["stacked", "named", "named_with_offsets"]}


class PlainCollection(nn.Module):
    """What `plain` makes of an `EmbeddingCollection`."""

    __constants__ = ("has_bags",)
    if TYPE_CHECKING:  # TorchScript would act on these
        tables: Any
        names: list[str]
        has_bags: bool

    def forward(
        self,
        input: Tensor | dict[str, Tensor] | dict[str, tuple[Tensor, Tensor]],
        per_sample_weights: Tensor | dict[str, Tensor] | None = None,
    ) -> Tensor | dict[str, Tensor]:
        if not torch.jit.is_scripting():
            return self._in_python(input, per_sample_weights)
        if isinstance(input, Tensor):
            assert not torch.jit.isinstance(per_sample_weights, dict[str, Tensor])
            return self.stacked(input, per_sample_weights)  # type: ignore[arg-type]
        assert not isinstance(per_sample_weights, Tensor)
        if torch.jit.isinstance(input, dict[str, Tensor]):
            return self.named(input, per_sample_weights)  # type: ignore[arg-type]
        return self.named_with_offsets(input, per_sample_weights)  # type: ignore[arg-type]

    def _in_python(self, input: Any, weights: Any) -> Any:
        """Here a dict may mix ids with (ids, offsets), and torch.fx passes stand-ins for tensors."""
        if not isinstance(input, Mapping):
            return self.stacked(input, weights)
        pairs: dict[str, Any] = {
            name: each if isinstance(each, tuple | list) else (each, None) for name, each in input.items()
        }
        return self._look_up(pairs, weights)

    @torch.jit.export
    def stacked(self, input: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        columns = input.size(-2 if self.has_bags else -1)
        torch._assert(columns == len(self.names), "The ids need one column for each table.")
        assert self.has_bags or per_sample_weights is None, "per_sample_weights need mode='sum'."
        found = []
        for place, table in enumerate(self.tables.values()):
            if self.has_bags:
                weights = None if per_sample_weights is None else _bags(per_sample_weights, place)
                rows = table(_unsigned(_bags(input, place), table.num_embeddings), None, weights)
                found.append(rows.view(input.shape[:-2] + rows.shape[-1:]))
            else:
                found.append(table(_unsigned(input.select(-1, place), table.num_embeddings)))
        return torch.stack(found, -2)

    @torch.jit.export
    def named(
        self, input: dict[str, Tensor], per_sample_weights: dict[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        pairs: dict[str, tuple[Tensor, Tensor | None]] = {name: (ids, None) for name, ids in input.items()}
        return self._look_up(pairs, per_sample_weights)

    @torch.jit.export
    def named_with_offsets(
        self, input: dict[str, tuple[Tensor, Tensor]], per_sample_weights: dict[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        pairs: dict[str, tuple[Tensor, Tensor | None]] = {name: input[name] for name in input}
        return self._look_up(pairs, per_sample_weights)

    def _look_up(
        self, pairs: dict[str, tuple[Tensor, Tensor | None]], weights: dict[str, Tensor] | None
    ) -> dict[str, Tensor]:
        if weights is not None:
            for weighted in weights:
                assert self.has_bags and weighted in pairs, "per_sample_weights need ids, and mode='sum'."
        found: dict[str, Tensor] = {}
        for place, table in enumerate(self.tables.values()):
            name = self.names[place]
            if name in pairs:
                ids, offsets = pairs[name]
                ids = _unsigned(ids, table.num_embeddings)
                if self.has_bags:
                    found[name] = table(ids, offsets, None if weights is None else weights.get(name))
                else:
                    found[name] = table(ids)
        return {name: found[name] for name in pairs}

    def table(self, name: str) -> Tensor:
        weight = [table.weight for table in self.tables.values()][self.names.index(name)]
        return weight().dequantize() if callable(weight) else weight  # in an 8-bit layer, it is a method


def _unsigned(ids: Tensor, row_count: int) -> Tensor:
    """ONNX would count a negative id from the table's end. Past the end, it is an error there too."""
    return ids.masked_fill(ids < 0, row_count).contiguous()  # torch's 8-bit layers take no strides


def _bags(stacked: Tensor, place: int) -> Tensor:
    return stacked.select(-2, place).reshape(-1, stacked.size(-1)).contiguous()
