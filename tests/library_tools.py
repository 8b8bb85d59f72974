"""Small models, and ways to train and compare them."""

import copy

import torch
from torch import nn

from sparsewise import _torch

ROWS, WIDTH = 12, 5
OPTIMIZERS = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.3}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.8, "centered": True, "weight_decay": 0.1, "alpha": 0.9}),
    ("Adam", {"lr": 0.01}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1, "amsgrad": True, "betas": (0.8, 0.5), "eps": 1e-3}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.2, "maximize": True, "foreach": True}),
    ("AdamW", {"lr": 0.01, "fused": True}),
]


def describe(value):
    return ",".join(value) or "defaults" if isinstance(value, dict) else None


def make_model(sparse=True, rows=ROWS, layer=nn.Embedding, seed=1):
    torch.manual_seed(seed)
    return nn.Sequential(layer(rows, WIDTH, sparse=sparse), nn.Tanh(), nn.Linear(WIDTH, 1))


def batches(count, every_row=False, rows=ROWS, seed=2):
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(rows, (count, 6), generator=generator, device="cpu").to(torch.get_default_device())
    return [torch.cat([ids, torch.arange(rows)]) if every_row else ids for ids in drawn]


def loss_of(model, ids):
    return (model(ids).squeeze(-1) - ids.cos()).square().mean()


def train(model, optimizer, batches, scheduler=None):
    for ids in batches:
        optimizer.zero_grad()
        loss_of(model, ids).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def snapshot(model, optimizer):
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()])


def assert_identical(ours, theirs):
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    elif isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for key in ours:
            assert_identical(ours[key], theirs[key])
    elif isinstance(ours, list):
        for pair in zip(ours, theirs, strict=True):
            assert_identical(*pair)
    else:
        assert ours == theirs


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def stored(weight):
    """A copy of what a table's memory holds, lagging rows and all."""
    return _torch.alias(weight).clone()
