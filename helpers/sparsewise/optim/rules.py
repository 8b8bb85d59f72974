"""Each optimizer's rule: its moments, its case of the shared formula, and torch's own dense update."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from sparsewise.backends.formula import Formula
from sparsewise.table.moments import Keys, State

Group = dict[str, Any]
_FUSED = {"fused": True, "foreach": None, "on_device": True}  # these kernels take GradScaler's verdict


class Rule(ABC):
    name: ClassVar[str]
    keys: ClassVar[Keys]
    options: ClassVar[tuple[str, ...]]  # a checkpoint without these is another optimizer's
    optional: ClassVar[tuple[str, ...]] = ("offload",)  # a group has these only once they are set

    @abstractmethod
    def roles(self, group: Group) -> list[str]:
        """The moments that these options need."""

    def kept_roles(self, group: Group, storage: str) -> list[str]:
        """Those that a table keeps, given how it stores them."""
        drops_mean = storage == "rowwise" and not group.get("first_moment", True)
        return [role for role in self.roles(group) if not (drops_mean and role == "mean")]

    @abstractmethod
    def formula(self, group: Group, state: State) -> Formula:
        """The hyperparameters of a parameter's next step. It must read no tensor, which would be a wait."""

    @abstractmethod
    def dense_step(
        self, group: Group, weights: list[Tensor], gradients: list[Any], states: list[State]
    ) -> None:
        """Call torch's update."""

    def without_waiting(self, group: Group, is_scaled: bool) -> Group | None:
        """The options with which torch's update never waits for the device. None leaves it to our kernels."""
        return None

    def check_catch_up(self, group: Group) -> None:
        raise ValueError(
            f"match_dense is for SGD, Adam and AdamW; {self.name} has no catch-up. Use one of those, or stay lazy."
        )

    def _lists(self, states: list[State], *keys: str) -> list[list[Tensor]]:
        return [[state[key] for state in states if key in state] for key in keys]


def _common(group: Group) -> dict[str, float]:
    return {"sign": -1.0 if group["maximize"] else 1.0, "l2": float(group["weight_decay"])}


def _chosen(group: Group, *names: str) -> Group:
    return {name: group[name] for name in ("lr", "weight_decay", "maximize", "foreach", *names)}


def _any_complex(weights: list[Tensor]) -> bool:
    return any(weight.is_complex() for weight in weights)


class SGDRule(Rule):
    name = "SGD"
    keys: ClassVar = {"mean": "momentum_buffer"}
    options = ("momentum", "nesterov")
    optional = ("offload", "capturable")

    def roles(self, group: Group) -> list[str]:
        return ["mean"] if group["momentum"] else []

    def formula(self, group: Group, state: State) -> Formula:
        momentum = float(group["momentum"])
        if not momentum:
            return Formula(group["lr"], **_common(group))
        # The step that creates the buffer is not dampened: the first, or the one at which momentum is turned on.
        is_turned_on = state.get("step") is not None and state.get("momentum_buffer") is None
        dampening = 0.0 if is_turned_on else group["dampening"]
        return Formula(
            group["lr"],
            mean_keep=momentum,
            mean_gain=1.0 - dampening,
            first_gain=dampening,
            gradient_share=float(group["nesterov"]),
            mean_share=momentum if group["nesterov"] else 1.0,
            **_common(group),
        )

    def dense_step(
        self, group: Group, weights: list[Tensor], gradients: list[Any], states: list[State]
    ) -> None:
        buffers = [state.get("momentum_buffer") for state in states]
        options = _chosen(group, "fused", "momentum", "dampening", "nesterov")
        sgd(weights, gradients, buffers, found_inf=group.get("found_inf"), **options)
        for state, buffer in zip(states, buffers, strict=True):
            if buffer is not None:
                state["momentum_buffer"] = buffer

    def without_waiting(self, group: Group, is_scaled: bool) -> Group | None:
        """The buffers start as zeros, so that a first step can be skipped. Dampening would tell the difference."""
        return None if group["dampening"] else _FUSED

    def check_catch_up(self, group: Group) -> None:
        """Every option is linear in the weight and the buffer."""


class AdagradRule(Rule):
    name = "Adagrad"
    keys: ClassVar = {"square": "sum"}
    options = ("lr_decay",)
    optional = ("offload", "capturable")

    def roles(self, group: Group) -> list[str]:
        return ["square"]

    def formula(self, group: Group, state: State) -> Formula:
        return Formula(
            group["lr"], square_gain=1.0, eps=group["eps"], lr_decay=group["lr_decay"], **_common(group)
        )

    def dense_step(
        self, group: Group, weights: list[Tensor], gradients: list[Any], states: list[State]
    ) -> None:
        sums, steps = self._lists(states, "sum", "step")
        options = _chosen(group, "fused", "lr_decay", "eps")
        adagrad(weights, gradients, sums, steps, has_complex=_any_complex(weights), **options)


