"""Wall-clock time of a step, on any device."""

import statistics
import time
from collections.abc import Callable

import torch


def time_ms(step: Callable[..., object], device: torch.device, *arguments: object) -> float:
    """Milliseconds for one call of `step(*arguments)`, including the GPU work that it queued."""
    wait_for(device)
    started = time.perf_counter()
    step(*arguments)
    wait_for(device)
    return 1000 * (time.perf_counter() - started)


def median_ms(step: Callable[[], object], device: torch.device, repeats: int = 9, warmup: int = 2) -> float:
    """The median of `repeats` timed calls, after `warmup` calls that allocate and compile."""
    return statistics.median([time_ms(step, device) for _ in range(warmup + repeats)][warmup:])


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
