"""Passes memory between tensors and the arrays that numba takes, without copies."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

# numba has no 16-bit floats, so they travel as integers.
_DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.bfloat16: np.dtype(np.uint16),
    torch.float16: np.dtype(np.int16),
    torch.uint8: np.dtype(np.uint8),
    torch.int32: np.dtype(np.int32),
    torch.int64: np.dtype(np.int64),
}
_ALL_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1))
_CPU = torch.device("cpu")
_CACHE_LINE = 64
_WORTH_KEEPING = 1 << 20  # bytes
_MOST_KEPT = 128 << 20
_kept: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []  # each block and the array that last used it
_lending = threading.Lock()


def borrow(tensor: Tensor, shape: tuple[int, ...] = ()) -> np.ndarray:
    """A contiguous CPU tensor as an array of `shape`, or of its own. It is valid only while the tensor lives.

    `Tensor.numpy()` is slower, and forbids resizing the user's tensor from then on.
    """
    return _array_at(tensor.data_ptr(), shape or tensor.shape, tensor.dtype)


@functools.lru_cache(maxsize=1024)  # safe whatever is at the address by then: these arrays own nothing
def _array_at(address: int, shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, _DTYPES[dtype])
    return np.ndarray(shape, _DTYPES[dtype], _ALL_MEMORY, address - 1)


def working_space(shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    """An empty array. A large one reuses the memory of one that is gone; a view of it does not keep it alive.

    malloc often hands such blocks back to the system, and faulting them in again takes longer than the step.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_KEEPING:
        return np.empty(shape, _DTYPES[dtype])
    # It never waits for the lock, which may be this thread's own, or have been copied by a fork.
    if size > _MOST_KEPT or not _lending.acquire(blocking=False):
        return np.ndarray(shape, _DTYPES[dtype], _aligned(size))
    try:
        block = _take(size)
        lent = np.ndarray(shape, _DTYPES[dtype], block)
        _kept.append((block, weakref.ref(lent)))
        return lent
    finally:
        _lending.release()


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An empty tensor, aligned as torch's own are. Its storage keeps the array alive."""
    if math.prod(shape) * dtype.itemsize < _WORTH_KEEPING:
        return torch.empty(shape, dtype=dtype, device=_CPU)
    tensor = torch.from_numpy(working_space(shape, dtype))
    return tensor if dtype.itemsize != 2 else tensor.view(dtype)


def _aligned(size: int) -> np.ndarray:
    block = np.empty(size + _CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % _CACHE_LINE :][:size]


def _take(size: int) -> np.ndarray:
    for index in range(len(_kept) - 1, -1, -1):
        block, user = _kept[index]
        if size <= len(block) <= size * 1.5 and user() is None:
            return _kept.pop(index)[0]
    size = min(size + size // 8, _MOST_KEPT)  # the next batch may be a little larger
    while size + sum(len(block) for block, _ in _kept) > _MOST_KEPT:
        del _kept[0]
    return _aligned(size)
