"""`diagnose` beside FSDP2: each of its failures is found, and none is left after `shard`."""

import re

import pytest
import torch
from shard_tools import cpu_mesh
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import sparsewise as sw


def under_fsdp(model):
    return fully_shard(model, mesh=cpu_mesh())


def table_left_out(model):
    return fully_shard(model, mesh=cpu_mesh(), ignored_params={model[0].weight})


def sharded(model):
    return fully_shard(model, mesh=cpu_mesh(), ignored_params=sw.distributed.shard(model))


def dense_table_left_out(model):
    model[0].sparse = False
    return table_left_out(model)


@pytest.mark.parametrize(
    ("spread", "clip", "expected"),
    [
        (under_fsdp, sw.clip_grad_norm_, {"fsdp-refused"}),
        (table_left_out, sw.clip_grad_norm_, {"replicas-drift"}),
        (dense_table_left_out, nn.utils.clip_grad_norm_, {"mixed-clipping"}),
        (sharded, sw.clip_grad_norm_, set()),
        (sw.distributed.wrap, sw.clip_grad_norm_, set()),
    ],
)
def test_findings(ranks, spread, clip, expected):
    def codes(rank):
        torch.manual_seed(0)
        model = spread(nn.Sequential(nn.Embedding(6, 2, sparse=True), nn.Linear(2, 1)))
        optimizer = sw.Adam(model.parameters(), lr=0.1)

        def step():
            optimizer.zero_grad()
            model(torch.tensor([rank, 2])).square().sum().backward()
            clip(model.parameters(), 1.0)
            optimizer.step()

        return sw.diagnose(model, optimizer, step).codes

    assert ranks.run(codes, count=2) == [expected] * 2


PROGRAM = """
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(6, 2, sparse=True), nn.Linear(2, 6))
{spread}
optimizer = sw.Adam(model.parameters(), lr=0.1)
def step():
    optimizer.zero_grad()
    model(torch.tensor([rank, 2])).square().sum().backward()
    {clip}
    optimizer.step()
report = sw.diagnose(model, optimizer, step)
"""
LEFT_OUT = "fully_shard(model, ignored_params={model[0].weight})"
DENSE_BESIDE_FSDP = {
    "spread": "model[0].sparse = False; " + LEFT_OUT,
    "clip": "nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
}
TIED_UNDER_DDP = "model[1].weight = model[0].weight; model = DistributedDataParallel(model)"


@pytest.mark.parametrize(
    ("code", "fault", "number", "mended"),
    [
        ("fsdp-refused", {"spread": "fully_shard(model)"}, 0, {"spread": "{}"}),
        ("replicas-drift", {"spread": LEFT_OUT}, 0, {"spread": "fully_shard(model, ignored_params={})"}),
        ("replicas-drift", {"spread": ""}, 1, {"spread": "{}"}),
        (
            "mixed-clipping",
            DENSE_BESIDE_FSDP,
            0,
            {"spread": "fully_shard(model, ignored_params=sw.distributed.shard(model))", "clip": "{}"},
        ),
        ("ddp-refused", {"spread": TIED_UNDER_DDP}, 0, {"spread": "model[1].weight = model[0].weight; {}"}),
    ],
)
def test_the_remedy_runs_as_printed(ranks, code, fault, number, mended):
    def codes_after(rank):
        def diagnosed(spread, clip=""):
            tools = {"fully_shard": fully_shard, "DistributedDataParallel": DistributedDataParallel}
            names = {"rank": rank, "torch": torch, "nn": nn, "sw": sw, **tools}
            exec(PROGRAM.format(spread=spread, clip=clip), names)
            return names["report"]

        remedy = next(each.remedy for each in diagnosed(**fault) if each.code == code)
        piece = re.findall("`(.+?)`", remedy)[number]
        return diagnosed(**{part: line.format(piece) for part, line in mended.items()}).codes

    left = {"dense-gradient"} if code == "ddp-refused" else set()  # the tie is still there
    assert ranks.run(codes_after, count=2) == [left] * 2


@pytest.mark.parametrize("matched", [False, True])
def test_a_sharded_run_goes_on_as_if_it_had_not_been_diagnosed(ranks, matched):
    def trained(rank, diagnosed):
        torch.manual_seed(0)
        model = sharded(nn.Sequential(nn.Embedding(6, 2, sparse=True), nn.Linear(2, 1)))
        optimizer = sw.Adam(model.parameters(), lr=0.1)
        if matched:
            optimizer.match_dense(model)

        def step():
            optimizer.zero_grad()
            model(torch.tensor([rank, 2])).square().sum().backward()
            optimizer.step()

        step()
        if diagnosed:
            sw.diagnose(model, optimizer, step)
        step()
        return [each.full_tensor() for each in model.state_dict().values()]

    torch.testing.assert_close(ranks.run(trained, True, count=2), ranks.run(trained, False, count=2))
