"""The step, which routes each parameter by its gradient: dense ones to torch, sparse ones to a backend."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from sparsewise._torch import hooked_on_demand, never_compiled
from sparsewise.backends.atomic import uninterrupted
from sparsewise.grad.ownership import Owner
from sparsewise.match_dense import stepping
from sparsewise.match_dense.lag import lag_of
from sparsewise.optim import advice, dcp, options, scaling
from sparsewise.optim.rules import Group, Rule
from sparsewise.optim.steps import DenseStep, RowStep
from sparsewise.table.state import Table


class _Matching:
    """In an object of its own, because Lightning's wrapper runs our methods and would keep what they assign."""

    def __init__(self) -> None:
        self.is_on = False  # by a call to `match_dense`, or by a checkpoint
        self.was_called = False
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _Stepper(torch.optim.Optimizer):
    rule: ClassVar[Rule]

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        # Left out while unset: torch.distributed.checkpoint demands each of a group's keys of an older checkpoint.
        defaults = {
            name: value for name, value in defaults.items() if value or name not in self.rule.optional
        }
        options.check_values(defaults, self.rule)
        self._start()
        super().__init__(params, defaults)

    def _start(self) -> None:
        self._tables: dict[Tensor, Table] = {}
        self._owners: dict[Tensor, Owner] = {}
        self._matching = _Matching()
        self._matched_before: set[Tensor] = set()  # by another optimizer
        self._steps_taken = 0
        self._had_gradient: set[int] = set()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler then hands over its verdict instead of waiting for it. Lightning would refuse to clip."""
        scaling.check_for_scaler(self.param_groups)
        return scaling.all_capturable(self.param_groups)

    def _each(self) -> Iterator[tuple[int, Tensor, Group]]:
        pairs = ((parameter, group) for group in self.param_groups for parameter in group["params"])
        return ((index, *pair) for index, pair in enumerate(pairs))

    def _table(self, parameter: Tensor, index: int) -> Table:
        """Trainers replace `state[parameter]` by a copy, and users clear it, so the table follows that."""
        state, table = self.state.get(parameter), self._tables.get(parameter)
        if table is None:
            table = self._tables[parameter] = Table(self.rule.keys, seed=index + 1)
        if state is not table.state:
            table.follow({} if state is None else state)
        return table

    @never_compiled
    def _own(self, parameters: list[Tensor], group: Group) -> None:
        for parameter, owner in zip(parameters, Owner.of(parameters), strict=True):
            self._owners[parameter] = owner
            owner.capturable_in = weakref.ref(self) if group.get("capturable") else None

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        known = {**dict.fromkeys(self.rule.optional), **self.defaults}
        options.check_names(group, known, type(self).__name__)
        options.check_values(group, self.rule)
        if self.param_groups and group["max_grad_norm"] != self.param_groups[0]["max_grad_norm"]:
            raise ValueError(
                "max_grad_norm bounds the norm of all groups together. Pass it to the constructor."
            )
        if "betas" in group and group.get("first_moment") is None:
            group["first_moment"] = not options.drops_first_moment(group)
        if not group["params"]:
            advice.of_empty_group(len(self.param_groups))
        self.param_groups.append(group)
        self._own(group["params"], group)
        for each in group["params"]:
            if lag_of(each) is not None or self._owners[each].was_matched:
                self._matched_before.add(each)

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's, whose profiler label alone costs a tenth of a small step."""
        if set_to_none:
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        else:
            super().zero_grad(set_to_none)
        for owner in self._owners.values():
            owner.connect()

    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. All checks come before the first change."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @uninterrupted
    def _step(self) -> None:
        if not self.state and dcp.is_priming(self.param_groups):
            self.state.update(dcp.primed(self.param_groups, self.rule))
            return
        if not self._steps_taken:
            advice.before_first_step(self.param_groups, self._tables)
        scale, skip = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)  # from GradScaler
        by_torch, by_rows = self._plan(is_scaled=skip is not None)
        max_norm = self.param_groups[0]["max_grad_norm"]
        if scale is not None or max_norm is not None:
            stepped = {each: self._tables[each] for _, each, _ in self._each() if each.grad is not None}
            scaling.unscale_and_clip(stepped, scale, max_norm)
            for row_step in by_rows:
                row_step.take_gradient()
        steps: list[DenseStep | RowStep] = [*by_torch, *by_rows]  # torch's update makes checks of its own
        for each in steps:
            each.prepare()
        for each in steps:
            each.run(skip)
        if self._matching.is_on and any(each.is_new for each in by_rows):  # it may be in a new layer
            stepping.flush_before_scripting(self._matching.models)
        self._steps_taken += 1
        if self._steps_taken == advice.STEPS_BEFORE_UNUSED:
            advice.of_unused([each for index, each, _ in self._each() if index not in self._had_gradient])

    def _plan(self, is_scaled: bool) -> tuple[list[DenseStep], list[RowStep]]:
        """Makes every check, and changes no weight or moment."""
        if self._matching.is_on and not self._matching.was_called:
            raise RuntimeError(
                "This optimizer's state is from a run with match_dense. Call optimizer.match_dense(model) "
                "before stepping on, or the tables would train differently from here."
            )
        by_torch, by_rows, fresh, index = [], [], {}, -1
        for group in self.param_groups:
            dense = None
            for parameter in group["params"]:
                index += 1
                if (gradient := parameter.grad) is None:
                    continue
                self._had_gradient.add(index)
                table = self._table(parameter, index)
                if not table.state:
                    fresh[parameter] = table.state
                self._look_after(parameter, group)
                if not (gradient.is_sparse and gradient.sparse_dim()):
                    if gradient.layout is not torch.strided:
                        parameter.grad = _as_dense(gradient)
                    dense = dense or DenseStep(self.rule, group, is_scaled)
                    if dense.add(parameter, table):
                        continue
                by_rows.append(RowStep(parameter, table, self.rule, group, self._matching.is_on))
            if dense is not None and dense.parameters:
                by_torch.append(dense)
        self.state.update(fresh)  # only now that nothing was refused
        return by_torch, by_rows

    def _check_step(self) -> None:
        """For `combine`, before any of its parts has stepped."""
        if self.state or not dcp.is_priming(self.param_groups):
            self._plan(is_scaled=False)

    def _look_after(self, parameter: Tensor, group: Group) -> None:
        owner = self._owners.get(parameter)
        if owner is None or bool(group.get("capturable")) != (owner.capturable_in is not None):
            self._own([parameter], group)  # the group was edited
        else:
            owner.connect()
        if self._matched_before and parameter in self._matched_before:
            self._matched_before.remove(parameter)
            if not self._matching.is_on:
                advice.of_lost_match(parameter)


def _as_dense(gradient: Tensor) -> Tensor:
    """For a gradient that is not strided, and has no rows."""
    if not gradient.is_sparse:
        raise TypeError(f"A gradient has layout {gradient.layout}. Convert it with to_sparse_coo().")
    return gradient.to_dense()
