"""results.json as one page of Markdown."""

import re
from collections.abc import Iterator
from typing import Any

LONGEST_TEXT = 200


def summarize(results: dict[str, Any]) -> str:
    asked = {name: results["chapters"][name] for name in results["asked"]}
    others = {name: entry for name, entry in results["chapters"].items() if name not in asked}
    passed = sum(entry["status"] == "passed" for entry in asked.values())
    if "refused" in results:
        verdict = f"**Refused, so nothing ran.** {_text(results['refused'])}"
    else:
        verdict = f"**{passed} of {len(asked)} chapters passed.**"
        verdict += "" if results["finished"] else " The run has not finished."

    lines = ["# Course run", "", verdict, "", *_machine_table(results)]
    if asked and "refused" not in results:
        rows = [[name, entry["status"], entry["seconds"], _details(entry)] for name, entry in asked.items()]
        lines += ["", *_table(["chapter", "status", "seconds", "first figures, or the error"], rows)]
    if others:
        keys = ["status", "date", "commit", "hardware"]
        rows = [[name, *map(entry.get, keys)] for name, entry in others.items()]
        lines += ["", "## From earlier runs", "", *_table(["chapter", *keys], rows)]
    return "\n".join([*lines, "", "Every figure is in results.json.", ""])


def _machine_table(results: dict[str, Any]) -> list[str]:
    facts = {key: results[key] for key in ("date", "commit", "hardware", "driver", "backend")}
    facts |= {name: results["versions"].get(name) for name in ("torch", "triton")}
    return _table(list(facts), [list(facts.values())])


def _details(entry: dict[str, Any]) -> str:
    if "error" in entry:
        return entry["error"]
    return ", ".join(_numbers(entry["figures"]))


def _numbers(figures: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Single numbers come before groups of them, since the line is cut short.

    >>> list(_numbers({"ms": {"dense": 1 / 3}, "rows": 12000, "losses": [2, 1]}))
    ['rows = 12,000', 'ms dense = 0.3333']
    """
    for name, value in sorted(figures.items(), key=lambda item: isinstance(item[1], dict)):
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name} ")
        elif isinstance(value, float):
            yield f"{prefix}{name} = {value:.4g}"
        elif isinstance(value, int) and not isinstance(value, bool):
            yield f"{prefix}{name} = {value:,}"


def _table(header: list[str], rows: list[list[Any]]) -> list[str]:
    body = [f"| {' | '.join(map(_text, row))} |" for row in rows]
    return [f"| {' | '.join(header)} |", "|---" * len(header) + "|", *body]


def _text(value: Any) -> str:
    """One short line in which nothing is markup: an error may quote the reader's file."""
    line = "–" if value is None else " ".join(str(value).split())
    if len(line) > LONGEST_TEXT:
        line = line[:LONGEST_TEXT] + "…"
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", line)
