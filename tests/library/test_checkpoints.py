import copy
import io
import pickle

import pytest
import torch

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
