"""sw.Embedding, sw.EmbeddingBag and sw.rows against torch's dense lookups."""

import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import sparsewise as sw

ROWS = 9
ids_lists = st.lists(st.integers(0, ROWS - 1), max_size=24)
id_dtypes = st.sampled_from([torch.int64, torch.int32])
paddings = st.sampled_from([None, 0, 3, -1])


def twins(name, width=3, **options):
    theirs = getattr(nn, name)(ROWS, width, **options)
    return getattr(sw, name).from_pretrained(theirs.weight.detach().clone(), freeze=False, **options), theirs


def assert_same_lookup(ours, theirs, *inputs):
    outputs = ours(*inputs), theirs(*inputs)
    torch.testing.assert_close(*outputs)
    upstream = torch.randn(*outputs[0].shape, 2)[..., 0]
    learned = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    (gradient, *others), expected = (
        torch.autograd.grad(output, [layer.weight, *learned], upstream)
        for output, layer in zip(outputs, (ours, theirs), strict=True)
    )
    torch.testing.assert_close((gradient.to_dense(), *others), expected)
    assert gradient._indices()[0].tolist() == sorted(set(gradient._indices()[0].tolist()))


@given(ids_lists, id_dtypes, paddings, st.sampled_from([None, 0.5]), st.integers(1, 19), st.booleans())
def test_embedding(device, ids, dtype, padding, max_norm, width, strided):
    ids = torch.tensor(ids, dtype=dtype)
    ids = torch.stack([ids, ids.flip(0)]).T if strided else ids
    if device == "cuda" and not ids.numel():  # the oracle's max_norm would launch an empty grid, and fail
        assert sw.Embedding(ROWS, width, max_norm=max_norm)(ids).shape == (*ids.shape, width)
        max_norm = None
    assert_same_lookup(*twins("Embedding", width, padding_idx=padding, max_norm=max_norm), ids)


@pytest.mark.parametrize(
    ("mode", "weights"), [("sum", None), ("mean", None), ("max", None), ("sum", "fixed"), ("sum", "learned")]
)
@given(
    st.lists(st.lists(st.integers(0, ROWS - 1), max_size=5), min_size=1, max_size=6),
    id_dtypes,
    paddings,
    st.booleans(),
)
def test_bags_by_offsets(device, mode, weights, bags, dtype, padding, last_offset):
    ids = torch.tensor([id_ for bag in bags for id_ in bag], dtype=dtype)
    offsets = torch.tensor([0, *map(len, bags)]).cumsum(0).to(dtype)[: None if last_offset else -1]
    scales = weights and torch.randn(len(ids), requires_grad=weights == "learned")
    layers = twins("EmbeddingBag", mode=mode, padding_idx=padding, include_last_offset=last_offset)
    assert_same_lookup(*layers, ids, offsets, scales)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, 2])
def test_bags_of_one_size(device, mode, padding):
    assert_same_lookup(*twins("EmbeddingBag", mode=mode, padding_idx=padding), torch.randint(ROWS, (4, 7)).T)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 9]])
def test_bad_offsets_are_refused(offsets):
    with pytest.raises(RuntimeError, match="offsets"):
        sw.EmbeddingBag(ROWS, 3)(torch.tensor([1, 2, 3]), torch.tensor(offsets))


def test_a_large_batch_of_bags_stores_one_row_per_distinct_id(device):
    bags = sw.EmbeddingBag(1000, 8)
    bags(torch.randint(1000, (2000, 51))).sum().backward()
    assert bags.weight.grad._nnz() == 1000


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_they_are_torchs_layers_but_sparse_by_default(name):
    layers = []
    for home in (sw, nn):
        torch.manual_seed(0)
        layers.append(getattr(home, name)(ROWS, 3, padding_idx=1))
    ours, theirs = layers
    assert isinstance(ours, type(theirs)) and ours.sparse and torch.equal(ours.weight, theirs.weight)
    dense = getattr(sw, name)(ROWS, 3, sparse=False)
    dense(torch.tensor([[1, 2]])).sum().backward()
    assert not dense.weight.grad.is_sparse
    assert getattr(sw, name)(10**6, 64, device="meta").weight.is_meta


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [3, 20_000])
def test_an_output_can_be_changed_in_place(device, dtype, count):
    table, ids = sw.Embedding(count, 64, dtype=dtype), torch.arange(count)
    table(ids).mul_(2).sum().backward()
    assert (table.weight.grad._values() == 2).all()


