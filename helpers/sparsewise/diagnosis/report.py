"""Findings, as data, text and HTML."""

from __future__ import annotations

import html
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

_NAMES_SHOWN = 6


@dataclass(frozen=True)
class Finding:
    """One fault. `code` is stable across versions; `chapter` names the notebook that explains it."""

    code: str
    parameter: str | None
    cause: str
    remedy: str
    chapter: str

    def __str__(self) -> str:
        return _text(self, self.parameter or "")


class Report(list[Finding]):
    """A list of findings, empty when nothing is wrong.

    `calls` is how often the step was run. `notes` are about choices that are sound but easy to overlook.
    """

    def __init__(
        self, findings: Iterable[Finding] = (), calls: int = 0, notes: Iterable[Finding] = ()
    ) -> None:
        super().__init__(findings)
        self.calls, self.notes = calls, list(notes)

    @property
    def codes(self) -> set[str]:
        return {each.code for each in self}

    def _headline(self) -> str:
        findings = _count(len(self), "finding") if self else "Nothing found"
        return f"{findings} in {_count(self.calls, 'call')} of step()."

    def _footnotes(self) -> list[str]:
        return [
            f"Note{names and ' on '}{names}: {each.cause} Remedy: {each.remedy} See {each.chapter}."
            for each, names in _grouped(self.notes)
        ]

    def __repr__(self) -> str:
        notes = (_wrapped(note, "") for note in self._footnotes())
        return "\n\n".join([self._headline(), *(_text(*entry) for entry in _grouped(self)), *notes])

    def _repr_html_(self) -> str:
        style = "border-left:4px solid #D55E00; padding-left:0.8em; margin:0.8em 0"
        entries = "".join(
            f'<div style="{style}"><b>{html.escape(each.code)}</b> '
            + (f"<code>{html.escape(names)}</code>" if names else "")
            + f"<br>{html.escape(each.cause)}<br><b>Remedy:</b> {_marked_up(each.remedy)}"
            f"<br><b>Chapter:</b> {html.escape(each.chapter)}</div>"
            for each, names in _grouped(self)
        )
        entries += "".join(f"<p><small>{_marked_up(note)}</small></p>" for note in self._footnotes())
        # The classes keep MathJax from reading a `$` in a name or a message as maths.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{self._headline()}</p>{entries}</div>'


def _grouped(findings: Iterable[Finding]) -> list[tuple[Finding, str]]:
    """Findings with one cause are shown as one, with the remedy for the first."""
    grouped: dict[tuple[str, str], list[Finding]] = {}
    for each in findings:
        grouped.setdefault((each.code, each.cause), []).append(each)
    return [
        (alike[0], _listed([each.parameter for each in alike if each.parameter]))
        for alike in grouped.values()
    ]


def _marked_up(text: str) -> str:
    return re.sub("`(.+?)`", r"<code>\1</code>", html.escape(text))


def _wrapped(text: str, indent: str) -> str:
    """Code stays on one line, so that it can be pasted."""
    glued = re.sub("`.+?`", lambda code: code[0].replace(" ", "\0"), text)
    margins = {"initial_indent": indent, "subsequent_indent": indent}
    return textwrap.fill(glued, 88, break_long_words=False, break_on_hyphens=False, **margins).replace(
        "\0", " "
    )  # type: ignore[arg-type]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _listed(names: list[str]) -> str:
    hidden = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def _text(each: Finding, names: str) -> str:
    paragraphs = (each.cause, f"Remedy: {each.remedy}", f"Chapter: {each.chapter}")
    lines = [_wrapped(text, "  ") for text in paragraphs]
    return "\n".join([f"[{each.code}] {names}".rstrip(), *lines])
