"""Finds the tables in a model, and makes their lookups sparse."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from sparsewise.nn import layers

LOOKUP_LAYERS = (nn.Embedding, nn.EmbeddingBag)
_UNDER_ADAPTER = "a PEFT adapter copies its sparse=True to a computed table, which takes no sparse gradient"


def holders(model: nn.Module) -> defaultdict[Tensor, list[nn.Module]]:
    """For each parameter, the modules that hold it directly; several if it is tied."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected the model, a torch.nn.Module, but got {type(model).__name__}. Pass the model itself."
        )
    found: defaultdict[Tensor, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            found[parameter].append(module)
    return found


def looks_up(module: nn.Module, parameter: Tensor) -> bool:
    return isinstance(module, LOOKUP_LAYERS) and module._parameters.get("weight") is parameter


def looks_up_sparsely(module: nn.Module, parameter: Tensor) -> bool:
    return looks_up(module, parameter) and layers.is_set_sparse(module)


def split_parameters(model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """`(sparse, dense)`: the weights that only sparse lookup layers hold, and all other parameters.

    >>> model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1))
    >>> [len(parameters) for parameters in split_parameters(model)]
    [1, 2]
    """
    sparse: list[Tensor] = []
    dense: list[Tensor] = []
    for parameter, modules in holders(model).items():
        is_sparse = all(looks_up_sparsely(module, parameter) for module in modules)
        (sparse if is_sparse else dense).append(parameter)
    return sparse, dense


class Sparsified(list[str]):
    """The names of the layers that were made sparse. `skipped` gives the reason for each that stays dense."""

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}


def sparsify(model: nn.Module) -> Sparsified:
    """Set `sparse=True` on each lookup layer that can then give a sparse gradient.

    >>> model = nn.ModuleDict({"words": nn.Embedding(9, 4), "tags": nn.EmbeddingBag(9, 4, mode="max")})
    >>> changed = sparsify(model)
    >>> changed, changed.skipped
    (['words'], {'tags': "torch has no sparse gradient for mode='max'; sparsewise.EmbeddingBag has"})
    """
    held, changed, adapted = holders(model), Sparsified(), _under_adapters(model)
    for name, layer in model.named_modules():
        if layer in adapted:
            layer.sparse, changed.skipped[name] = False, _UNDER_ADAPTER
        elif isinstance(layer, LOOKUP_LAYERS) and not layers.is_set_sparse(layer):
            weight = layer._parameters.get("weight")
            if weight is None:
                changed.skipped[name] = "its weight is computed from other parameters"
            elif reason := next(filter(None, (_obstacle(module, weight) for module in held[weight])), None):
                changed.skipped[name] = reason
            else:
                layer.sparse = True
                changed.append(name)
        if type(layer) is nn.Embedding and layer.sparse:
            layer.__class__, layer.sparse = layers.SparsifiedEmbedding, True
    return changed


def _under_adapters(model: nn.Module) -> list[nn.Module]:
    modules: Any = model.modules()
    wrapped = [each.get_base_layer() for each in modules if hasattr(type(each), "get_base_layer")]
    return [layer for layer in wrapped if isinstance(layer, nn.Embedding)]


def _obstacle(module: nn.Module, weight: Tensor) -> str | None:
    if not looks_up(module, weight):
        return f"its weight is tied to a {type(module).__name__}, which makes the gradient dense"
    if module.scale_grad_by_freq and not isinstance(module, layers.Embedding):
        return "torch has no sparse gradient for scale_grad_by_freq=True"
    if getattr(module, "mode", None) == "max" and not isinstance(module, layers.EmbeddingBag):
        return "torch has no sparse gradient for mode='max'; sparsewise.EmbeddingBag has"
    return None
