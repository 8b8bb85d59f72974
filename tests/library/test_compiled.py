"""Models with our layers compile whole, and train as the eager model does."""

import shutil

import pytest
import torch
from torch import nn

import sparsewise as sw
from sparsewise.match_dense import was_flushed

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
    assert not match or not was_flushed(model.tags.weight)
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


COMPILED_USES = {
    "mul_": lambda table: table.weight.mul_(0.5),
    "setitem": lambda table: table.weight.__setitem__(1, 3.0),
    "data.mul_": lambda table: table.weight.data.mul_(2),
    "a view of data": lambda table: table.weight.data.T[0].zero_(),
    "out=": lambda table: torch.clamp(table.weight, -0.5, 0.5, out=table.weight),
    "foreach": lambda table: torch._foreach_mul_([table.weight], 0.5),
    "returning data": lambda table: table.weight.data,
    "returning it detached": lambda table: table.weight.detach(),
    "a tied head": lambda table: nn.functional.linear(table(torch.tensor([3])), table.weight),
    "a dense lookup": lambda table: nn.functional.embedding(torch.arange(9), table.weight),
    "max_norm": lambda table: nn.functional.embedding(torch.arange(9), table.weight, None, 0.5, sparse=True),
}


@pytest.mark.parametrize("use", COMPILED_USES)
def test_a_compiled_use_finds_and_leaves_what_dense_torch_does(use):
    def run(home, use):
        table = nn.Embedding.from_pretrained(torch.ones(ROWS, 4), False, sparse=home is sw)
        optimizer, seen = home.SGD(table.parameters(), lr=0.1, weight_decay=1.0), []
        if home is sw:
            optimizer.match_dense(table)
        for step in range(4):
            optimizer.zero_grad()
            table(torch.tensor([step])).sum().backward()
            optimizer.step()
            if step % 2:
                with torch.no_grad():
                    seen += [each * 1 for each in [use(table)] if torch.is_tensor(each)]
        return *seen, table.weight

    torch.compiler.reset()
    compiled = torch.compile(COMPILED_USES[use], backend="aot_eager", fullgraph=use == "a tied head")
    torch.testing.assert_close(run(sw, compiled), run(torch.optim, COMPILED_USES[use]))


@pytest.mark.parametrize("view", [lambda weight: weight[1:], lambda weight: weight.detach().T.T[1:]])
def test_a_view_of_a_table_that_lags_crosses_a_graph_break(view):
    def loss(table):
        rest = view(table.weight)
        torch._dynamo.graph_break()
        return (rest @ table(torch.tensor([0])).T).sin().sum()

    torch.compiler.reset()
    tables = [nn.Embedding.from_pretrained(torch.eye(ROWS, 4), False, sparse=each) for each in (True, False)]
    for table, home, run in zip(
        tables, (sw, torch.optim), (torch.compile(loss, backend="aot_eager"), loss), strict=True
    ):
        optimizer = home.AdamW(table.parameters(), lr=0.1)
        if home is sw:
            optimizer.match_dense(table)
        for step in range(6):
            optimizer.zero_grad()
            (run(table) if step % 3 == 2 else table(torch.tensor([step])).sum()).backward()
            optimizer.step()
    torch.testing.assert_close(tables[0].weight, tables[1].weight, rtol=1e-4, atol=1e-4)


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


def in_a_branch(table, ids):
    return torch.cond(ids.sum() > 0, lambda ids: table(ids) * 2, lambda ids: -table(ids), (ids,))


def in_a_repeated_region(table, ids):
    tower = torch.compiler.nested_compile_region(lambda ids: table(ids) * 2)
    return torch.compile(lambda ids: tower(ids) + tower(ids + 1), backend="aot_eager")(ids)


@pytest.mark.parametrize("use", [in_a_branch, in_a_repeated_region])
def test_a_lookup_in_a_subgraph_gets_its_gradient(use):
    ours, dense = sw.Embedding(5, 2), nn.Embedding(5, 2)
    for table in ours, dense:
        torch.compiler.reset()
        use(table, torch.tensor([1, 2, 2])).sum().backward()
    assert torch.equal(ours.weight.grad.to_dense(), dense.weight.grad)


@pytest.mark.parametrize("clip", [sw.clip_grad_norm_, sw.clip_grad_value_])
def test_a_compiled_training_step_may_clip(clip):
    def step(table, optimizer):
        table(torch.tensor([1, 2, 2])).sum().backward()
        clip(table.parameters(), 0.5)
        optimizer.step()

    tables = [sw.Embedding.from_pretrained(torch.zeros(5, 2), freeze=False) for _ in range(2)]
    for table, run in zip(tables, (step, torch.compile(step, backend="aot_eager")), strict=True):
        run(table, sw.SGD(table.parameters(), lr=1.0))
    assert torch.equal(tables[0].weight, tables[1].weight) and 0 < -tables[1].weight.min() <= 0.5
