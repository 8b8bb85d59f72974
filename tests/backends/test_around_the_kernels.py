"""What a GPU asks of the code around the kernels: no wait where none is promised, and no stale address."""

import contextlib
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from test_agreement import ROWS, some_steps, train
from torch import nn
from torch._subclasses import FakeTensorMode

import sparsewise as sw
from library_tools import stored
from sparsewise.course.counting import count
from sparsewise.table.state import Offloaded

launching = pytest.importorskip("sparsewise.backends.triton.launching")
HAS_GPU = torch.cuda.is_available()


def captured(work):
    """What `work` returns, and a replay. On a CPU that repeats our launches on the same tensors, as a graph does."""
    if HAS_GPU:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return work(), graph.replay
    launch, launches = launching.Launcher.__call__, []

    def record(*arguments):
        # A graph keeps addresses. Autograd would copy a gradient whose parts were kept.
        launches.append(
            partial(launch, *(each.data if torch.is_tensor(each) else each for each in arguments))
        )
        launches[-1]()

    with as_if_capturing(), mock.patch.object(launching.Launcher, "__call__", record):
        return work(), lambda: [each() for each in launches]


@contextlib.contextmanager
def as_if_capturing():
    with (
        mock.patch("sparsewise.grad.ownership.is_capturing", return_value=True),
        mock.patch("sparsewise.match_dense.lag.is_capturing", return_value=True),
    ):
        yield


def waits_of(work, device):
    work()
    return [call.name for call in count(work, device).calls if call.waits]


