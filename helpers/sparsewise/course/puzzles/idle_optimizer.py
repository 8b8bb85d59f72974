"""Chapter 04: say why an optimizer will not train a table."""

import copy
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsewise.course.exercises import Exercise

CASES = list(product([False, True], ["none", "empty group", "replaced", "copied", "frozen", "unused"]))


def make_case(number: int) -> tuple[nn.Embedding, Optimizer]:
    in_second_group, mistake = CASES[number % len(CASES)]
    table, other = nn.Embedding(4, 2, sparse=True), nn.Embedding(4, 2, sparse=True)
    groups = [[other.weight]] * in_second_group + [[] if mistake == "empty group" else [table.weight]]
    optimizer = torch.optim.SparseAdam([{"params": group} for group in groups])
    if mistake in ("replaced", "copied"):
        table = copy.deepcopy(table) if mistake == "copied" else nn.Embedding(4, 2, sparse=True)
    table.requires_grad_(mistake != "frozen")
    ids = torch.randint(4, (3,))
    (other(ids) if mistake == "unused" else other(ids) * table(ids)).sum().backward()
    return table, optimizer


def _first_fault(weight: Tensor, groups: list[dict], same: Callable[[Tensor, Tensor], object]) -> str:
    faults = {
        "empty group": any(not group["params"] for group in groups),
        "not held": not any(same(p, weight) for group in groups for p in group["params"]),
        "frozen": not weight.requires_grad,
        "no gradient": weight.grad is None,
    }
    return next((fault for fault, found in faults.items() if found), "fine")


def by_torch(table: nn.Embedding, optimizer: Optimizer) -> str:
    return _first_fault(table.weight, optimizer.param_groups, Tensor.is_set_to)


exercise = Exercise(
    make_case,
    by_torch,
    '`optimizer.param_groups` is a list of dicts, each with its parameters under "params". Ask the four '
    "questions in the order given.",
    cases=len(CASES),
)


@exercise.mistake("Only the first group was searched. The table, or the empty group, may come later.")
def reads_one_group(table: nn.Embedding, optimizer: Optimizer) -> str:
    return _first_fault(table.weight, optimizer.param_groups[:1], Tensor.is_set_to)


@exercise.mistake(
    "A copy of the table has equal weights, but the optimizer does not hold it. Compare with `is`."
)
def compares_values(table: nn.Embedding, optimizer: Optimizer) -> str:
    return _first_fault(table.weight, optimizer.param_groups, torch.equal)


@exercise.mistake("`in` and `==` compare tensors number by number. To find the same object, use `is`.")
def uses_in(table: nn.Embedding, optimizer: Optimizer) -> str:
    return _first_fault(table.weight, optimizer.param_groups, lambda p, weight: weight in [p])


@exercise.mistake("A frozen table has no gradient either, so ask about `requires_grad` before `grad`.")
def asks_about_the_gradient_first(table: nn.Embedding, optimizer: Optimizer) -> str:
    return by_torch(table, optimizer).replace("frozen", "no gradient")


@exercise.mistake("One of the groups is empty here, and that comes first among the answers.")
def misses_the_empty_group(table: nn.Embedding, optimizer: Optimizer) -> str:
    return by_torch(table, optimizer).replace("empty group", "not held")
