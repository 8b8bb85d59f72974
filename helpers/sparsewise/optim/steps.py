"""One step of some parameters, in three parts: making it checks, `prepare` allocates, and `run` changes weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends import backend_for, is_capturing, reference
from sparsewise.grad.summing import rows_and_values
from sparsewise.match_dense import stepping
from sparsewise.match_dense.lag import Lagging, memory_of, up_to_date
from sparsewise.optim import options
from sparsewise.optim.rules import Group, Rule
from sparsewise.table.moments import IMPORTED, Full, Touched
from sparsewise.table.state import Table


def check_fit(parameter: Tensor, moments: Full) -> None:
    stored = Full(moments.state, moments.keys) if IMPORTED in moments.state else moments
    if problem := stored.mismatch(parameter.shape):
        raise RuntimeError(
            f"A parameter now has shape {tuple(parameter.shape)}, but its {problem}. "
            "After growing or pruning a table, call optimizer.resize(old, new)."
        )


class RowStep:
    """A parameter's step by its backend."""

    def __init__(self, parameter: Tensor, table: Table, rule: Rule, group: Group, matched: bool) -> None:
        self.parameter, self.table, self.group = parameter, table, group
        gradient: Any = parameter.grad
        self.backend, self.formula = backend_for(memory_of(parameter)), rule.formula(group, table.state)
        self.is_real = self.backend is not reference or _torch.holds_data(parameter)
        is_table = gradient.is_sparse or table.trainable is not None
        self.lags = matched and is_table and parameter.dim() > 0
        self.offload = bool(group.get("offload")) and (is_table or table.offloaded is not None)
        self.purpose = self.backend, self.lags, self.offload, (roles := rule.roles(group))
        self.is_new = not self.is_real or table.checked != (self.purpose, table.outline(parameter))
        self.moments = table.moments
        if self.is_new:
            choice = group["moments"] if is_table and roles else "full"
            self.moments = table.storage(parameter, group, choice)
            self.roles = rule.kept_roles(group, self.moments.name)
            check_fit(parameter, self.moments)
        self._check_options(rule)
        if gradient.shape != parameter.shape:
            raise RuntimeError(
                f"A parameter of shape {tuple(parameter.shape)} has a gradient of shape {tuple(gradient.shape)}. "
                "Call zero_grad() after changing a parameter's shape."
            )
        self.take_gradient()

    def _check_options(self, rule: Rule) -> None:
        group, table, parameter = self.group, self.table, self.parameter
        if not group.get("first_moment", True) and self.moments.name == "rowwise" and group["betas"][0]:
            raise ValueError(
                f"beta1 is now {group['betas'][0]}, but this group began with moments='rowwise' and beta1=0, "
                "so it keeps no first moment. Pass cycle_momentum=False to the scheduler."
            )
        if self.lags:
            options.check_catch_up(group, rule, self.moments.name)
        if group.get("capturable") and not (
            self.moments.has_fixed_shapes and (self.backend.ON_DEVICE or parameter.is_cpu)
        ):
            raise ValueError(
                "capturable=True needs the Triton kernels, a contiguous float32, bfloat16 or float16 parameter, and "
                "moments other than 'touched'. Convert the parameter, or leave capturable False."
            )
        starts_to_lag = self.lags and (table.lag is None or table.lag.arrays is None)
        if (self.is_new or starts_to_lag) and is_capturing(parameter):
            raise RuntimeError(
                "This step sets up the optimizer's state, which a CUDA graph would do anew on each replay. "
                "Take an eager step just before capturing, after any load, flush or read of a whole table. "
                "Under match_dense, no other tensor may share the table's memory."
            )

    def take_gradient(self) -> None:
        gradient: Any = self.parameter.grad
        if gradient.requires_grad:
            gradient = gradient.detach()
        if gradient.is_sparse and self.is_real:
            self.rows, self.values = rows_and_values(gradient, self.backend, not self.group.get("capturable"))
        else:
            self.rows = torch.arange(len(gradient) if gradient.dim() else 1, device=gradient.device)
            self.values = (
                gradient if self.backend is reference or _torch.is_plain(gradient) else gradient.clone()
            )

    def prepare(self) -> None:
        parameter, table = self.parameter, self.table
        if self.is_new:
            table.set_up(parameter, self.moments, self.roles, self.backend, self.offload)
        if not self.is_real:
            return
        if table.trainable is not None:
            self._leave_frozen_rows_out(table.trainable.to(parameter.device))
        if isinstance(self.moments, Touched):
            table.reserve(self._rows_to_move(self.moments))
        if self.is_new or not self.moments.has_fixed_shapes:
            table.checked = self.purpose, table.outline(parameter)

    def _leave_frozen_rows_out(self, trainable: Tensor) -> None:
        self.table.trainable, rows = trainable, self.rows.view(-1)
        if self.backend.ON_DEVICE and self.moments.has_fixed_shapes:  # dropping them would be a wait
            self.rows = torch.where(trainable[rows], rows, -1)
        else:
            (kept,) = trainable[rows].nonzero(as_tuple=True)
            self.rows, self.values = rows[kept], self.values[kept]

    def _rows_to_move(self, moments: Touched) -> Tensor:
        """Under `match_dense`, SGD's weight decay gives every row a momentum."""
        row_count, trainable = len(self.parameter), self.table.trainable
        if self.lags and self.formula.l2 and self.formula.mean_gain:
            wanted = row_count if trainable is None else int(trainable.sum())
            if moments.place_count() <= wanted:
                rows = torch.arange(row_count, device=self.parameter.device)
                return rows if trainable is None else rows[trainable]
        gradient: Any = self.parameter.grad
        may_repeat = self.backend.ON_DEVICE and gradient.is_sparse and not gradient.is_coalesced()
        return self.rows.unique() if may_repeat else self.rows.view(-1)

    def run(self, skip: Tensor | None) -> None:
        if not self.is_real:
            return
        parameter, values = self.parameter, self.values
        _torch.count_a_write([parameter])
        if self.lags:
            stepping.step(parameter, self.table, self.backend, self.rows, values, self.formula, skip)
            return
        arrays = self.table.arrays(parameter)
        if not parameter.dim():  # the kernels need rows
            arrays = _torch.map_only(Tensor, lambda each: each if each is arrays.step else each[None], arrays)
            values = values[None]
        self.backend.step(arrays, self.rows, values, self.formula, skip)


