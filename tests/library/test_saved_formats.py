"""A checkpoint of every released format must load, whole, for good. Never rewrite a file in saved_formats/.

To add the file of a new format, run this file as a script.
"""

import importlib
import io
import operator
import pickle
from pathlib import Path

import pytest
import torch

import sparsewise as sw
from library_tools import assert_identical, make_model, snapshot, train
from sparsewise.optim.checkpoint import FORMAT

FOLDER = Path(__file__).with_name("saved_formats")
RUNS = {
    "SGD": lambda model: sw.SGD(model.parameters(), lr=0.1, momentum=0.9),
    "Adagrad rowwise": lambda model: sw.Adagrad(model.parameters(), moments="rowwise"),
    "RMSprop": lambda model: sw.RMSprop(model.parameters(), momentum=0.5, centered=True),
    "Adam touched": lambda model: sw.Adam(model.parameters(), lr=0.01, amsgrad=True, moments="touched"),
    "Adam rowwise": lambda model: sw.Adam(model.parameters(), lr=0.01, betas=(0.0, 0.9), moments="rowwise"),
    "AdamW match_dense": lambda model: sw.AdamW(model.parameters(), lr=0.01, weight_decay=0.1),
    "Adam bfloat16": lambda model: sw.Adam(model.bfloat16().parameters(), lr=0.01),
    "combine": lambda model: sw.combine(
        sw.Adam(model[0].parameters()), sw.SGD(model[2].parameters(), momentum=0.9)
    ),
}
DATA = list(torch.arange(24).square().remainder(29).view(8, 3) % 12)


def build(name):
    model = make_model()
    optimizer = RUNS[name](model)
    if "match_dense" in name:
        optimizer.match_dense(model)
    return model, optimizer


def assert_holds(loaded, saved):
    """A later format may add entries, but loses none."""
    if isinstance(saved, dict):
        for key in saved.keys() - {"format"}:
            assert_holds(loaded[key], saved[key])
    elif isinstance(saved, list):
        for pair in zip(loaded, saved, strict=True):
            assert_holds(*pair)
    else:
        assert_identical(loaded, saved)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_it_loads_whole_and_trains_on_as_the_run_that_saved_it(version, name):
    (weights, state), final = torch.load(FOLDER / f"format_{version}.pt", weights_only=True)[name]
    model, optimizer = build(name)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_holds(optimizer.state_dict(), state)
    train(model, optimizer, DATA[5:])
    torch.testing.assert_close(model.state_dict(), final)


PICKLES = torch.load(FOLDER / "pickles_1.pt", weights_only=True)


@pytest.mark.parametrize("name", PICKLES)
def test_a_model_and_optimizer_pickled_by_release_0_1_train_on(name):
    file, weights, final = PICKLES[name]
    loaded = torch.load(io.BytesIO(file.numpy().tobytes()), weights_only=False)
    for model, optimizer in (
        pickle.loads(pickle.dumps([*map(loaded.get, ("model", "optimizer"))])),
        map(loaded.get, ("model", "optimizer")),
    ):
        torch.testing.assert_close(model.state_dict(), weights)
        if "match_dense" in name:
            optimizer.match_dense(model)
        train(model, optimizer, DATA[5:])
        torch.testing.assert_close(model.state_dict(), final)


@pytest.mark.parametrize(
    "name",
    [
        "layers.EmbeddingBag",
        "lookups.rows",
        "clipping.clip_grad_norm_",
        "gradients.coalesce_grads_",
        "tables.Sparsified",
        "memory.Footprint",
        "kernels.torch_only",
        "optim.optimizers.AdamW",
        "optim.combine.Combined",
    ],
)
def test_the_modules_of_release_0_1_still_import(name):
    module, _, member = f"sparsewise.{name}".rpartition(".")
    assert getattr(importlib.import_module(module), member) is operator.attrgetter(name)(sw)


if __name__ == "__main__":
    runs = {}
    for name in RUNS:
        model, optimizer = build(name)
        train(model, optimizer, DATA[:5])
        saved = snapshot(model, optimizer)
        train(model, optimizer, DATA[5:])
        runs[name] = saved, model.state_dict()
    with (FOLDER / f"format_{FORMAT}.pt").open("xb") as file:
        torch.save(runs, file)
