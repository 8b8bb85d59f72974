"""The class through which a table sees each use of itself, from any code or thread.

`__torch_function__` sends sparse lookups to our own, and sees the uses that are no operator, such as `data_ptr`.
`__torch_dispatch__` sees what enters lower down: TorchScript, `torch.func` and the tensor constructors.
"""

from __future__ import annotations

import copy
import warnings
import weakref
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsewise import _torch
from sparsewise.match_dense.lag import Lag, Lagging, up_to_date
from sparsewise.nn import compiled, lookups

FLUSHES_BEFORE_WARNING = 5
_LOOKUPS: dict[Any, Any] = {
    F.embedding: lookups.sparse_embedding,
    F.embedding_bag: lookups.sparse_embedding_bag,
}
_ACCESSORS = ("__get__", "__set__", "__delete__")
_VIEWING_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__")
# A name that is missing here costs time, and never a wrong result. `is_complex` must be missing: it is
# all that DataParallel asks before it copies the table in C++.
_BLIND = frozenset(
    """__hash__ __len__ size stride dim ndimension numel nelement element_size storage_offset is_contiguous get_device
    is_floating_point is_shared is_pinned is_inference is_conj is_neg has_names requires_grad_ retain_grad
    register_hook register_post_accumulate_grad_hook _is_view _use_count result_type empty_like zeros_like ones_like
    full_like rand_like randn_like new_empty new_zeros new_ones new_full new_tensor _has_compatible_shallow_copy_type
    lookup current_rows current_table""".split()  # noqa: SIM905
)
_CONVERSIONS = ("to", "type_as", "expand_as", "view_as", "reshape_as")  # these read only their first argument
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl")
_FOR_SWAPPING = ("share_memory_", "module_load")
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_FOR_PLAIN_TENSORS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__format__)
_lent: weakref.WeakValueDictionary[int, Lag] = weakref.WeakValueDictionary()  # to graphs, by storage


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name in _ACCESSORS else name.partition(".")[0]


def _is_blind(func: Any, args: Any) -> bool:
    name = _name(func)
    if getattr(func, "__name__", "") in _ACCESSORS:
        return name not in _VIEWING_ATTRIBUTES
    return name in _BLIND or (name in _CONVERSIONS and not isinstance(args[0], Guarded))


class Guarded(Lagging):
    """A parameter under `match_dense`, one of its moments, or a view of either. Copies and pickles are plain."""

    _stand_in: Tensor

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        return nn.Parameter(*arguments, **options)  # for code that makes `type(parameter)(values)`

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_blind(func, args):
            return _torch.unguarded(func, (), args, kwargs)
        if func in _LOOKUPS and (output := _torch.unguarded(_LOOKUPS[func], (), args, kwargs)) is not None:
            return output
        if _takes_a_copy(func, args, kwargs):
            args, kwargs = _torch.map_only(Guarded, compiled.whole, (args, kwargs))
        return _use(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if _has_stand_ins(args, kwargs):
            return _on_stand_ins(func, args, kwargs or {})
        if _name(func) not in _BLIND:
            for each in _guarded_in(args, kwargs):
                _look_at(each, stacklevel=3)
        if torch.Tag.inplace_view in func.tags:  # it changes the tensor itself, so no alias will do
            with _torch.dispatch_disabled():
                return func(*args, **(kwargs or {}))
        unwrap = Guarded.twin.fget if func.namespace == "sparsewise" else _torch.alias  # type: ignore[attr-defined]
        plain, kwargs = _torch.map_only(Guarded, unwrap, (args, kwargs or {}))
        result = func(*plain, **kwargs)
        return args[0] if args and result is plain[0] else result

    # The compiler takes a subclass only as a wrapper of plain tensors. Its graphs get this twin.
    @property
    def twin(self) -> Tensor:
        if self.sparsewise_lag is None:
            return self._stand_in
        twin: Any = _torch.alias(self)
        twin.sparsewise_lag = self.sparsewise_lag
        self.sparsewise_lag.twins[id(self)] = twin
        _lent[_torch.address_of_storage(twin)] = self.sparsewise_lag
        return twin

    def _stable_hash_for_caching(self) -> str:
        return f"Guarded {self.shape} {self.stride()} {self.dtype} {self.device} {self.requires_grad}"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        if self.sparsewise_lag is not None and _torch.is_exporting():
            self.sparsewise_lag.flush()
        return ["twin"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: None, shape: Any, strides: Any) -> Tensor:
        if not _torch.holds_data(twin := inner["twin"]):
            return _stand_in_for(twin)
        # A graph is returning the table, detached.
        if (lag := _lent.get(_torch.address_of_storage(twin))) is not None:
            lag.flush()
        return twin

    def set_(self, *arguments: Any, **options: Any) -> Any:
        """The compiler would give a stand-in the memory of its twin, which is on the meta device."""
        return self if self.sparsewise_lag is None else super().set_(*arguments, **options)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._stand_in if self.sparsewise_lag is None else self._as_plain())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._as_plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def _as_plain(self) -> Tensor:
        plain, attributes = up_to_date(self), dict(vars(self))
        if attributes.pop("_is_param", False):
            plain = nn.Parameter(plain, requires_grad=False)
        vars(plain).update(attributes)
        vars(plain).pop("_lag", None)
        plain.requires_grad = self.requires_grad
        return plain


