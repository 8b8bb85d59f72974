"""Raw access to rows from compiled code: addresses, pointers, prefetching, copies and bit casts."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from sparsewise.backends.numba.jit import inner

CACHE_LINE = 64  # bytes
_STREAMED_AT_ONCE = 32  # bytes
_WORTH_STREAMING = 2 << 20  # bytes a thread: more than its own cache holds
_BYTES_AHEAD = 8192  # between asking for a row and using it
_PREFETCHED_BYTES = 1024  # the hardware follows a longer row by itself
_SECOND_LEVEL = 2  # the cache that a prefetch fills


@intrinsic
def array_at(_: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """The C-ordered array at a tensor's `data_ptr()`, or None for None."""
    if address == types.none:
        return types.none(address, shape, dtype), lambda context, *_: context.get_dummy_value()
    kind = types.Array(dtype.dtype, len(shape), "C")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, sizes = context.make_array(kind)(context, builder), cgutils.unpack_tuple(builder, arguments[1])
        strides = [context.get_constant(types.intp, kind.dtype.bitwidth // 8)]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(arguments[0], array.data.type)
        return populate_array(array, data, sizes, strides, strides[-1], None)._getvalue()

    return kind(types.intp, types.UniTuple(types.intp, len(shape)), dtype), emit


@intrinsic
def row_of(_: Any, array: Any, index: Any) -> Any:
    """A pointer to `array[index]` in a C-ordered array, or None for None. Loops over pointers vectorise."""
    if array == types.none:
        return types.none(array, index), lambda context, *_: context.get_dummy_value()

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = context.make_array(array)(context, builder, arguments[0])
        offset = context.cast(builder, arguments[1], index, types.intp)
        if array.ndim == 2:
            offset = builder.mul(offset, builder.extract_value(fields.shape, 1))
        return builder.gep(fields.data, [offset])

    return types.CPointer(array.dtype)(array, index), emit


@inner
def mapped(places: Any, index: int) -> Any:
    if places is None:
        return np.int64(index)
    return np.int64(places[index])


@intrinsic
def _count(_: Any, arrays: Any) -> Any:
    """How many are not None."""
    count = sum(array != types.none for array in arrays)
    return types.intp(arrays), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def _itemsize(_: Any, pointers: Any) -> Any:
    """The largest behind these pointers. Unlike an array's `itemsize` it is a constant, and cheap to divide by."""
    size = max(pointer.dtype.bitwidth // 8 for pointer in pointers if pointer != types.none)
    return types.intp(pointers), lambda context, *_: context.get_constant(types.intp, size)


@intrinsic
def prefetch(_: Any, pointers: Any, index: Any) -> Any:
    """Ask for `pointer[index]` of each pointer in a tuple that is not None. Any address is safe to ask for."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int32 = ir.IntType(32)
        to_read, as_data = int32(0), int32(1)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        for pointer_type, pointer in zip(pointers, cgutils.unpack_tuple(builder, arguments[0]), strict=True):
            if pointer_type != types.none:
                address = builder.bitcast(builder.gep(pointer, [arguments[1]]), cgutils.voidptr_t)
                builder.call(function, [address, to_read, int32(_SECOND_LEVEL), as_data])
        return context.get_dummy_value()

    return types.none(pointers, types.intp), emit


@inner
def prefetch_rows(rows: Any, width: int) -> None:
    """A cache line of each row in turn, so that the waits for their pages overlap."""
    count, in_line = min(width, _PREFETCHED_BYTES // _itemsize(rows)), CACHE_LINE // _itemsize(rows)
    column = 0
    while column < count:
        prefetch(rows, column)
        column += in_line
    if column != count:  # such rows straddle lines
        prefetch(rows, count - 1)


@inner
def look_ahead(array: Any, together: Any) -> int:
    """How many rows early to ask for a row like this array's, from each of the arrays `together`."""
    size = min(max(array.strides[0], 2 * CACHE_LINE), _PREFETCHED_BYTES)
    return _BYTES_AHEAD // (size * _count(together))


@inner
def worth_streaming(array: Any, threads: int) -> bool:
    """Whether to write these rows past the cache, which spares reading the old contents of their memory."""
    aligned = (array.ctypes.data | array.strides[0]) % _STREAMED_AT_ONCE == 0
    return aligned and len(array) * array.strides[0] >= threads * _WORTH_STREAMING


@intrinsic
def _stream(_: Any, source: Any, target: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        piece = ir.VectorType(ir.IntType(32), _STREAMED_AT_ONCE // 4).as_pointer()
        source, target = (builder.bitcast(pointer, piece) for pointer in arguments[:2])
        pieces = builder.udiv(arguments[2], arguments[2].type(_STREAMED_AT_ONCE))
        with cgutils.for_range(builder, pieces) as loop:
            value = builder.load(builder.gep(source, [loop.index]), align=1)
            write = builder.store(value, builder.gep(target, [loop.index]), align=_STREAMED_AT_ONCE)
            write.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.none(source, target, types.intp), emit


@inner
def copy(source: Any, target: Any, count: int, streaming: bool) -> None:
    if streaming:
        _stream(source, target, count * _itemsize((target,)))
    else:
        for index in range(count):
            target[index] = source[index]


def _bit_cast(source: Any, target: Any) -> Any:
    @intrinsic
    def cast(_: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), emit

    return cast


bits_of = _bit_cast(types.float32, types.uint32)
float_of = _bit_cast(types.uint32, types.float32)
