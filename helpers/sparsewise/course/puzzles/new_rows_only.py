"""Chapter 13: a step with weight decay that leaves all but some rows alone."""

import torch
from torch import Tensor, nn

from sparsewise.course.exercises import Exercise


def make_case(number: int) -> tuple[Tensor, Tensor, Tensor, float, float]:
    number %= 8
    table = torch.randint(1, 9, (4 + number, 2)).float()
    grad = torch.randint(1, 5, table.shape).float()
    new_ids = torch.randperm(len(table))[: 2 + number // 3]
    grad[new_ids[0]] = 0  # a new token that is not in this batch
    return table, grad, new_ids, 0.5 / (1 + number), 0.2


def by_torch(table: Tensor, grad: Tensor, new_ids: Tensor, lr: float, decay: float) -> Tensor:
    rows = nn.Parameter(table[new_ids])
    rows.grad = grad[new_ids]
    torch.optim.SGD([rows], lr=lr, weight_decay=decay).step()
    return table.index_copy(0, new_ids, rows.detach())


exercise = Exercise(
    make_case,
    by_torch,
    "Return the whole table. Work out the step for `table[new_ids]` alone, and write those rows back.",
)


@exercise.mistake("The old rows shrink. A zero gradient does not stop weight decay.")
def masks_only_the_gradient(table: Tensor, grad: Tensor, new_ids: Tensor, lr: float, decay: float) -> Tensor:
    return table - lr * (torch.zeros_like(grad).index_copy(0, new_ids, grad[new_ids]) + decay * table)


@exercise.mistake("The old rows are safe, but the new ones must still decay.")
def drops_the_decay(table: Tensor, grad: Tensor, new_ids: Tensor, lr: float, decay: float) -> Tensor:
    return by_torch(table, grad, new_ids, lr, 0.0)


@exercise.mistake("Every row moves. Old tokens are in the batch too, so their rows have a gradient.")
def trains_every_row(table: Tensor, grad: Tensor, new_ids: Tensor, lr: float, decay: float) -> Tensor:
    return table - lr * (grad + decay * table)


@exercise.mistake("A new row with a zero gradient stands still. In dense training it decays all the same.")
def skips_idle_rows(table: Tensor, grad: Tensor, new_ids: Tensor, lr: float, decay: float) -> Tensor:
    return by_torch(table, grad, new_ids[grad[new_ids].any(dim=1)], lr, decay)
