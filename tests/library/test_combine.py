import copy

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR

import sparsewise as sw
from library_tools import assert_identical, batches, loss_of, make_model, snapshot, train


def parts(model):
    sparse, dense = sw.split_parameters(model)
    return torch.optim.SparseAdam(sparse), torch.optim.AdamW(dense)


@pytest.mark.filterwarnings("error")
def test_one_step_and_scheduler_do_what_one_for_each_would(device):
    ours, theirs = make_model(), make_model()
    combined, separate = sw.combine(*parts(ours)), parts(theirs)
    train(ours, combined, batches(8), OneCycleLR(combined, 0.1, total_steps=9))
    schedulers = [OneCycleLR(optimizer, 0.1, total_steps=9) for optimizer in separate]
    for ids in batches(8):
        theirs.zero_grad()
        loss_of(theirs, ids).backward()
        for each in (*separate, *schedulers):
            each.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("by", ["checkpoint", "deepcopy"])
def test_it_resumes_and_a_scheduler_still_reaches_the_parts(by):
    model = make_model()
    combined = sw.combine(*parts(model))
    train(model, combined, batches(3))
    resumed, second = copy.deepcopy((model, combined))
    if by == "checkpoint":
        second = sw.combine(*parts(resumed))
        second.load_state_dict(snapshot(model, combined)[1])
    for both in ((model, combined), (resumed, second)):
        train(*both, batches(3, seed=4), torch.optim.lr_scheduler.ExponentialLR(both[1], 0.5))
    assert_identical(snapshot(resumed, second), snapshot(model, combined))
    assert [part.param_groups[0]["lr"] for part in second.optimizers] == [1e-3 / 8] * 2


def test_a_checkpoint_that_one_part_refuses_changes_no_part():
    model = make_model()
    combined = sw.combine(sw.Adam(model[0].parameters()), sw.Adam(model[2].parameters()))
    other = sw.combine(sw.Adam(model[0].parameters(), lr=0.5), sw.SGD(model[2].parameters()))
    train(model, combined, batches(2))
    before = snapshot(model, combined)
    with pytest.raises(ValueError, match="not from Adam"):
        combined.load_state_dict(other.state_dict())
    assert_identical(snapshot(model, combined), before)


def test_an_optimizer_that_calls_the_closure_itself():
    model, (ids,) = make_model(), batches(1)
    combined = sw.combine(torch.optim.LBFGS(model[2].parameters()), sw.Adam(model[0].parameters()))

    def closure():
        combined.zero_grad()
        (loss := loss_of(model, ids)).backward()
        return loss

    with pytest.raises(TypeError, match="LBFGS needs a closure"):
        combined.step()
    assert combined.step(closure) > 10 * loss_of(model, ids)


def test_it_refuses_a_list_and_a_parameter_held_twice():
    model = make_model()
    with pytest.raises(TypeError, match="separate arguments"):
        sw.combine(parts(model))
    with pytest.raises(ValueError, match="step twice"):
        sw.combine(*parts(model), sw.SGD(model.parameters()))


def test_edits_of_the_state_reach_the_parts():
    train(model := make_model(), combined := sw.combine(*parts(model)), batches(2))
    table, head = combined.optimizers
    combined.state[model[2].bias] = {}
    del combined.state[model[2].weight]
    assert list(head.state.values()) == [{}] and table.state[model[0].weight]["step"] == 2
    combined.state.clear()
    assert not (table.state or head.state or combined.state)


def test_a_part_that_cannot_take_the_scalers_verdict_keeps_it_from_all():
    sparse, dense = sw.split_parameters(make_model())
    for other in sw.Adam(dense), torch.optim.Adam(dense):
        assert not sw.combine(sw.Adam(sparse, capturable=True), other)._step_supports_amp_scaling


@pytest.mark.filterwarnings("error")
def test_capturable_parts_get_the_scalers_verdict(device):
    def trained(capturable):
        model, scaler = make_model(), torch.amp.GradScaler(device)
        combined = sw.combine(*(sw.Adam(each, capturable=capturable) for each in sw.split_parameters(model)))
        assert combined._step_supports_amp_scaling == capturable
        for step, ids in enumerate(batches(4)):
            combined.zero_grad()
            scaler.scale(loss_of(model, ids) * (1e38 if step == 1 else 1)).backward()
            scaler.step(combined)
            scaler.update()
        assert combined.state[model[0].weight]["step"] == 3
        return model.state_dict()

    if device == "cuda" and sw.backends.backend_name(device) == "torch":
        pytest.skip("capturable needs the kernels")
    torch.testing.assert_close(trained(True), trained(False))


@pytest.mark.parametrize("other", [sw.AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("nested", [False, True])
def test_a_step_that_one_part_refuses_changes_no_other(other, order, nested):
    sparse, dense = sw.split_parameters(model := make_model())
    tables = sw.AdamW(sparse)
    tables.match_dense(model)
    combined = sw.combine(*[sw.combine(tables) if nested else tables, other(dense)][::order])
    train(model, combined, batches(2))
    before = snapshot(model, combined)[0]
    tables.param_groups[0]["amsgrad"] = True
    with pytest.raises(ValueError, match="amsgrad"):
        train(model, combined, batches(1))
    assert_identical(snapshot(model, combined)[0], before)
