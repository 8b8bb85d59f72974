"""The example as users launch it, on loopback and over a network, and ranks that die."""

import contextlib
import itertools
import os
import runpy
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import sparsewise as sw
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


@contextlib.contextmanager
def without_a_launcher(commands, **variables):
    """torchrun would end the survivors itself, and so hide a hang."""
    shared = {**variables, "WORLD_SIZE": len(commands), "LOCAL_WORLD_SIZE": len(commands)}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, command in enumerate(commands):
            place = {name: str(value) for name, value in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()}
            processes.append(stack.enter_context(subprocess.Popen(command, env=ENVIRONMENT | place, **PIPES)))
            stack.callback(processes[-1].kill)
        yield processes


def example(folder, steps):
    return [EXAMPLE, "--shard", f"--checkpoint={folder}", f"--rows={ROWS}", f"--steps={steps}"]


def train(rank, folder, steps, sharded=True):
    runpy.run_path(EXAMPLE)["train"](folder, steps, ROWS, torch.device("cpu"), sharded)


def weights_in(folder, step):
    dcp_to_torch_save(folder / f"step-{step}", folder / "whole.pt")
    return torch.load(folder / "whole.pt", weights_only=False)["model"]


def test_a_killed_rank_ends_the_others_and_torchrun_resumes_exactly(ranks, tmp_path):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    commands = [[sys.executable, *example(broken, 1_000_000)]] * 2
    with without_a_launcher(commands, MASTER_ADDR="127.0.0.1", MASTER_PORT=port) as (survivor, victim):
        assert any("saved" in line for line in survivor.stdout), survivor.stderr.read()
        victim.kill()
        _, errors = survivor.communicate(timeout=120)  # gloo's own time limit is 30 minutes
        assert survivor.returncode != 0 and "RuntimeError" in errors

    steps = runpy.run_path(EXAMPLE)["saved_steps"](broken)[-1] + 5
    (broken / f"step-{steps + 1}").mkdir()  # as a crash in the middle of a save leaves it
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    resumed = subprocess.run([*torchrun, *on_loopback, *example(broken, steps)], env=ENVIRONMENT, **PIPES)
    assert resumed.returncode == 0, resumed.stderr
    assert f"resuming after step {steps - 5}" in resumed.stdout

    ranks.run(train, unbroken, steps, count=2)
    torch.testing.assert_close(weights_in(broken, steps), weights_in(unbroken, steps), rtol=0, atol=0)


def test_the_example_resumes_with_or_without_shards_on_other_ranks(ranks, tmp_path):
    for steps, count, sharded in (2, 2, False), (4, 3, True), (6, 2, False):
        ranks.run(train, tmp_path / "moved", steps, sharded, count=count)
    ranks.run(train, tmp_path / "still", 6, False, count=1)
    moved, still = (weights_in(tmp_path / name, 6) for name in ("moved", "still"))
    torch.testing.assert_close(moved, still, rtol=0, atol=1e-4)


@pytest.fixture
def two_hosts():
    """The commands that enter two new network namespaces, which a cable joins to each other and nothing else."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"needs {missing[0]}")
    with contextlib.ExitStack() as stack:

        def new_host(command):
            holder = subprocess.Popen(
                [*command, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, **PIPES
            )
            if not stack.enter_context(holder).stdout.readline():
                pytest.skip(f"cannot make a network namespace: {holder.stderr.read().strip()}")
            return [
                "nsenter",
                f"--target={holder.pid}",
                "--user",
                "--net",
                "--preserve-credentials",
            ], holder.pid

        def ip(host, arguments):
            if (done := subprocess.run([*host, "ip", *arguments.split()], **PIPES)).returncode:
                pytest.skip(f"cannot join two network namespaces: {done.stderr.strip()}")

        first, _ = new_host(["unshare", "--map-root-user", "--net"])
        second, pid = new_host([*first, "unshare", "--net"])
        ip(first, f"link add name cable type veth peer name cable netns {pid}")
        for number, host in enumerate((first, second), 1):
            ip(host, f"address add 192.0.2.{number}/24 dev cable")
            ip(host, "link set cable up")
            ip(host, "link set lo up")
        yield first, second


def test_two_hosts_on_a_network_train_as_one_rank(two_hosts, ranks, tmp_path):
    commands = [[*host, sys.executable, *example(tmp_path / "two", 5)] for host in two_hosts]
    network = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "cable"}
    with without_a_launcher(commands, **network) as processes:
        for process in processes:
            _, errors = process.communicate(timeout=300)
            assert process.returncode == 0, errors
    ranks.run(train, tmp_path / "one", 5, count=1)
    two, one = (weights_in(tmp_path / name, 5) for name in ("two", "one"))
    torch.testing.assert_close(two, one, rtol=0, atol=1e-4)


@pytest.mark.timeout(100)  # a rank that is left waiting gives up after 120 s
@pytest.mark.parametrize(
    ("how", "calls_before", "count", "dying"),
    [
        *(("wrap", 0, count, dying) for count, dying in [(2, 0), (3, 0), (3, 1), (3, 2)]),
        ("shard", 1, 3, 0),  # the ids
        ("shard", 2, 3, 1),  # the rows
        ("shard", 4, 3, 2),  # their gradients
    ],
)
def test_a_rank_that_dies_in_the_middle_of_an_exchange_ends_the_others(
    ranks, how, calls_before, count, dying
):
    def die(rank):
        table, calls = torch.nn.Embedding(99, 8, sparse=True), itertools.count()
        if how == "shard":
            sw.distributed.shard(table)
        model = sw.distributed.wrap(table)
        name = "broadcast" if how == "wrap" else "all_to_all_single"
        collective = getattr(dist, name)

        def once_it_is_dead(*arguments, **options):
            if next(calls) == calls_before:
                if rank == dying:
                    os._exit(9)
                time.sleep(0.3)
            return collective(*arguments, **options)

        with mock.patch.object(dist, name, once_it_is_dead), pytest.raises(RuntimeError, match="gloo"):
            model(torch.arange(9)).sum().backward()

    with pytest.raises(ChildProcessError, match=f"Rank {dying}"):
        ranks.run(die, count=count)


@pytest.mark.timeout(100)  # a rank that is left waiting gives up after 120 s
def test_the_courses_ranks_name_a_dead_process_and_replace_it(ranks):
    with pytest.raises(ChildProcessError, match="Rank 2"):
        ranks.run(lambda rank: rank == 2 and os._exit(1))

    def leave_the_others_waiting(rank):
        parallel = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        (parallel(torch.ones(1)) * (1 / (rank - 2))).backward()

    with pytest.raises(ZeroDivisionError):
        ranks.run(leave_the_others_waiting)
