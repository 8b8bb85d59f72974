"""Row operations, twice: `reference` in plain torch for any device, `cpu` fused with numba."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from sparsewise.kernels import reference

forked: list[bool] = []  # not empty in a forked child
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: forked.append(True))

_FUSED_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_choice = os.environ.get("SPARSEWISE_KERNELS") or "auto"
if _choice not in ("auto", "torch"):
    raise ValueError(f"SPARSEWISE_KERNELS is {_choice!r}. Set it to 'auto' or 'torch', or unset it.")


@functools.cache
def _fused() -> ModuleType:
    return importlib.import_module("sparsewise.kernels.cpu")  # loads numba, so not before it is needed


def kernels_for(tensor: Tensor) -> ModuleType:
    """The fastest kernels that can read and write `tensor` in place."""
    fits = tensor.is_cpu and tensor.dtype in _FUSED_DTYPES and tensor.is_contiguous()
    return _fused() if fits and _choice == "auto" else reference


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a buffer that every step needs anew. On a CPU, its memory is reused as it is on a GPU."""
    if device.type == "cpu" and _choice == "auto" and dtype in (*_FUSED_DTYPES, torch.uint8):
        return _fused().allocate(shape, dtype)
    return torch.empty(shape, dtype=dtype, device=device)


@contextlib.contextmanager
def torch_only() -> Iterator[None]:
    """Use the plain torch kernels on the CPU too, as every other device does."""
    global _choice
    previous, _choice = _choice, "torch"
    try:
        yield
    finally:
        _choice = previous
