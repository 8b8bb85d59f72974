"""Exercises that check themselves. Each chapter's own is a module in `puzzles`."""

import html
import importlib
import pkgutil
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from pprint import pformat
from typing import Any

import numpy as np
import torch

from sparsewise.course import puzzles

_NUMERIC = (torch.Tensor, np.ndarray, np.bool_, Real)

Answer = Callable[..., Any]


@dataclass
class Verdict:
    """What a notebook shows of an attempt: nothing until there is one, and the expected result folded."""

    attempt: Any
    expected: Any
    correct: bool
    hint: str = ""
    given: tuple | None = None  # the arguments that the attempt went wrong on

    @property
    def headline(self) -> str:
        if self.correct:
            return "✓ Correct."
        return "✗ Not yet." if self.hint or not _is_blank(self.attempt) else "Not attempted yet."

    def comparison(self) -> dict[str, str]:
        given = {} if self.given is None else {"given": "\n".join(map(_show, self.given))}
        return {**given, "expected": _show(self.expected), "yours": _show(self.attempt)}

    def __repr__(self) -> str:
        if self.hint:  # plain text cannot fold the comparison away
            return f"{self.headline} {self.hint}"
        return f"{self.headline}\n{_as_text(self.comparison())}" if self._is_wrong else self.headline

    def _repr_html_(self) -> str:
        hint = "".join(
            f"<code>{part}</code>" if number % 2 else part
            for number, part in enumerate(html.escape(self.hint).split("`"))
        )
        page = f"<p><b>{self.headline}</b> {hint}</p>"
        if self._is_wrong:
            parts = "".join(
                f"<p><b>{name}</b></p><pre>{html.escape(text)}</pre>"
                for name, text in self.comparison().items()
            )
            page += (
                f"<details><summary>Still stuck? Compare with the expected result</summary>{parts}</details>"
            )
        return page

    @property
    def _is_wrong(self) -> bool:
        return self.headline.startswith("✗")


@dataclass
class Exercise:
    """A function for the reader to write, which must agree with `by_torch` on every generated case.

    `make_case(number)` returns the arguments, and may draw on torch's generator. `call(function, *arguments)`
    returns what is compared, where that is not the function's own result. `hint` is for a wrong answer that
    is none of the known mistakes.

    >>> double = Exercise(lambda number: (torch.randn(3),), lambda x: 2 * x, "Add `x` to itself.")
    >>> @double.mistake("That squares it.")
    ... def squared(x):
    ...     return x * x
    >>> double.check(lambda x: x**2)
    ✗ Not yet. That squares it.
    >>> double.check(lambda x: x + x)
    ✓ Correct.
    """

    make_case: Callable[[int], tuple]
    by_torch: Answer
    hint: str
    call: Callable[..., Any] = lambda function, *arguments: function(*arguments)
    cases: int = 8
    rtol: float = 1e-4
    atol: float = 1e-6
    mistakes: dict[Answer, str] = field(default_factory=dict)

    def mistake(self, hint: str) -> Callable[[Answer], Answer]:
        """Register a likely wrong answer. An attempt that behaves as it does gets this hint."""

        def register(wrong: Answer) -> Answer:
            self.mistakes[wrong] = hint
            return wrong

        return register

    def check(self, attempt: Answer) -> Verdict:
        """Try the reader's function on every case. A wrong answer does not stop the notebook."""
        if not callable(attempt):
            raise TypeError("Pass the function itself, as in check(my_function), without calling it.")
        results, expected = self.results(attempt), self.results(self.by_torch)
        right = self._agreement(results, expected)
        if all(right) or _is_blank(results):
            return Verdict(results[0], expected[0], all(right))
        number = right.index(False)
        with torch.random.fork_rng(devices=[]):
            given = self._case(number)
        hint = self._hint(results, expected, number)
        return Verdict(results[number], expected[number], False, hint, given)

    def check_solution(self, solution: Answer) -> None:
        """As `check`, for the folded solution: silent when right, an error when wrong."""
        _insist(self.check(solution))

    def results(self, function: Answer) -> list[Any]:
        """What `function` returns or raises on each case."""
        results = []
        with torch.random.fork_rng(devices=[]):  # the rest of the chapter keeps its random numbers
            for number in range(self.cases):
                arguments = self._case(number)
                try:
                    results.append(self.call(function, *arguments))
                except Exception as error:
                    if function is self.by_torch:
                        raise
                    results.append(error)
        return results

    def _case(self, number: int) -> tuple:
        torch.default_generator.manual_seed(number)
        return self.make_case(number)

    def _agreement(self, ours: list[Any], theirs: list[Any]) -> list[bool]:
        return [_matches(a, b, self.rtol, self.atol) for a, b in zip(ours, theirs, strict=True)]

    def _hint(self, results: list[Any], expected: list[Any], number: int) -> str:
        result = results[number]
        likeness = {
            hint: self._agreement(results, self.results(wrong)) for wrong, hint in self.mistakes.items()
        }
        if alike := [hint for hint, agrees in likeness.items() if agrees[number]]:
            return max(alike, key=lambda hint: sum(likeness[hint]))
        if isinstance(result, Exception):
            return f"It raised `{traceback.format_exception_only(result)[0].splitlines()[0]}`. {self.hint}"
        if all(self._agreement(results, [result] * self.cases)):
            return f"It gives the same answer for all {self.cases} inputs. {self.hint}"
        if (
            torch.is_tensor(result)
            and torch.is_tensor(wanted := expected[number])
            and result.shape != wanted.shape
        ):
            return f"Its shape is {tuple(result.shape)}, and should be {tuple(wanted.shape)}. {self.hint}"
        return f"It is right on {sum(self._agreement(results, expected))} of {self.cases} inputs. {self.hint}"


