"""Chapter 09: many steps of SGD with momentum and no gradient, in one go."""

import torch
from torch import Tensor

from sparsewise.course.exercises import Exercise

Row = tuple[Tensor, Tensor]


def make_case(number: int) -> tuple[Tensor, Tensor, int, float, float]:
    if number == 0:
        return torch.tensor([1.0, 2.0]), torch.tensor([4.0, -8.0]), 2, 0.1, 0.5
    k = (1, 25, 3, 0, 60, 7, 12)[(number - 1) % 7]
    weight, buffer = torch.randn(2, 3, dtype=torch.float64)
    return weight, buffer, k, 0.05 * (1 + number % 8), (0.9, 0.8, 0.95)[number % 3]


def by_torch(weight: Tensor, buffer: Tensor, k: int, lr: float, momentum: float) -> Row:
    optimizer = torch.optim.SGD([weight], lr=lr, momentum=momentum)
    weight.grad, optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight), buffer
    for _ in range(k):
        optimizer.step()
    return weight, buffer


exercise = Exercise(
    make_case,
    by_torch,
    "Write out the moves: `lr * buffer` times m, then m², and so on up to mᵏ. That is a geometric series, and "
    "1 + m + … + mᵏ⁻¹ = (1 − mᵏ) / (1 − m).",
    parts=("weight", "buffer"),
)


@exercise.mistake("The buffer shrinks before each move, so the first move is `lr * momentum * buffer`.")
def moves_before_shrinking(weight: Tensor, buffer: Tensor, k: int, lr: float, momentum: float) -> Row:
    return by_torch(weight, buffer, k, lr / momentum, momentum)


@exercise.mistake("That is where the row would end after endless steps. Stop the series after `k`.")
def coasts_for_ever(weight: Tensor, buffer: Tensor, k: int, lr: float, momentum: float) -> Row:
    return weight - lr * buffer * momentum / (1 - momentum), buffer * momentum**k


@exercise.mistake("The weight is right. The buffer must shrink too, once for each step.")
def keeps_the_buffer(weight: Tensor, buffer: Tensor, k: int, lr: float, momentum: float) -> Row:
    return by_torch(weight, buffer.clone(), k, lr, momentum)[0], buffer


@exercise.mistake("That makes only the last of the moves. Add up all `k` of them.")
def moves_once(weight: Tensor, buffer: Tensor, k: int, lr: float, momentum: float) -> Row:
    return weight - lr * buffer * momentum**k, buffer * momentum**k
