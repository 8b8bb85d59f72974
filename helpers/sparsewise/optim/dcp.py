"""The packed form of a checkpoint, which `torch.distributed.checkpoint` needs.

That keeps only `state` and `param_groups`, and loads only the keys and shapes that a fresh optimizer shows. So a
packed `state` has just what every such optimizer has, with blanks for what is yet to be made. All the rest travels in
a tuple, which is pickled whole, in place of the first group's "moments".
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends.formula import arithmetic_dtype
from sparsewise.optim.rules import Group, Rule
from sparsewise.table.shard import shard_of

Checkpoint = dict[Any, Any]
Shapes = dict[str, tuple[int, ...]]
Fresh = list[tuple[Tensor, Group, Shapes]]


class Packable(dict[str, Any]):
    """A checkpoint with the documented layout by key, and the packed one wherever torch looks for it."""

    def __init__(self, saved: Checkpoint, pack: Callable[[Checkpoint], Checkpoint] = dict) -> None:
        super().__init__(saved)
        self.pack = pack

    def _packed(self) -> Checkpoint:
        """Packing leaves the "sparsewise" entry empty, so it happens only once."""
        return self.pack(dict(self)) if self.get("sparsewise") else dict(self)

    def items(self) -> Any:
        """`save` and `load` walk these. `load` assigns them back first, and then fills them in."""
        return self._packed().items()

    def keys(self) -> Any:
        """`async_save` compares these with those of `items()`."""
        return (self | {"state": None, "param_groups": None}).keys()

    def __getitem__(self, key: str) -> Any:
        """`get_state_dict` renames the parameters in place, and then takes `state` and `param_groups`."""
        if self.get("sparsewise") and _is_named(self.get("state", {}), self.get("param_groups", [])):
            self.update(self._packed())
        return super().__getitem__(key)

    def __missing__(self, key: str) -> Any:
        """`get_state_dict` takes those two from `combine` too, whose documented layout has neither."""
        return self._packed_once[key]

    _packed_once = functools.cached_property(_packed)

    def __deepcopy__(self, memo: dict[int, Any]) -> Packable:
        return Packable(copy.deepcopy(dict(self), memo), self.pack)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a class that `weights_only=True` accepts."""
        return OrderedDict, (), None, None, iter(super().items())


_torch.register_container(
    Packable,
    lambda saved: (list(saved.values()), list(saved)),
    lambda values, keys: dict(zip(keys, values, strict=True)),
)


def _names_in(groups: list[Group]) -> Iterator[Any]:
    return (name for group in groups for name in group["params"])


def _is_named(state: Checkpoint, groups: list[Group]) -> bool:
    names = itertools.chain(state, _names_in(groups))
    return any(_names_in(groups)) and all(isinstance(name, str) for name in names)


class _OnHost(Tensor):
    """The blank of an offloaded moment. Trainers move a fresh optimizer's checkpoint to the card."""

    __torch_function__ = _torch.unguarded

    def to(self, *arguments: Any, **options: Any) -> Tensor:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def _blank(parameter: Tensor, group: Group, key: str, shape: tuple[int, ...]) -> Tensor:
    if key == "step":
        return torch.zeros((), dtype=torch.float64, device="cpu")
    start, dtype = group.get("initial_accumulator_value", 0.0), arithmetic_dtype(parameter.dtype)
    if (shard := shard_of(parameter)) is not None:
        return shard.to_checkpoint(torch.full((), start, dtype=dtype, device="cpu").expand(shape))
    if group.get("offload") and not hasattr(parameter, "device_mesh"):
        return torch.full(shape, start, dtype=dtype, device="cpu").as_subclass(_OnHost)
    return torch.full_like(parameter, start, dtype=dtype)


def _fresh_shapes(groups: list[Group], rule: Rule) -> Fresh:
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


def packable(saved: Checkpoint, groups: list[Group], rule: Rule) -> Packable:
    return Packable(saved, functools.partial(_packed, _fresh_shapes(groups, rule), rule))


