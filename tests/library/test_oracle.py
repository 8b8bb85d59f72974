"""Stock torch on dense gradients says what is right."""

import inspect
import shutil
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import sparsewise as sw
from library_tools import (
    OPTIMIZERS,
    ROWS,
    WIDTH,
    assert_identical,
    assert_same_weights,
    batches,
    describe,
    loss_of,
    make_model,
    train,
)

every_optimizer = pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=describe)


def pair(name, options, sparse=True, **ours):
    models = make_model(sparse), make_model(sparse=False)
    optimizers = (
        getattr(sw, name)(models[0].parameters(), **options, **ours),
        getattr(torch.optim, name)(models[1].parameters(), **options),
    )
    return models, optimizers


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RMSprop", "Adam", "AdamW"])
def test_arguments_and_defaults_are_torchs(name):
    ours, theirs = (inspect.signature(getattr(home, name)).parameters for home in (sw, torch.optim))
    described = [
        [(p.name, p.kind, p.default) for p in each.values() if p.name in theirs] for each in (ours, theirs)
    ]
    assert described[0] == described[1]


@every_optimizer
@pytest.mark.parametrize("moments", ["full", "touched"])
def test_with_every_row_in_every_batch_each_step_is_torchs(device, name, options, moments):
    models, optimizers = pair(name, options, moments=moments)
    for ids in batches(12, every_row=True):
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, optimizer, [ids])
        assert_same_weights(*models)


@every_optimizer
def test_dense_gradients_get_torchs_own_bits(name, options):
    models, optimizers = pair(name, options, sparse=False)
    for model, optimizer in zip(models, optimizers, strict=True):
        train(model, optimizer, batches(8))
    assert_identical(*(model.state_dict() for model in models))


@every_optimizer
@given(st.lists(st.lists(st.integers(0, ROWS - 1), max_size=9), min_size=1, max_size=5))
def test_rows_in_the_batch_get_the_dense_formula_and_the_rest_keep_their_bits(device, name, options, steps):
    table = nn.Embedding(ROWS, WIDTH, sparse=True, dtype=torch.float64)
    dense = nn.Parameter(table.weight.detach().clone())
    ours = getattr(sw, name)(table.parameters(), **options)
    theirs = getattr(torch.optim, name)(
        [dense], **{**options, "fused": None} if "fused" in options else options
    )
    for ids in (torch.tensor(ids, dtype=torch.int64) for ids in steps):
        unused = ~torch.isin(torch.arange(ROWS), ids)
        before = table.weight.detach().clone()
        ours.zero_grad()
        table(ids).sin().sum().backward()
        dense.grad = table.weight.grad.to_dense()
        ours.step()
        kept = {key: value.clone() for key, value in theirs.state[dense].items() if value.dim()}
        theirs.step()
        dense.data[unused] = before[unused]
        for key, value in theirs.state[dense].items():
            if value.dim():
                value[unused] = kept[key][unused] if key in kept else 0
        assert torch.equal(table.weight[unused], before[unused])
        torch.testing.assert_close(table.weight, dense)


SCHEDULERS = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=21),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.001, 0.05, step_size_up=4),
    "warm-up, cosine": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5), lr_scheduler.CosineAnnealingLR(optimizer, 15)],
        [5],
    ),
}


@pytest.mark.filterwarnings("error", "ignore:The epoch parameter")  # torch 2.7 warns of its own call
@pytest.mark.parametrize("schedule", SCHEDULERS)
@pytest.mark.parametrize("name", ["SGD", "RMSprop", "AdamW"])
def test_schedulers_and_groups(device, name, schedule):
    models = make_model(), make_model(sparse=False)
    for model, home in zip(models, (sw, torch.optim), strict=True):
        groups = [
            {"params": model[0].parameters(), "weight_decay": 0.3},
            {"params": model[2].parameters(), "lr": 0.02},
        ]
        optimizer = getattr(home, name)(groups, lr=0.01)
        train(model, optimizer, batches(20, every_row=True), SCHEDULERS[schedule](optimizer))
    assert_same_weights(*models)


def test_a_closure_is_called_once_with_gradients_on_and_its_loss_returned(device):
    models, optimizers = pair("Adam", {"lr": torch.tensor(0.01)})
    (ids,), losses = batches(1, every_row=True), []
    for model, optimizer in zip(models, optimizers, strict=True):

        def closure(model=model):
            losses.append(loss_of(model, ids))
            losses[-1].backward()
            return losses[-1]

        with torch.no_grad():
            assert optimizer.step(closure) is losses[-1]
    assert len(losses) == 2
    assert_same_weights(*models)


