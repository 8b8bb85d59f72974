import pytest
import torch
from torch import nn

import sparsewise as sw
from library_tools import ROWS, WIDTH, assert_identical, batches, make_model, snapshot, train

LARGER = 20


def small_and_large():
    """The same model, but for the rows that the small one has yet to get."""
    small, large = make_model(), make_model(rows=LARGER)
    small.load_state_dict({**large.state_dict(), "0.weight": large[0].weight[:ROWS]})
    return small, large


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("moments", ["full", "touched", "rowwise"])
@pytest.mark.parametrize(
    ("make", "options"), [(sw.AdamW, {}), (sw.Adagrad, {"initial_accumulator_value": 0.5})]
)
def test_a_grown_table_trains_as_if_it_had_always_been_large(device, make, options, moments, in_place):
    small, large = small_and_large()
    optimizers = [make(model.parameters(), moments=moments, **options) for model in (small, large)]
    for model, optimizer in zip((small, large), optimizers, strict=True):
        train(model, optimizer, batches(4))
    old = small[0].weight
    grown = torch.cat([old, large[0].weight[ROWS:]]).detach()
    if in_place:
        old.data = grown
    else:
        small[0].weight = nn.Parameter(grown)
    optimizers[0].resize(old, small[0].weight)
    for model, optimizer in zip((small, large), optimizers, strict=True):
        train(model, optimizer, batches(6, rows=LARGER))
    assert_identical(small.state_dict(), large.state_dict())


@pytest.mark.parametrize("moments", ["full", "touched", "rowwise"])
def test_growing_in_place_without_resize_is_refused(moments):
    model = make_model()
    optimizer = sw.Adam(model.parameters(), moments=moments)
    train(model, optimizer, batches(1))
    model[0].weight.data = torch.zeros(LARGER, WIDTH)
    with pytest.raises(RuntimeError, match=r"optimizer\.resize"):
        train(model, optimizer, [torch.tensor([LARGER - 1])])
    assert not model[0].weight.any()


@pytest.mark.parametrize("shape", [(ROWS - 1, WIDTH), (LARGER, WIDTH + 1), (LARGER,)])
def test_it_refuses_a_smaller_or_wider_table(shape):
    model = make_model()
    optimizer = sw.Adam(model.parameters())
    train(model, optimizer, batches(1))
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match="cannot go from"):
        optimizer.resize(model[0].weight, nn.Parameter(torch.zeros(shape)))
    with pytest.raises(ValueError, match="does not hold"):
        optimizer.resize(nn.Parameter(torch.zeros(shape)), nn.Parameter(torch.zeros(shape)))
    assert_identical(snapshot(model, optimizer), before)


def trained_collection(sizes, moments):
    tables = sw.EmbeddingCollection(sizes, 2)
    nn.init.ones_(tables.weight)
    optimizer = sw.Adam(tables.parameters(), lr=0.1, moments=moments)
    step_collection(tables, optimizer, user=1, item=2)
    return tables, optimizer


def step_collection(tables, optimizer, **ids):
    optimizer.zero_grad()
    found = tables({name: torch.tensor([each]) for name, each in ids.items()})
    (found["user"].square().sum() - 3 * found["item"].sum()).backward()
    optimizer.step()


@pytest.mark.parametrize("moments", ["full", "touched", "rowwise"])
@pytest.mark.parametrize("sizes", [{"user": 9, "item": 4}, {"item": 6, "shop": 2, "user": 5}])
def test_each_table_of_a_grown_collection_keeps_its_state(moments, sizes):
    small, optimizer = trained_collection({"user": 5, "item": 4}, moments)
    always_large, its_optimizer = trained_collection(sizes, moments)
    (grown := sw.EmbeddingCollection(sizes, 2)).load_state_dict(always_large.state_dict())
    optimizer.resize(small.weight, grown.weight)
    for tables, each in (grown, optimizer), (always_large, its_optimizer):
        step_collection(tables, each, user=1, item=2)
        step_collection(tables, each, user=4, item=0)
    assert_identical(snapshot(grown, optimizer)[0], snapshot(always_large, its_optimizer)[0])


@pytest.mark.parametrize(
    ("new", "words"),
    [
        (lambda: nn.Parameter(torch.ones(12, 2)), "which rows of the collection are whose"),
        (lambda: sw.EmbeddingCollection({"user": 3, "item": 9}, 2).weight, "'user' has room for 3"),
    ],
)
def test_a_collection_that_could_be_mixed_up_is_not_resized(new, words):
    tables, optimizer = trained_collection({"user": 5, "item": 4}, "full")
    before = snapshot(tables, optimizer)
    with pytest.raises(ValueError, match=words):
        optimizer.resize(tables.weight, new())
    assert_identical(snapshot(tables, optimizer), before)


def test_the_moments_of_a_collection_in_another_order_are_refused():
    saved = trained_collection({"user": 5, "item": 4}, "full")[1].state_dict()
    with pytest.raises(ValueError, match="in that order"):
        trained_collection({"item": 4, "user": 5}, "full")[1].load_state_dict(saved)


@pytest.mark.parametrize("moments", ["full", "touched", "rowwise"])
@pytest.mark.parametrize(
    ("make", "options"), [(sw.AdamW, {}), (sw.Adagrad, {"initial_accumulator_value": 0.5})]
)
def test_reset_rows_train_as_rows_that_were_never_seen(device, make, options, moments):
    seen, unseen = make_model()[0], make_model()[0]
    for table, ids in (seen, [1, 2, 7]), (unseen, [1]):
        optimizer = make(table.parameters(), moments=moments, **options)
        table(torch.tensor(ids)).square().sum().backward()
        optimizer.step()
        if table is seen:
            optimizer.reset_rows(table.weight, [7, 2, 2, 11])
        table.weight.data[[2, 7]] = 0.5
        optimizer.zero_grad()
        table(torch.arange(ROWS)).square().sum().backward()
        optimizer.step()
    assert_identical(seen.weight, unseen.weight)


def test_reset_rows_refuses_a_bad_id_before_it_resets_any():
    train(model := make_model(), optimizer := sw.Adam(model.parameters()), batches(3, every_row=True))
    before = snapshot(model, optimizer)
    with pytest.raises(IndexError, match="out of range"):
        optimizer.reset_rows(model[0].weight, [1, ROWS])
    assert_identical(snapshot(model, optimizer), before)
