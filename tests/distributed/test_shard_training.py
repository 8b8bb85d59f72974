"""Any number of ranks trains as one process does on the joined batch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from shard_tools import ROWS, WIDTH, Model, Run, assert_close, cpu_mesh, oracle, outcome, whole
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import sparsewise as sw

FIVE = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "Adam": {"lr": 0.02},
    "AdamW": {"lr": 0.02, "weight_decay": 0.1},
    "Adagrad": {"lr": 0.1},
    "RMSprop": {"lr": 0.005},
}
RUNS = {
    "match_dense": [Run(name, FIVE[name], matched=True) for name in ("SGD", "Adam", "AdamW")],
    "lazy": [Run(name, options) for name, options in FIVE.items()],
    "moments": [
        Run("AdamW", {"lr": 0.02, "moments": "touched"}, matched=True),
        Run("Adam", {"lr": 0.02, "moments": "touched"}),
        Run("Adam", {"lr": 0.02, "moments": "rowwise"}),
        Run("Adagrad", {"lr": 0.1, "moments": "rowwise"}),
    ],
    "the loop": [
        Run("SGD", {"lr": 0.3}, matched=True, clip=0.2, micro_batches=3),
        Run("SGD", {"lr": 0.3, "max_grad_norm": 0.2}),
        Run(matched=True, clip=0.2, overflow_at=3),
    ],
}


@pytest.mark.parametrize(("count", "beside"), [(1, "wrap"), (2, "fully_shard"), (3, "wrap")])
@pytest.mark.parametrize("kind", RUNS)
def test_training_equals_one_process(ranks, kind, count, beside):
    runs = [run._replace(beside=beside) for run in RUNS[kind]]
    found = ranks.run(lambda rank: [outcome(run) for run in runs], count=count)
    for run, *by_rank in zip(runs, *found, strict=True):
        expected = oracle(run)
        for each in by_rank:
            assert_close(each, expected, run)
        assert (expected["words.weight"] - Model().words.weight).abs().max() > 0.002
        if run.clip:
            assert expected["record"][0, 0] > run.clip
        if run.overflow_at:
            assert expected["record"][-1, 1] == expected["record"][0, 1] / 2


def test_a_bfloat16_table_rounds_as_in_one_process(ranks):
    """With one id a step, no sum depends on the ranks, so only the rounding noise could."""

    def trained(rank=None):
        table = sw.Embedding.from_pretrained(torch.ones(7, 64, dtype=torch.bfloat16), freeze=False)
        if rank is not None:
            sw.distributed.shard(table)
        optimizer = sw.SGD(table.parameters(), lr=1e-3)
        for row in [*range(7)] * 3:
            optimizer.zero_grad()
            table(torch.tensor([row])).sum().backward()
            optimizer.step()
        return whole(table.state_dict())["weight"]

    expected = trained()
    assert len(expected.unique(dim=0)) == 7
    assert_close(ranks.run(trained, count=2), [expected] * 2, tolerance=0)


def jagged(ids):
    return torch.nested.nested_tensor_from_jagged(ids, torch.tensor([0, len(ids) // 3, len(ids)]))


def halves(ids):
    return torch.tensor([0, len(ids) // 2], dtype=ids.dtype)


def weighted(layer, ids):
    return layer(ids, halves(ids), ids.float().sin().requires_grad_())


def shared(**options):
    layers = nn.ModuleList([nn.Embedding(ROWS, WIDTH, **options), nn.EmbeddingBag(ROWS, WIDTH, **options)])
    layers[1].weight = layers[0].weight
    return layers


def table(**fixed):
    return lambda **options: nn.Embedding(ROWS, WIDTH, **fixed, **options)


def bag(**fixed):
    return lambda **options: nn.EmbeddingBag(ROWS, WIDTH, **fixed, **options)


LOOKUPS = {
    "two dimensions": (table(padding_idx=-1), lambda layer, ids: layer(torch.stack([ids, ids // 2]).T)),
    "max_norm": (table(max_norm=1.0), lambda layer, ids: layer(ids)),
    "jagged": (table(), lambda layer, ids: layer(jagged(ids)).values()),
    "recomputed": (table(), lambda layer, ids: checkpoint(lambda: layer(ids).sin(), use_reentrant=False)),
    "changed in place": (table(), lambda layer, ids: layer(ids).mul_(2)),
    "int32": (bag(mode="mean", padding_idx=0), lambda layer, ids: layer(ids.int(), halves(ids.int()))),
    "max": (bag(mode="max"), lambda layer, ids: layer(ids, halves(ids))),
    "weighted": (bag(mode="sum", padding_idx=3), weighted),
    "last offset": (bag(include_last_offset=True), lambda layer, ids: layer(ids, jagged(ids).offsets())),
    "jagged bags": (bag(mode="sum"), lambda layer, ids: layer(jagged(ids))),
    "shared": (shared, lambda layers, ids: layers[0](ids).sum(0) + layers[1](ids, halves(ids))),
}


def looked_up(name, sparse, batches):
    """Each batch's output, and the table after one step of SGD on their mean loss."""
    torch.manual_seed(0)
    make, call = LOOKUPS[name]
    layer = make(sparse=sparse)
    if sparse:
        sw.distributed.shard(layer)
    outputs = []
    for ids in batches:
        outputs.append(call(layer, torch.tensor(ids, dtype=torch.int64)))
        (outputs[-1].cos().sum() / len(batches)).backward()
    (sw if sparse else torch.optim).SGD(layer.parameters(), lr=1.0).step()
    return [each.detach() for each in outputs], whole(layer.state_dict())


