"""One parameter's step by rows, in two halves: the constructor makes every check, and `run` every change."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from sparsewise import lookups
from sparsewise.gradients import rows_and_values
from sparsewise.kernels import kernels_for
from sparsewise.kernels.formula import LOW_PRECISION, mix
from sparsewise.optim import options, storage
from sparsewise.optim.catch_up import CatchUp
from sparsewise.optim.matching import Matching
from sparsewise.optim.rules import Group, Rule, State


def _counter(state: State) -> ctypes.c_double | None:
    """The number inside `state["step"]`, which torch takes far longer to read and write."""
    step = state.get("step")
    if step is None or step.dtype != torch.float64 or not step.is_cpu or step.dim():
        return None
    return ctypes.c_double.from_address(step.data_ptr())


class RowStep:
    def __init__(
        self, parameter: Tensor, gradient: Tensor, state: State, rule: Rule, group: Group, matching: Matching
    ) -> None:
        self.parameter, self.rule, self.group, self.matching = parameter, rule, group, matching
        self.roles = rule.roles(group)
        if not group.get("first_moment", True) and self._kind(state) == "rowwise":
            if group["betas"][0]:
                raise ValueError(
                    f"beta1 is now {group['betas'][0]}, but this group began with moments='rowwise' and beta1=0, "
                    "so it keeps no first moment. Pass cycle_momentum=False to the scheduler."
                )
            self.roles.remove("mean")
        self.table = storage.ready_table(parameter, state, rule, self.roles)
        if self.table is None:
            storage.check_fit(parameter, state, rule)
        if matching.required:
            options.check_catch_up(group, rule, self._kind(state))
        if gradient.shape != parameter.shape:
            raise RuntimeError(
                f"A parameter of shape {tuple(parameter.shape)} has a gradient of shape {tuple(gradient.shape)}. "
                "Call zero_grad() after changing a parameter's shape."
            )
        if gradient.is_sparse:
            self.rows, self.values = rows_and_values(gradient)
        else:
            self.rows, self.values = torch.arange(len(parameter), device=parameter.device), gradient

    def _kind(self, state: State) -> str:
        return storage.kind_of(self.parameter, state, self.rule) or self.group["moments"]

    def run(self, state: State, position: int) -> None:
        """`position`, the parameter's place in the optimizer, seeds its rounding."""
        parameter, rule, group, matching = self.parameter, self.rule, self.group, self.matching
        counter = _counter(state)
        step = int(state.get("step", 0) if counter is None else counter.value) + 1
        formula = rule.formula(group, step, state)
        noise_key = mix(mix(position) + step) if parameter.dtype in LOW_PRECISION else 0
        catch_up = matching.tables.get(parameter) if matching.required else None
        if (other := lookups.lagging.get(id(parameter))) is not None and other is not catch_up:
            other.flush()
        if catch_up is not None:
            catch_up.resume()
        if self.table is None:
            storage.allocate(parameter, state, rule, group, self.roles, self._kind(state))
            storage.make_room(parameter, state, rule, group, self.rows)
        if matching.required:
            if catch_up is None:
                catch_up = matching.tables[parameter] = CatchUp(
                    parameter, state, rule, group, mix(position), matching.optimizer
                )
            if parameter not in matching.hooks:
                matching.cover(parameter)
            catch_up.step(self.rows, self.values, formula, noise_key)
        else:
            table = self.table or storage.table_of(parameter, state, rule, self.roles)
            table = table._replace(noise_key=noise_key) if noise_key else table
            kernels_for(parameter).update(table, self.rows, self.values, formula)
        if counter is not None:
            counter.value = step
        else:  # float32 stops counting at 2**24
            state["step"] = torch.tensor(step, dtype=torch.float64, device="cpu")
        if catch_up is not None:
            catch_up.sweep(everything=parameter in matching.tied)
