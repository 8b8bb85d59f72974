"""Sphinx settings for `make site`. The source folder is the repository, so its relative links work as they are."""

import re
import sys
from pathlib import Path
from typing import Any

import nbformat
from docutils import nodes
from sphinx.application import Sphinx

from sparsewise.course.error_index.pages import search_data

ROOT = Path(__file__).parents[2]
sys.path.append(str(Path(__file__).parent))
GUIDES = [
    "errors",
    "course",
    "api",
    "gpu",
    "match-dense",
    "checkpoints",
    "compare",
    "diagnose",
    "trainers",
    "distributed",
    "serving",
]

project = "sparsewise"
extensions = ["myst_nb", "slider_pages"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "notebooks/*.ipynb"]
exclude_patterns = [".*", "**/.ipynb_checkpoints", "build", "out", "site"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
nb_execution_mode = "off"
nb_code_prompt_show = "Show the solution"
nb_code_prompt_hide = "Hide the solution"
nb_merge_streams = True
nb_render_markdown_format = "myst"
smartquotes = False  # an error message must be found by the characters that the reader pastes

html_theme = "furo"
html_title = project
html_static_path = ["static"]
html_css_files = ["course.css"]
html_js_files = ["error-index.js", "errors.js"]
html_additional_pages = {"index": "redirect.html"}
templates_path = ["templates"]
html_copy_source = False
html_show_copyright = False
html_use_index = False


def add_menu(app: Sphinx, page: str, source: list[str]) -> None:
    """Append the menu to the README, which must stay plain Markdown for GitHub and PyPI."""
    if page != root_doc:
        return
    chapters = sorted(f"notebooks/{path.stem}" for path in app.srcdir.glob("notebooks/*.ipynb"))
    pages = {path.stem for path in app.srcdir.glob("docs/*.md")}
    guides = [name for name in GUIDES if name in pages] + sorted(pages - set(GUIDES))
    manual = [f"docs/{name}" for name in guides] + [path.stem for path in app.srcdir.glob("CHANGELOG.md")]
    for caption, entries in {"Course": chapters, "Manual": manual}.items():
        source[0] += "\n".join(
            ["\n\n```{toctree}", ":hidden:", f":caption: {caption}", "", *entries, "```\n"]
        )


def drop_answer_checks(_app: Sphinx, page: str, source: list[str]) -> None:
    """They only assert what the folded answer says, and would pass for an exercise's solution."""
    if page.startswith("notebooks/"):
        notebook = nbformat.reads(source[0], as_version=4)
        notebook.cells = [cell for cell in notebook.cells if "answer" not in cell.metadata.get("tags", [])]
        source[0] = nbformat.writes(notebook)


def mark_columns(_app: Sphinx, page: nodes.document) -> None:
    """Printed text that is aligned in columns must not wrap on a phone."""
    for block in page.findall(nodes.literal_block):
        if "stream" in block["classes"] and re.search(r"\S {3,}\S", block.astext()):
            block["classes"].append("columns")


def mark_indents(_app: Sphinx, _page: str, _template: str, context: dict[str, Any], _tree: object) -> None:
    """Tell the stylesheet each line's indentation, so that a line of code that wraps can hang below it."""

    def mark(line: str) -> str:
        text = re.sub("<[^>]*>", "", line)
        return (
            f'<span class="code-line" style="--indent:{len(text) - len(text.lstrip(" "))}ch">{line}\n</span>'
        )

    def mark_block(block: re.Match[str]) -> str:
        return "".join(map(mark, block[1].split("\n")))

    if "body" in context:  # Pygments begins a block with an empty span, and closes its spans on each line
        context["body"] = re.sub(r"(?s)(?<=<pre><span></span>)(.*?)\n(?=</pre>)", mark_block, context["body"])


def write_error_index(app: Sphinx) -> None:
    static = app.outdir / "_static"
    static.mkdir(parents=True, exist_ok=True)
    (static / "error-index.js").write_text(search_data(ROOT), encoding="utf-8")


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_menu)
    app.connect("source-read", drop_answer_checks, priority=600)  # after the frames are found by their code
    app.connect("doctree-read", mark_columns)
    app.connect("html-page-context", mark_indents)
    app.connect("builder-inited", write_error_index)
