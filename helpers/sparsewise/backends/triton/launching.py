"""Launches a compiled kernel without having Triton work out its variant anew, which is most of a launch's time."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton

INTERPRETED = triton.knobs.runtime.interpret
# What a compiled kernel's `run` takes is Triton's own affair, so other versions get the ordinary launch.
DIRECT = not INTERPRETED and triton.__version__.startswith(("3.6.", "3.7."))
# No result depends on the size of a tile, and the interpreter is far quicker with few large programs.
TILE_SCALE = 128 if INTERPRETED else 1
_WHOLE_ROWS = {"weights", "means", "squares", "peaks", "velocities", "gradients", "output", "parts", "sums"}


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with no variants for the values of integers, or for the alignment of anything but rows."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.name for each in parameters if each.annotation in (int, triton.language.tensor)]
    return triton.jit(function, do_not_specialize=[name for name in plain if name not in _WHOLE_ROWS])


class Launcher:
    """One variant of a kernel: each call must have the first call's dtypes and Nones, and no worse alignment.

    A program takes `lanes` items, and there are `blocks` programs side by side for the columns.
    """

    def __init__(self, kernel: Any, device: torch.device, blocks: int = 1, **constants: int) -> None:
        self.kernel, self.index, self.blocks, self.constants = kernel, device.index, blocks, constants
        self.lanes, self.compiled = constants["lanes"], None

    def __call__(self, items: int, *arguments: Any) -> None:
        if self.index is not None and self.index != torch.cuda.current_device():
            with torch.cuda.device(self.index):
                return self(items, *arguments)
        programs, constants = -(-items // self.lanes) or 1, self.constants
        hook = triton.knobs.runtime.launch_enter_hook  # a profiler's, which only the ordinary launch calls
        if (compiled := self.compiled) is not None and not getattr(hook, "calls", hook):
            stream = self.driver.get_current_stream(self.ordinal)
            description = compiled.function, compiled.packed_metadata, None, None, None
            return compiled.run(
                programs, self.blocks, 1, stream, *description, *arguments, *constants.values()
            )
        if INTERPRETED:  # which is quicker with no more lanes than it needs
            constants = {**constants, "lanes": min(self.lanes, triton.next_power_of_2(items or 1))}
        with np.errstate(all="ignore"):  # the interpreter computes masked lanes too
            compiled = self.kernel[programs, self.blocks](*arguments, *constants.values())
        if DIRECT:
            self.driver: Any = triton.runtime.driver.active
            self.ordinal: int = self.driver.get_current_device()
            self.compiled = compiled
