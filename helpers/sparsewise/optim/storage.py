"""Where a parameter's moments live. The state is plain tensors under torch's names, and shows its own kind:

full      each moment has the parameter's shape
rowwise   the second moment has one number a row
touched   `slots` maps rows to places in the moments, in order of first use; place 0 is for all unseen rows
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from sparsewise.kernels.formula import Table, arithmetic_dtype
from sparsewise.kernels.pages import on_huge_pages
from sparsewise.optim.rules import Group, Rule, State

# Marks state loaded from a dense torch optimizer, whose first gradient here has yet to choose its storage.
IMPORTED = "imported"


def moments_in(state: State, rule: Rule) -> dict[str, Tensor]:
    return {key: state[key] for key in rule.keys.values() if key in state}


def kind_of(parameter: Tensor, state: State, rule: Rule) -> str | None:
    """None until a gradient has decided it."""
    moments = moments_in(state, rule)
    if IMPORTED in state or not moments:
        return None
    if "slots" in state:
        return "touched"
    return "rowwise" if any(moment.dim() < parameter.dim() for moment in moments.values()) else "full"


def suits_torch(parameter: Tensor, state: State, rule: Rule) -> bool:
    return "slots" not in state and all(
        moment.shape == parameter.shape and moment.dtype == parameter.dtype
        for moment in moments_in(state, rule).values()
    )


def mismatch(shape: torch.Size, state: State, rule: Rule) -> str | None:
    """What keeps this state from being that of a parameter of this shape."""
    slots, places = state.get("slots"), shape[:1]
    if slots is not None and slots.shape != places:
        return f"'slots' has shape {tuple(slots.shape)}"
    for index, (key, moment) in enumerate(moments_in(state, rule).items()):
        if slots is not None and index == 0:
            places = moment.shape[:1]
        rowwise = slots is None and key == rule.keys.get("square") and moment.shape == places
        if moment.shape != places + shape[1:] and not rowwise:
            return f"{key!r} has shape {tuple(moment.shape)}"
    return None


def check_fit(parameter: Tensor, state: State, rule: Rule) -> None:
    if problem := mismatch(parameter.shape, state, rule):
        raise RuntimeError(
            f"A parameter now has shape {tuple(parameter.shape)}, but its {problem}. "
            "After growing a table, call optimizer.resize(old, new)."
        )


def initial_value(key: str, group: Group, parameter: Tensor) -> Any:
    value = group["initial_accumulator_value"] if key == "sum" else 0.0
    return complex(value, value) if parameter.is_complex() else value


def allocate(parameter: Tensor, state: State, rule: Rule, group: Group, roles: list[str], kind: str) -> None:
    """Create the moments that are missing, and bring imported ones into `kind`."""
    if state.pop(IMPORTED, None) is not None:
        _convert(state, rule, roles, kind)
    if kind == "touched" and roles and "slots" not in state:
        slots = torch.empty(parameter.shape[0], dtype=torch.int32, device=parameter.device)
        state["slots"] = on_huge_pages(slots).zero_()
    for role in roles:
        if (key := rule.keys[role]) not in state:
            shape, dtype = parameter.shape, arithmetic_dtype(parameter.dtype)
            value = initial_value(key, group, parameter)
            if kind == "touched":
                places = max((len(moment) for moment in moments_in(state, rule).values()), default=1)
                shape = torch.Size((places, *shape[1:]))
            elif kind == "rowwise" and role == "square" and len(shape) > 1:
                shape, dtype, value = shape[:1], dtype.to_real(), value.real
            empty = torch.empty(shape, dtype=dtype, device=parameter.device)
            state[key] = on_huge_pages(empty).fill_(value)


def allocate_like_torch(parameter: Tensor, state: State, rule: Rule, group: Group) -> None:
    state.pop(IMPORTED, None)
    if "square" not in rule.keys:  # torch's SGD makes its own buffer and counts no steps
        return
    if "step" not in state:
        state["step"] = torch.tensor(0.0, dtype=torch.float32, device="cpu")
    if group.get("fused"):
        state["step"] = state["step"].to(parameter.device, torch.float32)
    for key in map(rule.keys.__getitem__, rule.roles(group)):
        if key not in state:
            state[key] = torch.full_like(parameter, initial_value(key, group, parameter))


def _convert(state: State, rule: Rule, roles: list[str], kind: str) -> None:
    moments = moments_in(state, rule)
    if kind == "rowwise":
        square = state[rule.keys["square"]]
        if square.dim() > 1:
            state[rule.keys["square"]] = square.flatten(1).mean(1)
        for role in rule.keys.keys() - roles:
            state.pop(rule.keys[role], None)
    elif kind == "touched" and moments:
        seen = torch.stack([moment.reshape(len(moment), -1).any(1) for moment in moments.values()]).any(0)
        state["slots"] = (seen.cumsum(0) * seen).int()
        for key, moment in moments.items():
            state[key] = torch.cat([moment.new_zeros(1, *moment.shape[1:]), moment[seen]])


def capacity(places: int, row_count: int) -> int:
    """The smallest of all rows, half, a quarter... that is enough, so the last copy is of half the table."""
    halvings = (row_count // max(places - 1, 1)).bit_length() - 1
    return math.ceil(row_count / 2**halvings) + 1


def make_room(parameter: Tensor, state: State, rule: Rule, group: Group, rows: Tensor) -> None:
    """Give a place to each of the distinct `rows` that has none."""
    slots = state.get("slots")
    if slots is None or not len(new := rows[slots[rows] == 0]):
        return
    for key in rule.keys.values():
        if (moment := state.get(key)) is not None:
            used, shape = len(moment), (len(moment) + len(new), *moment.shape[1:])
            if (
                moment.storage_offset()
                or moment.untyped_storage().nbytes() < math.prod(shape) * moment.itemsize
            ):
                # Spare places stay unwritten, which on a CPU costs no memory.
                larger = on_huge_pages(moment.new_empty(capacity(shape[0], len(slots)), *shape[1:]))
                moment = state[key] = larger[:used].copy_(moment)
    for key, moment in moments_in(
        state, rule
    ).items():  # only now, so that running out of memory changes nothing
        state[key] = moment.new_empty(0).set_(moment.untyped_storage(), 0, shape)  # type: ignore[call-overload]
        state[key][used:] = initial_value(key, group, parameter)
    slots[new] = torch.arange(used, shape[0], dtype=slots.dtype, device=slots.device)


def for_saving(state: State) -> State:
    return (
        {key: _without_spare_places(value) for key, value in state.items()}
        if "slots" in state
        else dict(state)
    )


def _without_spare_places(moment: Tensor) -> Tensor:
    """The same memory, cut short: `torch.save` writes a tensor's whole storage."""
    storage = moment.untyped_storage()
    if moment.storage_offset() or storage.nbytes() == moment.nbytes:
        return moment
    return moment.new_empty(0).set_(storage[: moment.nbytes], 0, moment.shape)  # type: ignore[call-overload]


