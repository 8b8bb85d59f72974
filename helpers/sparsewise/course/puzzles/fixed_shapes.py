"""Chapter 14: sum the rows that share an id, without waiting for the device."""

from dataclasses import replace

from torch import Tensor

from sparsewise.course.counting import count
from sparsewise.course.exercises import Answer, Exercise
from sparsewise.course.puzzles import coalesce
from sparsewise.course.verdicts import WRONG, Verdict

Padded = tuple[Tensor, Tensor]


def by_torch(ids: Tensor, rows: Tensor) -> Padded:
    ordered, sums = _sorted_with_sums(ids, rows)
    return ordered, sums * (ordered.diff(prepend=ordered[:1] - 1) != 0)[:, None]


def _sorted_with_sums(ids: Tensor, rows: Tensor) -> Padded:
    ordered = ids.sort().values
    return ordered, (ordered[:, None] == ids).to(rows.dtype) @ rows


def _calls_that_wait(function: Answer, ids: Tensor, rows: Tensor) -> set[str]:
    return {call.label for call in count(lambda: function(ids, rows)).calls if call.waits}


class WithoutWaits(Exercise):
    def check(self, attempt: Answer) -> Verdict:
        verdict = super().check(attempt)
        if not verdict.correct:
            return verdict
        waits = set().union(*replace(self, call=_calls_that_wait).results(attempt))
        if not waits:
            return verdict
        names = ", ".join(f"`{name}`" for name in sorted(waits))
        finding = f"The numbers are right, but on a GPU the host would wait in {names}."
        if "item" in waits:
            finding += " An `if` on a tensor, or `int` of one, calls `item` too."
        if "torch.tensor" in waits:
            finding += " It sends a list to the GPU; `torch.ones` and `torch.zeros` send nothing."
        return Verdict(WRONG, finding, self.hint)


exercise = WithoutWaits(
    coalesce.make_case,
    by_torch,
    "Return two tensors of the shapes that you were given. `torch.searchsorted(ordered, ids)` finds the first "
    "place of each id among the sorted ones, and `index_add_` adds rows at such places.",
    parts=("sorted_ids", "sums"),
)


@exercise.mistake("That is `coalesce`, whose length depends on the ids. Keep a place for every lookup.")
def coalesces(ids: Tensor, rows: Tensor) -> Padded:
    return coalesce.by_torch(ids, rows)


@exercise.mistake("Every repeat holds the whole sum, so the gradient has grown. Only the first may hold it.")
def repeats_the_sum(ids: Tensor, rows: Tensor) -> Padded:
    return _sorted_with_sums(ids, rows)


@exercise.mistake("The rows are sorted, but those of a repeated id are not summed yet.")
def only_sorts(ids: Tensor, rows: Tensor) -> Padded:
    return coalesce.only_sorts(ids, rows)
