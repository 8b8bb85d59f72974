"""What is particular to the GPU kernels. Without a GPU they are interpreted, and compiled for real cards."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_agreement import ROWS, some_steps, trained

import sparsewise as sw
from library_tools import assert_identical
from sparsewise import backends

calls = pytest.importorskip("sparsewise.backends.triton.calls")


@pytest.mark.parametrize("card", [75, 80, 90])
def test_every_kernel_compiles_without_atomics(card):
    script = Path(__file__).with_name("build_for_cards.py")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, script, str(card)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    builds = list(map(json.loads, done.stdout.splitlines()))
    launched = {
        "to_keys",
        "mark_runs",
        "sum_chunks",
        "sum_long_runs",
        "gather",
        "pool",
        "update",
        "count_step",
    }
    assert {build["kernel"] for build in builds} == launched
    assert all(build["bytes"] and not build["atomics"] for build in builds)


@pytest.mark.parametrize(("choice", "width"), [("row-wise Adagrad", 1100), ("match_dense AdamW", 300)])
@pytest.mark.parametrize("layer", [sw.Embedding, sw.EmbeddingBag])
def test_the_tiles_of_a_gpu_give_the_bits_of_the_interpreters(triton, monkeypatch, choice, width, layer):
    """These rows are wider than a tile, and the ids take several programs."""
    weight, steps = torch.randn(ROWS, width), some_steps(2, width, torch.float32, ids=20)
    steps = [
        (torch.stack([ids, ids * 0], 1), upstream) if layer is sw.EmbeddingBag else (ids, upstream)
        for ids, upstream in steps
    ]
    found = trained(choice, weight, steps, layer)
    with backends.torch_only():
        torch.testing.assert_close(found, trained(choice, weight, steps, layer), check_device=False)
    if calls.INTERPRETED:
        monkeypatch.setattr(calls, "TILE", 1024)
        assert_identical(trained(choice, weight, steps, layer), found)


def test_a_row_past_two_to_the_31_elements_is_addressed(triton):
    """On a CPU, the pages that are not written cost nothing."""
    table = torch.empty(2**21 + 1, 1024, dtype=torch.float16)
    table[-1] = 1
    parameter = torch.nn.Parameter(table)
    optimizer = sw.SGD([parameter], lr=0.5)
    sw.rows(parameter, [2**21]).sum().backward()
    optimizer.step()
    assert (table[-1] == 0.5).all()


def test_where_it_cannot_build_it_warns_once_and_uses_torch(monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(calls, "launch", no_compiler)
    backends._triton.cache_clear()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with pytest.warns(UserWarning, match="Failed to find C compiler.*plain torch") as caught:
        assert [backends._triton(device, False).NAME for _ in range(2)] == ["torch"] * 2
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        backends._triton(device, True)
    backends._triton.cache_clear()
