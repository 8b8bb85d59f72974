"""A stand-in for Triton's driver. Kernels are specialised, compiled and launched as on a card, and do nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from sparsewise import backends
from sparsewise.backends.triton import selfcheck

# A launcher first gets the grid, the stream, the function, two descriptions and two hooks.
_BEFORE_ARGUMENTS = 9


class NullCard:
    def __init__(self, capability: int) -> None:
        self.capability = capability
        self.utils = SimpleNamespace(
            load_binary=lambda *_: ("module", "function", 0, 0, 1024),
            unload_module=lambda *_: None,
            get_device_properties=lambda _: {"max_shared_mem": 65_536},  # a T4's, the least of any card
        )

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        if metadata.name != "group_few":
            return lambda *_: None
        notes, count = (_BEFORE_ARGUMENTS + list(source.signature).index(name) for name in ("notes", "count"))
        # The host reads the number of distinct ids, and is told that all are.
        return lambda *arguments: arguments[notes].fill_(arguments[count])


@contextlib.contextmanager
def null_card(capability: int = 90) -> Iterator[None]:
    """CPU tables take the GPU's path. Use it in a process of its own, since Triton keeps what it has loaded."""
    with (
        mock.patch.object(triton.runtime.driver, "_active", NullCard(capability)),
        mock.patch.object(selfcheck, "check"),
        backends.using("triton"),
    ):
        yield
