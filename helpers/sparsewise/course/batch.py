"""Execute the chapters with papermill. This is `make run`; see docs/course.md."""

import argparse
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import papermill
import torch
from nbformat import NotebookNode
from traitlets.config import Config

from sparsewise.course import interpreter, machine
from sparsewise.course.results import Results, recorded
from sparsewise.course.saving import tidy
from sparsewise.course.settings import check_parameters

KERNEL_CONFIG = {"KernelManager": {"transport_encryption": "auto"}}
SHORT_CELL_SECONDS = 300
LONG_CELL_SECONDS = 4 * 3600  # at size "full", or on the reader's own data


class Job(NamedTuple):
    place: str
    chapter: Path
    executed: Path
    parameters: dict[str, Any]


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    chapters: list[Path] = []
    try:
        chapters = select_chapters(options.notebooks, options.only)
        device = check_parameters(options.device, options.size, options.seed)
        parameters = _parameters(options, chapters)
        results = Results(options.out, machine.describe(device))
    except (ValueError, RuntimeError) as error:  # the second: the kernels that were asked for cannot run
        print(error, file=sys.stderr)
        _record_refusal(options.out, chapters, str(error))
        return 2

    jobs = []
    for number, chapter in enumerate(chapters, 1):
        own = {name: value for name, value in parameters.items() if takes(chapter, name)}
        results.set(chapter.stem, "unfinished", parameters=own)
        executed = options.out / chapter.name
        executed.unlink(missing_ok=True)  # an earlier run's copy must not pass for this one's
        # A refreshed chapter must keep its own parameters cell and gain no other cell.
        jobs.append(Job(f"{number}/{len(chapters)}", chapter, executed, {} if options.refresh else own))

    results.write()  # first, so that it tells the truth however the run ends
    try:
        for job, outcome in _run_all(jobs, options.jobs):
            results.set(job.chapter.stem, parameters=job.parameters, **outcome)
            results.write()
            print(f"      {job.chapter.stem} {outcome['status']} in {outcome['seconds']:.0f} s", flush=True)
            if "error" in outcome:
                print(f"      {outcome['error']}\n      See {job.executed}", flush=True)
            elif options.refresh:
                job.chapter.write_bytes(job.executed.read_bytes())
    except KeyboardInterrupt:
        print(f"\nStopped. {results.path} lists the unfinished chapters.", file=sys.stderr)
        return 130

    failed = [name for name in results.asked if results.entries[name]["status"] == "failed"]
    print(f"{len(jobs) - len(failed)} of {len(jobs)} chapters passed. Figures: {results.path}")
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


def _parameters(options: argparse.Namespace, chapters: list[Path]) -> dict[str, Any]:
    """What to give the chapters. Each gets those that its parameters cell names."""
    if options.jobs < 1:
        raise ValueError(f"--jobs is how many chapters run at once: 1 or more, not {options.jobs}.")
    common = {"device": options.device, "size": options.size, "seed": options.seed}
    data = find_data(options.data, options.called_from, chapters)
    if not data and (options.columns or options.lines):
        raise ValueError("COLUMNS and LINES describe the file that DATA names. Pass DATA too.")
    if options.refresh and (data or common != {"device": "auto", "size": "small", "seed": 0}):
        raise ValueError("Saved outputs come from each chapter's own parameters. Pass only ONLY.")
    if options.refresh and os.environ.get("TRITON_INTERPRET") == "1":
        raise ValueError("Saved outputs must not have the interpreter's sizes. Unset TRITON_INTERPRET.")
    graph = {"data": data, "columns": options.columns, "lines": options.lines}
    return {
        **common,
        **{name: text for name, text in graph.items() if text},
        "out": str(options.out.resolve()),
    }


def _record_refusal(out: Path, chapters: list[Path], reason: str) -> None:
    """Or the last run's results would pass for this one's."""
    results = Results(out, machine.describe(None))
    results.refusal = reason
    for chapter in chapters:
        results.set(chapter.stem, "refused", error=reason)
    results.write()


