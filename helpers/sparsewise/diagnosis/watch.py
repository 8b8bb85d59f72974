"""Runs the step under hooks and a function mode, and tells each parameter's trail what happens to it."""

from __future__ import annotations

import contextlib
import itertools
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
from sparsewise.diagnosis import graph, updates
from sparsewise.diagnosis.snapshot import Snapshot
from sparsewise.diagnosis.trail import Trail, numbers_in
from sparsewise.diagnosis.training import Training, parameters_of, parts_of

BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
Passes = dict[Optimizer, set[int]]  # the backward passes whose gradients each optimizer used


class Watch(TorchFunctionMode):
    def __init__(self, training: Training, snapshot: Snapshot) -> None:
        self.training, self.snapshot, self._hooks = training, snapshot, contextlib.ExitStack()
        self.trails: dict[Tensor, Trail] = {}
        self.strangers: dict[Tensor, bool] = {}  # leaves in the loss that nobody named; is it a table?
        self.calls = self.backward_passes = 0
        self.steps: Counter[Optimizer] = Counter()
        self.unscaled: Passes = defaultdict(set)
        self.stepped_checked: Passes = defaultdict(set)  # after a look for overflow, as GradScaler.step takes
        self.stepped_bare: Passes = defaultdict(set)
        self._overflow_flags: dict[Optimizer, Tensor] = {}
        self._checked: set[Optimizer] = set()  # someone has read its flag
        self._in_layers: set[Tensor] = set()  # under FSDP2, a layer runs with a whole copy of its parameter
        self._updates: list[Iterator[None]] = []
        # What was under way when an error came.
        self.stepping: Optimizer | None = None
        self.looking_up: Tensor | None = None
        self.failed_call: tuple[Exception | None, object, list[Tensor]] = None, None, []  # with its arguments

    def run(self, step: Callable[[], object], steps: int, max_calls: int) -> None:
        with self._hooks as hooks:
            hooks.enter_context(torch.compiler.set_stance("force_eager"))  # a compiled graph hides its work
            hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
            hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
            for layer in itertools.chain(*self.training.tables.values()):
                hooks.enter_context(layer.register_forward_pre_hook(self._before_layer))
                hooks.enter_context(layer.register_forward_hook(lambda *_: setattr(self, "looking_up", None)))
            for parameter in self.training.parameters():
                if parameter.is_leaf:  # what is left from earlier training is not this step's doing
                    self.snapshot.set_gradient_aside(parameter)
            while self.calls < max_calls and not self._has_seen(steps):
                self.calls, self.stepping = self.calls + 1, None
                self._follow_gradients()
                with self:
                    step()
                self._look_for_split_overflow()

    def _has_seen(self, steps: int) -> bool:
        behind = (optimizer for optimizer in self.training.optimizers if self.steps[optimizer] < steps)
        return self.calls >= steps and not any(each.requires_grad for each in parameters_of(*behind))

    def _follow_gradients(self) -> None:
        for parameter in self.training.parameters():
            if parameter.requires_grad and parameter.is_leaf and parameter not in self.trails:
                trail = self.trails[parameter] = Trail(parameter, self.training, self.trails.values())
                self._hooks.enter_context(parameter.register_hook(trail.before_arrival))
                hooks = parameter._backward_hooks or {}
                for key in list(hooks)[:-1]:  # ours goes first, to see the gradient as it was computed
                    hooks[key] = hooks.pop(key)
                self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._after_arrival))

    def trails_of(self, optimizer: Optimizer) -> list[Trail]:
        return [self.trails[parameter] for parameter in parameters_of(optimizer) if parameter in self.trails]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.snapshot.keep(kwargs.get("generator"))
        if func in BACKWARD:
            self._before_backward(graph.nodes_from(*_torch.tensors_in(args[0])))
        elif func in (F.embedding, F.embedding_bag):
            self._check_ids(*args[:2])
        elif func is _torch.check_and_unscale:
            self._before_unscale(*args[:2])
        elif func is Tensor.item:
            self._checked.update(each for each, flag in self._overflow_flags.items() if flag is args[0])
        try:
            return func(*args, **kwargs)
        except Exception as error:
            tensors = [each for each in _torch.leaves((args, kwargs)) if isinstance(each, Tensor)]
            self.failed_call = error, func, tensors
            raise

    def _before_layer(self, layer: Any, _: object) -> None:
        self.looking_up = layer.weight
        self._in_layers.add(layer.weight)

    def _check_ids(self, ids: Tensor, weight: Tensor) -> None:
        """torch does not name a bad id, and on a GPU it would end the process's use of the card."""
        ids = ids.values() if ids.is_nested else ids
        if not _torch.in_functorch() and len(bad := ids[(ids < 0) | (ids >= len(weight))]):
            self.looking_up = weight
            raise IndexError(f"id {bad[0].item()} is out of range for a table of {len(weight)} rows.")

    def _before_backward(self, nodes: set[graph.Node]) -> None:
        self.backward_passes += 1
        self._follow_gradients()
        if any(map(graph.is_log_of_sigmoid, nodes)):
            self.training.note("log-sigmoid")
        readers = graph.readers(nodes)
        for parameter, trail in self.trails.items():
            trail.before_backward(readers.pop(parameter, []))
        for leaf, its_readers in readers.items():
            if leaf not in self.strangers:
                is_table = isinstance(leaf, nn.Parameter) and any(map(graph.is_lookup, its_readers))
                self.strangers[leaf] = is_table and leaf not in self._in_layers
                self.snapshot.set_gradient_aside(leaf)

    def _after_arrival(self, parameter: Tensor) -> None:
        self.trails[parameter].after_arrival(self.backward_passes)

    def _before_unscale(self, tensors: list[Tensor], overflow_flag: Tensor) -> None:
        addresses = {numbers_in(tensor).data_ptr() for tensor in tensors}
        for optimizer in self.training.optimizers:
            for trail in self.trails_of(optimizer):
                gradient = trail.parameter.grad
                if gradient is not None and numbers_in(gradient).data_ptr() in addresses:
                    trail.before_use()
                    self.unscaled[optimizer].add(trail.backward_pass)
                    self._overflow_flags[optimizer] = overflow_flag
                    self._checked.discard(optimizer)

    def _look_for_split_overflow(self) -> None:
        """An optimizer that has unscaled and not stepped by the end of the call was skipped."""
        for optimizer, other in itertools.permutations(self.training.optimizers, 2):
            stepped = self.stepped_checked[optimizer] | self.stepped_bare[optimizer]
            if (self.unscaled[optimizer] - stepped) & self.stepped_checked[other]:
                self.training.note("split-overflow", None, optimizer, other=self.training.label(other))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self.stepping is not None or optimizer not in parts_of(optimizer):
            return None  # a subclass calling its parent's step, or a wrapper
        if optimizer not in self.training.optimizers:  # the caller did not mention it
            self.training.optimizers.append(optimizer)
        self.snapshot.keep(optimizer)
        checked = optimizer in self._checked or hasattr(optimizer, "found_inf")  # as a fused one has
        self._checked.discard(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._before_update(optimizer, self.stepped_checked if checked else self.stepped_bare)
            return None

        def watched() -> Any:  # the gradients exist only once the optimizer has called this
            first, self.stepping = self.stepping is None, None
            loss = closure()
            if first:
                self._before_update(optimizer, self.stepped_checked)
            self.stepping = optimizer
            return loss

        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched}

    def _before_update(self, optimizer: Optimizer, stepped: Passes) -> None:
        self._updates = []
        if not getattr(optimizer, "found_inf", False):  # a fused optimizer skips the step by itself
            self.steps[optimizer] += 1
            for group in optimizer.param_groups:
                for trail in map(self.trails.get, group["params"]):
                    if trail is not None and (gradient := trail.parameter.grad) is not None:
                        trail.before_step(optimizer, gradient)
                        stepped[optimizer].add(trail.backward_pass)
                        self._updates.append(updates.across_step(trail, gradient.detach(), optimizer, group))
                        next(self._updates[-1], None)  # runs its first half
        self.stepping = optimizer

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer is self.stepping:
            self.stepping = None
            for update in self._updates:
                next(update, None)
