"""The host's time for a small step on a GPU, which is what bounds that step. It needs Triton, and no GPU.

All of the Python runs, on CPU tensors, and each kernel launch returns at once. docs/gpu.md gives the method.
"""

from __future__ import annotations

import argparse
import cProfile
import importlib.util
import json
import os
import pstats
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import sparsewise as sw
from benchmarks import tables
from benchmarks.speed import Turns, ratio
from benchmarks.targets import Target
from benchmarks.workloads import ADAM, CONTENDERS, MATCH_DENSE, Workload

PROBE, DENSE_OURS, DENSE_TORCH = "the probe", "100 dense parameters, fused sw.AdamW", "torch's fused AdamW"
WORK = Workload(40_000, 128, 256, zipf=False)
TARGETS = [(ADAM, PROBE, 1.4, 1.0), (MATCH_DENSE, PROBE, 1.7, 1.2), (DENSE_OURS, DENSE_TORCH, 1.3, 1.1)]
CLOCKS = {"cpu": time.thread_time, "wall": time.perf_counter}
_STEPS_A_TURN = 20


def _dense(make: Callable[..., Any], clip: Callable[..., Any]) -> Callable[[], None]:
    """Clips and steps. The parameters are so small that their arithmetic takes no time."""
    parameters = [nn.Parameter(torch.randn(4, 4)) for _ in range(100)]
    for parameter in parameters:
        parameter.grad = torch.randn(4, 4)
    optimizer = make(parameters)

    def step() -> None:
        clip(parameters, 1.0)
        optimizer.step()

    return step


def _steps() -> dict[str, Callable[[], None]]:
    from benchmarks import probe

    sparse = {PROBE: probe.contender, ADAM: CONTENDERS[ADAM], MATCH_DENSE: CONTENDERS[MATCH_DENSE]}
    batch = WORK.fresh_ids(), WORK.upstream
    steps: dict[str, Callable[[], None]] = {
        name: partial(make(WORK, "cpu"), *batch) for name, make in sparse.items()
    }
    torchs_clip = partial(nn.utils.clip_grad_norm_, foreach=True)  # which is its default on a GPU
    steps[DENSE_OURS] = _dense(partial(sw.AdamW, fused=True), sw.clip_grad_norm_)
    steps[DENSE_TORCH] = _dense(partial(torch.optim.AdamW, fused=True), torchs_clip)
    steps["100 dense parameters, default sw.AdamW"] = _dense(sw.AdamW, sw.clip_grad_norm_)
    steps["torch's default AdamW"] = _dense(torch.optim.AdamW, torchs_clip)
    for step in [*steps.values()] * 3:
        step()
    return steps


def _take_turns(
    steps: dict[str, Callable[[], None]], rounds: int, clock: Callable[[], float]
) -> dict[str, Turns]:
    turns: dict[str, Turns] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()  # brings this contender's code back into the cache
            started = clock()
            for _ in range(_STEPS_A_TURN):
                step()
            turns[name].append(1e3 * (clock() - started) / _STEPS_A_TURN)
    return turns


def _profile(step: Callable[[], None]) -> None:
    with cProfile.Profile(time.thread_time) as profile:
        for _ in range(1000):
            step()
    print("The seconds of 1,000 steps are the milliseconds of one. Profiling slows Python calls the most.")
    pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(45)


def _findings(turns: dict[str, Turns]) -> Iterator[str | Target]:
    yield tables.of_host_times(turns)
    for ours, theirs, goal, aim in TARGETS:
        yield Target(f"host time: {ours} ÷ {theirs}", ratio(turns[ours], turns[theirs]), goal, aim, True)


def measure(rounds: int, device: torch.device) -> Iterator[str | Target]:
    """For `make bench`. The stand-in for the card needs a process of its own."""
    if importlib.util.find_spec("triton") is None:
        yield "Skipped the host's time: Triton is not installed."
        return
    command = [sys.executable, "-m", "benchmarks.host", "--json", f"--rounds={4 * rounds}"]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    yield from _findings(
        json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1]))
    )


def main() -> None:
    profiled = {"probe": PROBE, "adam": ADAM, "match_dense": MATCH_DENSE, "dense": DENSE_OURS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="turns that each contender gets")
    parser.add_argument("--clock", choices=CLOCKS, default="cpu", help="cpu ignores other processes' turns")
    parser.add_argument("--profile", choices=profiled, help="show where one contender's time goes")
    parser.add_argument("--json", action="store_true", help="print each turn's milliseconds")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more, to give a spread")
    from benchmarks.null_card import null_card

    torch.set_num_threads(1)
    torch.manual_seed(0)
    with null_card():
        steps = _steps()
        if options.profile:
            _profile(steps[profiled[options.profile]])
            return
        turns = _take_turns(steps, options.rounds, CLOCKS[options.clock])
    if options.json:
        print(json.dumps(turns))
        return
    times, *targets = _findings(turns)
    print(times, tables.of_targets([each for each in targets if isinstance(each, Target)]), sep="\n\n")


if __name__ == "__main__":
    main()
