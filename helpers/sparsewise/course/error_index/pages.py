"""Write the list of errors into docs/errors.md, chapter 00 and the site's search."""

import json
from collections.abc import Iterable
from pathlib import Path

import nbformat

from . import AN_ERROR, PROBLEMS, SHORTEST_PART, Problem

INDEX, START = Path("docs/errors.md"), Path("notebooks/00_start_here.ipynb")


def titles(root: Path) -> dict[str, str]:
    """Each chapter's first heading, by the name of its file."""
    paths = sorted(root.glob("notebooks/[0-9][0-9]_*.ipynb"))
    return {p.stem: nbformat.read(p, 4).cells[0].source.splitlines()[0].removeprefix("# ") for p in paths}


def index_page(root: Path) -> str:
    parts = [
        "<!-- Written by python -m sparsewise.course.error_index -->",
        "# Index of errors",
        "Search this page for the start of your message. Or paste all of it, or a few words on what you see, into the\n"
        f"site's search or [chapter 00](../{START.as_posix()}). In a remedy, `table` is your lookup layer and\n"
        "`lr` your learning rate. [`sw.diagnose`](diagnose.md) examines your own loop.",
    ]
    named = titles(root)
    for name, title in named.items():
        if problems := [problem for problem in PROBLEMS if problem.chapters[0] == name]:
            parts.append(f"## {title}")
        for problem in problems:
            links = " and ".join(
                f"[chapter {c[:2]}](../notebooks/{c}.ipynb)" for c in problem.chapters if c in named
            )
            lines = [*map(_quoted, problem.errors), *filter(None, [problem.symptom])]
            parts += ["\n>\n".join(f"> {line}" for line in lines), f"{problem.advice} See {links}."]
    return "\n\n".join(parts) + "\n"


def start_cells(root: Path) -> dict[str, str]:
    """The text of chapter 00's cells, by their tags."""
    named = titles(root)

    def table(heading: str, lines: Iterable[tuple[str, Problem]]) -> str:
        rows = [
            f"| {line} | {', '.join(f'[{name[:2]}]({name}.ipynb)' for name in problem.chapters if name in named)} |"
            for line, problem in lines
        ]
        return "\n".join([f"| {heading} | chapter |", "|---|---|", *rows])

    symptoms = table("you see", ((problem.symptom, problem) for problem in PROBLEMS if problem.symptom))
    errors = table(
        "torch says", ((_quoted(line), problem) for problem in PROBLEMS for line in problem.errors)
    )
    lessons = [f"- [{title}]({name}.ipynb)" for name, title in named.items() if name != START.stem]
    return {
        "errors": f"{symptoms}\n\n<details><summary>All error messages</summary>\n\n{errors}\n\n</details>",
        "contents": "\n".join(lessons),
    }


def search_data(root: Path) -> str:
    """The JavaScript that docs/site/static/errors.js reads."""
    named = {name: title.replace("`", "") for name, title in titles(root).items()}
    problems = [
        {
            "errorPattern": problem.error_pattern,
            "symptomPattern": problem.symptom_pattern,
            "lines": problem.lines,
            "advice": problem.advice,
            "chapters": {name: named[name] for name in problem.chapters if name in named},
        }
        for problem in PROBLEMS
    ]
    index = {"problems": problems, "shortestPart": SHORTEST_PART, "anError": AN_ERROR}
    return f"const ERROR_INDEX = {json.dumps(index)};\n"


def write(root: Path) -> None:
    (root / INDEX).write_text(index_page(root), encoding="utf-8")
    notebook = nbformat.read(root / START, 4)
    for tag, text in start_cells(root).items():
        (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", []))
        cell.source = text
    nbformat.write(notebook, root / START)


def _quoted(line: str) -> str:
    return f"`` {line} ``" if "`" in line else f"`{line}`"
