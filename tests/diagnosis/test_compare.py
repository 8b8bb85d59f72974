"""`compare`, with a clock that the test sets: no test here depends on the machine's speed."""

import copy
import itertools
import re
from pathlib import Path

import pytest
import torch
from diagnosis_scripts import Net, bits, fingerprint
from torch import nn
from torch.utils.data import DataLoader

import sparsewise as sw
from sparsewise.diagnosis import trials
from sparsewise.diagnosis.comparison import CHOICES

ROWS = 2_000
BATCHES = torch.randint(ROWS // 10, (7, 2, 4), generator=torch.Generator().manual_seed(0))
TABLE_BYTES, HEAD_BYTES = ROWS * 4 * 4, 5 * 4


def loss(model, ids):
    return model(ids)


def set_clock(monkeypatch, dense, matched, lazy):
    """Each step of a trial takes that many seconds. The clock is read before and after it."""
    seconds = [dense, matched, matched, lazy, lazy, lazy]
    readings = (reading for each in seconds for reading in (0, each) * trials.STEPS)
    monkeypatch.setattr(trials, "_now", readings.__next__)


def set_room(monkeypatch, tables):
    monkeypatch.setattr(trials, "free_bytes", lambda device: tables * TABLE_BYTES * trials._HEADROOM)


def trained(model, optimizer):
    for ids in itertools.islice(itertools.cycle(BATCHES), trials.STEPS):
        optimizer.zero_grad()
        loss(model, ids).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def pasted(result, model):
    assert str(result).endswith("\n\n" + result.lines)
    exec(result.lines, names := {"model": model, "sw": sw, "torch": torch})
    return names["optimizer"]


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.vectors = nn.Parameter(torch.randn(ROWS, 4))

    def forward(self, ids):
        return sw.rows(self.vectors, ids).square().mean()


@pytest.mark.parametrize(
    "make",
    [lambda: Net(False, rows=ROWS), lambda: Net(True, sw.EmbeddingBag, ROWS), Bare],
    ids=["dense", "bag", "bare"],
)
@pytest.mark.parametrize(
    ("times", "best"), [((10, 9, 9), "dense"), ((10, 5, 1), "match_dense"), ((10, 9, 5), "lazy")]
)
def test_the_verdict_follows_the_times_and_its_lines_train_as_reported(monkeypatch, make, times, best):
    set_clock(monkeypatch, *times)
    model = make()
    result = sw.compare(model, loss, BATCHES, lr=0.03, betas=(0.8, 0.99))
    assert (result.best, result.pays) == (best, best != "dense")
    assert result.verdict.startswith("Sparse pays" if result.pays else "Stay dense")
    assert ("another model" in result.verdict) == (best == "lazy")

    twin, start = copy.deepcopy(model), nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.AdamW(twin.parameters(), lr=0.03, betas=(0.8, 0.99))
    optimizer.register_step_pre_hook(lambda *_: densify(twin))
    dense, ours = trained(twin, optimizer), trained(model, pasted(result, model))
    distance = ((ours - dense).norm() / (start - dense).norm()).item()
    assert result[best].distance == pytest.approx(distance, abs=1e-4)
    assert distance > 0.05 if best == "lazy" else distance < 1e-3


def densify(model):
    for parameter in model.parameters():
        parameter.grad = parameter.grad.to_dense()


def test_nothing_changes_and_every_choice_gets_the_same_dropout():
    model = Net(False, rows=ROWS)
    model.head = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(4, affine=False), nn.Dropout(), model.head)
    loss(model, BATCHES[0]).backward()
    before = fingerprint(model, [])
    with torch.no_grad():
        result = sw.compare(model, loss, DataLoader(BATCHES[:, 0], batch_size=2, shuffle=True))
    assert fingerprint(model, []) == before and not model.table.sparse
    assert list(result) == list(CHOICES)
    assert result["match_dense"].distance == result["match_dense, touched"].distance < 2e-3
    assert result["lazy"].distance == result["lazy, touched"].distance > 0.05


def test_a_model_that_is_training_under_match_dense_goes_on_alike():
    def run(compared):
        torch.manual_seed(0)
        optimizer = sw.AdamW((model := Net(rows=ROWS)).parameters())
        optimizer.match_dense(model)
        trained(model, optimizer)
        optimizer.flush()
        if compared:
            assert sw.compare(model, loss, BATCHES)["match_dense"].distance < 2e-3
        return bits(trained(model, optimizer))

    assert run(True) == run(False)


def test_memory_as_measured_and_as_estimated(monkeypatch):
    model = Net(rows=ROWS)
    measured = sw.compare(model, loss, BATCHES)
    set_room(monkeypatch, 0)
    estimated = sw.compare(model, lambda *_: pytest.fail("ran"), BATCHES)
    for name, tables in {"dense": 4, "match_dense": 3, "lazy": 3, "lazy, rowwise": 2.25}.items():
        for result in (measured, estimated):
            assert result[name].memory == pytest.approx(tables * TABLE_BYTES + 4 * HEAD_BYTES, rel=0.01)
    assert measured["lazy, touched"].memory < 1.5 * TABLE_BYTES < estimated["lazy, touched"].memory
    assert str(estimated).count("estimated") == len(CHOICES)


