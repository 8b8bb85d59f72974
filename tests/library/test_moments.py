"""The three kinds of storage, 16-bit tables, and the memory plan."""

import io

import pytest
import torch
from torch import nn

import sparsewise as sw
from library_tools import (
    OPTIMIZERS,
    ROWS,
    WIDTH,
    assert_identical,
    batches,
    describe,
    make_model,
    snapshot,
    train,
)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=describe)
def test_touched_gives_the_bits_of_full(device, name, options):
    models = make_model(rows=300), make_model(rows=300)
    for model, moments in zip(models, ("touched", "full"), strict=True):
        train(
            model,
            getattr(sw, name)(model.parameters(), moments=moments, **options),
            batches(19, rows=300) * 2,
        )
    assert_identical(*(model.state_dict() for model in models))


def test_touched_holds_and_saves_only_the_rows_seen(device):
    table = nn.Embedding(10_000, 100, sparse=True)
    optimizer = sw.Adam(table.parameters(), moments="touched")
    for seen in range(100, 1000, 100):
        optimizer.zero_grad()
        table(torch.arange(seen - 100, seen)).sum().backward()
        optimizer.step()
        assert optimizer.state[table.weight]["exp_avg"].untyped_storage().nbytes() <= (2 * seen + 2) * 400
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert file.tell() < 1.02 * (2 * seen * 400 + 4 * 10_000)


@pytest.mark.parametrize("beta1", [0.0, 0.9])
def test_rowwise_adam_is_adam_with_each_rows_mean_square(device, beta1):
    weight = nn.Parameter(torch.randn(ROWS, WIDTH))
    optimizer = sw.Adam([weight], lr=0.1, betas=(beta1, 0.9), moments="rowwise")
    expected, mean, square = weight.detach().clone(), 0, 0
    for step in range(1, 6):
        gradient = torch.randn(ROWS, WIDTH)
        weight.grad = gradient.to_sparse(1) if step != 4 else gradient
        optimizer.step()
        mean = beta1 * mean + (1 - beta1) * gradient
        square = 0.9 * square + 0.1 * gradient.square().mean(1, keepdim=True)
        expected -= 0.1 * mean / (1 - beta1**step) / ((square / (1 - 0.9**step)).sqrt() + 1e-8)
    torch.testing.assert_close(weight.detach(), expected)
    assert optimizer.state[weight]["exp_avg_sq"].shape == (ROWS,)
    assert ("exp_avg" in optimizer.state[weight]) == bool(beta1)


def test_rowwise_adagrad_is_fbgemms():
    tbe = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    theirs = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, 8, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.1,
        device=torch.device("cpu"),
    )
    (weight,) = theirs.split_embedding_weights()
    ours = sw.EmbeddingBag.from_pretrained(weight.normal_().clone(), freeze=False, mode="sum")
    optimizer = sw.Adagrad(ours.parameters(), lr=0.1, eps=1e-8, moments="rowwise")
    for ids in batches(10):
        theirs(ids, torch.tensor([0, 2, 6])).sin().sum().backward()
        optimizer.zero_grad()
        ours(ids, torch.tensor([0, 2])).sin().sum().backward()
        optimizer.step()
    torch.testing.assert_close(ours.weight.detach(), weight)


@pytest.mark.parametrize("moments", ["touched", "rowwise"])
def test_a_parameter_whose_first_gradient_is_dense_gets_full_moments(moments):
    model = make_model(sparse=False)
    optimizer = sw.Adam(model.parameters(), moments=moments)
    train(model, optimizer, batches(1))
    model[0].sparse = True
    train(model, optimizer, batches(1))
    assert all(optimizer.state[p]["exp_avg_sq"].shape == p.shape for p in model.parameters())


def test_a_scheduler_that_raises_beta1_without_a_first_moment_is_told_the_remedy():
    model = make_model()
    optimizer = sw.Adam(model.parameters(), betas=(0.0, 0.99), moments="rowwise")
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match="cycle_momentum=False"):
        train(model, optimizer, batches(1))
    assert_identical(snapshot(model, optimizer), before)


def push(dtype, gradient, lr, steps=100):
    table = nn.Embedding.from_pretrained(torch.ones(40, 200, dtype=dtype), freeze=False, sparse=True)
    optimizer = sw.Adam(table.parameters(), lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        table(torch.arange(40)).backward(torch.full((40, 200), gradient, dtype=dtype))
        optimizer.step()
    return 1 - table.weight.detach().float()


def test_a_bfloat16_table_moves_by_steps_far_below_its_spacing(device):
    moved = push(torch.bfloat16, gradient=1.0, lr=1e-4)
    assert moved.mean().item() == pytest.approx(0.01, rel=0.03)
    assert len(moved.unique(dim=0)) == 40  # each row has noise of its own


def test_a_float16_table_survives_a_gradient_whose_square_underflows(device):
    half, single = (push(dtype, gradient=1e-4, lr=1e-3) for dtype in (torch.float16, torch.float32))
    torch.testing.assert_close(half, single, rtol=0, atol=0.01)
    assert half.mean().item() == pytest.approx(single.mean().item(), rel=0.002)


def test_rounding_is_reproducible_and_leaves_torchs_generator_alone(device):
    first, state = push(torch.bfloat16, 1.0, 1e-4, steps=5), torch.get_rng_state()
    assert torch.equal(push(torch.bfloat16, 1.0, 1e-4, steps=5), first)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "options"), [*OPTIMIZERS[:-1], ("Adam", {"betas": (0.0, 0.9)})], ids=describe
)
def test_the_plan_gives_the_bytes_that_training_holds(name, options, dtype):
    plan = sw.plan_memory(
        500, 40, ids_per_step=50, rows_seen=50, dtype=dtype, device="cpu", optimizer=name, **options
    )
    for choice, planned in plan.items():
        table = nn.Embedding(500, 40, sparse=choice != "dense", dtype=dtype)
        optimizer = getattr(sw, name)(table.parameters(), moments=choice.replace("dense", "full"), **options)
        table(torch.arange(50)).sum().backward()
        optimizer.step()
        gradient = table.weight.grad
        parts = (gradient._values(), gradient._indices()) if gradient.is_sparse else (gradient,)
        state = sum(value.nbytes for value in optimizer.state[table.weight].values() if value.dim())
        assert planned[:3] == (table.weight.nbytes, sum(part.nbytes for part in parts), state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": 0}, "rows is 0"),
        ({"width": 1.5}, "whole number"),
        ({"rows_seen": 11}, "more than"),
        ({"optimizer": "Lion"}, "Choose from"),
    ],
)
def test_the_plan_refuses_nonsense(arguments, message):
    with pytest.raises(ValueError, match=message):
        sw.plan_memory(**{"rows": 10, "width": 4, "ids_per_step": 2, **arguments})
