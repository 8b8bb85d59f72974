"""The results as one page of Markdown."""

from __future__ import annotations

from typing import Any


def summarize(results: dict[str, Any]) -> str:
    passed = sum(result["status"] == "passed" for result in results.values())
    parts = [
        {"part": name, "status": result["status"], "seconds": result.get("seconds"), "found": _found(result)}
        for name, result in results.items()
    ]
    cases = [case for result in results.values() for case in result["cases"]]
    machine, times, targets = (
        [case for case in cases if key in case] for key in ("card", "workload", "target")
    )
    tables = [_table(rows) for rows in (machine, parts, times, targets) if rows]
    return (
        "\n\n".join(["# The card's check", f"**{passed} of {len(results)} parts passed.**", *tables]) + "\n"
    )


def _found(result: dict[str, Any]) -> str:
    if "error" in result:
        return "`" + " ".join(result["error"].replace("`", "'").replace("|", "/").split())[:300] + "`"
    distances = [case["distance"] for case in result["cases"] if "distance" in case]
    return f"{len(distances)} cases, at most {max(distances):.1e} from dense torch" if distances else ""


def _table(rows: list[dict[str, Any]]) -> str:
    header = list(dict.fromkeys(key for row in rows for key in row))
    body = [["" if row.get(key) is None else str(row[key]) for key in header] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body))
