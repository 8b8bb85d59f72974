"""The steps that a table's rows have missed, and the two ways to make them up: for some rows, or for all."""

from __future__ import annotations

import operator
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends import is_capturing, kernels_for, reference
from sparsewise.backends.atomic import uninterrupted
from sparsewise.backends.protocol import Arrays, Backend, in_chunks

T = TypeVar("T")


class Lagging(Tensor):
    """A tensor whose memory may hold rows that lag. guard.py has its behaviour."""

    _lag: Lag | None = None
    # Code that copies a tensor's attributes to another gets only `_lag`, which means nothing there.
    sparsewise_lag = property(operator.attrgetter("_lag"))


def lag_of(tensor: Tensor) -> Lag | None:
    return getattr(tensor, "sparsewise_lag", None)


def past_the_guard(tensor: Tensor) -> Tensor:
    """Its memory as it stands, in a plain tensor."""
    return _torch.alias(tensor) if isinstance(tensor, Lagging) else tensor


def up_to_date(tensor: Tensor) -> Tensor:
    """Its memory with no row lagging, in a plain tensor."""
    if (lag := lag_of(tensor)) is None:
        return tensor
    lag.show(tensor)
    return past_the_guard(tensor)


def memory_of(tensor: Tensor) -> Tensor:
    """What the gate should judge in its place."""
    if (lag := lag_of(tensor)) is None:
        return tensor
    return past_the_guard(tensor) if (arrays := lag.arrays) is None else arrays.weight


class Lag:
    """Shared by a parameter, its moments and their views. It holds none of them, only their memory.

    So it can make up the missed steps whatever has become of the optimizer and its state.
    """

    def __init__(self) -> None:
        self.arrays: Arrays | None = None  # None while every row is current
        self.backend: Backend = reference
        self.lock = threading.RLock()
        self.table: Callable[[], object] = type(None)  # a weak reference to the Table that steps it
        self.views: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.twins: dict[int, Tensor] = {}  # kept until the step, as the compiler tells them apart by id
        self.in_graphs: list[Arrays] = []  # what CUDA graphs use, by address, on each replay
        self.flushes_in_a_row = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """It belongs to this memory alone. A copy of a tensor's attributes gets an empty stand-in."""
        return OrderedDict, ()

    def read(self, weight: Tensor, lookup: Callable[[Backend, Arrays], T]) -> T:
        """Run a lookup of `weight`, which is the parameter or a view of it."""
        with self.lock:
            arrays = self.arrays
            if arrays is not None and self.table() is not None and _is_same(arrays.weight, weight):
                backend = self.backend
            else:
                self.flush()
                arrays = Arrays(past_the_guard(weight))
                backend = kernels_for(arrays.weight)
            if is_capturing(weight):
                self.keep_for_graph(arrays)
            return lookup(backend, arrays)

    def keep_for_graph(self, arrays: Arrays) -> None:
        if arrays.slots is not None:
            raise RuntimeError(
                "A CUDA graph cannot read a match_dense table with moments='touched', which move as they "
                "grow. Call optimizer.flush() before capturing, or use moments='full'."
            )
        if not any(arrays is each for each in self.in_graphs):
            self.in_graphs.append(arrays)

    @uninterrupted
    def catch_up(self, weight: Tensor, rows: Tensor) -> None:
        """Bring distinct rows of `weight`, and their moments, up to date in place."""
        with self.lock:
            if self.arrays is not None and _is_same(self.arrays.weight, weight):
                _torch.in_plain_context(self.backend.catch_up, self.arrays, rows)
            else:
                self.flush()

    def show(self, tensor: Tensor) -> bool:
        """Get ready for a use of all of `tensor`. True if that took a flush."""
        if self.arrays is not None:
            self._flush()
            return True
        if is_capturing(tensor):  # each replay will read it as it stands
            self.keep_for_graph(Arrays(past_the_guard(tensor)))
        return False

    def flush(self) -> None:
        """Bring every row and its moments up to date, for good."""
        if self.arrays is not None:
            self._flush()

    def forget(self) -> None:
        """Flush, and let go of memory that is about to be replaced, even if a graph uses it."""
        with self.lock:
            self.flush()
            self.arrays = None

    @uninterrupted
    def _flush(self) -> None:
        with self.lock:
            if (arrays := self.arrays) is not None:
                if is_capturing(arrays.weight):  # the flush is only being recorded
                    self.keep_for_graph(arrays)
                _torch.in_plain_context(catch_up_all, self.backend, arrays)
                # A replay runs no Python, so rows may fall behind again at any time.
                self.arrays = arrays if any(arrays is each for each in self.in_graphs) else None


def _is_same(first: Tensor, second: Tensor) -> bool:
    return _layout(first) == _layout(second)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def catch_up_all(backend: Backend, arrays: Arrays) -> None:
    weight = arrays.weight
    for rows in in_chunks(torch.arange(len(weight), device=weight.device), weight):
        backend.catch_up(arrays, rows)
    is_offloaded = weight.is_cuda and arrays.mean is not None and arrays.mean.is_cpu
    if is_offloaded and not is_capturing(weight):  # the host is about to read or free the moments
        torch.cuda.synchronize(weight.device)
