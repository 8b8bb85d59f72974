"""Measure the memory that code takes, and let it run out of memory without harm to the notebook."""

import ctypes
import gc
import pickle
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import cloudpickle
import psutil
import torch

from sparsewise.course.ranks import new_process
from sparsewise.course.settings import free_memory
from sparsewise.course.tracebacks import frames_for_parent

T = TypeVar("T")


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most memory that `work` holds at once: resident memory on a CPU, tensor memory on a GPU.

    On a CPU it is sampled every millisecond, which suits tensors of many megabytes.
    """
    gc.collect()
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps freed blocks resident, and `work` would reuse them unseen
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return max(samples) - samples[0]


def can_cap(device: torch.device) -> bool:
    """Only Linux and CUDA enforce a memory limit on a process."""
    return device.type == "cuda" or sys.platform == "linux"


def can_measure(n_bytes: int, device: torch.device) -> bool:
    """Whether a peak of this size can be measured here. If not, it prints why."""
    possible = can_cap(device) and n_bytes + 1e9 <= free_memory(device)
    if not possible:
        print(f"Skipped a run that needs {n_bytes / 1e9 + 1:.1f} GB free, on Linux or CUDA.")
    return possible


def peak_of(device: torch.device, train: Callable[..., object], *args: Any, rows: int, **options: Any) -> int:
    """`peak_bytes` of `train(*args, rows=rows, **options)`, after a rehearsal."""
    rehearsal, work = _rehearsal_and_work(partial(train, *args, **options), rows)
    rehearsal()
    return peak_bytes(work, device)


def _rehearsal_and_work(train: Callable[..., T], rows: int) -> tuple[Callable[[], T], Callable[[], T]]:
    """A first run on a small table pays for imports, threads and compiling, which should not count."""
    return partial(train, rows=max(1, rows // 100)), partial(train, rows=rows)


def run_capped(
    n_bytes: int, device: torch.device, train: Callable[..., T], *args: Any, rows: int, **options: Any
) -> T:
    """Run `train(*args, rows=rows, **options)` in a child process that may allocate only `n_bytes`.

    Returns its result or raises its error. `train` travels to the child with the variables that it uses.
    Neither they nor a rehearsal count towards the cap.
    """
    if not can_cap(device):
        raise NotImplementedError("A memory cap needs Linux or a CUDA GPU.")
    functions = cloudpickle.dumps(_rehearsal_and_work(partial(train, *args, **options), rows))
    with new_process() as child:
        job = child.submit(_work_under_cap, functions, n_bytes, device)
        result, error, frames = job.result()
    if error is not None:
        error.frames_in_child = frames  # shown by `expect_error`
        raise error
    return result


def _work_under_cap(functions: bytes, n_bytes: int, device: torch.device) -> tuple[Any, Any, list[tuple]]:
    rehearsal, work = pickle.loads(functions)
    rehearsal()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (torch.cuda.memory_reserved() + n_bytes) / total))
    else:
        import resource  # absent on Windows

        limit = psutil.Process().memory_info().data + n_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    try:
        return work(), None, []
    except Exception as error:
        return None, error, frames_for_parent(error)
