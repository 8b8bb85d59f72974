"""Keeps Ctrl-C from splitting writes that belong together."""

from __future__ import annotations

import _signal  # `signal` wraps it in enums, at a thirtieth of a small step
import functools
import threading
from typing import Any, cast

from sparsewise._torch import Function, never_compiled


def uninterrupted(function: Function) -> Function:
    """Ctrl-C takes effect once `function` has ended. It also runs outside the compiler and past the guard."""

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        handler = _signal.getsignal(_signal.SIGINT)
        if not callable(handler) or threading.get_ident() != threading.main_thread().ident:
            return function(*arguments, **options)
        held: list[tuple[Any, ...]] = []
        _signal.signal(_signal.SIGINT, lambda *received: held.append(received))
        try:
            return function(*arguments, **options)
        finally:
            _signal.signal(_signal.SIGINT, handler)
            if held:
                handler(*held[0])

    return cast(Function, never_compiled(run))
