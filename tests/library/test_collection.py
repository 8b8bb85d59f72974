"""A collection is its separate layers, in one parameter."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from safetensors import torch as safetensors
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


@pytest.mark.parametrize("offsets", [[1, 2], [0, 4], [0, 2, 1], [0, -1], []], ids=str)
@pytest.mark.parametrize("order", [["item", "user", "a tag"], ["item", "user"]], ids=["middle", "last"])
def test_a_bag_cannot_reach_into_another_tables_ids(backend, order, offsets):
    if backend.NAME == "torch" and torch.get_default_device().type == "cuda":
        pytest.skip("torch asserts on the device")
    tables, ids = sw.EmbeddingCollection(SIZES, 3, "sum"), torch.zeros(3, dtype=torch.int64)
    named = dict.fromkeys(order, ids[None]) | {"user": (ids, torch.tensor(offsets).long())}
    with pytest.raises(RuntimeError, match="'user': its offsets must start at 0 and rise, within its 3 ids"):
        tables(named)
    with pytest.raises(RuntimeError, match="within its 0 ids"):
        tables({"user": (ids[:0], torch.tensor([0, 1]))})


def jagged(values, lengths):
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, *lengths]).cumsum(0))


@pytest.mark.parametrize("learned", [False, True])
def test_bags_take_weights_and_jagged_ids(device, learned):
    layers, ids = layers_of("sum"), stacked(2, 4)
    tables, weights = sw.EmbeddingCollection.from_layers(layers), torch.rand(2, 3, 4, requires_grad=learned)
    tags, tag_weights = jagged(ids[0, 2], [1, 0, 3]), weights[0, 2]
    named = {"a tag": tags, "item": ids[:, 1], "user": (ids[0, 0], torch.tensor([0, 3]))}
    named_weights = {
        "user": weights[1, 0],
        "a tag": torch.nested.nested_tensor_from_jagged(tag_weights, tags.offsets()),
    }
    found = [*tables(ids, weights).unbind(1), *tables(named, per_sample_weights=named_weights).values()]
    expected = [layer(ids[:, n], None, weights[:, n]) for n, layer in enumerate(layers.values())]
    expected.append(layers["a tag"](tags.values(), tags.offsets()[:-1], tag_weights))
    expected += [layers["item"](ids[:, 1]), layers["user"](*named["user"], weights[1, 0])]
    torch.testing.assert_close(found, expected)
    gradients = [
        torch.autograd.grad(
            torch.cat(each).sin().sum(), [*model.parameters(), *[weights] * learned], None, True
        )
        for each, model in ((found, tables), (expected, layers))
    ]
    torch.testing.assert_close(gradients[0][0].to_dense(), torch.cat(gradients[1][:3]))
    torch.testing.assert_close(gradients[0][1:], gradients[1][3:])


@pytest.mark.parametrize("mode", [None, "mean"])
def test_jagged_ids_with_gaps_and_a_single_id(mode):
    layers, padded, lengths = layers_of(mode), torch.randint(7, (3, 4)), torch.tensor([2, 1, 3])
    tables, ids = (
        sw.EmbeddingCollection.from_layers(layers),
        torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged),
    )
    expected = [layers["user"](row[None])[0] for row in ids.unbind()]
    torch.testing.assert_close(list(tables({"user": ids})["user"].unbind()), expected)
    if mode is None:
        assert torch.equal(tables({"user": torch.tensor(3)})["user"], layers["user"].weight[3])


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda: sw.EmbeddingCollection({}, 3), ValueError, "name and rows"),
        (lambda: sw.EmbeddingCollection({"a": 0}, 3), ValueError, "name and rows"),
        (
            lambda: sw.EmbeddingCollection(SIZES, dict.fromkeys(SIZES, 3)),
            TypeError,
            "one collection for each",
        ),
        (
            lambda: sw.EmbeddingCollection(SIZES, 3, "max")(stacked(2, 2), torch.ones(2, 3, 2)),
            ValueError,
            "'sum'",
        ),
        (
            lambda: sw.EmbeddingCollection(SIZES, 3, "sum")(stacked(2, 4), torch.ones(3, 2, 4)),
            ValueError,
            "shape",
        ),
        (lambda: sw.EmbeddingCollection(SIZES, 3, "sum")({}, {"user": torch.ones(1)}), KeyError, "no ids"),
        (lambda: sw.EmbeddingCollection(SIZES, 3)({"user": [1, 2, 3]}), TypeError, "as a tensor"),
        (
            lambda: setattr(sw.EmbeddingCollection(SIZES, 3), "weight", nn.Parameter(torch.ones(25, 3))),
            ValueError,
            "build a larger",
        ),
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


ROUTES = {
    "as it is": lambda saved: saved,
    "safetensors": lambda saved: safetensors.load(safetensors.save(saved)),
    "cast": lambda saved: {key: value.bfloat16() for key, value in saved.items()},
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "other", [{"item": 20, "usér": 30}, {"usér": 20, "item": 30}, {"usér": 30, "shop": 20}], ids=str
)
def test_a_checkpoint_of_other_tables_is_refused_before_any_row_changes(route, other):
    saved = ROUTES[route](nn.Sequential(sw.EmbeddingCollection({"usér": 30, "item": 20}, 2)).state_dict())
    wrong, right = (
        nn.Sequential(sw.EmbeddingCollection(each, 2)) for each in (other, {"usér": 30, "item": 20})
    )
    before = wrong[0].weight.detach().clone()
    with pytest.raises(ValueError, match=r"holds the tables {'usér': 30, 'item': 20}"):
        wrong.load_state_dict(saved, strict=False)
    assert torch.equal(wrong[0].weight, before)
    right.load_state_dict(saved)
    assert torch.equal(right[0].weight, saved["0.weight"].float())


def test_a_checkpoint_without_names_loads():
    tables, rows = sw.EmbeddingCollection(SIZES, 3), torch.randn(20, 3)
    tables.load_state_dict({"weight": rows})
    assert torch.equal(tables.table("item"), rows[7:8])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "use", [lambda tables: tables(stacked(2) * 0), nn.Module.double, sw.plain], ids=["call", "move", "plain"]
)
def test_other_tables_that_were_loaded_in_place_are_refused_at_their_first_use(use, tmp_path):
    saved = sw.EmbeddingCollection(SIZES, 3)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    right, wrong = (sw.EmbeddingCollection(each, 3) for each in (SIZES, dict(reversed(SIZES.items()))))
    for tables in right, wrong:
        dcp.load(tables.state_dict(), checkpoint_id=tmp_path)
    use(right)
    assert torch.equal(right.weight.float(), saved.weight)
    with pytest.raises(ValueError, match=r"holds the tables {'user': 7"):
        use(wrong)


def test_names_that_a_loader_left_blank_are_saved_right():
    tables = sw.EmbeddingCollection(SIZES, 3)
    expected = tables.get_extra_state().clone()
    tables._extra_state = torch.zeros_like(expected)  # as transformers fills a missing key
    assert torch.equal(tables.state_dict()["_extra_state"], expected)


def test_the_names_survive_noise():
    noisy = {
        key: each + torch.randn_like(each)
        for key, each in sw.EmbeddingCollection(SIZES, 3).state_dict().items()
    }
    sw.EmbeddingCollection(SIZES, 3).load_state_dict(noisy)
    with pytest.raises(ValueError, match="holds the tables"):
        sw.EmbeddingCollection(dict(reversed(SIZES.items())), 3).load_state_dict(noisy)


def test_what_a_captured_lookup_reads_stays_in_place():
    tables = sw.EmbeddingCollection(SIZES, 3)
    spans = tables._spans
    tables.to(tables.weight.device).load_state_dict(tables.state_dict())
    tables.get_extra_state().mul_(1)
    tables(stacked(2))
    assert tables._spans is spans


def test_a_functional_call_with_other_tables_is_refused():
    tables, other = (sw.EmbeddingCollection(each, 3) for each in (SIZES, dict(reversed(SIZES.items()))))
    ids = stacked(2) * 0
    assert torch.equal(torch.func.functional_call(tables, tables.state_dict(), ids), tables(ids))
    with pytest.raises(ValueError, match="holds the tables"):
        torch.func.functional_call(tables, other.state_dict(), ids)


@pytest.mark.parametrize("keep", [0.0, 0.999])
def test_a_state_dict_can_be_averaged_in_place(keep):
    average, tables, ids = sw.EmbeddingCollection(SIZES, 3), sw.EmbeddingCollection(SIZES, 3), stacked(2)
    expected = keep * average(ids) + (1 - keep) * tables(ids)
    for mean, value in zip(average.state_dict().values(), tables.state_dict().values(), strict=True):
        mean.mul_(keep).add_(value, alpha=1 - keep)
    torch.testing.assert_close(average(ids), expected)
    assert torch.equal(average.get_extra_state(), tables.get_extra_state())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_without_names_loads_with_a_lenient_planner(tmp_path):
    model, rows = nn.Sequential(sw.EmbeddingCollection(SIZES, 3)), torch.randn(20, 3)
    dcp.save({"model": {"0.weight": rows}}, checkpoint_id=tmp_path)
    dcp.load(
        {"model": model}, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
    )
    assert torch.equal(model[0].table("item"), rows[7:8])


def assigned(tables):
    tables.load_state_dict({"weight": torch.ones(20, 3)}, assign=True)
    return tables


@pytest.mark.parametrize("swapping", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda tables: pickle.loads(pickle.dumps(tables)),
        nn.Module.double,
        lambda tables: tables.to("meta").to_empty(device="cpu"),
        assigned,
    ],
)
def test_the_parameter_keeps_the_tables_sizes(change, swapping):
    torch.__future__.set_swap_module_params_on_conversion(swapping)
    try:
        tables = change(sw.EmbeddingCollection(SIZES, 3))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert list(tables.weight.table_sizes.items()) == list(SIZES.items())
