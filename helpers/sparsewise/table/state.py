"""All that an optimizer keeps for one parameter."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparsewise import _torch
from sparsewise.backends.pages import empty
from sparsewise.backends.protocol import Arrays, Backend
from sparsewise.match_dense import flush
from sparsewise.match_dense.lag import Lag, lag_of, past_the_guard, up_to_date
from sparsewise.table.moments import IMPORTED, Full, Keys, State, moments_of
from sparsewise.table.shard import shard_of

_HOST = torch.device("cpu")
_IN_THE_STATE = "mean", "square", "row_square", "peak", "velocity", "slots", "step"  # as in `Arrays`
_NEVER_LAGGING = frozenset([Tensor, nn.Parameter, int, type(None)])


class Offloaded:
    """Pinned moments that a kernel may still be writing. torch does not know that, so they wait to be freed."""

    def __init__(self, device: torch.device, moments: list[Tensor]) -> None:
        self.device, self.moments = device, moments

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    __del__ = wait


class Table:
    """Users and trainers may edit the state at any time, so each step compares it with what was last checked."""

    def __init__(self, keys: Keys, seed: int) -> None:
        self.keys, self.seed = keys, seed
        self.state: State = {}  # the optimizer's own entry
        self.moments = Full(self.state, keys)
        self.chosen: Tensor | None = None  # a mask of the whole table's rows that train
        self.trainable: Tensor | None = None  # the part of it that this rank holds
        self.lag: Lag | None = None
        self.holders: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # known under `match_dense`
        self.offloaded: Offloaded | None = None
        self.checked: object = None  # a step's note of what it found fit
        self._keys: list[Any] = []  # of the state, for the fields of `Arrays`; None where it has none
        self._noise = seed, 0, 1

    def follow(self, state: State) -> None:
        self.state, self.checked = state, None

    def outline(self, parameter: Tensor) -> list[Any]:
        """All that the kernels rely on."""
        return [
            (each.data_ptr(), each.shape, each.dtype, each.is_contiguous())
            for each in (parameter, *map(self.state.get, self._keys))
            if each is not None and isinstance(each, Tensor)
        ]

    def storage(self, parameter: Tensor, group: dict[str, Any], choice: str = "full") -> Full:
        fill = group.get("initial_accumulator_value", 0.0)
        return moments_of(parameter, self.state, self.keys, fill, choice)

    def train_only(self, parameter: Tensor, mask: Tensor | None) -> None:
        self.chosen = self.trainable = None if mask is None else mask.to(parameter.device)
        if self.chosen is not None and (shard := shard_of(parameter)) is not None:
            self.trainable = shard.from_checkpoint(self.chosen)

    def flush(self) -> None:
        """Before the host reads the moments."""
        if self.lag is not None:
            self.lag.flush()
        if self.offloaded is not None:
            self.offloaded.wait()

    def settle(self) -> None:
        """Before the moments are moved or replaced."""
        if self.lag is not None:
            self.lag.forget()
        self.flush()
        self.checked = None

    def set_up(
        self, parameter: Tensor, moments: Full, roles: list[str], backend: Backend, offload: bool
    ) -> None:
        """Create what is missing, and move the state to where the parameter and its backend need it."""
        self.settle()
        state, device, pinned = self.state, parameter.device, offload and parameter.is_cuda
        for key in ("step", *self.keys.values()):
            if state.get(key) is None:
                state.pop(key, None)
        # torch's SGD counts no steps, but has taken one if it has a buffer.
        steps = state.get("step", float(bool(moments.moments())))
        if state.pop(IMPORTED, None) is not None and moments.moments():
            moments.convert(roles)
        moments.allocate(parameter, roles, pinned)
        if not _torch.holds_data(parameter):
            return
        steps = steps if isinstance(steps, Tensor) else torch.tensor(float(steps), device=_HOST)
        state["step"] = _placed(steps, torch.float64, device if backend.ON_DEVICE else _HOST, False)
        for key, held in moments.tensors().items():
            state[key] = _placed(held, moments.dtype_of(key, parameter), device, pinned and key != "slots")
        self.moments = moments
        self.offloaded = Offloaded(device, list(moments.moments().values())) if pinned else None
        fields = {moments.field_of(role): self.keys[role] for role in roles}
        fields |= {key: key for key in ("slots", "step") if key in state}
        self._keys = list(map(fields.get, _IN_THE_STATE))
        if (shard := shard_of(parameter)) is not None:
            self._noise = self.seed, shard.first_row, shard.row_step

    def tensors(self) -> list[Tensor]:
        """What a step writes besides the parameter and the count."""
        return [self.state[key] for key in self._keys if key not in (None, "step")]

    def arrays(self, parameter: Tensor, unguard: Callable[[Any], Any] = up_to_date) -> Arrays:
        """By default, with no row lagging."""
        fields: Any = parameter, *map(self.state.get, self._keys), None, *self._noise
        return Arrays._make(fields if _NEVER_LAGGING.issuperset(map(type, fields)) else map(unguard, fields))

    def reserve(self, rows: Tensor) -> None:
        """Give the distinct `rows` moments of their own, while other threads' lookups wait."""
        lag = self.lag
        if lag is None or lag.table() is not self:
            for tensor in self.tensors():
                flush(tensor)  # another optimizer may have left it lagging
            self.moments.reserve(rows)
            return
        with lag.lock:
            if self.moments.reserve(rows) and (old := lag.arrays) is not None:
                lag.arrays = self.arrays(old.weight, past_the_guard)._replace(backlog=old.backlog)


def _placed(held: Tensor, dtype: torch.dtype, device: torch.device, pinned: bool) -> Tensor:
    is_there = held.is_pinned() if pinned else held.device == device
    is_usable = lag_of(held) is not None or _torch.is_plain(held)
    if held.dtype is dtype and is_there and is_usable and held.is_contiguous() and not held.requires_grad:
        return held
    return empty(held.shape, dtype, device, pinned).copy_(held.detach())
