"""Every exercise in `puzzles` is held to its own likely mistakes."""

import pytest
import torch

from sparsewise import course
from sparsewise.course.exercises import exercise_names

every_exercise = pytest.mark.parametrize("name", exercise_names())


@every_exercise
def test_each_likely_mistake_is_rejected_with_its_own_hint(name):
    exercise = course.exercise(name)
    assert len(exercise.mistakes) >= 2
    for wrong, hint in exercise.mistakes.items():
        verdict = exercise.check(wrong)
        assert (wrong.__name__, verdict.correct, verdict.hint) == (wrong.__name__, False, hint)


@every_exercise
def test_torchs_answer_passes_and_a_constant_fails(name):
    exercise = course.exercise(name)
    answers = []

    def remembering(*arguments, **options):
        answers.append(exercise.by_torch(*arguments, **options))
        return answers[-1]

    assert exercise.check(remembering).correct
    assert not exercise.check(lambda *_, **__: answers[0]).correct


@every_exercise
def test_nothing_is_revealed_before_a_first_attempt(name):
    verdict = course.exercise(name).check(lambda *_, **__: None)
    assert repr(verdict) == "Not attempted yet."
    assert verdict._repr_html_() == "<p><b>Not attempted yet.</b> </p>"


DOUBLE = course.Exercise(
    lambda number: (torch.arange(3.0) + 100 * number + 21,), lambda x: 2 * x, "Add `<x>`."
)


@pytest.mark.parametrize(
    ("attempt", "hint"),
    [
        (lambda x: torch.tensor([42.0, 44, 46]), "It gives the same answer for all 8 inputs."),
        (lambda x: 2 * x[None], "Its shape is (1, 3), and should be (3,)."),
        (lambda x: 2 * x.clamp(max=200), "It is right on 2 of 8 inputs."),
        (lambda x: 2 * x if x[0] > 100 else None, "It is right on 7 of 8 inputs."),
        (lambda x: x.twice(), "It raised `AttributeError: 'Tensor' object has no attribute 'twice'`."),
    ],
)
def test_an_unforeseen_mistake_is_described(attempt, hint):
    assert repr(DOUBLE.check(attempt)) == f"✗ Not yet. {hint} Add `<x>`."
    with pytest.raises(AssertionError, match="expected"):
        DOUBLE.check_solution(attempt)


def test_the_hint_is_shown_and_the_expected_value_is_folded():
    shown, folded = DOUBLE.check(lambda x: x)._repr_html_().split("<details>")
    assert "<code>&lt;x&gt;</code>" in shown and "42." not in shown
    assert "tensor([21., 22., 23.])" in folded and "tensor([42., 44., 46.])" in folded


def test_an_attempt_may_overwrite_its_input_and_draws_none_of_the_chapters_random_numbers():
    before = torch.get_rng_state()
    assert DOUBLE.check(lambda x: x.mul_(2)).correct
    assert not course.exercise("coalesce").check(lambda ids, rows: torch.rand(1)).correct
    assert torch.equal(torch.get_rng_state(), before)


def test_misuse_is_refused_in_words():
    with pytest.raises(TypeError, match="Pass the function itself"):
        DOUBLE.check(torch.ones(3))
    with pytest.raises(ValueError, match=r"no exercise 'colaesce'. Choose from: .*coalesce"):
        course.exercise("colaesce")
