"""Chapter 01: sum the rows that share an id."""

import torch
from torch import Tensor, nn

from sparsewise.course.exercises import Exercise

Coalesced = tuple[Tensor, Tensor]


def make_case(number: int) -> tuple[Tensor, Tensor]:
    ids = torch.tensor([5, 2, 5, 0]) if number == 0 else torch.randint(9, (2 + 2 * (number % 8),))
    return ids, torch.randint(-3, 7, (len(ids), 2 + number % 3)).float()


def by_torch(ids: Tensor, rows: Tensor) -> Coalesced:
    table = nn.Embedding(int(ids.max()) + 1, rows.shape[1], sparse=True)
    grad = torch.autograd.grad(table(ids), table.weight, rows)[0].coalesce()
    return grad.indices()[0], grad.values()


exercise = Exercise(
    make_case,
    by_torch,
    "Return two tensors. `ids.unique(return_inverse=True)` gives the distinct ids, and the place of each "
    "lookup among them. `index_add_` adds rows at such places.",
    parts=("distinct_ids", "summed_rows"),
)


@exercise.mistake("A repeated id keeps only one of its rows. `out[place] += rows` does not add up repeats.")
def keeps_one_row(ids: Tensor, rows: Tensor) -> Coalesced:
    distinct, place = ids.unique(return_inverse=True)
    summed = rows.new_zeros(len(distinct), rows.shape[1])
    summed[place] += rows
    return distinct, summed


@exercise.mistake("That is the mean of an id's rows. A row that is used twice gets both gradients in full.")
def averages(ids: Tensor, rows: Tensor) -> Coalesced:
    distinct, summed = by_torch(ids, rows)
    return distinct, summed / ids.unique(return_counts=True)[1][:, None]


@exercise.mistake("The ids are sorted, but a repeated one is still there twice.")
def only_sorts(ids: Tensor, rows: Tensor) -> Coalesced:
    ordered, order = ids.sort(stable=True)
    return ordered, rows[order]


@exercise.mistake("The sums are right, but the ids must come in rising order.")
def keeps_the_order_of_arrival(ids: Tensor, rows: Tensor) -> Coalesced:
    distinct = list(dict.fromkeys(ids.tolist()))
    return torch.tensor(distinct), torch.stack([rows[ids == id_].sum(dim=0) for id_ in distinct])


@exercise.mistake("That is the dense gradient. Return rows only for the ids that occur.")
def fills_the_gaps(ids: Tensor, rows: Tensor) -> Coalesced:
    return ids.unique(), rows.new_zeros(int(ids.max()) + 1, rows.shape[1]).index_add_(0, ids, rows)
