"""Models with our layers compile whole, and train as the eager model does."""

import shutil

import pytest
import torch
from torch import nn

import sparsewise as sw

ROWS = 30
INDUCTOR = pytest.mark.skipif(torch.__version__ < "2.8" or not shutil.which("g++"), reason="needs Inductor")


class Towers(nn.Module):
    """Three lookups of one table, with and without padding, one of them unused; bags; a collection; bare rows."""

    def __init__(self, layers=sw, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.words = layers.Embedding(ROWS, 4, padding_idx=2, sparse=True)
        self.tags = layers.EmbeddingBag(ROWS, 4, mode="mean", padding_idx=1, sparse=True)
        self.fields = sw.EmbeddingCollection({"a": ROWS, "b": ROWS, "c": ROWS}, 4)
        self.bias = nn.Parameter(torch.randn(ROWS))
        self.mix, self.head, self.tied = nn.Linear(4, 4), nn.Linear(4, 1), tied

    def forward(self, ids):
        self.words(ids.flip(0))
        hidden = (
            self.words(ids) * self.words(ids[:1]) + sw.rows(self.words.weight, ids // 2) + self.fields(ids)
        )
        hidden = hidden.mean(1) + self.tags(ids) + self.tags(ids.flatten(), torch.arange(len(ids)) * 2)
        hidden = hidden + self.mix(hidden)  # Inductor rewrites this gradient, on the way to the tables
        scores = self.head(hidden) + sw.rows(self.bias, ids)
        return scores.square().mean() + ((hidden @ self.words.weight.T).sin().mean() if self.tied else 0)


def trained(options=None, match=True, **model_options):
    torch.compiler.reset()
    model = Towers(**model_options)
    optimizer = sw.AdamW(model.parameters(), lr=0.05, weight_decay=0.3)
    if match:
        optimizer.match_dense(model)
    run = model if options is None else torch.compile(model, fullgraph=True, **options)
    with torch._dynamo.config.patch(recompile_limit=2):  # a bare table is guarded only after its first step
        for step, ids in enumerate(torch.randint(ROWS, (6, 2, 3))):
            optimizer.zero_grad()
            run(ids.clone()).backward()
            optimizer.step()
            if step == 3:
                model.state_dict()
    assert model.tags.weight.grad.is_sparse and model.words.weight.grad.is_sparse != model.tied
    assert not match or optimizer._tables[model.tags.weight].passes_in_a_row == 0
    return model.state_dict()


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"backend": "eager"}, {}),
        ({"backend": "aot_eager"}, {"match": False}),
        ({"backend": "aot_eager"}, {"layers": nn}),
        ({"backend": "aot_eager", "dynamic": True}, {"tied": True}),
        pytest.param({"mode": "reduce-overhead"}, {}, marks=INDUCTOR),
        pytest.param({}, {"tied": True}, marks=INDUCTOR),
    ],
    ids=str,
)
def test_it_trains_as_the_eager_model(options, settings):
    torch.testing.assert_close(trained(options, **settings), trained(**settings), rtol=1e-4, atol=1e-4)


def test_the_gradient_takes_autograds_usual_route():
    torch.compiler.reset()
    model, ids, seen = Towers(), torch.randint(ROWS, (2, 3)), []
    model.words.weight.register_hook(seen.append)
    found, expected = (
        torch.autograd.grad(run(ids), model.words.weight)[0]
        for run in (torch.compile(model, fullgraph=True, backend="aot_eager"), model)
    )
    torch.testing.assert_close(found.to_dense(), expected.to_dense())
    assert len(seen) == 2 and model.words.weight.grad is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_code_reads_and_writes_a_table_that_lags(mode):
    torch.compiler.reset()
    table = nn.Embedding(ROWS, 4, sparse=True)
    optimizer = sw.SGD(table.parameters(), lr=0.1, weight_decay=1.0)
    optimizer.match_dense(table)
    expected = table.weight[1:].detach().clone()
    look_up = torch.compile(table, backend="aot_eager", fullgraph=True)
    read = torch.compile(lambda: table.weight[1:] * 1, backend="aot_eager")
    write = torch.compile(lambda: table.weight[1:].add_(1), backend="aot_eager")
    for use in [lambda: look_up(torch.arange(1, ROWS)), read, write] * 2:
        optimizer.zero_grad()
        table(torch.tensor([0])).sum().backward()
        optimizer.step()
        expected = expected * 0.9 + (use is write)
        with mode():
            torch.testing.assert_close(use(), expected)


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this torch has no such tag")
@pytest.mark.parametrize("name", ["lookup", "current_rows", "current_table", "sum_rows"])
def test_each_operator_is_kept_out_of_cuda_graphs(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.sparsewise, name).default.tags


def test_compiled_under_wrap_it_gives_the_mean_gradient(ranks):
    batches = torch.randint(ROWS, (2, 2, 3))

    def on_rank(rank):
        model = Towers()
        optimizer = sw.AdamW(model.parameters())
        optimizer.match_dense(model)
        wrapped = sw.distributed.wrap(torch.compile(model, fullgraph=True, backend="aot_eager"))
        wrapped(batches[rank]).backward()
        return [parameter.grad.to_dense() for parameter in model.parameters()]

    model = Towers()
    (sum(map(model, batches)) / 2).backward()
    torch.testing.assert_close(
        ranks.run(on_rank, count=2), [[p.grad.to_dense() for p in model.parameters()]] * 2
    )
