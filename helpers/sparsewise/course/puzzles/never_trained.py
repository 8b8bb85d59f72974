"""Chapter 08: name the trainable parameters that no optimizer holds."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsewise.course.exercises import Exercise


def make_case(number: int) -> tuple[nn.Module, list[Optimizer]]:
    """Case by case, more optimizers and groups, a frozen layer, and a table replaced by its own copy."""
    number %= 8
    model = nn.ModuleDict({name: nn.Embedding(3, 2) for name in ("users", "films", "genres", "tags", "days")})
    order = [list(model)[place] for place in torch.randperm(len(model))]
    groups = [{"params": model[name].parameters()} for name in order[: 5 if number == 7 else 3]]
    cut = 1 + number % 3
    optimizers: list[Optimizer] = [torch.optim.SGD(part) for part in (groups[:cut], groups[cut:]) if part]
    if number in (2, 3, 5):
        model[order[-1]].requires_grad_(False)
    if number in (4, 5, 6):
        model[order[0]] = copy.deepcopy(model[order[0]])
    return model, optimizers


def _held(optimizers: list[Optimizer], groups: int | None = None) -> list[Tensor]:
    return [
        p for optimizer in optimizers for group in optimizer.param_groups[:groups] for p in group["params"]
    ]


def _outside(model: nn.Module, held: Iterable[Tensor]) -> list[str]:
    ids = set(map(id, held))
    return [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in ids]


def by_torch(model: nn.Module, optimizers: list[Optimizer]) -> list[str]:
    return _outside(model, _held(optimizers))


exercise = Exercise(
    make_case,
    by_torch,
    'Collect `id(p)` of every `p` in `group["params"]`, for each of the `param_groups` of each optimizer. Then go '
    "through `model.named_parameters()`.",
)


@exercise.mistake("That names a frozen parameter too. One with `requires_grad=False` is not meant to train.")
def names_the_frozen(model: nn.Module, optimizers: list[Optimizer]) -> list[str]:
    return by_torch(model.requires_grad_(True), optimizers)


@exercise.mistake("That looks at the first optimizer only.")
def reads_one_optimizer(model: nn.Module, optimizers: list[Optimizer]) -> list[str]:
    return by_torch(model, optimizers[:1])


@exercise.mistake("That looks at the first parameter group only. An optimizer may have several.")
def reads_one_group(model: nn.Module, optimizers: list[Optimizer]) -> list[str]:
    return _outside(model, _held(optimizers, 1))


@exercise.mistake("A new table may hold the same numbers as the old one. Compare the tensors by `id`.")
def compares_numbers(model: nn.Module, optimizers: list[Optimizer]) -> list[str]:
    return _outside(model, [p for p in model.parameters() if any(map(p.equal, _held(optimizers)))])


@exercise.mistake("`p in a_list` compares the tensors' numbers with `==`. Compare them by `id`.")
def looks_in_a_list(model: nn.Module, optimizers: list[Optimizer]) -> list[str]:
    return [name for name, p in model.named_parameters() if p.requires_grad and p not in _held(optimizers)]
