"""Each check holds sparsewise to torch's own layers and optimizers on dense gradients, in float64.

On a CPU the kernels are interpreted, so a check takes the first of its cases, at a tiny size.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsewise as sw
from benchmarks.workloads import captured

T = TypeVar("T")
Cases = Iterator[dict[str, Any]]
PADDING = 3
_NEAR = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_UPDATES: list[tuple[str, torch.dtype, dict[str, Any]]] = [
    ("Adam", torch.bfloat16, {"amsgrad": True}),
    ("Adagrad", torch.float32, {"moments": "rowwise"}),
    ("RMSprop", torch.float32, {"moments": "touched", "momentum": 0.5, "centered": True}),
    ("SGD", torch.float32, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("AdamW", torch.float32, {}),
    ("AdamW", torch.float16, {}),
]


def _some(cases: Sequence[T], device: str, on_a_cpu: int = 1) -> Sequence[T]:
    return cases if device == "cuda" else cases[:on_a_cpu]


def _verdict(case: str, found: Tensor, expected: Tensor, limit: float) -> dict[str, Any]:
    """The distance is a share of the expected result's own size."""
    distance = ((found.double() - expected).norm() / expected.norm()).item()
    if distance <= limit:
        return {"case": case, "distance": distance}
    return {"case": case, "error": f"{case}: {distance:.2g} from dense torch, where {limit:g} is allowed."}


def _ids(rows: int, count: int, device: str) -> Tensor:
    """A few are in every batch many times, and most are rare."""
    return (rows ** torch.rand(count, device=device)).long().clamp(max=rows) - 1


def _lookup(case: str, layer: nn.Module, by_torch: Callable[[Tensor], Tensor], *inputs: Any) -> Cases:
    (weight,) = layer.parameters()
    exact = weight.detach().double().requires_grad_()
    found, expected = layer(*inputs), by_torch(exact)
    upstream = torch.randn_like(found)
    torch.autograd.backward([found, expected], [upstream, upstream.double()])
    assert weight.grad is not None and exact.grad is not None
    yield _verdict(case, found, expected, _NEAR[weight.dtype])
    yield _verdict(f"{case}, gradient", weight.grad.to_dense(), exact.grad, _NEAR[weight.dtype])


def lookups(device: str) -> Cases:
    shapes = [(3, torch.float32), (128, torch.float32), (200, torch.bfloat16), (3000, torch.float16)]
    for (width, dtype), rows in zip(_some(shapes, device), (40_000, 500, 40_000, 500), strict=False):
        table = sw.Embedding(rows, width, padding_idx=PADDING, dtype=dtype, device=device)
        for count in _some([1025, 40, 1, 1024, 60_000], device, 2):  # one program sorts up to 1,024
            table.zero_grad()
            ids = _ids(rows, count, device).index_fill_(0, torch.tensor([0], device=device), rows - 1)
            by_torch = partial(F.embedding, ids, padding_idx=PADDING)
            yield from _lookup(f"{count} ids, width {width}, {dtype}", table, by_torch, ids)
    try:
        table(torch.tensor([1, rows], device=device))
    except IndexError:
        return
    raise AssertionError("An id outside the table raised no IndexError.")


def bags(device: str) -> Cases:
    choices = [("mean", 3, torch.float32), ("weighted", 64, torch.float32), ("sum", 200, torch.bfloat16)]
    lengths = torch.tensor([0, 1, 20, 7] if device == "cpu" else [0, 1, 1000, *range(70)], device=device)
    for mode, width, dtype in _some(choices, device):
        ids, offsets = _ids(500, int(lengths.sum()), device), lengths.cumsum(0) - lengths
        scales = torch.randn(len(ids), device=device) if mode == "weighted" else None
        options: dict[str, Any] = {"mode": mode.replace("weighted", "sum"), "padding_idx": PADDING}
        table = sw.EmbeddingBag(500, width, dtype=dtype, device=device, **options)
        exact_scales = None if scales is None else scales.double()
        by_torch = partial(F.embedding_bag, ids, offsets=offsets, per_sample_weights=exact_scales, **options)
        yield from _lookup(f"{mode}, width {width}, {dtype}", table, by_torch, ids, offsets, scales)


