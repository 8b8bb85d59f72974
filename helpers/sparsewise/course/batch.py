"""Execute the chapters with papermill. This is `make run`; see docs/course.md."""

import argparse
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import papermill
import torch
from traitlets.config import Config

from sparsewise.backends import backend_name
from sparsewise.course import interpreter, sections
from sparsewise.course.saving import tidy
from sparsewise.course.settings import RECORD_VARIABLE, check_parameters, hardware, versions
from sparsewise.course.sliders import TEST_VARIABLE

SHORT_CELL_SECONDS = 300
LONG_CELL_SECONDS = 4 * 3600  # at size "full", or on the reader's own data


class Job(NamedTuple):
    place: str
    chapter: Path
    executed: Path
    parameters: dict[str, Any]
    rerun: bool


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        device = check_parameters(options.device, options.size, options.seed)
        chapters = select_chapters(options.notebooks, options.only)
        data = find_data(options.data, options.called_from, chapters)
        if options.jobs < 1:
            raise ValueError(f"--jobs is how many chapters run at once: 1 or more, not {options.jobs}.")
        if options.refresh and (data or (options.device, options.size, options.seed) != ("auto", "small", 0)):
            raise ValueError("Saved outputs come from each chapter's own parameters. Pass only ONLY.")
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2

    os.environ[TEST_VARIABLE] = "1" if options.test_sliders else "0"
    options.out.mkdir(parents=True, exist_ok=True)
    machine = {
        "device": str(device),
        "hardware": hardware(device),
        "backend": backend_name(device),
        "versions": versions(),
    }
    entries: dict[str, dict[str, Any]] = {}
    jobs = []
    for number, chapter in enumerate(chapters, 1):
        parameters = {"device": options.device, "size": options.size, "seed": options.seed}
        paths = {"data": data, "out": str(options.out.resolve())}
        parameters |= {name: path for name, path in paths.items() if path and takes(chapter, name)}
        entries[chapter.stem] = {**machine, "parameters": parameters, **_outcome("unfinished")}
        executed = options.out / chapter.name
        executed.unlink(missing_ok=True)  # an earlier run's copy must not pass for this one's
        # A refreshed chapter must keep its own parameters cell and gain no other cell.
        injected, rerun = ({}, False) if options.refresh else (parameters, options.test_sliders)
        jobs.append(Job(f"{number}/{len(chapters)}", chapter, executed, injected, rerun))

    # Written first, so that it tells the truth however the run ends.
    results_path = options.out / "results.json"
    _write_results(results_path, entries)
    try:
        for job, outcome in _run_all(jobs, options.jobs):
            entries[job.chapter.stem] |= outcome
            _write_results(results_path, entries)
            print(f"      {job.chapter.stem} {outcome['status']} in {outcome['seconds']:.0f} s", flush=True)
            if "error" in outcome:
                print(f"      {outcome['error']}\n      See {job.executed}", flush=True)
            elif options.refresh:
                job.chapter.write_bytes(job.executed.read_bytes())
    except KeyboardInterrupt:
        print(f"\nStopped. {results_path} lists the unfinished chapters.", file=sys.stderr)
        return 130

    failed = [name for name, entry in entries.items() if entry["status"] == "failed"]
    print(f"{len(entries) - len(failed)} of {len(entries)} chapters passed. Figures: {results_path}")
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


def _write_results(path: Path, entries: dict[str, dict[str, Any]]) -> None:
    finished = all(entry["status"] != "unfinished" for entry in entries.values())
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps({"finished": finished, "chapters": entries}, indent=2) + "\n", "utf-8")
    draft.replace(path)


def _outcome(status: str) -> dict[str, Any]:
    return {"status": status, "seconds": 0.0, "figures": {}}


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
    return job, execute(job.chapter, job.executed, job.parameters, job.rerun)


def execute(chapter: Path, executed: Path, parameters: dict[str, Any], rerun: bool = False) -> dict[str, Any]:
    """Run one chapter in a fresh kernel. Return its status, its time and whatever it recorded."""
    is_long = parameters.get("size") == "full" or "data" in parameters
    outcome = _outcome("passed")
    started = time.perf_counter()
    executed.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        record, output = Path(folder, "record.json"), Path(folder, chapter.name)
        os.environ[RECORD_VARIABLE] = str(record)
        try:
            notebook = nbformat.read(chapter, as_version=4)
            if os.environ.get("TRITON_INTERPRET") == "1":
                interpreter.shrink(notebook, chapter)
            papermill.execute_notebook(
                sections.with_reruns(notebook) if rerun else notebook,
                output,
                parameters,
                kernel_name="python3",
                cwd=chapter.parent,
                execution_timeout=LONG_CELL_SECONDS if is_long else SHORT_CELL_SECONDS,
                progress_bar={"desc": "      cells", "leave": False, "disable": None},
                config=Config({"KernelManager": {"transport_encryption": "auto"}}),
            )
        except papermill.PapermillExecutionError as error:
            outcome.update(status="failed", error=f"{error.ename}: {error.evalue}")
        except Exception as error:  # a dead kernel, a timeout or a broken file must not stop the others
            outcome.update(status="failed", error=f"{type(error).__name__}: {error}")
        finally:
            del os.environ[RECORD_VARIABLE]
        if record.exists():
            outcome.update(json.loads(record.read_text(encoding="utf-8")))
        if output.exists():
            notebook = nbformat.read(output, as_version=4)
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
    parser.add_argument("--called-from", type=Path, default=Path(), help="where a relative --data starts")
    parser.add_argument("--notebooks", type=Path, default=Path("notebooks"))
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--jobs", type=int, default=1, help="chapters at once; more than 1 blurs timings")
    parser.add_argument(
        "--test-sliders", action="store_true", help="also try slider ends, and rerun sections"
    )
    parser.add_argument("--refresh", action="store_true", help="save the outputs into the chapters")
    return parser


if __name__ == "__main__":
    sys.exit(main())
