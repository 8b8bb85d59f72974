"""Chapter 10: a whole sparse update, written with dense operators."""

import torch
from torch import Tensor

from sparsewise.course.exercises import Exercise

Table = tuple[Tensor, Tensor]


def make_case(number: int) -> tuple[Tensor, Tensor, Tensor, Tensor, float]:
    number %= 8
    rows, width = 3 + number, 2 + number % 3
    ids = torch.tensor([2, 0]) if number == 0 else torch.randint(rows, (2 + 2 * number,))
    values = torch.randint(1, 5, (len(ids), width)) * (torch.randint(2, (len(ids), width)) * 2.0 - 1)
    return torch.ones(rows, width), torch.randint(1, 4, (rows,)).float(), ids, values, 0.1 * (1 + number)


def _dense(weight: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    table = torch.zeros_like(weight, requires_grad=True)
    return torch.autograd.grad(torch.nn.functional.embedding(ids, table), table, values)[0]


def _moved(weight: Tensor, sums: Tensor, gradient: Tensor, lr: float) -> Table:
    return weight - lr * gradient / sums.sqrt()[:, None], sums


def by_torch(weight: Tensor, sums: Tensor, ids: Tensor, values: Tensor, lr: float) -> Table:
    gradient = _dense(weight, ids, values)
    return _moved(weight, sums + gradient.square().mean(1), gradient, lr)


exercise = Exercise(
    make_case,
    by_torch,
    "Follow `by_indexing`: `unique` and `index_add_` give each distinct row's gradient. Update `sums` for those "
    "rows first and `weight` second, and return both.",
    parts=("weight", "sums"),
)


@exercise.mistake(
    "A repeated id keeps only one of its gradients. Sum the repeats first, as `by_indexing` does."
)
def keeps_one_gradient(weight: Tensor, sums: Tensor, ids: Tensor, values: Tensor, lr: float) -> Table:
    sums[ids] += values.square().mean(1)
    weight[ids] -= lr * values / sums[ids, None].sqrt()
    return weight, sums


@exercise.mistake("That squares each lookup's gradient alone. Sum the repeats of an id, then square.")
def squares_before_summing(weight: Tensor, sums: Tensor, ids: Tensor, values: Tensor, lr: float) -> Table:
    return _moved(weight, sums.index_add(0, ids, values.square().mean(1)), _dense(weight, ids, values), lr)


@exercise.mistake("That adds up the squares across a row. Take their mean.")
def sums_the_columns(weight: Tensor, sums: Tensor, ids: Tensor, values: Tensor, lr: float) -> Table:
    gradient = _dense(weight, ids, values)
    return _moved(weight, sums + gradient.square().sum(1), gradient, lr)


@exercise.mistake("That divides by the old sums. Add this step's squares first.")
def divides_too_early(weight: Tensor, sums: Tensor, ids: Tensor, values: Tensor, lr: float) -> Table:
    return _moved(weight, sums, _dense(weight, ids, values), lr)[0], by_torch(weight, sums, ids, values, lr)[
        1
    ]
