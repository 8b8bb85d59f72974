"""Times whole steps, with the contenders taking turns so that a busy moment slows them all."""

from __future__ import annotations

import importlib.util
import statistics
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.workloads import ADAGRAD, ADAM, CONTENDERS, FBGEMM, MATCH_DENSE, WORKLOADS, Step, Workload
from sparsewise.course.timing import median_ms, time_ms

_TURN_MS = 40  # a turn is as many steps as fit in this, within the bounds below
_FEWEST_STEPS, _MOST_STEPS = 2, 60
STEPS_TO_SETTLE = 300  # until rows lag by as many steps as in a long run

Turns = list[float]  # the median milliseconds of each turn


class Race(NamedTuple):
    work: Workload
    turns: dict[str, Turns]
    floors: dict[str, float]  # milliseconds


class Scaling(NamedTuple):
    contender: str
    before: Workload
    after: Workload
    ratio: float


def ratio(slower: Turns, faster: Turns) -> float:
    """The median ratio between turns of the same round."""
    return statistics.median(a / b for a, b in zip(slower, faster, strict=True))


def bytes_a_second(device: torch.device) -> float:
    """Bytes read plus bytes written by a copy that is far larger than any cache."""
    source = torch.ones(1 << 27, device=device)
    return 2e3 * source.nbytes / median_ms(partial(torch.empty_like(source).copy_, source), device)


def _turn(step: Step, work: Workload, count: int, device: torch.device) -> float:
    """The first step is not counted: it only brings this contender's code back into the cache."""
    upstream = work.upstream.to(device)
    batches = [work.fresh_ids().to(device) for _ in range(1 + count)]
    return statistics.median([time_ms(partial(step, ids, upstream), device) for ids in batches][1:])


def _take_turns(entries: list[tuple[str, Workload]], rounds: int, device: torch.device) -> list[Turns]:
    steps, counts = [], []
    for name, work in entries:
        steps.append(CONTENDERS[name](work, device.type))
        ms = _turn(steps[-1], work, STEPS_TO_SETTLE if name == MATCH_DENSE else 3, device)
        counts.append(min(max(round(_TURN_MS / ms), _FEWEST_STEPS), _MOST_STEPS))
    turns: list[Turns] = [[] for _ in entries]
    for _ in range(rounds):
        for index in torch.randperm(len(entries)).tolist():
            turns[index].append(_turn(steps[index], entries[index][1], counts[index], device))
    return turns


def _has_fbgemm(device: torch.device) -> bool:
    if importlib.util.find_spec("fbgemm_gpu") is None:
        return False
    return device.type == "cpu" or importlib.import_module("fbgemm_gpu").__variant__ != "cpu"


def races(rounds: int, device: torch.device) -> list[Race]:
    names = [name for name in CONTENDERS if name != FBGEMM or _has_fbgemm(device)]
    bandwidth, results = bytes_a_second(device), []
    for work in WORKLOADS:
        turns = _take_turns([(name, work) for name in names], rounds, device)
        distinct = statistics.mean(work.distinct_rows() for _ in range(9))
        floors = {
            name: 1e3 * work.bytes_to_move(distinct, moments) / bandwidth
            for name, moments in ((ADAM, 2), (ADAGRAD, 0))
        }
        results.append(Race(work, dict(zip(names, turns, strict=True)), floors))
    return results


def scalings(rounds: int, device: torch.device) -> list[Scaling]:
    base = Workload(500_000, 64, 16_384, zipf=False)
    pairs = [
        (base, replace(base, rows=5_000_000)),
        (replace(base, outputs=1_638), replace(base, outputs=16_380)),
        (base, replace(base, outputs=163_840)),
    ]
    return [
        Scaling(name, before, after, ratio(*_take_turns([(name, after), (name, before)], rounds, device)))
        for before, after in pairs
        for name in (ADAM, MATCH_DENSE, ADAGRAD)
    ]
