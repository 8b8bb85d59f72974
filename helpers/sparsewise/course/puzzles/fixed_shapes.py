"""Chapter 14: sum the rows that share an id, without waiting for the device."""

from typing import Any

import torch
from torch import Tensor

from sparsewise.course.counting import count
from sparsewise.course.exercises import Answer, Exercise
from sparsewise.course.puzzles import coalesce

Padded = tuple[Tensor, Tensor]


def by_torch(ids: Tensor, rows: Tensor) -> Padded:
    ordered, sums = _sorted_with_sums(ids, rows)
    return ordered, sums * (ordered.diff(prepend=ordered[:1] - 1) != 0)[:, None]


def _sorted_with_sums(ids: Tensor, rows: Tensor) -> Padded:
    ordered = ids.sort().values
    return ordered, (ordered[:, None] == ids).to(rows.dtype) @ rows


def with_its_waits(function: Answer, ids: Tensor, rows: Tensor) -> dict[str, Any] | None:
    results = []
    waits = count(lambda: results.append(function(ids, rows))).waits
    return None if results[0] is None else {"result": results[0], "waits": waits > 0}


exercise = Exercise(
    coalesce.make_case,
    by_torch,
    "Return two tensors of the shapes that you were given. `torch.searchsorted(ordered, ids)` finds the first "
    "place of each id among the sorted ones, and `index_add_` adds rows at such places.",
    call=with_its_waits,
)


@exercise.mistake(
    "The numbers are right, but the host waits. `unique`, `nonzero`, indexing by a mask, `item`, `tolist` and "
    "`if` on a tensor all need to see the data."
)
def waits(ids: Tensor, rows: Tensor) -> Padded:
    repeats = ids.unique(return_counts=True)[1]
    sums = torch.zeros_like(rows)
    sums[repeats.cumsum(0) - repeats] = coalesce.by_torch(ids, rows)[1]
    return ids.sort().values, sums


@exercise.mistake("That is `coalesce`, whose length depends on the ids. Keep a place for every lookup.")
def coalesces(ids: Tensor, rows: Tensor) -> Padded:
    return coalesce.by_torch(ids, rows)


@exercise.mistake("Every repeat holds the whole sum, so the gradient has grown. Only the first may hold it.")
def repeats_the_sum(ids: Tensor, rows: Tensor) -> Padded:
    return _sorted_with_sums(ids, rows)


@exercise.mistake("The rows are sorted, but those of a repeated id are not summed yet.")
def only_sorts(ids: Tensor, rows: Tensor) -> Padded:
    return coalesce.only_sorts(ids, rows)
