"""Every private torch name that the core needs, so that a new torch can break only this file.

The public attributes that merely start with `_`, such as a sparse tensor's `_values`, are not here.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.distributed.utils import _verify_param_shape_across_processes
from torch.nn.parallel.distributed import _find_tensors
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import register_pytree_node, tree_leaves, tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

_STAND_INS = FakeTensor, FunctionalTensor
assert_without_waiting = torch._assert_async
count_a_write = torch._C._increment_version  # on each of several tensors
check_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_
in_functorch = torch._C._are_functorch_transforms_active
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
GraphBreak = UnsupportedOperatorException  # when a stand-in raises it
running_node = torch._C._current_autograd_node
backward_pass, will_run = torch._C._current_graph_task_id, torch._C._will_engine_execute_node
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
no_compiler_inside = torch._disable_dynamo
subclasses_disabled = torch._C.DisableTorchFunctionSubclass
functions_disabled, dispatch_disabled = torch._C.DisableTorchFunction, torch._C._DisableTorchDispatch
check_shapes_across_processes, tensors_in = _verify_param_shape_across_processes, _find_tensors
leaves, map_only, register_container = tree_leaves, tree_map_only, register_pytree_node
# These warn of an unchecked sparse tensor even when told. The operator does not, but is slower to call.
_WARNS_OF_UNCHECKED = torch.__version__.startswith(("2.11.", "2.12."))
_sparse_tensor = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default
# (function, (), arguments, options): calls it with no subclass's __torch_function__, and restores that in C.
unguarded: Callable[..., Any] = torch._C._disabled_torch_function_impl


def never_compiled(function: Function) -> Function:
    """Run it outside `torch.compile` and past the guard on tables.

    `torch.compiler.disable` does the first, but its wrappers take a twentieth of a small step.
    """

    disabled = torch._disable_dynamo(lambda arguments, options: unguarded(function, (), arguments, options))

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        if not is_skipped or is_dynamo_compiling():
            return disabled(arguments, options)
        return unguarded(function, (), arguments, options)

    is_skipped = skip_frames(run)
    return cast(Function, run)


def skip_frames(function: Any) -> bool:
    """Keep the compiler from starting on `function` or on what it calls. False if it cannot be told."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return False
    return True


def hooked_on_demand(step: Function) -> Function:
    """torch wraps `step` in its hooks and a profiler label, a tenth of a small step. Do so only when in use."""
    hooked = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(self: Optimizer, *arguments: Any, **options: Any) -> Any:
        watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or profiler._is_profiler_enabled
        )
        return (hooked if watched else step)(self, *arguments, **options)

    choose.hooked = True  # type: ignore[attr-defined]  # torch's sign not to wrap it again
    return cast(Function, choose)


