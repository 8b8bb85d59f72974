"""What is particular to the GPU kernels. Without a GPU they are interpreted, and compiled for real cards."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_agreement import ROWS, some_steps, train, trained

import sparsewise as sw
from library_tools import assert_identical
from sparsewise import backends
from sparsewise.backends.formula import Formula
from sparsewise.backends.protocol import Arrays

calls = pytest.importorskip("sparsewise.backends.triton.calls")
launching, plans = (sys.modules[f"sparsewise.backends.triton.{name}"] for name in ("launching", "plans"))
KERNELS = "group_few to_keys mark_runs gather pool sum_chunks sum_long_runs update count_step".split()  # noqa: SIM905
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def unchecked(monkeypatch):
    """As in a new process."""
    for name in "passed", "problems", "_forced":
        monkeypatch.setattr(calls, name, {})
    monkeypatch.setattr(plans, "_summer", functools.cache(plans._summer.__wrapped__))


def on_each_launch(monkeypatch, act):
    """`act` gets the launcher, its arguments, and a function that makes the launch."""
    launch = launching.Launcher.__call__
    monkeypatch.setattr(
        launching.Launcher,
        "__call__",
        lambda self, items, *arguments: act(self, arguments, lambda: launch(self, items, *arguments)),
    )


@pytest.mark.parametrize("card", [75, 90])
def test_every_kernel_compiles_without_atomics(card):
    script = Path(__file__).with_name("build_for_cards.py")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(script.parents[2]), *sys.path])
    done = subprocess.run(
        [sys.executable, script, str(card)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    builds = list(map(json.loads, done.stdout.splitlines()))
    assert {build["kernel"] for build in builds} == set(KERNELS)
    assert all(build["bytes"] and not build["atomics"] for build in builds)


@pytest.mark.parametrize(("choice", "width"), [("row-wise Adagrad", 1100), ("match_dense AdamW", 300)])
@pytest.mark.parametrize("layer", [sw.Embedding, sw.EmbeddingBag])
def test_the_tiles_of_a_gpu_give_the_bits_of_the_interpreters(
    triton, monkeypatch, request, choice, width, layer
):
    """These rows are wider than a tile, and the ids take several programs."""
    weight, steps = torch.randn(ROWS, width), some_steps(2, width, torch.float32, ids=20)
    steps = [
        (torch.stack([ids, ids * 0], 1), upstream) if layer is sw.EmbeddingBag else (ids, upstream)
        for ids, upstream in steps
    ]
    found = trained(choice, weight, steps, layer)
    with backends.using("torch"):
        torch.testing.assert_close(found, trained(choice, weight, steps, layer), check_device=False)
    if launching.INTERPRETED:
        request.getfixturevalue("unchecked")
        monkeypatch.setattr(launching, "TILE_SCALE", 1)
        monkeypatch.setattr(calls.selfcheck, "check", lambda plan: None)  # too slow with small tiles
        assert_identical(trained(choice, weight, steps, layer), found)


def test_a_row_past_two_to_the_31_elements_is_addressed(triton):
    """On a CPU, the pages that are not written cost nothing."""
    table = torch.empty(2**21 + 1, 1024, dtype=torch.float16)
    table[-1] = 1
    parameter = torch.nn.Parameter(table)
    optimizer = sw.SGD([parameter], lr=0.5)
    sw.rows(parameter, [2**21]).sum().backward()
    optimizer.step()
    assert (table[-1] == 0.5).all()


def train_with(kernel):
    """A short run that needs this kernel. Gives the weights."""
    torch.manual_seed(0)
    table = (sw.EmbeddingBag if kernel == "pool" else sw.Embedding)(ROWS, 3)
    optimizer = sw.Adam(table.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        table(torch.randint(ROWS, (9, 4))).square().sum().backward()
        optimizer.step()
    return table.weight.detach()


def do_nothing(kernel):
    return lambda launcher, arguments, launch: launcher.kernel.fn.__name__ == kernel or launch()


def not_forced(monkeypatch):
    """A CPU takes the kernels only when they are forced, so take that back on the way."""
    serve = calls.serve
    monkeypatch.setattr(backends, "_triton", lambda *_: lambda device, forced: serve(device, False))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_that_does_nothing_is_found_and_torch_takes_over(triton, unchecked, monkeypatch, kernel):
    with backends.using("torch"):
        expected = train_with(kernel)
    on_each_launch(monkeypatch, do_nothing(kernel))
    not_forced(monkeypatch)
    with pytest.warns(UserWarning, match="Triton's kernels fail.*plain torch there") as caught:
        torch.testing.assert_close(train_with(kernel), expected)
    assert len(caught) == 1 and backends.backend_name(DEVICE) == "torch"


def test_a_forced_kernel_that_fails_raises_before_any_write(triton, unchecked, monkeypatch):
    on_each_launch(monkeypatch, do_nothing("update"))
    table = sw.Embedding(ROWS, 3)
    before, optimizer = table.weight.detach().clone(), sw.SGD(table.parameters(), lr=1.0)
    table(torch.tensor([1])).sum().backward()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"updated rows.*SPARSEWISE_KERNELS=triton forces them"):
            optimizer.step()
    assert torch.equal(table.weight, before)


def test_where_it_cannot_build_it_warns_once_and_uses_torch(unchecked, monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    on_each_launch(monkeypatch, no_compiler)
    with pytest.warns(UserWarning, match="Failed to find C compiler.*plain torch") as caught:
        assert [calls.serve(DEVICE, False).NAME for _ in range(2)] == ["torch"] * 2
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        calls.serve(DEVICE, True)


def test_a_wrong_catch_up_is_found_in_a_capturable_step_with_fillers(triton, unchecked, monkeypatch):
    def skip_sweeps(launcher, arguments, launch):
        if launcher.kernel.fn.__name__ != "update" or arguments[-3] is not None:
            launch()

    on_each_launch(monkeypatch, skip_sweeps)
    not_forced(monkeypatch)
    ours, ids = sw.Embedding(ROWS, 3), torch.tensor([4, 4, 9, 4])
    theirs = torch.nn.Embedding.from_pretrained(ours.weight.detach().clone(), freeze=False)
    optimizer, dense = sw.AdamW(ours.parameters(), capturable=True), torch.optim.AdamW(theirs.parameters())
    optimizer.match_dense(ours)
    with pytest.warns(UserWarning, match="updated rows"):
        train(ours, optimizer, [(ids, torch.ones(4, 3))])
    train(theirs, dense, [(ids, torch.ones(4, 3))])
    torch.testing.assert_close(ours.weight.detach(), theirs.weight.detach())


def test_the_check_leaves_the_random_state_and_ignores_torchs_defaults(unchecked, monkeypatch):
    form = plans.Form(DEVICE, torch.float32, 2, aligned=False, moments=("mean", "square", "slots"), lags=True)
    before = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.inference_mode(), torch.autocast(DEVICE.type):
            calls._admit(
                plans.Kind("pool", form, (torch.int32, torch.int32, torch.int32, torch.float32), True)
            )
    finally:
        torch.set_default_dtype(torch.float32)
    assert not calls.problems and {kind.call for kind in calls.passed} == {"pool", "catch_up"}
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("layer", ["Embedding", "EmbeddingBag", "compiled"])
def test_after_one_step_no_kernel_is_new(triton, unchecked, monkeypatch, layer):
    """A capture may follow. And a launcher trusts each call to have the dtypes of its first."""
    first_dtypes, warm = {}, []

    def watch(launcher, arguments, launch):
        assert not warm or launcher in first_dtypes
        dtypes = [getattr(each, "dtype", type(each)) for each in arguments]
        assert first_dtypes.setdefault(launcher, dtypes) == dtypes
        launch()

    on_each_launch(monkeypatch, watch)
    table = (sw.EmbeddingBag if layer == "EmbeddingBag" else sw.Embedding)(ROWS, 3)
    optimizer = sw.AdamW(table.parameters(), lr=torch.tensor(0.1), capturable=True)
    optimizer.match_dense(table)
    model = torch.compile(table, backend="aot_eager", fullgraph=True) if layer == "compiled" else table
    for count in 2, 20, plans.FEW_IDS + 2:
        optimizer.zero_grad()
        model(torch.randint(ROWS, (count // 2, 2))).sum().backward()
        optimizer.step()
        warm.append(True)
    optimizer.flush()
    assert {launcher.kernel.fn.__name__ for launcher in first_dtypes} >= set(KERNELS) - {"gather", "pool"}


def test_a_denormal_second_moment_gives_torchs_step(triton):
    """A card's quick square root takes it for 0."""
    ours = sw.Embedding.from_pretrained(torch.zeros(1, 4), freeze=False, sparse=True)
    theirs = torch.nn.Embedding.from_pretrained(torch.zeros(1, 4), freeze=False)
    for table, home in (ours, sw), (theirs, torch.optim):
        optimizer = home.Adam(table.parameters(), lr=0.01, eps=1e-20)
        train(table, optimizer, [(torch.tensor([0]), torch.full((1, 4), 1e-18))])
    torch.testing.assert_close(ours.weight, theirs.weight, rtol=1e-4, atol=0)


def test_a_shard_rounds_as_its_rows_do_in_the_whole_table(triton):
    weight, gradient, formula = torch.randn(12, 40).bfloat16(), torch.randn(12, 40).bfloat16(), Formula(1e-2)
    shard, expected = weight[2::3].clone(), weight.clone()
    steps = torch.zeros((), dtype=torch.float64)
    arrays = Arrays(shard, step=steps.clone(), first_row=2, row_step=3)
    calls.step(arrays, torch.arange(4), gradient[2::3], formula, None)
    calls.step(Arrays(expected, step=steps), torch.arange(12), gradient, formula, None)
    assert torch.equal(shard, expected[2::3]) and not torch.equal(expected, weight)


def test_a_step_passes_over_rows_outside_the_table(triton):
    """A step that never waits is launched before anyone has heard the verdict on its ids."""
    memory = torch.zeros(6, 4)
    table = Arrays(memory[1:4], step=torch.zeros((), dtype=torch.float64))
    calls.step(table, torch.tensor([-1, 1, 3, 4]), torch.ones(4, 4), Formula(1.0), None)
    assert memory[:, 0].tolist() == [0, 0, -1, 0, 0, 0]
