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

    def run(*arguments: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            return disabled(*arguments, **options)
        # Merely asking whether the compiler is watching would crash torch 2.7, whose getter loses a reference.
        compiler = set_compiler(None)
        try:
            return function(*arguments, **options)
        finally:
            set_compiler(compiler)

    try:
        frames = torch._C._dynamo.eval_frame
        set_compiler, action = frames.set_eval_frame, frames._FrameAction
        # Or the compiler would compile `run` itself, anew for each function and shape.
        frames.set_code_exec_strategy(run.__code__, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    except (AttributeError, TypeError):  # these names are private to torch
        return cast(Function, disabled)
    return cast(Function, functools.wraps(function)(run))
