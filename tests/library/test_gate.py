"""Tensors that the kernels cannot take get what torch's own layer gives, and never kill the process."""

import functools

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sparsewise as sw

IDS = torch.tensor([[1, 2, 1], [0, 7, 2]])
LAYERS = {
    "rows": lambda home: home.Embedding(9, 4, padding_idx=0),
    "sums": lambda home: home.EmbeddingBag(9, 4, mode="sum"),
    "means": lambda home: home.EmbeddingBag(9, 4, mode="mean", padding_idx=0),
}


def gradient_after(use):
    def run(layer):
        use(layer(IDS))
        return layer.weight.grad.to_dense()

    return run


def call_with(layer, weight, ids=IDS):
    return torch.func.functional_call(layer, {"weight": weight}, ids)


def tangent(layer):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(layer.weight.detach(), torch.arange(36.0).view(9, 4))
        return forward_ad.unpack_dual(call_with(layer, dual)).tangent


def batched_gradients(layer):
    output = layer(IDS).reshape(-1)[:3]
    return torch.autograd.grad(output, layer.weight, torch.eye(3), is_grads_batched=True)[0]


def shape_without_memory(layer):
    with FakeTensorMode() as mode:
        return call_with(layer, torch.empty(9, 4), mode.from_tensor(IDS)).shape


def wrapped_gradient(layer):
    output = layer(IDS)
    upstream = TwoTensor(output.detach(), 2 * output.detach())
    return torch.autograd.grad(output, layer.weight, upstream)[0].b


def with_rounded_saved_tensors(layer):
    """The ids survive bfloat16. Their positions in the batch would not."""
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.dtype, tensor.bfloat16()),
        lambda packed: packed[1].to(packed[0]),
    ):
        output = layer(IDS.view(1, 6).repeat(1, 64).view(3, 128))
    output.backward((torch.arange(output.numel()) % 7.0).view(output.shape))
    return layer.weight.grad.to_dense()


def twice_through_one_graph(layer):
    loss = layer(IDS).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return layer.weight.grad.to_dense()


