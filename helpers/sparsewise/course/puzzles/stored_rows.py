"""Chapter 07: count the rows that an optimizer's sparse tensors store."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsewise.course.exercises import Exercise


def make_case(number: int) -> tuple[Optimizer]:
    """Up to three tables in groups of their own; from case 1 on, a dense layer; from case 4 on, an unused table."""
    number %= 8
    tables = [nn.Embedding(6, 2, sparse=True) for _ in range(1 + number % 3)]
    head, unused = nn.Linear(2, 1), nn.Embedding(6, 2, sparse=True)
    layers = [*tables, *[head] * (number >= 1), *[unused] * (number >= 4)]
    groups = [{"params": layer.parameters()} for layer in layers]
    optimizer = torch.optim.SGD(groups, momentum=0.0 if number == 3 else 0.9)
    for _ in range(2 + number):
        optimizer.zero_grad()
        for table in tables:
            head(table(torch.randint(6, (3 + number,)))).sum().backward()
        optimizer.step()
    return (optimizer,)


def _gradients(groups: list[dict[str, Any]]) -> list[Tensor]:
    return [p.grad for group in groups for p in group["params"] if p.grad is not None]


def _state(optimizer: Optimizer) -> list[Tensor]:
    return [value for state in optimizer.state.values() for value in state.values()]


def _count(tensors: list[Tensor]) -> int:
    return sum(tensor._nnz() for tensor in tensors if tensor.is_sparse)


def by_torch(optimizer: Optimizer) -> int:
    return _count(_gradients(optimizer.param_groups) + _state(optimizer))


def describe(optimizer: Optimizer) -> dict[str, object]:
    def size(tensor: Tensor | None) -> str:
        if tensor is None:
            return "None"
        return f"sparse, {tensor._nnz()} stored rows" if tensor.is_sparse else "dense"

    groups: dict[str, object] = {}
    for number, group in enumerate(optimizer.param_groups):
        buffers = [buffer for p in group["params"] for buffer in optimizer.state.get(p, {}).values()]
        groups[f"group {number}, gradients"] = [size(p.grad) for p in group["params"]]
        groups[f"group {number}, state"] = [size(buffer) for buffer in buffers]
    return groups


exercise = Exercise(
    make_case,
    by_torch,
    'The parameters are in `group["params"]` for each of `optimizer.param_groups`, and `optimizer.state` has a '
    "dict for each. Add up `_nnz()`, skipping dense tensors and gradients that are `None`.",
    describe=describe,
)


@exercise.mistake("That counts only the gradients. The momentum buffers are in `optimizer.state`.")
def forgets_the_state(optimizer: Optimizer) -> int:
    return _count(_gradients(optimizer.param_groups))


@exercise.mistake("That counts only the state. A missing `zero_grad()` shows in the gradients.")
def forgets_the_gradients(optimizer: Optimizer) -> int:
    return _count(_state(optimizer))


@exercise.mistake("That counts each id once, which hides the fault. Count without coalescing.")
def coalesces(optimizer: Optimizer) -> int:
    tensors = _gradients(optimizer.param_groups) + _state(optimizer)
    return _count([tensor.coalesce() for tensor in tensors if tensor.is_sparse])


@exercise.mistake("That looks at the first parameter group only. An optimizer may have several.")
def reads_one_group(optimizer: Optimizer) -> int:
    return _count(_gradients(optimizer.param_groups[:1]) + _state(optimizer))


@exercise.mistake("A parameter that was not used has `None` for a gradient. Skip it.")
def trips_on_none(optimizer: Optimizer) -> int:
    return _count([p.grad for group in optimizer.param_groups for p in group["params"]] + _state(optimizer))
