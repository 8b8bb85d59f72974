"""Counts what a step asks of a GPU, with or without one: kernels launched, and waits for their results.

An operator counts as one launch, although some, such as a sort, start several kernels. On a CPU, every tensor is
taken to be on the GPU except a scalar that was not computed from one, such as torch's step counters.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sparsewise._torch import leaves, sparse_tensor
from sparsewise.backends import reference

_READS_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_NO_KERNEL = ("empty", "new_empty", "_sparse_coo_tensor", "_coalesced_", "_unsafe_view", "_record_function")
_LAUNCHES = {
    ("triton.runtime.jit", "run"),
    ("triton.runtime.interpreter", "run"),
    ("sparsewise.backends.triton.launching", "__call__"),
}
_WRITTEN = {"_local_scalar_dense": "item", "lift_fresh": "torch.tensor", "_unique2": "unique"}
_CPU_ONLY = (reference.check_ids.__code__, reference.is_summed.__code__)


class Call(NamedTuple):
    """An operator, a Triton kernel or a read by the host. One on host scalars neither launches nor waits."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    launches: bool
    waits: bool

    @property
    def label(self) -> str:
        """Its name as a reader would write it."""
        if self.waits and self.name.startswith("index"):
            return "tensor[mask]"
        return _WRITTEN.get(self.name, self.name.strip("_"))


class Counts(NamedTuple):
    calls: list[Call]

    @property
    def launches(self) -> int:
        return sum(call.launches for call in self.calls)

    @property
    def waits(self) -> int:
        return sum(call.waits for call in self.calls)

    def __repr__(self) -> str:
        return f"Counts(launches={self.launches}, waits={self.waits})"


def count(step: Callable[[], object], device: torch.device | str = "cpu") -> Counts:
    """Call `step` once. Leave out an optimizer's first step, which also allocates its state.

    >>> ids = torch.tensor([3, 1, 3])
    >>> count(lambda: (ids + 1).unique())
    Counts(launches=2, waits=1)
    """
    counter, profiler = _Counter(torch.device(device).type == "cpu"), sys.getprofile()
    # The profiler sees one thread, and a GPU's backward pass would run in another.
    with torch.autograd.set_multithreading_enabled(False), counter:
        sys.setprofile(counter.see_python)
        try:
            step()
        finally:
            sys.setprofile(profiler)
    return Counts(counter.calls)


def _stored(values: Any) -> list[Tensor]:
    """The tensors among them, with a sparse one's values in its place."""
    tensors = [each for each in leaves(values) if isinstance(each, Tensor)]
    return [each._values() if each.is_sparse else each for each in tensors]


def _shapes(tensors: list[Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(each.shape) for each in tensors)


def _is_arriving(gradient: Tensor) -> bool:
    """Autograd stores such a gradient as it is, but copies it while a dispatch mode holds references to its parts."""
    return (
        isinstance(torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]
        and not torch.is_grad_enabled()
        and gradient.is_sparse
        and gradient._indices().is_contiguous()
        and gradient._values().is_contiguous()
    )


class _Counter(TorchDispatchMode):
    only_watches = True  # so sparsewise runs its kernels as usual

    def __init__(self, on_cpu: bool) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.on_cpu = on_cpu
        self.computed: weakref.WeakSet[Any] = weakref.WeakSet()  # memory that a kernel would have written
        self.uncounted: FrameType | None = None  # a call whose inner work a GPU would not see

    def on_gpu(self, tensor: Tensor) -> bool:
        if not self.on_cpu:
            return not tensor.is_cpu
        memory = tensor.untyped_storage()
        return tensor.dim() > 0 or memory.nbytes() > tensor.itemsize or memory in self.computed

    def see_python(self, frame: FrameType, event: str, callee: Any) -> None:
        """Triton's launches, `tolist` and `numpy` pass no dispatcher."""
        if self.uncounted is not None:
            if frame is self.uncounted and event == "return":
                self.uncounted = None
            elif frame.f_code.co_name == "_patch_lang":
                sys.setprofile(
                    None
                )  # or the interpreter is five times slower; its last copies turn it on again
        elif event == "call" and frame.f_code in _CPU_ONLY:
            self.uncounted = frame
        elif event == "call" and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _LAUNCHES:
            self.uncounted, given = frame, dict(frame.f_locals)
            kernel = getattr(given["self"], "kernel", None) or given["self"]
            with torch._C.DisableTorchFunction():
                self.calls.append(Call(kernel.fn.__name__, _shapes(_stored(given)), True, False))
        elif event == "c_call" and self.on_cpu and getattr(callee, "__name__", "") in ("tolist", "numpy"):
            with torch._C.DisableTorchFunction():  # on a GPU, these show as a copy to the host
                if isinstance(tensor := callee.__self__, Tensor):
                    self.calls.append(Call(callee.__name__, _shapes([tensor]), False, self.on_gpu(tensor)))

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operator is torch.ops.aten.clone.default and _is_arriving(gradient := arguments[0]):
            return sparse_tensor(gradient._indices(), gradient._values(), gradient.shape, False)
        result = operator(*arguments, **(options or {}))
        if self.uncounted is not None:
            sys.setprofile(self.see_python)
        else:
            with torch._C.DisableTorchFunction():  # or a table under match_dense would catch up
                self.see_operator(operator, arguments, options or {}, result)
        return result

    def see_operator(self, operator: Any, arguments: Any, options: dict[str, Any], result: Any) -> None:
        name, tags = operator.overloadpacket.__name__, set(operator.tags)
        given, made = _stored((arguments, options)), _stored(result)
        places = {self.on_gpu(each) for each in given + made}
        if name in ("index", "index_put", "index_put_"):  # only a mask's size is unknown
            waits = any(each.dtype == torch.bool for each in _stored(arguments[1]))
        elif name in ("copy_", "_to_copy") and not self.on_cpu:
            waits = len(places) == 2 and not (options.get("non_blocking") or arguments[2:] == (True,))
        else:  # `lift_fresh` is how `torch.tensor` sends a list
            waits = bool(tags & _READS_DATA) or name in ("_coalesce", "lift_fresh")
        is_free = operator.is_view or torch.Tag.inplace_view in tags or name.startswith(_NO_KERNEL)
        launches = not is_free and (result is None or any(each.numel() for each in made))
        if not (launches or waits):
            return
        if on_gpu := True in places:
            schema = zip(operator._schema.arguments, arguments, strict=False)
            written = [value for each, value in schema if each.alias_info and each.alias_info.is_write]
            self.computed.update(each.untyped_storage() for each in made + _stored(written))
        self.calls.append(Call(name, _shapes(given + made), launches and on_gpu, waits and on_gpu))