USES = {
    "rounded saved tensors": with_rounded_saved_tensors,
    "a graph that is kept": twice_through_one_graph,
    "a zero gradient with no memory": gradient_after(lambda rows: rows.sgn().sum().backward()),
    "a lazily negated gradient": gradient_after(lambda rows: rows.backward(torch._neg_view(rows.detach()))),
    "a wrapped gradient": wrapped_gradient,
    "batched gradients": batched_gradients,
    "a tangent": tangent,
    "a lazily negated weight": lambda layer: call_with(layer, torch._neg_view(layer.weight.detach())),
    "a weight of zeros with no memory": lambda layer: call_with(layer, torch._efficientzerotensor(9, 4)) + 0,
    "a wrapped weight": lambda layer: call_with(layer, TwoTensor(torch.ones(9, 4), layer.weight.detach())).b,
    "lazily negated ids": lambda layer: layer(torch._neg_view(-IDS)),
    "wrapped ids": lambda layer: layer(TwoTensor(IDS, IDS + 1)).b,
    "make_fx": lambda layer: make_fx(layer)(IDS)(IDS + 1),
    "torch.fx": lambda layer: torch.fx.symbolic_trace(nn.Sequential(layer))(IDS),
    "functionalize": lambda layer: torch.func.functionalize(layer)(IDS),
    "a Jacobian": lambda layer: torch.func.jacrev(functools.partial(call_with, layer))(layer.weight.detach()),
    "fake tensors": shape_without_memory,
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("use", USES)
@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore::DeprecationWarning")
def test_it_gives_what_dense_torch_gives(use, layer):
    ours, dense = LAYERS[layer](sw), LAYERS[layer](nn)
    dense.load_state_dict(ours.state_dict())
    try:
        expected = USES[use](dense)
    except NotImplementedError:
        with pytest.raises(NotImplementedError):
            USES[use](ours)
    else:
        torch.testing.assert_close(USES[use](ours), expected)


@pytest.mark.parametrize("start", [0, 8])
def test_a_weight_whose_memory_was_freed_raises_as_in_torch(start):
    layer, flat = sw.Embedding(9, 4), torch.ones(44)
    layer.weight.data = flat[start : start + 36].view(9, 4)
    flat.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        layer(IDS)


def test_a_checkpoint_may_be_recomputed_on_the_other_side_of_the_gate():
    ours, dense = sw.Embedding(9, 4), nn.Embedding(9, 4)
    dense.load_state_dict(ours.state_dict())
    for layer in ours, dense:
        with FlopCounterMode(display=False):
            output = checkpoint(nn.Sequential(layer, nn.GELU()), IDS, use_reentrant=False)
        output.sum().backward()
    torch.testing.assert_close(ours.weight.grad.to_dense(), dense.weight.grad)


def test_scaling_by_frequency_leaves_an_infinite_row_as_it_is():
    found = []
    for home in sw, nn:
        weight = torch.tensor([[-torch.inf], [1.0]])
        layer = home.Embedding.from_pretrained(weight, freeze=False, scale_grad_by_freq=True)
        (output := layer(IDS % 2)).sum().backward()
        found.append((output, layer.weight.grad.to_dense()))
    torch.testing.assert_close(*found)


def test_a_lookup_in_looked_up_rows_sends_a_sparse_gradient_upstream():
    ours, dense = sw.Embedding(9, 4), nn.Embedding(9, 4)
    for layer in ours, dense:
        F.embedding(IDS % 2, layer(IDS[1]), sparse=layer.sparse).sum().backward()
    torch.testing.assert_close(ours.weight.grad.to_dense(), dense.weight.grad)


def test_a_distributed_tensor_as_the_weight(ranks):
    def look_up(rank, home):
        torch.manual_seed(0)
        layer, mesh = home(9, 4), init_device_mesh("cpu", (2,))
        layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [Shard(1)]))
        (rows := layer(distribute_tensor(IDS, mesh, [Replicate()]))).sum().backward()
        return rows.full_tensor().detach(), layer.weight.grad.full_tensor()

    torch.testing.assert_close(*(ranks.run(look_up, home, count=2) for home in (sw.Embedding, nn.Embedding)))


@pytest.mark.parametrize(("key", "value"), [("count", 3), ("note", None), ("momentum_buffer", None)])
@pytest.mark.parametrize("matched", [False, True])
def test_the_state_may_hold_numbers_and_none(key, value, matched):
    ours, dense = sw.Embedding(9, 4), nn.Embedding(9, 4)
    dense.load_state_dict(ours.state_dict())
    for layer, home in (ours, sw), (dense, torch.optim):
        optimizer = home.SGD(layer.parameters(), lr=0.1, momentum=0.9)
        if matched and home is sw:
            optimizer.match_dense(layer)
        for _ in range(3):
            optimizer.zero_grad()
            layer(torch.arange(9)).square().sum().backward()
            optimizer.step()
            optimizer.state[layer.weight][key] = value
        optimizer.load_state_dict(optimizer.state_dict())
        assert optimizer.state[layer.weight].get(key) == value
    torch.testing.assert_close(ours.weight, dense.weight)


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag, sw.Embedding, sw.EmbeddingBag])
def test_jagged_ids_after_sparsify_train_as_on_dense_torch(layer):
    ours, dense = layer(9, 4), getattr(nn, layer.__name__)(9, 4)
    dense.load_state_dict(ours.state_dict())
    sw.sparsify(ours)
    for each, home in (ours, sw), (dense, torch.optim):
        optimizer = home.AdamW(each.parameters(), lr=0.1)
        if home is sw:
            optimizer.match_dense(each)
        for step in range(4):
            ids = torch.nested.nested_tensor([IDS[0] + step, IDS[1, :1]], layout=torch.jagged)
            optimizer.zero_grad()
            rows = each(ids)
            (rows.values() if rows.is_nested else rows).square().sum().backward()
            optimizer.step()
    assert ours.weight.grad.is_sparse
    torch.testing.assert_close(ours.weight, dense.weight, rtol=1e-4, atol=1e-4)
