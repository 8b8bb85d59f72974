"""Every private torch name that the core needs, so that a new torch can break only this file.

The public attributes that merely start with `_`, such as a sparse tensor's `_values`, are not here.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling
from torch.distributed.utils import _verify_param_shape_across_processes
from torch.nn.parallel.distributed import _find_tensors
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])

_STAND_INS = FakeTensor, FunctionalTensor
assert_without_waiting = torch._assert_async
check_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_
in_functorch = torch._C._are_functorch_transforms_active
backward_pass, will_run = torch._C._current_graph_task_id, torch._C._will_engine_execute_node
no_compiler_inside = torch._disable_dynamo
subclasses_disabled = torch._C.DisableTorchFunctionSubclass
check_shapes_across_processes, tensors_in = _verify_param_shape_across_processes, _find_tensors
leaves, map_only = tree_leaves, tree_map_only
# These warn of an unchecked sparse tensor even when told. The operator does not, but is slower to call.
_WARNS_OF_UNCHECKED = torch.__version__.startswith(("2.11.", "2.12."))
_sparse_tensor = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default
# (function, (), arguments, options): calls it with no subclass's __torch_function__, and restores that in C.
unguarded: Callable[..., Any] = torch._C._disabled_torch_function_impl


def never_compiled(function: Function) -> Function:
    """Run it outside `torch.compile` and past the guard on tables.

    `torch.compiler.disable` does the first, but its wrappers take a twentieth of a small step.
    """

    def plainly(*arguments: Any, **options: Any) -> Any:
        return unguarded(function, (), arguments, options)

    disabled = torch._disable_dynamo(plainly)

    def run(*arguments: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            return disabled(*arguments, **options)
        # Merely asking whether the compiler is watching would crash torch 2.7, whose getter loses a reference.
        compiler = set_compiler(None)
        try:
            return unguarded(function, (), arguments, options)
        finally:
            set_compiler(compiler)

    try:
        frames = torch._C._dynamo.eval_frame
        set_compiler, action = frames.set_eval_frame, frames._FrameAction
        # Or the compiler would compile `run` itself, anew for each function and shape.
        frames.set_code_exec_strategy(run.__code__, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    except (AttributeError, TypeError):
        return cast(Function, disabled)
    return cast(Function, functools.wraps(function)(run))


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


def checkpoint_hooks(optimizer: Optimizer, kind: str) -> list[Callable[..., Any]]:
    """`kind` is as in `register_{kind}_hook`."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def gradient_hooks(parameter: Tensor) -> list[Callable[..., Any]]:
    return list((parameter._post_accumulate_grad_hooks or {}).values())


def identity(parameter: Tensor) -> int:
    """Changes when torch swaps the tensor inside this Python object, or a lazy module creates it."""
    return parameter._cdata + id(type(parameter))


def reconnect_gradient_hooks(parameter: Tensor) -> None:
    """After a swap the Python object still lists its hooks, but autograd no longer calls them."""
    parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def hidden_from_ddp(model: torch.nn.Module) -> set[str]:
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def hide_from_ddp(model: torch.nn.Module, names: set[str]) -> None:
    vars(model)["_ddp_params_and_buffers_to_ignore"] = names


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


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


def is_vmapped(tensor: Tensor) -> bool:
    """Whether it, or its gradient, may get a batch dimension."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) and any(
        level.key() == functorch.TransformType.Vmap for level in functorch.get_interpreter_stack() or ()
    )


def holds_data(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, _STAND_INS))


def is_being_differentiated_ahead(tensor: Tensor) -> bool:
    """Whether the compiler is tracing a forward and a backward pass with this stand-in."""
    return isinstance(tensor, FunctionalTensor)


def is_exporting() -> bool:
    """Older compilers take `is_exporting()` as always true."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_compiled(thing: object) -> bool:
    """Whether it is a module or a function that went through `torch.compile`."""
    if issubclass(type(thing), torch.nn.Module):
        return "dynamo_ctx" in vars(thing) or vars(thing).get("_compiled_call_impl") is not None
    return type(thing) is FunctionType and hasattr(thing, "get_compiler_config")


def under_functorch(tensor: Tensor) -> Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def marks(tensor: Tensor) -> dict[str, Any]:
    """What is noted on a tensor's memory: every alias sees it, no copy or pickle has it, and it needs no registry."""
    try:
        return tensor.untyped_storage().__dict__
    except (RuntimeError, ValueError):  # it is sparse, a wrapper, or lazy
        return {}


def _users(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


_ALONE = _users(torch.empty(1, device="cpu"))


def count_aliases(tensor: Tensor) -> int:
    """How many other tensors share its memory."""
    return _users(tensor) - _ALONE


@contextlib.contextmanager
def outside_tracers() -> Iterator[None]:
    """For real work on real tensors, at a moment when torch may be tracing or transforming a model."""
    with contextlib.ExitStack() as outside:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            outside.enter_context(_disable_current_modes())
            outside.enter_context(torch._C.DisableTorchFunction())
        if in_functorch():
            outside.enter_context(torch._C._DisableFuncTorch())
        if torch.is_inference_mode_enabled():
            outside.enter_context(torch.inference_mode(False))
        if torch.jit.is_tracing() and not torch._C._dispatch_tls_is_dispatch_key_excluded("Tracer"):
            set_trace = torch._C._set_tracing_state  # type: ignore[attr-defined]
            outside.callback(set_trace, torch._C._get_tracing_state())
            set_trace(None)
        yield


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
