"""What `diagnose` takes and what it gives."""

import itertools
import subprocess
import sys

import pytest
import torch
from diagnosis_scripts import Net, script, stock_pair
from IPython.core.formatters import DisplayFormatter
from torch import nn

import sparsewise as sw

NAME = '<img src=x onerror="alert(1)">{error}$'


@pytest.fixture(scope="module")
def report():
    model = Net()
    pair = stock_pair(model)
    model.extra = nn.ParameterDict({name: torch.ones(1) for name in (NAME, *"abcdefg")})
    return sw.diagnose(*script(model, pair))


def test_it_is_a_list_of_findings(report):
    assert len(report) == 8
    assert report.codes == {"not-in-optimizer"}
    assert report[0].parameter == f"extra.{NAME}"
    assert report[0].chapter == "08_silent_failures"


def test_the_text_shows_like_findings_once(report):
    text = " ".join(str(report).split())
    assert text.startswith(f"8 findings in 3 calls of step(). [not-in-optimizer] extra.{NAME}, extra.a,")
    assert "extra.e and 2 more" in text
    assert (
        text.count(report[0].cause) == text.count(report[0].remedy) == text.count("[not-in-optimizer]") == 1
    )


def test_a_notebook_shows_it_as_plain_text(report):
    assert DisplayFormatter().format(report)[0] == {"text/plain": str(report)}


def test_a_clean_report_says_so():
    model = Net()
    report = sw.diagnose(*script(model, torch.optim.SGD(model.parameters())), steps=5)
    assert report == []
    assert str(report) == "Nothing found in 5 calls of step()."


@pytest.mark.parametrize(
    ("make", "options", "matched", "lazy"),
    [
        (torch.optim.SparseAdam, {}, False, True),
        (sw.Adam, {}, False, True),
        (sw.SGD, {"momentum": 0.9}, False, True),
        (sw.Adagrad, {"weight_decay": 0.1}, False, True),
        (sw.AdamW, {}, True, False),
        (sw.SGD, {}, False, False),
        (torch.optim.Adagrad, {}, False, False),
    ],
)
def test_lazy_updates_get_a_note_and_are_no_finding(make, options, matched, lazy):
    model = nn.ModuleDict({NAME: nn.Embedding(50, 4, sparse=True)})
    optimizer = make(model.parameters(), **options)
    if matched:
        optimizer.match_dense(model)
    report = sw.diagnose(*script(model, optimizer, lambda: model[NAME](torch.tensor([1])).sum()))
    assert not report
    assert [(note.code, note.parameter) for note in report.notes] == [
        ("lazy-updates", f"{NAME}.weight")
    ] * lazy
    assert (f"Note: [lazy-updates] {NAME}.weight" in str(report)) == lazy


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("every", [1, 3, None])
def test_a_whole_read_on_every_step_gets_a_note(every, dtype):
    model, calls = Net().to(dtype), itertools.count()
    optimizer = sw.AdamW(model.parameters())
    optimizer.match_dense(model)
    log = lambda: every and next(calls) % every == 0 and model.table.weight.norm()  # noqa: E731
    arguments = script(model, optimizer, after_backward=log)
    notes = sw.diagnose(*arguments, steps=4).notes
    assert [(note.code, note.parameter) for note in notes] == [("whole-read", "table.weight")] * (every == 1)


@pytest.mark.parametrize(
    ("tables", "rows", "noted"), [(26, 1_000, True), (1, 20_000, True), (2, 1_000, False)]
)
def test_dense_tables_that_are_hardly_read_point_to_compare(tables, rows, noted):
    model = nn.ModuleList(nn.Embedding(rows, 2) for _ in range(tables))
    loss = lambda: sum(table(torch.randint(rows, (64,))).square().mean() for table in model)  # noqa: E731
    report = sw.diagnose(*script(model, torch.optim.Adam(model.parameters(), lr=0.003), loss))
    assert not report and len(report.notes) == tables * noted
    assert str(report).count("`sw.compare(model, loss, batches, lr=0.003)`") == noted


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"model": [torch.ones(1)]}, TypeError, "Pass the model itself"),
        ({"optimizer": []}, TypeError, "list of optimizers"),
        ({"optimizer": torch.optim.Adam}, TypeError, "list of optimizers"),
        ({"step": None}, TypeError, "without calling it"),
        ({"restore": torch.Generator()}, TypeError, "takes a list"),
        ({"steps": 1}, ValueError, "second step"),
        ({"max_calls": 2}, ValueError, "steps <= max_calls"),
    ],
)
def test_bad_arguments_are_refused_before_the_step_runs(change, error, words):
    model = Net()
    arguments = {"model": model, "optimizer": stock_pair(model), "step": lambda: pytest.fail("ran")}
    with pytest.raises(error, match=words):
        sw.diagnose(**{**arguments, **change})


def test_importing_it_loads_nothing_heavy():
    code = "import sys, sparsewise; print({'numba', 'matplotlib', 'torch._dynamo'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_what_the_compiler_left_in_the_globals_costs_no_further_call(monkeypatch):
    model = Net()
    *run, step = script(model, torch.optim.SGD(model.parameters()))
    monkeypatch.setitem(step.__globals__, "__compiled_fn_1", torch.compile(lambda: None, backend="eager"))
    assert sw.diagnose(*run, step).calls == 3
