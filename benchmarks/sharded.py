"""Step time, memory, balance and traffic of sharded tables, on gloo: python -m benchmarks.sharded

TorchRec takes part if it is installed. docs/distributed.md says how.
"""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

import sparsewise as sw
from benchmarks.many_tables import WORKLOADS, Tables
from sparsewise.course.ranks import Ranks

CRITEO = Tables.of(list(WORKLOADS[0].sizes), width=64, batch=2_048)
RATE, STEPS_A_ROUND = 0.01, 5
OURS, TORCHREC = "shard, one collection", "TorchRec, table-wise"

Step = Callable[[Any], None]


class Layers(nn.ModuleList):
    """The same tables as layers of their own, each of which makes its own exchange."""

    def forward(self, ids: Tensor) -> Tensor:
        return torch.stack([layer(column) for layer, column in zip(self, ids.unbind(1), strict=True)], 1)


def collection(work: Tables, device: str = "meta") -> nn.Module:
    sizes = {f"t{place}": size for place, size in enumerate(work.sizes)}
    return sw.EmbeddingCollection(sizes, work.width, device=device)


def layers(work: Tables) -> nn.Module:
    return Layers(sw.Embedding(size, work.width, device="meta") for size in work.sizes)


def with_head(work: Tables, tables: nn.Module) -> nn.Sequential:
    return nn.Sequential(tables, nn.Flatten(), nn.Linear(len(work.sizes) * work.width, 1))


def stepping(model: Callable[[Any], Tensor], optimizer: torch.optim.Optimizer) -> Step:
    def step(batch: Any) -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def ours(work: Tables, make_tables: Callable[[Tables], nn.Module], sharded: bool = True) -> Step:
    model = with_head(work, make_tables(work))
    if sharded:
        sw.distributed.shard(model)
    tables: dict[str, Any] = {"params": model[0].parameters(), "moments": "rowwise"}
    optimizer = sw.Adagrad([tables, {"params": model[2].parameters()}], lr=RATE)
    return stepping(sw.distributed.wrap(model), optimizer)


def torchrec_step(work: Tables) -> Step:
    """Row-wise Adagrad, fused into the backward pass, with TorchRec's own plan for whole tables."""
    import torchrec
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
    from torchrec.distributed.sharding_plan import get_default_sharders
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    class Pooled(nn.Module):
        def __init__(self, bags: nn.Module) -> None:
            super().__init__()
            self.bags = bags

        def forward(self, batch: Any) -> Tensor:
            return self.bags(batch).values()

    tables = [
        torchrec.EmbeddingBagConfig(size, work.width, f"t{place}", feature_names=[f"t{place}"])
        for place, size in enumerate(work.sizes)
    ]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": RATE})
    model = with_head(work, Pooled(bags))
    whole = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    planner = EmbeddingShardingPlanner(
        Topology(dist.get_world_size(), "cpu"), work.batch, constraints={each.name: whole for each in tables}
    )
    plan = planner.collective_plan(model, get_default_sharders(), dist.group.WORLD)
    parallel = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan)
    return stepping(parallel, torch.optim.Adagrad(model[2].parameters(), lr=RATE))


def for_torchrec(ids: Tensor) -> Any:
    from torchrec import KeyedJaggedTensor

    names = [f"t{place}" for place in range(ids.shape[1])]
    lengths = torch.ones(ids.numel(), dtype=torch.int32)
    return KeyedJaggedTensor(names, ids.T.flatten(), lengths=lengths)


CONTENDERS: dict[str, Callable[[Tables], Step]] = {
    OURS: partial(ours, make_tables=collection),
    "shard, a layer for each table": partial(ours, make_tables=layers),
    "wrap, whole on every rank": partial(ours, make_tables=partial(collection, device="cpu"), sharded=False),
    TORCHREC: torchrec_step,
}