class DenseStep:
    """The step of a group's dense gradients, by torch's own update."""

    def __init__(self, rule: Rule, group: Group, is_scaled: bool) -> None:
        self.rule, self.group, self.roles = rule, group, rule.roles(group)
        self.parameters: list[Tensor] = []
        self.tables: list[Table] = []
        self._unchecked: list[tuple[Tensor, Table]] = []
        self._would_wait = False
        if group.get("capturable") and any(map(_is_on_device, group["params"])):
            without_waiting = rule.without_waiting(group, is_scaled)
            self._would_wait = without_waiting is None
            self.group = {**group, **(without_waiting or {})}
        self._counts_on_device = bool(self.group.get("fused") or self.group.get("on_device"))
        self._purpose = tuple(self.roles), self._counts_on_device

    def _outline(self, parameter: Tensor, table: Table) -> Any:
        return self._purpose, parameter.dtype, parameter.device, parameter.shape, len(table.state)

    def add(self, parameter: Tensor, table: Table) -> bool:
        """False for a parameter that torch's update cannot serve."""
        if table.trainable is not None or (self._would_wait and _is_on_device(parameter)):
            return False
        if table.checked != self._outline(parameter, table):
            if not self._suits_torch(parameter, table):
                return False
            self._unchecked.append((parameter, table))
        self.parameters.append(parameter)
        self.tables.append(table)
        return True

    def _suits_torch(self, parameter: Tensor, table: Table) -> bool:
        moments = table.storage(parameter, self.group)
        return moments.name == "full" and all(
            isinstance(moment, Tensor)
            and (moment.shape, moment.dtype) == (parameter.shape, parameter.dtype)
            and (moment.device == parameter.device or IMPORTED in table.state)
            and not _is_shared(moment)  # torch's SGD would not count a worker's first step
            for moment in moments.moments().values()
        )

    def prepare(self) -> None:
        for parameter, table in self._unchecked:
            table.settle()
            state, moments = table.state, table.storage(parameter, self.group)
            state.pop(IMPORTED, None)
            state.update({key: moment.to(parameter.device) for key, moment in moments.moments().items()})
            if "square" in self.rule.keys:  # torch's SGD counts no steps
                steps = state.get("step")
                if not isinstance(steps, Tensor):
                    steps = torch.tensor(float(steps or 0), dtype=torch.float32, device="cpu")
                state["step"] = (
                    steps.to(parameter.device, torch.float32) if self._counts_on_device else steps.cpu()
                )
            if "square" in self.rule.keys or self.group.get("on_device"):  # or else SGD makes its own buffer
                for key in [self.rule.keys[role] for role in self.roles]:
                    if state.get(key) is None:
                        state[key] = torch.full_like(parameter, moments.start_value(parameter))
            table.checked = self._outline(parameter, table)

    def run(self, skip: Tensor | None) -> None:
        group, weights = self.group, self.parameters
        if skip is not None and group.get("on_device"):
            group = {**group, "found_inf": skip}
        elif skip is not None and skip.item():
            return
        gradients = [parameter.grad for parameter in weights]
        if guarded := [each for each in weights if isinstance(each, Lagging)]:
            _torch.count_a_write(guarded)
            weights = list(map(up_to_date, weights))  # torch takes no subclass with foreach
        with torch.no_grad():
            self.rule.dense_step(group, weights, gradients, [table.state for table in self.tables])


def _is_shared(moment: Tensor) -> bool:
    return moment.is_cpu and _torch.is_plain(moment) and moment.is_shared()


def _is_on_device(parameter: Tensor) -> bool:
    return not parameter.is_cpu or backend_for(memory_of(parameter)).ON_DEVICE