class Twins:
    """One of our tables and its dense twin, which get the same batches through the same tensors."""

    def __init__(self, device: str, every_row: bool, dtype: torch.dtype = torch.float32) -> None:
        self.device, self.every_row = device, every_row
        self.rows, self.count, width = (2000, 700, 96) if device == "cuda" else (12, 4, 3)
        self.start = torch.randn(self.rows, width, device=device).to(dtype)
        self.table = sw.Embedding.from_pretrained(self.start.clone(), freeze=False, sparse=True)
        self.dense = nn.Embedding.from_pretrained(self.start.double(), freeze=False)
        self.model: Callable[[Tensor], Tensor] = self.table
        self.ids = self._fresh_ids()
        self.upstream = self.start.new_empty(len(self.ids), width)

    def _fresh_ids(self) -> Tensor:
        """With every row in every batch, lazy training is dense training."""
        all_rows = torch.arange(self.rows * self.every_row, device=self.device)
        return torch.cat([_ids(self.rows, self.count, self.device), all_rows])

    def use(self, name: str, match_dense: bool = False, **options: Any) -> None:
        options = {"lr": 0.1, **options}
        self.optimizer = getattr(sw, name)(self.table.parameters(), **options)
        if match_dense:
            self.optimizer.match_dense(self.table)
        ours_alone = "moments", "offload", "capturable", "max_grad_norm"
        torchs = {key: value for key, value in options.items() if key not in ours_alone}
        self.by_torch = getattr(torch.optim, name)(self.dense.parameters(), **{**torchs, "lr": 0.1})
        self.max_norm = options.get("max_grad_norm")

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.model(self.ids).backward(self.upstream)
        self.optimizer.step()

    def next_batch(self) -> None:
        """The twin takes its step at once. A gradient row's columns are equal, so "rowwise" changes nothing."""
        self.ids.copy_(self._fresh_ids())
        self.upstream.copy_(torch.rand(len(self.ids), 1, device=self.device) - 0.25)
        self.by_torch.zero_grad()
        self.dense(self.ids).backward(self.upstream.double())
        if self.max_norm:
            nn.utils.clip_grad_norm_(self.dense.parameters(), self.max_norm)
        self.by_torch.step()

    def train(self, steps: int, step: Callable[[], None] | None = None) -> None:
        for _ in range(steps if self.device == "cuda" else 2):
            self.next_batch()
            (step or self.step)()
            for optimizer in self.optimizer, self.by_torch:
                optimizer.param_groups[0]["lr"] *= 0.99

    def verdict(self, case: str) -> dict[str, Any]:
        """As a share of the distance travelled. A 16-bit table is rounded at random in each step."""
        with torch.no_grad():
            moved = self.table(torch.arange(self.rows, device=self.device)).double() - self.start
            limit = 2e-3 if self.start.dtype is torch.float32 else 0.1
            return _verdict(case, moved, self.dense.weight - self.start, limit)


def updates(device: str) -> Cases:
    for name, dtype, options in _some(_UPDATES, device, 3):
        twins = Twins(device, every_row=True, dtype=dtype)
        twins.use(name, **options)
        twins.train(5)
        yield twins.verdict(f"{name} {options}, {dtype}")


def match_dense(device: str) -> Cases:
    choices: list[tuple[str, dict[str, Any]]] = [
        ("AdamW", {"weight_decay": 0.1}),
        ("AdamW", {"moments": "touched"}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.01}),
    ]
    for name, options in _some(choices, device):
        twins = Twins(device, every_row=False)
        twins.use(name, match_dense=True, **options)
        twins.train(300)  # the history's ring wraps, and its old entries close
        yield twins.verdict(f"{name} {options}")
        twins.optimizer.flush()
        yield twins.verdict(f"{name} {options}, flushed")


def capture(device: str) -> Cases:
    """After a single step of warming up, with clipping and a schedule."""
    for matched in _some([True, False], device):
        twins, rate = Twins(device, every_row=not matched), torch.tensor(0.1, device=device)
        twins.use("AdamW", matched, lr=rate, capturable=True, max_grad_norm=1.0)
        twins.next_batch()
        twins.train(40, captured(twins.step, device, warm_up=1))
        yield twins.verdict(f"match_dense={matched}")


def offload(device: str) -> Cases:
    for matched, moments in _some([(True, "touched"), (False, "full")], device):
        twins = Twins(device, every_row=not matched)
        twins.use("AdamW", matched, offload=True, moments=moments)
        twins.train(40)
        yield twins.verdict(f"match_dense={matched}, {moments}")
        moment = twins.optimizer.state[twins.table.weight]["exp_avg"]
        if device == "cuda" and not moment.is_pinned():
            raise AssertionError(f"Offloaded moments are on {moment.device}, and not pinned.")


def compiled(device: str) -> Cases:
    for matched in _some([True, False], device):
        twins = Twins(device, every_row=not matched)
        twins.use("AdamW", matched)
        compiler = "inductor" if device == "cuda" else "aot_eager"  # Inductor is slow to build for a CPU
        twins.model = torch.compile(twins.table, backend=compiler, fullgraph=True)
        twins.train(20)
        yield twins.verdict(f"match_dense={matched}")


def one_rank(device: str) -> Cases:
    """Every collective runs, on NCCL if there is a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        backend, store = "nccl" if device == "cuda" else "gloo", Path(folder, "store").as_uri()
        torch.distributed.init_process_group(backend, store, rank=0, world_size=1)
        for way in "wrap", "shard":
            twins = Twins(device, every_row=False)
            if way == "wrap":
                twins.model = sw.distributed.wrap(twins.table)
            else:
                sw.distributed.shard(twins.table)
            twins.use("AdamW", match_dense=True, max_grad_norm=1.0)
            twins.train(20)
            yield twins.verdict(f"{way} on {backend}")
        torch.distributed.destroy_process_group()
