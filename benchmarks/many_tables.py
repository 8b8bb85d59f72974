"""Models with many tables: as separate layers, and as one collection."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

import sparsewise as sw
from benchmarks.workloads import ADAM, BEHIND_TORCH, SPARSE_ADAM, Captured, Contender, Step, Workload


@dataclass(frozen=True)
class Tables(Workload):
    """`rows` and `outputs` are those of all tables together. A rank's chance falls with its `power`."""

    sizes: tuple[int, ...] = ()
    power: float = 1

    @classmethod
    def of(cls, sizes: list[int], width: int, batch: int, bag: int = 1, power: float = 1) -> Tables:
        return cls(sum(sizes), width, batch * len(sizes), True, bag, tuple(sizes), power)

    @property
    def batch(self) -> int:
        return self.outputs // len(self.sizes)

    def __str__(self) -> str:
        each = f"bags of {self.bag}" if self.bag > 1 else "ids"
        return f"{len(self.sizes)} tables, {self.rows:,} × {self.width} in all, {self.batch:,} {each} each"

    @cached_property
    def _rows_of_ranks(self) -> list[Tensor]:
        return [torch.randperm(size) for size in self.sizes]

    @cached_property
    def upstream(self) -> Tensor:
        return torch.randn(self.batch, len(self.sizes), self.width)

    def fresh_ids(self) -> Tensor:
        """Of shape [batch, tables], or [batch, tables, bag]."""
        columns, rise = [], 1 - self.power
        for rows in self._rows_of_ranks:
            share = torch.rand((self.batch, self.bag) if self.bag > 1 else (self.batch,), dtype=torch.float64)
            end = len(rows) + 1
            ranks = (1 + share * (end**rise - 1)) ** (1 / rise) if rise else end**share
            columns.append(rows[ranks.long().clamp(1, len(rows)) - 1])
        return torch.stack(columns, 1)

    def distinct_rows(self) -> int:
        return sum(len(ids.unique()) for ids in self.fresh_ids().unbind(1))


# How many values each categorical column of Criteo's Kaggle data has, hashed to a million at most.
_CRITEO = [
    1_460, 583, 10**6, 10**6, 305, 24, 12_517, 633, 3, 93_145, 5_683, 10**6, 3_194, 27, 14_992, 10**6, 10, 5_652,
    2_173, 4, 10**6, 18, 15, 286_181, 105, 142_572,
]  # fmt: skip
_HUNDRED = [round(100 * 1_000 ** (index / 99)) for index in range(100)]  # 100 to 100,000 rows
WORKLOADS = [
    Tables.of(_CRITEO, 16, 2_048),
    Tables.of(_HUNDRED, 32, 1_024),
    Tables.of(_CRITEO, 16, 2_048, bag=4),
    Tables.of(_HUNDRED, 32, 1_024, bag=4),
]
NVIDIA = Tables.of([1_600_000] * 10, 128, 104_857, power=1.05)


def _separate(layers: Any, make: Any, work: Tables, device: str) -> Step:
    """The outputs are not joined, which spares these contenders a copy that a model would make."""
    kind = partial(layers.EmbeddingBag, mode="sum") if work.bag > 1 else layers.Embedding
    tables = [kind(size, work.width, sparse=True, device=device) for size in work.sizes]
    optimizer = make([table.weight for table in tables])
    upstreams = [each.contiguous() for each in work.upstream.to(device).unbind(1)]

    def step(ids: Tensor, upstream: Tensor) -> None:
        optimizer.zero_grad()
        columns = zip(tables, ids.transpose(0, 1).contiguous().unbind(), strict=True)
        torch.autograd.backward([table(column) for table, column in columns], upstreams)
        optimizer.step()

    return step


def _collection(work: Tables, device: str, capturable: bool = False) -> Step:
    sizes = {str(index): size for index, size in enumerate(work.sizes)}
    tables = sw.EmbeddingCollection(sizes, work.width, "sum" if work.bag > 1 else None, device=device)
    optimizer = sw.Adam(tables.parameters(), capturable=capturable)

    def step(ids: Tensor, upstream: Tensor) -> None:
        optimizer.zero_grad()
        tables(ids).backward(upstream)
        optimizer.step()

    return step


COLLECTION, CAPTURED_COLLECTION = "one collection", "captured collection"
CONTENDERS: dict[str, Contender] = {
    SPARSE_ADAM: partial(_separate, nn, torch.optim.SparseAdam),
    BEHIND_TORCH: partial(_separate, nn, sw.Adam),
    ADAM: partial(_separate, sw, sw.Adam),
    COLLECTION: _collection,
    CAPTURED_COLLECTION: partial(Captured, partial(_collection, capturable=True)),
}
