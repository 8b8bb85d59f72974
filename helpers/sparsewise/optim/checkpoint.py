"""The checkpoint format: torch's, plus a "sparsewise" entry. docs/checkpoints.md describes it."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsewise.backends.formula import arithmetic_dtype
from sparsewise.optim import missed_steps, options
from sparsewise.optim.rules import Group, Rule
from sparsewise.table.moments import IMPORTED, Full, State, moments_of
from sparsewise.table.shard import Shard, shard_of, whole_shape
from sparsewise.table.state import Table

FORMAT = 3


class Loaded(NamedTuple):
    """A checkpoint that has passed every check. Its tensors are adopted, not copied."""

    groups: list[Group]
    states: dict[Tensor, State]
    masks: dict[Tensor, Tensor] | None  # None if the checkpoint has no say in which rows train
    matches_dense: bool


def write(saved: dict[str, Any], entries: list[tuple[Tensor, Table, Group]], matched: bool) -> dict[str, Any]:
    """Completes what torch's `state_dict` gave."""
    states, masks, names = {}, {}, {}
    for index, (parameter, table, _) in enumerate(entries):
        moments = moments_of(parameter, saved["state"].get(index, {}), table.keys)
        if state := moments.for_saving():
            states[index] = _spread(state, moments, shard) if (shard := shard_of(parameter)) else state
        if table.chosen is not None:
            masks[index] = table.chosen
        if sizes := _tables_in(parameter):
            names[index] = sizes
    header = {
        "format": FORMAT,
        "shapes": [list(whole_shape(parameter)) for parameter, _, _ in entries],
        "match_dense": matched,
        "train_rows": masks,
        "collections": names,
    }
    return saved | {"state": states, "sparsewise": header}


def _spread(state: State, moments: Full, shard: Shard) -> State:
    """With an entry for each row of the whole table, so that any number of ranks can load it."""
    slots = state.pop("slots", slice(None))
    return state | {key: shard.to_checkpoint(state[key][slots]) for key in moments.moments()}


def _tables_in(parameter: Tensor) -> list[list[Any]]:
    return [[name, size] for name, size in vars(parameter).get("table_sizes", {}).items()]


def header_of(saved: Any, *keys: str) -> dict[str, Any]:
    """The "sparsewise" entry, which is empty for one of torch's checkpoints."""
    header = saved.get("sparsewise", {})
    if header and header.get("format") not in range(1, FORMAT + 1):
        raise ValueError(
            f"The checkpoint has format version {header.get('format')}, but this sparsewise reads versions up to "
            f"{FORMAT}. Upgrade sparsewise."
        )
    if missing := [key for key in keys if key not in saved]:
        raise ValueError(
            f"The checkpoint has no {missing[0]!r}, so it is not from this kind of optimizer. "
            "Pass what such an optimizer's state_dict() returned."
        )
    return header


def shapes_of(groups: list[Group]) -> list[list[int]]:
    return [list(whole_shape(parameter)) for group in groups for parameter in group["params"]]


def check_shapes(saved: list[list[int]], groups: list[Group]) -> None:
    shapes = shapes_of(groups)
    if len(saved) != len(shapes):
        raise ValueError(
            f"The checkpoint has {len(saved)} parameters and the optimizer has {len(shapes)}. "
            "Build the optimizer as in the saved run."
        )
    for index, (theirs, ours) in enumerate(zip(saved, shapes, strict=True)):
        if list(theirs) != ours:
            raise _wrong_shape(index, ours, f"it had shape {tuple(theirs)}")


def _wrong_shape(index: int, shape: Any, problem: str) -> ValueError:
    return ValueError(
        f"Parameter {index} has shape {tuple(shape)}, but in the checkpoint {problem}. Build the model as in the "
        "saved run; to grow a table, load first and then call optimizer.resize(old, new)."
    )


def read(saved: dict[str, Any], groups: list[Group], rule: Rule) -> Loaded:
    """Check a checkpoint, ours or torch's."""
    header = header_of(saved, "state", "param_groups")
    theirs, ours = ([len(group["params"]) for group in each] for each in (saved["param_groups"], groups))
    if theirs != ours:
        raise ValueError(
            f"The checkpoint's parameter groups have sizes {theirs} and the optimizer's have {ours}. "
            "Build the optimizer with the groups of the saved run."
        )
    if header:
        check_shapes(header["shapes"], groups)
    loaded, states, parameters, lagging = [], {}, list[Tensor](), _by_index(header, "missed_steps")
    for saved_group, group in zip(saved["param_groups"], groups, strict=True):
        from_torch = "moments" not in saved_group
        loaded.append(_read_group(saved_group, group, rule, from_torch))
        for name, parameter in zip(saved_group["params"], group["params"], strict=True):
            index, held = len(parameters), saved["state"].get(name) or saved["state"].get(str(name), {})
            if state := {key: value for key, value in held.items() if value is not None}:
                _check_keys(state, loaded[-1], rule, index, from_torch)
                if problem := moments_of(parameter, state, rule.keys).mismatch(whole_shape(parameter)):
                    raise _wrong_shape(index, whole_shape(parameter), f"its {problem}")
                if index in lagging:
                    missed_steps.make_up(lagging[index], parameter, state, rule.keys, index)
                states[parameter] = _placed(state, parameter, loaded[-1], rule, from_torch)
            parameters.append(parameter)
    _check_collections(_by_index(header, "collections"), parameters)
    return Loaded(loaded, states, _read_masks(header, parameters), header.get("match_dense", False))


