"""Real processes joined by gloo, for a notebook or a test that cannot be launched by torchrun."""

import gc
import importlib
import math
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from sparsewise.course.tracebacks import frames_for_parent

T = TypeVar("T")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Ranks:
    """`count` processes that stay alive between runs, because starting one takes seconds."""

    def __init__(self, count: int) -> None:
        self.processes = [_new_rank() for _ in range(count)]

    def run(self, work: Callable[..., T], *arguments: Any, count: int | None = None) -> list[T]:
        """Call `work(rank, *arguments)` in a new process group; return each result or raise the first error.

        `work` travels with the variables that it uses. With `count`, only so many ranks take part.
        """
        processes, job = self.processes[:count], cloudpickle.dumps((work, arguments))
        with tempfile.TemporaryDirectory() as folder:
            meeting = (Path(folder) / "meeting").as_uri()
            pending = [p.submit(_run, job, rank, len(processes), meeting) for rank, p in enumerate(processes)]
            outcomes = [self._outcome(rank, future) for rank, future in enumerate(pending)]
        if failures := [failure for _, failure in outcomes if failure]:
            _, error, frames = min(failures, key=lambda failure: failure[0])
            error.frames_in_child = frames  # shown by `expect_error`
            raise error
        return [result for result, _ in outcomes]

    def _outcome(self, rank: int, future: Future[bytes]) -> tuple[Any, Any]:
        try:
            return pickle.loads(future.result())
        except BrokenProcessPool:
            self.processes[rank] = _new_rank()
            # Dated last, so that what a survivor saw is raised first.
            return None, (math.inf, ChildProcessError(f"Rank {rank}'s process died."), [])

    def close(self) -> None:
        for process in self.processes:
            process.shutdown(wait=False)


def new_process(on_start: Callable[[], object] | None = None) -> ProcessPoolExecutor:
    """One process that shares no memory with this one."""
    if sys.platform != "linux" or torch.cuda.is_available():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), on_start)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", __name__])  # seconds of imports, paid once
    return ProcessPoolExecutor(1, context, on_start)


def _new_rank() -> ProcessPoolExecutor:
    return new_process(_end_with_parent)


def _end_with_parent() -> None:
    """Or each restart of a notebook's kernel would leave its ranks behind."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # interrupting a cell is not meant for them

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _run(job: bytes, rank: int, count: int, meeting: str) -> bytes:
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    work, arguments = pickle.loads(job)
    # DDP imports this, and its default arguments would keep the group, and so the sockets, for good.
    importlib.import_module("torch.distributed.nn")
    gc.freeze()  # so that the collection below is quick
    dist.init_process_group("gloo", meeting, timedelta(seconds=120), count, rank)
    dist.barrier()  # a rank that ends early would cut off one that is still connecting
    try:
        return cloudpickle.dumps((work(rank, *arguments), None))
    except Exception as error:
        return cloudpickle.dumps((None, (time.time(), error, frames_for_parent(error))))
    finally:
        # If DDP's reducer let go of the group last, it would join gloo's threads while they wait for the GIL.
        group = dist.group.WORLD
        dist.destroy_process_group()
        gc.collect()
        del group  # closes the sockets, which wakes a rank that waits for this one
