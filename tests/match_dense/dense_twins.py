"""One training run, made twice: by stock torch on dense gradients, and by sparsewise with `match_dense`."""

import functools
import io
import math

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import sparsewise as sw

ROWS, WIDTH, BATCH = 600, 8, 24
TOLERANCE = 1e-3
TARGETS = torch.randn(ROWS * 2, WIDTH, generator=torch.Generator().manual_seed(1))
ADAMW = {"lr": 0.01, "weight_decay": 0.1}
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-3}

either_rule = pytest.mark.parametrize(
    ("name", "options"), [("AdamW", ADAMW), ("SGD", SGD)], ids=["AdamW", "SGD"]
)
either_embedding = pytest.mark.parametrize("layer", [nn.Embedding, sw.Embedding], ids=["torch", "ours"])


@functools.cache
def zipf_ids(step, rows=ROWS):
    """The rarest rows come up about once in 1,000 steps. Frequency does not follow the row number."""
    odds = torch.arange(1, rows + 1) ** -1.4
    ranks = torch.multinomial(odds, BATCH, True, generator=torch.Generator().manual_seed(step))
    return ranks * 7 % rows


class Lookup(nn.Module):
    """Rows chase noisy targets, so gradients depend on what is read and never die away."""

    def __init__(self, sparse, layer=nn.Embedding, **options):
        super().__init__()
        self.table = (layer if sparse else nn.Embedding)(ROWS, WIDTH, sparse=sparse, **options)
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, ids):
        return self.table(ids) * self.gain

    def loss(self, step):
        ids = zipf_ids(step).to(self.gain.device)
        output = self(ids)
        targets = (TARGETS[ids.cpu()] + TARGETS[step % ROWS]).to(output)
        return (output - targets[: len(output)]).square().mean()


def warm_up_and_cosine(optimizer, steps):
    def factor(step):
        return min(step / (steps / 20), (1 + math.cos(math.pi * step / steps)) / 2)

    return lr_scheduler.LambdaLR(optimizer, factor)


def one_cycle(optimizer, steps):
    return lr_scheduler.OneCycleLR(optimizer, 2 * optimizer.defaults["lr"], total_steps=steps + 1)


class Run:
    def __init__(
        self, sparse, build=Lookup, name="AdamW", options=ADAMW, schedule=None, steps=300, match=True, **ours
    ):
        torch.manual_seed(0)
        self.sparse, self.steps, self.done = sparse, steps, 0
        self.model = build(sparse)
        self.start = self.weights()
        make = functools.partial(getattr(sw, name), **ours) if sparse else getattr(torch.optim, name)
        self.optimizer = make(self.model.parameters(), **options)
        if sparse and match:
            self.optimizer.match_dense(self.model)
        self.scheduler = schedule and schedule(self.optimizer, steps)

    def step(self):
        self.model.loss(self.done).backward()
        self.optimizer.step()

    def train(self, steps=None):
        for _ in range(self.steps - self.done if steps is None else steps):
            self.optimizer.zero_grad()
            self.step()
            if self.scheduler:
                self.scheduler.step()
            self.done += 1
        return self

    def flushed(self):
        self.optimizer.flush()
        return self

    def weights(self):
        return {name: weight.clone() for name, weight in self.model.state_dict().items()}

    def save(self):
        parts = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler")}
        file = io.BytesIO()
        torch.save({"done": self.done, **{name: p.state_dict() for name, p in parts.items() if p}}, file)
        return file.getvalue()

    def load(self, checkpoint, order=("model", "optimizer", "scheduler")):
        saved = torch.load(io.BytesIO(checkpoint), weights_only=True)
        for name in filter(saved.__contains__, order):
            getattr(self, name).load_state_dict(saved[name])
        self.done = saved["done"]
        return self


def twins(*arguments, run=Run, **options):
    return run(True, *arguments, **options), run(False, *arguments, **options)


def gap(ours, dense, weights=None):
    """The largest ‖ours − dense‖ / ‖distance that dense travelled‖ of any parameter."""
    weights = ours.weights() if weights is None else weights
    ratios = [
        (weights[name].to(end) - end).norm() / (end - dense.start[name]).norm()
        for name, end in dense.weights().items()
    ]
    return torch.stack(ratios).max().item()


def assert_follows(ours, dense, steps=None):
    assert gap(ours.train(steps), dense.train(steps)) <= TOLERANCE


def assert_identical(first, second):
    torch.testing.assert_close(first.weights(), second.weights(), rtol=0, atol=0)
