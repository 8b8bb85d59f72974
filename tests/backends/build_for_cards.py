"""Compile every Triton kernel for a card, as the backend would launch it there. It needs no GPU and no driver.

Run as `python build_for_cards.py 90`, without TRITON_INTERPRET. It prints a line for each build.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from sparsewise.backends.backlog import Backlog
from sparsewise.backends.formula import Formula
from sparsewise.backends.protocol import Arrays, Bags
from sparsewise.backends.triton import calls

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
COMPILER = make_backend(TARGET)
built = set()


def build(kernel, grid, device, *arguments):
    """Specialised by Triton's own binder, as a launch is."""
    bound, specialised, options = create_function_from_signature(kernel.signature, kernel.params, COMPILER)(
        *arguments
    )
    options, signature, constants, attributes = kernel._pack_args(COMPILER, {}, bound, specialised, options)
    compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), TARGET, vars(options))
    if "starts" in bound:
        bound["starts"].fill_(1)  # so that the host goes on as if every id were distinct
    if compiled.hash not in built:
        built.add(compiled.hash)
        atomics = len(re.findall(r"\b(?:atom|red)\.", compiled.asm["ptx"]))
        print(
            json.dumps({"kernel": kernel.__name__, "bytes": len(compiled.asm["cubin"]), "atomics": atomics})
        )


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


def train(arrays, bags=None, wait=True, ids=torch.arange(40)):  # noqa: B008
    output, groups = (
        calls.pool(arrays, ids, bags, 3, True, wait) if bags else calls.gather(arrays, ids, -1, True, wait)
    )
    rows, sums = calls.sum_groups(output, arrays.weight.shape, -1, groups)
    calls.step(
        arrays, rows, sums, Formula(0.1 if wait else torch.tensor(0.1)), None if wait else torch.zeros(())
    )


calls.launch = build
bounds = torch.tensor([0, 7, 40])
train(adam := table(torch.float32, 40_000, 128, "mean", "square", lags=True), wait=False)
calls.catch_up(adam, torch.arange(9))
train(table(torch.bfloat16, 50, 200, "mean", "slots", lags=True), Bags(bounds, None, True))
train(
    table(torch.float16, 50, 3000, "row_square"),
    Bags(bounds.int(), torch.ones(40).half(), False),
    ids=torch.arange(40).int(),
)
train(table(torch.float32, 50, 1, "mean", "square", "peak", "velocity"))
