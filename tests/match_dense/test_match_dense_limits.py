"""What `match_dense` refuses, and what it costs."""

import pytest
import torch
from dense_twins import ADAMW, BATCH, WIDTH, Lookup, Run, assert_follows, assert_identical, twins, zipf_ids
from torch import nn

import sparsewise as sw
from library_tools import stored
from sparsewise.match_dense.lag import lag_of


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("Adam", {"weight_decay": 0.1}, "weight_decay.*AdamW"),
        ("AdamW", {"amsgrad": True}, "amsgrad"),
        ("AdamW", {"betas": (0.99, 0.95)}, r"beta1 < sqrt\(beta2\)"),
        ("AdamW", {"moments": "rowwise"}, "rowwise"),
        ("Adagrad", {}, "Adagrad"),
        ("RMSprop", {}, "RMSprop"),
    ],
)
def test_options_without_a_closed_form_are_refused_by_name(name, options, words):
    refused, lazy = (Run(True, Lookup, name, options, match=False) for _ in range(2))
    with pytest.raises(ValueError, match=words):
        refused.optimizer.match_dense(refused.model)
    assert_identical(refused.train(5), lazy.train(5))


@pytest.mark.parametrize(
    ("change", "words"), [({"betas": (0.99, 0.9)}, "beta1"), ({"amsgrad": True}, "amsgrad")]
)
def test_an_option_set_later_is_refused_before_anything_moves(change, words):
    run, undisturbed = Run(True).train(20), Run(True).train(20)
    group = run.optimizer.param_groups[0]
    before = {key: group[key] for key in change}
    group.update(change)
    with pytest.raises(ValueError, match=words):
        run.train(1)
    group.update(before)
    assert_identical(run.train(20), undisturbed.train(20))


def test_a_group_of_dense_layers_may_use_any_option():
    ours, dense = twins(match=False)
    for run, make in ((ours, sw.Adam), (dense, torch.optim.Adam)):
        others = {"params": [run.model.gain], "weight_decay": 0.1, "amsgrad": True}
        run.optimizer = make([{"params": run.model.table.parameters()}, others], lr=0.01)
    ours.optimizer.match_dense(ours.model)
    assert_follows(ours, dense)


def test_the_wrong_model_is_refused():
    optimizer = sw.AdamW((model := Lookup(True)).parameters())
    with pytest.raises(ValueError, match="holds none"):
        optimizer.match_dense(Lookup(True))
    with pytest.raises(TypeError, match="the model itself"):
        optimizer.match_dense(model.parameters())


def test_stepping_on_from_a_checkpoint_without_match_dense_is_refused():
    first = Run(True).train(20)
    resumed = Run(True, match=False).load(first.save())
    with pytest.raises(RuntimeError, match=r"match_dense\(model\)"):
        resumed.train(1)
    assert_identical(resumed, first)


class BigTable:
    def __init__(self, rows):
        self.table = nn.Embedding(rows, WIDTH, sparse=True)
        self.optimizer = sw.AdamW(self.table.parameters(), **ADAMW)
        self.optimizer.match_dense(self.table)

    def train(self, steps):
        for step in range(steps):
            self.optimizer.zero_grad()
            self.table(zipf_ids(step % 500)).square().sum().backward()
            self.optimizer.step()
        return self

    def extra_bytes(self):
        return sum(each.nbytes for each in lag_of(self.table.weight).arrays.backlog)


def test_extra_memory_is_a_few_bytes_a_row():
    assert 0 < BigTable(1_000_000).train(2).extra_bytes() <= 10 * 1_000_000


def test_extra_memory_does_not_grow_with_the_run():
    run = BigTable(20_000).train(2)
    early = run.extra_bytes()
    assert run.train(3000).extra_bytes() == early


def test_a_step_writes_about_as_many_rows_whatever_the_tables_size():
    def rows_written(rows):
        run = BigTable(rows).train(1)
        before = stored(run.table.weight)
        return (stored(run.train(64).table.weight) != before).any(1).sum().item() / 64

    assert rows_written(400_000) <= 1.1 * rows_written(40_000) < 5 * BATCH


@pytest.mark.parametrize("moments", ["full", "touched"])
def test_a_run_many_times_as_long_as_the_history(moments):
    options = {"lr": 0.003, "weight_decay": 0.05, "betas": (0.99, 0.999)}
    assert_follows(*twins(Lookup, "AdamW", options, steps=5000, moments=moments))
