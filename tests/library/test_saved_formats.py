"""A checkpoint or pickle of every released format must load, whole, for good."""

import io
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from saved_runs import DISTRIBUTED, FOLDER, RUNS, build, first_half, second_half
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import sparsewise as sw
from library_tools import assert_identical, make_model
from sparsewise.optim.checkpoint import FORMAT

VERSIONS = range(1, FORMAT + 1)
PICKLES = {
    (version, name): saved
    for version in VERSIONS
    for name, saved in torch.load(FOLDER / f"pickles_{version}.pt", weights_only=True).items()
}


def assert_holds(loaded, saved):
    """A later format may add entries, but loses none."""
    if isinstance(saved, dict):
        for key in saved.keys() - {"format", "missed_steps"}:
            assert_holds(loaded[key], saved[key])
    elif isinstance(saved, list):
        for pair in zip(loaded, saved, strict=True):
            assert_holds(*pair)
    else:
        assert_identical(loaded, saved)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("version", VERSIONS)
def test_it_loads_whole_and_trains_on_as_the_run_that_saved_it(version, name):
    (weights, state), final = torch.load(FOLDER / f"format_{version}.pt", weights_only=True)[name]
    for _ in range(
        1 + bool(state["sparsewise"].get("missed_steps"))
    ):  # migrating leaves the checkpoint alone
        model, optimizer = build(name)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    if state["sparsewise"].get("missed_steps"):  # its moments lagged, and are now current
        torch.testing.assert_close(optimizer.state_dict()["state"], first_half(name)[1].state_dict()["state"])
    else:
        assert_holds(optimizer.state_dict(), state)
    torch.testing.assert_close(second_half(model, optimizer), final)


def rows_of(weights):
    return {name: each for name, each in weights.items() if not name.endswith("_extra_state")}


@pytest.mark.parametrize(("version", "name"), PICKLES)
def test_a_pickled_model_and_optimizer_train_on(version, name):
    file, weights, final = PICKLES[version, name]
    loaded = torch.load(io.BytesIO(file.numpy().tobytes()), weights_only=False)
    run = loaded["model"], loaded["optimizer"]
    # Saving now flushes, which a bfloat16 table rounds.
    tolerance = {"atol": 0.02, "rtol": 0.02} if "match_dense bfloat16" in name else {}
    for model, optimizer in pickle.loads(pickle.dumps(run)), run:
        torch.testing.assert_close(rows_of(model.state_dict()), rows_of(weights))
        if "match_dense" in name:
            optimizer.match_dense(model)
        torch.testing.assert_close(rows_of(second_half(model, optimizer)), rows_of(final), **tolerance)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("route", ["get_state_dict", "the objects"])
@pytest.mark.parametrize("name", DISTRIBUTED)
@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_distributed_checkpoint_trains_on(version, name, route, tmp_path):
    folder = shutil.copytree(FOLDER / f"distributed_{version}", tmp_path / "saved")
    model, optimizer = build(name)
    if route == "the objects":
        dcp.load({f"{name}, model": model, f"{name}, optimizer": optimizer}, checkpoint_id=folder)
    else:
        held = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load({f"{name}, by get_state_dict": held}, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=held["model"], optim_state_dict=held["optimizer"])
    torch.testing.assert_close(second_half(model, optimizer), PICKLES[version, name][2])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", DISTRIBUTED[:3])
def test_a_bare_state_dict_in_a_distributed_checkpoint_is_refused_until_it_is_converted(name, tmp_path):
    _, weights, final = PICKLES[2, name]
    model, optimizer = build(name)
    with pytest.raises(ValueError, match="dcp_to_torch_save"):
        dcp.load({name: optimizer}, checkpoint_id=FOLDER / "distributed_bare_2")
    dcp_to_torch_save(FOLDER / "distributed_bare_2", tmp_path / "run.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(torch.load(tmp_path / "run.pt")[name])
    torch.testing.assert_close(second_half(model, optimizer), final)


def test_moments_that_lagged_load_into_a_sharded_model(ranks):
    (weights, state), final = torch.load(FOLDER / "format_2.pt", weights_only=True)["AdamW match_dense"]

    def resume(rank):
        sw.distributed.shard(model := make_model())
        optimizer = RUNS["AdamW match_dense"](model)
        optimizer.match_dense(model)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        second_half(model, optimizer)  # each rank has the same batches, so their mean is one of them
        return model[0](torch.arange(12)).detach()

    torch.testing.assert_close(ranks.run(resume, count=2)[0], final["0.weight"])
