"""Reading and rounding 16-bit floats, by their bits: old cards and the interpreter cannot convert bfloat16."""

import triton
import triton.language as tl

from sparsewise.backends import formula

_COLUMN_STRIDE = tl.constexpr(formula.COLUMN_STRIDE)


@triton.jit
def load(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As float32, with zeros outside the mask."""
    if at.dtype.element_ty == tl.bfloat16:
        bits = tl.load(at.to(tl.pointer_type(tl.uint16), bitcast=True), mask, other=0)
        value = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        value = tl.load(at, mask, other=0.0).to(tl.float32)
    return value


@triton.jit
def store(at: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Rounded to nearest."""
    if at.dtype.element_ty == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        tl.store(at.to(tl.pointer_type(tl.uint16), bitcast=True), bits.to(tl.uint16), mask)
    else:
        tl.store(at, value.to(at.dtype.element_ty), mask)


@triton.jit
def root(square: tl.tensor) -> tl.tensor:
    """`tl.sqrt` takes a denormal number for 0, which shows beside a tiny `eps`."""
    tiny = square < 2.0**-100
    return tl.sqrt(square * tl.where(tiny, 2.0**64, 1.0)) * tl.where(tiny, 2.0**-32, 1.0)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = bits.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def at_random(
    value: tl.tensor, weights: tl.tensor, row: tl.tensor, column: tl.tensor, steps: tl.tensor, seed: tl.tensor,
    stepped: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One of the two nearest numbers that `weights` can hold, by the same noise as the other backends.

    `row` counts in the whole table, of which `weights` may be a shard.
    """
    if weights.dtype.element_ty != tl.float32:
        key = _mix(seed).to(tl.int64) + tl.load(steps).to(tl.int64)
        key = _mix(key + 1 if stepped else -key - 1)
        noise = _mix(_mix(_mix(row) + key)[:, None] + (column.to(tl.uint32) * _COLUMN_STRIDE)[None, :])
        exponent = (value.to(tl.int32, bitcast=True) >> 23) & 0xFF
        if weights.dtype.element_ty == tl.bfloat16:
            exponent = tl.minimum(tl.maximum(exponent - 7, 1), 247)
        else:
            exponent = tl.minimum(tl.maximum(exponent - 10, 103), 247)
        # By the spacing's inverse, since a GPU's division is not exact.
        units = value * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        below = tl.floor(units)
        up = (noise >> 8).to(tl.float32) * 5.9604644775390625e-08 < units - below
        value = (below + up.to(tl.float32)) * (exponent << 23).to(tl.float32, bitcast=True)
    return value
