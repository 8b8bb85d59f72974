"""Findings, as data and as text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

NOTES = ("lazy-updates", "whole-read", "dense-tables", "not-restored")
_MOST_SHOWN = 6


@dataclass(frozen=True)
class Finding:
    """One fault. `code` is stable across versions; `chapter` names the notebook that explains it."""

    code: str
    parameter: str | None
    cause: str
    remedy: str
    chapter: str

    def __str__(self) -> str:
        paragraphs = (self.cause, f"Remedy: {self.remedy}", f"Chapter: {self.chapter}")
        return "\n".join([f"[{self.code}] {self.parameter or ''}".rstrip(), *map(_wrapped, paragraphs)])


class Report(list[Finding]):
    """A list of findings, empty when nothing is wrong.

    `calls` is how often the step was run. `notes` are about choices that are sound but easy to overlook.
    """

    def __init__(self, found: Sequence[Finding] = (), calls: int = 0) -> None:
        super().__init__(each for each in found if each.code not in NOTES)
        self.calls, self.notes = calls, [each for each in found if each.code in NOTES]

    @property
    def codes(self) -> set[str]:
        return {each.code for each in self}

    def __repr__(self) -> str:
        findings = _count(len(self), "finding") if self else "Nothing found"
        headline = f"{findings} in {_count(self.calls, 'call')} of step()."
        notes = (f"Note: {text}" for text in _grouped(self.notes))
        return "\n\n".join([headline, *_grouped(self), *notes])


def _grouped(findings: Iterable[Finding]) -> Iterator[str]:
    """Findings with one cause are shown as one, with the remedy for the first."""
    grouped: dict[tuple[str, str], list[Finding]] = {}
    for each in findings:
        grouped.setdefault((each.code, each.cause), []).append(each)
    for alike in grouped.values():
        yield str(replace(alike[0], parameter=listed([each.parameter for each in alike if each.parameter])))


def _wrapped(text: str) -> str:
    """Code stays on one line, so that it can be pasted."""
    glued = re.sub("`.+?`", lambda code: code[0].replace(" ", "\0"), text)
    filled = textwrap.fill(glued, 86, break_long_words=False, break_on_hyphens=False)
    return textwrap.indent(filled.replace("\0", " "), "  ")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str] | Tensor) -> str:
    """Names, or the ids of rows."""
    hidden = len(items) - _MOST_SHOWN
    return ", ".join(map(format, items[:_MOST_SHOWN])) + (f" and {hidden:,} more" if hidden > 0 else "")