def recomputed(layer, ids):
    return checkpoint(layer, ids, use_reentrant=False)


def recomputed_reentrantly(layer, ids):
    return checkpoint(lambda gain: layer(ids) * gain, torch.ones((), requires_grad=True), use_reentrant=True)


def offloaded(layer, ids):
    with save_on_cpu():
        return layer(ids)


def kept_for_a_second_pass(layer, ids):
    output = layer(ids)
    torch.autograd.grad(output.sum(), layer.weight, retain_graph=True)
    return output


@pytest.mark.parametrize("look_up", [recomputed, recomputed_reentrantly, offloaded, kept_for_a_second_pass])
@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_what_the_lookup_saves_survives_autograds_tools(device, name, look_up):
    (ours, theirs), ids = twins(name, padding_idx=2), torch.randint(ROWS, (6, 4))
    look_up(ours, ids).sin().sum().backward()
    theirs(ids).sin().sum().backward()
    torch.testing.assert_close(ours.weight.grad.to_dense(), theirs.weight.grad)


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_the_fused_kernels_take_saved_tensors_back_in_any_layout(name):
    (ours, theirs), ids = twins(name), torch.randint(ROWS, (6, 4))
    with saved_tensors_hooks(lambda saved: torch.stack([saved, saved], -1), lambda packed: packed[..., 0]):
        output = ours(ids)
    (output.sin().sum() + theirs(ids).sin().sum()).backward()
    torch.testing.assert_close(ours.weight.grad.to_dense(), theirs.weight.grad)


@pytest.mark.parametrize("layer", [sw.Embedding, sw.EmbeddingBag])
def test_a_loss_that_is_kept_holds_nothing_of_its_batch(layer):
    output = layer(ROWS, 3)(torch.randint(ROWS, (6, 4)))
    node = output.grad_fn
    saved = [
        weakref.ref(each.untyped_storage())
        for each in (*node.saved_tensors, *node.groups)
        if each is not None
    ]
    assert len(saved) > 1 and all(storage() is not None for storage in saved)
    output.sum().backward()
    assert all(storage() is None for storage in saved)
    assert not any(isinstance(value, torch.Tensor | np.ndarray) for value in tree_leaves(vars(node)))


def test_a_gradient_can_be_differentiated_again(device):
    results = []
    for layer in twins("Embedding"):
        (gradient,) = torch.autograd.grad(
            layer(torch.tensor([1, 4, 1])).pow(3).sum(), layer.weight, create_graph=True
        )
        gradient.to_dense().square().sum().backward()
        results.append(layer.weight.grad.to_dense())
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "index", [slice(2, 7, 2), slice(None), slice(5, 5), 3, [4, 0, 4], [], [[1, 2], [2, 3]]]
)
@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 3), (ROWS, 2, 3)])
def test_rows_is_indexing_with_a_sparse_gradient(device, index, shape):
    parameter = nn.Parameter(torch.randn(shape))
    plain = torch.tensor(index, dtype=torch.int64) if isinstance(index, list) else index
    outputs = sw.rows(parameter, index), parameter[plain]
    ours, theirs = (torch.autograd.grad(output.sin().sum(), parameter)[0] for output in outputs)
    assert ours.is_sparse
    torch.testing.assert_close((outputs[0], ours.to_dense()), (outputs[1], theirs))


def test_rows_refuses_a_mask():
    with pytest.raises(TypeError, match="nonzero"):
        sw.rows(torch.zeros(2, 2), torch.tensor([True, False]))


def test_split_parameters_and_sparsify_leave_tied_tables_dense():
    model = nn.ModuleDict(
        {"free": nn.Embedding(5, 2), "tied": nn.Embedding(5, 2), "head": nn.Linear(2, 5, bias=False)}
    )
    model["head"].weight = model["tied"].weight
    changed = sw.sparsify(model)
    assert changed == ["free"] and "tied to a Linear" in changed.skipped["tied"]
    assert (model["free"].sparse, model["tied"].sparse) == (True, False)
    model["tied"].sparse = True
    (sparse,), (dense,) = sw.split_parameters(model)
    assert sparse is model["free"].weight and dense is model["tied"].weight
