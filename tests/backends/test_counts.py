"""A small step on a GPU is bound by its launches and waits. These hold their numbers, with or without one."""

import sys
from functools import partial

import pytest
import torch
from torch import nn

import sparsewise as sw
from sparsewise import backends
from sparsewise.course.counting import count
from sparsewise.course.puzzles import fixed_shapes

ROWS, WIDTH, BATCH, BAG = 40, 4, 6, 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def counts_of(table, optimizer, ids=None):
    ids = torch.randint(ROWS, (BATCH, BAG), device=DEVICE) if ids is None else ids
    upstream = []

    def step():
        optimizer.zero_grad()
        outputs = table(ids)
        outputs = list(outputs.values()) if isinstance(outputs, dict) else [outputs]
        upstream[:] = upstream or map(torch.ones_like, outputs)
        torch.autograd.backward(outputs, upstream)
        optimizer.step()

    step()
    return count(step, DEVICE)


def plain(layer, make=sw.Adam, dtype=None):
    table = layer(ROWS, WIDTH, sparse=True, dtype=dtype, device=DEVICE)
    return table, make(table.parameters())


def matched(layer):
    table, optimizer = plain(layer, sw.AdamW)
    optimizer.match_dense(table)
    return table, optimizer


def some_rows():
    table, optimizer = plain(sw.Embedding)
    optimizer.train_rows(table.weight, slice(10))
    return table, optimizer


def collection(tables, mode=None):
    table = sw.EmbeddingCollection({f"table {index}": ROWS for index in range(tables)}, WIDTH, mode)
    return table, sw.Adam(table.parameters()), torch.randint(ROWS, (BATCH, tables, *[BAG] * bool(mode)))


def collection_by_name(tables):
    table, optimizer, ids = collection(tables)
    return table, optimizer, dict(zip(table.sizes, ids.T.contiguous(), strict=True))


STEPS = {
    "torch's Embedding": (partial(plain, nn.Embedding), 6),
    "torch's EmbeddingBag": (partial(plain, nn.EmbeddingBag), 8),
    "Embedding": (partial(plain, sw.Embedding), 6),
    "too many ids for one program": (lambda: (*plain(sw.Embedding), torch.randint(ROWS, (1100,))), 9),
    "EmbeddingBag": (partial(plain, sw.EmbeddingBag), 7),
    "match_dense, torch's Embedding": (partial(matched, nn.Embedding), 7),
    "match_dense, EmbeddingBag": (partial(matched, sw.EmbeddingBag), 8),
    "bfloat16": (partial(plain, sw.Embedding, dtype=torch.bfloat16), 6),
    "rowwise": (partial(plain, sw.Embedding, partial(sw.Adam, moments="rowwise")), 6),
    "offload": (partial(plain, sw.Embedding, partial(sw.Adam, offload=True)), 6),
    "clipping": (partial(plain, sw.Embedding, partial(sw.Adam, max_grad_norm=1.0)), 14),
    "train_rows": (some_rows, 8),
    "3 tables": (partial(collection, 3), 11),
    "26 tables": (partial(collection, 26), 11),
    "26 tables of bags": (partial(collection, 26, "sum"), 12),
    "26 tables by name": (partial(collection_by_name, 26), 14),
}


@pytest.mark.parametrize("name", STEPS)
def test_triton_waits_once_and_launches_little(triton, name):
    if name == "offload" and DEVICE == "cpu":
        pytest.skip("on a CPU, this is the plain Embedding's step")
    make, launches = STEPS[name]
    counts = counts_of(*make())
    assert 0 < counts.launches <= launches and counts.waits == 1, [call.name for call in counts.calls]


@pytest.mark.parametrize(
    ("ours", "torchs"),
    [(nn.Embedding, nn.Embedding), (sw.Embedding, nn.Embedding), (nn.EmbeddingBag, nn.EmbeddingBag)],
)
def test_plain_torch_asks_no_more_than_sparse_adam(ours, torchs):
    with backends.using("torch"):
        counts, peer = counts_of(*plain(ours)), counts_of(*plain(torchs, torch.optim.SparseAdam))
    assert 0 < counts.launches <= peer.launches
    assert counts.waits == peer.waits == 1


def three_tables(rows, width, sparse):
    return sw.EmbeddingCollection(dict.fromkeys("abc", rows), width)


