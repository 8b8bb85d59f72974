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

from sparsewise.backends.numba.memory import CACHE_LINE

_CPU = torch.device("cpu")
_LARGE = 1 << 20  # bytes
_MANY_IDS = 32 << 10
# By size. The commonest dtypes need no view.
_CARRIERS: dict[int, np.dtype] = {
    np.dtype(name).itemsize: np.dtype(name) for name in ("u1", "f2", "f4", "i8")
}


class Pool:
    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.kept: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []  # each block and its latest user
        self._lending = threading.Lock()

    def lend(self, shape: tuple[int, ...], dtype: np.dtype, size: int) -> np.ndarray:
        """An array of `size` bytes, whose memory is free again once it is gone."""
        # It never waits for the lock, which may be this thread's own, or have been copied by a fork.
        if size > self.most_bytes or not self._lending.acquire(blocking=False):
            return np.ndarray(shape, dtype, _aligned(size))
        try:
            block = self._take(size)
            lent = np.ndarray(shape, dtype, block)
            self.kept.append((block, weakref.ref(lent)))
            return lent
        finally:
            self._lending.release()

    def _take(self, size: int) -> np.ndarray:
        kept = self.kept
        for index in range(len(kept) - 1, -1, -1):
            block, user = kept[index]
            if size <= len(block) <= size * 1.5 and user() is None:
                return kept.pop(index)[0]
        size = min(size + size // 8, self.most_bytes)  # the next batch may be a little larger
        while size + sum(len(block) for block, _ in kept) > self.most_bytes:
            del kept[0]
        return _aligned(size)


def _aligned(size: int) -> np.ndarray:
    block = np.empty(size + CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % CACHE_LINE :][:size]


large = Pool(128 << 20)
# From malloc, these would be cut out of the block that torch's last output left, and the next one would not fit.
ids = Pool(4 << 20)


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An empty tensor, aligned as torch's own are."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MANY_IDS or (size < _LARGE and dtype.is_floating_point):
        # torch reads separate sizes faster than a tuple of them.
        return torch.empty(*shape or [()], dtype=dtype, device=_CPU)
    pool = ids if size < _LARGE else large
    tensor = torch.from_numpy(pool.lend(shape, _CARRIERS[dtype.itemsize], size))
    return tensor if tensor.dtype is dtype else tensor.view(dtype)
