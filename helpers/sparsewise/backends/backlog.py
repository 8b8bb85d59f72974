"""The record of the steps that rows have missed under `match_dense`, as every backend reads it.

Without a gradient, Adam moves a weight by a sum over the missed steps of `a * mean / (sqrt(square) + e)`,
where `a` and `e` depend on the steps alone. Gaussian quadrature replaces each run of steps over which `e`
changes little by a pair of such terms, which is exact where `sqrt(square)` is far from `e` on either side.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sparsewise.backends.pages import empty

# Columns of a history entry, which says what the steps since some past step do to a row without a gradient:
# a 2 x 2 matrix on (weight, mean), a factor on square, and Adam's drift as terms `a * mean / (sqrt(square) + e)`.
# Checkpoints hold entries, so a change here needs a new format version.
WEIGHT_WEIGHT, WEIGHT_MEAN, MEAN_WEIGHT, MEAN_MEAN, SQUARE_SQUARE, PAIRS = range(6)
TERMS = 6  # MAX_PAIRS groups of (a, e, a, e) start here
MAX_PAIRS = 5
ANCHOR = TERMS + 4 * MAX_PAIRS  # this and the four SUMS describe the pair that is still growing
SUMS = ANCHOR + 1
ENTRY_SIZE = SUMS + 4

NEGLIGIBLE = 1e-8  # the size of a term, relative to the first, at which the drift is over
WORTH_A_PAIR = 3e-3  # smaller terms may share a pair however far `e` has moved
PAIR_SPAN = 3.0  # the factor by which `e` may change within one pair
SMALLEST_E = 1e-30
# Entries whose drift is over are closed: they share one entry for all later steps, so a step's cost stays level.
CLOSE_EVERY = 256

# Every row is brought up to date in turn, a slice at a time, which is what bounds the history.
SWEEP_EVERY = 16
_ROWS_A_SWEEP = 1024
_FEWEST_SWEEPS = 16
FROZEN = 2**31 - 1  # as a row's last step: it never falls behind


def no_steps(count: int, device: torch.device) -> Tensor:
    """Entries that change nothing."""
    entries = torch.zeros(count, ENTRY_SIZE, dtype=torch.float64, device=device)
    for ones in (WEIGHT_WEIGHT, MEAN_MEAN, SQUARE_SQUARE, slice(TERMS + 1, ANCHOR, 2)):
        entries[:, ones].fill_(1.0)
    return entries


class Backlog(NamedTuple):
    last: Tensor  # int32: for each row, the step that it is current with
    history: Tensor  # float64: a ring of entries by step, then one for what closed entries still lack
    clock: Tensor  # int64: the present step, and the first step whose entry is still open

    @classmethod
    def empty(cls, row_count: int, device: torch.device, trainable: Tensor | None) -> Backlog:
        last = empty((row_count,), torch.int32, device).zero_()
        if trainable is not None:
            last.masked_fill_(~trainable.to(device), FROZEN)
        entries = max(_FEWEST_SWEEPS, row_count // _ROWS_A_SWEEP) * SWEEP_EVERY + 2
        return cls(last, no_steps(entries, device), torch.zeros(2, dtype=torch.int64, device=device))

    @property
    def sweeps(self) -> int:
        return (self.history.shape[0] - 2) // SWEEP_EVERY

    def due(self) -> Tensor | None:
        """The rows whose turn it is to catch up before the next step, for a backend that can read the clock."""
        turn, early = divmod(self.clock.tolist()[0], SWEEP_EVERY)
        if early or not turn:
            return None
        start, stop = (len(self.last) * (turn % self.sweeps + part) // self.sweeps for part in (0, 1))
        return torch.arange(start, stop, device="cpu")

    def is_sound(self, row_count: int) -> bool:
        """Whether the kernels can index it safely."""
        (last, history, clock), pairs = self, self.history[..., PAIRS : PAIRS + 1]
        return bool(
            (last.shape, last.dtype, history.shape[1:]) == ((row_count,), torch.int32, (ENTRY_SIZE,))
            and self.sweeps > 0
            and 0 <= pairs.min() <= pairs.max() <= MAX_PAIRS
            and ((last >= 0) & (last <= int(clock[0])) | (last == FROZEN)).all()
            and 0 <= clock[1] <= clock[0]
        )
