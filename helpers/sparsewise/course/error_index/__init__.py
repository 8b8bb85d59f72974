"""Lead from an error or a symptom to its chapter. The words are in diagnosis/catalogue.toml."""

import re
from dataclasses import dataclass

from IPython.display import Markdown

from sparsewise.diagnosis.catalogue import CATALOGUE, Fault

__all__ = ["AN_ERROR", "PROBLEMS", "SHORTEST_PART", "Problem", "find", "look_up"]

SHORTEST_PART = 7  # letters; "sparse" alone would find nearly everything
AN_ERROR = r"\w(error|exception)\b|traceback"  # its words are no description of a symptom

# What `diagnose` would fill in from the reader's program.
_IN_GENERAL = {
    "optimizer": "The optimizer",
    "where": "in a training step",
    "dtype": "16 bits",
    "operations": "not by a sparse lookup",
    "model": "model",
    "table": "table",
    "weight": "table.weight",
    "holder": "optimizer",
    "lr": "lr",
    "ours": "optimizer = sw.AdamW(model.parameters(), lr=lr)",
    "ours_touched": "optimizer = sw.AdamW(model.parameters(), lr=lr, moments='touched')",
    "combined": "optimizer = sw.combine(*optimizers)",
}
_FOR_SGD = {"ours": "optimizer = sw.SGD(model.parameters(), lr=lr, momentum=0.9)"}


@dataclass(frozen=True)
class Problem:
    """A fault of the catalogue, as the index shows it. The two patterns work in Python and in JavaScript."""

    chapters: tuple[str, ...]
    errors: tuple[str, ...]
    symptom: str
    advice: str
    error_pattern: str
    symptom_pattern: str

    @property
    def lines(self) -> list[str]:
        return [*self.errors, *filter(None, [self.symptom])]


def _problem(code: str, fault: Fault) -> Problem:
    names = _IN_GENERAL | (_FOR_SGD if code == "momentum-grows" else {})
    ways = ["^" + "".join(rf"(?=.*\b({part}))" for part in words.split()) for words in fault.words]
    advice = f"{fault.cause} {fault.remedy}".format(**names)
    return Problem(
        tuple(fault.chapters), tuple(fault.errors), fault.symptom, advice, fault.pattern, "|".join(ways)
    )


PROBLEMS = [_problem(code, fault) for code, fault in CATALOGUE.items() if fault.errors or fault.symptom]


def find(pasted: str) -> list[Problem]:
    """The problems that a traceback, a part of an error line or a few plain words show.

    The site's errors.js does the same.

    >>> find("RuntimeError: Adamax does not support sparse gradients")[0].chapters
    ('02_adam_addcmul',)
    >>> find("My loss is NaN")[0].chapters
    ('05_nan_auc',)
    """
    text = " ".join(pasted.lower().split())

    def has(pattern: str) -> bool:
        return bool(pattern and re.search(pattern, text, re.IGNORECASE))

    raised = [problem for problem in PROBLEMS if has(problem.error_pattern)]
    quoted = [p for p in PROBLEMS if len(text) >= SHORTEST_PART and text in " ".join(p.lines).lower()]
    described = [problem for problem in PROBLEMS if not has(AN_ERROR) and has(problem.symptom_pattern)]
    return raised or quoted + [problem for problem in described if problem not in quoted]


def look_up(pasted: str) -> Markdown:
    """What `find` finds, with links that work from a chapter."""
    answers = [
        f"{problem.advice} See "
        + " and ".join(f"[chapter {name[:2]}]({name}.ipynb)" for name in problem.chapters)
        + "."
        for problem in find(pasted)
    ]
    nothing = (
        "No chapter shows that. Try a few plain words, read the [index of errors](../docs/errors.md), or let "
        "[`sw.diagnose`](08_silent_failures.ipynb) examine your own loop."
    )
    return Markdown("\n\n".join(answers) or nothing)
