"""The ways to store a parameter's moments. The tensors stay in the optimizer's state, under torch's names."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparsewise._torch import holds_data
from sparsewise.backends.formula import arithmetic_dtype
from sparsewise.backends.pages import empty
from sparsewise.backends.protocol import in_chunks
from sparsewise.match_dense.lag import past_the_guard

State = dict[str, Any]
Keys = dict[str, str]  # role in the formula -> torch's name in the state

# Marks full moments from elsewhere, whose first gradient here has yet to choose their storage.
IMPORTED = "imported"


class Full:
    """Each moment has the parameter's shape."""

    name: ClassVar[str] = "full"
    has_fixed_shapes: ClassVar[bool] = True  # so a graph can capture it, and processes can share it

    def __init__(self, state: State, keys: Keys, fill: float = 0.0) -> None:
        self.state, self.keys, self.fill = state, keys, fill

    def moments(self) -> dict[str, Tensor]:
        return {key: self.state[key] for key in self.keys.values() if self.state.get(key) is not None}

    def tensors(self) -> dict[str, Tensor]:
        """The moments, and whatever says where a row's are."""
        return self.moments()

    def row_count(self) -> int | None:
        """As the state has it. A parameter that was resized in place has lost its old length."""
        return next((len(each) for each in self.tensors().values() if each.dim()), None)

    def shape_of(self, key: str, shape: torch.Size) -> tuple[int, ...]:
        """For a parameter of `shape`."""
        return tuple(shape)

    def dtype_of(self, key: str, parameter: Tensor) -> torch.dtype:
        return arithmetic_dtype(parameter.dtype)

    def field_of(self, role: str) -> str:
        """Its name in `Arrays`."""
        return role

    def mismatch(self, shape: torch.Size) -> str | None:
        """What keeps this state from being that of a parameter of `shape`."""
        for key, held in self.tensors().items():
            if not isinstance(held, Tensor):
                return f"{key!r} is a {type(held).__name__}"
            if held.shape != self.shape_of(key, shape):
                return f"{key!r} has shape {tuple(held.shape)}"
        return None

    def start_value(self, like: Tensor) -> Any:
        return complex(self.fill, self.fill) if like.is_complex() else self.fill

    def allocate(self, parameter: Tensor, roles: list[str], pinned: bool) -> None:
        """Create the moments that are missing."""
        for key in [self.keys[role] for role in roles if self.keys[role] not in self.state]:
            shape, dtype = self.shape_of(key, parameter.shape), self.dtype_of(key, parameter)
            moment = empty(shape, dtype, parameter.device, pinned)
            self.state[key] = moment.fill_(self.start_value(moment))

    def convert(self, roles: list[str]) -> None:
        """Bring full moments into this storage."""

    def reserve(self, rows: Tensor) -> bool:
        """Give the distinct `rows` moments of their own. True if that moved or lengthened any tensor."""
        return False

    def places(self, rows: Tensor) -> Tensor:
        return rows

    def reset(self, rows: Tensor) -> None:
        places = self.places(rows)
        for moment in map(past_the_guard, self.moments().values()):
            moment.index_fill_(0, places.to(moment.device), self.start_value(moment))

    def rearranged(self, kept: Tensor, targets: Tensor, row_count: int) -> State:
        """The state of a table whose rows `targets` were the rows `kept`, and whose others are new."""
        new = dict(self.state)
        for key, old in self.moments().items():
            new[key] = _empty_like(old, row_count).fill_(self.start_value(old))
            for sources, places in zip(in_chunks(kept, old), in_chunks(targets, old), strict=True):
                new[key][places] = old[sources]
        return new

    def for_saving(self) -> State:
        return {key: value for key, value in self.state.items() if value is not None}


class Rowwise(Full):
    """The second moment has one number a row."""

    name = "rowwise"

    def shape_of(self, key: str, shape: torch.Size) -> tuple[int, ...]:
        return tuple(shape[:1] if key == self.keys["square"] else shape)

    def dtype_of(self, key: str, parameter: Tensor) -> torch.dtype:
        dtype = arithmetic_dtype(parameter.dtype)
        return dtype.to_real() if key == self.keys["square"] else dtype

    def field_of(self, role: str) -> str:
        return "row_square" if role == "square" else role

    def convert(self, roles: list[str]) -> None:
        if (square := self.state[self.keys["square"]]).dim() > 1:
            self.state[self.keys["square"]] = square.flatten(1).mean(1)
        for role in self.keys.keys() - roles:
            self.state.pop(self.keys[role], None)


