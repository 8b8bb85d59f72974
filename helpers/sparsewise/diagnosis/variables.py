"""The variables of the reader's function: what else it may change, and what a remedy should call things."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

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
            found += [
                (f"self.{name}", value) for name, value in getattr(each.__self__, "__dict__", {}).items()
            ]
            enclosed = [("self", each.__self__), ("_", each.__func__)]
        elif isinstance(each, FunctionType):
            for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # not assigned yet
                    enclosed.append((name, cell.cell_contents))
        found += [*enclosed, *getattr(each, "__globals__", {}).items()]
        inner = (value for _, value in enclosed if isinstance(value, FunctionType | MethodType | partial))
        functions += [value for value in inner if value not in functions]
    return [("_", function), *found, *items_in(found)]


def name_of(thing: object, named: Named, default: str) -> str:
    return next((name for name, value in named if value is thing and name[0] != "_"), default)


def items_in(named: Iterable[tuple[str, Any]]) -> Named:
    """What is in the plain lists and dicts among them. A long one holds data."""
    found: Named = []
    for name, value in named:
        if type(value) in (list, tuple, dict) and len(value) <= 1000:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            found += [(f"{name}[{key!r}]", item) for key, item in items if isinstance(key, int | str)]
    return found
