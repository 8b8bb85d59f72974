"""How numba compiles and caches the kernels."""

from __future__ import annotations

import contextlib
import functools
import gc
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock  # torch brings it
from numba.core.caching import FunctionCache
from numba.core.compiler import Compiler
from numba.extending import overload

# Without reference counting: threads would fight over each array's counter once a row.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
inner: Callable[..., Any] = functools.partial(
    numba.njit, forceinline=True, no_cpython_wrapper=True, **OPTIONS
)


def by_types(choose: Callable[..., Any]) -> Any:
    """For compiled code only. `choose` gets the types of a call's arguments, and gives the function for them."""
    overload(choose, jit_options={"forceinline": True, **OPTIONS}, strict=False)(choose)
    return choose


class NoOverlap(Compiler):
    """Promises that a function's pointers do not overlap, so that even a short loop over them vectorises."""

    def define_pipelines(self) -> Any:
        self.state.flags.noalias = True
        return super().define_pipelines()


# numba's cache notices changes to a function's own file, but not to the files that it calls into.
_HERE = Path(__file__).parent
_FILES = [*sorted(_HERE.glob("*.py")), _HERE.parent / "backlog.py", _HERE.parent / "formula.py"]
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in _FILES))


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Not the file's date, which each checkout and install changes.
        self._cache_file._source_stamp = _SOURCES

    def save_overload(self, *compiled: Any) -> None:
        # Two processes that save at once can give two kernels one file. A full disk costs only the next start's time.
        with contextlib.suppress(OSError), FileLock(Path(self.cache_path, "kernels.lock"), timeout=60):
            super().save_overload(*compiled)
        gc.collect()  # compiling leaves cycles that hold the caller's tensors, which match_dense takes for views


def cached(function: Callable[..., Any]) -> Any:
    """Compile on first use, and keep the result on disk if any cache folder can be written."""
    function.__qualname__ += f"_{_SOURCES:08x}"
    compiled = numba.njit(function, nogil=True, **{**OPTIONS, "_nrt": True})  # it may allocate
    with contextlib.suppress(RuntimeError):
        compiled._cache = _Cache(function)
    return compiled
