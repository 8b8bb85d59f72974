"""PyKEEN's own training loop, which rebuilds its optimizer and writes to its tables after every step."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import sparsewise as sw
from library_tools import assert_same_weights

pytestmark = pytest.mark.skipif(not find_spec("pykeen"), reason="needs PyKEEN")


@pytest.fixture(autouse=True)
def own_data_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("PYSTOW_HOME", str(tmp_path))


@pytest.mark.parametrize("modules", ["sparsewise, pykeen.models", "pykeen.models, sparsewise"])
def test_both_import_in_either_order_and_adam_is_still_torchs(modules):
    code = f"import {modules}; print(pykeen.optimizers.optimizer_resolver.lookup('adam').__module__)"
    code = code.replace("; ", "; import pykeen.optimizers; ", 1)
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "torch.optim.adam"


def trained(kind, make, sparse, **options):
    from pykeen import models, training, triples

    drawn = torch.randint(30, (40, 3), generator=torch.Generator().manual_seed(0)) % torch.tensor([30, 3, 30])
    graph = triples.CoreTriplesFactory.create(drawn, num_entities=30, num_relations=3)
    model = getattr(models, kind)(triples_factory=graph, embedding_dim=4, random_seed=0)
    if sparse:
        assert len(sw.sparsify(model)) == 2
    optimizer = make(model)(model.get_grad_params(), lr=0.05, **options)
    loop = training.SLCWATrainingLoop(
        model=model, triples_factory=graph, optimizer=optimizer, automatic_memory_optimization=False
    )
    losses = loop.train(graph, num_epochs=4, batch_size=8, use_tqdm=False, pin_memory=False)
    return model, losses


def matched(model):
    class MatchedAdam(sw.Adam):  # the recipe in docs/trainers.md
        def __init__(self, params, **options):
            super().__init__(params, **options)
            self.match_dense(model)

    return MatchedAdam


@pytest.mark.filterwarnings("ignore:Under match_dense")  # both rescale all entities after each step
@pytest.mark.parametrize("kind", ["TransE", "DistMult"])
def test_match_dense_gives_dense_adams_model(kind):
    ours, our_losses = trained(kind, matched, True, eps=1e-4)
    theirs, losses = trained(kind, lambda _: torch.optim.Adam, False, eps=1e-4)
    assert_same_weights(ours, theirs)
    assert our_losses == pytest.approx(losses, rel=1e-4) and losses[-1] < losses[0]


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_optimizers_that_leave_idle_rows_alone_need_no_matching(name):
    options = {"eps": 1e-4} if name == "Adagrad" else {}
    ours, _ = trained("DistMult", lambda _: getattr(sw, name), True, **options)
    assert_same_weights(ours, trained("DistMult", lambda _: getattr(torch.optim, name), False, **options)[0])


@pytest.mark.parametrize("name", ["RMSprop", "Adam", "AdamW"])
def test_the_others_train_lazily(name):
    _, losses = trained("DistMult", lambda _: getattr(sw, name), True, moments="touched")
    assert losses[-1] < losses[0]


def test_the_loss_of_match_dense_to_pykeens_rebuilding_is_named():
    def matched_once(model):
        def make(parameters, **options):
            (optimizer := sw.Adam(parameters, **options)).match_dense(model)
            return optimizer

        return make

    with pytest.warns(UserWarning, match="was under match_dense"):
        trained("TransE", matched_once, True)