def step_times(rank: int, work: Tables, names: list[str], rounds: int) -> dict[str, list[float]]:
    """Milliseconds a step, in each round. Batches are made, in each contender's format, outside the timing."""
    steps = {name: CONTENDERS[name](work) for name in names}
    torch.manual_seed(0)
    work.fresh_ids()  # the ranks agree on which rows are popular
    torch.manual_seed(1 + rank)
    times = defaultdict(list)
    for round_ in range(rounds):
        drawn = [work.fresh_ids() for _ in range(1 + STEPS_A_ROUND)]
        for name in reversed(names) if round_ % 2 else names:
            warm_up, *batches = map(for_torchrec, drawn) if name == TORCHREC else drawn
            steps[name](warm_up)
            dist.barrier()
            start = time.perf_counter()
            for batch in batches:
                steps[name](batch)
            dist.barrier()
            times[name].append(1e3 * (time.perf_counter() - start) / len(batches))
    return times


def sorted_by_frequency(work: Tables) -> Tensor:
    """Zipf ids, where each table's id 0 is its most frequent."""
    shares = torch.rand(work.batch, len(work.sizes), dtype=torch.float64)
    return ((torch.tensor(work.sizes) + 1) ** shares).long() - 1


def bytes_held(rank: int, work: Tables, sharded: bool) -> int:
    """The memory under the table and under Adam's state, after a step."""
    tables: Any = collection(work, "meta" if sharded else "cpu")
    if sharded:
        sw.distributed.shard(tables)
    optimizer = sw.Adam(tables.parameters())
    stepping(tables, optimizer)(sorted_by_frequency(work))
    held = [tables.weight, *optimizer.state[tables.weight].values()]
    return sum(each.untyped_storage().nbytes() for each in held)


def rows_and_bytes(rank: int, work: Tables) -> tuple[int, float]:
    """The rows that this rank updates in a step, and all that it writes to its sockets."""
    tables: Any = collection(work)
    sw.distributed.shard(tables)
    step = stepping(tables, sw.SGD(tables.parameters(), lr=RATE))
    torch.manual_seed(rank)
    step(sorted_by_frequency(work))
    before = psutil.Process().io_counters().write_chars
    for _ in range(STEPS_A_ROUND):
        step(sorted_by_frequency(work))
    sent = psutil.Process().io_counters().write_chars - before
    return tables.weight.grad._nnz(), sent / STEPS_A_ROUND


def report_times(ranks: Ranks, work: Tables, rounds: int) -> None:
    names = [name for name in CONTENDERS if name != TORCHREC or importlib.util.find_spec("torchrec")]
    times = ranks.run(step_times, work, names, rounds, count=2)[0]
    print("| two ranks | ms a step (quartiles) | over the sharded collection |\n|---|---|---|")
    for name in names:
        low, median, high = statistics.quantiles(times[name], n=4, method="inclusive")
        ratio = statistics.median(theirs / our for theirs, our in zip(times[name], times[OURS], strict=True))
        print(f"| {name} | {median:.1f} ({low:.1f}–{high:.1f}) | {ratio:.2f} |")
    note = "TorchRec's ratio should be 2.5 or more." if TORCHREC in names else "TorchRec is not installed."
    print(f"\n{note}\n")


def report_scaling(ranks: Ranks, work: Tables) -> None:
    (whole,), parts = ranks.run(bytes_held, work, False, count=1), ranks.run(bytes_held, work, True, count=4)
    _, by_two = zip(*ranks.run(rows_and_bytes, work, count=2), strict=True)
    rows, by_eight = zip(*ranks.run(rows_and_bytes, work, count=8), strict=True)
    measures = [
        ("MB of table and moments: a rank of four, one process", max(parts) / 1e6, whole / 1e6, 0.28),
        ("rows a step on eight ranks: the busiest rank, the mean", max(rows), statistics.mean(rows), 1.3),
        (
            "kB that the busiest rank sends a step: of eight, of two",
            max(by_eight) / 1e3,
            max(by_two) / 1e3,
            2.5,
        ),
    ]
    print("| measure | figures | ratio | at most |\n|---|---|---|---|")
    for label, first, second, target in measures:
        print(f"| {label} | {first:,.0f}, {second:,.0f} | {first / second:.2f} | {target} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="turns that each contender gets")
    rounds = parser.parse_args().rounds
    if rounds < 2:
        parser.error("--rounds must be at least 2")
    print(f"{CRITEO} on a rank; one thread a rank; torch {torch.__version__}\n")
    ranks = Ranks(8)
    try:
        report_times(ranks, CRITEO, rounds)
        report_scaling(ranks, CRITEO)
    finally:
        ranks.close()


if __name__ == "__main__":
    main()
