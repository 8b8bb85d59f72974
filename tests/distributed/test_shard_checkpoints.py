"""A sharded run resumes on any number of ranks, or unsharded, and its rows can be frozen and reset by id."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from shard_tools import STEPS, Model, Run, assert_close, build, oracle, train, whole
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)

import sparsewise as sw

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

RUNS = [
    Run(matched=True),
    Run("SGD", {"lr": 0.1, "momentum": 0.9}),
    Run("AdamW", {"lr": 0.02, "moments": "touched"}, matched=True),
    Run("Adam", {"lr": 0.02, "moments": "touched"}),
    Run("Adam", {"lr": 0.02, "moments": "rowwise"}),
    Run("Adagrad", {"lr": 0.1, "moments": "rowwise"}),
]
LEGS = range(3), range(3, 6), range(6, STEPS)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def leg(run, number, folder, prepare=lambda model, optimizer: None):
    """Load what the leg before saved, train, and save."""
    model, called, optimizer = build(run)
    if number:
        dcp.load(state := state_of(called, optimizer), checkpoint_id=folder / str(number - 1))
        set_state_dict(
            called, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    else:
        prepare(model, optimizer)
    train(run, model, called, optimizer, LEGS[number])
    dcp.save(state_of(called, optimizer), checkpoint_id=folder / str(number))
    return whole(model.state_dict())


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.optimizer} {run.options} {run.matched}")
def test_a_run_moves_from_two_ranks_to_three_to_one_process(ranks, run, tmp_path):
    ranks.run(lambda rank: leg(run._replace(beside="fully_shard"), 0, tmp_path), count=2)
    ranks.run(lambda rank: leg(run, 1, tmp_path))
    expected = oracle(run)
    del expected["record"]
    if "moments" in run.options:  # an unsharded optimizer shows torch no place to load these
        with pytest.raises(ValueError, match=r"only after shard\(model\)"):
            leg(run, 2, tmp_path)
        (found,) = ranks.run(lambda rank: leg(run, 2, tmp_path), count=1)
    else:
        found = leg(run, 2, tmp_path)
    assert_close(found, expected)


def test_an_unsharded_run_goes_on_sharded_from_ordinary_state_dicts(ranks):
    def resume(rank, saved):
        results = []
        for run, (weights, moments) in zip(RUNS, saved, strict=True):
            model, called, optimizer = build(run)
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
            train(run, model, called, optimizer, range(3, STEPS))
            results.append(whole(model.state_dict()))
        return results

    saved, expected = [], []
    for run in RUNS:
        model, called, optimizer = build(run)
        train(run, model, called, optimizer, range(3))
        saved.append((model.state_dict(), optimizer.state_dict()))
        expected.append({name: each for name, each in oracle(run).items() if name != "record"})
    assert_close(ranks.run(resume, saved, count=2), [expected] * 2)


def test_stock_torch_serves_the_saved_weights(ranks, tmp_path):
    run, ids = Run(matched=True, beside="fully_shard"), torch.arange(50)

    def train_and_save(rank):
        model, called, optimizer = build(run)
        train(run, model, called, optimizer, range(4))
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)
        return model(ids).detach()

    answers, served = ranks.run(train_and_save), Model(sparse=False)
    dcp.load(served.state_dict(), checkpoint_id=tmp_path)
    assert_close(answers, [served(ids).detach()] * 3)


def test_torchs_full_state_dicts_gather_and_spread_the_table(ranks):
    def there_and_back(rank):
        sw.distributed.shard(model := Model())
        options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
        gathered = get_model_state_dict(model, options=options)
        set_model_state_dict(model, {name: 2 * each for name, each in gathered.items()}, options=options)
        return whole(model.state_dict())

    expected = {name: 2 * each for name, each in Model().state_dict().items()}
    assert_close(ranks.run(there_and_back, count=2), [expected] * 2, tolerance=0)


def test_a_collection_and_its_moments_resume_on_other_ranks(ranks, tmp_path):
    def leg(rank, steps, folder=tmp_path):
        torch.manual_seed(0)
        tables = sw.EmbeddingCollection({"user": 7, "item": 12}, 4)
        if rank is not None:
            sw.distributed.shard(tables)
        optimizer = sw.Adam(tables.parameters(), lr=0.1)
        if steps.start:
            dcp.load(state := state_of(tables, optimizer), checkpoint_id=folder / str(steps.start))
            set_state_dict(
                tables, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
        for step in steps:
            optimizer.zero_grad()
            tables(torch.tensor([[step, 11], [6, 2 * step]])).square().sum().backward()
            optimizer.step()
        dcp.save(state_of(tables, optimizer), checkpoint_id=folder / str(steps.stop))
        return whole(tables.state_dict())["weight"]

    ranks.run(leg, range(2), count=1)
    ranks.run(leg, range(2, 4))
    assert_close(leg(None, range(4, 6)), leg(None, range(6), tmp_path / "unbroken"))


def test_a_collections_tables_never_load_into_each_others_places(ranks, tmp_path):
    def reordered(rank):
        with torch.device("meta"):
            saved, loaded = (sw.EmbeddingCollection(dict.fromkeys(names, 5), 4) for names in ("ab", "ba"))
        sw.distributed.shard(torch.nn.ModuleList([saved, loaded]))
        dcp.save({"tables": saved}, checkpoint_id=tmp_path)
        with pytest.raises(ValueError, match="in that order"):
            dcp.load({"tables": loaded}, checkpoint_id=tmp_path)

    ranks.run(reordered, count=2)


def test_combined_optimizers_resume_on_other_ranks(ranks, tmp_path):
    def leg(rank, steps, folder=tmp_path):
        sw.distributed.shard(model := Model())
        tables, layers = sw.split_parameters(model)
        optimizer = sw.combine(sw.Adagrad(tables, lr=0.1, moments="rowwise"), sw.AdamW(layers))
        state = {"model": model, "optimizer": optimizer}
        if steps.start:
            dcp.load(state, checkpoint_id=folder / str(steps.start))
        train(Run(), model, sw.distributed.wrap(model), optimizer, steps)
        dcp.save(state, checkpoint_id=folder / str(steps.stop))
        return whole(model.state_dict())

    ranks.run(leg, range(2), count=2)
    assert_close(ranks.run(leg, range(2, 4)), ranks.run(leg, range(4), tmp_path / "unbroken", count=1) * 3)


def test_train_rows_takes_the_whole_tables_ids_and_is_saved(ranks, tmp_path):
    run, trained = Run(matched=True), [0, 3, 4, 9]

    def freeze(model, optimizer):
        optimizer.train_rows(model.words.weight, trained)

    ranks.run(lambda rank: leg(run, 0, tmp_path, freeze), count=2)
    found = ranks.run(lambda rank: leg(run, 1, tmp_path))
    leg(run, 0, tmp_path / "alone", freeze)
    assert_close(found, [leg(run, 1, tmp_path / "alone")] * 3)
    assert (found[0]["words.weight"] != Model().words.weight).any(1).nonzero()[:, 0].tolist() == trained


@pytest.mark.parametrize("moments", ["full", "touched", "rowwise"])
def test_reset_rows_takes_the_whole_tables_ids(ranks, moments):
    def trained(rank, index):
        run = Run("Adam", {"lr": 0.02, "moments": moments})
        model, called, optimizer = build(run)
        train(run, model, called, optimizer, range(3))
        optimizer.reset_rows(model.words.weight, index)
        train(run, model, called, optimizer, range(3, 6))
        return whole(model.state_dict())

    expected = trained(None, [0, 3, 100])
    assert_close(ranks.run(trained, [0, 3, 100]), [expected] * 3)
    assert (expected["words.weight"] - trained(None, [100])["words.weight"]).abs().max() > 0.002
