"""Gradients that stock torch gets silently wrong, and the hook that mends them."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn

import sparsewise as sw
from library_tools import batches, loss_of, make_model

OPTIMIZERS = {"ours": sw.SGD, "combined": lambda params, lr: sw.combine(torch.optim.SGD(params, lr))}
with_each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
with_each_layer = pytest.mark.parametrize("layer", [nn.Embedding, sw.Embedding], ids=["torch", "ours"])


def zeros(layer, rows=8, dtype=torch.float32):
    return layer.from_pretrained(torch.zeros(rows, 1, dtype=dtype), freeze=False, sparse=True)


@with_each_optimizer
@with_each_layer
def test_summed_tables_are_unscaled_once(device, make, layer):
    first, second, ids = zeros(layer), zeros(layer), torch.tensor([0, 1])
    optimizer = make([first.weight, second.weight], lr=1.0)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    scaler.scale((3 * (first(ids) + second(ids))).sum()).backward()
    scaler.step(optimizer)
    assert first.weight[:2].tolist() == second.weight[:2].tolist() == [[-3], [-3]]


def test_rows_of_a_sum_of_parameters_gives_each_its_own_gradient(device):
    first, second = nn.Parameter(torch.zeros(4, 1)), nn.Parameter(torch.zeros(4, 1))
    optimizer = sw.SGD([first, second], lr=1.0)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    scaler.scale(3 * sw.rows(first + second, [2]).sum()).backward()
    scaler.step(optimizer)
    assert first[2].item() == second[2].item() == -3


@with_each_optimizer
@with_each_layer
def test_refilling_the_ids_after_backward_moves_the_rows_that_were_read(device, make, layer):
    table, ids = zeros(layer), torch.tensor([0, 1])
    optimizer = make(table.parameters(), lr=1.0)
    table(ids).sum().backward()
    ids.copy_(torch.tensor([4, 5]))
    optimizer.step()
    assert table.weight.nonzero()[:, 0].tolist() == [0, 1]


@with_each_optimizer
@with_each_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_accumulation_keeps_the_exact_sum_in_one_row_per_id(device, make, layer, dtype):
    table, ids = zeros(layer, dtype=dtype), torch.randint(8, (50, 7))
    optimizer = make(table.parameters(), lr=1.0)
    for micro_batch in ids:
        table(micro_batch).sum().backward()
        assert table.weight.grad._nnz() <= 8
    optimizer.step()
    assert (-table.weight[:, 0]).tolist() == ids.flatten().bincount(minlength=8).tolist()


def test_asking_for_a_float16_gradient_leaves_the_accumulated_one():
    table, ids = zeros(sw.Embedding, dtype=torch.float16), torch.tensor([1])
    optimizer = sw.SGD(table.parameters(), lr=1.0)
    table(ids).sum().backward()
    (asked,) = torch.autograd.grad(5 * table(ids).sum(), table.weight)
    optimizer.step()
    assert (asked._values().item(), table.weight[1].item()) == (5, -1)


@pytest.mark.parametrize("joins", ["unfrozen", "added", "resized"])
def test_parameters_that_join_later_are_guarded(joins):
    table, old = zeros(nn.Embedding), nn.Parameter(torch.zeros(4, 1))
    table.requires_grad_(joins != "unfrozen")
    optimizer = sw.SGD([table.weight if joins == "unfrozen" else old])
    if joins == "unfrozen":
        assert not table.weight.requires_grad
        table.requires_grad_(True)
    elif joins == "added":
        optimizer.add_param_group({"params": table.parameters()})
    else:
        optimizer.resize(old, table.weight)
    table(torch.tensor([1, 1, 1])).sum().backward()
    assert table.weight.grad._nnz() == 1


def test_the_hook_goes_with_the_last_optimizer():
    table, stored = zeros(nn.Embedding), []
    optimizers = [sw.SGD(table.parameters()), sw.Adam(table.parameters())]
    while optimizers:
        optimizers.pop()
        gc.collect()
        table.zero_grad()
        table(torch.tensor([1, 1, 1])).sum().backward()
        stored.append(table.weight.grad._nnz())
    assert stored == [1, 3]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_guarded_model_can_be_copied(duplicate):
    model, (ids,) = make_model(), batches(1)
    optimizer = sw.Adam(model.parameters())
    loss_of(model, ids).backward()
    optimizer.step()
    assert torch.equal(duplicate(model)(ids), model(ids))


def test_coalesce_grads_needs_no_optimizer(device):
    first, second, ids = zeros(nn.Embedding), zeros(nn.Embedding), torch.tensor([3, 1, 3])
    (2 * (first(ids) + second(ids))).sum().backward()
    sw.coalesce_grads_([first.weight, second.weight, nn.Parameter(torch.zeros(1))])
    first.weight.grad._values().zero_()
    assert second.weight.grad.indices().tolist() == [[1, 3]]
    assert second.weight.grad.values().tolist() == [[2], [4]]


@with_each_layer
@pytest.mark.parametrize("set_to_none", [True, False])
def test_large_gradients_accumulate_clip_and_unscale(layer, set_to_none):
    ours = layer(20_000, 64, sparse=True)
    theirs = nn.Embedding.from_pretrained(ours.weight.detach().clone(), freeze=False)
    steps = torch.randint(20_000, (3, 3, 8_000))
    for table, home in ((ours, sw), (theirs, torch.optim)):
        optimizer, scaler = home.SGD(table.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
        for micro_batches in steps:
            optimizer.zero_grad(set_to_none)
            for ids in micro_batches:
                scaler.scale(table(ids).sin().sum() + table(ids.flip(0)).square().sum()).backward()
            scaler.unscale_(optimizer)
            sw.clip_grad_value_(table.parameters(), 2.0)
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(ours.weight, theirs.weight)


@with_each_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_micro_batches_add_up_with_one_stored_row_for_each_id(layer, dtype):
    table, expected = zeros(layer, 300, dtype), torch.zeros(300)
    optimizer = sw.SGD(table.parameters(), lr=1.0)
    for number, ids in enumerate(torch.randint(300, (80, 4))):
        table(ids).sum().backward()
        expected += torch.bincount(ids, minlength=300)
        if number % 25 == 24:  # as when a user clips or rescales on the way
            table.weight.grad = table.weight.grad.clone() if number % 2 else table.weight.grad.mul_(1)
    assert table.weight.grad._nnz() == expected.count_nonzero()
    optimizer.step()
    assert torch.equal(table.weight.detach().float()[:, 0], -expected)


def keep_the_gradient(table, optimizer):
    kept = table.weight.grad
    optimizer.zero_grad(set_to_none=False)
    for row in (*range(8), 1):
        table(torch.tensor([row, row])).sum().backward()
    sw.clip_grad_value_(table.weight, 100.0)
    kept.div_(4)


def freeze_for_one_pass(table, optimizer):
    loss = table(torch.tensor([2])).sum()
    table.requires_grad_(False)
    loss.backward()
    table.requires_grad_(True)


def halve_on_the_way_in(table, optimizer):
    for _ in range(3):
        loss = table(torch.tensor([1])).sum()
        node = torch.autograd.graph.get_gradient_edge(table.weight).node
        with node.register_prehook(lambda arriving: (arriving[0] * 0.5,)):
            loss.backward()


@with_each_layer
@pytest.mark.parametrize("action", [keep_the_gradient, freeze_for_one_pass, halve_on_the_way_in])
def test_in_the_middle_of_accumulating(layer, action):
    ours, dense = zeros(layer), nn.Embedding.from_pretrained(torch.zeros(8, 1), freeze=False)
    for table, home in (ours, sw), (dense, torch.optim):
        optimizer = home.SGD(table.parameters())
        for row in 0, 1:
            table(torch.tensor([row])).sum().backward()
        action(table, optimizer)
    assert torch.equal(ours.weight.grad.to_dense(), dense.weight.grad)


def test_a_16_bit_table_steps_in_inference_mode():
    table = zeros(sw.Embedding, dtype=torch.bfloat16)
    optimizer = sw.SGD(table.parameters(), lr=1.0)
    table(torch.tensor([1])).sum().backward()
    with torch.inference_mode():
        optimizer.step()
    assert table.weight[:3].flatten().tolist() == [0, -1, 0]
