"""Where a parameter's moments live. The state is plain tensors under torch's names, and shows its own kind:

full      each moment has the parameter's shape
rowwise   the second moment has one number a row
touched   `slots` maps rows to places in the moments, in order of first use; place 0 is for all unseen rows
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsewise.backends.atomic import all_at_once
from sparsewise.backends.formula import arithmetic_dtype
from sparsewise.backends.pages import on_huge_pages

State = dict[str, Tensor]
Keys = dict[str, str]  # role in the formula -> torch's name in the state

# Marks state loaded from a dense torch optimizer, whose first gradient here has yet to choose its storage.
IMPORTED = "imported"


def moments_in(state: State, keys: Keys) -> State:
    return {key: state[key] for key in keys.values() if key in state}


def kind_of(parameter: Tensor, state: State, keys: Keys) -> str | None:
    """None until a gradient has decided it."""
    moments = moments_in(state, keys)
    if IMPORTED in state or not moments:
        return None
    if "slots" in state:
        return "touched"
    return "rowwise" if any(moment.dim() < parameter.dim() for moment in moments.values()) else "full"


def suits_torch(parameter: Tensor, state: State, keys: Keys) -> bool:
    return "slots" not in state and all(
        (moment.shape, moment.dtype) == (parameter.shape, parameter.dtype)
        and (moment.device == parameter.device or IMPORTED in state)
        and not (moment.is_cpu and moment.is_shared())  # torch's SGD would not count a worker's first step
        for moment in moments_in(state, keys).values()
    )


def mismatch(shape: torch.Size, state: State, keys: Keys) -> str | None:
    """What keeps this state from being that of a parameter of this shape."""
    slots, places = state.get("slots"), shape[:1]
    if slots is not None and slots.shape != places:
        return f"'slots' has shape {tuple(slots.shape)}"
    for index, (key, moment) in enumerate(moments_in(state, keys).items()):
        if slots is not None and index == 0:
            places = moment.shape[:1]
        rowwise = slots is None and key == keys.get("square") and moment.shape == places
        if moment.shape != places + shape[1:] and not rowwise:
            return f"{key!r} has shape {tuple(moment.shape)}"
    return None


def initial(like: Tensor, value: float) -> Any:
    return complex(value, value) if like.is_complex() else value


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, pinned: bool) -> Tensor:
    if pinned:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    return on_huge_pages(torch.empty(shape, dtype=dtype, device=device))


def _empty_like(moment: Tensor, places: int) -> Tensor:
    return empty((places, *moment.shape[1:]), moment.dtype, moment.device, moment.is_pinned())


def allocate(
    parameter: Tensor, state: State, keys: Keys, roles: list[str], kind: str, fill: float, pinned: bool
) -> None:
    """Create the moments that are missing, and bring imported ones into `kind`."""
    new = _converted(state, keys, roles, kind) if IMPORTED in state else dict(state)
    if "step" not in new:  # torch's SGD counts no steps, but has taken one if it has a buffer
        new["step"] = torch.tensor(float(bool(moments_in(new, keys))), dtype=torch.float64, device="cpu")
    if kind == "touched" and roles and "slots" not in new:
        new["slots"] = empty(parameter.shape[:1], torch.int32, parameter.device, False).zero_()
    for role in roles:
        if keys[role] not in new:
            shape, dtype = tuple(parameter.shape), arithmetic_dtype(parameter.dtype)
            if kind == "touched":
                shape = (max(map(len, moments_in(new, keys).values()), default=1), *shape[1:])
            elif kind == "rowwise" and role == "square" and len(shape) > 1:
                shape, dtype = shape[:1], dtype.to_real()
            moment = empty(shape, dtype, parameter.device, pinned)
            new[keys[role]] = moment.fill_(initial(moment, fill))
    replace(state, new)


def replace(state: State, new: State) -> None:
    all_at_once(partial(state.clear), partial(state.update, new))


def _converted(state: State, keys: Keys, roles: list[str], kind: str) -> State:
    new, moments = {key: value for key, value in state.items() if key != IMPORTED}, moments_in(state, keys)
    if kind == "rowwise":
        if (square := state[keys["square"]]).dim() > 1:
            new[keys["square"]] = square.flatten(1).mean(1)
        for role in keys.keys() - roles:
            new.pop(keys[role], None)
    elif kind == "touched" and moments:
        seen = torch.stack([moment.reshape(len(moment), -1).any(1) for moment in moments.values()]).any(0)
        new["slots"] = (seen.cumsum(0) * seen).int()
        for key, moment in moments.items():
            new[key] = torch.cat([moment.new_zeros(1, *moment.shape[1:]), moment[seen]])
    return new


def capacity(places: int, row_count: int) -> int:
    """The smallest of all rows, half, a quarter... that is enough, so the last copy is of half the table."""
    halvings = (row_count // max(places - 1, 1)).bit_length() - 1
    return math.ceil(row_count / 2**halvings) + 1


def make_room(state: State, keys: Keys, rows: Tensor, fill: float) -> None:
    """Give a place to each of the distinct `rows` that has none."""
    slots, longer = state["slots"], {}
    if not len(new := rows[slots[rows] == 0]):
        return
    for key in keys.values():
        if (moment := state.get(key)) is not None:
            used, shape = len(moment), (len(moment) + len(new), *moment.shape[1:])
            if (
                moment.storage_offset()
                or moment.untyped_storage().nbytes() < math.prod(shape) * moment.itemsize
            ):
                # One at a time, to keep the peak low. Spare places stay unwritten, which on a CPU costs no memory.
                moment = state[key] = _empty_like(moment, capacity(shape[0], len(slots)))[:used].copy_(moment)
            longer[key] = moment.new_empty(0).set_(moment.untyped_storage(), 0, shape)  # type: ignore[call-overload]
            longer[key][used:] = initial(moment, fill)
    places = torch.arange(used, shape[0], dtype=slots.dtype, device=slots.device)
    all_at_once(partial(state.update, longer), partial(slots.index_copy_, 0, new, places))


def rearranged(state: State, keys: Keys, kept: Tensor, targets: Tensor, row_count: int, fill: float) -> State:
    """The state of a table whose rows `targets` were the rows `kept`, and whose others have never been used."""
    new = dict(state)
    if (slots := state.get("slots")) is not None:
        places = slots[kept.to(slots.device)].long()
        targets, places = targets.to(slots.device)[places > 0], places[places > 0]
        new["slots"] = slots.new_zeros(row_count)
        new["slots"][targets] = torch.arange(1, len(places) + 1, dtype=slots.dtype, device=slots.device)
        kept, targets, row_count = places, new["slots"][targets].long(), len(places) + 1
    for key, old in moments_in(state, keys).items():
        new[key] = _empty_like(old, row_count).fill_(initial(old, fill))
        for sources, places in zip(chunks(kept, old), chunks(targets, old), strict=True):
            new[key][places] = old[sources]
    return new


def chunks(rows: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    """Bounds the temporaries of whole-table work."""
    return rows.to(table.device).split(max(1, (1 << 22) // max(1, math.prod(table.shape[1:]))))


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
