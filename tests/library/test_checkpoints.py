import copy
import io
import pickle

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import sparsewise as sw
from library_tools import (
    OPTIMIZERS,
    assert_identical,
    assert_same_weights,
    batches,
    describe,
    make_model,
    snapshot,
    train,
)


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


CHOICES = [
    *OPTIMIZERS,
    ("Adam", {"moments": "touched"}),
    ("Adam", {"moments": "rowwise"}),
    ("AdamW", {"moments": "rowwise", "betas": (0.0, 0.9)}),
    ("Adagrad", {"moments": "rowwise", "max_grad_norm": 0.1}),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "options"), CHOICES, ids=describe)
def test_a_resumed_run_is_bit_identical(device, name, options, dtype):
    data, model, resumed = (
        batches(10, rows=40),
        make_model(rows=40).to(dtype),
        make_model(rows=40, seed=5).to(dtype),
    )
    optimizer = getattr(sw, name)(model.parameters(), **options)
    train(model, optimizer, data[:5])
    weights, state = through_a_file([model.state_dict(), optimizer.state_dict()])
    resumed.load_state_dict(weights)
    second = getattr(sw, name)(resumed.parameters())  # the options come from the checkpoint
    second.load_state_dict(state)
    train(model, optimizer, data[5:])
    train(resumed, second, data[5:])
    assert_identical(snapshot(resumed, second), snapshot(model, optimizer))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
@pytest.mark.parametrize("moments", ["full", "touched", "rowwise"])
def test_a_copied_optimizer_goes_on_by_itself(duplicate, moments):
    model = make_model(rows=40)
    optimizer = sw.AdamW(model.parameters(), moments=moments)
    train(model, optimizer, batches(3, rows=40))
    copies = duplicate((model, optimizer))
    for both in (copies, (model, optimizer)):
        train(*both, batches(3, rows=40, seed=9))
    assert_identical(snapshot(*copies), snapshot(model, optimizer))


@pytest.mark.parametrize("moments", ["full", "touched", "rowwise"])
def test_saving_and_loading_copy_no_moment(moments):
    model = make_model()
    optimizer, second = (sw.Adam(model.parameters(), moments=moments) for _ in range(2))
    train(model, optimizer, batches(2))
    second.load_state_dict(optimizer.state_dict())
    for key in ("exp_avg", "exp_avg_sq"):
        assert (
            second.state[model[0].weight][key].data_ptr() == optimizer.state[model[0].weight][key].data_ptr()
        )


@pytest.mark.parametrize("moments", ["full", "touched"])
@pytest.mark.parametrize("stock", [torch.optim.SparseAdam, torch.optim.Adam])
def test_a_run_can_switch_from_torchs_optimizer(device, stock, moments):
    theirs = make_model(sparse=stock is torch.optim.SparseAdam)
    # SparseAdam puts eps elsewhere, so it must be too small to matter.
    stock_optimizer = stock(theirs[0].parameters(), lr=0.02, betas=(0.8, 0.9), eps=1e-12)
    train(theirs, stock_optimizer, batches(2))
    ours = make_model()
    ours.load_state_dict(theirs.state_dict())
    optimizer = sw.Adam(ours[0].parameters(), moments=moments)
    optimizer.load_state_dict(through_a_file(stock_optimizer.state_dict()))
    train(ours, optimizer, batches(5, every_row=True))
    train(theirs, stock_optimizer, batches(5, every_row=True))
    assert_same_weights(ours, theirs)
    assert ("slots" in optimizer.state[ours[0].weight]) == (moments == "touched")


def checkpoint_of(make=sw.Adam, rows=12, sparse=True, **changes):
    model = make_model(sparse, rows)
    optimizer = make(model.parameters())
    train(model, optimizer, batches(1))
    saved = optimizer.state_dict()
    saved.get("sparsewise", {}).update(changes)
    return saved


def with_a_bad_row_map():
    saved = checkpoint_of(lambda parameters: sw.Adam(parameters, moments="touched"))
    saved["state"][0]["slots"][0] = 99
    return saved


def without(key):
    del (saved := checkpoint_of())["state"][0][key]
    return saved


