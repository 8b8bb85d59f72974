"""The checks that a chapter's sections can be rerun."""

import nbformat
import pytest
import sections
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from sparsewise.course import sliders


def chapter(*sources):
    return new_notebook(
        cells=[(new_markdown_cell if s.startswith("##") else new_code_cell)(s) for s in sources]
    )


@pytest.mark.parametrize(
    "leaning",
    [
        "print(model)",
        "model = model + 1",
        "model += 1",
        "model['key'] = 1",
        "[model for _ in range(2)]",
        "model = 3\ndef draw():\n    return model",
        "model = 3\ndraw = lambda: [model for _ in range(2)]",
        "class Net:\n    def forward(self):\n        return model",
        "for _ in range(2):\n    model.step()",
        "for _ in range(2):\n    model = model.step()",
        "with open('file') as model2:\n    model += 1",
    ],
)
def test_leaning_on_a_name_that_two_cells_set_is_found(leaning):
    (fault,) = sections.conflicts(chapter("## A", "model = 1", "## B", "model = 2", "## C", leaning))
    assert fault.startswith("'C' leans on `model`, which is set in ['A', 'B'")


@pytest.mark.parametrize(
    "alone",
    [
        "model = 3\nprint(model, shared)",
        "def draw(model):\n    return [model for _ in shared]",
        "all = [model for model in shared]\nmore = {model: 1 for model in shared}",
        "for model in shared:\n    print(model)",
        "with open(shared) as model:\n    model.read()",
        "try:\n    pass\nexcept KeyError as model:\n    print(model)",
        "while shared:\n    if model := shared:\n        print(model)\n        break",
        "model = 3\nall = [model for _ in shared]",
        "for _ in shared:\n    model = 3\n    model += 1",
    ],
)
def test_a_cell_may_reuse_a_name_that_it_sets_itself(alone):
    assert sections.conflicts(chapter("shared = 1", "## A", "model = 1", "## B", "model = 2", alone)) == []


def run_with_reruns(monkeypatch, *sources):
    monkeypatch.setenv(sliders.TEST_VARIABLE, "1")  # restored afterwards
    notebook, namespace = chapter(*sources), {}
    sections.guard(notebook, rerun=True)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)


def test_sections_run_again_from_last_to_first(monkeypatch, capsys):
    sources = [
        "print(0)",
        "## Set-up",
        "print(1)",
        "## A",
        "print(2)",
        "### B",
        "print(3)",
        "## C",
        "print(4)",
    ]
    run_with_reruns(monkeypatch, *sources)
    assert "".join(capsys.readouterr().out.split()) == "01234" + "423"


@pytest.mark.parametrize(
    ("made", "changed"),
    [
        ("torch.nn.Linear(1, 1)", "shared.bias.data += 1"),
        ("{'plain': 1.0}", "shared['ours'] = 2.0"),
        ("[torch.eye(2, dtype=torch.bfloat16).T]", "shared[0].neg_()"),
        ("torch.Generator()", "torch.rand(1, generator=shared)"),
        ("torch.optim.SGD([torch.ones(1)])", "shared.param_groups[0]['lr'] = 1"),
    ],
)
def test_a_section_that_changes_anothers_object_fails(monkeypatch, made, changed):
    sources = ["import torch", "## A", f"shared = {made}"]
    run_with_reruns(monkeypatch, *sources, changed, "## B", "print(shared)")
    with pytest.raises(AssertionError, match="Section 'B' changed `shared`, which belongs to 'A'"):
        run_with_reruns(monkeypatch, *sources, "## B", changed)
