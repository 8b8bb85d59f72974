"""Chapter 04: say why an optimizer will not train a table."""

import copy
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsewise.course.exercises import Exercise

# Faults come together too, or the order of the questions would not matter.
CASES = list(
    product(
        ["full", "other first", "empty first", "empty last"],
        ["held", "replaced", "copied"],
        ["used", "unused", "frozen", "frozen after backward"],
    )
)


def make_case(number: int) -> tuple[nn.Embedding, Optimizer]:
    layout, holding, use = CASES[number % len(CASES)]
    table, other = nn.Embedding(4, 2, sparse=True), nn.Embedding(4, 2, sparse=True)
    groups = {
        "full": [[table.weight]],
        "other first": [[other.weight], [table.weight]],
        "empty first": [[], [table.weight]],
        "empty last": [[other.weight, table.weight], []],
    }[layout]
    optimizer = torch.optim.SparseAdam([{"params": group} for group in groups])
    if holding != "held":
        table = copy.deepcopy(table) if holding == "copied" else nn.Embedding(4, 2, sparse=True)
    table.requires_grad_(use != "frozen")
    ids = torch.randint(4, (3,))
    (other(ids) if use == "unused" else other(ids) * table(ids)).sum().backward()
    table.requires_grad_(not use.startswith("frozen"))
    return table, optimizer


def faults(weight: Tensor, groups: list[dict], same: Callable[[Tensor, Tensor], object]) -> dict[str, bool]:
    return {
        "empty group": any(not group["params"] for group in groups),
        "not held": not any(same(p, weight) for group in groups for p in group["params"]),
        "frozen": not weight.requires_grad,
        "no gradient": weight.grad is None,
    }


def _first(found: dict[str, bool]) -> str:
    return next((fault for fault in found if found[fault]), "fine")


def by_torch(table: nn.Embedding, optimizer: Optimizer) -> str:
    return _first(faults(table.weight, optimizer.param_groups, Tensor.is_set_to))


def describe(table: nn.Embedding, optimizer: Optimizer) -> dict[str, object]:
    def name(parameter: Tensor) -> str:
        if parameter is table.weight:
            return "the table"
        return "a copy of the table" if parameter.equal(table.weight) else "another table"

    return {
        "groups": [[name(parameter) for parameter in group["params"]] for group in optimizer.param_groups],
        "requires_grad": table.weight.requires_grad,
        "has a gradient": table.weight.grad is not None,
    }


exercise = Exercise(
    make_case,
    by_torch,
    '`optimizer.param_groups` is a list of dicts, each with its parameters under "params". Several faults may '
    "be present at once, so ask the four questions in the order given.",
    describe=describe,
    cases=len(CASES),
)


@exercise.mistake("Only the first group was searched. The table, or the empty group, may come later.")
def reads_one_group(table: nn.Embedding, optimizer: Optimizer) -> str:
    return _first(faults(table.weight, optimizer.param_groups[:1], Tensor.is_set_to))


@exercise.mistake("A copy of the table has equal weights, but it is not the table. Compare with `is`.")
def compares_values(table: nn.Embedding, optimizer: Optimizer) -> str:
    return _first(faults(table.weight, optimizer.param_groups, torch.equal))


@exercise.mistake("`in` and `==` compare tensors number by number. To find the same object, use `is`.")
def uses_in(table: nn.Embedding, optimizer: Optimizer) -> str:
    if not all(group["params"] for group in optimizer.param_groups):
        return "empty group"
    return _first(faults(table.weight, optimizer.param_groups, lambda p, weight: weight in [p]))


@exercise.mistake(
    "A frozen table usually has no gradient either, so ask about `requires_grad` before `grad`."
)
def asks_about_the_gradient_first(table: nn.Embedding, optimizer: Optimizer) -> str:
    answer = by_torch(table, optimizer)
    return "no gradient" if answer == "frozen" and table.weight.grad is None else answer


@exercise.mistake('That never answers "empty group", which comes before all the others.')
def misses_the_empty_group(table: nn.Embedding, optimizer: Optimizer) -> str:
    return _first(faults(table.weight, optimizer.param_groups, Tensor.is_set_to) | {"empty group": False})
