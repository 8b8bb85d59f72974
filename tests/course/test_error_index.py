"""The one list of errors, against the chapters and against lines as people paste them."""

from pathlib import Path

import nbformat
import pytest

from sparsewise.course.error_index import PROBLEMS, find, look_up, pages

ROOT = Path(__file__).parents[2]
REWRITE = "run: python -m sparsewise.course.error_index"


def numbers(pasted):
    return {name[:2] for problem in find(pasted) for name in problem.chapters}


def test_the_index_and_chapter_00_are_in_step_with_the_list():
    assert (ROOT / pages.INDEX).read_text(encoding="utf-8") == pages.index_page(ROOT), REWRITE
    cells = nbformat.read(ROOT / pages.START, 4).cells
    saved = {tag: cell.source for cell in cells for tag in cell.metadata.get("tags", [])}
    assert saved.items() >= pages.start_cells(ROOT).items(), REWRITE


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.lines[0][:50])
def test_each_wording_finds_its_own_problem_alone_and_is_on_both_pages(problem):
    assert all((ROOT / "notebooks" / f"{name}.ipynb").exists() for name in problem.chapters)
    texts = pages.index_page(ROOT), pages.start_cells(ROOT)["errors"]
    for line in problem.lines:
        assert all(line in text for text in texts)
    assert all(find(line) == [problem] for line in problem.errors)
    assert not problem.symptom or find(problem.symptom)[0] == problem


def test_every_error_that_a_chapter_shows_leads_to_that_chapter(shown_errors):
    assert len(shown_errors) >= 10
    for name, line in shown_errors:
        found = numbers(line)
        assert found and name[:2] in {*found, "00"}, f"add to diagnosis/catalogue.toml: {name}: {line[:200]}"


def test_lines_from_other_devices_and_versions_lead_to_their_chapter(pasted_errors):
    assert {line: min(numbers(line), default=None) for line in pasted_errors} == pasted_errors


def test_a_part_of_a_line_finds_every_problem_that_has_it():
    assert numbers("sparsecuda") == {"02", "03", "11", "15"}
    assert numbers("Could not run 'aten::addcmul_'") == {"02"}
    assert numbers("") == numbers("sparse") == set()


def test_a_symptom_in_plain_words_leads_to_its_chapter(described_symptoms):
    for words, chapter in described_symptoms.items():
        assert chapter in numbers(words) and len(find(words)) <= 3, words


def test_an_unknown_error_gets_a_way_on():
    unknown = "KeyError: 'the loss is slow, not NaN'"
    assert not find(unknown) and "(../docs/errors.md)" in look_up(unknown).data


def test_the_notebooks_answer_links_to_the_chapter_and_never_repeats_the_paste():
    assert "(05_nan_auc.ipynb)" in look_up("Input contains NaN <img src=x>").data
    assert all("<img" not in look_up(f"{text} <img src=x>").data for text in ("Input contains NaN", "other"))