def _packed(fresh: Fresh, rule: Rule, saved: Checkpoint) -> Checkpoint:
    groups, states, rest = saved["param_groups"], {}, []
    for name, (parameter, group, shapes) in zip(_names_in(groups), fresh, strict=True):
        state = saved["state"].get(name, {})
        shown = {key: held for key, held in state.items() if _is_expected(state, key, shapes)}
        blanks = {key: _blank(parameter, group, key, shapes[key]) for key in shapes if key not in shown}
        states[name] = shown | blanks
        rest.append(state | {key: _stand_in(held) for key, held in shown.items() if key != "step"})
    options = [{key: group[key] for key in ("moments", *rule.optional) if key in group} for group in groups]
    parcel = _torch.map_only(Tensor, Tensor.cpu, (options, rest, saved["sparsewise"]))
    groups = [groups[0] | {"moments": parcel}, *groups[1:]]
    return saved | {"state": states, "param_groups": groups, "sparsewise": {}}


def _stand_in(shown: Tensor) -> dict[str, Tensor]:
    """What the tuple holds in its place. Older checkpoints have a bare dtype, which `cpu_offload` refuses."""
    return {"shown_as": torch.empty(0, dtype=shown.dtype, device="cpu")}


def _dtype_behind(held: Any) -> torch.dtype | None:
    if isinstance(held, dict) and "shown_as" in held:
        return held["shown_as"].dtype
    return held if isinstance(held, torch.dtype) else None


def _is_expected(state: Checkpoint, key: str, shapes: Shapes) -> bool:
    """Whether it fits a blank. A DTensor is shown anyway, because the tuple is saved from one rank alone."""
    fits = isinstance(state[key], Tensor) and state[key].shape == shapes.get(key)
    return (fits and (key == "step" or "slots" not in state)) or hasattr(state[key], "device_mesh")


def unpacked(saved: Checkpoint) -> Checkpoint:
    """A plain dict in the documented layout, whichever way the checkpoint has travelled."""
    saved = dict(saved)
    groups = saved.get("param_groups") or [{}]
    if not isinstance(groups[0].get("moments"), tuple):
        if saved.get("sparsewise") == {}:
            raise ValueError(
                "This distributed checkpoint is of a bare state_dict() of sparsewise 0.2, and only part of it was "
                "loaded. Convert it with torch.distributed.checkpoint.format_utils.dcp_to_torch_save, and load that."
            )
        return saved
    options, rest, header = groups[0]["moments"]
    named = zip(_names_in(groups), rest, strict=False)
    state = {name: _refilled(others, saved["state"].get(name)) for name, others in named}
    groups = [group | own for group, own in zip(groups, options, strict=False)]
    return {"state": state, "param_groups": groups, "sparsewise": header}


def _refilled(others: dict[str, Any], loaded: Any) -> dict[str, Any]:
    wanted = {key: dtype for key, held in others.items() if (dtype := _dtype_behind(held))}
    if wanted and loaded is None:  # the parameter is frozen, or its state was deleted
        return {}
    if missing := [key for key in wanted if not isinstance(loaded.get(key), Tensor)]:
        raise ValueError(
            f"The checkpoint's {missing[0]!r} was not loaded. Build the optimizer with the saved run's `moments`. "
            "Those of a sharded run, unless they are 'full', load only after shard(model). A sharded table must "
            "not be frozen while it loads."
        )
    for key in wanted:
        if type(loaded[key]) is _OnHost:
            loaded[key].__class__ = Tensor  # a plain alias would make match_dense keep every row current
    return others | {key: loaded[key].to(dtype) for key, dtype in wanted.items()}


def joined(saved: Checkpoint) -> Checkpoint:
    """The packed form of `combine`'s checkpoint: its parts', as if they were one optimizer's."""
    states, groups = {}, list[Group]()
    for part in saved["optimizers"]:
        packed, before = dict(part.items()), len(list(_names_in(groups)))
        states.update({before + index: state for index, state in packed["state"].items()})
        for group in packed["param_groups"]:
            groups.append(group | {"params": [before + index for index in group["params"]]})
    return saved | {"state": states, "param_groups": groups, "optimizers": {}, "sparsewise": {}}


def divided(whole: Checkpoint, optimizers: Sequence[torch.optim.Optimizer]) -> list[Checkpoint]:
    groups, states, parts = iter(whole["param_groups"]), whole["state"], []
    for optimizer in optimizers:
        own = [next(groups) for _ in optimizer.param_groups]
        state = {name: states[name] for name in _names_in(own) if name in states}
        parts.append({"state": state, "param_groups": own})
    return parts
