"""Chapter 06: Adam's division, with one second moment for a whole row."""

import torch
from torch import Tensor

from sparsewise.course.exercises import Exercise

Update = tuple[Tensor, Tensor]


def make_case(number: int) -> tuple[Tensor, Tensor, float]:
    if number == 0:
        return torch.tensor([[3.0, -1.0], [0.0, 4.0]]), torch.tensor([2.0, 0.0]), 0.9
    rows = 2 + number % 3
    return torch.randn(rows, 2 + number % 4), torch.rand(rows), (0.9, 0.99, 0.6)[number % 3]


def _rmsprop(gradient: Tensor, moment: Tensor, beta2: float) -> Tensor:
    """The second moment of each number after a step of torch's RMSprop, which blends it as Adam does."""
    weight = torch.zeros_like(gradient)
    weight.grad, optimizer = gradient, torch.optim.RMSprop([weight], alpha=beta2)
    optimizer.state[weight] = {"step": torch.tensor(1.0), "square_avg": moment[:, None] + weight}
    optimizer.step()
    return optimizer.state[weight]["square_avg"]


def _divided(gradient: Tensor, moment: Tensor) -> Update:
    return gradient / moment.sqrt()[:, None], moment


def by_torch(gradient: Tensor, moment: Tensor, beta2: float) -> Update:
    return _divided(gradient, _rmsprop(gradient, moment, beta2).mean(1))


exercise = Exercise(
    make_case,
    by_torch,
    "Return the direction and the new moment. The moment keeps its shape, one number a row, and "
    "`moment[:, None]` spreads it over the columns.",
    parts=("direction", "new_moment"),
)


@exercise.mistake("That sums the squares of a row. Take their mean, or wide tables would take smaller steps.")
def sums(gradient: Tensor, moment: Tensor, beta2: float) -> Update:
    return _divided(gradient, moment.lerp(gradient.square().sum(1), 1 - beta2))


@exercise.mistake("That squares the mean, in which signs cancel. Square first, then take the mean.")
def squares_the_mean(gradient: Tensor, moment: Tensor, beta2: float) -> Update:
    return _divided(gradient, moment.lerp(gradient.mean(1).square(), 1 - beta2))


@exercise.mistake("The weights are swapped. The old moment gets `beta2`, and the new square `1 - beta2`.")
def swaps_the_weights(gradient: Tensor, moment: Tensor, beta2: float) -> Update:
    return by_torch(gradient, moment, 1 - beta2)


@exercise.mistake("Each column is divided by one row's moment. Use `moment[:, None]`, to divide each row.")
def divides_the_columns(gradient: Tensor, moment: Tensor, beta2: float) -> Update:
    moment = by_torch(gradient, moment, beta2)[1]
    return gradient / moment.sqrt(), moment


@exercise.mistake("The moment is a mean of squares, so divide by its root.")
def forgets_the_root(gradient: Tensor, moment: Tensor, beta2: float) -> Update:
    moment = by_torch(gradient, moment, beta2)[1]
    return gradient / moment[:, None], moment
