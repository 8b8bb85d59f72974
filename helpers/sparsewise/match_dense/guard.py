"""A table under `match_dense` gets a subclass through which it sees each use of itself, from any code or thread.

A sparse lookup is sent to our own, which catches up just its rows. Anything else that could see or change the
numbers finds the whole table current.
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsewise import _torch
from sparsewise.grad.ownership import Hook
from sparsewise.nn import compiled, lookups
from sparsewise.nn.eager import whole
from sparsewise.table.state import table_of

_LOOKUPS: dict[Any, Any] = {
    F.embedding: lookups.sparse_embedding,
    F.embedding_bag: lookups.sparse_embedding_bag,
}
_VIEWING_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__")
# A name that is missing here costs time, and never a wrong result. `is_complex` must be missing: it is
# all that DataParallel asks before it copies the table in C++.
_BLIND = frozenset(
    """__hash__ __len__ size stride dim ndimension numel nelement element_size storage_offset is_contiguous get_device
    is_floating_point is_shared is_pinned is_inference is_conj is_neg has_names requires_grad_ retain_grad
    register_hook register_post_accumulate_grad_hook _is_view _use_count result_type empty_like zeros_like ones_like
    full_like rand_like randn_like new_empty new_zeros new_ones new_full new_tensor _has_compatible_shallow_copy_type
    lookup current_rows current_table lookup.default current_rows.default current_table.default""".split()  # noqa: SIM905
)
_CONVERSIONS = ("to", "type_as", "expand_as", "view_as", "reshape_as")  # these read only their first argument
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name in ("__get__", "__set__", "__delete__") else name


def _is_blind(func: Any, args: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return _name(func) not in _VIEWING_ATTRIBUTES
    return name in _BLIND or (name in _CONVERSIONS and not isinstance(args[0], Guarded))


class Guarded:
    """Mixed into the class of a parameter, or of a view of it."""

    plain: ClassVar[Any]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return _traced(func, args, kwargs)
        if _is_blind(func, args):
            return _torch.unguarded(func, (), args, kwargs)
        if func in _LOOKUPS and (output := _torch.unguarded(_LOOKUPS[func], (), args, kwargs)) is not None:
            return output
        return _use(func, args, kwargs)

    def __repr__(self: Any) -> str:
        return repr(self.detach().as_subclass(self.plain).requires_grad_(self.requires_grad))

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        whole(self)
        copy = _torch.unguarded(self.plain.__deepcopy__, (), (self, memo))
        unguard(copy)
        return copy


@functools.cache
def _guarded_class(plain: type) -> type:
    return type(plain)(plain.__name__, (Guarded, plain), {"plain": plain})


def guard(tensor: Tensor) -> None:
    if not isinstance(tensor, Guarded):
        tensor.__class__ = _guarded_class(type(tensor))


def unguard(tensor: Any) -> None:
    if isinstance(tensor, Guarded):
        tensor.__class__ = tensor.plain


def _traced(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Under `torch.compile`. Where the table might be written, the graph breaks."""
    with _torch.subclasses_disabled():
        if _is_blind(func, args):
            return func(*args, **kwargs)
        if func in _LOOKUPS and (output := _LOOKUPS[func](*args, **kwargs)) is not None:
            return output
        # Autograd itself forbids writing to a parameter, or to a view of one.
        trained = (
            all(each.requires_grad for each in args if isinstance(each, Tensor) and isinstance(each, Guarded))
            and torch.is_grad_enabled()
        )
        if (trained and _name(func) not in ("data", "detach") and func not in _LOOKUPS) or func is F.linear:
            args, kwargs = _torch.map_only(Guarded, compiled.whole, (args, kwargs))
            return func(*args, **kwargs)
    return _use(func, args, kwargs)


@_torch.no_compiler_inside
def _use(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func in _DIFFERENTIATING and not kwargs.get("materialize_grads"):
        # The guard must stay on meanwhile, for lookups that the backward pass repeats.
        rest = _torch.map_only(Guarded, torch.autograd.graph.get_gradient_edge, (args[1:], kwargs))
        if not any(isinstance(each, Guarded) for each in _torch.leaves(args[0])):
            return func(args[0], *rest[0], **rest[1])
    if torch.compiler.is_compiling() and not _torch.is_exporting():  # the compiler, looking at its inputs
        return _torch.unguarded(func, (), args, kwargs)
    used = [each for each in _torch.leaves((args, kwargs)) if isinstance(each, Guarded)]
    tables = [_torch.unguarded(_show, (), (each,)) for each in used]
    result = _torch.unguarded(func, (), args, kwargs)
    if type(result) is Tensor and (table := table_of(result)) is not None and table in tables:
        table.views = [*(view for view in table.views if view() is not None), weakref.ref(result)]
    if func is Tensor.detach and any(
        frame.f_code is nn.Parameter.__new__.__code__ for frame in itertools.islice(_callers(), 6)
    ):
        unguard(args[0])  # Parameter(table) wants `detach` to keep the class; the next step guards it again
        return nn.Parameter(result)
    return result


def _show(tensor: Any) -> Any:
    table = table_of(tensor)
    if table is not None:
        table.threaded |= threading.get_ident() != table.stepping_thread and not _torch.in_backward()
        table.read_whole_at = table.read_whole_at or users_line()
        whole(tensor)
    if not isinstance(tensor, nn.Parameter) or Hook.on(tensor) is None:
        unguard(tensor)  # no optimizer holds it; a view is guarded again by the next step
    return table


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while (
        frame := frame and frame.f_back
    ):  # not the asker's own, which would hold itself and its views in a cycle
        yield frame


def users_line() -> tuple[str, int]:
    """The innermost caller outside torch, this library and `copy`."""
    for frame in _callers():
        package = frame.f_globals.get("__name__", "").split(".")
        if package[0] not in ("torch", "sparsewise", "copy") or package[1:2] == ["course"]:
            return frame.f_code.co_filename, frame.f_lineno
    return "torch", 0  # a thread of autograd's