def table_of(parameter: Tensor, state: State, rule: Rule, roles: list[str]) -> Table:
    """What the kernels need. Moments follow a parameter that has moved to another device or dtype."""
    fields = {}
    for role in roles:
        key, dtype = rule.keys[role], arithmetic_dtype(parameter.dtype)
        if state[key].dim() < parameter.dim():
            role, dtype = "row_square", dtype.to_real()
        fields[role] = state[key] = state[key].to(parameter.device, dtype).contiguous()
    if "slots" in state:
        fields["slots"] = state["slots"] = state["slots"].to(parameter.device, torch.int32).contiguous()
    return Table(parameter, **fields)  # type: ignore[arg-type]


def ready_table(parameter: Tensor, state: State, rule: Rule, roles: list[str]) -> Table | None:
    """`table_of` for the usual step, at which nothing needs allocating, converting or refusing; or else None."""
    if len(state) != len(roles) + 1 or "step" not in state:
        return None
    fields, shape, device, dtype = {}, parameter.shape, parameter.device, arithmetic_dtype(parameter.dtype)
    for role in roles:
        moment = state.get(rule.keys[role])
        if (
            moment is None
            or moment.dtype is not dtype
            or moment.device != device
            or not moment.is_contiguous()
        ):
            return None
        if moment.shape == shape:
            fields[role] = moment
        elif role == "square" and moment.shape == shape[:1]:
            fields["row_square"] = moment
        else:
            return None
    return Table(parameter, **fields)  # type: ignore[arg-type]


def grown(state: State, rule: Rule, group: Group, parameter: Tensor) -> State:
    """The state with new rows added, as if they had never been used."""
    result = dict(state)
    for key, old in ({"slots": state["slots"]} if "slots" in state else moments_in(state, rule)).items():
        result[key] = old.new_empty(parameter.shape[0], *old.shape[1:])
        result[key][: len(old)] = old
        result[key][len(old) :] = initial_value(key, group, old)
    return result
