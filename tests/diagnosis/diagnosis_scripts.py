"""Small training scripts, and a fingerprint of everything that a step may change."""

import random

import numpy as np
import torch
from torch import nn

# These take several processes: see test_diagnosing_ranks.py and tests/distributed/test_shard_diagnosis.py.
NEED_RANKS = {"ddp-refused", "rank-died", "fsdp-refused", "mixed-clipping", "replicas-drift"}


class Net(nn.Module):
    def __init__(self, sparse=True, layer=nn.Embedding, rows=50):
        super().__init__()
        self.table = layer(rows, 4, sparse=sparse)
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.table(ids)).float().square().mean()


def batch(rows=50):
    return torch.randint(rows, (2, 4))


def stock_pair(model):
    return [torch.optim.SparseAdam(model.table.parameters()), torch.optim.Adam(model.head.parameters())]


def script(model, optimizer, loss=None, *, scaler=None, after_backward=lambda: None, zero_grad=True):
    """The arguments of `diagnose` for an ordinary loop."""
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    def step():
        for each in optimizers if zero_grad else []:
            each.zero_grad()
        scaler.scale(loss() if loss else model(batch())).backward()
        after_backward()
        for each in optimizers:
            scaler.step(each)
        scaler.update()

    return model, optimizer, step


def bits(thing):
    if isinstance(thing, torch.Tensor):
        thing = thing.detach()
        if thing.is_meta:
            return thing.shape, thing.dtype
        if thing.is_sparse:
            return bits(thing._indices()), bits(thing._values()), thing.is_coalesced()
        flat = torch.empty(thing.numel(), dtype=thing.dtype).copy_(thing.reshape(-1))
        return thing.shape, thing.dtype, flat.view(torch.uint8).numpy().tobytes()
    if isinstance(thing, dict):
        return {key: bits(value) for key, value in thing.items()}
    if isinstance(thing, list | tuple):
        return [bits(value) for value in thing]
    return thing.tobytes() if isinstance(thing, np.ndarray) else thing


def fingerprint(model, optimizer, *others):
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    for each in optimizers:
        getattr(each, "flush", bool)()
    return bits(
        [
            [(p, p.grad, p.requires_grad, p.data_ptr()) for p in model.parameters()],
            [each.state_dict() for each in (model, *optimizers, *others)],
            [module.training for module in model.modules()],
            [torch.get_rng_state(), random.getstate(), np.random.get_state()],
        ]
    )
