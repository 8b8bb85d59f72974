"""Watches the step through hooks and a function mode, and notes the faults that show while it runs."""

from __future__ import annotations

import contextlib
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from sparsewise import _torch
from sparsewise.diagnosis import graph, layouts
from sparsewise.diagnosis.report import Finding
from sparsewise.diagnosis.snapshot import Snapshot
from sparsewise.diagnosis.trail import Trail, is_empty, numbers_in
from sparsewise.diagnosis.training import Training, parameters_of, parts_of
from sparsewise.diagnosis.updates import Update, is_lazy
from sparsewise.table.state import table_of

_GROWTH = 10  # stored rows per row of the table


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


class _Calls(TorchFunctionMode):
    """Shows the watch each call to torch, and changes none."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator") is not None:  # the garbage collector does not list torch's generators
            self.watch.snapshot.keep(kwargs["generator"])
        if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            self.watch.before_backward([args[0]] if isinstance(args[0], Tensor) else args[0])
        elif func is torch._amp_foreach_non_finite_check_and_unscale_:
            self.watch.before_unscale(args[0])
        elif func in (F.embedding, F.embedding_bag) and kwargs.get("sparse"):
            self.watch.before_torchs_lookup(args[1])
        return func(*args, **kwargs)


class Watch(contextlib.ExitStack):
    def __init__(self, training: Training, snapshot: Snapshot) -> None:
        super().__init__()
        self.training, self.snapshot = training, snapshot
        self.findings: list[Finding] = []
        self.notes: list[Finding] = []
        self.trails: dict[Tensor, Trail] = {}
        self.strangers: set[Tensor] = set()  # leaves in the loss that are neither the model's nor trained
        self.blocked: set[Tensor] = set()  # leaves that the last backward pass could not reach
        self.risky_to_compile: list[Tensor] = []
        self.calls = self.backward_passes = 0
        self.steps: Counter[Optimizer] = Counter()
        self.skips: Counter[Optimizer] = Counter()
        self.stepping: Optimizer | None = None
        self._updates: list[Update] = []
        # The backward passes whose gradients each optimizer had unscaled, and stepped on.
        self._unscaled: defaultdict[Optimizer, set[int]] = defaultdict(set)
        self._stepped_on: defaultdict[Optimizer, set[int]] = defaultdict(set)
        self._stepped_bare: defaultdict[Optimizer, set[int]] = defaultdict(set)
        self._copies: dict[graph.Node, int] = {}  # how often its parameter had been stepped when first seen
        self._times_stepped: Counter[Tensor] = Counter()
        self._compiled: dict[
            Tensor, bool
        ] = {}  # tables that torch looks up in compiled code; with fullgraph?
        self._read_at: defaultdict[Tensor, list[tuple[str, int] | None]] = defaultdict(list)  # for each step

    def __enter__(self) -> Watch:
        self.enter_context(torch.compiler.set_stance("force_eager"))  # a compiled graph hides its operations
        self.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self.enter_context(register_optimizer_step_post_hook(self._after_step))
        for parameter in self.training.with_values():
            if parameter.is_leaf:
                parameter.grad = None  # what is left from earlier training is not this step's doing
        return self

    def note(self, code: str, *about: Any, **facts: Any) -> None:
        self.findings.append(self.training.finding(code, *about, **facts))

    def has_seen(self, steps: int) -> bool:
        expected = [
            optimizer
            for optimizer in self.training.optimizers
            if any(parameter.requires_grad for parameter in parameters_of(optimizer))
        ]
        return self.calls >= steps and all(self.steps[optimizer] >= steps for optimizer in expected)

    def call(self, step: Callable[[], object]) -> None:
        self.calls, self.stepping = self.calls + 1, None
        self._follow_gradients()
        try:
            with _Calls(self):
                step()
        finally:
            self._judge_scaling(finished=False)
        self._judge_scaling(finished=True)

    def _follow_gradients(self) -> None:
        for parameter in self.training.with_values():
            if parameter.requires_grad and parameter.is_leaf and parameter not in self.trails:
                trail = self.trails[parameter] = Trail(
                    parameter, bool(self.training.lookup_layers(parameter))
                )
                self.enter_context(parameter.register_hook(partial(self._before_arrival, trail)))
                hooks = parameter._backward_hooks or {}
                for key in list(hooks)[:-1]:  # ours goes first, to see the gradient as it was computed
                    hooks[key] = hooks.pop(key)
                self.enter_context(parameter.register_post_accumulate_grad_hook(self._after_arrival))

    def _before_arrival(self, trail: Trail, gradient: Tensor) -> None:
        trail.before_arrival(gradient, self.trails.values())

    def _after_arrival(self, parameter: Tensor) -> None:
        trail = self.trails[parameter]
        trail.after_arrival(self.backward_passes, self.trails.values())
        self.findings += layouts.needlessly_dense(self.training, parameter, trail.readers)

    def before_backward(self, losses: Any) -> None:
        self.backward_passes += 1
        self._follow_gradients()
        nodes = graph.nodes_from(loss.grad_fn for loss in losses if isinstance(loss, Tensor))
        self.blocked = graph.behind_blocked_lookups(nodes)
        if any(map(graph.is_log_of_sigmoid, nodes)):
            self.note("log-sigmoid")
        for parameter, readers in graph.readers(nodes).items():
            if parameter in self.trails:
                times = self._times_stepped[parameter]
                for node in readers:
                    if graph.operation(node) in graph.COPIES and self._copies.setdefault(node, times) < times:
                        self.note("reads-a-copy", parameter)
                self.trails[parameter].readers = {
                    (graph.operation(n), graph.gives_sparse(n)) for n in readers
                }
                if parameter in self._compiled and (len(readers) > 1 or self._compiled[parameter]):
                    self.risky_to_compile.append(parameter)
            else:
                self.strangers.add(parameter)

    def before_torchs_lookup(self, weight: Tensor) -> None:
        for caller in (
            frame.f_locals.get("self") for frame in _callers() if "_dynamo" in frame.f_code.co_filename
        ):
            if (
                type(caller).__name__ == "OptimizeContext"
                and _torch.unguarded(table_of, (), (weight,)) is None
            ):
                self._compiled[weight] = getattr(caller, "fullgraph", False)

    def before_unscale(self, tensors: list[Tensor]) -> None:
        addresses = {numbers_in(tensor).data_ptr() for tensor in tensors}
        for optimizer in self.training.optimizers:
            for trail in self._trails_of(optimizer):
                gradient = trail.parameter.grad
                if gradient is not None and numbers_in(gradient).data_ptr() in addresses:
                    self._unscaled[optimizer].add(trail.backward_pass)
                    self._use(trail)

    def _trails_of(self, optimizer: Optimizer) -> list[Trail]:
        return [self.trails[parameter] for parameter in parameters_of(optimizer) if parameter in self.trails]

    def _use(self, trail: Trail) -> None:
        trail.look_for_tampering(self.trails.values())
        trail.used = True
        if not is_empty(trail.parameter.grad):
            for code in sorted(trail.faults):
                self.note(code, trail.parameter)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self.stepping is not None or optimizer not in parts_of(optimizer):
            return None  # a subclass calling its parent's step, or a wrapper
        self.snapshot.keep(optimizer)  # the caller may not have mentioned it
        self.training.adopt(optimizer)
        scaler = torch.amp.GradScaler
        checked = any(
            f.f_code.co_name == "step" and isinstance(f.f_locals.get("self"), scaler) for f in _callers()
        )
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._with_gradients(optimizer, checked)
            return None

        def watched() -> Any:  # the gradients exist only once the optimizer has called this
            first, self.stepping = self.stepping is None, None
            loss = closure()
            if first:
                self._with_gradients(optimizer, checked=True)
            self.stepping = optimizer
            return loss

        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched}

    def _with_gradients(self, optimizer: Optimizer, checked: bool) -> None:
        self._updates = []
        if not getattr(optimizer, "found_inf", False):  # a fused optimizer skips the step by itself
            self.steps[optimizer] += 1
            for group in optimizer.param_groups:
                for trail in filter(None, map(self.trails.get, group["params"])):
                    if trail.parameter.grad is not None:
                        self._apply(trail, optimizer)
                        self._updates.append(Update(self.training, optimizer, trail, group.get("lr")))
                        self._stepped_on[optimizer].add(trail.backward_pass)
                        if not checked:
                            self._stepped_bare[optimizer].add(trail.backward_pass)
        self.stepping = optimizer

    def _apply(self, trail: Trail, optimizer: Optimizer) -> None:
        parameter, gradient = trail.parameter, trail.parameter.grad
        self._use(trail)
        self._times_stepped[parameter] += 1
        if (table := _torch.unguarded(table_of, (), (parameter,))) is not None:
            self._read_at[parameter].append(table.read_whole_at)
            table.warned = True  # until it is restored: the report has a note instead
        if gradient is None or is_empty(gradient):
            return
        if trail.applied_by not in (None, optimizer) and trail.parts:
            self.note("stepped-twice", parameter, optimizer)
        trail.applied_by, trail.reached, trail.ever_applied = optimizer, True, True
        if gradient.is_sparse and is_lazy(optimizer, parameter):
            self.notes.append(self.training.finding("lazy-updates", parameter, optimizer))
        if gradient.is_sparse and trail.parts > 1 and "missing-zero-grad" not in trail.faults:
            stored, rows = gradient._nnz(), gradient.shape[: gradient.sparse_dim()].numel()
            if stored > _GROWTH * rows:
                self.note("gradient-grows", parameter, parts=trail.parts, stored=stored, rows=rows)

    def whole_reads(self) -> Iterator[Finding]:
        for parameter, (_, *places) in self._read_at.items():  # the first step follows someone else's code
            if places and all(places) and (place := places[-1]):
                where, rows = f"{place[0]}:{place[1]}", len(parameter)
                yield self.training.finding(
                    "whole-read", parameter, where=where, rows=rows, mb=parameter.nbytes / 1e6
                )

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer is self.stepping:
            updates, self._updates, self.stepping = self._updates, [], None
            for update in updates:
                self.findings += update.findings()

    def _judge_scaling(self, finished: bool) -> None:
        """Only at the end of a call is it known which backward passes were scaled, and who skipped them."""
        scaled = set().union(*self._unscaled.values())
        for optimizer in self.training.optimizers:
            if self._stepped_bare[optimizer] & scaled:
                self.note("unchecked-step", None, optimizer)
            if finished and (skipped := self._unscaled[optimizer] - self._stepped_on[optimizer]):
                self.skips[optimizer] = len(skipped)
                for other, passes in self._stepped_on.items():
                    if skipped & (passes - self._stepped_bare[other]):
                        self.note("split-overflow", None, optimizer, other=self.training.label(other))
