"""The whole step beside SparseAdam's, one contender at a time. A missed target fails nothing."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import many_tables
from benchmarks.workloads import (
    ADAM,
    CAPTURED,
    GPU_CONTENDERS,
    GPU_WORKLOADS,
    MATCH_DENSE,
    SPARSE_ADAM,
    Contender,
    Workload,
)
from sparsewise.backends.triton import calls, selfcheck

Cases = Iterator[dict[str, Any]]


def _seconds(work: Callable[[], object], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def _microseconds(contender: Contender, work: Workload, batches: list[Tensor], device: str) -> int:
    """The median of runs over all batches, each with one wait at its end. The first run compiles."""
    step, upstream = contender(work, device), work.upstream.to(device)

    def run() -> None:
        for ids in batches:
            step(ids, upstream)

    runs = [_seconds(run, device) for _ in range(6 if device == "cuda" else 2)]
    return round(1e6 * statistics.median(runs[1:]) / len(batches))


def _race(contenders: dict[str, Contender], work: Workload, device: str) -> dict[str, Any]:
    batches = [work.fresh_ids().to(device) for _ in range(20 if device == "cuda" else 1)]
    times: dict[str, Any] = {}
    for name, contender in contenders.items():
        try:
            times[name] = _microseconds(contender, work, batches, device)
        except torch.OutOfMemoryError:
            times[name] = None
        gc.collect()
        torch.cuda.empty_cache()
    return times


def _row(work: Workload, times: dict[str, Any]) -> dict[str, Any]:
    return {"workload": str(work), **{f"{name}, µs": each or "does not fit" for name, each in times.items()}}


def _target(name: str, measured: float, goal: float, at_most: bool = False) -> dict[str, Any]:
    met = measured <= goal if at_most else measured >= goal
    wanted = f"{'at most' if at_most else 'at least'} {goal:g}"
    return {"target": name, "measured": round(measured, 2), "goal": wanted, "met": "yes" if met else "**no**"}


def speed(device: str) -> Cases:
    contenders = {name: GPU_CONTENDERS[name] for name in (SPARSE_ADAM, ADAM, MATCH_DENSE, CAPTURED)}
    eager, large, replayed = [], [], []
    for work in GPU_WORKLOADS if device == "cuda" else [Workload(50, 4, 6, zipf=True)]:
        yield _row(work, times := _race(contenders, work, device))
        if all(times.values()):
            eager.append(times[SPARSE_ADAM] / times[ADAM])
            replayed.append(times[SPARSE_ADAM] / times[CAPTURED])
            if work.outputs * work.bag >= 1_000_000:
                large.append(eager[-1])
    if eager:
        yield _target(f"SparseAdam ÷ sw.Adam, worst of {len(eager)}", min(eager), 1.5)
        yield _target("SparseAdam ÷ captured sw.Adam, median", statistics.median(replayed), 10)
    if large:
        yield _target(f"SparseAdam ÷ sw.Adam at a million ids, worst of {len(large)}", min(large), 6)
    slowest = max(_seconds(partial(selfcheck.check, plan), device) for plan in calls.passed.values())
    yield _target("seconds for the slowest self-check, once compiled", slowest, 0.2, at_most=True)


def nvidia(device: str) -> Cases:
    work = many_tables.NVIDIA if device == "cuda" else many_tables.Tables.of([9, 30], 4, 3)
    ours = {ADAM: many_tables.COLLECTION, CAPTURED: many_tables.CAPTURED_COLLECTION}
    contenders = {name: many_tables.CONTENDERS[ours.get(name, name)] for name in (SPARSE_ADAM, *ours)}
    yield _row(work, times := _race(contenders, work, device))
    for name, label in ours.items():
        if times[name]:
            yield _target(
                f"ms for {label}, against FBGEMM's on an H100", times[name] / 1e3, 1.35, at_most=True
            )
