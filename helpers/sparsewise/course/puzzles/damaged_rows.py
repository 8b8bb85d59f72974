"""Chapter 05: find the rows that hold NaN or an infinity."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from sparsewise.course.exercises import Exercise

Rows = dict[str, list[int]]

DAMAGE = [
    {"table.weight": [torch.nan, torch.nan]},
    {"table.weight": [torch.inf]},
    {},
    {"head.weight": [-torch.inf]},
    {"head.bias": [torch.nan]},
    {
        "table.weight": [torch.nan, torch.inf, -torch.inf],
        "head.weight": [torch.nan],
        "head.bias": [torch.inf],
    },
    {"table.weight": 12 * [torch.nan]},
    {"table.weight": [3e38]},  # huge, and finite
    {"head.weight": 12 * [torch.nan]},  # all of it
]


def make_case(number: int) -> tuple[nn.Module]:
    model = nn.Sequential(OrderedDict(table=nn.Embedding(5 + number % 8, 3), head=nn.Linear(3, 4)))
    for name, values in DAMAGE[number % len(DAMAGE)].items():
        numbers = model.get_parameter(name).detach().view(-1)
        numbers[torch.randperm(len(numbers))[: len(values)]] = torch.tensor(values)
    return (model,)


def _rows_where(model: nn.Module, is_bad: Callable[[Tensor], Tensor]) -> Rows:
    rows = {name: is_bad(p).nonzero()[:, 0].unique().tolist() for name, p in model.named_parameters()}
    return {name: found for name, found in rows.items() if found}


def by_torch(model: nn.Module) -> Rows:
    return _rows_where(model, lambda p: ~p.isfinite())


exercise = Exercise(
    make_case,
    by_torch,
    "Go through `model.named_parameters()`. `p.reshape(len(p), -1)` gives rows even for a vector, and "
    "`isfinite()` marks the healthy numbers.",
    describe=lambda model: dict(model.named_parameters()),
)


@exercise.mistake("That finds NaN, but misses an infinity, which turns into NaN a step later.")
def misses_inf(model: nn.Module) -> Rows:
    return _rows_where(model, torch.isnan)


@exercise.mistake("That finds infinities, but misses NaN.")
def misses_nan(model: nn.Module) -> Rows:
    return _rows_where(model, torch.isinf)


@exercise.mistake("An overflow can be negative too: -inf was missed.")
def misses_negative_inf(model: nn.Module) -> Rows:
    return _rows_where(model, lambda p: p.isnan() | p.isposinf())


@exercise.mistake("That lists a row only if all of its numbers are bad. One is enough.")
def needs_a_whole_row(model: nn.Module) -> Rows:
    return _rows_where(model, lambda p: ~p.isfinite().reshape(len(p), -1).any(dim=1))


@exercise.mistake("Leave out the parameters that have no damaged row.")
def lists_healthy_parameters(model: nn.Module) -> Rows:
    return {name: [] for name, _ in model.named_parameters()} | by_torch(model)


@exercise.mistake("A damaged bias was missed. Each number of a vector counts as a row.")
def skips_vectors(model: nn.Module) -> Rows:
    return _rows_where(model, lambda p: ~p.isfinite() & (p.ndim == 2))


@exercise.mistake("A bias has only one dimension, so it has no `dim=1`. Give it one first.")
def expects_matrices(model: nn.Module) -> Rows:
    return _rows_where(model, lambda p: ~p.isfinite().all(dim=1))


@exercise.mistake("A row with several bad numbers is listed several times. List it once.")
def repeats_rows(model: nn.Module) -> Rows:
    return {
        name: (~model.get_parameter(name).isfinite()).nonzero()[:, 0].tolist() for name in by_torch(model)
    }
