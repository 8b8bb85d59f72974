"""A model with each kind of table, trained on ranks or, as the oracle, in one process on the joined batch."""

import contextlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh

import sparsewise as sw

ROWS, WIDTH, BATCH, STEPS = 101, 4, 12, 8


class Model(nn.Module):
    """With `sparse=False` it is stock torch throughout, under the same names."""

    def __init__(self, sparse=True, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        options = {"sparse": sparse, "dtype": dtype}
        embedding, bag = (sw.Embedding, sw.EmbeddingBag) if sparse else (nn.Embedding, nn.EmbeddingBag)
        self.words = nn.Embedding(ROWS, WIDTH, padding_idx=1, **options)
        self.flags = embedding(2, WIDTH, **options)  # fewer rows than ranks
        self.history = bag(ROWS, WIDTH, mode="mean", padding_idx=2, **options)
        self.head = nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, ids):
        vectors = self.words(ids) + self.words(ids // 3) + self.flags(ids % 2)
        vectors = vectors + self.history(torch.stack([ids, ids // 2], 1))
        return (self.head(vectors.float())[:, 0] - ids % 2).square().sum()


class Run(NamedTuple):
    optimizer: str = "AdamW"
    options: dict[str, Any] = {"lr": 0.02}  # noqa: RUF012
    matched: bool = False
    beside: str = "wrap"
    clip: float | None = None
    micro_batches: int = 1
    overflow_at: int | None = None  # with GradScaler
    dtype: torch.dtype = torch.float32


def batch(step, part=0):
    generator = torch.Generator().manual_seed(100 * step + part)
    return (ROWS ** torch.rand(BATCH, generator=generator)).long() - 1


def share(ids, step):
    """Unequal shares, and on every third step an empty one."""
    rank, count = place()
    if step % 3 == 2 and count > 1:
        return ids[:0] if rank == step % count else ids[(rank - step - 1) % count :: count - 1]
    return ids[rank::count]


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def cpu_mesh():
    return DeviceMesh.from_group(dist.group.WORLD, "cpu")


def build(run, sparse=True):
    """The model, what to call, and the optimizer."""
    model = called = Model(sparse, run.dtype)
    if dist.is_initialized():
        parts = sw.distributed.shard(model)
        if run.beside == "wrap":
            called = sw.distributed.wrap(model)
        else:
            fully_shard(model, mesh=cpu_mesh(), ignored_params=parts)
    optimizer = getattr(sw if sparse else torch.optim, run.optimizer)(model.parameters(), **run.options)
    if run.matched and sparse:
        optimizer.match_dense(model)
    return model, called, optimizer


def train(run, model, called, optimizer, steps):
    """Returns each step's norm and scale."""
    scaler, record = torch.amp.GradScaler("cpu", enabled=run.overflow_at is not None), []
    clip = sw.clip_grad_norm_ if model.words.sparse else nn.utils.clip_grad_norm_
    for step in steps:
        optimizer.zero_grad()
        for part in range(run.micro_batches):
            quiet = part == 0 < run.micro_batches - 1 and hasattr(called, "no_sync")
            with called.no_sync() if quiet else contextlib.nullcontext(), overflowing(model, run, step):
                loss = called(share(batch(step, part), step)) * place()[1] / BATCH
                scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = clip(model.parameters(), run.clip) if run.clip else 0
        scaler.step(optimizer)
        scaler.update()
        record.append((float(norm), scaler.get_scale()))
    return torch.tensor(record)


@contextlib.contextmanager
def overflowing(model, run, step):
    """On the last rank, one row of one table overflows. No dense layer sees it."""

    def amplify(layer, inputs, output):
        output.register_hook(lambda gradient: torch.cat([gradient[:1] * 1e38 * 1e38, gradient[1:]]))

    rank, count = place()
    if step == run.overflow_at and rank == count - 1:
        with model.flags.register_forward_hook(amplify):
            yield
    else:
        yield


def whole(state):
    return {
        name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in state.items()
    }


def outcome(run, sparse=True, steps=range(STEPS)):
    model, called, optimizer = build(run, sparse)
    record = train(run, model, called, optimizer, steps)
    return {"record": record, **whole(model.state_dict())}


def oracle(run, steps=range(STEPS)):
    """Dense torch where the run should match it. Lazy rows have no dense twin, so they face one process."""
    as_dense = run.matched and "moments" not in run.options and "max_grad_norm" not in run.options
    return outcome(run, sparse=not as_dense, steps=steps)


def assert_close(found, expected, case=None, tolerance=2e-4):
    torch.testing.assert_close(
        found, expected, atol=tolerance, rtol=1e-4, equal_nan=True, msg=lambda text: f"{case}: {text}"
    )