REFUSED = {
    "lacks 'exp_avg_sq'": lambda: without("exp_avg_sq"),
    "lacks 'step'": lambda: without("step"),
    "format version 99.*Upgrade": lambda: checkpoint_of(format=99),
    r"shape \(12, 5\).*\(13, 5\).*resize": lambda: checkpoint_of(rows=13),
    r"'exp_avg' has shape \(14, 5\)": lambda: checkpoint_of(torch.optim.Adam, rows=14, sparse=False),
    "not from Adam": lambda: checkpoint_of(sw.Adagrad),
    r"sizes \[1\].*\[3\]": lambda: checkpoint_of(lambda parameters: sw.Adam(list(parameters)[:1])),
    "no 'state'": lambda: make_model().state_dict(),
    "points outside": with_a_bad_row_map,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_wrong_checkpoint_is_refused_and_changes_nothing(message):
    model = make_model()
    optimizer = sw.Adam(model.parameters(), lr=0.3)
    train(model, optimizer, batches(3))
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(REFUSED[message]())
    assert_identical(snapshot(model, optimizer), before)


def by_items(thing):
    """As trainers move a checkpoint to a device."""
    if isinstance(thing, dict):
        return type(thing)({key: by_items(value) for key, value in thing.items()})
    return type(thing)(map(by_items, thing)) if isinstance(thing, list | tuple) else copy.deepcopy(thing)


@pytest.mark.parametrize(
    "duplicate",
    [by_items, lambda saved: through_a_file(by_items(saved)), lambda saved: tree_map(copy.deepcopy, saved)],
)
@pytest.mark.parametrize("moments", ["full", "touched", "rowwise"])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_checkpoint_that_was_copied_entry_by_entry_is_whole(duplicate, moments, steps):
    model = make_model()
    first, second = (sw.Adam(model.parameters(), moments=moments) for _ in range(2))
    first.train_rows(model[0].weight, slice(2, None))
    train(model, first, batches(steps))
    second.load_state_dict(duplicate(first.state_dict()))
    assert_identical(through_a_file(second.state_dict()), through_a_file(first.state_dict()))


@pytest.mark.parametrize("moments", ["full", "touched", "rowwise"])
def test_walking_a_checkpoint_leaves_the_documented_layout(moments):
    model = make_model()
    optimizer = sw.Adam(model.parameters(), moments=moments)
    assert not optimizer.state_dict()["state"].items()
    train(model, optimizer, batches(2))
    by_items(saved := optimizer.state_dict())
    assert list(saved.keys()) == ["state", "param_groups", "sparsewise"] and saved["sparsewise"]["shapes"]
    assert dict(saved["param_groups"][0].items())["moments"] == moments
    assert dict(saved["state"].items())[0].keys() == optimizer.state[model[0].weight].keys()


@pytest.mark.parametrize("steps", [0, 4])
@pytest.mark.parametrize("travel", [copy.deepcopy, through_a_file])
def test_a_matched_run_goes_on_in_torchs_optimizer_and_comes_back(steps, travel):
    ours, borrowed, dense = make_model(), make_model(sparse=False), make_model(sparse=False)
    optimizer = sw.AdamW(ours.parameters(), lr=0.05)
    optimizer.match_dense(ours)
    train(ours, optimizer, batches(steps))
    borrowed.load_state_dict(ours.state_dict())
    (torchs := torch.optim.AdamW(borrowed.parameters())).load_state_dict(travel(optimizer.state_dict()))
    train(borrowed, torchs, batches(3))
    ours.load_state_dict(borrowed.state_dict())
    optimizer.load_state_dict(travel(torchs.state_dict()))
    train(ours, optimizer, batches(3))
    train(dense, torch.optim.AdamW(dense.parameters(), lr=0.05), batches(steps) + 2 * batches(3))
    assert_same_weights(ours, dense)


def test_saving_a_matched_run_copies_no_table():
    model = make_model()
    (optimizer := sw.AdamW(model.parameters())).match_dense(model)
    train(model, optimizer, batches(3))
    live = [model[0].weight, *optimizer.state[model[0].weight].values()]
    saved = tree_leaves([model.state_dict(), optimizer.state_dict()])
    tables = [each for each in saved if torch.is_tensor(each) and each.shape == live[0].shape]
    assert len(tables) == 3 and {each.data_ptr() for each in tables} <= {each.data_ptr() for each in live}
