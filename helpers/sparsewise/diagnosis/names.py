"""What the reader's function calls things: for remedies, and to find what else it may change."""

from __future__ import annotations

import contextlib
import keyword
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

Named = list[tuple[str, Any]]


def variables_of(function: Callable[..., Any]) -> Named:
    """Its globals and closure, a method's attributes, and the same for each function that it wraps or encloses."""
    found: Named = []
    functions = [function]
    for each in functions:
        enclosed: Named = []
        if isinstance(each, partial):
            enclosed = [("_", value) for value in (each.func, *each.args, *each.keywords.values())]
        elif isinstance(each, MethodType):
            found += [(f"self.{key}", value) for key, value in getattr(each.__self__, "__dict__", {}).items()]
            enclosed = [("self", each.__self__), ("_", each.__func__)]
        elif isinstance(each, FunctionType):
            for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # not assigned yet
                    enclosed.append((name, cell.cell_contents))
        found += [*enclosed, *getattr(each, "__globals__", {}).items()]
        inner = (value for _, value in enclosed if isinstance(value, FunctionType | MethodType | partial))
        functions += [value for value in inner if value not in functions]
    return [("_", function), *found, *(item for name, value in found for item in items_in(name, value))]


def items_in(code: str, thing: Any) -> Named:
    """What is in a plain list or dict. A long one holds data."""
    if type(thing) not in (list, tuple, dict) or len(thing) > 1000:
        return []
    items = thing.items() if isinstance(thing, dict) else enumerate(thing)
    return [(f"{code}[{key!r}]", item) for key, item in items if isinstance(key, int | str)]


class Names:
    """Code that reaches an object. The way through the model comes first, so that it can be assigned to."""

    def __init__(self, model: nn.Module, variables: Named) -> None:
        self._by_id: dict[int, str] = {}
        named_model = [(code, thing) for code, thing in variables if thing is model]
        self.add([*named_model, ("model", model), *variables])

    def add(self, named: Named) -> None:
        for code, thing in named:
            if id(thing) not in self._by_id and not code.startswith("_"):
                self._by_id[id(thing)] = code
                if issubclass(type(thing), nn.Module):
                    self.add(_inside(code, thing))

    def of(self, thing: object, default: str = "") -> str:
        return self._by_id.get(id(thing), default)


def _inside(code: str, module: nn.Module) -> Named:
    """Its parameters and layers, with those that it keeps in a plain list or dict."""
    found: Named = []
    for name, part in {**getattr(module, "_parameters", {}), **getattr(module, "_modules", {})}.items():
        if name.isidentifier() and not keyword.iskeyword(name):
            found.append((f"{code}.{name}", part))
        elif isinstance(module, nn.Sequential | nn.ModuleList | nn.ParameterList):
            found += [(f"{code}[{place}]", part) for place, each in enumerate(module) if each is part]
        elif isinstance(module, nn.ModuleDict | nn.ParameterDict):
            found.append((f"{code}[{name!r}]", part))
        else:
            found.append((f"getattr({code}, {name!r})", part))
    items = (item for name, value in vars(module).items() for item in items_in(f"{code}.{name}", value))
    return found + [item for item in items if issubclass(type(item[1]), nn.Module | nn.Parameter)]
