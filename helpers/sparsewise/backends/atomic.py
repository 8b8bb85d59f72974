"""Keeps Ctrl-C from splitting writes that belong together."""

from __future__ import annotations

import _signal  # `signal` wraps it in enums, at a thirtieth of a small step
import functools
from typing import Any, cast

from sparsewise._torch import Function, never_compiled


def _set_handler(handler: Any) -> bool:
    try:
        _signal.signal(_signal.SIGINT, handler)
    except ValueError:  # only the main thread gets signals
        return False
    return True


def uninterrupted(function: Function) -> Function:
    """Ctrl-C takes effect once `function` has ended. It also runs outside the compiler and past the guard."""

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        handler = _signal.getsignal(_signal.SIGINT)
        held: list[tuple[Any, ...]] = []
        if not (callable(handler) and _set_handler(lambda *received: held.append(received))):
            return function(*arguments, **options)
        try:
            return function(*arguments, **options)
        finally:
            _signal.signal(_signal.SIGINT, handler)
            if held:
                handler(*held[0])

    return cast(Function, never_compiled(run))
