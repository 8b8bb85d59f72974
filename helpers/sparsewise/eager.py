"""Keeps `torch.compile` out of the kernels, at next to no cost when nothing is being compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, whose wrappers take a twentieth of a small step."""
    disabled = torch._disable_dynamo(function)

    def choose(*arguments: Any, **options: Any) -> Any:
        watched = is_dynamo_compiling() or watcher() is not None
        return (disabled if watched else function)(*arguments, **options)

    try:
        frames = torch._C._dynamo.eval_frame
        watcher, action = frames.get_eval_frame_callback, frames._FrameAction
        # Or the compiler would compile `choose` itself, anew for each function and shape.
        frames.set_code_exec_strategy(choose.__code__, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    except (AttributeError, TypeError):  # these names are private to torch
        return cast(Function, disabled)
    return cast(Function, functools.wraps(function)(choose))
