"""A cache line of floats as one value, with arithmetic that rounds as a single float's does.

LLVM vectorises plain loops by itself, but not one that prefetches, and it checks each row for overlaps first.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_BITS = 512
_INT32 = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.count = dtype, _BITS // dtype.bitwidth
        self.suffix = f"v{self.count}f{dtype.bitwidth}"  # of LLVM's functions for this type
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager[kind.dtype].get_value_type(), kind.count))


def _in_every_lane(builder: Any, value: Any, count: int) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, count)(None))


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _place(
    context: Any, builder: Any, kind: Lanes, row: Any, column: Any, count: Any
) -> tuple[Any, Any, Any]:
    """The address, alignment and mask of `row[column : column + count]`."""
    address = builder.bitcast(builder.gep(row, [column]), context.get_value_type(kind).as_pointer())
    limit = _in_every_lane(builder, builder.trunc(count, _INT32), kind.count)
    return address, _INT32(1), builder.icmp_signed("<", limit.type(list(range(kind.count))), limit)


@intrinsic
def lane_count(_: Any, row: Any) -> Any:
    return types.intp(row), lambda context, *_: context.get_constant(types.intp, Lanes(row.dtype).count)


@intrinsic
def read(_: Any, row: Any, column: Any, count: Any) -> Any:
    """`row[column : column + count]`. The other lanes are zero, and their memory is not touched."""
    kind = Lanes(row.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, place = context.get_value_type(kind), _place(context, builder, kind, *arguments)
        return _call(builder, f"llvm.masked.load.{kind.suffix}.p0", vector, *place, vector(None))

    return kind(row, types.intp, types.intp), emit


@intrinsic
def put(_: Any, row: Any, column: Any, count: Any, value: Any) -> Any:
    """Set `row[column : column + count]`, and return `value`."""
    kind = Lanes(row.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _place(context, builder, kind, *arguments[:3])
        _call(builder, f"llvm.masked.store.{kind.suffix}.p0", ir.VoidType(), arguments[3], *place)
        return arguments[3]

    return kind(row, types.intp, types.intp, kind), emit


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.sqrt.{value.suffix}", arguments[0].type, *arguments)

    return value(value), emit


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    """NaN if either is, as torch's."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b = arguments
        return builder.select(
            builder.or_(builder.fcmp_ordered(">", a, b), builder.fcmp_unordered("!=", a, a)), a, b
        )

    return first(first, first), emit


def _define(operation: Callable[..., Any], instruction: str) -> None:
    """Between two values with lanes, or one and a float of its dtype."""

    def result(left: Any, right: Any) -> Lanes | None:
        kind = left if isinstance(left, Lanes) else right
        return kind if isinstance(kind, Lanes) and {left, right} <= {kind, kind.dtype} else None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        count = signature.return_type.count
        return getattr(builder, instruction)(*(_in_every_lane(builder, value, count) for value in arguments))

    type_callable(operation)(lambda _: result)
    for operands in (Lanes, Lanes), (Lanes, types.Float), (types.Float, Lanes):
        lower_builtin(operation, *operands)(emit)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
