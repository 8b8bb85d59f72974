import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import nbformat
import papermill
import psutil
import pytest
import torch
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from nbformat.v4 import new_code_cell, new_notebook

from sparsewise.backends import backend_name
from sparsewise.course import batch, machine
from sparsewise.course import results as results_file
from sparsewise.course.saving import KERNELSPEC
from sparsewise.course.settings import RECORD_MIME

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
    source = START + "run.record(text=open(data).read(), seed=seed, given=[columns, lines])"
    source += "; open(out + '/vectors', 'w').close()"
    write_chapter(project, "12_reads", source, 'data = ""\ncolumns = ""\nlines = ""\nout = "."')

    command = ["make", "-C", project, "--assume-old=.venv/.installed", "run", "ONLY=1,02 12", "SEED=7"]
    made = subprocess.run(
        [*command, f"DATA={AWKWARD_NAME}", f"COLUMNS=-,{AWKWARD_NAME}"],
        cwd=elsewhere,
        env={**os.environ, "PWD": str(elsewhere), "MAKEFLAGS": "", "LINES": "24"},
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
    assert reads["status"] == "passed"
    assert reads["figures"] == {"text": "1 2", "seed": 7, "given": [f"-,{AWKWARD_NAME}", ""]}
    assert raises["backend"] == reads["backend"] == backend_name(reads["device"])
    assert reads["device"] in ("cpu", "cuda") and "torch" in reads["versions"]
    assert len(list(project.glob("out/*.ipynb"))) == 3 and (project / "out/vectors").exists()
    assert RECORD_MIME not in (project / "out/12_reads.ipynb").read_text()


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


def test_chapters_run_side_by_side(project):
    meet = "import os, time\nopen({!r}, 'w').close()\nwhile not os.path.exists({!r}): time.sleep(0.05)"
    write_chapter(project, "01_waits", meet.format("one", "two"))
    write_chapter(project, "02_waits", meet.format("two", "one"))
    assert subprocess.run([*BATCH, "--jobs=2"], timeout=200).returncode == 0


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
        (["--columns=user,item"], "Pass DATA too"),
        (["--jobs=0"], "1 or more, not 0"),
        (["--notebooks=nowhere"], "There are no chapters"),
    ],
)
def test_bad_values_are_refused_before_anything_runs(project, capsys, arguments, words):
    write_chapter(project, "01_first", "")
    write_chapter(project, "12_reads", "", 'data = ""')
    assert batch.main(arguments) == 2
    assert words in capsys.readouterr().err
    results = json.loads((project / "out/results.json").read_text())
    assert results["finished"] is False and words in results["refused"]
    assert "Refused" in (project / "out/summary.md").read_text()
    assert not list(project.glob("out/*.ipynb"))


def test_later_runs_neither_lose_an_entry_nor_pass_it_off_as_their_own(project, monkeypatch):
    write_chapter(project, "01_first", "")
    write_chapter(project, "02_second", "")

    def run(commit, *arguments):
        monkeypatch.setattr(machine, "_commit", lambda: commit)
        batch.main(list(arguments))
        return json.loads((project / "out/results.json").read_text()), (
            project / "out/summary.md"
        ).read_text()

    run("old")
    results, summary = run("new", "--only=02")
    first, second = results["chapters"].values()
    assert (first["status"], first["commit"], second["commit"]) == ("passed", "old", "new")
    assert results["finished"] and results["asked"] == ["02_second"] and "earlier" not in second
    this_run, earlier = summary.split("From earlier runs")
    assert "1 of 1 chapters passed" in this_run and "01_first" not in this_run and "01_first" in earlier

    for _ in range(2):
        results, summary = run("newer", "--only=02", "--size=huge")
    assert results["chapters"]["01_first"] == first and not results["finished"]
    refused = results["chapters"]["02_second"]
    assert (refused["status"], refused["figures"], refused["earlier"]) == ("refused", {}, second)


def test_a_gpu_run_names_its_card_driver_and_triton(project, monkeypatch):
    smi = project / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho 570.86.15; echo 570.86.15\n")  # a line for each card
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(machine, "_first_line", machine._first_line.__wrapped__)
    monkeypatch.setattr(machine, "backend_name", lambda device: "triton")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    kept = results_file.Results(project, machine.describe(torch.device("cuda")))
    kept.set("12_reads", "failed", error="GraphError: 'a|b'\n<img src=x> [link](x)")
    kept.write()

    results, summary = json.loads(kept.path.read_text()), (project / "summary.md").read_text()
    assert datetime.fromisoformat(results["date"]).tzinfo is not None
    if (ROOT / ".git").exists():
        head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True)
        assert head.startswith(results["commit"].removesuffix("-dirty"))
    page = BeautifulSoup(MarkdownIt().enable("table").render(summary), "html.parser")
    cells = [cell.text for cell in page.select("td")]
    assert {"Tesla T4", "570.86.15", results["date"], results["versions"].get("triton", "–")} <= set(cells)
    assert cells[-1] == "GraphError: 'a|b' <img src=x> [link](x)" and not page.select("img, a")


def test_plain_papermill_records_the_figures_even_if_a_later_cell_fails(project):
    chapter = write_chapter(project, "05_fails", START + "run.record(auc=0.5)\nrun.record(rows=3)\n1 / 0")
    with pytest.raises(papermill.PapermillExecutionError):
        papermill.execute_notebook(chapter, "done.ipynb", {"seed": 3}, progress_bar=False)
    assert results_file.main(["done.ipynb"]) == 0
    (entry,) = json.loads((project / "out/results.json").read_text())["chapters"].values()
    assert (entry["figures"], entry["parameters"]) == ({"auc": 0.5, "rows": 3}, {"seed": 3})
    assert (entry["status"], entry["error"]) == ("failed", "ZeroDivisionError: division by zero")
    assert (entry["backend"], entry["versions"]["torch"]) == (
        backend_name(entry["device"]),
        torch.__version__,
    )
