"""`python -m benchmarks.card`, at toy size in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from benchmarks.card import __main__ as card
from benchmarks.card import checks, part

from sparsewise import backends

pytest.importorskip("triton")
# Python runs this at its start. It leaves a process the packages that the command says it needs.
ONLY_THE_CORE = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "IPython", "psutil", "pandas", "sparsewise.course"]))
"""
A_BAD_CHECK = """
import os, sys
if "bags" in sys.orig_argv and "benchmarks.card.part" in sys.orig_argv:
    with open(sys.orig_argv[-1], "a") as cases:
        print('{"case": "before the end", "distance": 0.0}', file=cases)
    os._exit(134)
"""


def run(folder, at_start, *options):
    (folder / "sitecustomize.py").write_text(at_start)
    command = [sys.executable, "-m", "benchmarks.card", "--jobs=1", f"--out={folder}", *options]
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    code = subprocess.call(command, env=environment, cwd=Path(__file__).parents[1])
    results = json.loads((folder / "results.json").read_text())
    return code, results, (folder / "summary.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", [*card.CHECKS, "nvidia"])
def test_a_part_passes(name):
    """In this process, which has loaded torch already. The next test runs the remaining part."""
    if torch.cuda.is_available():
        pytest.skip("run `python -m benchmarks.card` itself")
    with backends.using("triton"):
        cases = list(part.cases_of(name, "cpu"))
    assert cases and [case for case in cases if "error" in case] == []


def test_a_process_that_dies_loses_nothing_else_and_none_needs_the_course(tmp_path):
    code, results, summary = run(tmp_path, ONLY_THE_CORE + A_BAD_CHECK, "--toy", "--only", "bags", "speed")
    assert [result["status"] for result in results.values()] == ["passed", "failed", "passed"], summary
    assert "2 of 3 parts passed" in summary and "SparseAdam, µs" in summary and "interpreter" in summary
    assert code == 1 and results["bags"]["cases"][0]["case"] == "before the end" and "status 134" in summary


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so_and_leaves_no_old_results(tmp_path):
    (tmp_path / "results.json").write_text('{"lookups": {"status": "passed"}}')
    code, results, summary = run(tmp_path, "")
    assert code == 1 and results["lookups"]["status"] == "not run" and "Pass --toy" in summary


def test_a_part_that_hangs_is_ended(tmp_path):
    assert card.run_part("lookups", True, tmp_path, deadline=0.0)["status"] == "out of time"


def test_a_step_that_does_nothing_fails_its_check():
    twins = checks.Twins("cpu", every_row=True)
    twins.use("Adam")
    twins.train(2, step=lambda: None)
    assert "1 from dense torch" in twins.verdict("idle")["error"]
