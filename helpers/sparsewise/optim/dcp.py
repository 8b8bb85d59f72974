"""The checkpoint as `torch.distributed.checkpoint` needs it.

It keeps only `state` and `param_groups`, and loads only the keys and shapes that a fresh optimizer shows. So under
it, `state` has just what every such optimizer has, and all the rest travels in a tuple, which it pickles whole.
The tuple takes the place of a group's "moments", a key that checkpoints of format 1 have too.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends.formula import arithmetic_dtype
from sparsewise.optim.rules import Group, Rule

Checkpoint = dict[str, Any]


def is_calling() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint"):
        frame = frame.f_back
    return frame is not None


def plain_keys(rule: Rule, group: Group) -> list[str]:
    moments = [rule.keys[role] for role in rule.roles(group)] if group["moments"] == "full" else []
    return [*moments, "step"] if "square" in rule.keys else moments


def packed(saved: Checkpoint, groups: list[Group], rule: Rule) -> Checkpoint:
    state: dict[int, dict[str, Tensor]] = {}
    rest: list[dict[str, Any]] = []  # a dtype stands for a tensor that is in `state`
    for group in groups:
        for parameter in group["params"]:
            plain, others = state.setdefault(len(rest), {}), dict(saved["state"].get(len(rest), {}))
            for key in plain_keys(rule, group) if parameter.requires_grad else ():
                held, dtype = others.get(key), arithmetic_dtype(parameter.dtype)
                if key == "step":
                    plain[key] = torch.tensor(float(0 if held is None else held), device="cpu")
                elif held is not None and held.shape == parameter.shape and "slots" not in others:
                    plain[key], others[key] = held.to(dtype), held.dtype
                else:
                    plain[key] = torch.zeros(
                        parameter.shape,
                        dtype=dtype,
                        device="cpu" if group.get("offload") else parameter.device,
                    )
            rest.append(others)
    options = [
        {name: group[name] for name in ("moments", *rule.optional) if name in group} for group in groups
    ]
    plain_groups = saved["param_groups"]
    plain_groups[0]["moments"] = _torch.map_only(Tensor, Tensor.cpu, (options, rest, saved["sparsewise"]))
    return {"state": state, "param_groups": plain_groups}


def unpacked(saved: Checkpoint) -> Checkpoint:
    """Any other checkpoint comes back as it is."""
    groups = saved.get("param_groups")
    if not (groups and isinstance(groups[0].get("moments"), tuple)):
        return saved
    options, rest, header = groups[0]["moments"]
    names = [name for group in groups for name in group["params"]]
    state = {
        name: {
            key: saved["state"][name][key].to(each) if isinstance(each, torch.dtype) else each
            for key, each in others.items()
        }
        for name, others in zip(names, rest, strict=False)
    }
    groups = [{**group, **own} for group, own in zip(groups, options, strict=False)]
    return {"state": state, "param_groups": groups, "sparsewise": header}


def joined(parts: list[Checkpoint]) -> Checkpoint:
    """Several optimizers' checkpoints as one of torch's layout."""
    whole: Checkpoint = {"state": {}, "param_groups": []}
    for part in parts:
        before = sum(len(group["params"]) for group in whole["param_groups"])
        whole["state"].update({before + index: state for index, state in part["state"].items()})
        whole["param_groups"] += [
            {**g, "params": [before + index for index in g["params"]]} for g in part["param_groups"]
        ]
    return whole


def divided(whole: Checkpoint, optimizers: Sequence[torch.optim.Optimizer]) -> list[Checkpoint]:
    groups, parts = iter(whole["param_groups"]), []
    for optimizer in optimizers:
        own = [next(groups) for _ in optimizer.param_groups]
        names = {name for group in own for name in group["params"]}
        parts.append(
            {"state": {name: s for name, s in whole["state"].items() if name in names}, "param_groups": own}
        )
    return parts
