"""out/results.json and out/summary.md. See docs/course.md.

`python -m sparsewise.course.results out/*.ipynb` adds chapters that plain papermill has run.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from sparsewise.course.settings import RECORD_MIME
from sparsewise.course.summary import summarize

Entry = dict[str, Any]
NO_RESULT = ("unfinished", "refused")


class Results:
    """The latest entry for each chapter. Each says when and where it ran, so one run may add to another's."""

    def __init__(self, folder: Path, machine: Entry) -> None:
        self.path = folder / "results.json"
        self.machine = machine
        self.asked: list[str] = []
        self.refusal: str | None = None
        try:
            self.entries: dict[str, Entry] = json.loads(self.path.read_text(encoding="utf-8"))["chapters"]
        except (FileNotFoundError, ValueError, KeyError):
            self.entries = {}

    def set(self, chapter: str, status: str, **facts: Any) -> None:
        """Replace a chapter's entry. Until there is a new result, the last one is kept under `earlier`."""
        entry = {"status": status, "seconds": 0.0, "figures": {}, **self.machine, **facts}
        old = self.entries.get(chapter, {})
        earlier = old.get("earlier") if old.get("status") in NO_RESULT else old
        if status in NO_RESULT and earlier:
            entry["earlier"] = earlier
        self.entries[chapter] = entry
        if chapter not in self.asked:
            self.asked.append(chapter)

    def write(self) -> None:
        has_gaps = any(self.entries[chapter]["status"] in NO_RESULT for chapter in self.asked)
        results = {
            "finished": not (self.refusal or has_gaps),
            **({"refused": self.refusal} if self.refusal else {}),
            **self.machine,
            "asked": self.asked,
            "chapters": dict(sorted(self.entries.items())),
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        _replace(self.path, json.dumps(results, indent=2) + "\n")
        _replace(self.path.with_name("summary.md"), summarize(results))


def _replace(path: Path, text: str) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def recorded(notebook: NotebookNode) -> Entry:
    """What `Run.record` left in an executed notebook: `chapter`, `machine` and `figures`, or nothing."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    records = [output.data[RECORD_MIME] for output in outputs if RECORD_MIME in output.get("data", {})]
    return records[-1] if records else {}


def _outcome(notebook: NotebookNode) -> Entry:
    """How papermill's run of a notebook ended."""
    run = notebook.metadata.papermill
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    errors = [f"{output.ename}: {output.evalue}" for output in outputs if output.output_type == "error"]
    outcome = {"parameters": run.parameters, "seconds": round(run.duration or 0.0, 1)}
    if errors:
        return {**outcome, "status": "failed", "error": errors[0]}
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    ran_all = all(cell.metadata.papermill.status == "completed" for cell in code)
    return {**outcome, "status": "passed" if ran_all else "unfinished"}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m sparsewise.course.results", description=__doc__)
    parser.add_argument("executed", type=Path, nargs="+", help="notebooks that papermill wrote")
    parser.add_argument("--out", type=Path, default=Path("out"))
    options = parser.parse_args(arguments)
    results = Results(options.out, {})
    for path in options.executed:
        try:
            notebook = nbformat.read(path, as_version=4)
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {path} as a notebook: {error}")
        record = recorded(notebook)
        if not record or "papermill" not in notebook.metadata:
            parser.error(f"{path} holds no figures. Name what plain papermill wrote for a chapter.")
        results.machine = record["machine"]
        results.set(record["chapter"], **_outcome(notebook), figures=record["figures"])
    results.write()
    print(f"Figures: {results.path}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
