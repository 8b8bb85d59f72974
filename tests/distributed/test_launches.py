"""Kill one rank of the example, and resume under torchrun."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sparsewise.course.ranks import LOOPBACK

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "train_distributed.py")
ENVIRONMENT = {
    **os.environ,
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
ROWS = 2_000


def start_without_a_launcher(arguments, count):
    """torchrun would end the survivors itself, and so hide a hang."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    places = ({**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in range(count))
    return [
        subprocess.Popen(
            [sys.executable, *arguments], env=ENVIRONMENT | {k: str(v) for k, v in place.items()}, **PIPES
        )
        for place in places
    ]


def test_a_killed_rank_ends_the_others_and_the_run_resumes_exactly(ranks, tmp_path):
    checkpoint, unbroken = tmp_path / "run.pt", tmp_path / "unbroken.pt"
    example = [EXAMPLE, f"--checkpoint={checkpoint}", f"--rows={ROWS}"]
    processes = start_without_a_launcher([*example, "--steps=1000000"], 3)
    try:
        assert any("saved" in line for line in processes[0].stdout), processes[0].stderr.read()
        processes[2].kill()
        for survivor in processes[:2]:
            _, errors = survivor.communicate(timeout=120)  # gloo's own time limit is 30 minutes
            assert survivor.returncode != 0 and "RuntimeError" in errors and "loss.backward()" in errors
    finally:
        for process in processes:
            process.kill()
            process.wait()

    steps = torch.load(checkpoint)["step"] + 10
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    resumed = subprocess.run(
        [*torchrun, *on_loopback, *example, f"--steps={steps}"], env=ENVIRONMENT, **PIPES
    )
    assert resumed.returncode == 0, resumed.stderr
    assert resumed.stdout.count("saved") == 1  # it did not start again from the first step

    ranks.run(lambda rank: runpy.run_path(EXAMPLE)["train"](unbroken, steps, ROWS, torch.device("cpu")))
    torch.testing.assert_close(torch.load(checkpoint)["model"], torch.load(unbroken)["model"], rtol=0, atol=0)


DIES_MID_EXCHANGE = """
import os, sys, time, torch, torch.distributed as dist, sparsewise as sw
dist.init_process_group("gloo")
parallel, broadcast = sw.distributed.wrap(torch.nn.Embedding(99, 8, sparse=True)), dist.broadcast
parallel(torch.arange(9)).sum().backward()

def once_it_is_dead(*arguments, **options):
    if dist.get_rank() == int(sys.argv[1]):
        os._exit(9)
    time.sleep(0.3)
    return broadcast(*arguments, **options)

dist.broadcast = once_it_is_dead
parallel(torch.arange(9)).sum().backward()
"""


@pytest.mark.parametrize(("count", "dying"), [(2, 0), (3, 0), (3, 1), (3, 2)])
def test_a_rank_that_dies_between_the_counts_and_the_rows_ends_the_others(count, dying):
    processes = start_without_a_launcher(["-c", DIES_MID_EXCHANGE, str(dying)], count)
    try:
        errors = [process.communicate(timeout=120)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert processes[dying].returncode == 9
    assert ["RuntimeError" in text for text in errors] == [rank != dying for rank in range(count)]


@pytest.mark.timeout(100)  # a rank that is left waiting gives up after 120 s
def test_the_courses_ranks_name_a_dead_process_and_replace_it(ranks):
    with pytest.raises(ChildProcessError, match="Rank 2"):
        ranks.run(lambda rank: rank == 2 and os._exit(1))

    def leave_the_others_waiting(rank):
        parallel = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        (parallel(torch.ones(1)) * (1 / (rank - 2))).backward()

    with pytest.raises(ZeroDivisionError):
        ranks.run(leave_the_others_waiting)
