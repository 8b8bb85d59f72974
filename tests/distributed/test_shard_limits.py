"""What a sharded table refuses, what it sends, and what no rank may hold."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from shard_tools import ROWS, Model, Run, assert_close, build, cpu_mesh, train, whole
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sparsewise as sw
from sparsewise.distributed import deal, shard
from sparsewise.match_dense import was_flushed


def error_of(action, *arguments):
    with pytest.raises(Exception) as caught:
        action(*arguments)
    return f"{caught.typename}: {caught.value}"


class Scaled(nn.Embedding):
    pass


def tie(model):
    model.output = nn.Linear(4, ROWS)
    model.output.weight = model.words.weight


SPOILERS = {
    "'words' cannot be sharded: it is tied to 'output'": tie,
    "'more' is a subclass": lambda model: setattr(model, "more", Scaled(3, 2, sparse=True)),
    "'history' cannot be sharded: scale_grad": lambda model: setattr(
        model.history, "scale_grad_by_freq", True
    ),
    "'words' cannot be sharded: it is in use": lambda model: sw.Adam(model.parameters()),
    "'flags' cannot be sharded: it is sharded already": lambda model: shard(model.flags),
    "'words' cannot be sharded: it is sharded already": lambda model: fully_shard(model, mesh=cpu_mesh()),
    "no sparse table": lambda model: [setattr(layer, "sparse", False) for layer in model.children()],
    "is not. All ranks must build": lambda model: setattr(
        model, "more", sw.Embedding(3 + dist.get_rank(), 2)
    ),
}


def test_what_cannot_be_sharded_is_refused_by_name_before_any_table_changes(ranks):
    def refusals(rank):
        for text, spoil in SPOILERS.items():
            model = Model()
            kept = spoil(model)
            assert text in error_of(shard, model), kept
            assert len(model.words.weight) == ROWS
        half = DeviceMesh("cpu", [[0], [1]], mesh_dim_names=("copies", "parts"))["parts"]
        return error_of(shard, Model(), half)

    assert all("The mesh has 1 of the 2 ranks" in text for text in ranks.run(refusals, count=2))


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        shard(Model())


def forget_ignored_params(model):
    fully_shard(model, mesh=cpu_mesh())
    model(torch.arange(3))


def train_by_torch(model):
    optimizer = torch.optim.Adagrad([model.words.weight])
    for _ in range(2):
        model.words(torch.arange(3)).sum().backward()
        optimizer.step()


MISUSES = [
    ("only one rank's moments", train_by_torch),
    ("only one rank's moments", lambda model: sw.combine(torch.optim.Adagrad([model.words.weight]))),
    (
        "uses the weight of 'words' directly",
        lambda model: (model.words.weight @ torch.ones(4)).sum().backward(),
    ),
    (
        "directly",
        lambda model: F.embedding(torch.tensor(0), model.words.weight, sparse=True).sum().backward(),
    ),
    ("load that into the unsharded model", copy.deepcopy),
    ("load that into the unsharded model", lambda model: torch.save(model, io.BytesIO())),
    ("load that into the unsharded model", sw.plain),
    ("cannot change size", lambda model: sw.SGD(model.parameters()).resize(*[model.words.weight] * 2)),
    ("101 rows, but 7", lambda model: model.words.load_state_dict({"weight": torch.ones(7, 4)})),
    ("ignored_params", forget_ignored_params),
]


def test_uses_that_need_the_whole_table_are_refused(ranks):
    def refusals(rank):
        for text, misuse in MISUSES:
            shard(model := Model())
            assert text in error_of(misuse, model)

    ranks.run(refusals, count=2)


def test_loading_between_two_backward_passes_is_not_taken_for_an_optimizer(ranks):
    def gradient(rank):
        shard(table := sw.Embedding(4, 1))
        for _ in range(2):
            table.load_state_dict({"weight": torch.ones(4, 1)})
            table(torch.tensor([0])).sum().backward()
        return table.weight.grad.to_dense().sum().item()

    assert ranks.run(gradient, count=2) == [2, 0]


@pytest.mark.parametrize(
    ("bad", "own_error"),
    [([ROWS], f"IndexError: In 'words', id {ROWS} is out"), ([-1], "id -1"), ([0.5], "TypeError: Ids must")],
)
def test_a_bad_id_on_one_rank_raises_on_all_before_any_write(ranks, bad, own_error):
    def look_up(rank):
        shard(model := Model())
        model.words.max_norm, before = 0.1, model.words.weight.detach().clone()
        error = error_of(model, torch.tensor(bad if rank == 1 else [0, 4, 5]))
        assert torch.equal(model.words.weight, before)
        model(torch.arange(3)).backward()  # the ranks are still in step
        return error

    errors = ranks.run(look_up)
    assert own_error in errors[1]
    assert errors[0] == errors[2] and errors[0].startswith("IndexError: Rank 1 gave 'words'")


@pytest.mark.parametrize("mode", [None, "sum"])
def test_a_collection_names_a_bad_id_and_raises_on_all(ranks, mode):
    def look_up(rank):
        shard(tables := sw.EmbeddingCollection({"user": 7, "item": 12}, 4, mode))
        return error_of(tables, {"user": torch.tensor([[0, 6 + rank]])})

    other, own = ranks.run(look_up, count=2)
    assert other.startswith("IndexError: Rank 1 gave") and own.startswith("IndexError: Table 'user': id 7")


@pytest.mark.parametrize("beside", ["wrap", "fully_shard"])
def test_a_step_under_match_dense_never_reads_a_whole_part(ranks, beside):
    def flushed(rank):
        run = Run(matched=True, beside=beside, clip=0.1, overflow_at=9)
        model, called, optimizer = build(run)
        train(run, model, called, optimizer, range(2))
        seen = []
        optimizer.register_step_pre_hook(lambda *_: seen.append(was_flushed(model.words.weight)))
        train(run, model, called, optimizer, [2])
        model.state_dict()
        train(run, model, called, optimizer, [3])
        return seen

    assert ranks.run(flushed, count=2) == [[False, True]] * 2


def evaluate(model, ids):
    with torch.no_grad():
        model(ids)


def skip_a_table(model, ids):
    with model.module.words.register_forward_hook(lambda layer, inputs, output: output.detach()):
        model(ids).backward()


@pytest.mark.parametrize("alone", [evaluate, lambda model, ids: model.state_dict(), skip_a_table])
def test_a_rank_that_goes_its_own_way_raises_on_all_and_hangs_none(ranks, alone):
    def diverge(rank):
        _, wrapped, _ = build(Run())
        return error_of(
            alone if rank == 0 else lambda model, ids: model(ids).backward(), wrapped, torch.arange(3)
        )

    assert all("passes an empty batch" in error for error in ranks.run(diverge))


class Watch(TorchDispatchMode):
    """Notes the collectives, and the most real numbers that any tensor with memory held."""

    def __init__(self):
        super().__init__()
        self.collectives, self.largest = [], 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        tensors = [each for each in tree_leaves((arguments, result)) if isinstance(each, torch.Tensor)]
        if "c10d" in operator.namespace:
            self.collectives.append(tensors)
        for each in tensors:
            each = getattr(each, "_local_tensor", each)
            if each.is_floating_point() and not (each.is_meta or each.is_sparse):
                self.largest = max(self.largest, each.numel())
        return result


def test_every_collective_is_dense_and_a_repeated_id_travels_once(ranks):
    def watch(rank):
        run = Run(clip=0.1, overflow_at=1)
        built = build(run)
        with Watch() as training:
            train(run, *built, range(2))
        with Watch() as repeating:
            built[0].words(torch.full((1000,), 5)).sum().backward()
        layouts = {each.layout for tensors in training.collectives for each in tensors}
        return layouts, max(each.numel() for tensors in repeating.collectives for each in tensors) < 20

    assert ranks.run(watch) == [({torch.strided}, True)] * 3


def on_meta():
    with torch.device("meta"):
        return nn.Sequential(nn.Embedding(3001, 8, padding_idx=4, sparse=True))


@pytest.mark.parametrize("moments", ["full", "touched"])
def test_no_rank_holds_a_whole_table_while_it_builds_trains_saves_and_loads(ranks, moments, tmp_path):
    def largest(rank):
        with pytest.MonkeyPatch.context() as patch, Watch() as watch:
            patch.setattr(deal, "_PIECE", 1000)
            shard(model := on_meta())
            optimizer = sw.Adam(model.parameters(), moments=moments)
            model(torch.arange(50)).sum().backward()
            optimizer.step()
            before = model[0].weight.detach().clone()
            dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
            model[0].reset_parameters()
            optimizer = sw.Adam(model.parameters(), moments=moments)
            dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
        assert torch.equal(model[0].weight, before) and optimizer.state[model[0].weight]["exp_avg"].any()
        return watch.largest

    assert ranks.run(largest) == pytest.approx([1001 * 8] * 3, abs=8)


def test_the_first_weights_do_not_depend_on_the_number_of_ranks(ranks):
    def first(rank):
        torch.manual_seed(rank)
        given = nn.Embedding(3001, 8, sparse=True, device="meta" if rank == 2 else "cpu")
        models = nn.ModuleList([given, on_meta(), on_meta()])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(deal, "_PIECE", 1000)
            shard(models)
            models[2].to_empty(device="cpu")[0].reset_parameters()
            return list(whole(models.state_dict()).values())

    given, drawn, reset = expected = ranks.run(first, count=1)[0]
    assert_close(ranks.run(first, count=2) + ranks.run(first), [expected] * 5, tolerance=0)
    torch.manual_seed(0)
    assert torch.equal(given, nn.Embedding(3001, 8).weight)
    for weight in drawn, reset:
        assert len(weight.unique(dim=0)) == 3001 and abs(weight.std() - 1) < 0.03 and not weight[4].any()
    assert not torch.equal(drawn, reset)


def test_ids_sorted_by_frequency_load_the_ranks_alike(ranks):
    def rows_served(rank):
        shard(table := sw.Embedding(100_000, 1))
        torch.manual_seed(rank)
        table((100_000 ** torch.rand(2048)).long() - 1).sum().backward()
        return table.weight.grad._nnz()

    served = ranks.run(rows_served)
    assert max(served) < 1.1 * sum(served) / 3
