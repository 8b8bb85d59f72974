"""Chapter 15: which rows of its own part each owner must send."""

import torch
from torch import Tensor

from sparsewise.course.exercises import Exercise


def make_case(number: int) -> tuple[Tensor, int]:
    return torch.randint(12, (4 + number % 5,)), 2 + number % 4


def by_torch(ids: Tensor, count: int) -> list[Tensor]:
    """Deal out a mask of the wanted rows, as the table itself is dealt out."""
    wanted = torch.zeros(int(ids.max()) + 1, dtype=torch.bool).index_fill_(0, ids, True)
    return [wanted[owner::count].nonzero()[:, 0] for owner in range(count)]


exercise = Exercise(
    make_case,
    by_torch,
    "`ids.unique()` is sorted, and has each id once. Id `i` belongs to rank `i % count`, as its row `i // count`.",
)


@exercise.mistake("Those are ids of the whole table. In its owner's part, id `i` is row `i // count`.")
def keeps_ids(ids: Tensor, count: int) -> list[Tensor]:
    return [rows * count + owner for owner, rows in enumerate(by_torch(ids, count))]


@exercise.mistake("That asks for a row as often as its id occurs. Once is enough.")
def repeats(ids: Tensor, count: int) -> list[Tensor]:
    return [ids[ids % count == owner].sort().values // count for owner in range(count)]


@exercise.mistake("That keeps the batch's order and its repeats. Ask for each row once, in rising order.")
def keeps_order(ids: Tensor, count: int) -> list[Tensor]:
    return [ids[ids % count == owner] // count for owner in range(count)]


@exercise.mistake("An owner that is not needed still has its place in the list, with an empty tensor.")
def skips_owners(ids: Tensor, count: int) -> list[Tensor]:
    return [rows for rows in by_torch(ids, count) if len(rows)]
