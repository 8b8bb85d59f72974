"""Row operations, three times: `reference` in plain torch, `numba` for a CPU and `triton` for a GPU."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends import reference
from sparsewise.backends.formula import LOW_PRECISION
from sparsewise.backends.protocol import Backend

forked: list[bool] = []  # not empty in a forked child
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: forked.append(True))

_TRITON_DTYPES = (torch.float32, *LOW_PRECISION)
_NUMBA_DTYPES = (*_TRITON_DTYPES, torch.float64)
_choice = os.environ.get("SPARSEWISE_KERNELS") or "auto"
if _choice not in ("auto", "torch", "triton"):
    raise ValueError(
        f"SPARSEWISE_KERNELS is {_choice!r}. Set it to 'auto', 'torch' or 'triton', or unset it."
    )


@functools.cache
def _numba() -> Any:
    if importlib.import_module("numba").config.DISABLE_JIT:
        return reference
    return importlib.import_module("sparsewise.backends.numba.calls")


@functools.cache
def _triton(forced: bool) -> Any:
    """A function of the device and `forced`, which gives the backend."""
    try:
        return importlib.import_module("sparsewise.backends.triton.calls").serve
    except Exception as error:  # not installed, or broken
        problem = f"Triton cannot be loaded ({type(error).__name__}: {error})."
        if forced:
            raise RuntimeError(f"{problem} Install triton, or unset SPARSEWISE_KERNELS.") from error
        warnings.warn(f"{problem} sparsewise uses plain torch on the GPU, which is slower.", stacklevel=2)
        return lambda device, forced: reference


def passes_gate(*tensors: Tensor) -> bool:
    """The one gate to the fast kernels, which reach tensors by their addresses, unseen by torch.

    They serve only what they are known to get right: plain tensors, while torch needs to see no operator.
    """
    return _torch.is_plain_context() and all(map(_torch.is_plain, tensors))


def backend_for(tensor: Tensor) -> Backend:
    return kernels_for(tensor) if passes_gate(tensor) else reference


def kernels_for(tensor: Tensor) -> Backend:
    """The fastest backend for a tensor that has passed the gate."""
    if _choice != "torch" and tensor.is_contiguous():
        if _choice == "auto" and tensor.is_cpu:
            return _numba() if tensor.dtype in _NUMBA_DTYPES else reference
        if (tensor.is_cuda or _choice == "triton") and tensor.dtype in _TRITON_DTYPES:
            return _triton(_choice == "triton")(tensor.device, _choice == "triton")
    return reference


def backend_name(device: torch.device | str) -> str:
    """What serves a float32 table on `device`: "triton", "numba" or "torch"."""
    return backend_for(torch.empty(1, dtype=torch.float32, device=device)).NAME


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is recording the work on it."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def using(choice: str) -> Iterator[None]:
    """As if SPARSEWISE_KERNELS were `choice`."""
    global _choice
    previous, _choice = _choice, choice
    try:
        yield
    finally:
        _choice = previous
