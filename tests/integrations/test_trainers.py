"""The optimizers inside Lightning, Accelerate and the transformers Trainer, on one process and on two."""

import contextlib
import functools
from functools import partial

import pytest
import torch

for package in ("lightning", "accelerate", "transformers"):
    pytest.importorskip(package)

import lightning  # noqa: E402
from training_runs import (  # noqa: E402
    ManualTask,
    ManualTaskWhoseOptimizerClips,
    Model,
    Run,
    TaskWhoseOptimizerClips,
    as_under_torchrun,
    elsewhere,
    error,
    with_accelerate,
    with_lightning,
    with_plain_loop,
    with_transformers,
)

from sparsewise.integrations.lightning import SparseStrategy  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning",
    "ignore::FutureWarning:lightning",
    "ignore:Detected call of `lr_scheduler",
)
each_trainer = pytest.mark.parametrize("trainer", [with_lightning, with_accelerate, with_transformers])
PRECISIONS = ["no", "bf16", "fp16"]
OTHER_RULES = [
    Run("touched", True, "fp16", rule="SGD"),
    Run("rowwise", False, "fp16", rule="Adagrad"),
    Run("touched", False, "bf16", rule="RMSprop"),
]
plain_loop = functools.cache(with_plain_loop)


@pytest.fixture
def train_and_resume(ranks, tmp_path_factory):
    """Train; then check that another process, starting from the halfway checkpoint, ends at the same bits."""

    def train(trainer, run):
        folder = tmp_path_factory.mktemp("run")
        weights = trainer(run, folder)
        resumed = ranks.processes[0].submit(elsewhere, trainer, run, folder, resume=True).result()
        torch.testing.assert_close(resumed, weights, rtol=0, atol=0, msg=lambda text: f"{run}: {text}")
        return weights

    return train


@each_trainer
@pytest.mark.parametrize("precision", PRECISIONS)
def test_lazy_is_the_plain_loop_and_match_dense_is_torch(train_and_resume, trainer, precision, tmp_path):
    dense = trainer(Run(precision=precision, sparse=False, stock=True), tmp_path)
    for run in (Run(moments, False, precision) for moments in ("full", "touched", "rowwise")):
        lazy = train_and_resume(trainer, run)
        assert error(lazy, plain_loop(run, trainer is with_lightning)) < 1e-5, run
        assert error(lazy, dense) > 0.1, run
    for run in (Run(moments, True, precision) for moments in ("full", "touched")):
        # In 16 bits, the least difference in a weight can round an activation the other way.
        assert error(train_and_resume(trainer, run), dense) < (1e-3 if precision == "no" else 1e-2), run


@each_trainer
@pytest.mark.parametrize("run", OTHER_RULES, ids=lambda run: run.rule)
def test_the_other_rules_train_as_in_a_plain_loop(train_and_resume, trainer, run):
    assert error(train_and_resume(trainer, run), plain_loop(run, trainer is with_lightning)) < 1e-5


@pytest.mark.parametrize(
    "trainer",
    [with_lightning, with_accelerate, with_transformers, partial(with_transformers, max_grad_norm=0)],
)
def test_the_trainers_own_norm_still_fails(trainer, tmp_path):
    with pytest.raises(NotImplementedError, match="SparseCPU"):
        trainer(Run(stock=True), tmp_path)


@pytest.mark.parametrize("run", [Run("touched", True), Run(precision="fp16")], ids=["match_dense", "fp16"])
def test_lightnings_own_trainer_works_if_the_optimizer_clips(train_and_resume, run):
    trainer = partial(with_lightning, kind=lightning.Trainer, task=TaskWhoseOptimizerClips)
    assert error(train_and_resume(trainer, run), plain_loop(run, True)) < 1e-5


@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_training_ends_with_every_row_current(framework, interrupted, tmp_path, monkeypatch):
    """Setting `.data` takes a table's memory by its address, so nothing catches up on the way."""
    forward, seen, tables = Model.forward, [], []

    def noting(model, ids):
        seen.append(model)
        if interrupted and len(seen) == 12:
            raise InterruptedError
        return forward(model, ids)

    monkeypatch.setattr(Model, "forward", noting)
    monkeypatch.setattr(Model, "state_dict", lambda *_, **__: {})  # or saving would do the catching up
    for run in Run(match_dense=True), Run(sparse=False, stock=True):
        seen.clear()
        with pytest.raises(InterruptedError) if interrupted else contextlib.nullcontext():
            if framework == "lightning":
                with_lightning(run, tmp_path)
            else:
                with_transformers(run, tmp_path, save_strategy="no")
        tables.append(torch.empty(0))
        tables[-1].data = seen[0].words.weight
    torch.testing.assert_close(*tables, rtol=0, atol=1e-4)


def with_strategy(strategy, task, *arguments, **options):
    return with_lightning(*arguments, kind=lightning.Trainer, task=task, strategy=strategy(), **options)


ON_TWO = {
    "lightning": partial(with_lightning, strategy="ddp"),
    "lightning, manual": partial(with_lightning, strategy="ddp", task=ManualTask),
    "lightning, SparseStrategy": partial(with_strategy, SparseStrategy, ManualTaskWhoseOptimizerClips),
    "accelerate": with_accelerate,
    "transformers": with_transformers,
}


@pytest.mark.parametrize("name", ON_TWO)
def test_two_processes_train_as_one_and_resume(ranks, name, tmp_path):
    first, *others = (
        state
        for resume in (False, True)
        for state in ranks.run(
            as_under_torchrun, ON_TWO[name], Run(match_dense=True), tmp_path, resume, count=2
        )
    )
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)
    assert error(first, with_lightning(Run(sparse=False, stock=True), tmp_path / "dense")) < 1e-3
