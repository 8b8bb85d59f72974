"""The process of one part: `python -m benchmarks.card.part NAME DEVICE FILE` adds a line to FILE for each case."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any


def _printed_by(program: str, *arguments: str) -> str | None:
    if shutil.which(program) is None:
        return None
    done = subprocess.run([program, *arguments], capture_output=True, text=True, cwd=Path(__file__).parent)
    return None if done.returncode else done.stdout.partition("\n")[0]


def machine(device: str) -> Iterator[dict[str, Any]]:
    import torch
    import triton

    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} finds no CUDA GPU. Pass --toy to run without one.")
    yield {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "commit": _printed_by("git", "describe", "--always", "--dirty", "--exclude=*"),
        "card": torch.cuda.get_device_name() if device == "cuda" else "none: Triton's interpreter",
        "driver": _printed_by("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
    }


def cases_of(name: str, device: str) -> Iterator[dict[str, Any]]:
    if name == "machine":
        return machine(device)
    import torch

    from benchmarks.card import checks, timings

    torch.manual_seed(0)
    return getattr(timings if name in ("speed", "nvidia") else checks, name)(device)


def main(name: str, device: str, path: str) -> None:
    wrong = False
    with open(path, "a") as file:
        try:
            for case in cases_of(name, device):
                print(json.dumps(case), file=file, flush=True)
                wrong |= "error" in case
        except Exception as error:
            print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=file, flush=True)
            raise
    sys.exit(int(wrong))


if __name__ == "__main__":
    main(*sys.argv[1:])
