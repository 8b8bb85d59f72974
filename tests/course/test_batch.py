import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import psutil
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from sparsewise.backends import backend_name
from sparsewise.course import batch
from sparsewise.course.saving import KERNELSPEC

ROOT = Path(__file__).parents[2]
AWKWARD_NAME = """my "graph's" $(HOME) $x `id` {0} \\n é #1; a=b.txt"""
BATCH = [sys.executable, "-m", "sparsewise.course.batch"]
START = "from sparsewise import course\nrun = course.start('x', device, size, seed)\n"


def write_chapter(folder, name, source, parameters=""):
    defaults = f'device = "auto"\nsize = "small"\nseed = 0\n{parameters}'
    cells = [new_code_cell(defaults, metadata={"tags": ["parameters"]}), new_code_cell(source)]
    (folder / "notebooks").mkdir(exist_ok=True)
    path = folder / "notebooks" / f"{name}.ipynb"
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": KERNELSPEC}), path)
    return path


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(batch.TEST_VARIABLE, "0")  # restored afterwards, whatever `main` sets
    return tmp_path


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_run_goes_on_after_failures_and_passes_data_as_text(tmp_path):
    project, elsewhere = tmp_path / "my project", tmp_path / "elsewhere"
    (project / ".venv/bin").mkdir(parents=True)
    elsewhere.mkdir()
    (elsewhere / AWKWARD_NAME).write_text("1 2")
    shutil.copy(ROOT / "Makefile", project)
    (project / ".venv/bin/python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (project / ".venv/bin/python").chmod(0o755)
    write_chapter(project, "01_raises", "raise KeyError('lost')")
    write_chapter(project, "02_dies", "import os; os._exit(1)")
    write_chapter(project, "03_not_asked_for", "")
    source = START + "run.record(text=open(data).read(), seed=seed); open(out + '/vectors', 'w').close()"
    write_chapter(project, "12_reads", source, 'data = ""\nout = "."')

    command = ["make", "-C", project, "--assume-old=.venv/.installed", "run", "ONLY=1,02 12", "SEED=7"]
    made = subprocess.run(
        [*command, f"DATA={AWKWARD_NAME}"],
        cwd=elsewhere,
        env={**os.environ, "PWD": str(elsewhere), "MAKEFLAGS": ""},
        capture_output=True,
        text=True,
    )

    assert made.returncode != 0 and "Failed: 01_raises, 02_dies" in made.stderr, made.stderr
    assert "[3/3] 12_reads" in made.stdout
    results = json.loads((project / "out/results.json").read_text())
    raises, dies, reads = results["chapters"].values()
    assert results["finished"] is True
    assert (raises["status"], raises["error"]) == ("failed", "KeyError: 'lost'")
    assert "DeadKernelError" in dies["error"]
    assert (reads["status"], reads["figures"]) == ("passed", {"text": "1 2", "seed": 7})
    assert raises["backend"] == reads["backend"] == backend_name(reads["device"])
    assert reads["device"] in ("cpu", "cuda") and "torch" in reads["versions"]
    assert len(list(project.glob("out/*.ipynb"))) == 3 and (project / "out/vectors").exists()


def test_refresh_saves_a_passing_chapter_and_keeps_a_hanging_one(project, monkeypatch):
    monkeypatch.setattr(batch, "SHORT_CELL_SECONDS", 3)
    hangs = write_chapter(project, "01_hangs", "import time; time.sleep(600)")
    passes = write_chapter(project, "02_passes", "print(size)")
    before = hangs.read_bytes()
    assert batch.main(["--refresh"]) == 1
    assert hangs.read_bytes() == before
    saved = nbformat.read(passes, as_version=4)
    assert [cell.outputs and cell.outputs[0].text for cell in saved.cells] == [[], "small\n"]
    assert "papermill" not in passes.read_text()


def test_chapters_run_side_by_side_and_keep_their_own_records(project):
    meet = """
import json, os, time
open("{0}", "w").close()
while not os.path.exists("{1}"):
    time.sleep(0.05)
json.dump({{"figures": {{"name": "{0}"}}}}, open(os.environ["SPARSEWISE_RECORD"], "w"))
"""
    write_chapter(project, "01_waits", meet.format("one", "two"))
    write_chapter(project, "02_waits", meet.format("two", "one"))
    subprocess.run([*BATCH, "--jobs=2"], check=True, timeout=200)
    entries = json.loads((project / "out/results.json").read_text())["chapters"]
    assert [entry["figures"]["name"] for entry in entries.values()] == ["one", "two"]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
@pytest.mark.parametrize(("stop", "jobs"), [("SIGINT", 1), ("SIGINT", 2), ("SIGKILL", 1)])
def test_a_stopped_run_says_so_and_leaves_no_kernel(project, stop, jobs):
    write_chapter(project, "01_passes", "")
    write_chapter(project, "02_hangs", "import os, time; os.mkdir(f'pid{os.getpid()}'); time.sleep(600)")
    results, stale = project / "out/results.json", project / "out/02_hangs.ipynb"
    stale.parent.mkdir()
    stale.write_text("from an earlier run")
    command = [*BATCH, f"--jobs={jobs}"]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True) as runner:
        try:
            wait_for(lambda: list(project.glob("notebooks/pid*")) and '"passed"' in results.read_text())
            kernel = psutil.Process(int(next(project.glob("notebooks/pid*")).name[3:]))
        finally:
            os.killpg(runner.pid, getattr(signal, stop))
        said = runner.communicate(timeout=120)[1]
    saved = json.loads(results.read_text())
    assert saved["finished"] is False and not stale.exists()
    assert [entry["status"] for entry in saved["chapters"].values()] == ["passed", "unfinished"]
    assert runner.returncode != 0 and ("Stopped." in said) == (stop == "SIGINT")
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_for(lambda: kernel.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--device=tpu"], "Unknown device 'tpu'"),
        (["--size=huge"], "Unknown size 'huge'"),
        (["--only=13"], "There is no chapter '13'. Choose from: 01, 12."),
        (["--data=missing.txt"], "There is no file or folder at"),
        (["--data=.", "--only=01"], "use ONLY=12"),
        (["--refresh", "--size=full"], "each chapter's own parameters"),
        (["--jobs=0"], "1 or more, not 0"),
        (["--notebooks=nowhere"], "There are no chapters"),
    ],
)
def test_bad_values_are_refused_before_anything_runs(project, capsys, arguments, words):
    write_chapter(project, "01_first", "")
    write_chapter(project, "12_reads", "", 'data = ""')
    assert batch.main(arguments) == 2
    assert words in capsys.readouterr().err
    assert not (project / "out").exists()
