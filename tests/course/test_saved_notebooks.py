"""What a reader finds in notebooks/ before running anything."""

import ast
import json
import re
from pathlib import Path

import nbformat
import pytest
import sections

from sparsewise.course import hosted
from sparsewise.course.exercises import exercise_names
from sparsewise.course.saving import KERNELSPEC, WIDGET_VIEW

ROOT = Path(__file__).parents[2]
CHAPTERS = sorted((ROOT / "notebooks").glob("*.ipynb"))
ENDING = ["Try it", "Exercise", "What to remember"]
FAILURE_SHAPE = ["Symptom", "Cause", "Fix in plain torch", "Fix with sparsewise", "Proof", *ENDING]
NOT_ABOUT_A_FAILURE = ("01", "10", "12", "13", "14")

every_chapter = pytest.mark.parametrize("path", CHAPTERS, ids=lambda path: path.stem)
every_lesson = pytest.mark.parametrize("path", CHAPTERS[1:], ids=lambda path: path.stem)


def cells(path, kind="code", tag=None):
    found = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == kind]
    return [cell for cell in found if tag is None or tag in cell.metadata.get("tags", [])]


def test_the_chapters_are_numbered_without_a_gap():
    assert len(CHAPTERS) >= 13
    assert [path.name[:3] for path in CHAPTERS] == [f"{number:02}_" for number in range(len(CHAPTERS))]


@every_chapter
def test_it_is_small_valid_and_free_of_widget_state(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert path.stat().st_size < 1_000_000
    assert set(notebook.metadata) == {"kernelspec", "language_info"}
    assert notebook.metadata.kernelspec == KERNELSPEC
    assert WIDGET_VIEW not in path.read_text(encoding="utf-8")


@every_chapter
def test_it_was_run_once_from_top_to_bottom(path):
    code = cells(path)
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1)), "run `make refresh`"
    assert not [output for cell in code for output in cell.outputs if output.output_type == "error"]


@every_chapter
def test_a_cell_deletes_only_names_that_it_sets_so_it_can_be_rerun(path):
    for cell in cells(path):
        names = [node for node in ast.walk(ast.parse(cell.source)) if isinstance(node, ast.Name)]
        deleted = {name.id for name in names if isinstance(name.ctx, ast.Del)}
        assert deleted <= {name.id for name in names if isinstance(name.ctx, ast.Store)}, cell.id


@every_chapter
def test_no_section_leans_on_a_name_that_another_cell_sets_too(path):
    assert sections.conflicts(nbformat.read(path, as_version=4)) == []


@every_chapter
def test_each_assertion_says_what_it_expected(path):
    nodes = [node for cell in cells(path) for node in ast.walk(ast.parse(cell.source))]
    asserts = [node for node in nodes if isinstance(node, ast.Assert)]
    unexplained = [
        node for node in asserts if not (node.msg and re.match("f?.Expected", ast.unparse(node.msg)))
    ]
    assert [ast.unparse(node) for node in unexplained] == []


@every_chapter
def test_it_starts_with_the_cell_that_installs_the_course(path):
    assert cells(path)[0].source == hosted.install_cell(), "tag the first cell `install`, and refresh"


@every_chapter
def test_it_holds_no_path_of_the_machine_that_ran_it(path):
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            output.get("data", {}).pop("image/png", None)
    local_path = r"(?<![\w.])/(?:home|root|Users|tmp|var|work|opt|usr)/[\w./-]*|site-packages|ipykernel_\d+"
    assert re.findall(local_path, json.dumps(notebook).replace("\\n", " ")) == []


@every_chapter
def test_its_parameters_have_the_common_defaults(path):
    (parameters,) = cells(path, tag="parameters")
    values = {line.targets[0].id: line.value.value for line in ast.parse(parameters.source).body}
    assert values.items() >= {"device": "auto", "size": "small", "seed": 0}.items()
    assert any(f'course.start("{path.stem}", device, size, seed)' in cell.source for cell in cells(path))


@every_lesson
def test_it_has_the_shape_of_a_chapter(path):
    prose = [cell.source for cell in cells(path, "markdown")]
    shape = ENDING if path.name.startswith(NOT_ABOUT_A_FAILURE) else FAILURE_SHAPE
    headings = iter(re.findall(r"(?m)^## (.*)", "\n".join(prose)))
    assert [part for part in shape if not any(heading.startswith(part) for heading in headings)] == []
    assert "minutes" in prose[0]
    code = "\n".join(cell.source for cell in cells(path))
    assert [call for call in ("assert ", "run.record(", "course.exercise(") if call not in code] == []


@every_lesson
def test_each_slider_leaves_a_figure_and_each_solution_is_folded(path):
    with_sliders = [cell for cell in cells(path) if "course.explore(" in cell.source]
    solutions = cells(path, tag="solution")
    assert with_sliders and solutions
    for cell in with_sliders:
        assert any("image/png" in output.get("data", {}) for output in cell.outputs)
    for cell in solutions:
        assert cell.metadata.jupyter.source_hidden and "hide-input" in cell.metadata.tags
        assert ".check_solution(" in cell.source


@every_lesson
def test_each_slider_has_a_goal_and_a_folded_answer(path):
    sources = [cell.source for cell in nbformat.read(path, as_version=4).cells]
    for place in [place for place, source in enumerate(sources) if "course.explore(" in source]:
        assert "**Goal:**" in "\n".join(sources[:place]).rpartition("\n## ")[2]
        assert re.match(r"(?s)<details><summary>Answer</summary>\n\n\S.*\n\n</details>", sources[place + 1])


@every_lesson
def test_its_exercise_shows_nothing_before_a_first_attempt(path):
    stubs = [cell for cell in cells(path) if re.search(r"course\.exercise\(.*\)\.check\(", cell.source)]
    assert stubs
    for cell in stubs:
        assert [output.data["text/plain"] for output in cell.outputs] == ["Not attempted yet."]


def test_each_exercise_is_solved_in_a_chapter():
    solutions = "\n".join(cell.source for path in CHAPTERS for cell in cells(path, tag="solution"))
    assert set(re.findall(r'course\.exercise\("(\w+)"\)', solutions)) == set(exercise_names())
