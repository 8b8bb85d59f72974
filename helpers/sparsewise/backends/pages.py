"""Asks Linux for huge pages, as NumPy does for its large arrays.

With 4 kB pages, nearly every row of a batch costs a walk of the page tables, and faulting a fresh output in takes
longer than the step.
"""

from __future__ import annotations

import ctypes
import mmap
import sys

import torch
from torch import Tensor

from sparsewise._torch import holds_data

_WORTH_IT = 4 << 20  # bytes
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE") else None


def on_huge_pages(tensor: Tensor) -> Tensor:
    """Call it before the first write. It is advice: the contents and the owner of the memory stay the same."""
    if tensor.nbytes < _WORTH_IT:
        return tensor
    if _madvise and tensor.is_cpu and tensor.is_contiguous() and holds_data(tensor):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        _madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, pinned: bool = False) -> Tensor:
    if pinned:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    return on_huge_pages(torch.empty(shape, dtype=dtype, device=device))
