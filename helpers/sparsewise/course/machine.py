"""What a run ran on, so that two results can be compared."""

import platform
import subprocess
from datetime import datetime, timezone
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from sparsewise.backends import backend_name

CHECKOUT = Path(__file__).parents[3]


def describe(device: torch.device | None) -> dict[str, Any]:
    """`device` is None for a run that was refused before it had one."""
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "commit": _commit(),
        "device": device and str(device),
        "hardware": device and hardware(device),
        "driver": _driver() if device and device.type == "cuda" else None,
        "backend": device and backend_name(device),
        "versions": versions(),
    }


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    """Triton is missing where it is not installed."""
    names = "sparsewise", "numba", "numpy", "triton"
    packages = {name: package.version for name in names for package in metadata.distributions(name=name)}
    return {"python": platform.python_version(), "torch": str(torch.__version__), **packages}


def _commit() -> str | None:
    """It ends in -dirty if the checkout has edits. An installed copy has no commit."""
    if not (CHECKOUT / ".git").exists():
        return None
    return _first_line("git", "-C", str(CHECKOUT), "describe", "--always", "--dirty", "--exclude=*")


def _driver() -> str | None:
    return _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")


@cache
def _first_line(*command: str) -> str | None:
    try:
        printed = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return printed.partition("\n")[0].strip()
