"""Notices a run that is legal, but unlikely to be what was meant."""

from __future__ import annotations

import warnings

from torch import Tensor

from sparsewise.optim.rules import Group
from sparsewise.table.state import Table

STEPS_BEFORE_UNUSED = 20


def before_first_step(groups: list[Group], tables: dict[Tensor, Table]) -> None:
    trained = {each: group for group in groups for each in group["params"] if each.requires_grad}
    if (meta := [each for each in trained if each.is_meta]) and all(each.grad is None for each in meta):
        raise RuntimeError(
            "This optimizer holds parameters on the meta device, which have no values to train. "
            "Build it after to_empty() or load_state_dict(assign=True) has replaced them."
        )
    gradients = {each: each.grad for each in trained if each.grad is not None and each.dim() > 1}
    largest = max(gradients, key=lambda each: each.numel(), default=None)
    if largest is None or trained[largest]["moments"] != "rowwise" or gradients[largest].is_sparse:
        return
    if largest not in tables or tables[largest].trainable is None:
        warnings.warn(
            f"The largest parameter, of shape {tuple(largest.shape)}, gets full moments in spite of "
            "moments='rowwise', because its gradient is dense. If it is a table, it needs sparse=True and "
            "must not be tied to an output layer; sparsewise.diagnose tells which.",
            stacklevel=2,
        )


def of_lost_match(parameter: Tensor) -> None:
    if parameter.grad is not None and parameter.grad.is_sparse:
        warnings.warn(
            f"A table of shape {tuple(parameter.shape)} was under match_dense, but this optimizer is not, so "
            "its rows now train lazily. If it was rebuilt from the first, call its match_dense(model) too.",
            stacklevel=2,
        )


def of_unused(parameters: list[Tensor]) -> None:
    if shapes := [str(tuple(each.shape)) for each in parameters if each.requires_grad and each.dim() > 1]:
        warnings.warn(
            f"Parameters of shape {', '.join(shapes)} got no gradient in {STEPS_BEFORE_UNUSED} steps. "
            "They may be unused, detached or replaced; sparsewise.diagnose tells which.",
            stacklevel=2,
        )


def of_empty_group(index: int) -> None:
    warnings.warn(
        f"Parameter group {index} is empty. If it was given a generator that had already been used up, pass a "
        "list instead.",
        stacklevel=4,
    )
