"""Every exercise in `puzzles` is held to its likely mistakes, and to mutants of its chapter's solution."""

import ast
import dataclasses
import functools
import itertools
import json
import operator
from pathlib import Path

import pytest
import torch
from mutants import mutants

from sparsewise import course
from sparsewise.course.exercises import exercise_names
from sparsewise.course.matching import matches
from sparsewise.course.puzzles import idle_optimizer

every_exercise = pytest.mark.parametrize("name", exercise_names())


@functools.cache
def solution_cells():
    paths = Path(__file__).parents[2].glob("notebooks/*.ipynb")
    cells = [cell for path in paths for cell in json.loads(path.read_bytes())["cells"]]
    return ["".join(cell["source"]) for cell in cells if "solution" in cell["metadata"].get("tags", [])]


def solution_to(name):
    (source,) = [source for source in solution_cells() if f'exercise("{name}")' in source]
    return next(node for node in ast.parse(source).body if getattr(node, "name", "") == "solution")


def defined(source):
    namespace = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional}
    exec(source, namespace)
    return namespace["solution"]


@every_exercise
@pytest.mark.filterwarnings("ignore")  # torch has its own things to say about some mutants
def test_no_wrong_mutant_of_the_solution_passes_or_gets_a_false_hint(name):
    exercise, solution = course.exercise(name), solution_to(name)
    assert exercise.check(defined(ast.unparse(solution))).correct
    judge = dataclasses.replace(exercise, cases=4 * exercise.cases)
    results_of = functools.cache(judge.results)
    mistake_with = {hint: wrong for wrong, hint in exercise.mistakes.items()}
    rejected, misjudged = 0, []
    for source in mutants(solution):
        mutant = defined(source)
        verdict = exercise.check(mutant)
        rejected += not verdict.correct
        taken_for = exercise.by_torch if verdict.correct else mistake_with.get(verdict.finding)
        if taken_for and not all(judge.agreement(judge.results(mutant), results_of(taken_for))):
            misjudged.append(f"{source}\nis not {taken_for.__name__}, but hears: {verdict!r}")
        verdict._repr_html_()
    assert not misjudged, "\n\n".join(misjudged)
    assert rejected >= 5


@every_exercise
def test_each_likely_mistake_is_rejected_with_its_own_hint(name):
    exercise = course.exercise(name)
    assert len(exercise.mistakes) >= 2
    for wrong, hint in exercise.mistakes.items():
        verdict = exercise.check(wrong)
        assert (wrong.__name__, verdict.correct, verdict.finding) == (wrong.__name__, False, hint)


@every_exercise
def test_a_stub_reveals_nothing_and_a_missing_return_is_named(name):
    exercise = course.exercise(name)

    def forgets_to_return(*arguments):
        exercise.by_torch(*arguments)

    assert exercise.check(lambda *_: None)._repr_html_() == "<p><b>Not attempted yet.</b> </p>"
    assert exercise.check(forgets_to_return).finding.startswith("It returned None.")


def test_chapter_04_takes_its_four_questions_in_one_order_only():
    def asks_in(order, table, optimizer):
        found = idle_optimizer.faults(table.weight, optimizer.param_groups, operator.is_)
        return next((fault for fault in order if found[fault]), "fine")

    right = ("empty group", "not held", "frozen", "no gradient")
    attempts = {order: functools.partial(asks_in, order) for order in itertools.permutations(right)}
    assert [order for order in attempts if idle_optimizer.exercise.check(attempts[order]).correct] == [right]


def doubling():
    exercise = course.Exercise(lambda n: (torch.arange(3.0) + 100 * n + 21,), lambda x: 2 * x, "Add `<x>`.")
    exercise.mistake("That is `<x>` itself.")(lambda x: x)
    return exercise