class RMSpropRule(Rule):
    name = "RMSprop"
    keys: ClassVar = {"square": "square_avg", "mean": "grad_avg", "velocity": "momentum_buffer"}
    options = ("alpha", "centered")

    def roles(self, group: Group) -> list[str]:
        return ["square"] + ["mean"] * bool(group["centered"]) + ["velocity"] * bool(group["momentum"])

    def formula(self, group: Group, state: State) -> Formula:
        alpha = group["alpha"]
        return Formula(
            group["lr"],
            mean_keep=alpha,
            mean_gain=1 - alpha,
            square_keep=alpha,
            square_gain=1 - alpha,
            eps=group["eps"],
            centered=float(group["centered"]),
            velocity_keep=group["momentum"],
            **_common(group),
        )

    def dense_step(
        self, group: Group, weights: list[Tensor], gradients: list[Any], states: list[State]
    ) -> None:
        squares, means, buffers, steps = self._lists(
            states, "square_avg", "grad_avg", "momentum_buffer", "step"
        )
        options = _chosen(group, "alpha", "eps", "momentum", "centered")
        options.update(has_complex=_any_complex(weights), capturable=group.get("on_device", False))
        rmsprop(weights, gradients, squares, means, buffers, steps, **options)

    def without_waiting(self, group: Group, is_scaled: bool) -> Group | None:
        all_on_a_gpu = all(parameter.is_cuda for parameter in group["params"])
        return {"foreach": True, "on_device": True} if all_on_a_gpu and not is_scaled else None


class AdamRule(Rule):
    name = "Adam"
    keys: ClassVar = {"mean": "exp_avg", "square": "exp_avg_sq", "peak": "max_exp_avg_sq"}
    options = ("betas",)

    def roles(self, group: Group) -> list[str]:
        return ["mean", "square"] + ["peak"] * bool(group["amsgrad"])

    def formula(self, group: Group, state: State) -> Formula:
        decay, decoupled = float(group["weight_decay"]), group["decoupled_weight_decay"]
        beta1, beta2 = map(float, group["betas"])
        return Formula(
            group["lr"],
            sign=-1.0 if group["maximize"] else 1.0,
            l2=0.0 if decoupled else decay,
            decay=decay if decoupled else 0.0,
            mean_keep=beta1,
            mean_gain=1 - beta1,
            square_keep=beta2,
            square_gain=1 - beta2,
            gradient_share=0.0,
            mean_share=1.0,
            debias=1.0,
            eps=group["eps"],
        )

    def dense_step(
        self, group: Group, weights: list[Tensor], gradients: list[Any], states: list[State]
    ) -> None:
        means, squares, peaks, steps = self._lists(states, "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
        options = _chosen(group, "fused", "amsgrad", "eps", "decoupled_weight_decay")
        options.update(beta1=group["betas"][0], beta2=group["betas"][1], has_complex=_any_complex(weights))
        options["found_inf"] = group.get("found_inf")
        adam(weights, gradients, means, squares, peaks if group["amsgrad"] else [], steps, **options)

    def without_waiting(self, group: Group, is_scaled: bool) -> Group | None:
        return _FUSED

    def check_catch_up(self, group: Group) -> None:
        beta1, beta2 = map(float, group["betas"])
        if group["weight_decay"] and not group["decoupled_weight_decay"]:
            raise ValueError(
                "match_dense has no closed form for Adam's weight_decay, which passes through the moments. "
                "Use AdamW, or set weight_decay=0 for the tables."
            )
        if group["amsgrad"]:
            raise ValueError(
                "match_dense has no catch-up for amsgrad=True. Set amsgrad=False for the tables."
            )
        if beta1 >= math.sqrt(beta2):
            raise ValueError(
                f"match_dense needs beta1 < sqrt(beta2), but betas are ({beta1}, {beta2}): an unused row would "
                "never come to rest. Lower beta1 or raise beta2."
            )
        on_device = group.get("capturable") and isinstance(group["lr"], Tensor)
        if not on_device and group["lr"] * group["weight_decay"] >= 1:
            raise ValueError("match_dense needs lr * weight_decay below 1. Lower one of them.")
