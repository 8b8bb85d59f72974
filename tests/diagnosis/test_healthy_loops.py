"""Sound training loops, some of which look like faults. None may get a finding."""

import itertools

import pytest
import torch
from diagnosis_scripts import Net, batch, script, stock_pair
from torch import nn, optim
from torch.amp import GradScaler

import sparsewise as sw


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_clean(*arguments, calls=3):
    report = sw.diagnose(*arguments)
    assert not report, report
    assert report.calls == calls


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag, sw.Embedding, sw.EmbeddingBag])
@pytest.mark.parametrize("matched", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_our_optimizer(layer, matched, fused):
    model = Net(layer=layer)
    optimizer = sw.AdamW(model.parameters(), max_grad_norm=0.1)
    if matched:
        optimizer.match_dense(model)
    if fused:
        assert_clean(*script(model, optimizer))
    else:
        with sw.backends.using("torch"):
            assert_clean(*script(model, optimizer))


@pytest.mark.parametrize("join", [list, tuple, lambda pair: sw.combine(*pair), lambda pair: pair[0]])
def test_the_stock_pair_however_it_is_passed(join):
    model, pair, step = script(model := Net(), stock_pair(model))
    assert_clean(model, join(pair), step)


@pytest.mark.parametrize("make", [optim.AdamW, optim.SGD, optim.Adafactor, optim.LBFGS, sw.AdamW])
def test_a_dense_model_with_a_big_table_and_a_closure(make):
    model, ids = Net(sparse=False, rows=20_000), batch()
    optimizer = make(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := model(ids)).backward()
        return loss

    assert_clean(model, optimizer, lambda: optimizer.step(closure=closure))


@pytest.mark.parametrize("held", [False, True])
def test_a_frozen_table(held):
    model = Net()
    model.table.requires_grad_(False)
    assert_clean(*script(model, sw.AdamW((model if held else model.head).parameters())))


@pytest.mark.parametrize("make", [sw.AdamW, optim.SGD, lambda p: optim.Adam(p, fused=True)])
def test_a_scaler_that_skips_its_first_steps(make):
    model = Net(sparse=make in (sw.AdamW, optim.SGD))
    optimizer, scaler = make(model.parameters()), GradScaler("cpu", 2.0**30)

    def loss():
        with torch.autocast("cpu", torch.float16):
            return model(batch())

    def clip():
        scaler.unscale_(optimizer)
        sw.clip_grad_norm_(model.parameters(), 1.0)

    report = sw.diagnose(*script(model, optimizer, loss, scaler=scaler, after_backward=clip))
    assert not report, report
    assert 10 < report.calls < 50


@pytest.mark.parametrize("make", [stock_pair, lambda model: sw.AdamW(model.parameters())])
def test_accumulation_inside_the_step(make):
    model, scaler = Net(), GradScaler("cpu")
    more = lambda: [scaler.scale(model(batch())).backward() for _ in range(7)]  # noqa: E731
    assert_clean(*script(model, make(model), scaler=scaler, after_backward=more))


@pytest.mark.parametrize("to_none", [False, True])
def test_accumulation_across_calls_with_zero_grad_last(to_none):
    model, count = Net(), itertools.count(1)
    optimizer = optim.SGD(model.parameters())

    def step():
        model(batch()).backward()
        if next(count) % 4 == 0:
            optimizer.step()
            optimizer.zero_grad(to_none)

    assert_clean(model, optimizer, step, calls=12)


def test_two_players_whose_gradients_reach_each_other():
    model = Net()
    pair = stock_pair(model)

    def step():
        for sign, optimizer in zip((1, -1), pair, strict=True):
            optimizer.zero_grad()
            (sign * model(batch())).backward()
            optimizer.step()

    assert_clean(model, pair, step)


def test_gradients_assigned_by_hand():
    model = Net()
    optimizer, parameters = sw.Adam(model.parameters()), list(model.parameters())

    def step():
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(model(batch()), parameters), strict=True
        ):
            parameter.grad = gradient
        optimizer.step()

    assert_clean(model, optimizer, step)


def test_an_id_buffer_refilled_before_each_forward_pass():
    model, ids = Net(), batch()
    assert_clean(*script(model, stock_pair(model), lambda: model(ids.copy_(batch()))))


def test_concatenated_tables_under_a_scaler():
    model = nn.ModuleList(nn.Embedding(50, 4, sparse=True) for _ in range(2))
    loss = lambda: torch.cat([table(batch()) for table in model]).square().mean()  # noqa: E731
    assert_clean(*script(model, optim.SparseAdam(model.parameters()), loss, scaler=GradScaler("cpu")))


def test_a_loss_with_its_own_parameter_a_mask_of_minus_inf_and_a_guarded_log():
    model, temperature = Net(), nn.Parameter(torch.tensor(1.0))
    model.mask = nn.Parameter(torch.tensor([0.0, -torch.inf]), requires_grad=False)
    loss = lambda: ((model(batch()) * temperature).sigmoid() + 1e-6).log()  # noqa: E731
    assert_clean(*script(model, sw.Adam([*model.parameters(), temperature]), loss))


def test_asking_a_lagging_table_about_itself_is_no_fault():
    model = Net()
    optimizer, weight = sw.AdamW(model.parameters()), model.table.weight
    optimizer.match_dense(model)

    def look():
        assert len(weight.detach().T) == weight.size(1) and weight.grad.is_sparse
        torch.zeros_like(weight).type_as(weight).to(weight).add_(weight.new_ones(4))
        model.state_dict()
        sw.rows(weight, [1, 2])

    assert_clean(*script(model, optimizer, after_backward=look))


def test_one_upstream_buffer_refilled_for_every_step():
    model, upstream = nn.ModuleList(nn.Embedding(50, 4, sparse=True) for _ in range(2)), torch.empty(2, 4)
    optimizer = optim.SGD(model.parameters())

    def step():
        optimizer.zero_grad()
        sum(table(torch.tensor([1, 2])) for table in model).backward(upstream.normal_())
        optimizer.step()

    assert_clean(model, optimizer, step)


def test_a_masked_row_that_stays_and_gradients_that_cancel():
    model = Net()
    model.table.weight.register_hook(lambda gradient: gradient * (torch.arange(50) != 1)[:, None])
    assert_clean(*script(model, optim.SGD(model.parameters()), lambda: model(torch.tensor([1, 2]))))
    model, ids = Net(), torch.tensor([[1, 2], [1, 3]])
    loss = lambda: model.head(model.table(ids[0]) - model.table(ids[1])).sum()  # noqa: E731
    assert_clean(*script(model, sw.AdamW(model.parameters()), loss))


@pytest.mark.parametrize("sparsified", [False, True])
def test_two_lookups_under_a_compiler_that_can_add_their_gradients(sparsified):
    model = Net()
    if sparsified:
        sw.sparsify(model)
    both = torch.compile(lambda ids: model(ids) + model(ids + 1), backend="eager")
    assert_clean(*script(model, sw.Adam(model.parameters()), lambda: both(batch(49))), calls=4)


def test_a_compiled_model_is_watched_without_compiling():
    graphs = []
    model = torch.compile(Net(layer=sw.Embedding), backend=lambda graph, _: graphs.append(graph) or graph)
    assert_clean(*script(model, sw.Adam(model.parameters())))
    assert not graphs
    model(batch())
    assert graphs