@pytest.mark.parametrize(
    ("room", "best"), [(3.5, "match_dense"), (2, "match_dense, touched"), (0.5, "lazy, rowwise")]
)
def test_without_room_for_dense_the_nearest_choice_that_fits_is_taken(monkeypatch, room, best):
    set_room(monkeypatch, room)
    result = sw.compare(model := Net(False, rows=ROWS), loss, BATCHES)
    assert result.best == best and "no room" in result.verdict
    assert result["dense"][1:] == (None, None) and result[best].distance is None
    assert (result[best].step_ms is None) == (room < 1)
    optimizer = pasted(result, model)
    trained(model, optimizer)
    assert model.table.weight.grad.is_sparse and optimizer.defaults["moments"] == CHOICES[best].moments


def test_an_allocation_that_fails_turns_the_trial_into_an_estimate():
    def hungry(model, ids):
        torch.empty(1 if model.table.sparse else 2**60, dtype=torch.uint8)
        return model(ids)

    result = sw.compare(Net(rows=ROWS), hungry, BATCHES)
    assert [name for name, trial in result.items() if trial.step_ms is None] == ["dense"]


def test_a_model_on_the_meta_device_is_estimated_at_any_size():
    with torch.device("meta"):
        tables, body = Net(rows=10**11), nn.Sequential(nn.Embedding(10, 4), nn.Linear(10**6, 10**6))
    assert sw.compare(tables, loss, BATCHES)["dense"].memory == pytest.approx(4 * 16e11)
    assert not sw.compare(body, loss, BATCHES).pays


@pytest.mark.parametrize("reason", ["tied", "frozen", "penalised"])
def test_a_table_without_a_sparse_gradient_stays_dense_however_fast(monkeypatch, reason):
    set_clock(monkeypatch, 10, 1, 1)
    model = Net(rows=ROWS)
    model.table.requires_grad_(reason != "frozen")
    if reason == "tied":
        model.head = nn.Linear(4, ROWS)
        model.head.weight = model.table.weight
    penalty = lambda model: model.table.weight.norm() if reason == "penalised" else 0  # noqa: E731
    result = sw.compare(model, lambda model, ids: model(ids) + penalty(model), BATCHES)
    assert list(result) == ["dense"] and not result.pays and "no table" in result.verdict
    assert trained(model, pasted(result, model)).isfinite().all()


def test_choices_that_refuse_an_option_are_left_out_with_the_reason():
    result = sw.compare(Net(rows=ROWS), loss, itertools.cycle(BATCHES), amsgrad=True, foreach=True)
    assert list(result) == ["dense", "lazy", "lazy, touched"]
    assert len(result.skipped) == 3 and all("amsgrad" in reason for reason in result.skipped.values())
    assert "amsgrad=True, foreach=True)" in result.lines and "Left out match_dense:" in str(result)


@pytest.mark.parametrize("room", [3.5, 9])
def test_the_losss_own_error_is_raised(monkeypatch, room):
    set_room(monkeypatch, room)
    with pytest.raises(RuntimeError, match="shape"):
        sw.compare(Net(rows=ROWS), lambda model, ids: model(ids.view(3, 3)), BATCHES)


@pytest.mark.parametrize(("page", "blocks"), [("docs/compare.md", 1), ("README.md", 2)])
def test_the_example_runs(page, blocks, capsys):
    text = (Path(__file__).parents[2] / page).read_text(encoding="utf-8")
    code = "".join(re.findall(r"(?s)```python\n(.*?)```", text)[:blocks])
    exec(code.replace("100_000", "1_000"), {})
    assert "AdamW(model.parameters(), lr=0.001" in capsys.readouterr().out


ORIGINAL = Net(rows=ROWS)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"model": [ORIGINAL]}, TypeError, "Pass the model itself"),
        ({"model": nn.LazyLinear(1)}, ValueError, "Call a lazy model once"),
        ({"loss": nn.MSELoss()}, TypeError, r"function loss\(model, batch\)"),
        ({"loss": lambda model, ids: model(ids).item()}, ValueError, "tensor of one number"),
        ({"loss": lambda model, ids: model.table(ids)}, ValueError, "tensor of one number"),
        ({"loss": lambda _, ids: ORIGINAL(ids)}, ValueError, "Use that argument"),
        ({"batches": iter([])}, ValueError, "batches is empty"),
        ({"batches": {"ids": BATCHES}}, TypeError, "list of batches"),
        ({"moments": "touched"}, TypeError, "no option 'moments'"),
        ({"lr": -1}, ValueError, "learning rate"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_changes(change, error, words):
    before = fingerprint(ORIGINAL, [])
    with pytest.raises(error, match=words):
        sw.compare(**{"model": ORIGINAL, "loss": loss, "batches": BATCHES, **change})
    assert fingerprint(ORIGINAL, []) == before
