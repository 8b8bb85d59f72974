"""Chapter 02: update Adam's second moment lazily."""

import torch
from torch import Tensor, nn

from sparsewise.course.exercises import Exercise


def make_case(number: int) -> tuple[Tensor, Tensor]:
    ids = torch.tensor([2, 0, 2]) if number == 0 else torch.randint(4 + number, (2 + number,))
    shape = (4 + number, 1 + number % 3)
    rows = 10.0 * torch.randint(1, 4, (len(ids), shape[1]))
    if number == 7:
        rows[ids == ids[0]] = 0  # stored, and zero
    moment = 10.0 * torch.randint(1, 10, shape)
    table = nn.Embedding(*shape, sparse=True)
    return moment, torch.autograd.grad(table(ids), table.weight, rows)[0]


def by_torch(moment: Tensor, grad: Tensor) -> Tensor:
    weight = nn.Parameter(torch.zeros_like(moment))
    weight.grad = grad
    optimizer = torch.optim.SparseAdam([weight])
    optimizer.state[weight] = {"step": 0, "exp_avg": torch.zeros_like(moment), "exp_avg_sq": moment}
    optimizer.step()
    return moment


exercise = Exercise(
    make_case,
    by_torch,
    "After `grad.coalesce()`, `indices()[0]` gives the ids and `values()` their rows. Update `moment[ids]`, "
    "and return the whole table.",
    rtol=1e-5,
)


def _in_stored_rows(grad: Tensor, new: Tensor, old: Tensor) -> Tensor:
    ids = grad._indices()[0]
    old[ids] = new[ids]
    return old


@exercise.mistake("That is the dense update: rows that the gradient does not store have faded too.")
def fades_every_row(moment: Tensor, grad: Tensor) -> Tensor:
    return 0.999 * moment + 0.001 * grad.to_dense() ** 2


@exercise.mistake("The old `moment` is missing from the result. It is not always a table of ones.")
def assumes_ones(moment: Tensor, grad: Tensor) -> Tensor:
    return _in_stored_rows(grad, 0.999 + 0.001 * grad.to_dense() ** 2, torch.ones_like(moment))


@exercise.mistake("A repeated id's rows were squared and then summed. Sum them first.")
def squares_first(moment: Tensor, grad: Tensor) -> Tensor:
    squares = torch.zeros_like(moment).index_add_(0, grad._indices()[0], grad._values() ** 2)
    return _in_stored_rows(grad, 0.999 * moment + 0.001 * squares, moment)


@exercise.mistake("A repeated id got only one of its rows. Its gradient is their sum.")
def keeps_one_row(moment: Tensor, grad: Tensor) -> Tensor:
    ids = grad._indices()[0]
    moment[ids] = 0.999 * moment[ids] + 0.001 * grad._values() ** 2
    return moment


@exercise.mistake("The square is added, but the stored rows were not multiplied by 0.999 first.")
def never_fades(moment: Tensor, grad: Tensor) -> Tensor:
    return moment + 0.001 * grad.to_dense() ** 2


@exercise.mistake(
    "A stored row fades even when its gradient is zero. Choose rows by their ids, not by value."
)
def chooses_by_value(moment: Tensor, grad: Tensor) -> Tensor:
    return torch.where(grad.to_dense() != 0, fades_every_row(moment, grad), moment)