def _run_all(jobs: list[Job], at_once: int) -> Iterator[tuple[Job, dict[str, Any]]]:
    """Each job with its outcome, as they end. Threads would not do: papermill changes the working folder."""
    at_once = min(at_once, len(jobs))
    if at_once == 1:
        yield from map(_run, jobs)
        return
    threads = max(1, torch.get_num_threads() // at_once)
    with multiprocessing.Pool(at_once, _start_worker, (threads,)) as pool:
        yield from pool.imap_unordered(_run, jobs)


def _start_worker(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)  # the kernels share the cores
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the parent, which ends the pool


def _run(job: Job) -> tuple[Job, dict[str, Any]]:
    print(f"[{job.place}] {job.chapter.stem}", flush=True)
    return job, execute(job.chapter, job.executed, job.parameters)


def execute(
    chapter: Path,
    executed: Path,
    parameters: dict[str, Any],
    edit: Callable[[NotebookNode], None] | None = None,
) -> dict[str, Any]:
    """Run one chapter in a fresh kernel, after `edit`. Return its status, its time and what it recorded."""
    is_long = parameters.get("size") == "full" or "data" in parameters
    outcome: dict[str, Any] = {"status": "passed"}
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, chapter.name)
        try:
            notebook = nbformat.read(chapter, as_version=4)
            if os.environ.get("TRITON_INTERPRET") == "1":
                interpreter.shrink(notebook, chapter)
            if edit:
                edit(notebook)
            papermill.execute_notebook(
                notebook,
                output,
                parameters,
                kernel_name="python3",
                cwd=chapter.parent,
                execution_timeout=LONG_CELL_SECONDS if is_long else SHORT_CELL_SECONDS,
                progress_bar={"desc": "      cells", "leave": False, "disable": None},
                config=Config(KERNEL_CONFIG),
            )
        except papermill.PapermillExecutionError as error:
            outcome.update(status="failed", error=f"{error.ename}: {error.evalue}")
        except Exception as error:  # a dead kernel, a timeout or a broken file must not stop the others
            outcome.update(status="failed", error=f"{type(error).__name__}: {error}")
        if output.exists():
            notebook = nbformat.read(output, as_version=4)
            if record := recorded(notebook):
                outcome.update(record["machine"], figures=record["figures"])
            tidy(notebook)
            nbformat.write(notebook, executed)
    return {**outcome, "seconds": round(time.perf_counter() - started, 1)}


def select_chapters(folder: Path, only: str) -> list[Path]:
    """The chapters that `only` names by number or file name, in course order; all if it is empty."""
    chapters = sorted(folder.glob("[0-9][0-9]_*.ipynb"))
    if not chapters:
        raise ValueError(f"There are no chapters in {folder}. Run this from the repository's root.")
    chosen = set()
    for word in re.findall(r"[^\s,]+", only):
        named = {path for path in chapters if word.zfill(2) in (path.name[:2], path.stem, path.name)}
        if not named:
            numbers = ", ".join(path.name[:2] for path in chapters)
            raise ValueError(f"There is no chapter {word!r}. Choose from: {numbers}.")
        chosen |= named
    return sorted(chosen) or chapters


def find_data(text: str, called_from: Path, chapters: list[Path]) -> str:
    """The absolute path of the reader's data, since the chapters run in another folder."""
    if not text:
        return ""
    places = [base / os.path.expanduser(text) for base in (called_from, Path.cwd())]
    found = next((place for place in places if os.path.exists(place)), None)
    if found is None:
        raise ValueError(f"There is no file or folder at {str(places[0])!r}. Check the DATA path.")
    if not any(takes(chapter, "data") for chapter in chapters):
        raise ValueError("None of these chapters reads DATA. Chapter 12 does: use ONLY=12.")
    return str(found.resolve())


def takes(chapter: Path, parameter: str) -> bool:
    cells = nbformat.read(chapter, as_version=4).cells
    sources = (cell.source for cell in cells if "parameters" in cell.metadata.get("tags", []))
    return any(re.search(rf"(?m)^{parameter}\s*[:=]", source) for source in sources)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m sparsewise.course.batch", description=__doc__)
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")
    parser.add_argument("--size", default="small", help="small or full")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="chapter numbers, such as 05 or 02,03")
    parser.add_argument("--data", default="", help="a folder or an edge list for chapter 12")
    parser.add_argument("--columns", default="", help="what each column of --data holds, such as user,item,-")
    parser.add_argument("--lines", default="", help="the lines of --data that hold edges, such as 2-500")
    parser.add_argument("--called-from", type=Path, default=Path(), help="where a relative --data starts")
    parser.add_argument("--notebooks", type=Path, default=Path("notebooks"))
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--jobs", type=int, default=1, help="chapters at once; more than 1 blurs timings")
    parser.add_argument("--refresh", action="store_true", help="save the outputs into the chapters")
    return parser


if __name__ == "__main__":
    sys.exit(main())