_torch.skip_frames(Guarded.__torch_function__)


def guard(tensor: Any, lag: Lag) -> bool:
    """False for a tensor that cannot be guarded: someone else's subclass, or one that C++ refers to."""
    if not isinstance(tensor, Guarded):
        kind = type(tensor)
        if kind not in (Tensor, nn.Parameter) or not (
            _torch.is_plain(tensor) and _torch.recast(tensor, Guarded)
        ):
            return False
        if kind is nn.Parameter:
            tensor._is_param = True  # torch's sign that a subclass is a Parameter
    tensor._lag = lag
    return True


def _unguard(tensor: Tensor) -> None:
    if _torch.recast(tensor, nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor):
        vars(tensor).pop("_is_param", None)
        del vars(tensor)["_lag"]


def _guarded_in(args: Any, kwargs: Any) -> list[Guarded]:
    return [each for each in _torch.leaves((args, kwargs)) if isinstance(each, Guarded)]


def _has_stand_ins(args: Any, kwargs: Any) -> bool:
    return any(each.sparsewise_lag is None for each in _guarded_in(args, kwargs))


def _takes_a_copy(func: Any, args: Any, kwargs: Any) -> bool:
    """Control flow takes no subclass, and a traced `linear` would take a view."""
    if _name(func) in _CONTROL_FLOW:
        return not _has_stand_ins(args, kwargs)
    return func is F.linear and _has_stand_ins(args, kwargs) and not _torch.is_exporting()


def _look_at(tensor: Guarded, stacklevel: int) -> None:
    lag = tensor.sparsewise_lag
    if lag is None or not lag.show(tensor):
        return
    lag.flushes_in_a_row += not lag.in_graphs
    if lag.flushes_in_a_row == FLUSHES_BEFORE_WARNING:
        warnings.warn(
            f"Under match_dense, this line uses all of a table of shape {tuple(tensor.shape)}, or of its moments, "
            "on every step. The result is right, but each step now costs a pass over the table. Do that less "
            "often, or read rows with the layer or sparsewise.rows.",
            stacklevel=stacklevel,
        )


@_torch.no_compiler_inside
def _use(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func in _DIFFERENTIATING and not kwargs.get("materialize_grads") and not _guarded_in(args[0], ()):
        # The guard must stay on meanwhile, for lookups that the backward pass repeats.
        rest, kwargs = _torch.map_only(Guarded, _torch.gradient_edge, (args[1:], kwargs))
        return func(args[0], *rest, **kwargs)
    with _torch.subclasses_disabled():
        used = _guarded_in(args, kwargs)
        for each in used:
            _look_at(each, stacklevel=8 if isinstance(func, FunctionType) else 6)  # the user's line
        if func in _FOR_PLAIN_TENSORS:
            args = args[0]._as_plain(), *args[1:]
        if torch.compiler.is_compiling() or not _torch.is_plain_context():
            return func(*args, **kwargs)
        for each in used:
            lag = each.sparsewise_lag
            if lag is not None and lag.table() is None and id(each) not in lag.views:
                _unguard(each)  # its optimizer is gone
        result = func(*args, **kwargs)
        if args and isinstance(args[0], Guarded) and isinstance(result, Tensor):
            return _handed_out(result, args[0], func)
        return result


def _handed_out(result: Tensor, source: Guarded, func: Any) -> Tensor:
    lag = source.sparsewise_lag
    is_unchanged = result is source and not _name(func).endswith("_")
    if not torch.is_grad_enabled() and (is_unchanged or _name(func) in _FOR_SWAPPING):
        return _torch.alias(result)  # a module would swap its parameter for a guarded one, and fail
    is_view = type(result) is Tensor and _torch.is_plain(result) and result.numel() > 0
    if lag is None or not is_view or _torch.address_of_storage(result) != _torch.address_of_storage(source):
        return result
    if not torch.is_grad_enabled():
        result = result.detach()  # it would claim to require a gradient
    if not result.requires_grad and guard(result, lag):
        lag.views[id(result)] = result
    return result


def _stand_in_for(twin: Tensor) -> Guarded:
    """What the compiler traces with: a wrapper with no memory and no lag."""
    wrapper = Tensor._make_wrapper_subclass(
        Guarded, twin.shape, twin.stride(), twin.storage_offset(), dtype=twin.dtype, device=twin.device
    )
    wrapper._stand_in = twin
    return wrapper


def _on_stand_ins(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A graph reads a current copy of the table. Where it might write to that copy, the graph breaks."""
    name = _name(func)
    if name in ("detach", "alias"):
        return _stand_in_for(func(args[0].twin))
    reads = name not in _BLIND and not _torch.is_exporting()
    if reads and _torch.backward_pass() == -1:
        # Autograd itself forbids writing to a view of a parameter.
        is_writable_view = func.is_view and not (args[0].requires_grad and torch.is_grad_enabled())
        if is_writable_view or _guarded_in(_torch.written_by(func, args, kwargs), ()):
            raise _torch.GraphBreak(func)
    args, kwargs = _torch.map_only(
        Guarded, lambda each: compiled.whole(each.twin) if reads else each.twin, (args, kwargs)
    )
    return func(*args, **kwargs)
