"""The optimizer that routes each parameter by its gradient: dense ones to torch, sparse ones to the kernels."""

from __future__ import annotations

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from sparsewise import lookups
from sparsewise.clipping import clip_grad_norm_
from sparsewise.eager import never_compiled
from sparsewise.gradients import GradientGuard
from sparsewise.kernels.formula import mix
from sparsewise.optim import checkpoint, options, storage
from sparsewise.optim.catch_up import CatchUp
from sparsewise.optim.matching import Matching
from sparsewise.optim.row_step import RowStep
from sparsewise.optim.rules import Group, Rule
from sparsewise.optim.step_hooks import hooked_on_demand
from sparsewise.tables import holders, looks_up

_STEPS_BEFORE_UNUSED = 20


class SparseOptimizer(torch.optim.Optimizer):
    """What the five optimizers share."""

    rule: ClassVar[Rule]

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        options.check_values(defaults, self.rule)
        self._start()
        super().__init__(params, defaults)

    def _start(self) -> None:
        self._guards: list[GradientGuard] = []
        self._matching = Matching(self)
        self._steps_taken = 0
        self._ever_had_gradient: set[int] = set()
        # A model that outlives its optimizer must not keep stale rows.
        weakref.finalize(self, self._matching.flush_when_collected).atexit = False

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        options.check_names(group, {**self.defaults, "first_moment": None}, type(self).__name__)
        options.check_values(group, self.rule)
        if self.param_groups and group["max_grad_norm"] != self.param_groups[0]["max_grad_norm"]:
            raise ValueError(
                "max_grad_norm bounds the norm of all groups together. Pass it to the constructor."
            )
        if "betas" in group:
            group.setdefault("first_moment", not options.drops_first_moment(group))
        if not group["params"]:
            warnings.warn(
                f"Parameter group {len(self.param_groups)} is empty. If it was given a generator that had "
                "already been used up, pass a list instead.",
                stacklevel=3,
            )
        self.param_groups.append(group)
        self._guards += GradientGuard.on(group["params"])

    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. All checks come before the first change."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's, whose profiler label alone costs a tenth of a small step."""
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @never_compiled
    def _step(self) -> None:
        if self._matching.required and not self._matching.attached:
            raise RuntimeError(
                "This optimizer's state is from a run with match_dense. Call optimizer.match_dense(model) "
                "before stepping on, or the tables would train differently from here."
            )
        with torch.set_grad_enabled(False):  # cheaper than no_grad
            by_rows, by_torch = self._plan()
            if (max_norm := self.param_groups[0]["max_grad_norm"]) is not None:
                clip_grad_norm_(self._parameters(), max_norm)
                by_rows, by_torch = self._plan()
            for position, work in by_rows.items():
                work.run(self.state[work.parameter], position)
            for group, parameters in by_torch:
                self._step_densely(group, parameters)
        self._steps_taken += 1
        if self._steps_taken == _STEPS_BEFORE_UNUSED:
            self._warn_of_unused_tables()

    def _plan(self) -> tuple[dict[int, RowStep], list[tuple[Group, list[Tensor]]]]:
        by_rows, by_torch, position = {}, [], 0
        for group in self.param_groups:
            dense = []
            for parameter in group["params"]:
                position += 1
                if (gradient := parameter.grad) is None:
                    continue
                self._ever_had_gradient.add(position)
                state = self.state.get(parameter, {})
                if gradient.is_sparse and not gradient.sparse_dim():
                    gradient = parameter.grad = gradient.to_dense()
                if not gradient.is_sparse and gradient.layout != torch.strided:
                    raise TypeError(
                        f"A gradient has layout {gradient.layout}. Convert it with to_sparse_coo()."
                    )
                if not gradient.is_sparse and storage.suits_torch(parameter, state, self.rule):
                    dense.append(parameter)
                else:
                    by_rows[position] = RowStep(parameter, gradient, state, self.rule, group, self._matching)
            if dense:
                by_torch.append((group, dense))
        return by_rows, by_torch

    def _step_densely(self, group: Group, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if (
                lagging := self._matching.tables.get(parameter) or lookups.lagging.get(id(parameter))
            ) is not None:
                lagging.flush()
            storage.allocate_like_torch(parameter, self.state[parameter], self.rule, group)
        states = [self.state[parameter] for parameter in parameters]
        self.rule.dense_step(group, parameters, [parameter.grad for parameter in parameters], states)

    def _warn_of_unused_tables(self) -> None:
        unused = [
            tuple(parameter.shape)
            for position, parameter in enumerate(self._parameters(), 1)
            if parameter.requires_grad and parameter.dim() > 1 and position not in self._ever_had_gradient
        ]
        if unused:
            warnings.warn(
                f"Parameters of shape {', '.join(map(str, unused))} got no gradient in {self._steps_taken} steps. "
                "They may be unused, detached or replaced; sparsewise.diagnose tells which.",
                stacklevel=2,
            )

    def match_dense(self, model: nn.Module) -> None:
        """From now on, train as the dense torch optimizer would, at sparse cost.

        A row catches up on the steps it missed when it is next used. `model`'s lookups and `state_dict` give
        caught-up rows; call `flush` before reading or writing a table's `.weight` yourself.
        """
        held, tables = holders(model), []
        for group in self.param_groups:
            found = [p for p in group["params"] if any(looks_up(m, p) and m.sparse for m in held[p])]
            # A group of dense layers may use any option. Bare tables are checked at their first gradient.
            if found or len(self.param_groups) == 1:
                options.check_catch_up(group, self.rule, group["moments"])
            tables += found
        if any(held.values()) and not any(held[parameter] for parameter in self._parameters()):
            raise ValueError(
                "The model holds none of this optimizer's parameters. Pass the model that it trains."
            )
        self._matching.attach(model, tables)

    def flush(self) -> None:
        """Bring every row up to date. In a distributed run, call it on all ranks or on none."""
        self._matching.flush()

    @torch.no_grad()
    def resize(self, old: Tensor, new: Tensor) -> None:
        """Train `new`, a table with more rows, in place of `old`, whose rows keep their state.

        Copying the old weights into `new` is the caller's job. For a table grown in place, pass it twice.
        """
        group = next((group for group in self.param_groups if any(p is old for p in group["params"])), None)
        if group is None:
            raise ValueError(
                "resize: this optimizer does not hold `old`. Pass the parameter that was replaced."
            )
        if new is not old and any(parameter is new for parameter in self._parameters()):
            raise ValueError(
                "resize: this optimizer holds `new` already. Call resize instead of add_param_group."
            )
        if (
            not new.is_leaf
            or not old.dim()
            or new.dim() != old.dim()
            or new.shape[1:] != old.shape[1:]
            or len(new) < len(old)
        ):
            raise ValueError(
                f"resize: cannot go from shape {tuple(old.shape)} to {tuple(new.shape)}. "
                "Pass a parameter with at least as many rows, of the same width."
            )
        if old in self._matching.tables:
            copy = new.detach()[: len(old)]
            copied_stale = (copy == old.to(copy)).reshape(len(old), -1).all(1)
            self._matching.tables[old].flush()
            copy[copied_stale] = old.to(copy)[copied_stale]
        if old in self.state:
            self.state[new] = storage.grown(self.state[old], self.rule, group, new)
            if new is not old:
                del self.state[old]
        self._matching.forget(old)
        self._guards = []  # a guard may hold autograd's record of the old shape
        group["params"][:] = [new if parameter is old else parameter for parameter in group["params"]]
        self._guards = GradientGuard.on(self._parameters())

    def state_dict(self) -> dict[str, Any]:
        """torch's layout plus a "sparsewise" entry. As in torch, the tensors are the live ones, not copies."""
        saved = super().state_dict()
        for key, state in saved["state"].items():
            saved["state"][key] = storage.for_saving(state)
        tables = self._matching.tables
        saved["sparsewise"] = {
            "format": checkpoint.FORMAT,
            "shapes": checkpoint.shapes_of(self.param_groups),
            "match_dense": self._matching.required,
            "missed_steps": {
                index: tables[parameter].state_dict()
                for index, parameter in enumerate(self._parameters())
                if parameter in tables and tables[parameter].now
            },
        }
        return saved

    @never_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this class or of torch's namesake; if it is refused, nothing changes."""
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        groups, states = checkpoint.read(state_dict, self.param_groups, self.rule)
        header = state_dict.get("sparsewise", {})
        owners = [(parameter, group) for group in self.param_groups for parameter in group["params"]]
        tables = {}
        for index, missed in header.get("missed_steps", {}).items():
            parameter, group = owners[index]
            tables[parameter] = CatchUp(
                parameter, states[parameter], self.rule, group, mix(index + 1), weakref.ref(self)
            )
            tables[parameter].load_state_dict(missed)
        self._matching.replace(tables)
        self._matching.required = self._matching.attached or header.get("match_dense", False)
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
        self.state.clear()
        self.state.update(states)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "param_groups": self.param_groups, "checkpoint": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"defaults": state["defaults"], "param_groups": state["param_groups"]})
        self.state = defaultdict(dict)
        self._start()
        self._guards = GradientGuard.on(self._parameters())
        self.load_state_dict(state["checkpoint"])
