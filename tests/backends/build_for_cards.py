"""Compile every Triton kernel for a card, as the backend would launch it there. It needs no GPU and no driver.

Run as `python build_for_cards.py 90`, without TRITON_INTERPRET. It prints a line for each build.
"""

import json
import os
import re
import sys

import torch
import triton
from benchmarks.null_card import null_card

from sparsewise.backends.backlog import Backlog
from sparsewise.backends.formula import Formula
from sparsewise.backends.protocol import Arrays, Bags
from sparsewise.backends.triton import calls
from sparsewise.backends.triton.plans import Form, Kind, Plan


def report(module, function, name, metadata_group, hash):
    with open(metadata_group[f"{name}.ptx"]) as ptx:
        atomics = len(re.findall(r"\b(?:atom|red)\.", ptx.read()))
    size = os.path.getsize(metadata_group[f"{name}.cubin"])
    print(json.dumps({"kernel": name, "bytes": size, "atomics": atomics}))


def table(dtype, rows, width, *roles, lags=False):
    shapes = {"row_square": (rows,), "slots": (rows,)}
    held = {
        role: torch.zeros(shapes.get(role, (rows, width)), dtype=torch.int32 if role == "slots" else None)
        for role in roles
    }
    backlog = Backlog.empty(rows, torch.device("cpu"), None) if lags else None
    return Arrays(
        torch.zeros(rows, width, dtype=dtype),
        step=torch.zeros((), dtype=torch.float64),
        backlog=backlog,
        **held,
    )


def train(arrays, ids, bags=None, wait=True):
    output, groups = (
        calls.pool(arrays, ids, bags, 3, True, wait) if bags else calls.gather(arrays, ids, -1, True, wait)
    )
    rows, sums = calls.sum_groups(output, arrays.weight.shape, -1, groups)
    calls.step(
        arrays, rows, sums, Formula(0.1 if wait else torch.tensor(0.1)), None if wait else torch.zeros(())
    )


triton.knobs.runtime.kernel_load_end_hook.add(report)
with null_card(int(sys.argv[1])):
    bounds, ids = torch.tensor([0, 7, 40]), torch.arange(40)
    adam = table(torch.float32, 40_000, 128, "mean", "square", lags=True)
    train(adam, ids)
    Plan(Kind("note", Form(ids.device, torch.float32, 1), (ids.dtype, torch.int32), True)).note(
        torch.arange(2000), None, 40_000, -1
    )
    train(table(torch.bfloat16, 50, 200, "mean", "slots", lags=True), ids, Bags(bounds, None, True))
    scaled = Bags(bounds.int(), torch.ones(40).half(), False)
    train(table(torch.float16, 50, 3000, "row_square"), ids.int(), scaled)
    train(table(torch.float32, 50, 1, "mean", "square", "peak", "velocity"), ids, wait=False)
