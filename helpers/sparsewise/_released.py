"""Keeps importable the modules and hooks that pickles of release 0.1 name."""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

from torch import Tensor

_MOVED = {
    "distributed.parallel": "distributed.replicated",
    "layers": "nn.layers",
    "lookups": "nn.lookups",
    "tables": "nn.sparsify",
    "optim.optimizers": "optim._optimizers",
}


def _idle_hook(*_: Any) -> None:
    """Stands in for each hook that `match_dense` once put on a model."""


def _catch_copy_up(weights: list[tuple[Tensor, Tensor | None]]) -> Any:
    """Such a model was pickled with its lagging rows, and their caught-up form beside them."""
    for parameter, weight in weights:
        if weight is not None:
            parameter.data = weight
    return _idle_hook


def keep_importable() -> None:
    modules = {old: importlib.import_module(f"sparsewise.{new}") for old, new in _MOVED.items()}
    hooks = modules["optim.model_hooks"] = types.ModuleType("sparsewise.optim.model_hooks")
    vars(hooks).update(
        dict.fromkeys(("_enter", "_leave", "_before_loading"), _idle_hook), _catch_copy_up=_catch_copy_up
    )
    for name, module in modules.items():
        package, _, last = f"sparsewise.{name}".rpartition(".")
        sys.modules[f"{package}.{last}"] = module
        setattr(sys.modules[package], last, module)
