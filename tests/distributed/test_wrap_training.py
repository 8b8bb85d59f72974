"""Whole runs: the ranks stay bit-identical, and train as one process does on the joined batch."""

import copy
import io
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sparsewise as sw
from sparsewise.course.ranks import LOOPBACK, Ranks

ROWS, STEPS = 200, 24

pytestmark = pytest.mark.filterwarnings("ignore:Under match_dense")  # these runs look at every step


class Model(nn.Module):
    def __init__(self, sparse=True, dtype=torch.float32, norm=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(ROWS, 8, sparse=sparse, dtype=dtype)
        self.tags = (sw.Embedding if sparse else nn.Embedding)(ROWS, 8, dtype=dtype)
        self.history = nn.EmbeddingBag(ROWS, 8, sparse=sparse, dtype=dtype)
        self.genres = (sw.EmbeddingBag if sparse else nn.EmbeddingBag)(ROWS, 8, mode="sum", dtype=dtype)
        self.head = nn.Sequential(nn.Linear(8, 8), norm(8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, ids):
        bags = torch.stack([ids, ids // 2], 1)
        vectors = self.words(ids) + self.tags(ids // 3) + self.history(bags) + self.genres(bags)
        return (self.head(vectors.float())[:, 0] - ids % 2).square().mean()


def batch(step, count):
    """Zipf ids, a line for each rank."""
    return (ROWS ** torch.rand(count, 6, generator=torch.Generator().manual_seed(step))).long()


def matching(model, **options):
    optimizer = sw.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, **options)
    optimizer.match_dense(model)
    return optimizer


def stock(model):
    tables, layers = sw.split_parameters(model)
    return sw.combine(torch.optim.SparseAdam(tables, lr=0.01), torch.optim.Adam(layers, lr=0.01))


OPTIMIZERS = {
    "full": lambda model: sw.AdamW(model.parameters(), lr=0.01),
    "touched": lambda model: sw.AdamW(model.parameters(), lr=0.01, moments="touched"),
    "rowwise": lambda model: sw.Adagrad(model.parameters(), lr=0.05, moments="rowwise"),
    "match_dense": matching,
    "torch's SGD": lambda model: torch.optim.SGD(model.parameters(), lr=0.3),
    "torch's SparseAdam": stock,
}


def train(model, optimizer, batches, after_step=lambda: None):
    for ids in batches:
        optimizer.zero_grad()
        model(ids).backward()
        sw.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        after_step()


def train_on_rank(rank, make_optimizer, options, device="cpu", group=None):
    model = Model(**options).to(device)
    wrapped, optimizer = sw.distributed.wrap(model, process_group=group), make_optimizer(model)

    def evaluate_and_save():
        if rank == 0:
            with torch.no_grad():
                wrapped.eval()(torch.arange(ROWS, device=device))
            torch.save([wrapped.train().state_dict(), optimizer.state_dict()], io.BytesIO())

    batches = (batch(step, dist.get_world_size())[rank].to(device) for step in range(STEPS))
    train(wrapped, optimizer, batches, evaluate_and_save)
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def in_one_process(model, optimizer, count):
    """It looks at the tables as often as rank 0 does, since each flush rounds."""
    train(model, optimizer, (batch(step, count).flatten() for step in range(STEPS)), model.state_dict)
    return model.state_dict()


def identical(*states):
    for state in states[1:]:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)
    return states[0]


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_equals_one_process(ranks, name, count):
    found = identical(*ranks.run(train_on_rank, OPTIMIZERS[name], {}, count=count))
    model = Model()
    torch.testing.assert_close(
        found, in_one_process(model, OPTIMIZERS[name](model), count), atol=1e-4, rtol=0
    )
    assert (found["words.weight"] - Model().words.weight).abs().max() > 0.01


@pytest.mark.parametrize("moments", ["full", "touched"])
def test_match_dense_follows_torch_on_dense_tables(ranks, moments):
    found = identical(*ranks.run(train_on_rank, lambda model: matching(model, moments=moments), {}))
    model = Model(sparse=False)
    expected = in_one_process(model, torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1), 3)
    for name, start in Model().state_dict().items():
        assert (found[name] - expected[name]).norm() < 1e-3 * (expected[name] - start).norm()


LOOKS = {
    "saves": lambda model, optimizer: model.state_dict(),
    "reads a moment": lambda model, optimizer: optimizer.state[model.tags.weight]["exp_avg"].sum(),
    "scores every row": lambda model, optimizer: model.words.weight.detach() @ torch.ones(8),
    "flushes": lambda model, optimizer: optimizer.flush(),
}


@pytest.mark.parametrize("moments", ["full", "touched"])
def test_a_look_by_one_rank_is_a_flush_on_all(ranks, moments):
    def trained(rank, look, lookers):
        model = Model()
        wrapped, optimizer = sw.distributed.wrap(model), matching(model, moments=moments)
        for step in range(12):
            train(wrapped, optimizer, [batch(step, 2)[rank]])
            if step % 5 == 4 and rank in lookers:
                look(model, optimizer)
        return model.state_dict()

    unseen, _ = ranks.run(trained, None, [], count=2)
    for look in LOOKS.values():
        by_one, by_both = (ranks.run(trained, look, lookers, count=2) for lookers in ([1], [0, 1]))
        seen = identical(*by_one, *by_both)
        assert any(not torch.equal(seen[name], unseen[name]) for name in seen)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", ["full", "match_dense"])
def test_bfloat16_tables_round_alike_whoever_looks(ranks, name, count):
    options = {"dtype": torch.bfloat16}
    states = ranks.run(train_on_rank, OPTIMIZERS[name], options, count=count)
    found = identical(*states)["words.weight"].float()
    model = Model(**options)
    expected = in_one_process(model, OPTIMIZERS[name](model), count)["words.weight"].float()
    assert (found - expected).norm() < 0.1 * (expected - Model(**options).words.weight).norm()


def test_rank_0_evaluates_alone_with_buffers(ranks):
    found = identical(*ranks.run(train_on_rank, matching, {"norm": nn.BatchNorm1d}))
    assert found["head.1.num_batches_tracked"] == STEPS


@pytest.mark.parametrize("name", ["match_dense", "torch's SparseAdam"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks, name):
    def on_rank(rank):
        model = Model()
        wrapped, optimizer = sw.distributed.wrap(model), OPTIMIZERS[name](model)
        scaler, states = torch.amp.GradScaler("cpu", init_scale=1024.0), []
        for step in range(3):
            optimizer.zero_grad()
            loss = wrapped(batch(step, 3)[rank])
            if (step, rank) == (1, 2):  # beyond float16 once scaled, and in one row of one table only
                loss = loss + (100 * model.words(torch.tensor([0])).half()).float().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            states.append(copy.deepcopy([model.state_dict(), [*optimizer.state.values()]]))
        return states, scaler.get_scale()

    (before, skipped, after), scale = identical(*ranks.run(on_rank))
    identical(before, skipped)
    assert scale == 512 and not torch.equal(after[0]["words.weight"], before[0]["words.weight"])


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_whose_sum_over_ranks_would_overflow(ranks, dtype, count):
    """Their mean is finite, as in one process. Adding to it can overflow, and then every rank skips."""

    def on_rank(rank, batches):
        table = nn.Embedding.from_pretrained(torch.zeros(2, 1, dtype=dtype), freeze=False, sparse=True)
        wrapped, optimizer = sw.distributed.wrap(table), sw.SGD(table.parameters(), lr=2.0**-127)
        scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
        for _ in range(batches):
            scaler.scale(2.0**127 * wrapped(torch.tensor([1])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        return table.weight[1].item(), scaler.get_scale()

    assert identical(*ranks.run(on_rank, 1, count=count)) == pytest.approx((-1.0, 1.0))
    assert identical(*ranks.run(on_rank, 2, count=count)) == (0.0, 0.5)


@pytest.mark.skipif(
    torch.cuda.device_count() < 2 or not dist.is_nccl_available(), reason="needs NCCL and two GPUs"
)
@pytest.mark.parametrize("name", ["full", "match_dense"])
def test_nccl(name):
    def on_rank(rank):
        os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK
        torch.cuda.set_device(rank)
        return train_on_rank(rank, OPTIMIZERS[name], {}, device="cuda", group=dist.new_group(backend="nccl"))

    ranks, model = Ranks(2), Model()
    try:
        found = identical(*ranks.run(on_rank))
    finally:
        ranks.close()
    torch.testing.assert_close(found, in_one_process(model, OPTIMIZERS[name](model), 2), atol=1e-3, rtol=0)
