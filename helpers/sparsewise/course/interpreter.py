"""Smaller sizes for a run on Triton's interpreter, which is far too slow for a chapter's own.

They are listed in interpreted.toml beside the chapters, so that the reader's page shows none of them.
"""

from pathlib import Path

import tomllib
from nbformat import NotebookNode

FILE_NAME = "interpreted.toml"


def shrink(notebook: NotebookNode, chapter: Path) -> None:
    """Make the chapter's listed replacements in its code. Each must match in exactly one place."""
    listing = chapter.with_name(FILE_NAME)
    if not listing.exists():
        return
    replacements = tomllib.loads(listing.read_text(encoding="utf-8")).get(chapter.stem, {})
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for old, new in replacements.items():
        count = sum(cell.source.count(old) for cell in cells)
        if count != 1:
            raise ValueError(
                f"{FILE_NAME} expects {old!r} once in {chapter.name}, but it is there {count} times."
            )
        for cell in cells:
            cell.source = cell.source.replace(old, new)