@settings(max_examples=5)
@given(st.lists(st.lists(st.sampled_from([0, 1, 3, 6, 50, ROWS - 1]), max_size=7), min_size=3, max_size=3))
def test_every_kind_of_lookup_is_dense_torchs(ranks, batches):
    found = ranks.run(lambda rank: [looked_up(name, True, [batches[rank]]) for name in LOOKUPS])
    for name, *by_rank in zip(LOOKUPS, *found, strict=True):
        outputs, state = looked_up(name, False, batches)
        assert_close(by_rank, [([output], state) for output in outputs], name, 1e-5)


@pytest.mark.parametrize("mode", [None, "sum"])
def test_a_collection_equals_separate_dense_tables(ranks, mode):
    sizes, ids = {"user": 7, "item": 12}, torch.randint(7, (3, 5, 2, 2))
    dense = {name: nn.Embedding(size, WIDTH) for name, size in sizes.items()}
    start = torch.cat([layer.weight.detach() for layer in dense.values()])

    def step(rank):
        tables = sw.EmbeddingCollection(sizes, WIDTH, mode)
        tables.weight.detach().copy_(start)
        sw.distributed.shard(tables)
        stacked = tables(ids[rank]) if mode else tables(ids[rank].mT).sum(1)
        named = tables({"item": ids[rank, :, 0] + 5})["item"]
        (stacked.cos().sum() + (named if mode else named.sum(1)).sin().sum()).backward()
        sw.SGD(tables.parameters(), lr=3.0).step()
        return tables.state_dict()["weight"].full_tensor()

    loss = sum(layer(ids[:, :, place]).sum(2).cos().sum() for place, layer in enumerate(dense.values()))
    (loss + dense["item"](ids[:, :, 0] + 5).sum(2).sin().sum()).backward()
    expected = start - torch.cat([layer.weight.grad for layer in dense.values()])
    assert_close(ranks.run(step), [expected] * 3)


def test_a_sum_that_overflows_only_at_the_rows_owner_skips_the_step_on_all(ranks):
    def accumulate(rank):
        layer = nn.Embedding(6, 1, sparse=True)
        sw.distributed.shard(layer)
        before = layer.weight.detach().clone()
        optimizer, scaler = sw.SGD(layer.parameters(), lr=0.1), torch.amp.GradScaler("cpu", 2.0**127)
        for _ in range(3):
            scaler.scale(layer(torch.tensor([0, 1 + rank])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale(), torch.equal(layer.weight, before)

    assert ranks.run(accumulate) == [(2.0**126, True)] * 3


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
def test_the_norm_spans_sharded_tables_whole_tables_and_a_sharded_body(ranks, norm_type):
    ids = torch.arange(12)

    def clipped(rank=None):
        model = Model(sparse=rank is not None)
        if rank is not None:
            sw.distributed.shard(model.words)
            fully_shard(model.head[0], mesh=cpu_mesh())
        model(ids).backward()
        clip = nn.utils.clip_grad_norm_ if rank is None else sw.clip_grad_norm_
        return [clip(model.parameters(), 0.5, norm_type) for _ in range(2)]

    assert_close(ranks.run(clipped), [clipped()] * 3)


@pytest.mark.parametrize("wrapper", ["wrap", "stock DDP", "wrap around one sharded table", "only a table"])
def test_wrappers_leave_the_parts_alone(ranks, wrapper):
    def step(rank=None):
        model = Model(sparse=rank is not None)
        model = called = model.words if wrapper == "only a table" else model
        if rank is not None:
            sw.distributed.shard(model.history if "around" in wrapper else model)
            called = (nn.parallel.DistributedDataParallel if "DDP" in wrapper else sw.distributed.wrap)(model)
        ids = torch.arange(12)
        (called(ids).sum() / 2 if rank is None else called(ids[rank::2]).sum()).backward()
        (torch.optim if rank is None else sw).SGD(model.parameters(), lr=0.1).step()
        return whole(model.state_dict())

    assert_close(ranks.run(step, count=2), [step()] * 2)


def test_a_frozen_table_is_read_and_trains_once_unfrozen(ranks):
    start = torch.randn(5, 2)

    def unfreeze(rank):
        layer = nn.Embedding.from_pretrained(start.clone(), sparse=True)
        sw.distributed.shard(layer)
        frozen = layer(torch.arange(5))
        layer.requires_grad_()(torch.arange(5)).sum().backward()
        sw.SGD(layer.parameters(), lr=1.0).step()
        with torch.inference_mode():
            return frozen, layer(torch.arange(5)).clone()

    assert_close(ranks.run(unfreeze), [(start, start - 1)] * 3)


def test_a_compiled_model_trains_alike(ranks):
    def gradient(rank, compiles):
        model = Model()
        sw.distributed.shard(model)
        (torch.compile(model, backend="eager") if compiles else model)(torch.arange(6) + rank).backward()
        return model.words.weight.grad.to_dense(), model.history.weight.grad.to_dense()

    assert_close(ranks.run(gradient, True, count=2), ranks.run(gradient, False, count=2))
