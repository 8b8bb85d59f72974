"""What a backend is given, and the calls that it offers. A backend is a module; docs/internals.md has the map."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sparsewise.backends.backlog import Backlog
from sparsewise.backends.formula import Formula

Groups = tuple[Tensor | None, ...]  # a backend's notes for the backward pass, in memory of their own


class Arrays(NamedTuple):
    """A table as the kernels see it. Rows lie along the first dimension."""

    weight: Tensor
    mean: Tensor | None = None
    square: Tensor | None = None
    row_square: Tensor | None = None
    peak: Tensor | None = None
    velocity: Tensor | None = None
    slots: Tensor | None = None  # where each row's moments are; slot 0 holds zeros for all unseen rows
    step: Tensor | None = None  # float64: the steps taken
    backlog: Backlog | None = None
    seed: int = 0  # of the rounding noise
    # For a shard: its row `r` is row `first_row + r * row_step` of the whole table, which is what the noise hashes.
    first_row: int = 0
    row_step: int = 1


class Bags(NamedTuple):
    bounds: Tensor  # where each bag starts, and where the last one ends
    scales: Tensor | None
    mean: bool


class Backend(Protocol):
    """Ids may have any shape, and a bad one raises IndexError before anything is written. `padding` is a row or -1.

    Sums come as ascending rows of shape (1, n) and their values, in new memory. Each row is there once, unless
    `wait` is False: a backend that would have to wait to learn their number then repeats the last, with zeros.
    """

    NAME: str
    ON_DEVICE: bool  # whether its counters are on the table's device, and it can do without waiting

    def gather(
        self, table: Arrays, ids: Tensor, padding: int, learning: bool, wait: bool
    ) -> tuple[Tensor, Groups]:
        """The rows as they are once caught up, and what `sum_groups` needs if `learning`. It writes nothing."""

    def pool(
        self, table: Arrays, ids: Tensor, bags: Bags, padding: int, learning: bool, wait: bool
    ) -> tuple[Tensor, Groups] | None:
        """As `gather`, summed in bags. None leaves these bags to torch."""

    def sum_groups(
        self, values: Tensor, shape: torch.Size, padding: int, groups: Groups
    ) -> tuple[Tensor, Tensor]:
        """The gradient of a table of `shape`, from that of a lookup's output."""

    def sum_duplicates(
        self, ids: Tensor, values: Tensor, row_count: int, padding: int = -1, wait: bool = True
    ) -> tuple[Tensor, Tensor]:
        """`values` has a row for each id."""

    def is_summed(self, gradient: Tensor, ids: Tensor) -> bool:
        """Whether `step` can take this sparse gradient, whose indices are `ids`, as it is."""

    def step(
        self, table: Arrays, rows: Tensor, gradient: Tensor, formula: Formula, skip: Tensor | None
    ) -> None:
        """Unless `skip` is set, step `rows`, count the step and add it to the backlog.

        The slice of rows that is due catches up first. A backend that is `ON_DEVICE` passes over rows below 0.
        """

    def catch_up(self, table: Arrays, rows: Tensor) -> None:
        """Bring distinct rows up to date in place."""


def out_of_range(ids: Tensor, row_count: int) -> IndexError:
    return IndexError(
        f"id {int(ids[(ids < 0) | (ids >= row_count)][0])} is out of range for a table of {row_count} rows. "
        f"Map ids into 0..{row_count - 1}, or make the table larger."
    )


def in_chunks(rows: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    """Bounds the temporaries of whole-table work."""
    return rows.to(table.device).split(max(1, (1 << 22) // max(1, table.shape[1:].numel())))
