"""Watches the step through hooks and a function mode, and notes the faults that show while it runs."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from sparsewise import _torch
from sparsewise.diagnosis import graph, layouts
from sparsewise.diagnosis.snapshot import Snapshot
from sparsewise.diagnosis.trail import Trail, is_empty, is_whole, numbers_in
from sparsewise.diagnosis.training import Seen, Training, parameters_of, parts_of
from sparsewise.diagnosis.updates import Update, is_lazy
from sparsewise.match_dense import is_matched, was_flushed

_GROWTH = 10  # stored rows per row of the table


class _Calls(TorchFunctionMode):
    """Shows the watch each call to torch."""

    only_watches = True  # so the fast kernels run, as they would without it

    def __init__(self, watch: Watch) -> None:
        self.watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch, kwargs = self.watch, kwargs or {}
        watch.snapshot.keep(kwargs.get("generator"))
        watch.in_backward = func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
        if watch.in_backward:
            watch.before_backward([args[0]] if isinstance(args[0], Tensor) else args[0])
        elif func is torch._amp_foreach_non_finite_check_and_unscale_:
            watch.before_unscale(*args[:2])
        elif func is Tensor.item:
            watch.before_item(args[0])
        elif func in (F.embedding, F.embedding_bag):
            watch.before_torchs_lookup(*args[:2])
        try:
            return func(*args, **kwargs)
        except Exception as error:
            tensors = [each for each in _torch.leaves((args, kwargs)) if isinstance(each, Tensor)]
            watch.failed_call = error, {each.shape for each in tensors if each.is_sparse}
            raise


class Watch(contextlib.ExitStack):
    def __init__(self, training: Training, snapshot: Snapshot) -> None:
        super().__init__()
        self.training, self.snapshot = training, snapshot
        self.seen: list[Seen] = []
        self.trails: dict[Tensor, Trail] = {}
        self.strangers: dict[Tensor, bool] = {}  # leaves in the loss that nobody named; is it a table?
        self.behind_sparse_lookups: set[Tensor] = set()  # in the last backward pass
        self.looking_up: Tensor | None = None  # the table of the last lookup
        self.in_backward = False  # whether the last call to torch was a backward pass
        self.failed_call: tuple[Exception | None, set[torch.Size]] = None, set()  # with its sparse arguments
        self.calls = self.backward_passes = 0
        self.steps: Counter[Optimizer] = Counter()
        self.skips: Counter[Optimizer] = Counter()
        self.stepping: Optimizer | None = None
        self._updates: list[Update] = []
        # The backward passes whose gradients each optimizer had unscaled, and stepped on.
        self.unscaled: defaultdict[Optimizer, set[int]] = defaultdict(set)
        self._stepped_on: defaultdict[Optimizer, set[int]] = defaultdict(set)
        self._stepped_bare: defaultdict[Optimizer, set[int]] = defaultdict(set)
        self._copies: dict[graph.Node, int] = {}  # how often its parameter had been stepped when first seen
        self._times_stepped: Counter[Tensor] = Counter()
        self._in_layers: set[Tensor] = set()  # under FSDP2, a layer runs with a whole copy of its parameter
        self._overflow_flags: dict[Optimizer, Tensor] = {}
        self._checked: set[Optimizer] = set()  # someone has read its flag, as GradScaler.step does
        self._flushed: defaultdict[Tensor, list[bool]] = defaultdict(list)  # for each step

    def __enter__(self) -> Watch:
        self.enter_context(torch.compiler.set_stance("force_eager"))  # a compiled graph hides its operations
        self.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self.enter_context(register_optimizer_step_post_hook(self._after_step))
        for parameter in self.training.with_values():
            if parameter.is_leaf:  # what is left from earlier training is not this step's doing
                self.snapshot.set_gradient_aside(parameter)
            for layer in self.training.lookup_layers(parameter):
                self.enter_context(layer.register_forward_pre_hook(self._before_layer))
        return self

    def note(self, code: str, *about: Any, **facts: Any) -> None:
        self.seen.append(Seen(code, *about, **facts))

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
                self.enter_context(parameter.register_hook(trail.before_arrival))
                hooks = parameter._backward_hooks or {}
                for key in list(hooks)[:-1]:  # ours goes first, to see the gradient as it was computed
                    hooks[key] = hooks.pop(key)
                self.enter_context(parameter.register_post_accumulate_grad_hook(self._after_arrival))

    def _after_arrival(self, parameter: Tensor) -> None:
        trail = self.trails[parameter]
        trail.after_arrival(self.backward_passes)
        self.seen += layouts.needlessly_dense(self.training, parameter, trail.readers)

    def before_backward(self, losses: Any) -> None:
        self.backward_passes += 1
        self._follow_gradients()
        for trail in self.trails.values():
            trail.before_backward(self.trails.values())
        nodes = graph.nodes_from(loss.grad_fn for loss in losses if isinstance(loss, Tensor))
        self.behind_sparse_lookups = graph.behind_sparse_lookups(nodes)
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
            elif parameter not in self.strangers:
                looked_up = any(graph.gives_sparse(n) or graph.operation(n) in graph.LOOKUPS for n in readers)
                is_table = looked_up and isinstance(parameter, nn.Parameter)
                self.strangers[parameter] = is_table and parameter not in self._in_layers
                self.snapshot.set_gradient_aside(parameter)

    def _before_layer(self, layer: Any, _: object) -> None:
        self.looking_up = layer.weight
        self._in_layers.add(layer.weight)

    def before_torchs_lookup(self, ids: Tensor, weight: Tensor) -> None:
        """torch does not name a bad id, and on a GPU it would end the process's use of the card."""
        self.looking_up, ids = weight, ids.values() if ids.is_nested else ids
        if not _torch.in_functorch() and len(bad := ids[(ids < 0) | (ids >= len(weight))]):
            raise IndexError(f"id {bad[0].item()} is out of range for a table of {len(weight)} rows.")

    def before_item(self, tensor: Tensor) -> None:
        self._checked.update(each for each, flag in self._overflow_flags.items() if flag is tensor)

    def before_unscale(self, tensors: list[Tensor], overflow_flag: Tensor) -> None:
        addresses = {numbers_in(tensor).data_ptr() for tensor in tensors}
        for optimizer in self.training.optimizers:
            for trail in self._trails_of(optimizer):
                gradient = trail.parameter.grad
                if gradient is not None and numbers_in(gradient).data_ptr() in addresses:
                    self.unscaled[optimizer].add(trail.backward_pass)
                    self._overflow_flags[optimizer] = overflow_flag
                    self._checked.discard(optimizer)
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
        checked = optimizer in self._checked or hasattr(optimizer, "found_inf")  # as a fused one has
        self._checked.discard(optimizer)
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
                        if is_whole(trail.parameter):
                            self._updates.append(Update(optimizer, trail, group.get("lr")))
                        self._stepped_on[optimizer].add(trail.backward_pass)
                        if not checked:
                            self._stepped_bare[optimizer].add(trail.backward_pass)
        self.stepping = optimizer

    def _apply(self, trail: Trail, optimizer: Optimizer) -> None:
        parameter, gradient = trail.parameter, trail.parameter.grad
        self._use(trail)
        self._times_stepped[parameter] += 1
        self._flushed[parameter].append(is_matched(parameter) and was_flushed(parameter))
        if gradient is None or is_empty(gradient):
            return
        if trail.applied_by not in (None, optimizer) and trail.parts:
            self.note("stepped-twice", parameter, optimizer)
        trail.applied_by, trail.reached, trail.ever_applied = optimizer, True, True
        if gradient.is_sparse and is_lazy(optimizer, parameter):
            self.note("lazy-updates", parameter, optimizer)
        if gradient.is_sparse and trail.parts > 1 and "missing-zero-grad" not in trail.faults:
            stored, rows = gradient._nnz(), gradient.shape[: gradient.sparse_dim()].numel()
            if stored > _GROWTH * rows:
                self.note("gradient-grows", parameter, parts=trail.parts, stored=stored, rows=rows)

    def whole_reads(self) -> Iterator[Seen]:
        for parameter, (_, *flushed) in self._flushed.items():  # the first step follows our own look
            if flushed and all(flushed):
                yield Seen("whole-read", parameter, rows=len(parameter))

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer is self.stepping:
            updates, self._updates, self.stepping = self._updates, [], None
            for update in updates:
                self.seen += update.findings()

    def _judge_scaling(self, finished: bool) -> None:
        """Only at the end of a call is it known which backward passes were scaled, and who skipped them."""
        scaled = set().union(*self.unscaled.values())
        for optimizer in self.training.optimizers:
            if self._stepped_bare[optimizer] & scaled:
                self.note("unchecked-step", None, optimizer)
            if finished and (skipped := self.unscaled[optimizer] - self._stepped_on[optimizer]):
                self.skips[optimizer] = len(skipped)
                for other, passes in self._stepped_on.items():
                    if skipped & (passes - self._stepped_bare[other]):
                        self.note("split-overflow", None, optimizer, other=self.training.label(other))
