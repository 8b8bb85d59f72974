import json
import random

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest
import torch
from nbformat.v4 import new_code_cell, new_notebook, new_output

from sparsewise import course
from sparsewise.course import saving, settings, sliders, tracebacks


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"device": "gpu"}, "Unknown device 'gpu'. Choose one of: auto, cpu, cuda"),
        ({"size": "Full"}, "Unknown size 'Full'. Choose one of: small, full"),
        ({"seed": -1}, "whole number"),
        ({"seed": "0"}, "whole number"),
        ({"seed": True}, "whole number"),
    ],
)
def test_bad_parameters_are_refused_in_words(parameters, words):
    with pytest.raises(ValueError, match=words):
        course.start("chapter", **parameters)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_refused_and_auto_falls_back():
    assert course.start("chapter", "auto").device == torch.device("cpu")
    with pytest.raises(ValueError, match="finds no CUDA GPU"):
        course.start("chapter", "cuda")


def test_start_seeds_every_generator():
    def draws(seed):
        course.start("chapter", "cpu", seed=seed)
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(1) == draws(1)
    assert all(a != b for a, b in zip(draws(1), draws(2), strict=True))


@pytest.mark.parametrize("size", ["small", "full"])
def test_a_chapter_picks_by_its_size(size):
    run = course.Run("chapter", torch.device("cpu"), size, 0)
    assert run.pick(small="small", full="full") == size


def test_a_size_that_cannot_fit_is_refused():
    run = course.start("chapter", "cpu", "full")
    run.require_memory(1000, "a small table")
    with pytest.raises(MemoryError, match=r'the table: it needs 1,000,000.0 GB.*size="small"'):
        run.require_memory(1e15, "the table")


def test_free_memory_respects_a_container_limit(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 400\nfile 500\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert settings.free_memory(torch.device("cpu"), tmp_path) == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert settings.free_memory(torch.device("cpu"), tmp_path) > 10**6


def test_recorded_figures_are_strict_json():
    run = course.start("chapter", "cpu")
    run.record(auc=np.float32(0.5), rows={10: torch.tensor([1, 2])})
    run.record(loss=float("nan"))
    with pytest.raises(TypeError, match="Cannot record a Linear"):
        run.record(model=torch.nn.Linear(1, 1))
    assert json.dumps(run.figures) == '{"auc": 0.5, "rows": {"10": [1, 2]}, "loss": "nan"}'


def test_expect_error_shows_torchs_traceback_without_local_paths(capsys):
    with course.expect_error(RuntimeError, "shapes cannot be multiplied"):
        torch.nn.Linear(2, 2)(torch.ones(1, 3))
    shown = capsys.readouterr().err
    assert 'File "torch/nn/modules/linear.py"' in shown
    assert "RuntimeError: mat1 and mat2" in shown
    assert 'File "/' not in shown


def test_expect_error_fails_on_anything_else():
    with pytest.raises(AssertionError, match="but the code ran"), course.expect_error(ValueError, "x"):
        pass
    with pytest.raises(AssertionError, match="got the one above"), course.expect_error(ValueError, "other"):
        int("x")
    with pytest.raises(KeyError), course.expect_error(ValueError):
        {}["x"]


def test_a_long_message_is_cut_and_says_so():
    assert tracebacks.format_error(ValueError("first\n\na\nb")).endswith("ValueError: first\n[2 more lines]")


@pytest.fixture
def shown(monkeypatch):
    """Stands in for the notebook's output area."""
    outputs = []
    monkeypatch.delenv(sliders.TEST_VARIABLE, raising=False)
    monkeypatch.setattr(sliders, "display", lambda item, **_: outputs.append(item))
    return outputs


def draw_reciprocal(x, power=1):
    figure, axes = plt.subplots(figsize=(1, 1))
    axes.set_title(str(1 / x**power))
    return figure


def test_a_moved_slider_replaces_the_one_figure(shown):
    open_figures = plt.get_fignums()
    course.explore(draw_reciprocal, x=course.Slider(range(4), start=1))
    slider, picture, problem = shown[0].children
    first = picture.value
    slider.value = 2
    assert picture.value != first
    slider.value = 0
    assert "ZeroDivisionError" in problem.value and picture.layout.display == "none"
    slider.value = 1
    assert (picture.value, picture.layout.display, problem.value) == (first, None, "")
    assert len(shown) == 3 and plt.get_fignums() == open_figures


def test_saved_sliders_are_a_note_and_a_figure_and_the_same_each_time(shown):
    def saved():
        shown.clear()
        course.explore(draw_reciprocal, x=course.Slider([1, 2], label="<x>"))
        outputs = [new_output("display_data", data) for data in [shown[0]._repr_mimebundle_(), *shown[1:]]]
        notebook = new_notebook(cells=[new_code_cell(outputs=outputs)])
        saving.tidy(notebook)
        return [output.data for output in notebook.cells[0].outputs]

    note, figure = saved()
    assert note["text/html"] == f"<p><em>{sliders.WAKE_UP} Shown here: &lt;x&gt; = 1 (from 1 to 2).</em></p>"
    assert set(figure) == {"image/png", "text/plain"}
    assert saved() == [note, figure]


@pytest.mark.parametrize("values", [[0, 1, 2], [2, 1, 0]])
def test_a_test_run_fails_on_an_error_at_either_end(monkeypatch, values):
    monkeypatch.setenv(sliders.TEST_VARIABLE, "1")
    with pytest.raises(ZeroDivisionError):
        course.explore(draw_reciprocal, power=course.Slider([1, 2]), x=course.Slider(values, start=1))


def test_tidy_leaves_what_reads_without_a_kernel():
    view = {saving.WIDGET_VIEW: {"model_id": "1"}, "text/plain": "widget"}
    outputs = [
        new_output("display_data", dict(view)),
        new_output("stream", name="stderr", text="\r0%\r50%"),
        new_output("stream", name="stderr", text=f"\r100%\n{torch.__file__}:1: Warning\n"),
        new_output("display_data", {**view, "text/html": "<p>sliders</p>"}),
    ]
    cell = new_code_cell(outputs=outputs, metadata={"tags": ["solution"], "papermill": {"duration": 1}})
    notebook = new_notebook(cells=[cell], metadata={"widgets": {}})
    saving.tidy(notebook)
    saving.tidy(notebook)
    nbformat.validate(notebook)
    assert "widgets" not in notebook.metadata
    assert cell.metadata == {"tags": ["solution", "hide-input"], "jupyter": {"source_hidden": True}}
    assert cell.outputs[0].text == "100%\ntorch/__init__.py:1: Warning\n"
    assert [set(output.data) for output in cell.outputs[1:]] == [{"text/plain", "text/html"}]


def test_a_deep_traceback_keeps_both_ends(capsys):
    def ping(depth):
        return pong(depth) if depth else 1 / 0

    def pong(depth):
        return ping(depth - 1)

    with course.expect_error(ZeroDivisionError):
        ping(10)
    shown = capsys.readouterr().err
    assert shown.count('  File "') == 9 and "[13 more frames]" in shown and "^" not in shown
    assert "ping(10)" in shown and shown.endswith("ZeroDivisionError: division by zero\n")
