"""The fused kernels against the torch path."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparsewise as sw
from library_tools import assert_identical, stored
from sparsewise import backends
from sparsewise.backends import reference
from sparsewise.backends.backlog import Backlog
from sparsewise.backends.formula import Formula
from sparsewise.backends.numba import calls as cpu
from sparsewise.backends.protocol import Arrays

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
RULES = {
    "SGD": (sw.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "row-wise Adagrad": (sw.Adagrad, {"moments": "rowwise"}),
    "RMSprop": (sw.RMSprop, {"momentum": 0.5, "centered": True}),
    "Adam": (sw.Adam, {"amsgrad": True, "moments": "touched"}),
    "row-wise Adam": (sw.Adam, {"moments": "rowwise"}),
    "match_dense AdamW": (sw.AdamW, {}),
    "match_dense SGD": (sw.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
}
ROWS, PADDING = 20, 3
batch = st.one_of(
    st.lists(st.integers(0, ROWS - 1), max_size=30),
    st.just([]),
    st.just([7] * 25),
    st.just([PADDING] * 4),
)


def run(rule, weight, steps, kernels="auto", layer=sw.Embedding):
    """Train a copy of `weight` on pairs of ids and upstream gradients; return its weights and moments."""
    table = layer.from_pretrained(weight.clone(), freeze=False, padding_idx=PADDING)
    make, options = RULES[rule]
    optimizer = make(table.parameters(), lr=0.01, **options)
    with backends.using(kernels):
        if rule.startswith("match_dense"):
            optimizer.match_dense(table)
        for ids, upstream in steps:
            optimizer.zero_grad()
            table(ids).backward(upstream)
            optimizer.step()
        optimizer.flush()
    return {"weight": table.weight.detach(), **optimizer.state[table.weight]}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", RULES)
@given(st.lists(batch, min_size=1, max_size=4), st.sampled_from([1, 3, 16, 37, 130]), st.booleans())
def test_training_agrees(rule, dtype, batches, width, awkward):
    weight, steps = torch.randn(ROWS, width).to(dtype), []
    for ids in batches:
        ids, upstream = torch.tensor(ids, dtype=torch.int64), torch.randn(len(ids), width).to(dtype)
        steps.append(
            (ids.int().repeat_interleave(2)[::2], upstream.T.contiguous().T) if awkward else (ids, upstream)
        )
    fused, plain = run(rule, weight, steps), run(rule, weight, steps, "torch")
    # In 16 bits, a last-digit difference before rounding can move a weight to its neighbour.
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-11 if dtype == torch.float64 else 2e-5)
    torch.testing.assert_close(fused, plain, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(st.data(), st.sampled_from([1, 2, 2047, 2049, 5_000_000, 2**40]), st.integers(0, 9))
def test_summing_agrees_at_any_table_size(dtype, data, rows, width):
    ids = torch.tensor(data.draw(st.lists(st.integers(0, rows - 1), max_size=60)) * 2, dtype=torch.int64)
    values = torch.randn(len(ids), width).to(dtype)
    torch.testing.assert_close(
        cpu.sum_duplicates(ids, values, rows), reference.sum_duplicates(ids, values, rows)
    )


@pytest.mark.parametrize("rows", [1, 4096, 4097, 2**24, 2**24 + 1])
@pytest.mark.parametrize("count", [63, 64, 4031, 4032, 70_000])
def test_ids_sorted_during_the_lookup_sum_as_those_sorted_later(rows, count):
    """These sizes lie on both sides of a change in the sort's digits or passes."""
    ids, values = torch.randint(rows, (count,)), torch.randint(9, (count, 1)).float()
    ids[-1], padding = rows - 1, int(ids[0])
    _, groups = cpu.gather(Arrays(torch.empty(rows, 1)), ids, padding, True, True)
    expected = list(reference.sum_duplicates(ids, values, rows, padding))
    assert_identical(list(cpu.sum_groups(values, (rows, 1), padding, groups)), expected)
    assert_identical(list(cpu.sum_duplicates(ids, values, rows, padding)), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_number_is_added_as_torch_adds_it(dtype):
    numbers = torch.arange(-(2**15), 2**15).short().view(dtype)
    values, ids = torch.stack([numbers, numbers[torch.randperm(2**16)]]), torch.tensor([0, 0])
    assert_identical(cpu.sum_duplicates(ids, values, 1)[1], values.float().sum(0, keepdim=True).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_agree_in_each_dtype(dtype, mode):
    bags = sw.EmbeddingBag(ROWS, 21, mode=mode, padding_idx=PADDING, dtype=dtype)
    exact = nn.EmbeddingBag.from_pretrained(
        bags.weight.detach().double(), False, mode=mode, padding_idx=PADDING
    )
    ids, results = torch.randint(ROWS, (9, 4)), []
    for layer in (bags, exact):
        output = layer(ids)
        output.sum().backward()
        results.append([output.to(dtype), layer.weight.grad.to_dense().to(dtype)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("rule", RULES)
def test_nan_and_inf_spread_as_on_the_torch_path(rule, bad, dtype):
    weight, upstream = torch.randn(ROWS, 5).to(dtype), torch.randn(3, 5).to(dtype)
    weight[2, 0] = upstream[0, 1] = bad
    steps = [(torch.tensor([0, 1, 2]), upstream), (torch.tensor([0, 4, 5]), torch.ones_like(upstream))]
    fused, plain = run(rule, weight, steps), run(rule, weight, steps, "torch")
    assert not fused["weight"][0, 1].isfinite()
    torch.testing.assert_close(fused, plain, rtol=2e-3, atol=2e-3, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", ["row-wise Adagrad", "Adam", "match_dense AdamW"])
@pytest.mark.parametrize("layer", [sw.Embedding, sw.EmbeddingBag])
def test_the_bits_are_the_same_at_any_thread_count(rule, dtype, layer):
    weight, results, threads = torch.randn(5000, 70).to(dtype), [], torch.get_num_threads()
    shape = (4000, 1, 70) if layer is sw.Embedding else (1000, 70)
    steps = [
        ((5000 ** torch.rand(4000)).long().view(shape[0], -1) - 1, torch.randn(shape).to(dtype))
        for _ in range(3)
    ]
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append(run(rule, weight, steps, layer=layer))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    assert_identical(results[1:], [results[0]] * 2)
    torch.testing.assert_close(
        results[0]["weight"],
        run(rule, weight, steps, "torch", layer)["weight"],
        rtol=0.02,
        atol=0.02 if dtype.itemsize == 2 else 1e-4,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [200, 201, 208])
def test_outputs_large_enough_to_be_written_past_the_cache_are_exact(dtype, width):
    """Only rows of a multiple of 32 bytes can be, which 200 numbers of 16 bits are not."""
    count = torch.get_num_threads() * 6000
    weight, ids = torch.randint(9, (4 * count, width)).to(dtype), torch.randint(4 * count, (2 * count,))
    values, _ = cpu.gather(Arrays(weight), ids, -1, False, True)
    assert torch.equal(values, weight[ids])
    assert_identical(*(list(path.sum_duplicates(ids, values, len(weight))) for path in (cpu, reference)))


def test_a_large_lookup_of_lagging_rows_gives_what_small_ones_give():
    table = sw.Embedding(torch.get_num_threads() * 6000, 200)
    optimizer = sw.AdamW(table.parameters(), lr=0.1)
    optimizer.match_dense(table)
    for ids in torch.randint(len(table.weight), (3, 2000)):
        optimizer.zero_grad()
        table(ids).square().sum().backward()
        optimizer.step()
    ids = torch.randperm(len(table.weight))
    assert torch.equal(table(ids), torch.cat([table(few) for few in ids.split(100)]))
    assert not torch.equal(table(ids), stored(table.weight)[ids])


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("width", [1, 7, 8, 9, 15, 16, 17, 33])
def test_a_rows_last_columns_leave_its_neighbours_alone(dtype, width):
    weight = torch.randn(ROWS, width, dtype=dtype)
    stepped = run("RMSprop", weight, [(torch.tensor([5]), torch.ones(1, width, dtype=dtype))])
    stepped["weight"] = stepped["weight"] - weight
    for key in stepped.keys() - {"step"}:
        assert stepped[key].nonzero().tolist() == [[5, column] for column in range(width)]


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs a torch with Tensor.grad_dtype")
@pytest.mark.parametrize(
    ("dtype", "other"), [(torch.float32, torch.float64), (torch.bfloat16, torch.float32)]
)
def test_a_gradient_of_another_dtype_is_read_as_that(dtype, other):
    weight = nn.Parameter(torch.zeros(3, 20, dtype=dtype))
    weight.grad_dtype = other
    weight.grad = torch.sparse_coo_tensor(
        [[1]], torch.arange(20)[None].to(other), (3, 20), check_invariants=True
    )
    sw.SGD([weight], lr=1).step()
    assert torch.equal(weight, -weight.grad.to_dense().to(dtype))


def test_state_that_was_cast_between_steps_is_read_as_what_it_is():
    results = []
    for cast in (False, True):
        table = sw.Embedding.from_pretrained(torch.ones(ROWS, 3), freeze=False)
        optimizer = sw.Adam(table.parameters(), moments="touched")
        for ids in torch.tensor([[9, 2], [2, 17], [17, 9]]):
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            optimizer.step()
            if cast:
                state = optimizer.state[table.weight]
                state.update(slots=state["slots"].long(), exp_avg=state["exp_avg"].double())
        results.append(table.weight)
    assert torch.equal(*results)


def test_a_table_that_is_not_contiguous_trains_the_same():
    weight, steps = torch.randn(ROWS, 6), [(torch.tensor([1, 5, 1]), torch.randn(3, 6))] * 2
    torch.testing.assert_close(run("Adam", weight.T.contiguous().T, steps), run("Adam", weight, steps))


@pytest.mark.parametrize("eps", [0.0, 1e-8, 1e-2])
@pytest.mark.parametrize(("mean_keep", "square_keep"), [(0.9, 0.999), (0.95, 0.9), (0.8, None)])
def test_the_two_histories_agree_from_the_first_step_until_they_wrap(mean_keep, square_keep, eps):
    formula = Formula(0.0, decay=0.1, mean_keep=mean_keep, mean_gain=1 - mean_keep, mean_share=1.0, eps=eps)
    if square_keep:
        formula = formula._replace(square_keep=square_keep, square_gain=1 - square_keep, debias=1.0)
    backlogs, row = [], torch.tensor([0])
    for backend in cpu, reference:
        backlogs.append(Backlog.empty(1, row.device, None))
        table = Arrays(
            *torch.ones(2 + bool(square_keep), 1, 1), step=torch.zeros(()).double(), backlog=backlogs[-1]
        )
        for step in range(270):
            backend.step(table, row, torch.ones(1, 1), formula._replace(lr=0.01 * (step % 7)), None)
    torch.testing.assert_close(*backlogs, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("backend", [cpu, reference], ids=["numba", "torch"])
def test_a_shard_rounds_as_the_whole_table_does(backend):
    whole, gradient = torch.randn(ROWS, 40).bfloat16(), torch.randn(ROWS, 40).bfloat16()
    shard = whole[2::3].clone()
    for weight, first_row, row_step in (whole, 0, 1), (shard, 2, 3):
        table = Arrays(weight, step=torch.zeros(()).double(), first_row=first_row, row_step=row_step)
        backend.step(table, torch.arange(len(weight)), gradient[first_row::row_step], Formula(1e-3), None)
    assert torch.equal(shard, whole[2::3])
