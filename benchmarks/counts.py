"""Launches and waits of a step on a GPU. Without one, the same kernels are counted in Triton's interpreter."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks import many_tables
from benchmarks.workloads import (
    ADAM,
    BEHIND_TORCH,
    CONTENDERS,
    MATCH_DENSE,
    SPARSE_ADAM,
    Contender,
    Workload,
    capturable,
)
from sparsewise import backends
from sparsewise.course.counting import count

CAPTURABLE, WITHOUT_TRITON = "capturable=True", "sw.Adam, torch's layers, without Triton"
Counts = dict[str, dict[str, list[int]]]  # kind of lookup -> contender -> launches and waits


def _count(contender: Contender, work: Workload, device: str, kernels: str = "triton") -> list[int]:
    with backends.using(kernels):
        step = partial(contender(work, device), work.fresh_ids().to(device), work.upstream.to(device))
        step()
        counts = count(step, device)
    return [counts.launches, counts.waits]


def count_here(device: str) -> Counts:
    """The sizes are small, for the interpreter. Past 1,024 ids, torch's sort adds three launches."""
    contenders = {name: CONTENDERS[name] for name in (SPARSE_ADAM, BEHIND_TORCH, ADAM, MATCH_DENSE)}
    contenders[CAPTURABLE] = capturable
    found = {
        kind: {
            **{name: _count(contender, work, device) for name, contender in contenders.items()},
            WITHOUT_TRITON: _count(contenders[BEHIND_TORCH], work, device, "torch"),
        }
        for kind, work in {"ids": Workload(100, 8, 32, True), "bags": Workload(100, 8, 8, True, 4)}.items()
    }
    found["26 tables"] = {
        name: _count(many_tables.CONTENDERS[name], many_tables.Tables.of([100] * 26, 8, 2), device)
        for name in (SPARSE_ADAM, many_tables.COLLECTION)
    }
    return found


def measure(device: torch.device) -> Counts | None:
    """None where Triton is not installed."""
    if importlib.util.find_spec("triton") is None:
        return None
    if device.type == "cuda":
        return count_here("cuda")
    # Triton chooses between compiler and interpreter once, as it loads.
    command, environment = [sys.executable, "-m", __name__], {**os.environ, "TRITON_INTERPRET": "1"}
    return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1]))


if __name__ == "__main__":
    print(json.dumps(count_here("cpu")))