def apply_outside_functorch(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Its `apply`, without the Python that prepares the arguments for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def checkpoint_hooks(optimizer: Optimizer, kind: str) -> list[Callable[..., Any]]:
    """`kind` is as in `register_{kind}_hook`."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def gradient_hooks(parameter: Tensor) -> list[Callable[..., Any]]:
    return list((parameter._post_accumulate_grad_hooks or {}).values())


def is_last_hook(handle: Any) -> bool:
    return next(reversed(handle.hooks_dict_ref())) == handle.id


def identity(parameter: Tensor) -> int:
    """Changes when torch swaps the tensor inside this Python object, or a lazy module creates it."""
    return parameter._cdata + id(type(parameter))


def reconnect_gradient_hooks(parameter: Tensor) -> None:
    """After a swap the Python object still lists its hooks, but autograd no longer calls them."""
    parameter._backward_hooks = parameter._backward_hooks
    parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def mark_parameters_changed(module: torch.nn.Module) -> None:
    """Older compilers check a module's parameters anew only after a write to their dict."""
    held = dict(module._parameters)
    module._parameters.update(dict.fromkeys(held))
    module._parameters.update(held)


def hidden_from_ddp(model: torch.nn.Module) -> set[str]:
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def hide_from_ddp(model: torch.nn.Module, names: set[str]) -> None:
    vars(model)["_ddp_params_and_buffers_to_ignore"] = names


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def divides_by_scalar(node: Any) -> bool:
    """Of a division's node. It must not unpack the divisor, which would make a checkpoint recompute."""
    divisor = getattr(node._raw_saved_other, "data", None)
    return (
        not divisor.dim() if isinstance(divisor, Tensor) else divisor is None and not node._saved_other.dim()
    )


def raggedness(jagged: Any) -> dict[str, Any]:
    """With these options, `nested_tensor_from_jagged` gives other values the same structure."""
    return {
        "offsets": jagged.offsets(), "lengths": jagged.lengths(), "jagged_dim": jagged._ragged_idx,
        "min_seqlen": jagged._maybe_min_seqlen, "max_seqlen": jagged._maybe_max_seqlen,
    }  # fmt: skip


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [given.get(each.name) for each in declared if each.is_write]


def _traced_as(tensor: Tensor) -> Tensor:
    return vars(tensor).get("_stand_in", tensor)


def holds_data(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(_traced_as(tensor), _STAND_INS))


def is_being_differentiated_ahead(tensor: Tensor) -> bool:
    """Whether the compiler is tracing a forward and a backward pass with this stand-in."""
    return isinstance(_traced_as(tensor), FunctionalTensor)


def is_exporting() -> bool:
    """Older compilers take `is_exporting()` as always true."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_compiled(thing: object) -> bool:
    """Whether it is a module or a function that went through `torch.compile`."""
    if issubclass(type(thing), torch.nn.Module):
        return "dynamo_ctx" in vars(thing) or vars(thing).get("_compiled_call_impl") is not None
    return type(thing) is FunctionType and hasattr(thing, "get_compiler_config")


def _bits(*keys: str) -> int:
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)) for key in keys)
    return functools.reduce(operator.or_, (each.raw_repr() for each in sets))


_keys_of, _keys_in_force = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set
_DEVICES = "CPU", "CUDA", "MPS", "XPU"
_AUTOCAST = _bits(*(f"Autocast{device}" for device in _DEVICES))
_UNUSUAL_FOR_TENSORS = ~(_AUTOCAST | _bits("ADInplaceOrView", "AutogradCPU", *_DEVICES))
_USUAL_CONTEXT, _PYTHON_MODES = (
    _bits("BackendSelect", "ADInplaceOrView"),
    _bits("Python", "PythonTLSSnapshot"),
)


def is_plain(tensor: Tensor) -> bool:
    """Whether its numbers are simply what its memory holds, and no subclass has a say in its operators."""
    kind = type(tensor)
    return (
        (kind is Tensor or getattr(kind, "__torch_function__", None) is unguarded)
        and not _keys_of(tensor).raw_repr() & _UNUSUAL_FOR_TENSORS
        # With no memory behind it, its address is just its offset.
        and (tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize or tensor.numel() == 0)
    )


def is_plain_context() -> bool:
    """Whether torch needs to see no operator: nothing traces, transforms, or carries tangents."""
    unusual = _keys_in_force().raw_repr() & ~_USUAL_CONTEXT
    if unusual == _PYTHON_MODES:
        unusual = not all(getattr(mode, "only_watches", False) for mode in _get_current_dispatch_mode_stack())
    return not unusual and forward_ad._current_level < 0


def in_plain_context(work: Callable[..., Result], *arguments: Any) -> Result:
    """For real work on real tensors, at a moment when torch may be tracing or transforming a model."""
    if is_plain_context():
        return work(*arguments)
    keys = map(torch._C.DispatchKeySet.from_raw_repr, (_USUAL_CONTEXT, _AUTOCAST | _PYTHON_MODES))
    with contextlib.ExitStack() as outside:
        outside.enter_context(functions_disabled())
        outside.callback(torch._C._set_tracing_state, torch._C._get_tracing_state())  # type: ignore[attr-defined]
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        outside.enter_context(torch._C._ForceDispatchKeyGuard(*keys))
        return work(*arguments)


def alias(tensor: Tensor) -> Tensor:
    """A plain tensor on the same memory, unknown to autograd. No subclass or mode sees it being made."""
    with functions_disabled(), dispatch_disabled():
        return tensor.data


def address_of_storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _count_users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


_ALONE = _count_users(torch.UntypedStorage(1, device="cpu")) + 1


def count_aliases(storage: torch.UntypedStorage) -> int:
    """How many tensors use it, besides the first."""
    return _count_users(storage) - _ALONE


def gradient_edge(tensor: Tensor) -> Any:
    with functions_disabled(), dispatch_disabled(), torch.inference_mode(False):
        return torch.autograd.graph.get_gradient_edge(tensor)


def is_held_natively(tensor: Any) -> bool:
    """Whether C++ refers to it: TorchScript, DLPack, stock DDP. A graph's node for its gradient does not count."""
    users = tensor._use_count()
    if users != 2 or not tensor.requires_grad:
        return users > 1
    node = gradient_edge(tensor).node  # a new node is a third user
    return node is None or tensor._use_count() > 2


def _python_references_to_node(tensor: Tensor) -> int:
    """Counted while a graph holds the node, which some versions of torch count too."""
    with functions_disabled(), dispatch_disabled(), torch.inference_mode(False), torch.enable_grad():
        view: Any = tensor.view_as(tensor)
    return sys.getrefcount(view.grad_fn.next_functions[0][0])


_UNHELD = _python_references_to_node(torch.empty(1, device="cpu", requires_grad=True))


def recast(tensor: Any, kind: type[Tensor]) -> bool:
    """Give a leaf another class, in the dispatcher too. It keeps its identity, memory, gradient and hooks.

    False if that cannot be done, because something else refers to the tensor inside the Python object.
    """
    if not tensor.is_leaf or is_held_natively(tensor):
        return False
    node = gradient_edge(tensor).node if tensor._use_count() > 1 else None
    # One of them is `node`. Another holder's hooks on it would be lost.
    if node is not None and _python_references_to_node(tensor) > _UNHELD + 1:
        return False
    with dispatch_disabled(), torch.inference_mode(tensor.is_inference()):
        other = Tensor._make_subclass(kind, tensor, tensor.requires_grad)
    if getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype:
        other.grad_dtype = tensor.grad_dtype
    try:
        other.grad = tensor.grad
        torch._C._swap_tensor_impl(tensor, other)
    except RuntimeError:
        return False
    tensor.__class__, other.__class__, other.grad = kind, type(tensor), None
    other._backward_hooks = None
    reconnect_gradient_hooks(tensor)
    if node is not None:  # an earlier graph still ends in the old tensor
        node.register_prehook(functools.partial(_pass_on, tensor))
    return True


def _pass_on(tensor: Tensor, gradients: tuple[Tensor | None]) -> tuple[None]:
    if gradients[0] is not None:
        torch.autograd.backward([gradient_edge(tensor)], gradients)
    return (None,)


def sparse_tensor(indices: Tensor, values: Tensor, shape: torch.Size, coalesced: bool) -> Tensor:
    """Unchecked."""
    if not _WARNS_OF_UNCHECKED:
        return torch.sparse_coo_tensor(
            indices, values, shape, device=values.device, is_coalesced=coalesced, check_invariants=False
        )
    return _sparse_tensor(
        indices.shape[0], values.dim() - 1, shape, indices, values, dtype=values.dtype, layout=torch.sparse_coo,
        device=values.device, is_coalesced=coalesced,
    )  # fmt: skip
