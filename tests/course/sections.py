"""Check that a chapter's sections can be run again in any order: `conflicts` by reading, `guard` by running."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from names import names_in
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from sparsewise.course.settings import Run
from sparsewise.course.sliders import TEST_VARIABLE

SET_UP = "Set-up"


def split(notebook: NotebookNode) -> dict[str, list[NotebookNode]]:
    """The code cells under each `## ` heading. Those above the first one belong to the set-up."""
    sections: dict[str, list[NotebookNode]] = {}
    title = SET_UP
    for cell in notebook.cells:
        if "install" in cell.metadata.get("tags", []):
            continue  # it shares nothing, and a chapter may import its modules again
        if cell.cell_type == "code":
            sections.setdefault(title, []).append(cell)
        elif headings := re.findall(r"(?m)^## (.*)", cell.source):
            title = headings[-1]
    return sections


def conflicts(notebook: NotebookNode) -> list[str]:
    """A name that is read outside the cell that sets it, or inside a function, must be set by one cell only."""
    cells = [(title, names_in(cell.source)) for title, cells in split(notebook).items() for cell in cells]
    times_set = Counter(name for _, names in cells for name in names.sets)
    found = [
        f"{title!r} leans on `{name}`, which is set in {[other for other, them in cells if name in them.sets]}"
        for title, names in cells
        for name in sorted(names.needs)
        if times_set[name] > 1
    ]
    return list(dict.fromkeys(found))


def guard(notebook: NotebookNode, rerun: bool) -> None:
    """Make the cells draw both ends of each slider, and fail if a section changes another's objects.

    With `rerun`, add cells that run the sections again, last to first.
    """
    sections = split(notebook)
    names = {title: [names_in(cell.source) for cell in cells] for title, cells in sections.items()}
    sets = {title: {name for cell in cells for name in cell.sets} for title, cells in names.items()}
    needs = {title: {name for cell in cells for name in cell.needs} for title, cells in names.items()}
    shared = {name for title in sections for name in needs[title] - sets[title]}
    owners = {name: title for title in sections for name in sorted(sets[title] & shared)}

    def check(title: str) -> str:
        return f"_guard.after({title!r}, globals())"

    if len(sections) < 2:
        return
    again = [title for title in reversed(sections) if title != SET_UP] if rerun else []
    copies = [
        source for title in again for source in [*(cell.source for cell in sections[title]), check(title)]
    ]
    # A check opens the next section: after a cell's last line, it would keep that line's value from being shown.
    titles = list(sections)
    for done, following in itertools.pairwise(titles):
        sections[following][0].source = f"{check(done)}\n{sections[following][0].source}"
    sections[titles[-1]][-1].source += f"\n{check(titles[-1])}"
    sections[titles[1]][0].source = (
        f"import os as _os, sys as _sys\n_os.environ[{TEST_VARIABLE!r}] = '1'\n"
        f"_sys.path.append({str(Path(__file__).parent)!r})\n"
        f"from sections import Guard as _Guard\n_guard = _Guard({owners!r})\n{sections[titles[1]][0].source}"
    )
    if rerun:
        notebook.cells += map(new_code_cell, [f"_os.environ[{TEST_VARIABLE!r}] = '0'", *copies])


class Guard:
    """Watches the objects that sections share. `owners` names the section that makes each."""

    def __init__(self, owners: dict[str, str]) -> None:
        self.owners = owners
        self.seen: dict[str, Any] = {}

    def after(self, title: str, namespace: dict[str, Any]) -> None:
        for name in self.owners.keys() & namespace.keys():
            now = _fingerprint(namespace[name])
            if self.owners[name] != title and self.seen.get(name, now) != now:
                raise AssertionError(
                    f"Section {title!r} changed `{name}`, which belongs to {self.owners[name]!r}. "
                    "Let it work on an object of its own."
                )
            self.seen[name] = now


def _fingerprint(value: Any) -> Any:
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        value = value.state_dict()
    elif isinstance(value, torch.Generator):
        value = value.get_state()
    elif type(value).__module__.startswith("sparsewise.course") and not isinstance(value, Run):
        value = getattr(value, "__dict__", value)
    if isinstance(value, torch.Tensor) and not value.is_meta:
        value = (value._values() if value.is_sparse else value).detach().cpu()
        return hash(value.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [_fingerprint(item) for item in value]
    return repr(value) if isinstance(value, str | int | float | set) else None
