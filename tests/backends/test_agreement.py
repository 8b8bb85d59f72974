"""One suite for every backend: each is held to the reference, and to dense torch."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import sparsewise as sw
from library_tools import OPTIMIZERS, assert_identical, describe, stored
from sparsewise import backends
from sparsewise.backends import reference
from sparsewise.backends.backlog import Backlog
from sparsewise.backends.formula import Formula
from sparsewise.backends.protocol import Arrays

ROWS, PADDING = 20, 3
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
CHOICES = {
    "SGD": (sw.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "row-wise Adagrad": (sw.Adagrad, {"moments": "rowwise", "weight_decay": 0.1}),
    "touched RMSprop": (sw.RMSprop, {"momentum": 0.5, "centered": True, "moments": "touched"}),
    "row-wise Adam": (sw.Adam, {"moments": "rowwise"}),
    "match_dense AdamW": (sw.AdamW, {"moments": "touched"}),
    "match_dense SGD": (sw.SGD, {"momentum": 0.9, "weight_decay": 0.1, "moments": "touched"}),
}


# The reference has nothing to be compared with but dense torch.
fast_backends = pytest.mark.parametrize("backend", ["numba", "triton"], indirect=True)


def train(table, optimizer, steps):
    for ids, upstream in steps:
        optimizer.zero_grad()
        table(ids).backward(upstream)
        optimizer.step()


def trained(choice, weight, steps, layer=sw.Embedding):
    table = layer.from_pretrained(weight.clone(), freeze=False, padding_idx=PADDING, sparse=True)
    make, options = CHOICES[choice]
    optimizer = make(table.parameters(), lr=0.01, **options)
    if choice.startswith("match_dense"):
        optimizer.match_dense(table)
    train(table, optimizer, steps)
    shown = table.weight.detach().clone()
    optimizer.flush()
    return {"shown": shown, "weight": stored(table.weight), **optimizer.state[table.weight]}


def some_steps(count, width, dtype, ids=9):
    return [(torch.randint(ROWS, (ids,)), torch.randn(ids, width).to(dtype)) for _ in range(count)]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=describe)
def test_with_every_row_in_every_batch_it_is_dense_torch(backend, name, options):
    ours = nn.Embedding(5, 7, sparse=True)
    theirs = nn.Embedding.from_pretrained(ours.weight.detach().clone(), freeze=False)
    steps = [(torch.tensor([0, 1, 2, 3, 4, 1, 1]), torch.randn(7, 7)) for _ in range(3)]
    for table, home in (ours, sw), (theirs, torch.optim):
        train(table, getattr(home, name)(table.parameters(), **options), steps)
    torch.testing.assert_close(ours.weight, theirs.weight)


@fast_backends
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("choice", CHOICES)
def test_training_agrees_with_the_reference(backend, choice, dtype):
    weight, steps = torch.randn(ROWS, 37).to(dtype), some_steps(3, 37, dtype)
    steps.insert(1, (torch.tensor([PADDING] * 2), torch.ones(2, 37, dtype=dtype)))
    steps.insert(3, (torch.tensor([], dtype=torch.int32), torch.ones(0, 37, dtype=dtype)))
    found = trained(choice, weight, steps)
    with backends.using("torch"):
        expected = trained(choice, weight, steps)
    # In 16 bits, a last-digit difference before rounding can move a weight to its neighbour, but seldom does.
    tolerance = max(2 * torch.finfo(dtype).eps, 2e-5)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)
    assert dtype == torch.float32 or (found["weight"] == expected["weight"]).float().mean() > 0.99


@pytest.mark.parametrize("layer", [nn.Embedding, sw.Embedding])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"lr": 0.02, "weight_decay": 0.5}),
        ("SGD", {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}),
    ],
    ids=["AdamW", "SGD"],
)
def test_match_dense_is_dense_torch_through_a_sweep_and_a_schedule(backend, name, options, layer):
    ours = layer(ROWS, 3, sparse=True)
    theirs = nn.Embedding.from_pretrained(ours.weight.detach().clone(), freeze=False)
    steps = some_steps(19, 3, torch.float32, ids=2)
    for table, home in (ours, sw), (theirs, torch.optim):
        optimizer = getattr(home, name)(table.parameters(), **options)
        if home is sw:
            optimizer.match_dense(table)
        for step in steps:
            train(table, optimizer, [step])
            optimizer.param_groups[0]["lr"] *= 0.9
    torch.testing.assert_close(ours(torch.arange(ROWS)), theirs.weight, rtol=1e-4, atol=1e-5)


@fast_backends
@pytest.mark.parametrize("drifts", [True, False])
@pytest.mark.parametrize("start", [0, 510])
def test_the_history_agrees_with_the_reference_as_it_wraps_and_closes(backend, drifts, start):
    formula = Formula(
        0.01, l2=0.1 * (not drifts), decay=0.1, mean_keep=0.8, mean_gain=0.2, mean_share=1.0, eps=1e-3
    )
    formula = formula._replace(square_keep=0.9, square_gain=0.1, debias=1.0) if drifts else formula
    weight, host = torch.randn(40, 2), torch.device("cpu")
    table = Arrays(
        weight,
        torch.randn(40, 2),
        torch.rand(40, 2) if drifts else None,
        backlog=Backlog.empty(40, host, None),
    )
    table = table._replace(step=torch.zeros((), dtype=torch.float64, device=host))
    step = torch.tensor([5]), torch.ones(1, 2), formula, None
    for _ in range(start):
        reference.step(table, *step)
    home = weight.device if backend.ON_DEVICE else host
    copy = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, table)
    copy = copy._replace(
        step=copy.step.to(home), backlog=Backlog._make(each.to(home) for each in copy.backlog)
    )
    for _ in range(4):
        backend.step(copy, *step)
        reference.step(table, *step)
    assert copy.backlog.clock.tolist() == table.backlog.clock.tolist() and copy.step == start + 4
    torch.testing.assert_close(copy.backlog, table.backlog, rtol=1e-5, atol=1e-12, check_device=False)
    torch.testing.assert_close(copy[:3], table[:3])


runs = st.lists(st.tuples(st.integers(0, 39), st.sampled_from([1, 1, 2, 15, 16, 17, 33, 600])), max_size=7)


@pytest.mark.parametrize("wait", [True, False])
@settings(max_examples=15)
@given(runs, st.sampled_from([40, 2**15, 2**31 - 2]), st.sampled_from([1, 5]), st.sampled_from([-1, 0, 7]))
def test_sums_of_runs_of_any_length(backend, wait, runs, rows, width, padding):
    ids = torch.tensor([row for row, length in runs for _ in range(length)], dtype=torch.int64)
    ids = torch.where(ids == 39, rows - 1, ids)[torch.randperm(len(ids))]
    values = torch.randint(-9, 9, (len(ids), width)).float()
    (found,), sums = backend.sum_duplicates(ids, values, rows, padding, wait)
    expected = ids[ids != padding].unique()
    assert found[: len(expected)].tolist() == expected.tolist()
    assert torch.equal(sums[: len(expected)], (expected[:, None] == ids).float() @ values)
    assert len(found) == (len(expected) if wait or not backend.ON_DEVICE else min(len(ids), rows))
    filler = int(expected[-1]) if len(expected) else padding
    assert not sums[len(expected) :].any() and (found[len(expected) :] == filler).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", ["sum", "scaled", "mean", "max"])
def test_bags_are_torchs(backend, mode, dtype):
    ids, offsets = torch.randint(ROWS, (40,)), torch.tensor([0, 0, 1, 7, 7, 30])
    scales = torch.randn(40).to(dtype) if mode == "scaled" else None
    mode = mode.replace("scaled", "sum")
    bags = sw.EmbeddingBag(ROWS, 21, mode=mode, padding_idx=PADDING, dtype=dtype)
    exact = bags.weight.detach().double().requires_grad_()
    found, upstream = bags(ids, offsets, scales), torch.randn(6, 21).to(dtype)
    scales = scales if scales is None else scales.double()
    expected = F.embedding_bag(ids, exact, offsets, mode=mode, per_sample_weights=scales, padding_idx=PADDING)
    torch.autograd.backward([found, expected], [upstream, upstream.double()])
    tolerance = 8 * torch.finfo(dtype).eps
    close = functools.partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance, check_dtype=False)
    close((found, bags.weight.grad.to_dense()), (expected, exact.grad))


@pytest.mark.parametrize("bad", [-1, ROWS, 2**32 + 1])
def test_a_bad_id_raises_and_writes_nothing(backend, bad):
    ids = torch.tensor([[1, bad]])
    for layer in sw.Embedding(ROWS, 3), sw.EmbeddingBag(ROWS, 3):
        with pytest.raises(IndexError, match=f"id {bad} is out of range for a table of {ROWS} rows"):
            layer(ids)
    weight = nn.Parameter(torch.zeros(ROWS, 3))
    weight.grad = torch.sparse_coo_tensor(
        ids.sort().values, torch.ones(2, 3), (ROWS, 3), check_invariants=False, is_coalesced=True
    )
    with pytest.raises(IndexError, match="out of range"):
        (optimizer := sw.Adam([weight])).step()
    assert not weight.any() and not optimizer.state


def test_a_frozen_lookup_refuses_a_bad_id(backend):
    """The GPU kernels do so by an assertion on the device, since a frozen lookup does not wait."""
    if torch.get_default_device().type == "cuda":
        pytest.skip("it would end this process's use of the GPU")
    with pytest.raises(RuntimeError if backend.ON_DEVICE else IndexError, match="out of range"):
        sw.Embedding(ROWS, 3).requires_grad_(False)(torch.tensor([1, ROWS]))


@pytest.mark.parametrize("offsets", [[1, 2], [0, 9]])
def test_bad_offsets_are_refused(backend, offsets):
    if torch.get_default_device().type == "cuda":
        pytest.skip("torch refuses them by an assertion on the device")
    with pytest.raises(RuntimeError, match="offsets"):
        sw.EmbeddingBag(ROWS, 3)(torch.tensor([1, 2, 3]), torch.tensor(offsets))


@fast_backends
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("choice", ["row-wise Adagrad", "match_dense AdamW"])
def test_nan_and_inf_stay_in_their_rows_as_in_the_reference(backend, choice, bad):
    weight, steps = torch.randn(ROWS, 5).bfloat16(), some_steps(2, 5, torch.bfloat16)
    steps[0][0][0], steps[0][1][0, 1] = 0, bad
    found = trained(choice, weight, steps)["weight"]
    with backends.using("torch"):
        assert torch.equal(found.isfinite(), trained(choice, weight, steps)["weight"].isfinite())
    assert not found[0, 1].isfinite() and found[1:].isfinite().all()


def test_a_run_repeats_bit_for_bit(backend):
    weight, steps = torch.randn(ROWS, 40).bfloat16(), some_steps(2, 40, torch.bfloat16, ids=300)
    assert_identical(*(trained("match_dense AdamW", weight, steps) for _ in range(2)))


@pytest.mark.parametrize("bags", [False, True])
def test_the_batch_may_be_refilled_once_a_hook_has_copied_it(backend, bags):
    table = sw.EmbeddingBag(4, 1, mode="sum") if bags else sw.Embedding(4, 1)
    ids, scales = torch.tensor([[0, 1]]), torch.ones(1, 2)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        output = table(ids, per_sample_weights=scales) if bags else table(ids)
    ids += 2
    scales *= 5
    output.sum().backward()
    assert table.weight.grad.to_dense().flatten().tolist() == [1, 1, 0, 0]
