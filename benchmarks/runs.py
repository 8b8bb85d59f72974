"""Times runs of steps with one wait at the end, so that the host can work ahead of a GPU as it does in training."""

from __future__ import annotations

import gc
import statistics
from functools import partial

import torch
from torch import Tensor

from benchmarks.speed import STEPS_TO_SETTLE, Race, Turns
from benchmarks.workloads import ADAM, MATCH_DENSE, Contender, Step, Workload
from sparsewise.course.settings import free_memory
from sparsewise.course.timing import time_ms


class DoesNotFit(Exception):
    """Says in words which workload is skipped."""


def room_for(work: Workload, device: torch.device, tables: int = 4) -> int:
    """How many contenders fit at once, each with that many copies of the table and some of the batch's rows."""
    gc.collect()
    needed, free = 4 * work.width * (tables * work.rows + 8 * work.outputs * work.bag), free_memory(device)
    if needed > free:
        raise DoesNotFit(
            f"Skipped {work}: it needs {needed / 1e9:,.1f} GB on {device}, and {free / 1e9:,.1f} GB is free."
        )
    return free // needed


def race(
    contenders: dict[str, Contender], work: Workload, rounds: int, device: torch.device, speed: float
) -> Race:
    """As many contenders as fit together take turns. `speed` is a copy's, in bytes a second."""
    at_once, names, turns = room_for(work, device), list(contenders), {}
    for start in range(0, len(names), at_once):
        turns.update(
            _take_turns(
                {name: contenders[name] for name in names[start : start + at_once]}, work, rounds, device
            )
        )
        gc.collect()
        torch.cuda.empty_cache()
    distinct = statistics.mean(work.distinct_rows() for _ in range(3))
    return Race(work, turns, {ADAM: 1e3 * work.bytes_to_move(distinct, 2) / speed})


def peak_bytes(contender: Contender, work: Workload, device: torch.device) -> int:
    """The most GPU memory that its tensors take during ten steps."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step, upstream = contender(work, device.type), work.upstream.to(device)
    _run(step, _batches(work, 10, device), upstream)
    torch.cuda.synchronize(device)
    return torch.cuda.max_memory_allocated(device) - before


def _batches(work: Workload, count: int, device: torch.device) -> list[Tensor]:
    return [work.fresh_ids().to(device) for _ in range(count)]


def _run(step: Step, batches: list[Tensor], upstream: Tensor) -> None:
    for ids in batches:
        step(ids, upstream)


def _take_turns(
    contenders: dict[str, Contender], work: Workload, rounds: int, device: torch.device
) -> dict[str, Turns]:
    steps = {name: make(work, device.type) for name, make in contenders.items()}
    upstream, names = work.upstream.to(device), list(steps)
    for name, step in steps.items():
        for _ in range(STEPS_TO_SETTLE if name == MATCH_DENSE else 3):
            step(work.fresh_ids().to(device), upstream)
    turns: dict[str, Turns] = {name: [] for name in names}
    for _ in range(rounds):
        first, *batches = _batches(work, 21 if device.type == "cuda" else 6, device)
        for index in torch.randperm(len(names)).tolist():
            step = steps[names[index]]
            step(first, upstream)  # brings this contender's code back into the cache
            turns[names[index]].append(time_ms(partial(_run, step, batches, upstream), device) / len(batches))
    return turns
