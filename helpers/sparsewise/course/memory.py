"""Measure the memory that code takes, and let it run out of memory without harm to the notebook."""

import ctypes
import gc
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
import psutil
import torch

from sparsewise.course.ranks import new_process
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


def run_capped(work: Callable[[], T], n_bytes: int, device: torch.device, warm_up: Callable[[], object]) -> T:
    """Run `work` in a child process that may allocate only `n_bytes`; return its result or raise its error.

    `warm_up` runs first and is not counted, so that imports and thread stacks do not use up the allowance.
    Both functions travel to the child with the variables that they use.
    """
    if not can_cap(device):
        raise NotImplementedError("A memory cap needs Linux or a CUDA GPU.")
    with new_process() as child:
        job = child.submit(_work_under_cap, cloudpickle.dumps((warm_up, work)), n_bytes, device)
        result, error, frames = job.result()
    if error is not None:
        error.frames_in_child = frames  # shown by `expect_error`
        raise error
    return result


def _work_under_cap(functions: bytes, n_bytes: int, device: torch.device) -> tuple[Any, Any, list[tuple]]:
    warm_up, work = pickle.loads(functions)
    warm_up()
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