def _by_index(header: dict[str, Any], key: str) -> dict[int, Any]:
    """`dcp_to_torch_save` turns each index into text."""
    return {int(index): each for index, each in header.get(key, {}).items()}


def _check_collections(saved: dict[int, list[list[Any]]], parameters: list[Tensor]) -> None:
    for index, theirs in saved.items():
        if (ours := _tables_in(parameters[index])) and ours != theirs:
            raise ValueError(
                f"The checkpoint holds moments for the tables {dict(theirs)}, but the collection has {dict(ours)}. "
                "Build it with the checkpoint's names and sizes, in that order."
            )


def _read_masks(header: dict[str, Any], parameters: list[Tensor]) -> dict[Tensor, Tensor] | None:
    if "train_rows" not in header:
        return None
    masks = {parameters[index]: mask for index, mask in _by_index(header, "train_rows").items()}
    if any((mask.shape, mask.dtype) != (whole_shape(each)[:1], torch.bool) for each, mask in masks.items()):
        raise ValueError("The checkpoint's mask of trainable rows is damaged. Load another checkpoint.")
    return masks


def _read_group(saved: Group, group: Group, rule: Rule, from_torch: bool) -> Group:
    if missing := [name for name in rule.options if name not in saved]:
        raise ValueError(
            f"The checkpoint has no option {missing[0]!r}, so it is not from {rule.name}. "
            "Load it into the optimizer class that saved it."
        )
    saved = copy.deepcopy(dict(saved))
    if from_torch:
        saved.pop("capturable", None)  # how torch ran, not what it computed
        if "betas" in saved and "amsgrad" not in saved:
            saved.pop("weight_decay", None)  # SparseAdam never applied it
    merged = {**group, **saved, "params": group["params"]}
    merged |= {name: True for name in ("capturable", "offload") if group.get(name)}  # they suit this machine
    if isinstance(group["lr"], Tensor) and merged.get("capturable"):
        merged["lr"] = torch.as_tensor(merged["lr"]).to(group["lr"])
    if from_torch and "first_moment" in group:
        merged["first_moment"] = not options.drops_first_moment(merged)
    options.check_values(merged, rule)
    return merged


def _check_keys(state: State, group: Group, rule: Rule, index: int, from_torch: bool) -> None:
    known = {"step", "slots", IMPORTED, *rule.keys.values()}
    if from_torch and (
        unknown := [key for key in state if key not in known and isinstance(state[key], Tensor)]
    ):
        raise ValueError(
            f"The checkpoint holds {unknown[0]!r}, which {rule.name} does not keep. "
            "Load it into the optimizer class that saved it."
        )
    # A momentum buffer may have been turned on since the last step, and starts from zero anyway.
    optional = {"momentum_buffer"} if group.get("first_moment", True) else {"momentum_buffer", "exp_avg"}
    needed = {rule.keys[role] for role in rule.roles(group)} - optional
    if needed and state.keys() & known and (missing := sorted({"step", *needed} - state.keys())):
        raise ValueError(
            f"Parameter {index}'s state in the checkpoint lacks {missing[0]!r}, and its next step would be far too "
            "large. Load a whole checkpoint, or delete that parameter's state to start it afresh."
        )


def _placed(state: State, parameter: Tensor, group: Group, rule: Rule, from_torch: bool) -> State:
    """This rank's part of it, on the device and in the dtype that the parameter needs."""
    moments = moments_of(parameter, state, rule.keys)
    if (shard := shard_of(parameter)) is not None:
        slots = state.pop("slots", None)
        for key, moment in moments.moments().items():
            state[key] = shard.from_checkpoint(moment if slots is None else moment[slots])
    by_rows = getattr(state.get("step"), "dtype", None) == torch.float64  # torch counts in float32
    if "slots" not in state and (from_torch or (shard and group["moments"] == "touched")):
        state[IMPORTED] = torch.tensor(True)
    device = "cpu" if group.get("offload") and (by_rows or IMPORTED in state) else parameter.device
    for key, moment in moments.moments().items():
        # torch would cast to the parameter's dtype, and so destroy a 16-bit table's float32 moments.
        keeps_dtype = moment.dtype in (arithmetic_dtype(parameter.dtype), parameter.dtype.to_real())
        dense = moment.to_dense() if moment.is_sparse else moment
        state[key] = dense.to(device, moment.dtype if keeps_dtype else parameter.dtype)
    if "slots" in state:
        state["slots"] = state["slots"].to(parameter.device, torch.int32)
    if "step" in state:
        step = state["step"]
        step = step if isinstance(step, Tensor) else torch.tensor(float(step), device="cpu")
        state["step"] = step.to("cpu", copy=not step.is_shared())  # workers go on sharing their count
    return state
