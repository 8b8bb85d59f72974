"""Asks memory for rows before a kernel needs them."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparsewise.backends.numba.jit import inner
from sparsewise.backends.numba.memory import CACHE_LINE, itemsize, mapped, row_of

# In a large table every row waits for a walk of the page tables. Those of this many rows are started together.
AT_ONCE = 4
_BYTES_AHEAD = 8192  # between asking for a row and using it
_MOST_IN_A_BURST = 8  # rows
_PREFETCHED_BYTES = 1024  # the hardware follows a longer row by itself

# Where a prefetch should put its line. The wrong choice can halve the speed of scattered rows, and the right one
# depends on the processor. The second level is the best on Zen 3 and 4, and is assumed of those not measured.
_NON_TEMPORAL, _SECOND_LEVEL, _FIRST_LEVEL = 0, 2, 3
_LOCALITY = {"znver2": _NON_TEMPORAL, "znver5": _FIRST_LEVEL, "icelake-server": _FIRST_LEVEL}


@intrinsic
def prefetch(_: Any, pointers: Any, index: Any) -> Any:
    """Ask for `pointer[index]` of each pointer in a tuple that is not None. Any address is safe to ask for."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, processor, _ = context.codegen().magic_tuple()  # numba's cache is kept by processor too
        int32 = ir.IntType(32)
        locality = int32(_LOCALITY.get(processor, _SECOND_LEVEL))
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        for pointer_type, pointer in zip(pointers, cgutils.unpack_tuple(builder, arguments[0]), strict=True):
            if pointer_type != types.none:
                address = builder.bitcast(builder.gep(pointer, [arguments[1]]), cgutils.voidptr_t)
                builder.call(function, [address, int32(0), locality, int32(1)])  # to read, as data
        return context.get_dummy_value()

    return types.none(pointers, types.intp), emit


@inner
def look_ahead(array: Any, together: int) -> int:
    """How many rows early to prefetch, when `together` rows like this array's are asked for at a time.

    It is a power of two.
    """
    size, rows = together * min(max(array.strides[0], 2 * CACHE_LINE), _PREFETCHED_BYTES), 1
    while 2 * rows * size <= _BYTES_AHEAD:
        rows *= 2
    return rows


@inner
def prefetch_rows(rows: Any, width: int, first_line: int) -> None:
    """A cache line of each row in turn, so that the waits for their pages overlap."""
    count, in_line = min(width, _PREFETCHED_BYTES // itemsize(rows)), CACHE_LINE // itemsize(rows)
    column = first_line * in_line
    while column < count:
        prefetch(rows, column)
        column += in_line
    if column != count:  # such rows straddle lines
        prefetch(rows, count - 1)


@inner
def _row_near(array: Any, order: Any, sources: Any, position: int, final: int) -> Any:
    return (row_of(array, mapped(sources, order[min(position, final)])),)


@inner
def prefetch_scattered(array: Any, order: Any, sources: Any, position: int, final: int, early: int) -> None:
    """At each `position` of `array[sources[order]]`, ask for rows that are `early` or more ahead.

    Wide rows are asked for in bursts, a line of each in turn, which is up to a fifth faster on Zen 4. Narrow ones
    come one by one: on Zen 3 their long bursts take half as long again.
    """
    width, ahead = array.shape[1], position + early
    if early > _MOST_IN_A_BURST:
        if position % AT_ONCE == 0:
            for soon in range(ahead, ahead + AT_ONCE):
                prefetch(_row_near(array, order, sources, soon, final), 0)
        prefetch_rows(_row_near(array, order, sources, ahead, final), width, 1)
    elif position & (early - 1) == 0:
        size = itemsize((row_of(array, 0),))
        count, in_line = min(width, _PREFETCHED_BYTES // size), CACHE_LINE // size
        for column in range(0, count + in_line * (count % in_line > 0), in_line):  # such rows straddle lines
            for soon in range(ahead, ahead + early):
                prefetch(_row_near(array, order, sources, soon, final), min(column, count - 1))
