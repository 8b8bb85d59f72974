"""A sparse gradient's way from a lookup to the parameters, where torch lacks most kernels for it."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from sparsewise import _torch

# The derivatives that take a sparse gradient. A name that is missing here costs time, and never a wrong result.
_PASSING = frozenset(
    [f"{name}Backward{overload}" for name in ("Add", "Sub", "Rsub", "Mul", "Div") for overload in "01"]
    + [
        f"{name}Backward0"
        for name in """Clone Alias Expand Neg Abs Pow Exp Exp2 Expm1 Log1P Rsqrt Reciprocal Sin Cos Tan Sinh Cosh
        Asin Acos Asinh Erf Erfc Erfinv Digamma Lgamma Round Floor Ceil Trunc Frac Sign Deg2Rad Rad2Deg NanToNum
        Addcmul Lerp FakeQuantizePerTensorAffineCachemask""".split()  # noqa: SIM905
    ]
)


def _passes(node: Any) -> bool:
    name = node.name()
    if isinstance(node, BackwardCFunction):  # someone's own, such as a straight-through estimator
        return name not in ("_LookupBackward", "CompiledFunctionBackward", "CheckpointFunctionBackward")
    if name == "DivBackward0":
        return _torch.divides_by_scalar(node)
    return name in _PASSING or hasattr(node, "variable")


def takes_sparse(node: Any) -> bool:
    """Whether a sparse gradient that enters this autograd node gets to all of the leaves behind it."""
    waiting, seen = [node], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            if not _passes(node):
                return False
            seen.add(node)
            if not getattr(node, "makes_dense", False):  # as a sharded table's exchange does
                waiting += [earlier for earlier, _ in node.next_functions]
    return True


def sum_in_float32(lookup: Any) -> None:
    """On a CPU, autograd cannot add two sparse float16 gradients. So a table's last lookup delivers their sum."""
    receiver, place = lookup.next_functions[0]
    lookups, passes = receiver.metadata.setdefault(("sparsewise", place), (weakref.WeakSet(), {}))
    lookups.add(lookup)
    lookup.register_hook(partial(_hold_back, lookups, passes))


def _hold_back(lookups: Any, passes: dict[int, Any], gradients: tuple[Any, ...], _: object) -> Any:
    this_pass = _torch.backward_pass()
    expected, held = passes.pop(this_pass, None) or (sum(map(_torch.will_run, lookups)), [])
    held.append(gradients[0])
    if len(held) < expected:
        passes[this_pass] = expected, held
        return None, *gradients[1:]
    if len(held) == 1:
        return None
    return sum(map(Tensor.float, held[1:]), held[0].float()).coalesce().half(), *gradients[1:]
