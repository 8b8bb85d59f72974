"""A collection is its separate layers, in one parameter."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparsewise as sw

SIZES = {"user": 7, "item": 1, "a tag": 12}


def layers_of(mode):
    make = nn.Embedding if mode is None else lambda *shape: nn.EmbeddingBag(*shape, mode=mode)
    return nn.ModuleDict({name: make(size, 3) for name, size in SIZES.items()})


def stacked(*shape):
    return torch.stack([torch.randint(size, shape) for size in SIZES.values()], 1)


@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
def test_it_trains_as_separate_dense_layers(device, mode):
    layers = layers_of(mode)
    tables = sw.EmbeddingCollection.from_layers(layers)
    ours, theirs = sw.AdamW(tables.parameters(), lr=0.05), torch.optim.AdamW(layers.parameters(), lr=0.05)
    ours.match_dense(tables)
    for _ in range(6):
        ids = stacked(2, 4) if mode else stacked(2)
        outputs = tables(ids), torch.stack([layer(ids[:, n]) for n, layer in enumerate(layers.values())], 1)
        for output, optimizer in zip(outputs, (ours, theirs), strict=True):
            optimizer.zero_grad()
            output.sin().sum().backward()
            optimizer.step()
    assert tables.weight.grad.is_sparse
    torch.testing.assert_close(
        [tables.table(name) for name in SIZES], [layer.weight for layer in layers.values()]
    )


@pytest.mark.parametrize("mode", [None, "mean"])
@given(
    st.dictionaries(st.sampled_from(list(SIZES)), st.lists(st.integers(0, 3), min_size=1, max_size=4)),
    st.booleans(),
)
def test_a_dict_of_any_tables_and_shapes_gives_a_dict(device, mode, lengths, ragged):
    layers, given_ids, expected = layers_of(mode), {}, {}
    for name, sizes in lengths.items():
        ids = torch.randint(SIZES[name], (len(sizes), sizes[0] + 1), dtype=torch.int32)
        if mode and ragged:
            ids = torch.randint(SIZES[name], (sum(sizes),)), torch.tensor([0, *sizes[:-1]]).cumsum(0)
        given_ids[name], expected[name] = ids, layers[name](*ids) if mode and ragged else layers[name](ids)
    torch.testing.assert_close(sw.EmbeddingCollection.from_layers(layers)(given_ids), expected)


@pytest.mark.parametrize("mode", [None, "sum"])
@pytest.mark.parametrize("bad", [-1, 1])
def test_an_id_outside_its_own_table_raises_and_names_it(backend, mode, bad):
    if backend.NAME == "torch" and torch.get_default_device().type == "cuda":
        pytest.skip("torch asserts on the device")
    tables, ids = sw.EmbeddingCollection(SIZES, 3, mode), torch.tensor([[0, bad, 0]])
    for wrong in ids[..., None] if mode else ids, {"user": ids[:, :1], "item": ids}:
        with pytest.raises(IndexError, match=f"'item': id {bad} is out of range for a table of 1 rows"):
            tables(wrong)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 4]])
def test_a_bag_cannot_reach_into_another_tables_ids(offsets):
    ids = torch.zeros(3, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="offsets"):
        sw.EmbeddingCollection(SIZES, 3, "sum")(
            {"item": ids[None], "user": (ids, torch.tensor(offsets)), "a tag": ids[None]}
        )


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda: sw.EmbeddingCollection({}, 3), ValueError, "name and rows"),
        (lambda: sw.EmbeddingCollection({"a": 0}, 3), ValueError, "name and rows"),
        (lambda: sw.EmbeddingCollection(SIZES, 3, "avg"), ValueError, "Unknown mode"),
        (lambda: sw.EmbeddingCollection(SIZES, 3)(torch.zeros(4, 2).long()), ValueError, r"\[batch, 3\]"),
        (lambda: sw.EmbeddingCollection(SIZES, 3)(torch.zeros(4, 3)), TypeError, "ids.long"),
        (
            lambda: sw.EmbeddingCollection(SIZES, 3)({"usr": torch.zeros(1).long()}),
            KeyError,
            "'user', 'item'",
        ),
        (
            lambda: sw.EmbeddingCollection(SIZES, 3, "sum")({"user": torch.zeros(1).long()}),
            ValueError,
            "offsets",
        ),
        (lambda: sw.EmbeddingCollection.from_layers({"a": nn.Embedding(2, 3, 0)}), ValueError, "padding_idx"),
        (
            lambda: sw.EmbeddingCollection.from_layers({"a": nn.Embedding(2, 3), "b": nn.Embedding(2, 4)}),
            ValueError,
            "one width",
        ),
        (
            lambda: sw.EmbeddingCollection.from_layers(dict.fromkeys("ab", nn.Embedding(2, 3))),
            ValueError,
            "their own",
        ),
    ],
)
def test_mistakes_are_named(use, error, words):
    with pytest.raises(error, match=words):
        use()


def test_it_is_saved_copied_and_made_on_the_meta_device_as_a_layer_is():
    tables, ids = sw.EmbeddingCollection(SIZES, 3), stacked(5)
    loaded = sw.EmbeddingCollection(SIZES, 3, device="meta")
    loaded.load_state_dict(tables.state_dict(), assign=True)
    assert torch.equal(loaded(ids), tables(ids)) and torch.equal(copy.deepcopy(tables)(ids), tables(ids))
    assert sw.split_parameters(tables) == ([tables.weight], [])
