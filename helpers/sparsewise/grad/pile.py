"""Accumulates micro-batches at the cost of their own rows. torch's sparse addition copies all that it holds."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsewise.grad.summing import as_gradient


class Pile:
    """A sparse gradient with room to grow. Each row is there once, in the order of its first arrival."""

    def __init__(self, gradient: Tensor) -> None:
        self.shape, self.count = gradient.shape, gradient._nnz()
        self.rows, self.values = gradient._indices()[0], gradient._values()
        self._make_room(self.count)
        # Left unwritten, so that it costs only the rows in use. `add` checks each place that it reads.
        self.places = torch.empty(self.shape[0], dtype=torch.int32, device=gradient.device)
        self.places[self.rows[: self.count]] = self._numbers(0, self.count)

    def _numbers(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, dtype=torch.int32, device=self.rows.device)

    def _make_room(self, needed: int) -> None:
        room = max(needed, min(2 * needed, self.shape[0]))
        rows, values = self.rows.new_empty(room), self.values.new_empty(room, *self.shape[1:])
        rows[: self.count], values[: self.count] = self.rows[: self.count], self.values[: self.count]
        self.rows, self.values = rows, values

    def is_behind(self, gradient: Tensor) -> bool:
        ours = self.rows.data_ptr(), self.values.data_ptr(), self.count
        return ours == (gradient._indices().data_ptr(), gradient._values().data_ptr(), gradient._nnz())

    def add(self, rows: Tensor, values: Tensor) -> Tensor:
        """Add distinct rows, and return the whole gradient."""
        places = self.places[rows].clamp_(0, self.count - 1)
        (new,) = (self.rows[places] != rows).nonzero(as_tuple=True)
        total = self.count + len(new)
        if total > len(self.rows):
            self._make_room(total)
        places[new] = self._numbers(self.count, total)
        self.rows[self.count : total], self.values[self.count : total] = rows[new], 0
        self.places[rows] = places
        self.values.index_add_(0, places, values)
        self.count = total
        return as_gradient(self.rows[None, :total], self.values[:total], self.shape, False, hand_over=True)
