"""Up to a cache line of floats as one value, with arithmetic that rounds as a single float's does.

LLVM vectorises plain loops by itself, but not one that prefetches, and it checks each row for overlaps first.
There are no masks for the end of a row: they double the time of a narrow one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from sparsewise.backends.numba.memory import CACHE_LINE

_INT32 = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager[kind.dtype].get_value_type(), kind.count))


def _in_every_lane(builder: Any, value: Any, count: int) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, count)(None))


def _span(bits: int) -> Any:
    @intrinsic
    def span(_: Any, row: Any) -> Any:
        """A value that tells `read` how many of `row`'s numbers to take, and that count."""
        kind = Lanes(row.dtype, max(1, bits // row.dtype.bitwidth))

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pair = context.get_value_type(kind)(None), context.get_constant(types.intp, kind.count)
            return context.make_tuple(builder, signature.return_type, pair)

        return types.Tuple((kind, types.intp))(row), emit

    return span


whole_line, half_line, quarter_line = (_span(8 * CACHE_LINE // parts) for parts in (1, 2, 4))
one_number = _span(0)


def _address(builder: Any, row: Any, column: Any, like: Any) -> Any:
    return builder.bitcast(builder.gep(row, [column]), like.type.as_pointer())


@intrinsic
def read(_: Any, row: Any, column: Any, like: Any) -> Any:
    """As many numbers as `like` has, from `row[column]` on."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(builder, *arguments), align=1)

    return like(types.CPointer(like.dtype), types.intp, like), emit


@intrinsic
def put(_: Any, row: Any, column: Any, value: Any) -> Any:
    """Write `value` from `row[column]` on, and return it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(builder, *arguments), align=1)
        return arguments[2]

    return value(types.CPointer(value.dtype), types.intp, value), emit


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, name = arguments[0].type, f"llvm.sqrt.v{value.count}f{value.dtype.bitwidth}"
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector, [vector]), name)
        return builder.call(function, arguments)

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
