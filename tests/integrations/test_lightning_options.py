"""Lightning's own options mean under SparseTrainer what they mean on dense tables."""

import pickle
from functools import partial

import pytest
import torch

pytest.importorskip("lightning")

from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from training_runs import Run, Task, as_under_torchrun, error, with_lightning

import sparsewise as sw
from sparsewise.integrations.lightning import SparseStrategy, SparseTrainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")
OURS, DENSE = Run(match_dense=True), Run(sparse=False, stock=True)
BY_VALUE = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
QUIET = {"accelerator": "cpu", "barebones": True}


@pytest.mark.parametrize(
    ("options", "clips"),
    [
        ({"gradient_clip_val": None}, False),
        ({"gradient_clip_val": 0}, False),
        ({"gradient_clip_val": 0, "gradient_clip_algorithm": "value"}, False),
        ({"gradient_clip_val": 0.3, "gradient_clip_algorithm": "norm"}, True),
        (BY_VALUE, True),
    ],
    ids=str,
)
def test_clips_as_on_dense_tables(options, clips, tmp_path):
    found = with_lightning(OURS, tmp_path, **options)
    assert error(found, with_lightning(DENSE, tmp_path, **options)) < 1e-3
    assert (error(found, with_lightning(DENSE, tmp_path, gradient_clip_val=None)) > 0.01) == clips


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_clips_for_a_capturable_optimizer(precision, tmp_path):
    found = with_lightning(Run(precision=precision, capturable=True), tmp_path)
    assert error(found, with_lightning(Run(precision=precision), tmp_path)) < 1e-4


def test_clips_a_gradient_that_triton_leaves_padded(triton):
    table = sw.Embedding(9, 4)
    optimizer = sw.Adam(table.parameters(), capturable=True)
    table(torch.tensor([3, 3, 5])).sum().backward()
    expected = table.weight.grad.to_dense()
    SparseTrainer(**QUIET).precision_plugin.clip_gradients(optimizer, 1.0, "norm")
    torch.testing.assert_close(table.weight.grad.to_dense(), expected / expected.norm())


@pytest.mark.parametrize("offload", [True, False])
def test_resumed_moments_stay_on_the_host_if_they_are_offloaded(offload):
    table = sw.Embedding(9, 4)
    optimizer = sw.Adam(table.parameters(), offload=offload)
    table(torch.tensor([3])).sum().backward()
    optimizer.step()
    strategy = SparseTrainer(**QUIET).strategy
    strategy.optimizers, strategy._root_device = [optimizer], torch.device("meta")  # in place of a GPU
    strategy.load_optimizer_state_dict({"optimizer_states": [optimizer.state_dict()]})
    assert optimizer.state[table.weight]["exp_avg"].is_cpu == offload


def test_clips_by_value_on_two_processes_with_the_default_strategy(ranks, tmp_path):
    first, second = ranks.run(as_under_torchrun, partial(with_lightning, **BY_VALUE), OURS, tmp_path, count=2)
    assert error(first, second) == 0
    assert error(first, with_lightning(DENSE, tmp_path / "dense", **BY_VALUE)) < 1e-3


def test_clips_summed_tables_once_under_torchs_own_optimizer(tmp_path):
    class WithTorch(Task):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    found, expected = (with_lightning(run, tmp_path, task=WithTorch) for run in (Run(), DENSE))
    assert error(found, expected) < 1e-4


def test_lightning_still_refuses_two_limits(tmp_path):
    class WithOwnLimit(Task):
        def configure_gradient_clipping(self, optimizer, **_):
            self.clip_gradients(optimizer, gradient_clip_val=7)

    with pytest.raises(MisconfigurationException, match="only one of them"):
        with_lightning(OURS, tmp_path, task=WithOwnLimit)


def test_a_spawned_process_gets_the_same_trainer():
    trainer = pickle.loads(pickle.dumps(SparseTrainer(strategy="ddp_spawn", devices=2, **QUIET)))
    assert trainer.strategy._setup_model.func is SparseStrategy._setup_model
    assert trainer.strategy._setup_model.args == (trainer.strategy,)


def test_a_strategy_that_wraps_in_its_own_way_is_left_alone():
    class Own(DDPStrategy):
        def _setup_model(self, model):
            return "its own"

    assert SparseTrainer(strategy=Own(), devices=2, **QUIET).strategy._setup_model(None) == "its own"


def test_a_sharding_strategy_is_refused():
    with pytest.raises(ValueError, match=r"ModelParallelStrategy shards.*strategy='ddp'"):
        SparseTrainer(strategy=ModelParallelStrategy(), **QUIET)


def test_match_dense_reaches_the_optimizer_through_lightnings_wrapper():
    table = sw.Embedding(9, 2)
    optimizer = sw.AdamW(table.parameters(), lr=0.1)
    LightningOptimizer(optimizer).match_dense(table)
    before = table.weight.detach().clone()
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    torch.testing.assert_close(table.weight[2:], before[2:] * (1 - 0.1 * 0.01))
