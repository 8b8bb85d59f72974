"""One step of some parameters, in three parts: making it checks, `prepare` allocates, and `run` changes weights."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends import backend_for, is_capturing, reference
from sparsewise.grad.summing import rows_and_values
from sparsewise.match_dense import views
from sparsewise.optim import options
from sparsewise.optim.rules import Group, Rule
from sparsewise.table import moments
from sparsewise.table.state import Table, table_of


def take_over(parameter: Tensor, table: Table) -> None:
    """Another optimizer may have left rows behind."""
    if (other := table_of(parameter)) is not None and other is not table:
        other.locked(other.release)


class RowStep:
    """A parameter's step by its backend."""

    def __init__(
        self, parameter: Tensor, gradient: Tensor, table: Table, rule: Rule, group: Group, matched: bool
    ) -> None:
        self.parameter, self.table, self.group, self.tables = parameter, table, group, {parameter: table}
        state, shape, backend = table.state, parameter.shape, backend_for(parameter)
        self.backend, self.roles, self.formula = backend, rule.roles(group), rule.formula(group, state)
        self.is_sparse, self.is_real = (
            gradient.is_sparse,
            backend is not reference or _torch.holds_data(parameter),
        )
        self.lags = matched and (self.is_sparse or table.trainable is not None) and len(shape) > 0
        if not group.get("first_moment", True) and self._kind() == "rowwise":
            if group["betas"][0]:
                raise ValueError(
                    f"beta1 is now {group['betas'][0]}, but this group began with moments='rowwise' and beta1=0, "
                    "so it keeps no first moment. Pass cycle_momentum=False to the scheduler."
                )
            self.roles.remove("mean")
        if self.lags:
            options.check_catch_up(group, rule, self._kind())
            self.roles = [role for role, key in rule.keys.items() if role in self.roles or key in state]
        if group.get("capturable") and ("slots" in state or not (backend.ON_DEVICE or parameter.is_cpu)):
            raise ValueError(
                "capturable=True needs the Triton kernels, a contiguous float32, bfloat16 or float16 parameter, and "
                "moments other than 'touched'. Convert the parameter, or leave capturable False."
            )
        self.is_new = "step" not in state or moments.IMPORTED in state
        for role in self.roles:
            self.is_new |= rule.keys[role] not in state
        if (
            backend.ON_DEVICE
            and is_capturing(parameter)
            and (self.is_new or table.aside is not None or (self.lags and not table.backlog))
        ):
            raise RuntimeError(
                "This step sets up the optimizer's state, which a CUDA graph would do anew on each replay. "
                "Take an eager step just before capturing, after any load, flush or read of a whole table."
            )
        table.check_fit(parameter)
        if gradient.shape != shape:
            raise RuntimeError(
                f"A parameter of shape {tuple(shape)} has a gradient of shape {tuple(gradient.shape)}. "
                "Call zero_grad() after changing a parameter's shape."
            )
        if self.is_sparse and self.is_real:
            self.rows, self.values = rows_and_values(gradient, backend, not group.get("capturable"))
        else:
            self.rows, self.values = torch.arange(shape[0] if shape else 1, device=parameter.device), gradient
        self.values = self.values.detach() if self.values.requires_grad else self.values

    def _kind(self) -> str:
        chosen = self.group["moments"] if self.is_sparse or self.table.trainable is not None else "full"
        return moments.kind_of(self.parameter, self.table.state, self.table.keys) or chosen

    def prepare(self) -> None:
        parameter, table, state, keys = self.parameter, self.table, self.table.state, self.table.keys
        fill = self.group.get("initial_accumulator_value", 0.0)
        table.offload = bool(self.group.get("offload")) and (
            self.is_sparse or table.offload or table.trainable is not None
        )
        if self.is_new:
            pinned = table.offload and parameter.is_cuda
            moments.allocate(parameter, state, keys, self.roles, self._kind(), fill, pinned)
        if not self.is_real:
            return
        if table.trainable is not None:
            table.trainable, rows = table.trainable.to(parameter.device), self.rows.view(-1)
            if self.backend.ON_DEVICE and "slots" not in state:  # leaving rows out would be a wait
                self.rows = torch.where(table.trainable[rows], rows, -1)
            else:
                (kept,) = table.trainable[rows].nonzero(as_tuple=True)
                self.rows, self.values = rows[kept], self.values[kept]
        if "slots" in state:
            table.locked(table.arrays, parameter, self.backend)  # moves the state to the parameter's device
            table.locked(moments.make_room, state, keys, self.rows.view(-1), fill)

    def run(self, skip: Tensor | None) -> None:
        if self.is_real:
            take_over(self.parameter, self.table)
            self.table.locked(self._run, skip)

    def _run(self, skip: Tensor | None) -> None:
        parameter, table, backend, hidden = self.parameter, self.table, self.backend, True
        if self.lags:
            table.resume(parameter)
            hidden = views.guard_all(parameter, table)
            table.start_lagging(parameter, backend, self.formula)
        elif table.backlog is not None:
            table.flush(parameter)
            table.backlog = None  # a captured table keeps it
        arrays = table.arrays(parameter, backend, self.roles)
        if not parameter.dim():  # the kernels need rows
            arrays = _torch.map_only(Tensor, lambda each: each if each is arrays.step else each[None], arrays)
            self.values = self.values[None]
        torch.autograd.graph.increment_version(parameter)
        try:
            backend.step(arrays, self.rows, self.values, self.formula, skip)
        finally:
            if not hidden:
                views.keep_current(parameter, table)


