"""16-bit floats, which numba lacks. bfloat16 travels as uint16 and float16 as int16."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import float32, types, uint32

from sparsewise.backends.formula import COLUMN_STRIDE, mix
from sparsewise.backends.numba.jit import by_types, inner
from sparsewise.backends.numba.memory import bits_of, copy, float_of

_mix = inner(mix)


@inner
def _from_bfloat16(stored: int) -> float:
    return float_of(uint32(uint32(stored) << 16))


@inner
def _to_bfloat16(value: float) -> int:
    bits = bits_of(value)
    return 0x7FC0 if value != value else (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


@inner
def _from_float16(stored: int) -> float:
    magnitude = uint32((stored & 0x7FFF) << 13)
    if magnitude >= 0x0F800000:  # inf or NaN
        bits = uint32(magnitude | 0x7F800000)
    elif magnitude >= 0x00800000:
        bits = uint32(magnitude + 0x38000000)
    else:
        bits = bits_of(float_of(uint32(magnitude + 0x38800000)) - float32(2.0**-14))
    return float_of(uint32(bits | ((stored & 0x8000) << 16)))


@inner
def _to_float16(value: float) -> int:
    bits: Any = np.int64(bits_of(value))
    magnitude = bits & 0x7FFFFFFF
    if magnitude >= 0x47800000:
        stored: Any = 0x7E00 if magnitude > 0x7F800000 else 0x7C00
    elif magnitude >= 0x38800000:
        stored = (magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    else:  # adding 0.5 lets the hardware round to a multiple of 2**-24
        stored = np.int64(bits_of(abs(value) + float32(0.5))) - 0x3F000000
    return stored | ((bits >> 16) & 0x8000)


# For each carrier: how to decode and encode, the spacing at 1, and the smallest spacing.
_FORMATS = {
    types.uint16: (_from_bfloat16, _to_bfloat16, 2.0**-7, 2.0**-126),
    types.int16: (_from_float16, _to_float16, 2.0**-10, 2.0**-24),
}


@by_types
def widen(stored: Any) -> Any:
    """A stored number in the dtype that arithmetic uses."""
    if stored not in _FORMATS:
        return lambda stored: stored
    decode = _FORMATS[stored][0]
    return lambda stored: decode(stored)


@by_types
def widened(row: Any, scratch: Any, width: Any) -> Any:
    """`row` itself if it has the dtype of `scratch`, or else its copy there."""

    def copied(row: Any, scratch: Any, width: int) -> Any:
        for column in range(width):
            scratch[column] = widen(row[column])
        return scratch

    return (lambda row, scratch, width: row) if row == scratch else copied


@by_types
def write(work: Any, row: Any, count: Any, streaming: Any) -> Any:
    """Copy numbers that were computed elsewhere, rounding to nearest."""
    if row.dtype in _FORMATS:
        return lambda work, row, count, streaming: store(work, row, count, None)
    return lambda work, row, count, streaming: copy(work, row, count, streaming)


@by_types
def workspace(row: Any, scratch: Any) -> Any:
    """Where to compute a row that ends up in `row`: there, unless it has 16 bits."""
    return (lambda row, scratch: scratch) if row.dtype in _FORMATS else (lambda row, scratch: row)


@by_types
def store(work: Any, row: Any, width: Any, key: Any) -> Any:
    """Finish what `workspace` began: round to nearest or, with a key, at random."""
    if row.dtype not in _FORMATS:
        return lambda work, row, width, key: None
    _, encode, eps, smallest = _FORMATS[row.dtype]

    def rounded(work: Any, row: Any, width: int, key: int | None) -> None:
        for column in range(width):
            value = work[column]
            if key is not None:
                noise = float32(np.int32(_mix(key + column * COLUMN_STRIDE) >> 8)) * float32(2.0**-24)
                spacing = float_of(uint32(bits_of(value) & 0x7F800000)) * float32(eps)
                spacing = min(max(spacing, float32(smallest)), float32(2.0**120))
                units = value / spacing
                below = np.floor(units)
                value = (below + float32(noise < units - below)) * spacing
            row[column] = encode(value)

    return rounded