class Touched(Full):
    """`slots` maps rows to places in the moments, in order of first use. Place 0 is for all unseen rows."""

    name = "touched"
    has_fixed_shapes = False

    def tensors(self) -> dict[str, Tensor]:
        return {"slots": self.state["slots"], **self.moments()} if "slots" in self.state else self.moments()

    def place_count(self) -> int:
        return next((len(each) for each in self.moments().values() if each.dim()), 1)

    def shape_of(self, key: str, shape: torch.Size) -> tuple[int, ...]:
        return tuple(shape[:1]) if key == "slots" else (self.place_count(), *shape[1:])

    def dtype_of(self, key: str, parameter: Tensor) -> torch.dtype:
        return torch.int32 if key == "slots" else arithmetic_dtype(parameter.dtype)

    def mismatch(self, shape: torch.Size) -> str | None:
        if (problem := super().mismatch(shape)) or "slots" not in self.state:
            return problem
        slots = past_the_guard(self.state["slots"])
        if len(slots) and holds_data(slots) and not 0 <= slots.min() <= slots.max() < self.place_count():
            return "row map points outside its moments, as when a state_dict() is kept while training goes on"
        return None

    def allocate(self, parameter: Tensor, roles: list[str], pinned: bool) -> None:
        super().allocate(parameter, roles, pinned)
        if "slots" not in self.state:
            self.state["slots"] = empty(parameter.shape[:1], torch.int32, parameter.device).zero_()

    def convert(self, roles: list[str]) -> None:
        moments = self.moments()
        used = [(each != self.start_value(each)).reshape(len(each), -1).any(1) for each in moments.values()]
        seen = torch.stack(used).any(0)
        self.state["slots"] = (seen.cumsum(0) * seen).int()
        for key, moment in moments.items():
            self.state[key] = torch.cat([torch.full_like(moment[:1], self.start_value(moment)), moment[seen]])

    def reserve(self, rows: Tensor) -> bool:
        slots, used = past_the_guard(self.state["slots"]), self.place_count()
        if not len(new := rows[slots[rows] == 0]):
            return False
        needed, moments = used + len(new), self.moments().values()
        for moment in moments:  # one at a time, to keep the peak low
            _make_room(moment, needed, len(slots))
        for moment in moments:
            longer = past_the_guard(moment).as_strided((needed, *moment.shape[1:]), moment.stride())
            longer[used:] = self.start_value(moment)
            moment.data = longer
        slots.index_copy_(0, new, torch.arange(used, needed, dtype=slots.dtype, device=slots.device))
        return True

    def places(self, rows: Tensor) -> Tensor:
        slots = past_the_guard(self.state["slots"])
        return slots[rows.to(slots.device)].long()

    def rearranged(self, kept: Tensor, targets: Tensor, row_count: int) -> State:
        places = self.places(kept)
        targets, places = targets.to(places.device)[places > 0], places[places > 0]
        new_places = torch.arange(1, len(places) + 1, device=places.device)
        slots = torch.zeros(row_count, dtype=torch.int32, device=places.device)
        slots[targets] = new_places.int()
        return {**super().rearranged(places, new_places, len(places) + 1), "slots": slots}

    def for_saving(self) -> State:
        return super().for_saving() | {key: _without_spare_room(each) for key, each in self.moments().items()}


def moments_of(parameter: Tensor, state: State, keys: Keys, fill: float = 0.0, choice: str = "full") -> Full:
    """The storage that the state shows, or `choice` if no gradient has decided that yet."""
    held = Full(state, keys).moments()
    if held and IMPORTED not in state:
        square = held.get(keys.get("square", ""))
        is_rowwise = isinstance(square, Tensor) and square.dim() == 1
        choice = "touched" if "slots" in state else "rowwise" if is_rowwise else "full"
    if choice == "touched" and parameter.dim():
        return Touched(state, keys, fill)
    return (Rowwise if choice == "rowwise" and parameter.dim() > 1 else Full)(state, keys, fill)


def _empty_like(moment: Tensor, places: int) -> Tensor:
    return empty((places, *moment.shape[1:]), moment.dtype, moment.device, moment.is_pinned())


def capacity(places: int, row_count: int) -> int:
    """The smallest of all rows, half, a quarter... that is enough, so the last copy is of half the table."""
    halvings = (row_count // max(places - 1, 1)).bit_length() - 1
    return math.ceil(row_count / 2**halvings) + 1


def _make_room(moment: Tensor, places: int, row_count: int) -> None:
    """Spare places stay unwritten, which on a CPU costs no memory."""
    needed = places * moment.shape[1:].numel() * moment.itemsize
    if moment.storage_offset() or moment.untyped_storage().nbytes() < needed:
        roomy = _empty_like(moment, max(places, capacity(min(places, row_count), row_count)))
        moment.data = roomy[: len(moment)].copy_(past_the_guard(moment))


def _without_spare_room(moment: Tensor) -> Tensor:
    """The same memory, cut short: `torch.save` writes a tensor's whole storage."""
    storage = moment.untyped_storage()
    if moment.storage_offset() or storage.nbytes() == moment.nbytes:
        return moment
    return moment.new_empty(0).set_(storage[: moment.nbytes], 0, moment.shape)  # type: ignore[call-overload]
