"""capturable=True and offload=True give the usual numbers. tests/backends/test_counts.py shows that nothing waits."""

import pytest
import torch
from torch import nn

import sparsewise as sw
from library_tools import ROWS, assert_identical, assert_same_weights, batches, loss_of, make_model, train
from sparsewise.match_dense.lag import lag_of

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
RULES = {
    "SGD": {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1},
    "Adagrad": {"moments": "rowwise", "lr_decay": 0.1},
    "RMSprop": {},
    "AdamW": {"weight_decay": 0.5},
}


class Loop:
    """Two lookups of a padded table, a dense layer, GradScaler, clipping, a scheduler, and match_dense."""

    def __init__(self, name, layer=sw.Embedding, **options):
        self.model = make_model(
            layer=lambda *shape, sparse: layer(
                *shape, padding_idx=4 if layer is sw.Embedding else None, sparse=True
            )
        )
        rate = torch.tensor(0.03125) if options.get("capturable") else 0.03125
        self.optimizer = getattr(sw, name)(
            self.model.parameters(), rate, max_grad_norm=0.5, **RULES[name], **options
        )
        if name in ("SGD", "AdamW"):
            self.optimizer.match_dense(self.model)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.scaler = torch.amp.GradScaler(torch.get_default_device().type, 1024.0)
        self.ids, self.blow_up = batches(1)[0], torch.ones(())

    def step(self):
        self.optimizer.zero_grad()
        loss = loss_of(self.model, self.ids) + loss_of(self.model, self.ids[:2])
        self.scaler.scale(loss * self.blow_up).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def train(self, steps, step=None):
        for number, ids in enumerate(batches(steps)):
            self.ids.copy_(ids)
            self.blow_up.fill_(1e38 if number in (0, 3) else 1)
            (step or self.step)()
            self.scheduler.step()
        return self


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("name", RULES)
def test_it_gives_the_usual_numbers_and_skips_the_same_steps(backend, name):
    layer = nn.Embedding if name == "RMSprop" else sw.Embedding
    captured, usual = Loop(name, layer, capturable=True).train(5), Loop(name, layer).train(5)
    assert_same_weights(captured.model, usual.model)
    assert (
        captured.scaler.get_scale() == 256 and captured.optimizer.state[captured.model[0].weight]["step"] == 3
    )


def test_a_bad_id_is_still_refused():
    """On a GPU it is an assertion on the device, as in torch."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("it would end this process's use of the GPU")
    with sw.backends.using("triton"):
        optimizer = sw.Adam((table := sw.Embedding(ROWS, 2)).parameters(), capturable=True)
        with pytest.raises(RuntimeError, match="out of range"):
            table(torch.tensor([ROWS]))
    assert not optimizer.state


def test_a_table_that_a_graph_steps_is_caught_up_in_place(triton):
    """A replay runs no Python, so nothing may move to another address."""
    loops = [Loop("AdamW", capturable=True).train(3) for _ in range(2)]
    lag = lag_of(loops[0].model[0].weight)
    lag.keep_for_graph(arrays := lag.arrays)
    for loop in loops:
        loop.model.state_dict(), loop.optimizer.state_dict()
    assert (arrays.backlog.last == arrays.backlog.clock[0]).all()
    assert_same_weights(*(loop.train(3).model for loop in loops))
    assert lag.arrays is arrays


@needs_cuda
@pytest.mark.parametrize("name", RULES)
def test_replays_of_one_graph_give_the_eager_numbers(triton, name):
    eager, replayed = Loop(name, capturable=True), Loop(name, capturable=True)
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        replayed.train(3)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed.step()
    eager.train(3)
    for _ in range(2):  # with a read of the whole table between
        assert_same_weights(replayed.train(20, graph.replay).model, eager.train(20).model)


@pytest.mark.parametrize("moments", ["full", "touched", "rowwise"])
def test_offload_gives_the_same_bits_and_resumes(device, moments):
    if device == "cpu":
        pytest.skip("offload changes nothing on a CPU, so this would compare a run with itself")
    models = make_model(), make_model()
    offloaded, usual = (
        sw.Adam(model.parameters(), moments=moments, offload=model is models[0]) for model in models
    )
    for model, optimizer in zip(models, (offloaded, usual), strict=True):
        train(model, optimizer, batches(4))
        optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer, batches(4, seed=5))
    assert_identical(*(model.state_dict() for model in models))
    table, bias = (offloaded.state[each]["exp_avg"] for each in (models[0][0].weight, models[0][2].bias))
    assert table.is_cpu and table.is_pinned() and bias.device.type == device


def test_the_plan_counts_both_sides():
    usual, plan = (
        sw.plan_memory(1000, 8, ids_per_step=10, rows_seen=300, offload=each) for each in (False, True)
    )
    assert plan.host["full"] == 2 * 32_000 and plan["full"].state == 0 and plan["touched"].state == 4000
    assert all(plan[choice].total + plan.host[choice] == usual[choice].total for choice in usual)
    assert "host" in repr(plan) and "host" not in repr(usual)


@needs_cuda
@pytest.mark.parametrize("capturable", [False, True])
def test_a_table_in_host_memory_behind_a_gpu_model(capturable):
    models = make_model(), make_model().cuda()
    models[0][1:].cuda()
    models[0][0].register_forward_hook(lambda _, __, rows: rows.cuda())
    for model in models:
        optimizer = sw.AdamW(model.parameters(), lr=0.01, max_grad_norm=0.1, capturable=capturable)
        scaler = torch.amp.GradScaler("cuda")
        for ids in batches(6):
            optimizer.zero_grad()
            scaler.scale(model(ids.to(model[0].weight.device)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(*(model.state_dict() for model in models), check_device=False)


@pytest.mark.parametrize("before", ["nothing", "flush", "state_dict"])
def test_a_capture_that_would_hold_the_setting_up_of_state_is_refused(triton, monkeypatch, before):
    """Each replay would set it up afresh."""
    loop = Loop("AdamW", capturable=True)
    if before != "nothing":
        getattr(loop.train(2).optimizer, before)()
    monkeypatch.setattr("sparsewise.optim.steps.is_capturing", lambda _: True)
    with pytest.raises(RuntimeError, match="eager step just before"):
        loop.step()