@pytest.mark.parametrize(
    ("attempt", "right", "difference"),
    [
        (lambda x: 2 * x[None], 0, "its shape is (1, 3), and should be (3,)"),
        (lambda x: 2 * x.clamp(max=200), 2, "it differs"),
        (lambda x: x.clamp(max=200), 0, "it differs"),  # like the known mistake on the first input only
        (lambda x: 2 * x if x[0] > 100 else None, 23, "it returned None"),
        (lambda x: x.twice(), 0, "it raised `AttributeError: 'Tensor' object has no attribute 'twice'`"),
    ],
)
def test_an_unforeseen_mistake_is_described(attempt, right, difference):
    assert (
        doubling().check(attempt).finding
        == f"It is right on {right} of 24 inputs. On this one, {difference}."
    )
    with pytest.raises(AssertionError, match="expected"):
        doubling().check_solution(attempt)


def test_a_known_mistake_is_named_and_the_deciding_input_is_folded():
    shown, folded = doubling().check(lambda x: x)._repr_html_().split("<details>")
    assert "<code>&lt;x&gt;</code>" in shown and ">42<" not in shown
    assert "<b>x</b>" in folded and ">21<" in folded and ">42<" in folded


def test_any_other_mistake_shows_the_deciding_input_with_the_wrong_cells_marked():
    shown, folded = doubling().check(lambda x: 2 * x.clamp(max=122))._repr_html_().split("<details>")
    assert ">123<" in shown and ">246<" in shown and "Add <code>&lt;x&gt;</code>" in folded
    assert shown.count("font-weight:bold") == 1 and 'font-weight:bold">244<' in shown


def test_the_wrong_half_of_a_pair_is_named():
    exercise = course.Exercise(lambda n: (n,), lambda n: (n, n + 1), "Count.", parts=("this", "next"))
    assert exercise.check(lambda n: (n, n)).finding.endswith("`this` is right and `next` is wrong.")
    assert exercise.check(lambda n: n).finding.endswith("it did not return 2 results.")


def test_a_readers_text_stays_text():
    def raises(x):
        raise ValueError("<b>bold</b>")

    for attempt in (raises, lambda x: "<b>bold</b>"):
        page = doubling().check(attempt)._repr_html_()
        assert "&lt;b&gt;bold" in page and "<b>bold" not in page


def test_an_attempt_may_overwrite_its_input_and_draws_none_of_the_chapters_random_numbers():
    before = torch.get_rng_state()
    assert doubling().check(lambda x: x.mul_(2)).correct
    assert doubling().check(lambda x: x.zero_()).given["x"].tolist() == [21, 22, 23]
    assert not course.exercise("coalesce").check(lambda ids, rows: torch.rand(1)).correct
    assert torch.equal(torch.get_rng_state(), before)


def test_misuse_is_refused_in_words():
    with pytest.raises(TypeError, match="Pass the function itself"):
        doubling().check(torch.ones(3))
    with pytest.raises(ValueError, match=r"no exercise 'colaesce'. Choose from: .*coalesce"):
        course.exercise("colaesce")


@pytest.mark.parametrize(
    ("attempt", "expected", "correct"),
    [
        (torch.eye(2).to_sparse(), torch.eye(2), True),
        (torch.ones(2), torch.ones(1, 2), False),
        (torch.tensor([1, 2]), [1, 2], True),
        ([1, 2], torch.tensor([1.0, 2.0]), True),
        (1.00001, 1.0, True),
        (1_000_001, 1_000_000, False),
        (float("nan"), 1.0, False),
        ({"a": [1.0, "x"]}, {"a": (1, "x")}, True),
        ({"a": 1}, {"a": 1, "b": 2}, False),
        (torch.ones(2), "text", False),
        ("text", 1.0, False),
        (None, torch.zeros(2), False),
        (..., [1], False),
        (True, False, False),
    ],
)
def test_right_is_told_from_wrong_in_any_form(attempt, expected, correct):
    assert matches(attempt, expected, 1e-4, 1e-6) is correct
