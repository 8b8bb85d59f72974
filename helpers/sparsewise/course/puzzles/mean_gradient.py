"""Chapter 11: the mean of gradients that may be sparse, dense or missing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsewise.course.exercises import Exercise

Held = list[Tensor | None]
_LAYOUTS = (
    "ss",
    "s-s",
    "sd",
    "--",
    "ds-",
    "-s",
    "dd",
    "s-ds",
)  # a letter for each rank: sparse, dense or none


def make_case(number: int) -> tuple[Held]:
    def gradient(layout: str) -> Tensor | None:
        dense = torch.zeros(3, 1)
        dense[torch.randperm(3)[:2]] = 12.0 * torch.randint(1, 5, (2, 1))
        return {"s": dense.to_sparse(1), "d": dense, "-": None}[layout]

    return ([gradient(layout) for layout in _LAYOUTS[number % len(_LAYOUTS)]],)


def by_torch(held: Held) -> Tensor | None:
    """autograd adds up gradients of any layout."""
    table = torch.zeros(3, 1, requires_grad=True)
    for gradient in held:
        if gradient is not None:
            table.backward(gradient / len(held))
    return table.grad


def _with_layout(mean: Callable[[Held], Any], held: Held) -> Any:
    result = mean(held)
    if not torch.is_tensor(result):
        return result
    return {"layout": "sparse" if result.is_sparse else "dense", "numbers": result.to_dense()}


exercise = Exercise(
    make_case,
    by_torch,
    "Drop each `None`, add up the rest, and divide by `len(held)`. Torch adds sparse to dense, but not dense to "
    "sparse, so put the dense ones first.",
    call=_with_layout,
)


@exercise.mistake("That divides by the ranks that have a gradient. One without counts too, as zeros.")
def skips_idle_ranks(held: Held) -> Tensor | None:
    return by_torch([gradient for gradient in held if gradient is not None])


@exercise.mistake("That is the sum. Divide by the number of ranks.")
def sums(held: Held) -> Tensor | None:
    return by_torch([None if gradient is None else gradient * len(held) for gradient in held])


@exercise.mistake("The numbers are right, but a mean of sparse gradients must stay sparse.")
def makes_all_dense(held: Held) -> Tensor | None:
    return by_torch([None if gradient is None else gradient.to_dense() for gradient in held])


@exercise.mistake("Torch cannot add a dense tensor to a sparse one. Put the dense ones first.")
def adds_in_order(held: Held) -> Tensor | None:
    present = [gradient for gradient in held if gradient is not None]
    return sum(present[1:], present[0]) / len(held) if present else None
