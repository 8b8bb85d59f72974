"""torch.distributed.checkpoint resumes bit for bit, in every mode."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import sparsewise as sw
from library_tools import assert_identical, batches, make_model, snapshot, train
from sparsewise.match_dense import was_flushed

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def matched(model, make=sw.AdamW, **options):
    (optimizer := make(model.parameters(), lr=0.05, weight_decay=0.1, **options)).match_dense(model)
    return optimizer


MODES = {
    "full": lambda model: sw.Adam(model.parameters(), amsgrad=True),
    "touched": lambda model: sw.Adam(model.parameters(), moments="touched", offload=True),
    "offload": lambda model: sw.Adam(model.parameters(), offload=True),
    "rowwise": lambda model: sw.Adam(model.parameters(), moments="rowwise", betas=(0.0, 0.9)),
    "Adagrad": lambda model: sw.Adagrad(model.parameters(), initial_accumulator_value=0.1),
    "plain SGD, bf16": lambda model: sw.SGD(model.bfloat16().parameters(), lr=0.1),
    "bf16": lambda model: matched(model.bfloat16()),
    "match_dense": matched,
    "match_dense, SGD": lambda model: matched(model, sw.SGD, momentum=0.9, moments="touched"),
    "combine": lambda model: sw.combine(
        matched(model[0], moments="touched"), torch.optim.Adam(model[2].parameters())
    ),
}


def by_state_dict(model, optimizer, folder, loading, **options):
    options = StateDictOptions(**options)
    held = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True))
    (dcp.load if loading else dcp.save)(held, checkpoint_id=folder)
    if loading:
        set_state_dict(
            model,
            optimizer,
            model_state_dict=held["model"],
            optim_state_dict=held["optimizer"],
            options=options,
        )


def in_the_background(model, optimizer, folder, loading):
    held = {"model": model, "optimizer": optimizer}
    dcp.load(held, checkpoint_id=folder) if loading else dcp.async_save(held, checkpoint_id=folder).result()


def through_one_file(model, optimizer, folder, loading):
    if loading:
        weights, state = torch.load(folder / "run.pt", weights_only=True)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    else:
        torch.save(get_state_dict(model, optimizer), folder / "run.pt")


ROUTES = {
    "async_save": in_the_background,
    "one file": through_one_file,
    "get_state_dict": by_state_dict,
    "flattened": lambda *arguments: by_state_dict(*arguments, flatten_optimizer_state_dict=True),
    "cpu_offload": lambda *arguments: by_state_dict(*arguments, cpu_offload=True),
    "the objects": lambda model, optimizer, folder, loading: (dcp.load if loading else dcp.save)(
        {"model": model, "optimizer": optimizer}, checkpoint_id=folder
    ),
}


def run_of(mode, steps, seed=1):
    model = make_model(rows=40, seed=seed)
    train(model, optimizer := MODES[mode](model), batches(steps, rows=40, seed=seed))
    return model, optimizer


@pytest.mark.parametrize(
    ("route", "saved_at", "loaded_at"),
    [
        ("get_state_dict", 5, 0),
        ("get_state_dict", 5, 2),
        ("get_state_dict", 0, 0),
        ("flattened", 5, 0),
        ("cpu_offload", 5, 0),
        ("the objects", 5, 0),
        ("the objects", 5, 2),
        ("async_save", 5, 0),
        ("one file", 5, 0),
        ("one file", 0, 0),
    ],
)
@pytest.mark.parametrize("mode", MODES)
def test_it_resumes_as_the_unbroken_run(mode, route, saved_at, loaded_at, tmp_path):
    if mode == "combine" and (not saved_at or (route in ("the objects", "async_save") and not loaded_at)):
        pytest.skip("torch's own Adam does not resume exactly this way")
    unbroken, saving, resumed = (
        run_of(mode, saved_at),
        run_of(mode, saved_at),
        run_of(mode, loaded_at, seed=7),
    )
    if saved_at and mode != "combine":
        for model, optimizer in unbroken, saving:
            optimizer.train_rows(model[0].weight, slice(3, None))
            train(model, optimizer, batches(2, rows=40))
    ROUTES[route](*saving, tmp_path, False)
    ROUTES[route](*resumed, tmp_path, True)
    unbroken[0].state_dict()  # saving flushes a table under match_dense, which changes its last bits
    for run in unbroken, saving, resumed:
        train(*run, batches(5, rows=40, seed=3))
    assert_identical([snapshot(*saving), snapshot(*resumed)], [snapshot(*unbroken)] * 2)


def test_touched_moments_are_written_once(tmp_path):
    ROUTES["the objects"](*run_of("touched", 5), tmp_path, False)
    written = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    assert {key.split(".")[-1] for key in written if key.startswith("optimizer.state.")} == {"step"}


def test_one_that_format_1_saved_resumes(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("saved_formats") / "distributed_1", tmp_path / "saved")
    by_state_dict(*(resumed := run_of("full", 0, seed=7)), folder, True)
    unbroken = run_of("full", 5)
    for run in resumed, unbroken:
        train(*run, batches(5, rows=40, seed=3))
    torch.testing.assert_close(resumed[0].state_dict(), unbroken[0].state_dict())


@pytest.mark.parametrize("offload", [False, True])
def test_rows_lag_again_while_the_loaded_dicts_are_kept(offload, tmp_path):
    model = make_model(rows=40)
    train(model, optimizer := matched(model, offload=offload), batches(3, rows=40))
    by_state_dict(model, optimizer, tmp_path, loading=False)
    optimizer = matched(model := make_model(rows=40), offload=offload)
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    train(model, optimizer, batches(2, rows=40))
    assert not was_flushed(model[0].weight)