LAYERS = {
    "Embedding": partial(sw.Embedding, ROWS, 3, padding_idx=1),
    "EmbeddingBag": partial(sw.EmbeddingBag, ROWS, 3),
    "collection": partial(sw.EmbeddingCollection, {"users": ROWS, "items": ROWS}, 3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_frozen_or_captured_lookup_does_not_wait(triton, name):
    layer = LAYERS[name]()
    look_up = partial(layer, torch.randint(ROWS, (4, 2)))
    with torch.no_grad():
        assert len(waits_of(look_up, triton)) == 1
        with as_if_capturing():
            assert waits_of(look_up, triton) == []
    layer.requires_grad_(False)
    assert waits_of(look_up, triton) == []


def test_a_captured_pass_through_two_lookups_does_not_wait(triton):
    table, ids = sw.Embedding(ROWS, 3), torch.tensor([4, 9, 4])
    optimizer = sw.SGD(table.parameters())

    def accumulate():
        optimizer.zero_grad()
        for _ in range(3):
            (table(ids) + table(ids + 1)).sum().backward()

    assert waits_of(accumulate, triton)
    with as_if_capturing():
        assert waits_of(accumulate, triton) == []


def test_capturable_parts_of_a_combination_do_not_wait_for_the_scaler(triton):
    table, head, ids = sw.Embedding(ROWS, 3), nn.Linear(3, 1), torch.tensor([4, 9, 4])
    optimizer = sw.combine(
        sw.Adagrad(table.parameters(), capturable=True), sw.AdamW(head.parameters(), capturable=True)
    )
    scaler, blow_up = torch.amp.GradScaler(triton), torch.ones(1)

    def step():
        optimizer.zero_grad()
        scaler.scale((head(table(ids)) * blow_up).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    assert waits_of(step, triton) == []
    before = [each.detach().clone() for each in (table.weight, head.weight)]
    blow_up.fill_(1e38)
    step()
    assert torch.equal(table.weight, before[0]) and torch.equal(head.weight, before[1])


def test_capturable_refuses_max_norm_before_it_renormalises(triton):
    table = sw.Embedding.from_pretrained(torch.ones(ROWS, 3), freeze=False, max_norm=0.5)
    optimizer = sw.Adam(table.parameters(), capturable=True)
    with pytest.raises(ValueError, match="max_norm waits"):
        table(torch.tensor([1]))
    assert (table.weight == 1).all() and not optimizer.state


def test_capturable_refuses_a_scaler_on_a_float16_table(triton):
    table = sw.Embedding.from_pretrained(torch.ones(ROWS, 3).half(), freeze=False)
    optimizer, scaler = sw.Adam(table.parameters(), capturable=True), torch.amp.GradScaler(triton, 4.0)
    scaler.scale(table(torch.tensor([1])).sum()).backward()
    with pytest.raises(ValueError, match="float32 or bfloat16"):
        scaler.step(optimizer)
    assert (table.weight == 1).all() and not optimizer.state


@pytest.mark.parametrize("combined", [False, True])
def test_a_scaler_over_two_devices_is_refused(combined):
    table, scaler = (
        sw.Embedding.from_pretrained(torch.ones(ROWS, 3), freeze=False),
        torch.amp.GradScaler("cpu"),
    )
    with contextlib.nullcontext() if HAS_GPU else FakeTensorMode():
        on_gpu = torch.ones(3, device="cuda")
        on_gpu.grad = torch.ones(3, device="cuda")
    parts = [table.weight], [on_gpu]
    optimizer = sw.combine(*map(sw.SGD, parts)) if combined else sw.SGD([table.weight, on_gpu])
    scaler.scale(table(torch.tensor([1])).sum()).backward()
    with pytest.raises(RuntimeError, match="both the CPU and a GPU"):
        scaler.step(optimizer)
    assert (table.weight == 1).all()


def matched_and_dense(**options):
    ours = sw.Embedding(ROWS, 3)
    dense = nn.Embedding.from_pretrained(ours.weight.detach().clone(), freeze=False)
    optimizer = sw.AdamW(ours.parameters(), lr=0.1, weight_decay=0.5, **options)
    optimizer.match_dense(ours)
    return (ours, optimizer), (dense, torch.optim.AdamW(dense.parameters(), lr=0.1, weight_decay=0.5))


@pytest.mark.filterwarnings("ignore:Under match_dense, something else can see")
@pytest.mark.parametrize("flush", ["never", "before the capture", "after the capture"])
def test_a_captured_lookup_follows_steps_that_are_not_captured(triton, flush):
    (table, optimizer), (dense, by_torch) = matched_and_dense()
    look_up = torch.no_grad()(partial(table, torch.arange(ROWS)))

    def train_both():
        steps = some_steps(2, 3, torch.float32, ids=2)
        train(table, optimizer, steps)
        train(dense, by_torch, steps)

    train_both()
    if flush == "before the capture":
        optimizer.flush()
    look_up()
    rows, replay = captured(look_up)
    if flush == "after the capture":
        optimizer.flush()
    train_both()
    replay()
    torch.testing.assert_close(rows, dense.weight.detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Under match_dense")
@pytest.mark.parametrize("flushed", [False, True])
def test_a_captured_read_of_a_whole_table_follows_steps_that_are_not_captured(triton, flushed):
    (table, optimizer), (dense, by_torch) = matched_and_dense()
    steps = some_steps(4, 3, torch.float32, ids=2)
    train(table, optimizer, steps[:2])
    if flushed:
        optimizer.flush()
    _, replay = captured(torch.no_grad()(lambda: table.weight.sum()))
    train(table, optimizer, steps[2:])
    train(dense, by_torch, steps)
    replay()
    torch.testing.assert_close(stored(table.weight), dense.weight.detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("moments", ["full", "touched"])
def test_a_step_that_is_not_captured_clips_what_each_replay_wrote(triton, moments):
    table = sw.Embedding.from_pretrained(torch.zeros(5, 1), freeze=False)
    optimizer = sw.Adagrad(table.parameters(), lr=1.0, max_grad_norm=1.0, moments=moments)
    ids, upstream = torch.zeros(3, dtype=torch.int64), torch.ones(3, 1)
    table(ids).backward(upstream)
    optimizer.step()
    optimizer.zero_grad()
    _, replay = captured(lambda: table(ids).backward(upstream))
    for row in 1, 2, 3:
        ids.fill_(row)
        replay()
        optimizer.step()
    torch.testing.assert_close(table.weight.flatten(), torch.tensor([-1.0, -1, -1, -1, 0]))
    assert len(optimizer.state[table.weight]["sum"]) == 5


def test_a_captured_lookup_of_lagging_touched_rows_is_refused_until_a_flush(triton):
    (table, optimizer), _ = matched_and_dense(moments="touched")
    train(table, optimizer, some_steps(1, 3, torch.float32))
    with as_if_capturing(), pytest.raises(RuntimeError, match=r"optimizer.flush\(\) before capturing"):
        table(torch.tensor([1]))
    optimizer.flush()
    with as_if_capturing():
        assert torch.equal(table(torch.tensor([1]))[0], table.weight[1])


@pytest.mark.parametrize("end", ["state.clear()", "a new optimizer"])
def test_offloaded_moments_outlive_a_wait_for_the_device(monkeypatch, end):
    """A kernel may still be writing them. A CPU pins nothing, so they are marked as offloaded by hand."""
    table = sw.Embedding(ROWS, 3)
    optimizer = sw.AdamW(table.parameters(), offload=True)
    optimizer.match_dense(table)
    train(table, optimizer, some_steps(2, 3, torch.float32))
    kept = optimizer._tables[table.weight]
    kept.offloaded = Offloaded(table.weight.device, list(kept.moments.moments().values()))
    memory, alive_at_waits = weakref.ref(kept.state["exp_avg"].untyped_storage()), []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: alive_at_waits.append(memory() is not None))
    del kept
    if end == "state.clear()":
        optimizer.state.clear()
    else:
        optimizer = sw.AdamW(table.parameters(), offload=True)
        optimizer.match_dense(table)
    train(table, optimizer, some_steps(1, 3, torch.float32))
    assert memory() is None and alive_at_waits and all(alive_at_waits)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_capturable_launches_do_not_grow_with_the_dense_parameters(triton, name):
    def launches(parameter_count):
        parameters = [nn.Parameter(torch.ones(4)) for _ in range(parameter_count)]
        for parameter in parameters:
            parameter.grad = torch.ones(4)
        options = {"momentum": 0.9} if name == "SGD" else {}
        optimizer = getattr(sw, name)(parameters, capturable=True, **options)
        optimizer.step()
        return count(optimizer.step, triton).launches

    assert 0 < launches(2) == launches(20)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 9], [0, 2, 1]])
def test_bad_offsets_in_a_collection_are_an_ordinary_error(triton, offsets):
    tables, ids = sw.EmbeddingCollection({"users": ROWS, "items": ROWS}, 3, "sum"), torch.tensor([1, 2, 3])
    with pytest.raises(RuntimeError, match="Table 'users': its offsets"):
        tables({"users": (ids, torch.tensor(offsets)), "items": (ids, torch.tensor([0]))})
