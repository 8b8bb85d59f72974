"""A chapter's parameters, checked before any work starts, and the figures that it measures."""

import math
import os
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle

from sparsewise.course.machine import describe
from sparsewise.course.machine import hardware as hardware
from sparsewise.course.machine import versions as versions
from sparsewise.course.plots import use_style

DEVICES = ("auto", "cpu", "cuda")
SIZES = ("small", "full")
RECORD_MIME = "application/vnd.sparsewise.record+json"

T = TypeVar("T")


@dataclass
class Run:
    """One run of one chapter. `start` makes it."""

    chapter: str
    device: torch.device
    size: str
    seed: int
    figures: dict[str, Any] = field(default_factory=dict)
    _machine: dict[str, Any] = field(default_factory=dict, repr=False)
    _output: DisplayHandle | None = field(default=None, repr=False)

    @property
    def full(self) -> bool:
        return self.size == "full"

    def pick(self, *, small: T, full: T) -> T:
        """The value for this run's size."""
        return full if self.full else small

    def require_memory(self, n_bytes: float, what: str) -> None:
        """Refuse in words what would otherwise get the kernel killed."""
        free = free_memory(self.device)
        if n_bytes > free:
            remedy = 'Use size="small", or a bigger machine.' if self.full else "Close other programs first."
            raise MemoryError(
                f"Not enough memory for {what}: it needs {n_bytes / 1e9:,.1f} GB, "
                f"and {free / 1e9:,.1f} GB is free on {self.device}. {remedy}"
            )

    def record(self, **figures: Any) -> None:
        """Keep measured figures: numbers, text, tensors, lists or dicts.

        They go into an invisible output of the notebook, so they are kept whichever tool runs it.
        """
        self.figures.update(_as_json(figures))
        if get_ipython() is None:
            return
        self._machine = self._machine or describe(self.device)
        record = {"chapter": self.chapter, "machine": self._machine, "figures": self.figures}
        output = {RECORD_MIME: record, "text/plain": ""}
        if self._output is None:
            self._output = DisplayHandle()
            self._output.display(output, raw=True)
        else:
            self._output.update(output, raw=True)


def start(chapter: str, device: str = "auto", size: str = "small", seed: int = 0) -> Run:
    """Check a chapter's parameters, seed every generator and set the plot style.

    >>> start("01_sparse_gradients", "cpu", "small", 0).pick(small=10, full=1000)
    10
    """
    run = Run(chapter, check_parameters(device, size, seed), size, seed)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    use_style()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch's profiler logs each start and stop
    run.record()
    return run


def check_parameters(device: str, size: str, seed: int) -> torch.device:
    """Raise ValueError for a value that no chapter can run with; return the device to use."""
    if device not in DEVICES:
        raise ValueError(f"Unknown device {device!r}. Choose one of: {', '.join(DEVICES)}.")
    if size not in SIZES:
        raise ValueError(f"Unknown size {size!r}. Choose one of: {', '.join(SIZES)}.")
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise ValueError(f"The seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    if device == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if device == "cuda":
        raise ValueError(
            f"The device is 'cuda', but torch {torch.__version__} finds no CUDA GPU. "
            "Choose 'cpu' or 'auto': every chapter runs on a CPU."
        )
    return torch.device("cpu")


def free_memory(device: torch.device, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes that tensors on `device` could still take."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    try:  # a container's limit is often far below what the host has free
        limit = int((cgroup / "memory.max").read_text())
        stat = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return min(free, limit - int(stat["anon"]))
    except (OSError, ValueError, KeyError):
        return free


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no NaN or inf
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"Cannot record a {type(value).__name__}: pass numbers, text, tensors, lists or dicts.")