@every_optimizer
@pytest.mark.parametrize("moments", ["full", "touched"])
@pytest.mark.parametrize("first", [0, 1])
def test_a_gradient_may_change_layout_from_step_to_step(device, name, options, moments, first):
    models, optimizers = pair(name, options, moments=moments)
    for step, ids in enumerate(batches(6, every_row=True), first):
        models[0][0].sparse = step % 2 == 0
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, optimizer, [ids])
    assert_same_weights(*models)


@pytest.mark.parametrize(
    ("shape", "sparse_dim"), [((6,), 1), ((6, 4), 2), ((6, 2, 3), 1), ((6, 2, 3), 2), ((), 0)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_any_sparse_coo_gradient_is_accepted(device, shape, sparse_dim, dtype):
    ours = nn.Parameter(torch.randn(shape, dtype=dtype))
    theirs = nn.Parameter(ours.detach().clone())
    optimizers = sw.Adam([ours], lr=0.1), torch.optim.Adam([theirs], lr=0.1)
    for _ in range(3):
        theirs.grad = torch.randn(shape, dtype=dtype)
        ours.grad = theirs.grad.to_sparse(sparse_dim)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("layer", [nn.Embedding, sw.Embedding])
@pytest.mark.parametrize("extra", ["penalty", "output layer", "indexing"])
def test_tied_and_penalised_tables_train_as_dense_ones(device, layer, extra):
    models = make_model(layer=layer), make_model(sparse=False)
    for model, home in zip(models, (sw, torch.optim), strict=True):
        optimizer, weight = home.AdamW(model.parameters(), lr=0.01), model[0].weight
        for ids in batches(10):
            terms = {
                "penalty": weight.square(),
                "output layer": model[0](ids) @ weight.T,
                "indexing": weight[ids],
            }
            optimizer.zero_grad()
            (loss_of(model, ids) + terms[extra].sin().mean()).backward()
            optimizer.step()
    assert_same_weights(*models)


@pytest.mark.parametrize("layer", [nn.Embedding, sw.Embedding])
def test_zero_grad_may_keep_the_gradients(device, layer):
    models = make_model(layer=layer), make_model(sparse=False)
    for model, home in zip(models, (sw, torch.optim), strict=True):
        optimizer = home.Adam(model.parameters(), lr=0.01)
        for ids in batches(4, every_row=True):
            loss_of(model, ids).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            assert not model[0].weight.grad.to_dense().any()
    assert_same_weights(*models)


@pytest.mark.parametrize("layer", [nn.Embedding, sw.Embedding])
def test_a_compiled_model_trains_as_the_eager_one(layer):
    models = make_model(layer=layer), make_model(layer=layer)
    for model, run in zip(models, (torch.compile(models[0], backend="aot_eager"), models[1]), strict=True):
        train(run, sw.AdamW(model.parameters(), lr=0.01), batches(6))
    assert_same_weights(*models)


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("layer", [nn.Embedding, sw.Embedding, partial(sw.EmbeddingBag, mode="sum")])
def test_a_compiled_training_step_trains_as_the_eager_one(layer):
    models, data = (make_model(layer=layer), make_model(layer=layer)), [ids[:, None] for ids in batches(3)]
    for model, run in zip(models, (torch.compile(train, backend="aot_eager"), train), strict=True):
        run(model, sw.AdamW(model.parameters(), lr=0.01), data)
    assert_same_weights(*models)


def test_global_hooks_and_the_profiler_see_the_step():
    optimizer, calls = sw.Adam(make_model().parameters()), []
    with register_optimizer_step_post_hook(lambda seen, *_: calls.append(seen)):
        optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert calls == [optimizer]
    assert "Optimizer.step#Adam.step" in [event.name for event in profile.events()]


def test_step_hooks_run():
    model, calls = make_model(), []
    optimizer = sw.Adam(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    train(model, optimizer, batches(1))
    assert calls == ["before", "after"]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this inductor fails on torch's own sparse backward")
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_match_dense_under_the_default_compiler():
    models = make_model(layer=sw.Embedding), make_model(sparse=False)
    optimizer = sw.AdamW(models[0].parameters(), lr=0.01)
    optimizer.match_dense(models[0])
    train(torch.compile(models[0]), optimizer, batches(20))
    train(models[1], torch.optim.AdamW(models[1].parameters(), lr=0.01), batches(20))
    assert_same_weights(*models)
