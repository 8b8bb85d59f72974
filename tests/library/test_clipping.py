import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sparsewise as sw
from library_tools import ROWS, assert_same_weights, batches, loss_of, make_model, train

some_ids = st.lists(st.integers(0, ROWS - 1), max_size=20)


def with_gradients(ids):
    models = make_model(), make_model(sparse=False)
    for model in models:
        model(torch.tensor(ids, dtype=torch.int64)).sum().backward()
    return [list(model.parameters()) for model in models]


def assert_same_gradients(ours, theirs):
    torch.testing.assert_close([p.grad.to_dense() for p in ours], [p.grad for p in theirs])


@given(some_ids, st.sampled_from([1.0, 2.0, 3.5, math.inf, -math.inf]), st.sampled_from([0.01, 1.0, 1e3]))
def test_the_norm_clip_is_torchs_on_dense_gradients(device, ids, norm_type, max_norm):
    ours, theirs = with_gradients(ids)
    norms = (
        sw.clip_grad_norm_(ours, max_norm, norm_type),
        nn.utils.clip_grad_norm_(theirs, max_norm, norm_type),
    )
    torch.testing.assert_close(*norms)
    assert_same_gradients(ours, theirs)


@given(some_ids, st.sampled_from([0.0, 0.1, 5.0]))
def test_the_value_clip_is_torchs_on_dense_gradients(device, ids, bound):
    ours, theirs = with_gradients(ids)
    sw.clip_grad_value_(ours, bound)
    nn.utils.clip_grad_value_(theirs, bound)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("clip", [sw.clip_grad_norm_, sw.clip_grad_value_])
def test_an_id_seen_three_times_is_clipped_after_summing(device, clip):
    table = nn.Embedding(4, 1, sparse=True)
    table(torch.tensor([2, 2, 2])).sum().backward()
    clip(table.weight, 1.0)
    assert table.weight.grad.to_dense()[2].item() == pytest.approx(1)


def test_a_norm_that_is_not_finite_can_be_an_error():
    table = nn.Embedding(4, 1, sparse=True)
    (table(torch.tensor([2, 2])) * 3e38).sum().backward()
    with pytest.raises(RuntimeError, match="non-finite"):
        sw.clip_grad_norm_(table.parameters(), 1.0, error_if_nonfinite=True)


def test_a_used_up_generator_warns():
    parameters = make_model().parameters()
    list(parameters)
    with pytest.warns(UserWarning, match="used up"):
        sw.clip_grad_norm_(parameters, 1.0)


def test_max_grad_norm_clips_all_groups_together(device):
    ours, theirs = make_model(), make_model(sparse=False)
    groups = [{"params": layer.parameters()} for layer in ours[::2]]
    train(ours, sw.SGD(groups, lr=0.5, max_grad_norm=0.05), batches(8))
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.5)
    for ids in batches(8):
        optimizer.zero_grad()
        loss_of(theirs, ids).backward()
        assert nn.utils.clip_grad_norm_(theirs.parameters(), 0.05) > 0.05
        optimizer.step()
    assert_same_weights(ours, theirs)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.count += not operator.is_view
        return operator(*arguments, **(options or {}))


@pytest.mark.parametrize("name", ["clip_grad_norm_", "clip_grad_value_"])
def test_many_dense_parameters_take_about_as_many_operators_as_in_torch(name):
    counts = []
    for home in sw, nn.utils:
        parameters = [nn.Parameter(torch.zeros(3)) for _ in range(100)]
        for parameter in parameters:
            parameter.grad = torch.ones(3)
        with Operators() as operators:
            getattr(home, name)(parameters, 0.5)
        counts.append(operators.count)
    assert counts[0] <= counts[1] + 2  # on a CPU, ours looks whether there is anything to scale
