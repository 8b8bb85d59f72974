"""The things that real training loops do around the step."""

import copy
import gc

import pytest
import torch
from dense_twins import (
    ADAMW,
    ROWS,
    SGD,
    TOLERANCE,
    WIDTH,
    Lookup,
    Run,
    assert_follows,
    either_rule,
    gap,
    one_cycle,
    twins,
    warm_up_and_cosine,
)
from torch import nn

import sparsewise as sw

MAX_NORM = 0.6
either_storage = pytest.mark.parametrize("moments", ["full", "touched"])


class Everything(Run):
    """Accumulates two batches under a GradScaler that overflows now and then, and clips."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.scaler = torch.amp.GradScaler("cpu", 2.0**12, growth_factor=4.0, growth_interval=20)
        self.skipped = self.clipped = 0

    def step(self):
        for part in range(2):
            loss = self.model.loss(2 * self.done + part)
            loss = loss * 1e38 if self.done % 11 == 10 and part else loss
            self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        if not self.optimizer.defaults.get("max_grad_norm"):
            clip = sw.clip_grad_norm_ if self.sparse else nn.utils.clip_grad_norm_
            self.clipped += bool(clip(self.model.parameters(), MAX_NORM) > MAX_NORM)
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update(2.0**12 if self.done % 11 == 0 else None)
        self.skipped += self.scaler.get_scale() < scale


@pytest.mark.parametrize(
    ("name", "options", "schedule", "ours"),
    [
        ("AdamW", ADAMW, warm_up_and_cosine, {}),
        ("AdamW", ADAMW, one_cycle, {"moments": "touched", "max_grad_norm": MAX_NORM}),
        ("SGD", SGD, one_cycle, {}),
    ],
    ids=["cosine", "max_grad_norm", "SGD"],
)
def test_accumulation_clipping_overflow_and_a_checkpoint(name, options, schedule, ours):
    def make(sparse):
        return Everything(sparse, Lookup, name, options, schedule, steps=2000, **ours)

    dense = make(False).train()
    resumed = make(True).load(make(True).train(990).save()).train()
    assert dense.skipped == 2000 // 11
    assert 200 < dense.clipped - dense.skipped < 1700
    assert gap(resumed, dense) <= TOLERANCE


@either_rule
@either_storage
def test_steps_on_which_the_table_has_no_gradient_or_an_empty_one(name, options, moments):
    class Sometimes(Run):
        def step(self):
            loss = self.model.loss(self.done) if self.done % 3 else self.model.gain.square().mean() / 10
            if self.done % 6 == 0:
                loss = loss + self.model(torch.tensor([], dtype=torch.long)).sum()
            loss.backward()
            self.optimizer.step()

    assert_follows(*twins(Lookup, name, options, run=Sometimes, moments=moments))


@either_rule
def test_gradients_that_are_zeroed_and_kept(name, options):
    class Keeping(Run):
        def train(self, steps=None):
            for step in range(self.steps):
                self.optimizer.zero_grad(set_to_none=False)
                if step % 3 < 2:
                    self.model.loss(step).backward()
                self.optimizer.step()
            return self

    assert_follows(*twins(Lookup, name, options, run=Keeping))


@either_rule
def test_a_table_frozen_for_a_while(name, options):
    ours, dense = twins(Lookup, name, options)
    for trainable in (False, True, False, True):
        for run in (ours, dense):
            run.model.table.requires_grad_(trainable)
            run.train(60)
    assert gap(ours, dense) <= TOLERANCE


@either_rule
@either_storage
def test_flushing_at_any_time(name, options, moments, either_kernels):
    ours, dense = twins(Lookup, name, options, moments=moments)
    ours.optimizer.flush()
    for steps in (1, 1, 2, 15, 16, 100):
        ours.train(steps).optimizer.flush()
        assert gap(ours, dense.train(steps), dict(ours.model.named_parameters())) <= TOLERANCE


def test_flushing_between_forward_backward_and_step():
    class Flushing(Run):
        def step(self):
            flush = getattr(self.optimizer, "flush", None) or (lambda: None)
            loss = self.model.loss(self.done)
            if self.done % 20 == 7:
                flush()
            loss.backward()
            if self.done % 20 == 17:
                flush()
            self.optimizer.step()

    assert_follows(*twins(run=Flushing))


@either_rule
@either_storage
def test_a_penalty_on_the_whole_table_every_few_steps(name, options, moments):
    class Penalised(Run):
        def step(self):
            if self.done % 10 == 9:
                self.model.table.weight.square().mean().backward()
            super().step()

    assert_follows(*twins(Lookup, name, options, run=Penalised, moments=moments))


@either_rule
def test_taking_over_from_a_dense_torch_checkpoint(name, options):
    dense = Run(False, Lookup, name, options).train(100)
    ours = Run(True, Lookup, name, options, moments="touched").load(dense.save())
    assert_follows(ours, dense)


def test_starting_part_way_through_a_lazy_run():
    ours = Run(True, match=False).train(100)
    dense = Run(False).load(ours.save())
    ours.optimizer.match_dense(ours.model)
    ours.optimizer.match_dense(ours.model)
    assert_follows(ours, dense)


@pytest.mark.parametrize("collected", [False, True])
def test_a_new_optimizer_for_a_second_phase(collected):
    ours, dense = twins()
    assert_follows(ours, dense, 100)
    old = None if collected else ours.optimizer
    ours.optimizer = sw.SGD(ours.model.parameters(), **SGD)
    dense.optimizer = torch.optim.SGD(dense.model.parameters(), **SGD)
    ours.optimizer.match_dense(ours.model)
    gc.collect()
    assert_follows(ours, dense, 100)
    del old
    gc.collect()
    assert_follows(ours, dense, 100)


def test_inside_combine():
    ours, dense = twins(match=False)
    tables = sw.AdamW(ours.model.table.parameters(), **ADAMW)
    tables.match_dense(ours.model)
    ours.optimizer = sw.combine(tables, torch.optim.AdamW([ours.model.gain], **ADAMW))
    assert_follows(ours, dense)


def test_a_table_added_later_in_a_group_of_its_own():
    class TwoTables(Lookup):
        def forward(self, ids):
            return super().forward(ids) + (self.late(ids) if hasattr(self, "late") else 0)

    ours, dense = twins(TwoTables)
    for run in (ours, dense):
        run.train(50).model.late = nn.Embedding.from_pretrained(
            torch.ones(ROWS, WIDTH), False, sparse=run.sparse
        )
        run.start["late.weight"] = torch.ones(ROWS, WIDTH)
        run.optimizer.add_param_group({"params": run.model.late.parameters(), "betas": (0.8, 0.99)})
    assert_follows(ours, dense)


def grow(run, how):
    """Adds 50 rows of ones. The dense twin's moments are padded by hand."""
    table, ones = run.model.table, torch.ones(50, WIDTH)
    old = table.weight
    source = table.state_dict()["weight"] if how == "from state_dict" else old.detach()
    if how == "in place":
        old.data, old.grad = torch.cat([source, ones]), None
    elif how == "new parameter":
        table.weight = nn.Parameter(torch.cat([source, ones]))
    elif how == "copied afterwards":
        run.model.table = nn.Embedding.from_pretrained(torch.ones(ROWS + 50, WIDTH), False, sparse=run.sparse)
    else:
        run.model.table = nn.Embedding.from_pretrained(torch.cat([source, ones]), False, sparse=run.sparse)
    new = run.model.table.weight
    if run.sparse:
        run.optimizer.resize(old, new)
    else:
        state = run.optimizer.state.pop(old)
        run.optimizer.state[new] = {k: torch.cat([v, 0 * ones]) if v.dim() else v for k, v in state.items()}
        run.optimizer.param_groups[0]["params"] = list(run.model.parameters())
    if how == "copied afterwards":
        new.data[:ROWS] = old.data
    run.start["table.weight"] = torch.cat([run.start["table.weight"], ones])


@either_rule
@either_storage
@pytest.mark.parametrize(
    "how", ["new layer", "new parameter", "in place", "from state_dict", "copied afterwards"]
)
def test_resize(name, options, moments, how):
    class Shifted(Lookup):
        def forward(self, ids):
            return super().forward(ids + len(self.table.weight) - ROWS)

    ours, dense = twins(Shifted, name, options, moments=moments)
    for run in (ours, dense):
        grow(run.train(70), how)
    assert gap(ours, dense) <= TOLERANCE
    assert_follows(ours, dense, 70)


def test_keeping_the_best_weights_and_going_back_to_them():
    ours, dense = twins()
    for run in (ours, dense):
        best = copy.deepcopy(run.train(70).model.state_dict())
        run.train(70).model.load_state_dict(best)
        torch.testing.assert_close(run.weights(), dict(best), rtol=0, atol=0)
    assert_follows(ours, dense)


def test_converting_the_model_part_way():
    ours, dense = twins()
    for run in (ours, dense):
        run.train(70).model.double()
        run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert_follows(ours, dense)
