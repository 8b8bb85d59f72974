"""All that an optimizer keeps for one parameter, and each way in which that changes.

Under `match_dense` the parameter's memory holds rows that lag. Before other code may see it, `show` sets those
rows aside and writes caught-up ones in their place. The next step puts them back, unless the table was written
meanwhile. A row caught up in two parts rounds differently than in one, so only this way does a rank that
evaluates or saves stay bit-identical to the others.

An interrupt may come at any line, so each statement leaves one of these states:

    backlog   aside    shown
    None      None     -        every row is current
    set       None     False    the parameter lags
    set       set      False    `aside` holds the lagging rows, and the parameter is being rewritten
    set       set      True     the parameter is current, and may be written
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends import backend_for, is_capturing
from sparsewise.backends.atomic import all_at_once
from sparsewise.backends.backlog import Backlog
from sparsewise.backends.formula import Formula, arithmetic_dtype
from sparsewise.backends.protocol import Arrays, Backend
from sparsewise.table import moments
from sparsewise.table.moments import Keys, State

T = TypeVar("T")
_HOST = torch.device("cpu")


def table_of(tensor: Tensor) -> Table | None:
    """The table under `match_dense` whose memory this tensor uses."""
    return _torch.marks(tensor).get("table")


class Table:
    """It holds neither its parameter nor its optimizer, so the parameter's memory can hold it without a cycle."""

    def __init__(self, state: State, keys: Keys, seed: int, optimizer: object) -> None:
        self.state, self.keys, self.seed, self.optimizer = state, keys, seed, weakref.ref(optimizer)
        self.offload = False
        self.trainable: Tensor | None = None  # a mask of rows
        self.backlog: Backlog | None = None
        self.aside: Tensor | None = None
        self.shown = False
        self.moves_unseen_rows = False  # whether catching up gives every row a momentum
        # Where rows must never go back: other threads may be reading, or a CUDA graph would step on regardless.
        self.threaded = self.captured = False
        self._memory: Callable[[], Any] = lambda: None
        self._layout: tuple[torch.dtype, torch.Size, tuple[int, ...], Any] | None = None
        self._fitting: object = None  # the shapes that passed the last check
        self._lock = threading.RLock()
        # The guard's notes.
        self.views: list[weakref.ref[Tensor]] = []
        self.stepping_thread = threading.get_ident()
        self.read_whole_at: tuple[str, int] | None = None
        self.passes_in_a_row, self.warned = 0, False

    def locked(self, work: Callable[..., T], *arguments: Any) -> T:
        with self._lock: return work(*arguments)  # on one line, so that no interrupt can keep the lock  # noqa: E701  # fmt: skip

    def attach(self, parameter: Tensor) -> None:
        """Let lookups and the guard find this table from the parameter's memory."""
        self._layout = parameter.dtype, parameter.shape, parameter.stride(), parameter.storage_offset()
        self._memory = weakref.ref(parameter.untyped_storage())
        _torch.marks(parameter)["table"] = self

    def arrays(self, weight: Tensor, backend: Backend, roles: Iterable[str] | None = None) -> Arrays:
        """The state follows a parameter that has moved to another device or dtype. Call `check_fit` first."""
        state, keys, shape, device = self.state, self.keys, weight.shape, weight.device
        dtype, fields = arithmetic_dtype(weight.dtype), {}
        pinned, counters = self.offload and weight.is_cuda, device if backend.ON_DEVICE else _HOST
        for role in keys if roles is None else roles:
            if (key := keys[role]) in state:
                if role == "square" and state[key].dim() < len(shape):
                    fields["row_square"] = self._placed(key, dtype.to_real(), device, pinned)
                else:
                    fields[role] = self._placed(key, dtype, device, pinned)
        if "slots" in state:
            fields["slots"] = self._placed("slots", torch.int32, device)
        if (backlog := self.backlog) is not None:
            if backlog.last.shape[0] != shape[0]:
                raise RuntimeError(
                    "The table has changed shape. Call optimizer.resize(old, new) before using it."
                )
            if backlog.last.device != counters:
                backlog = self.backlog = Backlog._make(each.to(counters) for each in backlog)
        step = self._placed("step", torch.float64, counters)
        return Arrays(weight, step=step, backlog=backlog, seed=self.seed, **fields)

    def _placed(self, key: str, dtype: torch.dtype, device: torch.device, pinned: bool = False) -> Tensor:
        held = self.state[key]
        if held.dtype is not dtype or not (
            held.is_contiguous() and (held.is_pinned() if pinned else held.device == device)
        ):
            self.wait_for_device()
            held = self.state[key] = moments.empty(held.shape, dtype, device, pinned).copy_(held)
        return held

    def wait_for_device(self) -> None:
        """Before the host reads or frees offloaded moments, which a kernel may still be writing."""
        if self.offload and (step := self.state.get("step")) is not None and step.is_cuda:
            torch.cuda.synchronize(step.device)

    def check_fit(self, parameter: Tensor) -> None:
        shapes = parameter.shape, [each.shape for each in self.state.values()]
        if shapes != self._fitting and (problem := moments.mismatch(parameter.shape, self.state, self.keys)):
            raise RuntimeError(
                f"A parameter now has shape {tuple(parameter.shape)}, but its {problem}. "
                "After growing or pruning a table, call optimizer.resize(old, new)."
            )
        self._fitting = shapes

    def read(self, weight: Tensor, backend: Backend, lookup: Callable[..., T], *arguments: Any) -> T:
        """Call one of the backend's lookups on `weight`, which is the parameter or a view of it."""
        if self.aside is not None or self._layout != (
            weight.dtype,
            weight.shape,
            weight.stride(),
            weight.storage_offset(),
        ):
            self.show()
        elif self.backlog is not None:
            self.check_fit(weight)
            return lookup(self.arrays(weight, backend), *arguments)
        return lookup(Arrays(weight), *arguments)

    def start_lagging(self, parameter: Tensor, backend: Backend, formula: Formula) -> None:
        self.attach(parameter)
        if self.backlog is None:
            self.backlog = Backlog.empty(
                len(parameter), parameter.device if backend.ON_DEVICE else _HOST, self.trainable
            )
        self.moves_unseen_rows |= bool(formula.l2 and formula.mean_gain)
        self.captured |= is_capturing(parameter)
        self._make_room_for_unseen_rows()

    def _make_room_for_unseen_rows(self) -> None:
        if self.moves_unseen_rows and (slots := self.state.get("slots")) is not None:
            wanted = len(slots) if self.trainable is None else int(self.trainable.sum())
            if len(self.state[self.keys["mean"]]) <= wanted:
                rows = torch.arange(len(slots), device=slots.device)
                rows = rows if self.trainable is None else rows[self.trainable.to(slots.device)]
                moments.make_room(self.state, self.keys, rows, 0.0)

    def _weight(self) -> Tensor | None:
        """The parameter's memory, under a version counter of its own: catching up changes no value for autograd."""
        if (memory := self._memory()) is None or self._layout is None:
            return None
        dtype, shape, strides, offset = self._layout
        return torch.empty(0, dtype=dtype, device=memory.device).set_(memory, offset, shape, strides)

    def _caught_up(self, stale: Tensor) -> Iterable[tuple[slice, Tensor]]:
        self.check_fit(stale)
        arrays, start = self.arrays(stale, backend := backend_for(stale)), 0
        for rows in moments.chunks(torch.arange(len(stale), device=stale.device), stale):
            yield slice(start, start := start + len(rows)), backend.gather(arrays, rows, -1, False, False)[0]

    def show(self) -> None:
        """Make the parameter's memory current, without changing the run."""
        if self.backlog is None or self.shown:
            return
        with _torch.outside_tracers():
            if (weight := self._weight()) is None:
                return
            if self.threaded or self.captured:
                return self.flush(weight)
            self.set_aside(weight, weight.clone() if self.aside is None else self.aside)

    def set_aside(self, weight: Tensor, stale: Tensor) -> None:
        all_at_once(partial(vars(self).update, aside=stale, shown=False))
        for rows, current in self._caught_up(stale):
            weight[rows] = current
        self.shown = True

    def resume(self, parameter: Tensor) -> None:
        """Go back to the lagging rows or, if the table was written, keep it and catch up the moments."""
        if self.aside is None:
            return
        weight = parameter.data
        stale = self.aside.to(weight).contiguous()
        unwritten = stale.shape == weight.shape and (
            not self.shown
            or _same_bits(stale, weight)  # a model that was saved with its lagging rows
            or (
                not self.threaded
                and all(_same_bits(weight[rows], each) for rows, each in self._caught_up(stale))
            )
        )
        if unwritten:
            self.attach(parameter)
            self.shown = False
            weight.copy_(stale)
            self.aside = None
        else:
            self._catch_up_all(stale.clone())  # a checkpoint may share `stale`

    def catch_up(self, parameter: Tensor, rows: Tensor) -> None:
        self.resume(parameter)
        if self.backlog is not None:
            self.check_fit(parameter)
            (backend := backend_for(parameter)).catch_up(self.arrays(parameter, backend), rows)

    def flush(self, parameter: Tensor) -> None:
        """Bring every row and its moments up to date, for good."""
        self.resume(parameter)
        if self.backlog is not None:
            self._catch_up_all(parameter)

    def release(self) -> None:
        """Once the optimizer is gone: leave the parameter current, and let go of the moments."""
        with _torch.outside_tracers():
            if (weight := self._weight()) is not None:
                if not self.shown:
                    self.flush(weight)
                _torch.marks(weight).pop("table", None)

    def _catch_up_all(self, weight: Tensor) -> None:
        self.check_fit(weight)
        arrays = self.arrays(weight, backend := backend_for(weight))
        if self.moves_unseen_rows:
            self._make_room_for_unseen_rows()
            arrays = self.arrays(weight, backend)
        for rows in moments.chunks(torch.arange(len(weight), device=weight.device), weight):
            backend.catch_up(arrays, rows)
        kept = self.backlog if self.captured else None  # a graph knows it by its address
        all_at_once(
            partial(vars(self).update, backlog=kept, aside=None, shown=False, moves_unseen_rows=False)
        )


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(each.reshape(-1).contiguous().view(torch.uint8) for each in (first, second)))
