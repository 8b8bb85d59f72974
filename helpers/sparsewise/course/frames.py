"""Draw every setting of the chapters' sliders ahead, for the static site. `make site` runs this first.

A chapter's frames lie in CACHE/chapter/key/, where the key changes with anything that they depend on.
"""

import argparse
import base64
import hashlib
import json
import os
import shutil
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode
from traitlets.config import Config

from sparsewise.course.batch import KERNEL_CONFIG, select_chapters
from sparsewise.course.sliders import FRAMES_MIME, FRAMES_VARIABLE

CACHE = Path("build/frames")
INDEX = "sliders.json"
CELL_SECONDS = 1800


def slider_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code" and "course.explore(" in cell.source]


def folder_for(name: str, notebook: NotebookNode, cache_folder: Path) -> Path:
    """Where this version of a chapter has its frames. Prose, and code below the last slider, do not count."""
    code = [cell.source for cell in _needed_cells(notebook)]
    key = hashlib.sha256(json.dumps([code, _library_key()]).encode()).hexdigest()[:16]
    return cache_folder / name / key


def draw_ahead(chapter: Path, cache_folder: Path) -> bool:
    """Run the chapter as far as its last slider and keep the frames. Return False if there was no need."""
    notebook = nbformat.read(chapter, as_version=4)
    folder = folder_for(chapter.stem, notebook, cache_folder)
    if folder.exists() or not slider_cells(notebook):
        return False
    print(f"Drawing the sliders of {chapter.stem}", flush=True)
    notebook.cells = _needed_cells(notebook)
    client = NotebookClient(
        notebook, timeout=CELL_SECONDS, kernel_name="python3", config=Config(KERNEL_CONFIG)
    )
    client.execute(cwd=str(chapter.parent), env={**os.environ, FRAMES_VARIABLE: "1"})

    shutil.rmtree(folder.parent, ignore_errors=True)
    folder.parent.mkdir(parents=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))  # a stopped run must leave no half-filled folder
    index = [_save_frames(cell, draft, number) for number, cell in enumerate(slider_cells(notebook))]
    (draft / INDEX).write_text(json.dumps(index), encoding="utf-8")
    draft.chmod(0o755)
    draft.rename(folder)
    return True


def _save_frames(cell: NotebookNode, folder: Path, number: int) -> list[dict[str, object]]:
    """Write the cell's frames as NUMBER-0.png and so on, and return its sliders."""
    drawn = [output.data[FRAMES_MIME] for output in cell.outputs if FRAMES_MIME in output.get("data", {})]
    if len(drawn) != 1:
        raise ValueError(f"A cell must call course.explore once, and this one did {len(drawn)} times.")
    for setting, png in enumerate(drawn[0]["frames"]):
        (folder / f"{number}-{setting}.png").write_bytes(base64.b64decode(png))
    return drawn[0]["sliders"]


def _needed_cells(notebook: NotebookNode) -> list[NotebookNode]:
    with_sliders = slider_cells(notebook)
    end = notebook.cells.index(with_sliders[-1]) + 1 if with_sliders else 0
    return [cell for cell in notebook.cells[:end] if cell.cell_type == "code"]


@cache
def _library_key() -> list[str]:
    """The package's source, and the versions of what computes and draws."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return [digest.hexdigest(), *map(version, ("torch", "numpy", "matplotlib"))]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m sparsewise.course.frames", description=__doc__)
    parser.add_argument("--only", default="", help="chapter numbers, such as 05 or 02,03")
    parser.add_argument("--notebooks", type=Path, default=Path("notebooks"))
    parser.add_argument("--cache", type=Path, default=CACHE)
    options = parser.parse_args(arguments)
    try:
        for chapter in select_chapters(options.notebooks, options.only):
            draw_ahead(chapter, options.cache)
    except (ValueError, CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
