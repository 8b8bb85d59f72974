"""The tables and batches that are timed, and each contender's whole training step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

import sparsewise as sw

Step = Callable[[Tensor, Tensor], None]  # takes the ids and the upstream gradient
Contender = Callable[[Any, str], Step]  # takes a workload and a device


@dataclass(frozen=True)
class Workload:
    rows: int
    width: int
    outputs: int
    zipf: bool
    bag: int = 1

    def __str__(self) -> str:
        batch = f"{self.outputs:,}" + (f" bags of {self.bag}" if self.bag > 1 else "")
        return f"{self.rows:,} × {self.width}, {batch} {'Zipf' if self.zipf else 'uniform'}"

    @cached_property
    def _row_of_rank(self) -> Tensor:
        return torch.randperm(self.rows)

    @cached_property
    def upstream(self) -> Tensor:
        return torch.randn(self.outputs, self.width)

    def fresh_ids(self) -> Tensor:
        shape = (self.outputs, self.bag) if self.bag > 1 else (self.outputs,)
        if not self.zipf:
            return torch.randint(self.rows, shape)
        return self._row_of_rank[(self.rows ** torch.rand(shape, dtype=torch.float64)).long() - 1]

    def distinct_rows(self) -> int:
        return len(self.fresh_ids().unique())

    def bytes_to_move(self, distinct: float, moments: int) -> float:
        """Read each used row, write the output, read its gradient, and read and write rows and moments."""
        return 4 * self.width * (distinct + 2 * self.outputs + 2 * (1 + moments) * distinct)


WORKLOADS = [
    Workload(100_000, 256, 256, zipf=False),
    Workload(50_000, 200, 16_384, zipf=True),
    Workload(1_000_000, 64, 65_536, zipf=True),
    Workload(1_000_000, 128, 16_384, zipf=False),
    Workload(1_000_000, 64, 4_096, zipf=True, bag=20),
]
WIDE = Workload(314_287, 3_000, 1_000, zipf=False)
GPU_WORKLOADS = [
    *WORKLOADS,
    WIDE,
    Workload(250_000, 768, 65_536, zipf=True),
    Workload(10_000_000, 128, 1_048_576, zipf=True),
    Workload(10_000_000, 128, 65_536, zipf=True, bag=20),
]


def with_optimizer(
    layers: Any, make: Any, work: Workload, device: str, sparse: bool = True, match_dense: bool = False
) -> Step:
    kind = partial(layers.EmbeddingBag, mode="sum") if work.bag > 1 else layers.Embedding
    table = kind(work.rows, work.width, sparse=sparse, device=device)
    optimizer = make(table.parameters())
    if match_dense:
        optimizer.match_dense(table)

    def step(ids: Tensor, upstream: Tensor) -> None:
        optimizer.zero_grad()
        table(ids).backward(upstream)
        optimizer.step()

    return step


def captured(step: Callable[[], None], device: str, warm_up: int) -> Callable[[], None]:
    """Take `warm_up` steps, which allocate the state and compile the kernels. A CPU then replays by calling `step`."""
    if device != "cuda":
        for _ in range(warm_up):
            step()
        return step
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(warm_up):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return graph.replay


class Captured:
    """A contender's step as one CUDA graph, into which each batch's ids are copied."""

    def __init__(self, contender: Contender, work: Workload, device: str) -> None:
        self.ids = work.fresh_ids().to(device)
        # Kept, because a graph holds only the addresses of the table, its moments and its inputs.
        self.step = partial(contender(work, device), self.ids, work.upstream.to(device))
        self.replay = captured(self.step, device, warm_up=3)

    def __call__(self, ids: Tensor, upstream: Tensor) -> None:
        self.ids.copy_(ids)
        self.replay()


def _fbgemm(work: Workload, device: str) -> Step:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    on_cpu = device == "cpu"
    place = tbe.EmbeddingLocation.HOST if on_cpu else tbe.EmbeddingLocation.DEVICE
    table = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(work.rows, work.width, place, tbe.ComputeDevice.CPU if on_cpu else tbe.ComputeDevice.CUDA)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        pooling_mode=tbe.PoolingMode.SUM,  # a plain lookup is a bag of one
        learning_rate=0.01,
        device=torch.device(device),
    )
    table.split_embedding_weights()[0].normal_()
    offsets = torch.arange(work.outputs + 1, device=device) * work.bag
    return lambda ids, upstream: table(ids.view(-1), offsets).backward(upstream)


SPARSE_ADAM, DENSE, FBGEMM = "SparseAdam", "fused dense AdamW", "FBGEMM"
BEHIND_TORCH, ADAM, MATCH_DENSE, ADAGRAD = (
    "sw.Adam, torch's layers",
    "sw.Adam",
    "match_dense",
    "row-wise sw.Adagrad",
)
CONTENDERS: dict[str, Contender] = {
    SPARSE_ADAM: partial(with_optimizer, nn, torch.optim.SparseAdam),
    DENSE: partial(with_optimizer, nn, partial(torch.optim.AdamW, fused=True), sparse=False),
    FBGEMM: _fbgemm,
    BEHIND_TORCH: partial(with_optimizer, nn, sw.Adam),
    ADAM: partial(with_optimizer, sw, sw.Adam),
    MATCH_DENSE: partial(with_optimizer, sw, sw.AdamW, match_dense=True),
    ADAGRAD: partial(with_optimizer, sw, partial(sw.Adagrad, moments="rowwise")),
}
CAPTURED = "captured sw.Adam"
capturable = partial(with_optimizer, sw, partial(sw.Adam, capturable=True))
GPU_CONTENDERS: dict[str, Contender] = {
    **{name: CONTENDERS[name] for name in (SPARSE_ADAM, DENSE, BEHIND_TORCH, ADAM, MATCH_DENSE)},
    CAPTURED: partial(Captured, capturable),
}
