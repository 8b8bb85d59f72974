"""Make an executed notebook fit to keep: readable without a kernel, and the same on any machine."""

import re

import nbformat
from nbformat import NotebookNode

from sparsewise.course.hosted import install_cell
from sparsewise.course.settings import RECORD_MIME
from sparsewise.course.sliders import drop_live_parts
from sparsewise.course.tracebacks import shorten_paths

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
FOLDED = {"install", "solution", "answer"}  # an `answer` cell checks the folded answer to a slider's goal
KERNELSPEC = {"name": "python3", "display_name": "Python 3 (ipykernel)", "language": "python"}


def tidy(notebook: NotebookNode) -> None:
    """Drop timestamps, widget state and local paths, fill the `install` cell, and fold some cells."""
    language = {"name": "python", "pygments_lexer": "ipython3"}
    notebook.metadata = nbformat.from_dict({"kernelspec": KERNELSPEC, "language_info": language})
    for cell in notebook.cells:
        tags = [tag for tag in cell.metadata.get("tags", []) if tag != "hide-input"]
        metadata: dict[str, object] = {"tags": tags} if tags else {}
        if FOLDED & set(tags):  # the site folds by the tag, JupyterLab by `source_hidden`
            metadata = {"tags": [*tags, "hide-input"], "jupyter": {"source_hidden": True}}
        if "install" in tags:
            cell.source = install_cell()
            metadata["mystnb"] = {
                "code_prompt_show": "Show the set-up for Colab",
                "code_prompt_hide": "Hide it",
            }
        cell.metadata = nbformat.from_dict(metadata)
        if cell.cell_type == "code":
            cell.outputs = _tidy_outputs(cell.outputs)


def _tidy_outputs(outputs: list[NotebookNode]) -> list[NotebookNode]:
    kept: list[NotebookNode] = []
    for output in outputs:
        data = output.get("data", {})
        if data.pop(WIDGET_VIEW, None) and "text/html" not in data:
            continue  # sliders or a progress bar: nothing is left of them without their kernel
        if RECORD_MIME in data:
            continue  # it names the machine and the day
        drop_live_parts(data)
        if output.output_type == "stream" and kept and kept[-1].get("name") == output.name:
            kept[-1].text += output.text
        else:
            kept.append(output)
    for output in kept:
        if output.output_type == "stream":
            last_state_of_each_line = re.sub(r"(?m)^.*\r(?=[^\n])", "", output.text)
            output.text = shorten_paths(last_state_of_each_line)
        for kind in {"text/plain", "text/html", "text/markdown"} & output.get("data", {}).keys():
            output.data[kind] = shorten_paths(output.data[kind])
    return kept
