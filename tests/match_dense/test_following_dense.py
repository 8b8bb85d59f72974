"""After 2,000 steps on Zipf ids, the weights are those of torch's dense optimizer."""

import contextlib
import functools

import pytest
import torch
from dense_twins import (
    ADAMW,
    TOLERANCE,
    Lookup,
    Run,
    assert_follows,
    gap,
    one_cycle,
    twins,
    warm_up_and_cosine,
)
from torch.optim import lr_scheduler

import sparsewise as sw
from sparsewise import backends

SGD = {"lr": 0.1, "momentum": 0.9}
CASES = {
    "AdamW": ("AdamW", ADAMW, None),
    "AdamW, cosine": ("AdamW", ADAMW, warm_up_and_cosine),
    "AdamW, one cycle": ("AdamW", ADAMW, one_cycle),
    "AdamW, beta2 0.95": ("AdamW", {**ADAMW, "betas": (0.9, 0.95)}, warm_up_and_cosine),
    "AdamW, beta1 0.99": ("AdamW", {**ADAMW, "betas": (0.99, 0.999)}, warm_up_and_cosine),
    "Adam": ("Adam", {"lr": 0.01}, None),
    "Adam, beta2 0.95, one cycle": ("Adam", {"lr": 0.01, "betas": (0.9, 0.95)}, one_cycle),
    "Adam, beta1 0.99, large eps": ("Adam", {"lr": 0.01, "betas": (0.99, 0.99), "eps": 1e-4}, None),
    "SGD, weight decay": ("SGD", {"lr": 0.1, "weight_decay": 1e-3}, warm_up_and_cosine),
    "SGD, momentum": ("SGD", SGD, None),
    "SGD, momentum, weight decay": ("SGD", {**SGD, "weight_decay": 1e-4}, one_cycle),
    "SGD, Nesterov, weight decay": (
        "SGD",
        {**SGD, "nesterov": True, "weight_decay": 1e-4},
        warm_up_and_cosine,
    ),
}


@functools.cache
def oracle(case):
    return Run(False, Lookup, *CASES[case], steps=2000).train()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("moments", "fused"), [("full", True), ("touched", True), ("touched", False)])
def test_two_thousand_steps(case, moments, fused):
    with contextlib.nullcontext() if fused else backends.using("torch"):
        ours = Run(True, Lookup, *CASES[case], steps=2000, moments=moments).train()
        assert gap(ours, oracle(case)) <= TOLERANCE


@pytest.mark.parametrize("case", ["AdamW", "Adam", "SGD, momentum", "SGD, weight decay"])
def test_lazy_updates_would_not_pass(case):
    lazy = Run(True, Lookup, *CASES[case], steps=2000, match=False).train()
    assert gap(lazy, oracle(case)) > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {**ADAMW, "betas": (0.0, 0.999)}),
        ("AdamW", {**ADAMW, "betas": (0.5, 0.5)}),
        ("AdamW", {**ADAMW, "betas": (0.97, 0.95)}),
        ("AdamW", {**ADAMW, "maximize": True}),
        ("AdamW", {**ADAMW, "fused": True}),
        ("AdamW", {**ADAMW, "eps": 1e-15}),
        ("AdamW", {**ADAMW, "eps": 1e-2}),
        ("AdamW", {"lr": torch.tensor(0.01), "weight_decay": 5.0}),
        ("AdamW", {}),
        ("Adam", {**ADAMW, "decoupled_weight_decay": True}),
        ("SGD", {**SGD, "dampening": 0.5, "weight_decay": 1e-3}),
        ("SGD", {**SGD, "lr": 0.001, "maximize": True, "weight_decay": 1e-2}),
        ("SGD", {**SGD, "lr": 0.1, "momentum": 0.99, "weight_decay": 0.1}),
    ],
    ids=str,
)
def test_unusual_options(name, options, either_kernels):
    assert_follows(*twins(Lookup, name, options))


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer, steps: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 40),
        lambda optimizer, steps: lr_scheduler.CyclicLR(optimizer, 0.0, 0.02, 15),
        lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: float(step // 50 % 2)),
    ],
    ids=["restarts", "cyclic", "pauses"],
)
def test_abrupt_schedules(schedule):
    assert_follows(*twins(schedule=schedule))


@pytest.mark.parametrize(
    ("name", "options", "change"),
    [
        ("AdamW", ADAMW, {"betas": (0.5, 0.9), "eps": 1e-4, "weight_decay": 1.0}),
        ("AdamW", {**ADAMW, "betas": (0.0, 0.99)}, {"betas": (0.9, 0.99)}),
        ("SGD", SGD, {"momentum": 0.0}),
        ("SGD", SGD, {"weight_decay": 1e-3}),
        ("SGD", {"lr": 0.1, "weight_decay": 1e-3}, {"momentum": 0.9}),
    ],
    ids=str,
)
@pytest.mark.parametrize("moments", ["full", "touched"])
def test_options_changed_by_hand_and_back(name, options, change, moments):
    ours, dense = twins(Lookup, name, options, moments=moments)
    for settings in ({}, change, {key: dense.optimizer.defaults[key] for key in change}):
        for run in (ours, dense):
            run.optimizer.param_groups[0].update(settings)
        assert_follows(ours, dense, 70)


def test_a_row_seen_once_travels_as_far_as_under_adam(either_kernels):
    def distance(make, sparse):
        table = torch.nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=sparse)
        optimizer = make(table.parameters(), lr=1e-3)
        if sparse:
            optimizer.match_dense(table)
        for step in range(1, 1301):
            optimizer.zero_grad()
            table(torch.tensor([int(step == 1000)])).sum().backward()
            optimizer.step()
        return -table(torch.tensor(1)).item() / 1e-3

    assert distance(sw.Adam, True) == pytest.approx(distance(torch.optim.Adam, False), rel=1e-5)


def test_at_a_tiny_rate_it_is_as_near_to_float64_as_dense_training_is():
    """Dense float32 rounds each step's decay, and that error is then above the tolerance."""
    options = {"lr": 1e-4, "weight_decay": 1e-3}
    exact = Run(False, lambda sparse: Lookup(sparse).double(), options=options).train()
    ours, dense = twins(options=options)
    assert gap(ours.train(), exact) <= gap(dense.train(), exact)


def test_float64():
    ours, dense = twins(lambda sparse: Lookup(sparse).double())
    assert gap(ours.train(), dense.train()) <= 1e-6


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_a_16_bit_table_follows_float32_within_its_rounding(dtype, tolerance, either_kernels):
    def build(sparse):
        model = Lookup(sparse)
        model.table.to(dtype).to(dtype if sparse else torch.float32)
        return model

    ours, dense = twins(build)
    assert gap(ours.train(), dense.train()) <= tolerance


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("case", ["AdamW, one cycle", "SGD, Nesterov, weight decay"])
def test_on_a_gpu(case):
    ours = Run(True, lambda sparse: Lookup(sparse).cuda(), *CASES[case], steps=2000).train()
    assert gap(ours, oracle(case)) <= TOLERANCE
