"""Checks a parameter group's options."""

from __future__ import annotations

import difflib
import math

from torch import Tensor

from sparsewise.optim.rules import Group, Rule

MOMENTS = ("full", "touched", "rowwise")
_NOT_NEGATIVE = ("lr", "weight_decay", "eps", "momentum", "alpha", "lr_decay", "initial_accumulator_value")
_OF_SOME_OPTIMIZER = {
    *_NOT_NEGATIVE,
    "betas",
    "amsgrad",
    "dampening",
    "nesterov",
    "centered",
    "fused",
}


def check_names(group: Group, defaults: Group, optimizer: str) -> None:
    """torch keeps unknown keys and ignores them. Labels and schedulers' keys are fine; lost options are not."""
    for name in group.keys() - defaults.keys() - {"params"}:
        if name in _OF_SOME_OPTIMIZER or name == "decoupled_weight_decay":
            raise ValueError(
                f"{optimizer} has no option {name!r} and would ignore it. Remove it from the group."
            )
        if meant := difflib.get_close_matches(str(name), defaults, n=1, cutoff=0.88):
            raise ValueError(f"{optimizer} has no option {name!r}. Did you mean {meant[0]!r}?")


def check_values(group: Group, rule: Rule) -> None:
    for name in _NOT_NEGATIVE:
        if name in group and not 0 <= float(group[name]) < math.inf:
            raise ValueError(f"Invalid {name}: {group[name]}. Pass a finite number, 0 or more.")
    if "betas" in group and (len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"])):
        raise ValueError(f"Invalid betas: {group['betas']}. Pass two numbers, each at least 0 and below 1.")
    if group.get("nesterov") and (not group["momentum"] or group["dampening"]):
        raise ValueError(
            "Nesterov momentum requires a momentum and zero dampening. Set both, or nesterov=False."
        )
    if group.get("differentiable"):
        raise ValueError(
            "differentiable=True is not supported: the rows are stepped in place. Leave it False."
        )
    if group.get("capturable") and group["moments"] == "touched":
        raise ValueError(
            "capturable=True needs fixed shapes, and moments='touched' grows. Use 'full', 'rowwise' or offload=True."
        )
    tensors = any(isinstance(each, Tensor) for each in (group["lr"], *group.get("betas", ())))
    if tensors and "betas" in group and group["foreach"] and not group.get("capturable"):
        raise ValueError(
            "torch takes no tensor as lr or betas with foreach=True. Pass numbers, or foreach=None."
        )
    if group.get("fused") and group["foreach"]:
        raise ValueError("fused and foreach cannot both be True. Choose one for the dense parameters.")
    if group["max_grad_norm"] is not None and not group["max_grad_norm"] > 0:
        raise ValueError(
            f"Invalid max_grad_norm: {group['max_grad_norm']}. Pass more than 0, or None not to clip."
        )
    if group["moments"] not in MOMENTS:
        raise ValueError(f"Invalid moments: {group['moments']!r}. Choose 'full', 'touched' or 'rowwise'.")
    if group["moments"] == "rowwise":
        if "square" not in rule.keys:
            raise ValueError(
                f"moments='rowwise' shrinks a second moment, and {rule.name} has none. Use 'touched'."
            )
        for name in ("amsgrad", "centered"):
            if group.get(name):
                raise ValueError(
                    f"moments='rowwise' does not support {name}=True. Turn it off, or use 'touched'."
                )


def drops_first_moment(group: Group) -> bool:
    return group["moments"] == "rowwise" and "betas" in group and float(group["betas"][0]) == 0


def check_catch_up(group: Group, rule: Rule, moments: str) -> None:
    rule.check_catch_up(group)
    if moments == "rowwise":
        raise ValueError(
            "match_dense cannot follow dense training with moments='rowwise'. Use 'full' or 'touched'."
        )
