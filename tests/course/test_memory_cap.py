import sys
import time

import pytest
import torch

from sparsewise import course
from sparsewise.course import memory

MB = 10**6
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
]


@pytest.mark.parametrize("device", DEVICES)
def test_peak_bytes_sees_a_tensor_that_is_gone_by_the_end(device):
    def work():
        held = torch.ones(200 * MB, dtype=torch.uint8, device=device)
        time.sleep(0.1)
        del held

    assert memory.peak_bytes(work, torch.device(device)) == pytest.approx(200 * MB, rel=0.1)


@pytest.mark.parametrize("device", DEVICES)
def test_the_cap_allows_what_fits_and_torch_refuses_the_rest(device, capsys):
    if not memory.can_cap(torch.device(device)):
        pytest.skip("needs Linux or CUDA")

    def allocate(n_bytes):
        return torch.ones(n_bytes, dtype=torch.uint8, device=device)

    def work(first, rows):
        fits = allocate(first * rows)
        return fits, allocate(101 * rows)

    with course.expect_error(RuntimeError, "memory"):
        memory.run_capped(200 * MB, torch.device(device), work, 150, rows=MB)
    shown = capsys.readouterr().err
    assert "in work" in shown and "in allocate" in shown  # the child's own frames
    assert "101000000 bytes" in shown or device == "cuda"
    assert len(allocate(300 * MB)) == 300 * MB  # this process has no cap


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is exact only on Linux")
def test_the_peak_counts_blocks_that_the_allocator_had_kept():
    def work():
        blocks = [torch.ones(1_000_000) for _ in range(20)]
        time.sleep(0.1)
        return blocks

    work()  # freeing these makes glibc serve their size from its heap
    pinned = work()[-1]  # while the last block lives, the heap cannot shrink
    assert 70e6 < memory.peak_bytes(work, torch.device("cpu")) < 100e6
    del pinned


def test_what_only_a_first_run_allocates_is_not_in_the_peak():
    compiled = []

    def train(width, rows):
        if not compiled:
            compiled.append(torch.ones(100 * MB, dtype=torch.uint8))
        table = torch.ones(rows, width, dtype=torch.uint8)
        time.sleep(0.1)
        return table

    assert memory.peak_of(torch.device("cpu"), train, 100, rows=MB) == pytest.approx(100 * MB, rel=0.1)
