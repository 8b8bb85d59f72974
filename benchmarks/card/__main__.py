"""Checks sparsewise on one GPU against dense torch, and times its step beside SparseAdam.

It needs only torch, Triton, numba and this checkout. Each part has a process of its own, since an assertion on
the device ends a process's use of it.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from benchmarks.card.report import summarize

CHECKOUT = Path(__file__).parents[2]
CHECKS = ["compiled", "lookups", "bags", "updates", "match_dense", "capture", "offload", "one_rank"]
TIMINGS = ["speed", "nvidia"]
_SECONDS_FOR_CHECKS, _SECONDS_IN_ALL = 270, 460


def run_part(name: str, toy: bool, out: Path, deadline: float | None) -> dict[str, Any]:
    """The cases that a part wrote before it failed, died or ran out of time are kept."""
    started, cases, log = time.monotonic(), out / f"{name}.jsonl", out / f"{name}.log"
    paths = [str(CHECKOUT / "helpers"), str(CHECKOUT), *filter(None, [os.environ.get("PYTHONPATH")])]
    # Forced, so that a kernel that fails its self-check is an error and plain torch cannot stand in for it.
    settings = {"SPARSEWISE_KERNELS": "triton", "TRITON_INTERPRET": str(int(toy))}
    environment = {**os.environ, **settings, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "benchmarks.card.part", name, "cpu" if toy else "cuda", str(cases)]
    cases.write_text("")
    with log.open("wb") as output:
        try:
            limit = None if deadline is None else deadline - started
            code = subprocess.call(command, env=environment, stdout=output, stderr=output, timeout=limit)
            status = "failed" if code else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
    found = [json.loads(line) for line in cases.read_text().splitlines()]
    cases.unlink()
    result = {"status": status, "seconds": round(time.monotonic() - started), "cases": found}
    if status == "failed":
        errors = [case["error"] for case in found if "error" in case]
        result["error"] = errors[0] if errors else f"The process ended with status {code}. See {log.name}."
    return result


def run(names: list[str], toy: bool, jobs: int, limited: bool, out: Path) -> bool:
    started = time.monotonic()
    results: dict[str, Any] = {name: {"status": "not run", "cases": []} for name in ["machine", *names]}

    def save() -> None:
        (out / "results.json").write_text(json.dumps(results, indent=1))
        (out / "summary.md").write_text(summarize(results), encoding="utf-8")

    def run_all(parts: list[str], at_once: int, seconds: int) -> None:
        deadline = started + seconds if limited else None
        with ThreadPoolExecutor(at_once) as pool:
            running = {pool.submit(run_part, name, toy, out, deadline): name for name in parts}
            for done in as_completed(running):
                result = results[running[done]] = done.result()
                save()
                print(f"{running[done]}: {result['status']}", result.get("error", ""), flush=True)

    out.mkdir(parents=True, exist_ok=True)
    save()
    run_all(["machine"], 1, _SECONDS_FOR_CHECKS)
    if results["machine"]["status"] == "passed":
        run_all([name for name in names if name in CHECKS], jobs, _SECONDS_FOR_CHECKS)
        run_all([name for name in names if name in TIMINGS], 1, _SECONDS_IN_ALL)  # alone on the card
    print(f"The figures are in {out / 'summary.md'}")
    return all(result["status"] == "passed" for result in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS + TIMINGS, default=CHECKS + TIMINGS)
    parser.add_argument("--toy", action="store_true", help="tiny sizes in Triton's interpreter, with no GPU")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="checks at once")
    parser.add_argument("--no-time-limit", action="store_true", help="for a slow card: go on past 8 minutes")
    parser.add_argument("--out", type=Path, default=Path("out/card"))
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    names, limited = list(dict.fromkeys(options.only)), not (options.no_time_limit or options.toy)
    sys.exit(0 if run(names, options.toy, options.jobs, limited, options.out) else 1)


if __name__ == "__main__":
    main()