@pytest.mark.parametrize(
    ("make", "layer", "match_dense", "clips_itself"),
    [
        (partial(sw.SGD, momentum=0.9), sw.EmbeddingBag, True, True),
        (sw.Adagrad, sw.Embedding, False, False),
        (sw.RMSprop, nn.EmbeddingBag, False, True),
        (sw.Adam, three_tables, False, False),
        (sw.AdamW, nn.Embedding, True, True),
    ],
    ids=["SGD", "Adagrad", "RMSprop", "Adam", "AdamW"],
)
def test_a_capturable_step_never_waits_and_never_changes_shape(
    triton, make, layer, match_dense, clips_itself
):
    model = nn.Sequential(layer(ROWS, WIDTH, sparse=True), nn.Linear(WIDTH, 1, bias=False))
    rate, ids = torch.tensor(0.01), torch.zeros(BATCH, BAG, dtype=torch.int64)
    optimizer = make(
        model.parameters(), lr=rate, capturable=True, max_grad_norm=1.0 if clips_itself else None
    )
    if match_dense:
        optimizer.match_dense(model)
    scheduler, scaler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), torch.amp.GradScaler(triton)
    loss_factor = torch.ones(1)

    def step():
        optimizer.zero_grad()
        scaler.scale((model(ids) * loss_factor).sum()).backward()
        if not clips_itself:
            scaler.unscale_(optimizer)
            sw.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    step()
    first_scale, steps = scaler.get_scale(), []
    for batch, factor in [(torch.arange(ids.numel()), 1.0), (torch.full_like(ids, 7), 1e38)]:
        scheduler.step()
        ids.copy_(batch.view_as(ids))
        loss_factor.fill_(factor)
        steps.append(count(step, triton))
    assert scaler.get_scale() == first_scale / 2, "the last step overflows, and is skipped on the device"
    assert optimizer.param_groups[0]["lr"] is rate and rate.item() == pytest.approx(0.0025)
    assert steps[0].calls == steps[1].calls
    assert {"update", "count_step"} <= {call.name for call in steps[0].calls}
    # Nor may it read a scalar such as `rate`, which a CPU cannot tell from one on the host.
    assert [call for call in steps[0].calls if call.waits or call.name == "_local_scalar_dense"] == []


READS = {
    "item": lambda ids: ids.sum().item(),
    "an element": lambda ids: int(ids[0]),
    "if": lambda ids: bool((ids > 0).any()),
    "a flag set in place": lambda ids: torch.zeros((), device=ids.device).add_(ids.sum()).item(),
    "tolist": lambda ids: ids.tolist(),
    "numpy": lambda ids: ids.cpu().numpy(),
    "unique": lambda ids: ids.unique(),
    "nonzero": lambda ids: ids.nonzero(),
    "a mask": lambda ids: ids[ids > 1],
    "equal": lambda ids: torch.equal(ids, ids + 1),
    "a list sent": lambda ids: torch.tensor([1, 2], device=ids.device),
}


@pytest.mark.parametrize("name", READS)
def test_the_counter_sees_a_wait(name):
    ids = torch.tensor([2, 0, 2], device=DEVICE)
    assert count(partial(READS[name], ids), DEVICE).waits == 1


def test_the_counter_sees_into_backward_and_past_a_kernel(triton):
    table, ids = sw.Embedding(ROWS, WIDTH), torch.tensor([2, 0, 2])
    table.weight.register_hook(lambda gradient: ids.tolist() and None)
    counts = count(lambda: table(ids).sum().backward(), triton)
    assert counts.waits == 2 and counts.calls[-1].waits


def test_views_allocations_and_host_scalars_are_free():
    ids, steps = torch.tensor([2, 0, 2], device=DEVICE), torch.zeros(())
    counts = count(lambda: (ids[1:].view(2, 1), ids.new_empty(9), steps.add_(1).item(), ids[ids]), DEVICE)
    assert [call.name for call in counts.calls if call.launches] == ["index"] and not counts.waits


@pytest.mark.parametrize(
    "loss", [torch.sum, lambda rows: rows.square().sum()], ids=["expanded", "contiguous"]
)
def test_it_counts_the_copies_that_autograd_makes_unwatched(loss):
    def step():
        loss(nn.Embedding(ROWS, WIDTH, sparse=True)(torch.tensor([2, 0, 2]))).backward()

    with torch.autograd.profiler.profile() as profile:
        step()
    parents = [event.cpu_parent.name for event in profile.function_events if event.name == "aten::clone"]
    copies = sum("AccumulateGrad" in name for name in parents)
    assert [call.name for call in count(step).calls].count("clone") == copies


def test_a_failed_step_leaves_no_trace():
    before = sys.getprofile()
    with pytest.raises(ZeroDivisionError):
        count(lambda: 1 / 0)
    assert sys.getprofile() is before and not torch._C._len_torch_dispatch_stack()


@pytest.mark.parametrize(
    ("read", "named"),
    [("a list sent", "torch.tensor"), ("if", "item"), ("unique", "unique"), ("a mask", "tensor[mask]")],
)
def test_the_exercise_names_the_call_that_waited(read, named):
    def attempt(ids, rows):
        READS[read](ids)
        return fixed_shapes.by_torch(ids, rows)

    verdict = fixed_shapes.exercise.check(attempt)
    assert not verdict.correct and f"would wait in `{named}`." in verdict.finding
