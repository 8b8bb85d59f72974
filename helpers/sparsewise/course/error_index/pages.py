"""Write the list of errors into docs/errors.md, chapter 00 and the site's search."""

import json
from pathlib import Path

import nbformat

from . import PROBLEMS, SHORTEST_PART
from .problems import SILENT

INDEX, START = Path("docs/errors.md"), Path("notebooks/00_start_here.ipynb")


def titles(root: Path) -> dict[str, str]:
    """Each chapter's first heading, by the name of its file."""
    paths = sorted(root.glob("notebooks/[0-9][0-9]_*.ipynb"))
    return {p.stem: nbformat.read(p, 4).cells[0].source.splitlines()[0].removeprefix("# ") for p in paths}


def index_page(root: Path) -> str:
    parts = [
        "<!-- Written by python -m sparsewise.course.error_index -->",
        "# Index of errors",
        "Search this page for the start of your message, or paste all of it into the site's search or\n"
        f"[chapter 00](../{START.as_posix()}).",
    ]
    for name, title in titles(root).items():
        if problems := [problem for problem in PROBLEMS if problem.chapters[0] == name]:
            parts.append(f"## {title}")
        for problem in problems:
            links = " and ".join(f"[chapter {c[:2]}](../notebooks/{c}.ipynb)" for c in problem.chapters)
            parts += [
                "\n>\n".join(f"> {_quote(line)}" for line in problem.lines),
                f"{problem.advice} See {links}.",
            ]
    return "\n\n".join(parts) + "\n"


def start_cells(root: Path) -> dict[str, str]:
    """The text of chapter 00's cells, by their tags."""

    def table(lines: slice) -> str:
        rows = [
            f"| {_quote(line)} | {', '.join(f'[{name[:2]}]({name}.ipynb)' for name in problem.chapters)} |"
            for problem in PROBLEMS
            for line in problem.lines[lines]
        ]
        return "\n".join(["| you see | chapter |", "|---|---|", *rows])

    others = f"<details><summary>Other wordings: on a CPU, or in an older torch</summary>\n\n{table(slice(1, None))}"
    lessons = [f"- [{title}]({name}.ipynb)" for name, title in titles(root).items() if name != START.stem]
    return {"errors": f"{table(slice(1))}\n\n{others}\n\n</details>", "contents": "\n".join(lessons)}


def search_data(root: Path) -> str:
    """The JavaScript that docs/site/static/errors.js reads."""
    named = {name: title.replace("`", "") for name, title in titles(root).items()}
    problems = [
        {
            "regex": p.regex,
            "lines": p.lines,
            "advice": p.advice,
            "chapters": {c: named[c] for c in p.chapters},
        }
        for p in PROBLEMS
    ]
    return f"const ERROR_INDEX = {json.dumps({'problems': problems, 'shortestPart': SHORTEST_PART})};\n"


def write(root: Path) -> None:
    (root / INDEX).write_text(index_page(root), encoding="utf-8")
    notebook = nbformat.read(root / START, 4)
    for tag, text in start_cells(root).items():
        (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", []))
        cell.source = text
    nbformat.write(notebook, root / START)


def _quote(line: str) -> str:
    return line if line.startswith(SILENT) else f"`{line}`"
