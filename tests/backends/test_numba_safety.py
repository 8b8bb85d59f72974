"""The fused kernels write through raw pointers, so they must do by hand what torch does for free."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import sparsewise as sw
from library_tools import ROWS, WIDTH, assert_identical, batches, make_model, snapshot, train
from sparsewise.backends.numba import threads
from sparsewise.backends.numba.jit import cached

STEP = """
import torch, sparsewise as sw
table = sw.Embedding(4000, 64)
optimizer = sw.SGD(table.parameters(), lr=1.0)
def step():
    before = table.weight[-1, 0].item()
    optimizer.zero_grad()
    table(torch.arange(4000)).backward(upstream)
    optimizer.step()
    assert abs(table.weight[-1, 0].item() - (before - 1)) < 1e-5
upstream = torch.ones(4000, 64)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("bad", [-1, ROWS, 2**40])
@pytest.mark.parametrize("claims_coalesced", [False, True])
def test_an_id_out_of_range_is_refused_before_any_write(device, bad, claims_coalesced):
    if device == "cuda":
        pytest.skip("CUDA reports a bad index by an assertion on the device")
    model, last = make_model(), nn.Parameter(torch.zeros(ROWS, WIDTH))
    optimizer = sw.Adam([*model.parameters(), last])
    train(model, optimizer, batches(2))
    before = snapshot(model, optimizer)
    last.grad = torch.sparse_coo_tensor(
        [sorted([1, bad])],
        torch.ones(2, WIDTH),
        last.shape,
        check_invariants=False,
        is_coalesced=claims_coalesced,
    )
    with pytest.raises(IndexError, match=f"id {bad} is out of range for a table of {ROWS} rows"):
        optimizer.step()
    assert_identical(snapshot(model, optimizer), before)
    assert not last.any()
    for layer in (sw.Embedding, sw.EmbeddingBag):
        with pytest.raises(IndexError, match="out of range"):
            layer(ROWS, WIDTH)(torch.tensor([[0, bad]]))


def test_a_false_claim_to_be_coalesced_is_not_trusted():
    weight = nn.Parameter(torch.zeros(4, 1))
    weight.grad = torch.sparse_coo_tensor(
        [[1, 1]], [[1.0], [2.0]], (4, 1), check_invariants=False, is_coalesced=True
    )
    optimizer = sw.Adagrad([weight])
    optimizer.step()
    assert optimizer.state[weight]["sum"][1].item() == 9


def test_a_step_bumps_the_version_so_that_autograd_notices(device):
    model = make_model()
    pending = model[0].weight.square().sum()
    train(model, sw.Adam(model.parameters()), batches(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


def test_the_users_tensors_can_still_be_resized():
    model, ids = make_model(layer=sw.Embedding), torch.tensor([1, 2])
    train(model, sw.Adam(model.parameters()), [ids])
    assert len(ids.resize_(1000)) == len(model[0].weight.requires_grad_(False).resize_(1000, WIDTH))


@pytest.mark.parametrize("layer", [sw.Embedding, sw.EmbeddingBag])
def test_a_large_output_can_be_resized_as_torchs_can(layer):
    with torch.no_grad():
        output = layer(9, 512)(torch.zeros(4096, 1, dtype=torch.int64))
    assert len(output.resize_(8192, 512)) == 8192


@on_linux
def test_it_runs_on_as_many_threads_as_torch_is_told():
    assert threads.OPENMP
    counting = """
import os
counts = []
for wanted in (1, 5):
    torch.set_num_threads(wanted)
    before = len(os.listdir("/proc/self/task"))
    step()
    counts.append(len(os.listdir("/proc/self/task")) - before)
print(counts)
"""
    start = (
        "import torch; torch.set_num_threads(1)\n"
        "import sparsewise.backends.numba.calls, torch._dynamo, scipy.linalg\n"
    )
    assert python(start + STEP + counting).strip() == "[0, 4]"


@on_linux
def test_it_works_in_a_forked_child():
    forking = """
import os, signal
torch.set_num_threads(2)
step()
if (child := os.fork()) == 0:
    signal.alarm(100)
    step()
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""
    assert python(STEP + forking).strip() == "0"


def test_a_processor_without_wide_vectors_gives_the_same_bits():
    script = """
import torch, sparsewise as sw
torch.manual_seed(0)
torch.set_num_threads(1)
table = sw.Embedding(9000, 200)
optimizer = sw.Adam(table.parameters(), amsgrad=True)
for ids in torch.randint(9000, (2, 9000)):
    optimizer.zero_grad()
    table(ids).square().sum().backward()
    optimizer.step()
print(table.weight.view(torch.int32).sum().item())
"""
    assert python(script, NUMBA_CPU_NAME="generic") == python(script)


def test_the_kernels_free_what_they_allocate():
    counting = """
from numba.core.runtime import rtsys
step()
sw.EmbeddingBag(9, 4)(torch.tensor([[1, 2]])).sum().backward()
print(*rtsys.get_allocation_stats()[:2])
"""
    allocated, freed = map(int, python(STEP + counting, NUMBA_NRT_STATS="1").split())
    assert allocated == freed > 0


def install_copy(folder):
    shutil.copytree(
        Path(sw.__file__).parent, folder / "sparsewise", ignore=shutil.ignore_patterns("__pycache__")
    )
    return {"PYTHONPATH": str(folder), "NUMBA_CACHE_DIR": ""}


SMALL_KERNEL = """
import sparsewise as sw
from sparsewise.backends.numba.grouping import survey
assert survey(0, 0, 1) == (False, True)
"""


def test_it_works_where_no_cache_can_be_written(tmp_path):
    environment = install_copy(tmp_path)
    # Files where the folders would go stop root too, which permissions do not.
    for blocked in [
        tmp_path / "home",
        *(path.parent / "__pycache__" for path in tmp_path.rglob("__init__.py")),
    ]:
        blocked.touch()
    home = str(tmp_path / "home")
    assert str(tmp_path) in python(
        SMALL_KERNEL + "print(sw.__file__)", HOME=home, XDG_CACHE_HOME=home, **environment
    )
    assert not list(tmp_path.rglob("*.nbi"))


def test_compiled_code_is_cached_until_any_kernel_file_changes(tmp_path):
    environment = install_copy(tmp_path)
    script = SMALL_KERNEL + "print(len(survey.stats.cache_hits))"
    hits = [python(script, **environment)]
    (tmp_path / "sparsewise/backends/numba/grouping.py").touch()  # as a new checkout does
    hits.append(python(script, **environment))
    with (tmp_path / "sparsewise/backends/numba/precision.py").open("a") as file:
        file.write("\n")
    assert [*map(int, hits), int(python(script, **environment))] == [0, 1, 0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("moments", ["full", "rowwise"])
def test_a_cuda_step_does_not_wait_for_the_device(moments):
    with torch.device("cuda"):
        model = make_model()
        optimizer = sw.Adam(model.parameters(), moments=moments, max_grad_norm=1.0)
        train(model, optimizer, batches(2))
    before = model[0].weight.detach().clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(model[0].weight, before)


def test_it_runs_with_numbas_compiler_turned_off():
    script = STEP + "optimizer.match_dense(table); step(); step(); print(sw.backends.backend_name('cpu'))"
    assert python(script, NUMBA_DISABLE_JIT="1").strip() == "torch"


def test_a_full_disk_under_the_cache_is_no_error(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def double(number):
        return 2 * number

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", full)
    assert cached(double)(2) == 4
