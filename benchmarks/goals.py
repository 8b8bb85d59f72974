"""The parts that have a target. Each gives its tables, and all end in one table of targets."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import nn

import sparsewise as sw
from benchmarks import counts, host, many_tables, runs, tables
from benchmarks.many_tables import CAPTURED_COLLECTION, COLLECTION
from benchmarks.memory import BASELINE
from benchmarks.speed import Race, bytes_a_second, ratio
from benchmarks.targets import Target, at_worst, beside_floor
from benchmarks.workloads import (
    ADAM,
    BEHIND_TORCH,
    CAPTURED,
    DENSE,
    GPU_CONTENDERS,
    GPU_WORKLOADS,
    MATCH_DENSE,
    SPARSE_ADAM,
    WIDE,
    Contender,
    Workload,
    with_optimizer,
)

Findings = Iterator[str | Target]
ROWWISE, OFFLOADED = "rowwise, β1 = 0", "offload=True"
_LEAN: dict[str, Contender] = {
    BASELINE: partial(with_optimizer, nn, torch.optim.SGD),
    ROWWISE: partial(with_optimizer, sw, partial(sw.Adam, moments="rowwise", betas=(0.0, 0.999))),
    OFFLOADED: partial(with_optimizer, sw, partial(sw.Adam, offload=True)),
}


def _races(
    contenders: dict[str, Contender],
    workloads: Sequence[Workload],
    comparisons: list[tuple[str, str]],
    rounds: int,
    device: torch.device,
) -> tuple[list[Race], list[str]]:
    """Those that fit, and what to print: their table, and which were skipped."""
    speed, races, skipped = bytes_a_second(device), [], []
    for work in workloads:
        try:
            races.append(runs.race(contenders, work, rounds, device, speed))
        except runs.DoesNotFit as reason:
            skipped.append(str(reason))
    return races, ([tables.of_runs(races, comparisons)] if races else []) + skipped


def launches_and_waits(rounds: int, device: torch.device) -> Findings:
    if (found := counts.measure(device)) is None:
        yield "Skipped the counts of launches and waits: Triton is not installed."
        return
    yield tables.of_counts(found)
    waits = max(
        waits for column in found.values() for name, (_, waits) in column.items() if name != SPARSE_ADAM
    )
    yield Target("waits for the device, a table and step", waits, 1, at_most=True)


def many(
    rounds: int, device: torch.device, workloads: Sequence[Workload] = many_tables.WORKLOADS
) -> Findings:
    contenders = dict(many_tables.CONTENDERS)
    if device.type != "cuda":
        del contenders[CAPTURED_COLLECTION]
    comparisons = [(SPARSE_ADAM, name) for name in contenders if name != SPARSE_ADAM]
    races, text = _races(contenders, workloads, comparisons, rounds, device)
    yield from text
    for race in races:
        yield from at_worst(
            "SparseAdam on separate layers ÷ one collection", [race], SPARSE_ADAM, COLLECTION, 5, 10
        )


def gpu_step(rounds: int, device: torch.device, workloads: Sequence[Workload] = GPU_WORKLOADS) -> Findings:
    comparisons = [(SPARSE_ADAM, name) for name in (BEHIND_TORCH, ADAM, CAPTURED)]
    comparisons += [(DENSE, MATCH_DENSE), (MATCH_DENSE, ADAM)]
    races, text = _races(GPU_CONTENDERS, workloads, comparisons, rounds, device)
    yield from text
    large = [race for race in races if race.work.outputs * race.work.bag >= 1_000_000]
    of_all = f"worst of {len(races)} workloads"
    yield from at_worst(f"SparseAdam ÷ sw.Adam, {of_all}", races, SPARSE_ADAM, ADAM, 1.5, 2.5)
    yield from at_worst(
        f"the same, worst of {len(large)} with a million ids", large, SPARSE_ADAM, ADAM, 6, 12
    )
    yield from at_worst(f"match_dense ÷ lazy, {of_all}", races, MATCH_DENSE, ADAM, 1.5, 1.2, at_most=True)
    yield from at_worst(f"SparseAdam ÷ captured sw.Adam, {of_all}", races, SPARSE_ADAM, CAPTURED, 5, None)
    if races:
        median = statistics.median(ratio(race.turns[SPARSE_ADAM], race.turns[CAPTURED]) for race in races)
        yield Target("the same, at the median", median, 10, 15)


def nvidia(rounds: int, device: torch.device, work: Workload = many_tables.NVIDIA) -> Findings:
    names = (COLLECTION, CAPTURED_COLLECTION)
    contenders = {name: many_tables.CONTENDERS[name] for name in (SPARSE_ADAM, *names)}
    races, text = _races(contenders, [work], [(SPARSE_ADAM, name) for name in names], rounds, device)
    yield from text
    for race in races:
        for name in names:
            label = f"ms for {name}, against NVIDIA's figure for FBGEMM on an H100"
            yield Target(
                label, statistics.median(race.turns[name]), 1.35, 1.0, True, beside_floor(race, name)
            )


def gpu_memory(rounds: int, device: torch.device, work: Workload = WIDE) -> Findings:
    try:
        runs.room_for(work, device, tables=1)
        runs.room_for(work, torch.device("cpu"), tables=3)  # pinned memory comes in powers of two
    except runs.DoesNotFit as reason:
        yield str(reason)
        return
    peaks = {name: runs.peak_bytes(contender, work, device) for name, contender in _LEAN.items()}
    table = 4 * work.rows * work.width
    yield tables.of_gpu_peaks(peaks, table)
    peak = partial(Target, at_most=True, where=str(work))
    yield peak(f"peak GPU memory: {ROWWISE} ÷ sparse SGD", peaks[ROWWISE] / peaks[BASELINE], 1.08)
    yield peak(f"peak GPU memory: {OFFLOADED} ÷ the table", peaks[OFFLOADED] / table, 1.1)
    contenders = {SPARSE_ADAM: GPU_CONTENDERS[SPARSE_ADAM], OFFLOADED: _LEAN[OFFLOADED]}
    races, text = _races(contenders, [work], [(OFFLOADED, SPARSE_ADAM)], rounds, device)
    yield from text
    yield from at_worst(
        f"time: {OFFLOADED} ÷ SparseAdam", races, OFFLOADED, SPARSE_ADAM, 1, None, at_most=True
    )


PARTS: dict[str, Callable[[int, torch.device], Findings]] = {
    "counts": launches_and_waits,
    "host": host.measure,
    "many-tables": many,
    "gpu-step": gpu_step,
    "nvidia": nvidia,
    "gpu-memory": gpu_memory,
}
_NEED_A_GPU = ("gpu-step", "nvidia", "gpu-memory")


def measure(parts: list[str], rounds: int, device: torch.device) -> Iterator[str]:
    chosen, targets = [name for name in PARTS if name in parts], []
    if device.type != "cuda" and (skipped := [name for name in chosen if name in _NEED_A_GPU]):
        yield f"Skipped without a GPU: {', '.join(skipped)}. Run `make bench DEVICE=cuda` on one."
        chosen = [name for name in chosen if name not in skipped]
    for name in chosen:
        for finding in PARTS[name](rounds, device):
            if isinstance(finding, Target):
                targets.append(finding)
            else:
                yield finding
    if targets:
        yield tables.of_targets(targets)
