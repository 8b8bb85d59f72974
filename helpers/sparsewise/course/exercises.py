"""Exercises that check themselves. Each chapter's own is a module in `puzzles`."""

import dis
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from sparsewise.course import puzzles
from sparsewise.course.matching import matches
from sparsewise.course.verdicts import CORRECT, UNTOUCHED, WRONG, Part, Verdict, first_line

Answer = Callable[..., Any]


@dataclass
class Exercise:
    """A function for the reader to write, which must agree with `by_torch` on every generated case.

    Args:
        make_case: Gives the arguments for any number from 0 up, and may draw on torch's generator. The reader
            is shown the first case that fails, so the early ones should be small.
        by_torch: The right answer.
        hint: How to go about it, for a wrong answer that is none of the known mistakes.
        call: `call(function, *arguments)` gives what is compared, where that is not the function's own result.
        describe: `describe(*arguments)` gives what the reader sees of an input, by name. The default is the
            arguments themselves, which says too little of a model or an optimizer.
        parts: Names for the members of a result that is a tuple.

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
    describe: Callable[..., Mapping[str, Any]] | None = None
    parts: tuple[str, ...] = ()
    cases: int = 24
    rtol: float = 1e-4
    atol: float = 1e-6
    mistakes: dict[Answer, str] = field(default_factory=dict)
    _known_results: dict[Answer, list[Any]] = field(default_factory=dict, init=False, repr=False)

    def mistake(self, hint: str) -> Callable[[Answer], Answer]:
        """Register a likely wrong answer. An attempt that behaves as it does on every case gets this hint."""

        def register(wrong: Answer) -> Answer:
            self.mistakes[wrong] = hint
            return wrong

        return register

    def check(self, attempt: Answer) -> Verdict:
        """Try the reader's function on every case. A wrong answer does not stop the notebook."""
        if not callable(attempt):
            raise TypeError("Pass the function itself, as in check(my_function), without calling it.")
        if _is_stub(attempt):
            return Verdict(UNTOUCHED)
        results, expected = self.results(attempt), self._results_of_known(self.by_torch)
        right = self.agreement(results, expected)
        if all(right):
            return Verdict(CORRECT)
        number = right.index(False)
        given, parts = self._described(number), self._parts(results[number], expected[number])
        for wrong, hint in self.mistakes.items():
            if all(self.agreement(results, self._results_of_known(wrong))):
                return Verdict(WRONG, hint, "", given, parts)
        if all(result is None for result in results):
            finding = "It returned None. Is a `return` missing?"
        else:
            finding = (
                f"It is right on {sum(right)} of {self.cases} inputs. On this one, {_difference(parts)}."
            )
        return Verdict(WRONG, finding, self.hint, given, parts)

    def check_solution(self, solution: Answer) -> None:
        """As `check`, for the folded solution: silent when right, an error when wrong."""
        verdict = self.check(solution)
        if not verdict.correct:
            raise AssertionError(f"The solution does not give the expected result.\n{verdict.comparison()}")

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

    def agreement(self, ours: list[Any], theirs: list[Any]) -> list[bool]:
        return [matches(a, b, self.rtol, self.atol) for a, b in zip(ours, theirs, strict=True)]

    def _results_of_known(self, function: Answer) -> list[Any]:
        if function not in self._known_results:
            self._known_results[function] = self.results(function)
        return self._known_results[function]

    def _case(self, number: int) -> tuple:
        torch.default_generator.manual_seed(number)
        return self.make_case(number)

    def _described(self, number: int) -> Mapping[str, Any]:
        with torch.random.fork_rng(devices=[]):
            arguments = self._case(number)  # afresh, since the attempt may have written to its own
        if self.describe:
            return self.describe(*arguments)
        return inspect.signature(self.by_torch).bind(*arguments).arguments

    def _parts(self, result: Any, expected: Any) -> list[Part]:
        if isinstance(expected, tuple) and isinstance(result, tuple | list) and len(result) == len(expected):
            names = self.parts or [f"result {place + 1}" for place in range(len(expected))]
            return [self._part(*members) for members in zip(names, expected, result, strict=True)]
        return [self._part("", expected, result)]

    def _part(self, name: str, expected: Any, yours: Any) -> Part:
        wrong_cells = None
        if torch.is_tensor(yours) and torch.is_tensor(expected) and yours.shape == expected.shape:
            ours, theirs = (tensor.detach().to_dense().cpu().double() for tensor in (yours, expected))
            wrong_cells = ~torch.isclose(ours, theirs, self.rtol, self.atol, equal_nan=True)
        return Part(name, expected, yours, matches(yours, expected, self.rtol, self.atol), wrong_cells)


def exercise(name: str) -> Exercise:
    """The exercise in `sparsewise.course.puzzles.<name>`."""
    if name not in exercise_names():
        raise ValueError(f"There is no exercise {name!r}. Choose from: {', '.join(exercise_names())}.")
    return importlib.import_module(f"{puzzles.__name__}.{name}").exercise


def exercise_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(puzzles.__path__)]


def _is_stub(function: Answer) -> bool:
    """Whether its whole body is `return None`, `pass` or `...`."""
    if not inspect.isfunction(function):
        return False
    steps = [step for step in dis.get_instructions(function) if step.opname not in ("RESUME", "NOP")]
    return all("CONST" in step.opname or "RETURN" in step.opname for step in steps) and all(
        step.argval is None for step in steps
    )


def _difference(parts: list[Part]) -> str:
    """How a result differs from the expected one, to end a sentence."""
    if len(parts) > 1:
        return " and ".join(f"`{part.name}` is {'right' if part.right else 'wrong'}" for part in parts)
    expected, yours = parts[0].expected, parts[0].yours
    if isinstance(yours, Exception):
        return f"it raised `{first_line(yours)}`"
    if yours is None:
        return "it returned None"
    if isinstance(expected, tuple):
        return f"it did not return {len(expected)} results"
    if torch.is_tensor(yours) and torch.is_tensor(expected) and yours.shape != expected.shape:
        return f"its shape is {tuple(yours.shape)}, and should be {tuple(expected.shape)}"
    return "it differs"
