"""A run with `diagnose` in the middle is the run without it, bit for bit. Under `match_dense`, both flush there."""

import copy
import functools
import random
import tempfile

import numpy as np
import pytest
import torch
from diagnosis_scripts import Net, batch, bits, fingerprint, script, stock_pair
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

import sparsewise as sw
from sparsewise.diagnosis import snapshot


def matched(model, make=sw.AdamW, **options):
    optimizer = make(model.parameters(), **options)
    optimizer.match_dense(model)
    return optimizer


def partly_frozen(model):
    optimizer = matched(model, moments="touched")
    optimizer.train_rows(model.table.weight, slice(100, 300))
    return optimizer


OPTIMIZERS = {
    "lazy": lambda model: sw.AdamW(model.parameters()),
    "touched": lambda model: sw.AdamW(model.parameters(), moments="touched"),
    "rowwise": lambda model: sw.AdamW(model.parameters(), moments="rowwise"),
    "match_dense": matched,
    "match_dense, touched": lambda model: matched(model, moments="touched"),
    "match_dense, SGD": lambda model: matched(model, sw.SGD, momentum=0.9, weight_decay=0.1),
    "match_dense, train_rows": partly_frozen,
    "combined": lambda model: sw.combine(*stock_pair(model)),
    "sparse momentum": lambda model: optim.SGD(model.parameters(), lr=torch.tensor(0.01), momentum=0.9),
}


class Run:
    """Uses every kind of state: dropout, running statistics, a scheduler, a scaler and six generators."""

    def __init__(self, kind):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        self.model = Net(rows=300)
        self.model.head = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        self.optimizer = OPTIMIZERS[kind](self.model)
        self.scheduler = optim.lr_scheduler.OneCycleLR(self.optimizer, 0.05, total_steps=200)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.ids, self.numpy, self.python = torch.Generator(), np.random.default_rng(0), random.Random(0)

    def step(self):
        noise = random.gauss(0, 1) + np.random.normal() + self.numpy.random() + self.python.random()
        self.optimizer.zero_grad()
        self.scaler.scale(noise * self.model(torch.randint(300, (2, 4), generator=self.ids))).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()

    def train(self, steps):
        for _ in range(steps):
            self.step()
        return self

    def look(self):
        self.state()
        return self

    def state(self):
        return fingerprint(self.model, self.optimizer, self.scheduler, self.scaler)

    def result(self):
        return bits(list(self.model.parameters())), self.state()[1:]


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("at", [0, 14])
def test_the_run_goes_on_as_if_nothing_had_happened(kind, at):
    expected = Run(kind).train(at).look().train(35 - at).result()
    run = Run(kind).train(at)
    before = run.state()
    assert sw.diagnose(run.model, run.optimizer, run.step).calls == 3
    assert run.state() == before
    assert run.train(35 - at).result() == expected


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(OPTIMIZERS)), st.integers(0, 18), st.integers(0, 4), st.booleans())
def test_an_unknown_error_propagates_and_leaves_no_trace(kind, at, steps_first, interrupt):
    expected = Run(kind).train(at).look().train(20 - at).result()
    run, error = Run(kind).train(at), KeyboardInterrupt() if interrupt else KeyError("the user's")

    def failing():
        run.train(steps_first)
        run.scaler.scale(run.model.eval()(batch())).backward()
        run.scaler.unscale_(run.optimizer)
        raise error

    with pytest.raises(type(error)) as caught:
        sw.diagnose(run.model, run.optimizer, failing, restore=[run])
    assert caught.value is error
    assert run.train(20 - at).result() == expected


@pytest.mark.parametrize("kind", ["match_dense", "match_dense, train_rows", "rowwise"])
def test_on_the_triton_backend(triton, kind):
    def train(diagnosed):
        torch.manual_seed(0)
        model, optimizer, step = script(model := Net(layer=sw.Embedding, rows=300), OPTIMIZERS[kind](model))
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for number in range(3):
            if diagnosed and number == 2:
                assert not sw.diagnose(model, optimizer, lambda: (step(), scheduler.step()), steps=2)
            if number == 2:
                optimizer.flush()
            step()
            scheduler.step()
        return [each.tolist() for each in model.parameters()]

    assert train(True) == train(False)


def test_a_step_that_freezes_rows():
    expected, run = Run("lazy").train(9).result(), Run("lazy").train(4)

    def step():
        run.optimizer.train_rows(run.model.table.weight, [1, 2])
        run.step()

    sw.diagnose(run.model, run.optimizer, step, restore=[run])
    assert run.train(5).result() == expected


def test_schedulers_are_found_among_the_steps_globals_and_behind_a_partial_and_a_decorator():
    model, pair, train = script(model := Net(), stock_pair(model))
    names = {"train": train, "schedulers": [optim.lr_scheduler.StepLR(each, 1) for each in pair]}
    exec("def step(_): train(); [each.step() for each in schedulers]", names)
    before = fingerprint(model, pair, *names["schedulers"])
    report = sw.diagnose(model, pair, functools.partial(torch.enable_grad()(names["step"]), None))
    assert fingerprint(model, pair, *names["schedulers"]) == before
    assert "not-restored" not in {note.code for note in report.notes}


