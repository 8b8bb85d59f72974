"""Keeps one table's record of missed steps, so that any row can be brought to where dense training has it.

Only `step` and `flush` write. Lookups and checkpoints compute caught-up copies, because a row caught up in
two parts rounds differently than in one, and ranks that evaluate or save must not part from the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sparsewise import lookups
from sparsewise.kernels import formula as layout
from sparsewise.kernels import kernels_for
from sparsewise.kernels.formula import LOW_PRECISION, Backlog, Formula, Table, mix
from sparsewise.kernels.pages import on_huge_pages
from sparsewise.optim import storage
from sparsewise.optim.rules import Group, Rule, State

# Every row is brought up to date in turn, a few each step, which is what bounds the history.
_ROWS_A_STEP = 64
_SWEEP_EVERY = 16
_FEWEST_SWEEPS = 16
_CHUNK_ELEMENTS = 1 << 22  # bounds the temporaries of whole-table work
_NO_STEP = Formula(0.0)


class CatchUp:
    def __init__(
        self,
        parameter: Tensor,
        state: State,
        rule: Rule,
        group: Group,
        seed: int,
        optimizer: Callable[[], object],
    ) -> None:
        self.optimizer = optimizer  # a weak reference
        self.parameter, self.state, self.rule, self.group, self.seed = parameter, state, rule, group, seed
        last = torch.empty(parameter.shape[0], dtype=torch.int32, device=parameter.device)
        self.last = on_huge_pages(last).zero_()
        self.sweeps = max(_FEWEST_SWEEPS, len(self.last) // (_ROWS_A_STEP * _SWEEP_EVERY))
        # After loading: the rows as the saved run had them. The model holds their caught-up form meanwhile.
        self.saved_weight: Tensor | None = None
        self._forget()

    def _forget(self) -> None:
        self.now = self.first_open = self.pairs = 0
        self.moves_unseen_rows = False
        self.history = self.history_on_device = torch.empty(0, device="cpu")

    def _table(self, weight: Tensor) -> Table:
        optimizer = self.optimizer()
        if weight.shape[0] != self.last.shape[0]:
            raise RuntimeError(
                "The table has changed shape. Call optimizer.resize(old, new) before using it."
            )
        roles = [role for role, key in self.rule.keys.items() if key in self.state]
        if (table := storage.ready_table(weight, self.state, self.rule, roles)) is None:
            storage.check_fit(weight, self.state, self.rule)
            table = storage.table_of(weight, self.state, self.rule, roles)
        if self.last.device != weight.device:
            self.last = self.last.to(weight.device)
        if self.history_on_device.device != weight.device:
            self.history_on_device = self.history if weight.is_cpu else _upload(self.history, weight)
        backlog = Backlog(self.last, self.history_on_device, self.now, self.first_open, self.pairs, optimizer)
        key = mix(~(self.seed + int(self.state.get("step", 0)))) if weight.dtype in LOW_PRECISION else 0
        return table._replace(backlog=backlog, noise_key=key)

    def table(self) -> Table:
        """For reading."""
        _alive = self.optimizer()
        is_current = self.now == 0 or self.saved_weight is not None
        return Table(self.parameter) if is_current else self._table(self.parameter)

    def _chunks(self, weight: Tensor) -> Iterator[Tensor]:
        size = max(1, _CHUNK_ELEMENTS * len(weight) // max(1, weight.numel()))
        for start in range(0, len(weight), size):
            yield torch.arange(start, min(start + size, len(weight)), device=weight.device)

    @torch.no_grad()
    def current_weight(self) -> Tensor | None:
        """A caught-up copy of the table, or None if the table itself is current."""
        table = self.table()
        if table.backlog is None:
            return None
        copy = torch.empty_like(self.parameter)
        for rows in self._chunks(copy):
            copy[rows] = kernels_for(table.weight).gather(table, rows)
        return copy

    def _commit(self, weight: Tensor, rows: Tensor) -> None:
        if self.moves_unseen_rows:
            storage.make_room(weight, self.state, self.rule, self.group, rows)
        kernels_for(weight).update(self._table(weight), rows, None, _NO_STEP)

    @torch.inference_mode(False)
    @torch.no_grad()
    def commit(self, rows: Tensor) -> None:
        _alive = self.optimizer()
        self.resume()
        if self.now:
            kernels_for(self.parameter).are_distinct_rows(rows, len(self.last))
            self._commit(self.parameter, rows)

    @torch.inference_mode(False)
    @torch.no_grad()
    def flush(self) -> None:
        _alive = self.optimizer()
        self.resume()
        # A table that grew in place has more rows.
        self._flush_into(self.parameter.detach()[: len(self.last)])

    def _flush_into(self, weight: Tensor) -> None:
        if self.now:
            for rows in self._chunks(weight):
                self._commit(weight, rows)
            self.last.zero_()
            self._forget()

    def set_rows_aside(self) -> None:
        """Call before the parameter is given caught-up rows in new memory."""
        if self.saved_weight is None:
            self.saved_weight = self.parameter.data

    def resume(self) -> None:
        """Go back to the saved run's own rows, so that this run continues it bit for bit."""
        if self.saved_weight is None:
            return
        weight = self.parameter.detach()[: len(self.last)]
        saved, self.saved_weight = self.saved_weight.to(weight).contiguous(), None
        table = self._table(saved)
        if all(
            torch.equal(kernels_for(saved).gather(table, rows), weight[rows]) for rows in self._chunks(weight)
        ):
            weight.copy_(saved)
        elif not torch.equal(saved, weight):  # other weights were loaded: keep them, and catch up the moments
            self._flush_into(saved.clone())

    def step(self, rows: Tensor, gradient: Tensor, formula: Formula, noise_key: int) -> None:
        """Step `rows`, and record the step for all others."""
        from sparsewise.kernels import history  # loads numba

        if not self.now:
            self.history = torch.from_numpy(history.identity(self.sweeps * _SWEEP_EVERY + 2))
            self.history_on_device = self.history
        table = self._table(self.parameter)._replace(noise_key=noise_key)
        kernels_for(self.parameter).update(table, rows, gradient, formula)

        drifts = table.square is not None
        self.moves_unseen_rows |= bool(formula.l2 and formula.mean_gain)
        was_open, ring = self.first_open, len(self.history) - 1
        self.first_open, pairs, closing = history.advance(
            self.history.numpy(),
            self.now,
            self.first_open,
            history.idle_step(formula, drifts, self.parameter.dtype.to_real() == torch.float64),
            formula.lr,
            formula.root_scale if drifts else 0.0,
            float(formula.eps),
        )
        self.now, self.pairs = self.now + 1, max(self.pairs, pairs)
        if not self.parameter.is_cpu:
            start, stop = was_open % ring, self.now % ring + 1
            wraps = (
                [slice(0, stop), slice(start, None)]
                if start >= stop
                else [slice(start, stop), slice(ring, None)]
            )
            for changed in [slice(None)] if closing or self.now - was_open >= ring else wraps:
                self.history_on_device[changed] = _upload(self.history[changed], self.parameter)
        lookups.lagging[id(self.parameter)] = self

    def sweep(self, everything: bool) -> None:
        if everything:
            self.flush()
        elif self.now % _SWEEP_EVERY == 0:
            turn = self.now // _SWEEP_EVERY % self.sweeps
            start, stop = (len(self.last) * part // self.sweeps for part in (turn, turn + 1))
            self._commit(self.parameter, torch.arange(start, stop, device=self.parameter.device))

    def state_dict(self) -> dict[str, Any]:
        return {
            "weight": self.parameter.detach() if self.saved_weight is None else self.saved_weight,
            "last": self.last,
            "history": self.history,
            "now": self.now,
            "first_open": self.first_open,
            "moves_unseen_rows": self.moves_unseen_rows,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Refuse anything that the kernels could not index safely."""
        history, last, now = saved["history"].to("cpu", torch.float64, copy=True), saved["last"], saved["now"]
        self.sweeps = (len(history) - 2) // _SWEEP_EVERY
        if not (
            saved["weight"].shape == self.parameter.shape
            and (last.shape, last.dtype) == (self.last.shape, self.last.dtype)
            and history.shape[1:] == (layout.ENTRY_SIZE,)
            and self.sweeps > 0
            and 0 <= history[:, layout.PAIRS].min() <= history[:, layout.PAIRS].max() <= layout.MAX_PAIRS
            and 0 <= last.min() <= last.max() <= now
            and 0 <= saved["first_open"] <= now
        ):
            raise ValueError("The checkpoint's record of missed steps is damaged. Load another checkpoint.")
        self.history = self.history_on_device = history.contiguous()
        self.last.copy_(last)
        self.now, self.first_open, self.pairs = now, saved["first_open"], int(history[:, layout.PAIRS].max())
        self.moves_unseen_rows = saved["moves_unseen_rows"]
        # An optimizer that loads its own live state, as Accelerate has it do, still has its rows in place.
        in_place = saved["weight"].data_ptr() == self.parameter.data_ptr()
        self.saved_weight = None if in_place else saved["weight"]


def _upload(history: Tensor, like: Tensor) -> Tensor:
    history = history.to(torch.float32 if like.is_mps else torch.float64, copy=True)
    return (
        history.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else history.to(like.device)
    )
