"""The checkpoint as `torch.distributed.checkpoint` needs it.

It keeps only `state` and `param_groups`, and loads only the keys and shapes that a fresh optimizer shows. It walks
dicts by `items()`. So there, a parameter with no state shows blanks to load into, and all that a fresh optimizer
cannot show travels in a tuple, which is pickled whole. The tuple takes the place of the first group's "moments".
"""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends.formula import arithmetic_dtype
from sparsewise.optim.rules import Group, Rule
from sparsewise.table.shard import shard_of

Checkpoint = dict[Any, Any]
Shapes = dict[str, tuple[int, ...]]


class Carrier(dict[Any, Any]):
    """A dict whose `items()` and `keys()` also give the entries `extra`, and leave out those in `hidden`."""

    def __init__(self, held: Any = (), extra: Any = (), hidden: Sequence[str] = ()) -> None:
        super().__init__(held)
        self.extra, self.hidden = dict(extra), hidden

    def shown(self) -> Checkpoint:
        return {key: value for key, value in (self.extra | dict(self)).items() if key not in self.hidden}

    def stored(self) -> Checkpoint:
        """What a pickle or a mapped copy holds."""
        return dict(self)

    def items(self) -> Any:
        return self.shown().items()

    def keys(self) -> Any:
        return self.shown().keys()

    def __missing__(self, key: Any) -> Any:
        return self.extra[key]

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault(key, self.extra.get(key, default))

    def __deepcopy__(self, memo: dict[int, Any]) -> Carrier:
        return type(self)(copy.deepcopy(dict(self), memo), copy.deepcopy(self.extra, memo), self.hidden)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, (), None, None, iter(self.stored().items())


class _FirstGroup(Carrier):
    def __setitem__(self, key: Any, value: Any) -> None:
        self.extra.pop(key, None)
        super().__setitem__(key, value)

    def _holds(self, kind: type) -> bool:
        return any(isinstance(each, kind) for each in self.get("params", ()))

    def shown(self) -> Checkpoint:
        if self._holds(Tensor):  # it has been loaded into one of torch's optimizers
            return dict(self)
        return dict(self) | _torch.map_only(Tensor, Tensor.cpu, self.extra)

    def stored(self) -> Checkpoint:
        """`get_state_dict` names the parameters, and drops the "sparsewise" entry."""
        return self.shown() if self._holds(str) else dict(self)


class _States(Carrier):
    """`extra` has, for each index, a function from that parameter's state to what a fresh optimizer would show."""

    def shown(self) -> Checkpoint:
        return {index: show({}) for index, show in self.extra.items() if index not in self} | dict(self)

    def pop(self, index: Any, *default: Any) -> Any:
        """`get_state_dict` takes each state out, to put it back under its parameter's name."""
        if index not in self.extra:
            return super().pop(index, *default)
        return self.extra.pop(index)(super().pop(index, {}))


for _kind in Carrier, _FirstGroup, _States:
    _torch.register_container(
        _kind,
        lambda carrier: (list((stored := carrier.stored()).values()), list(stored)),
        lambda values, keys: dict(zip(keys, values, strict=True)),
    )


class _OnHost(Tensor):
    """The blank of an offloaded moment. Trainers move a fresh optimizer's checkpoint to the card."""

    __torch_function__ = _torch.unguarded

    def to(self, *arguments: Any, **options: Any) -> Tensor:
        return self


def _blank(parameter: Tensor, group: Group, key: str, shape: tuple[int, ...]) -> Tensor:
    if key == "step":
        return torch.zeros((), dtype=torch.float64, device="cpu")
    start, dtype = group.get("initial_accumulator_value", 0.0), arithmetic_dtype(parameter.dtype)
    if (shard := shard_of(parameter)) is not None:
        return shard.to_checkpoint(torch.full((), start, dtype=dtype, device="cpu").expand(shape))
    if group.get("offload") and not hasattr(parameter, "device_mesh"):
        return torch.full(shape, start, dtype=dtype, device="cpu").as_subclass(_OnHost)
    return torch.full_like(parameter, start, dtype=dtype)


def _as_if_fresh(parameter: Tensor, group: Group, shapes: Shapes) -> Callable[[Checkpoint], Checkpoint]:
    @functools.cache
    def blanks() -> Checkpoint:
        return {key: _blank(parameter, group, key, shape) for key, shape in shapes.items()}

    return lambda state: Carrier(state, hidden=list(state.keys() - shapes.keys())) if state else blanks()


def _fresh_shapes(groups: list[Group], rule: Rule) -> list[tuple[Tensor, Group, Shapes]]:
    """What each parameter's state is sure to hold after a step, whatever its gradient."""
    pairs = [(parameter, group) for group in groups for parameter in group["params"]]
    has_shards, found = any(shard_of(parameter) for parameter, _ in pairs), []
    for parameter, group in pairs:
        shapes: Shapes = {"step": ()} if "square" in rule.keys else {}
        storage = group["moments"] if shard_of(parameter) else "full"
        if group["moments"] == "full" or has_shards or hasattr(parameter, "device_mesh"):
            for role in rule.kept_roles(group, storage):
                is_one_a_row = (storage, role) == ("rowwise", "square")
                shapes[rule.keys[role]] = parameter.size()[:1] if is_one_a_row else parameter.size()
        found.append((parameter, group, shapes if parameter.requires_grad else {}))
    return found


