"""Keeps an interrupt from splitting writes that belong together."""

from __future__ import annotations

import signal
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any


def all_at_once(*writes: partial[Any]) -> None:
    """Make all of these writes or none. Each must be harmless to repeat.

    Python runs signal handlers only between its own instructions, and this loop has none.
    """
    try:
        deque(map(partial.__call__, writes), maxlen=0)
    except BaseException:  # a mode of torch's has put Python code between the writes
        deque(map(partial.__call__, writes), maxlen=0)
        raise


def before_ctrl_c(work: Callable[[], object]) -> None:
    """Finish `work` before Ctrl-C takes effect. This is for torch's own updates, which cannot be made atomic."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        work()
        return
    try:
        signal.signal(signal.SIGINT, lambda *received: held.append(received))
        work()
        signal.signal(signal.SIGINT, handler)
    except BaseException:  # not `finally`, whose own line could be the one that is interrupted
        signal.signal(signal.SIGINT, handler)
        raise
    if held:
        handler(*held[0])
