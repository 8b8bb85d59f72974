"""Allocates the tensors that every step needs anew, reusing the memory of large ones.

malloc often hands such blocks back to the system, and faulting them in again takes longer than the step.
"""

from __future__ import annotations

import math
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

_CPU = torch.device("cpu")
_CACHE_LINE = 64
_WORTH_KEEPING = 1 << 20  # bytes
_MOST_KEPT = 128 << 20
_kept: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []  # each block and the array that last used it
_lending = threading.Lock()


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An empty tensor, aligned as torch's own are."""
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_KEEPING:
        # torch reads separate sizes faster than a tuple of them.
        return torch.empty(*shape or [()], dtype=dtype, device=_CPU)
    return torch.frombuffer(_lend(size), dtype=dtype).resize_(shape)


def _lend(size: int) -> np.ndarray:
    """Bytes that are free again once this array, which a tensor's storage holds, is gone."""
    # It never waits for the lock, which may be this thread's own, or have been copied by a fork.
    if size > _MOST_KEPT or not _lending.acquire(blocking=False):
        return _aligned(size)
    try:
        block = _take(size)
        lent = block[:size]
        _kept.append((block, weakref.ref(lent)))
        return lent
    finally:
        _lending.release()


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
