"""After backward, every rank holds the gradient that stock torch gives one process on dense tables."""

import contextlib
import copy
import gc
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import sparsewise as sw
from sparsewise.backends import using

ROWS, WIDTH = 12, 3


class Zoo(nn.Module):
    """A table of each kind. A call names the ones to read, and adds their rows."""

    def __init__(self, sparse=True, head=True, rows=ROWS):
        super().__init__()
        self.sparse = sparse
        self.stock, self.twin, self.shared, self.tied = (
            nn.Embedding(rows, WIDTH, sparse=sparse) for _ in "1234"
        )
        self.shared.weight = self.stock.weight
        self.ours = sw.Embedding(rows, WIDTH, padding_idx=0) if sparse else nn.Embedding(rows, WIDTH, 0)
        self.bag = nn.EmbeddingBag(rows, WIDTH, sparse=sparse)
        self.our_bag = sw.EmbeddingBag(rows, WIDTH) if sparse else nn.EmbeddingBag(rows, WIDTH)
        self.output = nn.Linear(WIDTH, rows, bias=False)
        self.output.weight = self.tied.weight
        self.bare = nn.Parameter(torch.randn(rows, WIDTH))
        self.listed = nn.ParameterList([torch.randn(rows)])
        self.head = nn.Linear(WIDTH, 1) if head else nn.Identity()

    def read(self, way, ids):
        rows = sw.rows if self.sparse else torch.Tensor.__getitem__
        match way:
            case "bag" | "our_bag":
                return getattr(self, way)(torch.stack([ids, ids // 2], 1))
            case "output":
                return self.output(self.tied(ids))[:, :WIDTH]
            case "rows":
                return rows(self.bare, ids)
            case "vector":
                return rows(self.listed[0], ids)[:, None]
            case "functional":
                return F.embedding(ids, self.bare, sparse=self.sparse)
            case "gather":
                return self.bare.gather(0, ids[:, None].repeat(1, WIDTH), sparse_grad=self.sparse)
            case "indexed":
                return self.bare[ids]
            case "checkpointed":
                return checkpoint(lambda x: x * self.twin(ids), self.stock(ids), use_reentrant=True)
            case _:
                return getattr(self, way)(ids)

    def forward(self, ways, ids):
        ids = torch.tensor(ids, dtype=torch.int64)
        start = torch.ones(len(ids), WIDTH, requires_grad=True)
        return self.head(sum((self.read(way, ids) for way in ways.split()), start)).square().sum()


def seeded(seed, **options):
    torch.manual_seed(seed)
    return Zoo(**options)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def backward_on_rank(rank, steps, head, no_sync, options):
    model = seeded(rank, head=head)  # wrap must bring rank 0's weights to the others
    wrapped = sw.distributed.wrap(model, **options)
    for calls in steps:
        with wrapped.no_sync() if no_sync and calls is not steps[-1] else contextlib.nullcontext():
            wrapped(*calls[rank]).backward()
    return gradients(model)


def dense(gradient):
    return None if gradient is None else gradient.to_dense()


def assert_same_gradients(by_rank, expected):
    expected = {name: dense(gradient) for name, gradient in expected.items()}
    first, *others = ({name: dense(gradient) for name, gradient in found.items()} for found in by_rank)
    torch.testing.assert_close(first, expected, rtol=1e-5, atol=1e-4)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def check(ranks, *steps, head=True, no_sync=False, **options):
    count = len(steps[0])
    by_rank = ranks.run(backward_on_rank, steps, head, no_sync, options, count=count)
    oracle = seeded(0, sparse=False, head=head)
    for calls in steps:
        for call in calls:
            (oracle(*call) / count).backward()
    assert_same_gradients(by_rank, gradients(oracle))
    return by_rank[-1]


IDS = [[1, 2, 2, 0], [2, 7], [11, 2, 5, 5, 5, 7]]  # unequal counts, duplicates, overlaps
SPARSE_WAYS = ["stock", "ours", "bag", "our_bag", "tied", "rows", "vector", "functional", "gather"]


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("ways", [*SPARSE_WAYS, "stock twin ours", "stock shared", "checkpointed"])
def test_a_sparse_gradient_stays_sparse_and_unused_tables_get_none(ranks, ways, count):
    found = check(ranks, [(ways, ids) for ids in IDS[:count]])
    tables = [gradient for name, gradient in found.items() if gradient is not None and "head" not in name]
    assert tables and all(table.is_sparse and table._nnz() <= 8 for table in tables)
    assert None in found.values()


@pytest.mark.parametrize("head", [True, False], ids=["with a dense layer", "only tables"])
@pytest.mark.parametrize(
    "ways",
    [
        ("output", "output"),
        ("output", "tied", ""),
        ("rows", "indexed"),
        ("stock twin", "stock"),
        ("", "ours", "bag"),
        ("", ""),
    ],
    ids=str,
)
def test_ranks_may_use_different_tables_and_layouts(ranks, ways, head):
    check(ranks, list(zip(ways, IDS, strict=False)), head=head)


@pytest.mark.parametrize("ids", [([], [3]), ([], []), ([0], [0, 0])], ids=["one", "all", "padding"])
def test_empty_batches(ranks, ids):
    assert check(ranks, [("ours stock", each) for each in ids])["ours.weight"].is_sparse


@pytest.mark.parametrize("head", [True, False])
@pytest.mark.parametrize("no_sync", [True, False])
def test_accumulation_with_a_table_that_only_an_early_batch_uses(ranks, no_sync, head):
    early = [("stock twin rows", IDS[0]), ("stock twin", IDS[1]), ("output", IDS[2])]
    check(ranks, early, [("stock", IDS[1])] * 3, [("tied", ids) for ids in IDS], no_sync=no_sync, head=head)


@pytest.mark.parametrize("option", ["gradient_as_bucket_view", "static_graph", "find_unused_parameters"])
def test_options_of_ddp(ranks, option):
    check(ranks, *([("stock rows", ids) for ids in IDS] for _ in range(3)), **{option: True})


CALL = st.tuples(
    st.lists(st.sampled_from([*SPARSE_WAYS[:-1], "twin", "shared", "output", "indexed"]), max_size=4).map(
        " ".join
    ),
    st.lists(st.integers(0, ROWS - 1), min_size=1, max_size=6),
)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(CALL, min_size=3, max_size=3), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_any_mix_of_uses(ranks, steps, head, no_sync):
    check(ranks, *steps, head=head, no_sync=no_sync)


class Collectives(TorchDispatchMode):
    """Records the tensors of each collective, DDP's own included."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.tensors += [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        return operator(*args, **(kwargs or {}))


def test_collectives_are_dense_and_follow_distinct_rows_not_the_table(ranks):
    def traffic(rank, rows, ids, wrap=sw.distributed.wrap, no_sync=False):
        wrapped = wrap(nn.Sequential(nn.Embedding(rows, 64, sparse=True), nn.Linear(64, 1)))
        with Collectives() as seen, wrapped.no_sync() if no_sync else contextlib.nullcontext():
            wrapped(ids).sum().backward()
        if any(tensor.is_sparse for tensor in seen.tensors):
            return "sparse"
        return sum(tensor.nbytes for tensor in seen.tensors)

    def measure(*arguments):
        return ranks.run(traffic, *arguments, count=2)[0]

    ids = torch.arange(100)
    assert measure(100, ids, nn.parallel.DistributedDataParallel) == "sparse"
    assert measure(100, ids) == measure(100_000, ids) == measure(100, ids.repeat(9))
    assert measure(100, ids) == pytest.approx(10 * measure(100, ids[:10]), rel=0.1)
    assert measure(100, ids, sw.distributed.wrap, True) == 0


def test_a_rank_with_few_rows_sends_few(ranks):
    def traffic(rank, counts):
        wrapped = sw.distributed.wrap(nn.Embedding(100, 64, sparse=True))
        with Collectives() as seen:
            wrapped(torch.arange(counts[rank])).sum().backward()
        return sum(tensor.nbytes for tensor in seen.tensors)

    assert ranks.run(traffic, [90, 0, 0]) == ranks.run(traffic, [30, 30, 30])


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.output = nn.Embedding(ROWS, WIDTH, sparse=True), nn.Linear(WIDTH, ROWS)

    def forward(self, ids, output):
        vectors = self.table(ids)
        if output == "sampled":
            return (vectors * sw.rows(self.output.weight, ids)).sum() + self.output.bias.sum()
        return (self.output(vectors) if output else vectors).square().sum()


def towers_on_rank(rank, outputs, make_options):
    model = Towers()
    wrapped = sw.distributed.wrap(model, **make_options(model))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wrapped(torch.tensor(IDS[rank]), outputs[rank]).backward()
    return gradients(model), " ".join(str(warning.message) for warning in caught)


def check_towers(ranks, outputs, make_options):
    by_rank, warned = zip(*ranks.run(towers_on_rank, outputs, make_options, count=2), strict=True)
    oracle = Towers()
    for ids, output in zip(IDS, outputs, strict=False):
        (oracle(torch.tensor(ids), output) / 2).backward()
    assert_same_gradients(by_rank, gradients(oracle))
    return by_rank[0], warned[0]


def test_a_dense_layer_read_by_rows_is_right_either_way_and_sparse_once_named(ranks):
    found, warned = check_towers(ranks, ["sampled"] * 2, lambda model: {})
    assert not found["output.weight"].is_sparse and "tables=" in warned
    found, warned = check_towers(ranks, ["sampled"] * 2, lambda model: {"tables": [model.output.weight]})
    assert found["output.weight"].is_sparse and "tables=" not in warned


def test_a_rank_may_use_no_dense_layer_with_find_unused_parameters(ranks):
    check_towers(ranks, [True, False], lambda model: {"find_unused_parameters": True})


def test_an_unused_dense_layer_is_otherwise_named(ranks):
    with pytest.raises(RuntimeError, match=r"output\.weight, output\.bias got no gradient.*find_unused"):
        check_towers(ranks, [False, False], lambda model: {})


def test_gradient_penalty(ranks):
    class Scorer(Towers):
        def forward(self, ids, x):
            return self.output(self.table(ids) * x).square().sum()

    def penalty(model, rank):
        x = torch.ones(WIDTH, requires_grad=True)
        (slope,) = torch.autograd.grad(model(torch.tensor(IDS[rank]), x), x, create_graph=True)
        return slope.square().sum()

    def on_rank(rank, options):
        wrapped = sw.distributed.wrap(Scorer(), **options)
        penalty(wrapped, rank).backward()
        return gradients(wrapped.module)

    oracle = Scorer()
    ((penalty(oracle, 0) + penalty(oracle, 1)) / 2).backward()
    for options in ({}, {"find_unused_parameters": True}):
        assert_same_gradients(ranks.run(on_rank, options, count=2), gradients(oracle))


@pytest.mark.parametrize("change", ["unfrozen", "grown", "copied", "rewrapped", "hooked", "compiled"])
def test_changes_after_wrapping(ranks, change):
    def on_rank(rank):
        model = Towers()
        model.table.requires_grad_(change != "unfrozen")
        wrapped = sw.distributed.wrap(model)
        model.table.requires_grad_(True)
        if change == "grown":
            model.table.weight = nn.Parameter(F.pad(model.table.weight.detach(), (0, 0, 0, 5)))
        elif change == "copied":
            wrapped = copy.deepcopy(wrapped)
        elif change == "rewrapped":
            del wrapped
            gc.collect()
            assert not model.table.weight._post_accumulate_grad_hooks
            wrapped = sw.distributed.wrap(model)
        elif change == "hooked":
            wrapped.register_comm_hook(None, allreduce_hook)
        call = torch.compile(wrapped, backend="eager") if change == "compiled" else wrapped
        call(torch.tensor(IDS[rank]), True).backward()
        return {name: gradient.to_dense()[:ROWS] for name, gradient in gradients(wrapped.module).items()}

    oracle = Towers()
    (oracle(torch.tensor(IDS[0] + IDS[1]), True) / 2).backward()
    assert_same_gradients(ranks.run(on_rank, count=2), gradients(oracle))


def test_a_subgroup_averages_over_its_own_ranks(ranks):
    def on_rank(rank):
        group = dist.new_group([1, 2])
        if rank:
            return backward_on_rank(
                rank - 1, [[("stock output", ids) for ids in IDS]], True, False, {"process_group": group}
            )

    oracle = seeded(0, sparse=False)
    (oracle("stock output", IDS[0] + IDS[1]) / 2).backward()
    assert_same_gradients(ranks.run(on_rank)[1:], gradients(oracle))


def test_tables_of_each_dtype_share_a_message(ranks):
    dtypes = [torch.float16, torch.float64, torch.bfloat16, torch.float32]

    class Tables(nn.ModuleList):
        def forward(self, ids, scale):
            return sum((table(ids).double() * scale).sum() for table in self)

    def on_rank(rank, scale):
        model = Tables(nn.Embedding(4, 3, sparse=True, dtype=dtype) for dtype in dtypes)
        with using("torch"):  # the path that a GPU takes
            wrapped = sw.distributed.wrap(model)
            wrapped(torch.tensor([3]), scale).backward()
        return [table.weight.grad._values() for table in model]

    for scale in (2.0**-24, 2.0**15):  # float16 holds neither a third of the first nor thrice the second
        for found in ranks.run(on_rank, scale):
            torch.testing.assert_close(
                found, [torch.full((1, 3), scale, dtype=d) for d in dtypes], atol=0, rtol=1e-6
            )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_tables_accumulate_with_and_without_no_sync(ranks, dtype):
    def on_rank(rank):
        table = nn.Embedding(4, 1, sparse=True, dtype=dtype)
        wrapped = sw.distributed.wrap(table)
        for context in (wrapped.no_sync, contextlib.nullcontext, contextlib.nullcontext):
            with context():
                wrapped(torch.tensor([rank, 2])).sum().backward()
        return table.weight.grad.float().to_dense().flatten().tolist()

    assert ranks.run(on_rank, count=2) == [[1.5, 1.5, 3.0, 0.0]] * 2


def test_a_float16_table_accumulates_on_rows_that_only_another_rank_had(ranks):
    def on_rank(rank):
        wrapped = sw.distributed.wrap(seeded(0, head=False).half())
        for ways in ("stock" if rank else "twin", "stock twin"):
            wrapped(ways, [1]).backward()
        return {name: g.float().to_dense() for name, g in gradients(wrapped.module).items() if g is not None}

    oracle = seeded(0, sparse=False, head=False)
    ((oracle("stock", [1]) + oracle("twin", [1])) / 2 + oracle("stock twin", [1])).backward()
    expected = {"stock.weight": oracle.stock.weight.grad, "twin.weight": oracle.twin.weight.grad}
    torch.testing.assert_close(ranks.run(on_rank, count=2), [expected] * 2, rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (lambda rank: sw.distributed.wrap(seeded(0, rows=ROWS + rank)), RuntimeError, "sizes"),
        (lambda rank: sw.distributed.wrap(sw.distributed.wrap(Towers())), TypeError, "model.module"),
        (lambda rank: sw.distributed.wrap(Towers()).join(), NotImplementedError, "same number of batches"),
        (
            lambda rank: sw.distributed.wrap(Towers().table).register_comm_hook(None, allreduce_hook),
            RuntimeError,
            "never run",
        ),
    ],
)
def test_misuse_on_ranks(ranks, misuse, error, text):
    with pytest.raises(error, match=text):
        ranks.run(misuse, count=2)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"model": Towers()}, RuntimeError, "init_process_group"),
        ({"model": Towers().parameters()}, TypeError, "Pass the model itself"),
        ({"model": Towers(), "tables": ["table.weight"]}, ValueError, "parameters of the model"),
        ({"model": Towers(), "mixed_precision": object()}, ValueError, "Leave it out"),
    ],
)
def test_misuse_is_refused_before_any_collective(arguments, error, text):
    with pytest.raises(error, match=text):
        sw.distributed.wrap(**arguments)