def test_a_scheduler_and_a_scaler_out_of_sight_get_a_note():
    run = Run("lazy")
    notes = sw.diagnose(run.model, run.optimizer, lambda: run.step()).notes
    causes = [note.cause for note in notes if note.code == "not-restored"]
    assert len(causes) == 2 and "a scheduler" in causes[0] and "a GradScaler" in causes[1]


@pytest.mark.parametrize("make", [sw.AdamW, matched, optim.SGD])
def test_a_lazy_layer_is_lazy_again(make):
    def train(diagnosed):
        torch.manual_seed(0)
        model = Net()
        model.head = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
        arguments = script(model, make(model if make is matched else model.parameters()))
        if diagnosed:
            assert not sw.diagnose(*arguments)
            assert type(model.head[0]) is nn.LazyLinear and model.head[0].has_uninitialized_params()
        for _ in range(3):
            arguments[2]()
        return bits(model.state_dict())

    assert train(True) == train(False)


def test_right_after_loading_a_match_dense_checkpoint():
    def resumed():
        first = Run("match_dense, touched").train(9)
        saved = copy.deepcopy((first.model.state_dict(), first.optimizer.state_dict()))
        run = Run("match_dense, touched")
        run.model.load_state_dict(saved[0])
        run.optimizer.load_state_dict(saved[1])
        return run

    expected = resumed().look().train(9).result()
    run = resumed()
    assert not sw.diagnose(run.model, run.optimizer, run.step)
    assert run.train(9).result() == expected


def test_large_tensors_go_through_a_file(monkeypatch):
    monkeypatch.setattr(snapshot, "_LARGE_BYTES", 1000)
    monkeypatch.setattr(snapshot, "_PIECE_BYTES", 999)
    run = Run("match_dense").train(5)
    before = run.state()
    assert not sw.diagnose(run.model, run.optimizer, run.step)
    assert run.state() == before


@pytest.mark.parametrize("kind", ["lazy", "match_dense"])
def test_without_a_temporary_folder_the_step_is_not_run(monkeypatch, tmp_path, kind):
    monkeypatch.setattr(snapshot, "_LARGE_BYTES", 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    run = Run(kind).train(2)
    before = run.state()
    with pytest.raises(OSError, match="Set TMPDIR"):
        sw.diagnose(run.model, run.optimizer, lambda: pytest.fail("ran"))
    assert run.state() == before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_and_an_accumulation_under_way(dtype):
    def train(interrupted):
        torch.manual_seed(0)
        model, optimizer, step = script(model := Net().to(dtype), sw.SGD(model.parameters(), momentum=0.9))
        step()
        gradient = model.table.weight.grad
        if interrupted:
            assert not sw.diagnose(model, optimizer, step)
        assert model.table.weight.grad is gradient
        model(batch()).backward()
        optimizer.step()
        return bits(list(model.parameters()))

    assert train(True) == train(False)


def test_a_step_that_rebinds_freezes_and_counts():
    model, optimizer, train = script(model := Net(), stock_pair(model))
    model.seen, model.log = 0, []
    model.register_buffer("average", torch.zeros(4, 3).t())

    def step():
        train()
        model.seen += 1
        model.log.append(model.seen)
        model.average = model.average + 1
        model.table.weight.data = model.table.weight.data * 2
        model.head.bias.requires_grad_(False)

    before = fingerprint(model, optimizer)
    sw.diagnose(model, optimizer, step)
    assert fingerprint(model, optimizer) == before
    assert (model.seen, model.log) == (0, [])


def test_an_optimizer_that_was_not_mentioned():
    model, other = Net(), Net()
    (_, pair, first), (_, others, second) = script(model, stock_pair(model)), script(other, stock_pair(other))
    before = (
        fingerprint(model, pair),
        bits([list(other.parameters()), [each.state_dict() for each in others]]),
    )
    assert not sw.diagnose(model, pair[0], lambda: (first(), second()))
    assert fingerprint(model, pair) == before[0]
    assert bits([list(other.parameters()), [each.state_dict() for each in others]]) == before[1]


def test_a_moving_average_of_the_model():
    model, pair, step = script(model := Net(), stock_pair(model))
    average = optim.swa_utils.AveragedModel(model)
    before = bits(average.state_dict())
    assert not sw.diagnose(model, pair, lambda: (step(), average.update_parameters(model)))
    assert bits(average.state_dict()) == before


def test_no_hook_or_mode_stays_behind():
    model, pair, step = script(model := Net(), stock_pair(model))
    sw.diagnose(model, pair, step)
    assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())
    assert not torch.overrides.has_torch_function((model.head.bias,))
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    assert not _global_optimizer_pre_hooks and not _global_optimizer_post_hooks


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_a_gpu():
    model = Net().cuda()
    _, optimizer, step = script(model, matched(model), lambda: model(torch.randint(50, (8,), device="cuda")))
    step()
    before, generator = model.table.weight.detach().clone(), torch.cuda.get_rng_state()
    assert not sw.diagnose(model, optimizer, step)
    assert torch.equal(model.table.weight, before)
    assert torch.equal(torch.cuda.get_rng_state(), generator)