def is_priming(groups: list[Group]) -> bool:
    """Whether this is the step, on dense zeros at a rate of 0, by which `get_state_dict` makes a state."""
    gradients = [each.grad for group in groups for each in group["params"] if each.requires_grad]
    return (
        all(each is not None and each.layout is torch.strided for each in gradients)
        and all(float(group["lr"]) == 0 for group in groups)
        and not any(_torch.holds_data(each) and each.any() for each in gradients)
    )


def primed(groups: list[Group], rule: Rule) -> dict[Tensor, dict[str, None]]:
    """That step would decide `moments`, so only its keys are made."""
    return {parameter: dict.fromkeys(shapes) for parameter, _, shapes in _fresh_shapes(groups, rule)}


def carried(saved: Checkpoint, groups: list[Group], rule: Rule) -> Checkpoint:
    views, rest = {}, []
    for index, (parameter, group, shapes) in enumerate(_fresh_shapes(groups, rule)):
        state = dict(saved["state"].get(index, {}))
        views[index] = _as_if_fresh(parameter, group, shapes)
        for key, held in state.items():  # a dtype stands for a tensor that is loaded into its blank
            is_expected = (
                key != "step" and "slots" not in state and getattr(held, "shape", 0) == shapes.get(key)
            )
            if is_expected or hasattr(held, "device_mesh"):
                state[key] = held.dtype
        rest.append(state)
    options = [
        {name: group[name] for name in ("moments", *rule.optional) if name in group} for group in groups
    ]
    first, *others = saved["param_groups"]
    first = _FirstGroup(first, {"moments": (options, rest, saved["sparsewise"])})
    carriers = {"state": _States(saved["state"], views), "param_groups": [first, *others]}
    return Carrier(saved | carriers, hidden=["sparsewise"])


def moments_option(given: Any) -> Any:
    """PyKEEN builds a new optimizer from the `items()` of a checkpoint's first group."""
    return given[0][0]["moments"] if isinstance(given, tuple) else given


def unpacked(saved: Checkpoint) -> Checkpoint:
    """A plain dict in the documented layout, whichever way the checkpoint has travelled."""
    groups = saved.get("param_groups") or [{}]
    if not isinstance(groups[0].get("moments"), tuple):
        if packed := getattr(groups[0], "extra", None):  # a copy may have lost only the header
            return {"sparsewise": packed["moments"][2], **saved}
        return dict(saved)
    options, rest, header = groups[0]["moments"]
    names, loaded = [name for group in groups for name in group["params"]], dict(saved["state"])
    state = {name: _refilled(others, loaded.get(name)) for name, others in zip(names, rest, strict=False)}
    groups = [{**group, **own} for group, own in zip(groups, options, strict=False)]
    return {"state": state, "param_groups": groups, "sparsewise": header}


def _refilled(others: dict[str, Any], loaded: Any) -> dict[str, Any]:
    wanted = {key: dtype for key, dtype in others.items() if isinstance(dtype, torch.dtype)}
    if wanted and loaded is None:  # the parameter is frozen, or its state was deleted
        return {}
    if missing := [key for key in wanted if not isinstance(loaded.get(key), Tensor)]:
        raise ValueError(
            f"The checkpoint's {missing[0]!r} was not loaded. Build the optimizer with the saved run's `moments`. "
            "Those of a sharded run, unless they are 'full', load only after shard(model), on any number of ranks."
        )
    return others | {key: loaded[key].detach().to(dtype) for key, dtype in wanted.items()}


def joined(parts: list[Checkpoint]) -> Checkpoint:
    """Several optimizers' checkpoints as one of torch's layout."""
    states, groups = _States(), list[Checkpoint]()
    for part in parts:
        before = sum(len(group["params"]) for group in groups)
        held, views = dict(part["state"]), getattr(part["state"], "extra", {})
        states.update({before + index: each for index, each in held.items()})
        states.extra.update({before + index: each for index, each in views.items()})
        for group in part["param_groups"]:
            shifted = {**group, "params": [before + index for index in group["params"]]}
            groups.append(_FirstGroup(shifted, getattr(group, "extra", ())))
    return {"state": states, "param_groups": groups}


def divided(whole: Checkpoint, optimizers: Sequence[torch.optim.Optimizer]) -> list[Checkpoint]:
    groups, parts = iter(whole["param_groups"]), []
    for optimizer in optimizers:
        own = [next(groups) for _ in optimizer.param_groups]
        names = {name for group in own for name in group["params"]}
        parts.append(
            {
                "state": {name: s for name, s in dict(whole["state"]).items() if name in names},
                "param_groups": own,
            }
        )
    return parts