def exercise(name: str) -> Exercise:
    """The exercise in `sparsewise.course.puzzles.<name>`."""
    if name not in exercise_names():
        raise ValueError(f"There is no exercise {name!r}. Choose from: {', '.join(exercise_names())}.")
    return importlib.import_module(f"{puzzles.__name__}.{name}").exercise


def exercise_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(puzzles.__path__)]


def check(attempt: Any, expected: Any, *, rtol: float = 1e-4, atol: float = 1e-6) -> Verdict:
    """Compare one result with the expected one. A wrong answer does not stop the notebook.

    Both may be tensors of any layout, numbers, text, or lists and dicts of them.

    >>> check([1.0, 2.0], [1, 3])
    ✗ Not yet.
    expected:
    [1, 3]
    yours:
    [1.0, 2.0]
    """
    return Verdict(attempt, expected, _matches(attempt, expected, rtol, atol))


def check_solution(solution: Any, expected: Any, *, rtol: float = 1e-4, atol: float = 1e-6) -> None:
    """As `check`, for the folded solution: silent when right, an error when wrong."""
    _insist(check(solution, expected, rtol=rtol, atol=atol))


def _insist(verdict: Verdict) -> None:
    if not verdict.correct:
        raise AssertionError(
            f"The solution does not give the expected result.\n{_as_text(verdict.comparison())}"
        )


def _as_text(parts: dict[str, str]) -> str:
    return "\n".join(f"{name}:\n{text}" for name, text in parts.items())


def _is_blank(attempt: Any) -> bool:
    if isinstance(attempt, Mapping):
        attempt = list(attempt.values())
    if isinstance(attempt, list | tuple):
        return bool(attempt) and all(map(_is_blank, attempt))
    return attempt is None or attempt is ...


def _matches(attempt: Any, expected: Any, rtol: float, atol: float) -> bool:
    if isinstance(expected, Exception):
        return type(attempt) is type(expected) and str(attempt)[:30] == str(expected)[:30]  # sizes come later
    if isinstance(expected, Mapping):
        same_keys = isinstance(attempt, Mapping) and attempt.keys() == expected.keys()
        return same_keys and all(_matches(attempt[key], expected[key], rtol, atol) for key in expected)
    if isinstance(expected, list | tuple):
        if isinstance(attempt, torch.Tensor | np.ndarray):
            attempt = _dense(attempt).tolist()
        same_length = isinstance(attempt, list | tuple) and len(attempt) == len(expected)
        return same_length and all(_matches(a, e, rtol, atol) for a, e in zip(attempt, expected, strict=True))
    if not isinstance(expected, _NUMERIC):
        return not isinstance(attempt, _NUMERIC) and bool(attempt == expected)
    try:
        ours, theirs = _dense(attempt), _dense(expected)
    except (TypeError, ValueError, RuntimeError):  # not numbers at all
        return False
    if not (
        expected.is_floating_point() if torch.is_tensor(expected) else np.asarray(expected).dtype.kind == "f"
    ):
        rtol = 0.0  # a count that is off by one is wrong, however large
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)


def _dense(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().cpu().double()
    return torch.tensor(value, dtype=torch.float64)


def _show(value: Any) -> str:
    return pformat(value, width=60, sort_dicts=False)