class DenseStep:
    """The step of a group's dense gradients, by torch's own update."""

    def __init__(self, rule: Rule, group: Group) -> None:
        self.rule, self.group = rule, group
        self.tables: dict[Tensor, Table] = {}

    @staticmethod
    def takes(parameter: Tensor, table: Table, rule: Rule, group: Group) -> bool:
        """Of torch's updates, only fused Adam can be skipped on the device."""
        waits = group.get("capturable") and rule.name != "Adam" and backend_for(parameter).ON_DEVICE
        return (
            not waits and table.trainable is None and moments.suits_torch(parameter, table.state, rule.keys)
        )

    def prepare(self) -> None:
        rule, group = self.rule, self.group
        if group.get("capturable"):
            on_device = any(not p.is_cpu or backend_for(p).ON_DEVICE for p in self.tables)
            group = self.group = {
                **group,
                "foreach": None,
                **({"fused": True} if on_device and rule.name == "Adam" else {}),
            }
        for parameter, table in self.tables.items():
            take_over(parameter, table)
            if table.backlog is not None:
                table.locked(table.flush, parameter)
            state = table.state
            if moments.IMPORTED in state:
                moved = {
                    key: moment.to(parameter.device)
                    for key, moment in moments.moments_in(state, rule.keys).items()
                }
                moments.replace(
                    state,
                    {key: moved.get(key, value) for key, value in state.items() if key != moments.IMPORTED},
                )
            if "square" in rule.keys:  # torch's SGD makes its own buffer and counts no steps
                step = (
                    state["step"] if "step" in state else torch.tensor(0.0, dtype=torch.float32, device="cpu")
                )
                new = {"step": step.to(parameter.device, torch.float32) if group.get("fused") else step.cpu()}
                fill = moments.initial(parameter, group.get("initial_accumulator_value", 0.0))
                missing = (key for key in map(rule.keys.__getitem__, rule.roles(group)) if key not in state)
                state.update(new, **{key: torch.full_like(parameter, fill) for key in missing})

    def run(self, skip: Tensor | None) -> None:
        group = self.group
        if skip is not None and group.get("fused") and self.rule.name == "Adam":
            group = {**group, "found_inf": skip}
        elif skip is not None and skip.item():
            return
        # Detached, so that grad mode, which an interrupt could leave off, need not change.
        weights, gradients = (
            [each.detach() for each in tensors] for tensors in (self.tables, map(_grad, self.tables))
        )
        group = {**group, "lr": group["lr"].detach()} if isinstance(group["lr"], Tensor) else group
        self.rule.dense_step(group, weights, gradients, [table.state for table in self.tables.values()])


def _grad(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad
