"""A card pays for every byte that is allocated, written or not. A CPU can count those too."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sparsewise as sw
from sparsewise import backends

ROWS, WIDTH, BATCH = 3143, 300, 50


class AllocatedBytes(TorchDispatchMode):
    only_watches = True

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and not result.is_sparse:
            self.alive.add(result.untyped_storage())
            self.peak = max(self.peak, sum(memory.nbytes() for memory in self.alive))
        return result


@pytest.mark.parametrize("seen", [50, 700, 1580, ROWS])
@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
def test_the_plan_for_touched_moments_on_a_card_is_within_a_tenth_of_the_peak(name, seen):
    with backends.using("torch"), AllocatedBytes() as allocated:
        table = sw.Embedding(ROWS, WIDTH)
        optimizer = getattr(sw, name)(table.parameters(), moments="touched")
        for ids in torch.arange(seen).split(BATCH):
            optimizer.zero_grad()
            table(ids).sum().backward()
            optimizer.step()
    plan = sw.plan_memory(ROWS, WIDTH, ids_per_step=BATCH, rows_seen=seen, optimizer=name)
    assert plan["touched"].total == pytest.approx(allocated.peak, rel=0.1)


@pytest.mark.parametrize("first_moment", [None, True])
def test_the_plan_for_rowwise_moments_counts_a_first_moment_that_is_kept_for_later(first_moment):
    options = {"betas": (0.0, 0.9), "first_moment": first_moment}
    table = sw.Embedding(ROWS, WIDTH)
    optimizer = sw.Adam(table.parameters(), moments="rowwise", **options)
    table(torch.arange(BATCH)).sum().backward()
    optimizer.step()
    held = sum(value.nbytes for value in optimizer.state[table.weight].values() if value.dim())
    assert sw.plan_memory(ROWS, WIDTH, ids_per_step=BATCH, **options)["rowwise"].state == held


def test_the_plan_leaves_out_a_choice_that_the_optimizer_would_refuse():
    assert list(sw.plan_memory(ROWS, WIDTH, ids_per_step=BATCH, capturable=True)) == [
        "dense",
        "full",
        "rowwise",
    ]
