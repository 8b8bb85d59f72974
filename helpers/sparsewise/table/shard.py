"""What the optimizer needs to know of a parameter that is one rank's part of a table."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

NEEDS_OURS = "Give it to a sparsewise optimizer: a checkpoint of another would keep only one rank's moments."


class Shard(Protocol):
    """Row `r` of the parameter is row `first_row + r * row_step` of a table of `row_count` rows."""

    first_row: int
    row_step: int
    row_count: int

    def to_checkpoint(self, per_row: Tensor) -> Tensor:
        """This rank's rows of a moment or a mask, as a DTensor of the whole table's. All ranks must call it."""

    def from_checkpoint(self, whole: Tensor) -> Tensor:
        """The reverse. It also takes a plain tensor with all of the table's rows."""

    def joint_norm(self, norm: Tensor, norm_type: float) -> Tensor:
        """The norm over all ranks, from each one's. All ranks must call it."""


def shard_of(parameter: Tensor) -> Shard | None:
    return vars(parameter).get("shard")


def whole_shape(parameter: Tensor) -> torch.Size:
    shape, shard = parameter.size(), shard_of(parameter)  # a lazy parameter has no `shape`
    return shape if shard is None else torch.Size([shard.row_count, *shape[1:]])
