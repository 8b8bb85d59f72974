"""torch's tools for modules and tensors take a matched table as they take any other."""

import copy
import io
import pickle
from collections import defaultdict

import pytest
import torch
import torch.distributed.checkpoint as dcp
from dense_twins import ROWS, TOLERANCE, WIDTH, Lookup, assert_follows, either_embedding, gap, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparsewise as sw
from sparsewise.match_dense import was_flushed

pytestmark = pytest.mark.filterwarnings("ignore:Under match_dense", "ignore::DeprecationWarning")

IDS = torch.tensor([[1, 2], [2, 3]])


def move_in_inference_mode(run):
    with torch.inference_mode():
        run.model.to(run.model.gain.device)


def load_by_swapping(run):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        run.model.load_state_dict(run.weights())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize(
    "change",
    [
        move_in_inference_mode,
        load_by_swapping,
        lambda run: run.model.share_memory(),
        lambda run: run.optimizer.__setstate__({"state": defaultdict(dict)}),
    ],
    ids=["to", "swapping", "share_memory", "__setstate__"],
)
def test_training_goes_on_after(change):
    runs = twins()
    for run in runs:
        run.train(20).optimizer.zero_grad()
        change(run)
    assert_follows(*runs, steps=20)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_asynchronous_save_holds_current_rows(tmp_path):
    ours, dense = (run.train(40) for run in twins())
    dcp.async_save(ours.model.state_dict(), checkpoint_id=tmp_path).result()
    dcp.load(loaded := Lookup(False).state_dict(), checkpoint_id=tmp_path)
    assert gap(ours, dense, loaded) <= TOLERANCE


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its cond traces no subclass")
@either_embedding
def test_control_flow_reads_current_rows(layer):
    def chosen(table):
        return torch.cond(torch.tensor(True), lambda ids: table(ids), lambda ids: -table(ids), (IDS,))

    runs = [run.train(40) for run in twins(lambda sparse: Lookup(sparse, layer))]
    with torch.no_grad():
        torch.testing.assert_close(*(chosen(run.model.table) for run in runs), rtol=1e-3, atol=1e-3)


def matched(layer):
    layer.optimizers = [sw.AdamW(layer.parameters())]
    layer.optimizers[0].match_dense(layer)
    return layer


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
def test_the_gradient_keeps_its_own_dtype():
    table = sw.Embedding(9, 4, dtype=torch.bfloat16)
    table.weight.grad_dtype = torch.float32
    matched(table)
    for _ in range(300):  # bfloat16 would stop at 256
        table(IDS[0, :1]).sum().backward()
    assert table.weight.grad.to_dense()[1].tolist() == [300] * 4


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_bags_can_be_mapped():
    bags = matched(sw.EmbeddingBag(9, 4))
    torch.testing.assert_close(torch.vmap(bags)(IDS[:, None])[:, 0], bags(IDS))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_of_torchs_bags_can_be_printed(copied):
    bags = nn.EmbeddingBag(9, 4, sparse=True)
    sw.AdamW(bags.parameters()).match_dense(bags)
    assert repr(copied(bags)) == "EmbeddingBag(9, 4, mode='mean')"


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(ROWS, WIDTH))

    def forward(self, ids):
        return nn.functional.embedding(ids, self.weight, sparse=True)


@pytest.mark.parametrize(
    "build", [Bare, lambda: nn.Embedding(ROWS, WIDTH, sparse=True)], ids=["bare", "layer"]
)
def test_a_module_that_came_after_match_dense_is_scripted_with_current_rows(build):
    model = nn.Sequential(nn.Embedding(9, WIDTH, sparse=True))
    optimizer = sw.AdamW(model.parameters(), lr=0.1)
    optimizer.match_dense(model)
    old, model[0] = model[0], build()
    optimizer.resize(old.weight, model[0].weight)
    for ids in torch.randint(ROWS, (10, 4)):
        optimizer.zero_grad()
        model(ids).square().sum().backward()
        optimizer.step()
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    saved = torch.jit.load(io.BytesIO(file.getvalue())).state_dict()["0.weight"]
    assert torch.equal(saved, model[0].weight)


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_a_checkpoint_repeats_torchs_lookups_without_a_flush(layer):
    first, second = tables = nn.ModuleList(layer(9, 4, sparse=True) for _ in range(2))
    optimizer = sw.AdamW(tables.parameters())
    optimizer.match_dense(tables)
    for step in range(2):
        checkpoint(lambda ids: first(ids) + second(ids), IDS, use_reentrant=False).sum().backward()
        assert [was_flushed(table.weight) for table in tables] == [step == 0] * 2
        optimizer.step()
