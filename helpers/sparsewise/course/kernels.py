"""Triton for a chapter: compiled on a GPU, and interpreted on a CPU."""

import importlib
import importlib.util
import os
import sys
from typing import Any

import torch


def load_triton(device: torch.device) -> tuple[Any, Any]:
    """`triton` and `triton.language`, or None twice where they are not installed. It says which.

    Call it before making an optimizer, for which torch imports Triton.
    """
    on_gpu = device.type == "cuda"
    if not on_gpu and sys.modules.get("triton") is None:
        os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton") is None:
        print(
            "Triton is not installed, so the cells that need it will do nothing. On Linux, `pip install triton` "
            "and restart. It has no build for macOS: the saved outputs show what those cells give."
        )
        return None, None
    triton, language = importlib.import_module("triton"), importlib.import_module("triton.language")
    if isinstance(language.zeros, triton.JITFunction) != on_gpu:
        raise RuntimeError(
            f"Triton was loaded for a {'CPU' if on_gpu else 'GPU'}, and cannot change to {device}. "
            "Restart the notebook's kernel, with TRITON_INTERPRET unset, and run it from the top."
        )
    print(
        "Kernels run on the GPU."
        if on_gpu
        else "Kernels run in Triton's interpreter: counted, but not timed."
    )
    return triton, language
