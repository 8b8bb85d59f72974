"""Put working sliders in place of each chapter's still figure. sparsewise.course.frames draws their frames."""

import json
import shutil
from html import escape
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_output
from sphinx.application import Sphinx

from sparsewise.course import frames
from sparsewise.course.sliders import WAKE_UP

NOTE_START = WAKE_UP.partition(":")[0]


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_config_value("frames_cache", str(frames.CACHE), "env")
    app.add_js_file("sliders.js")
    app.connect("source-read", add_sliders)
    return {"parallel_read_safe": True}


def add_sliders(app: Sphinx, page: str, source: list[str]) -> None:
    """A chapter without current frames keeps its still figure."""
    if not page.startswith("notebooks/"):
        return
    name, notebook = Path(page).name, nbformat.reads(source[0], as_version=4)
    folder = frames.folder_for(name, notebook, Path(app.srcdir, app.config.frames_cache))
    if not folder.exists():
        return
    address = f"_frames/{name}/{folder.name}"  # a new key is a new address, so no browser shows an old frame
    shutil.copytree(folder, app.outdir / address, dirs_exist_ok=True)
    index = json.loads((folder / frames.INDEX).read_text(encoding="utf-8"))
    for number, (cell, sliders) in enumerate(zip(frames.slider_cells(notebook), index, strict=True)):
        html = _figure(f"../{address}/{number}-", sliders)
        _replace_still(cell, html, name)
    source[0] = nbformat.writes(notebook)


def _replace_still(cell: NotebookNode, html: str, chapter: str) -> None:
    """The still is a note, with a picture below it."""
    texts = [output.get("data", {}).get("text/plain", "") for output in cell.outputs]
    note = next((place for place, text in enumerate(texts) if text.startswith(NOTE_START)), None)
    if note is None:
        raise ValueError(f"{chapter} was saved without its sliders' figure. Run `make refresh`.")
    cell.outputs[note : note + 2] = [new_output("display_data", {"text/html": html})]


def _figure(prefix: str, sliders: list[dict[str, Any]]) -> str:
    frame = 0
    for slider in sliders:
        frame = frame * len(slider["values"]) + slider["start"]
    controls = "".join(map(_control, sliders))
    picture = f'<img src="{escape(prefix)}{frame}.png" alt="The figure at these settings">'
    return f'<div class="sliders" data-frames="{escape(prefix)}">{controls}{picture}</div>'


def _control(slider: dict[str, Any]) -> str:
    """Disabled until sliders.js has run."""
    label, values, start = escape(slider["label"]), slider["values"], slider["start"]
    return (
        f'<label><span>{label}</span><input type="range" disabled aria-label="{label}" min="0" '
        f'max="{len(values) - 1}" value="{start}" data-values="{escape(json.dumps(values))}">'
        f"<output>{escape(values[start])}</output></label>"
    )
