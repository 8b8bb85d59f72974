"""What a notebook shows of an attempt at an exercise."""

import html
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from pprint import pformat
from typing import Any, NamedTuple

import torch

CORRECT, WRONG, UNTOUCHED = "✓ Correct.", "✗ Not yet.", "Not attempted yet."
MOST_CELLS = 400  # a larger tensor is printed, not drawn

_SIDE_BY_SIDE = "display:flex;flex-wrap:wrap;gap:0.5em 2em;margin:0.5em 0"
_CELL = "padding:0.15em 0.5em;text-align:right;border:1px solid #8884;font-family:monospace"
_MARKED = "background:#D55E0055;font-weight:bold"


class Part(NamedTuple):
    """A result, or one member of a result that is a tuple."""

    name: str
    expected: Any
    yours: Any
    right: bool
    wrong_cells: torch.Tensor | None = None  # where two tensors of one shape differ


@dataclass
class Verdict:
    """A known mistake is named, and the input that decides is folded. Any other shows that input at once."""

    headline: str
    finding: str = ""  # what is true of the attempt
    advice: str = ""  # how to go about the exercise, where the attempt is no known mistake
    given: Mapping[str, Any] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)

    @property
    def correct(self) -> bool:
        return self.headline == CORRECT

    def comparison(self) -> str:
        lines = [f"{name}: {_as_text(value)}" for name, value in self.given.items()]
        for part in self.parts:
            lines.append(f"{_titled('expected', part)}: {_as_text(part.expected)}")
            lines.append(f"{_titled('yours', part)}: {_as_text(part.yours)}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        summary = f"{self.headline} {self.finding}".strip()
        return f"{summary}\n{self.comparison()}" if self.advice else summary  # plain text cannot fold

    def _repr_html_(self) -> str:
        summary = f"<p><b>{self.headline}</b> {_with_code(self.finding)}</p>"
        if self.headline != WRONG:
            return summary
        comparison = _row({name: _as_html(value) for name, value in self.given.items()})
        comparison += "".join(map(_compared, self.parts))
        if self.advice:
            return summary + comparison + _folded("Still stuck? A hint", f"<p>{_with_code(self.advice)}</p>")
        return summary + _folded("Still stuck? See an input on which it goes wrong", comparison)


def first_line(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].splitlines()[0]


def _titled(side: str, part: Part) -> str:
    return f"{side} ({part.name})" if part.name else side


def _compared(part: Part) -> str:
    yours = f"{_titled('yours', part)} {'✓' if part.right else '✗'}"
    expected = _as_html(part.expected)
    return _row({_titled("expected", part): expected, yours: _as_html(part.yours, part.wrong_cells)})


def _row(panels: Mapping[str, str]) -> str:
    cells = [
        f'<div style="max-width:100%;overflow-x:auto"><b>{html.escape(title)}</b>{body}</div>'
        for title, body in panels.items()
    ]
    return f'<div style="{_SIDE_BY_SIDE}">{"".join(cells)}</div>'


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>{body}</details>"


def _with_code(text: str) -> str:
    pieces = html.escape(text).split("`")
    return "".join(f"<code>{piece}</code>" if place % 2 else piece for place, piece in enumerate(pieces))


def _as_text(value: Any) -> str:
    if isinstance(value, Exception):
        return first_line(value)
    return pformat(value, width=60, sort_dicts=False)


def _as_html(value: Any, marked: torch.Tensor | None = None) -> str:
    """A small vector or matrix is a table of cells. A sparse one shows its stored rows, with their ids."""
    if not (torch.is_tensor(value) and value.dim() in (1, 2) and 0 < value.numel() <= MOST_CELLS):
        return f"<pre>{html.escape(_as_text(value))}</pre>"
    value = value.detach().cpu()
    if value.is_sparse and value.sparse_dim() == 1 and value.dim() == 2:
        return _table(value._values(), [f"id {id_}" for id_ in value._indices()[0].tolist()], None)
    value = value.to_dense()
    if value.dim() == 1:
        return _table(value[None], [""], None if marked is None else marked[None])
    return _table(value, [str(row) for row in range(len(value))], marked)


def _table(matrix: torch.Tensor, labels: list[str], marked: torch.Tensor | None) -> str:
    lines = []
    for row, (label, numbers) in enumerate(zip(labels, matrix.tolist(), strict=True)):
        cells = [f'<td style="opacity:0.6;padding:0 0.4em">{label}</td>'] if label else []
        for column, number in enumerate(numbers):
            style = f"{_CELL};{_MARKED}" if marked is not None and marked[row, column] else _CELL
            cells.append(f'<td style="{style}">{number:.6g}</td>')
        lines.append(f'<tr style="background:none">{"".join(cells)}</tr>')
    return f'<table style="margin:0.2em 0;border-collapse:collapse">{"".join(lines)}</table>'
