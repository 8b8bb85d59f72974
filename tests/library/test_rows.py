"""Rows can be frozen, pruned and shared."""

import copy
import sys

import pytest
import torch
import torch.multiprocessing as mp
from torch import nn

import sparsewise as sw
from library_tools import (
    ROWS,
    WIDTH,
    assert_identical,
    assert_same_weights,
    batches,
    loss_of,
    make_model,
    snapshot,
    train,
)

SOME = torch.arange(ROWS) % 3 == 0
RULES = {
    "AdamW": {"lr": 0.05, "weight_decay": 0.3},
    "SGD": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1},
}


def train_frozen_by_hand(model, optimizer, data, trainable, max_norm):
    """The oracle: mask the gradient, and put the frozen rows and their moments back after each step."""
    weight = model[0].weight
    for ids in data:
        optimizer.zero_grad()
        loss_of(model, ids).backward()
        weight.grad[~trainable] = 0
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        held = [
            (each, each.clone()) for each in (weight.data, *optimizer.state[weight].values()) if each.dim()
        ]
        optimizer.step()
        for now, before in held:
            now[~trainable] = before[~trainable]


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("sparse", [True, False])
def test_frozen_rows_keep_their_bits_and_the_rest_train_as_dense(backend, name, sparse):
    models = make_model(sparse), make_model(sparse=False)
    ours = getattr(sw, name)(models[0].parameters(), max_grad_norm=0.1, **RULES[name])
    theirs = getattr(torch.optim, name)(models[1].parameters(), **RULES[name])
    ours.match_dense(models[0])
    everything, some = torch.ones(ROWS, dtype=torch.bool), SOME.to(models[0][0].weight.device)
    for seed, (index, mask) in enumerate(
        [(None, everything), (some, some), (slice(2, None), everything.cumsum(0) > 2), (None, everything)]
    ):
        ours.train_rows(models[0][0].weight, index)
        before, data = (
            models[0][0].weight.detach().clone(),
            batches(2 if backend.ON_DEVICE else 18, seed=seed),
        )
        train(models[0], ours, data)
        train_frozen_by_hand(models[1], theirs, data, mask, 0.1)
        assert torch.equal(models[0][0].weight[~mask], before[~mask])
        assert_same_weights(*models)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", RULES)
def test_touched_holds_state_only_for_rows_that_train_and_the_checkpoint_holds_the_choice(
    device, name, dtype
):
    def make():
        model = make_model().to(dtype)
        optimizer = getattr(sw, name)(model.parameters(), moments="touched", **RULES[name])
        optimizer.match_dense(model)
        return model, optimizer

    (model, optimizer), resumed = make(), make()
    train(model, optimizer, batches(2, every_row=True))
    optimizer.train_rows(model[0].weight, [3, 9, 3])
    before = model[0].weight.detach().clone()
    train(model, optimizer, batches(20, every_row=True))
    assert {len(each) for each in optimizer.state[model[0].weight].values() if each.dim() == 2} == {3}
    for part, saved in zip(resumed, snapshot(model, optimizer), strict=True):
        part.load_state_dict(saved)
    for run in (model, optimizer), resumed:
        train(*run, batches(3))
    assert_identical(snapshot(*resumed), snapshot(model, optimizer))
    assert (model[0].weight != before).any(1).nonzero().flatten().tolist() == [3, 9]


@pytest.mark.parametrize(
    ("index", "error"),
    [
        ([ROWS], IndexError),
        ([-1], IndexError),
        (torch.ones(3, dtype=torch.bool), TypeError),
        ([0.5], TypeError),
    ],
)
def test_bad_rows_are_refused_and_change_nothing(index, error):
    model = make_model()
    train(model, optimizer := sw.Adam(model.parameters()), batches(2))
    before, weight = snapshot(model, optimizer), model[0].weight
    with pytest.raises(error):
        optimizer.train_rows(weight, index)
    with pytest.raises(error):
        optimizer.resize(weight, nn.Parameter(weight.detach().clone()), keep=index)
    with pytest.raises(ValueError, match="does not hold"):
        optimizer.train_rows(weight.data, None)
    assert_identical(snapshot(model, optimizer), before)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("mode", ["full", "touched", "rowwise", "match_dense", "frozen"])
def test_rows_that_are_kept_go_on_as_if_none_had_been_pruned(device, mode, in_place):
    keep, runs = torch.tensor([7, 0, 3, 11, 4]), []
    for _ in range(2):
        model = make_model()
        optimizer = sw.AdamW(
            model.parameters(), lr=0.05, moments=mode if mode in ("full", "rowwise") else "touched"
        )
        if mode == "match_dense":
            optimizer.match_dense(model)
        if mode == "frozen":
            optimizer.train_rows(model[0].weight, SOME)
        train(model, optimizer, batches(3))
        optimizer.flush()
        train(model, optimizer, batches(2))
        runs.append((model, optimizer))
    (pruned, optimizer), (whole, unpruned) = runs
    old, rows = pruned[0].weight, torch.cat([pruned[0].weight[keep], torch.zeros(1, WIDTH)]).detach()
    if in_place:
        old.data = rows
    else:
        pruned[0].weight = nn.Parameter(rows)
    optimizer.resize(old, pruned[0].weight, keep=keep)
    for ids in batches(4, rows=len(keep)):
        for model, each, own in (pruned, optimizer, ids), (whole, unpruned, keep[ids]):
            each.zero_grad()
            model(own).square().sum().backward()
            each.step()
    torch.testing.assert_close(pruned[0].weight[:-1], whole[0].weight[keep])


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:Under match_dense", "ignore:.*multi-threaded")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("Adagrad", {}),
        ("RMSprop", {}),
        ("Adam", {}),
        ("AdamW", {"weight_decay": 1.0}),
    ],
)
def test_forked_workers_in_turn_train_as_one_process(name, options):
    """AdamW is under match_dense."""
    runs, data = [], batches(8)
    for model in make_model(), make_model().share_memory():
        runs.append((model, optimizer := getattr(sw, name)(model.parameters(), lr=0.02, **options)))
        if name == "AdamW":
            optimizer.match_dense(model)
    train(*runs[0], data)
    optimizer.share_memory()
    with sw.backends.using("torch"):  # so that no worker has to compile
        for part in data[:3], data[3:6]:
            (worker := mp.get_context("fork").Process(target=train, args=(model, optimizer, part))).start()
            worker.join()
            assert worker.exitcode == 0
    train(model, optimizer, data[6:])
    assert_same_weights(runs[0][0], model)


def test_touched_cannot_be_shared_and_rowwise_can():
    model = make_model()
    with pytest.raises(ValueError, match="'full' or 'rowwise'"):
        sw.Adam(model.parameters(), moments="touched").share_memory()
    (optimizer := sw.Adagrad(model[0].parameters(), moments="rowwise")).share_memory()
    twin = copy.deepcopy(model)
    train(model, optimizer, batches(2))
    train(twin, sw.Adagrad(twin[0].parameters(), moments="rowwise"), batches(2))
    assert optimizer.state[model[0].weight]["sum"].is_shared()
    assert_identical(model.state_dict(), twin.state_dict())
