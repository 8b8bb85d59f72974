"""Lead from an error message to its chapter. The list is in `problems`, and `pages` writes it out."""

import re

from IPython.display import Markdown

from .problems import PROBLEMS, Problem

__all__ = ["PROBLEMS", "SHORTEST_PART", "Problem", "find", "look_up"]

SHORTEST_PART = 7  # letters; "sparse" alone would find nearly everything


def find(pasted: str) -> list[Problem]:
    """The problems that a traceback, an error line or a part of one shows. The site's errors.js does the same.

    >>> find("RuntimeError: Adamax does not support sparse gradients")[0].chapters
    ('02_adam_addcmul',)
    """
    text = " ".join(pasted.lower().split())
    if whole := [problem for problem in PROBLEMS if re.search(problem.regex, text, re.IGNORECASE)]:
        return whole
    return [p for p in PROBLEMS if len(text) >= SHORTEST_PART and text in " ".join(p.lines).lower()]


def look_up(pasted: str) -> Markdown:
    """What `find` finds, with links that work from a chapter."""
    answers = [
        f"{problem.advice} See "
        + " and ".join(f"[chapter {name[:2]}]({name}.ipynb)" for name in problem.chapters)
        + "."
        for problem in find(pasted)
    ]
    nothing = "No chapter shows that error. [Chapter 08](08_silent_failures.ipynb) can examine your own loop."
    return Markdown("\n\n".join(answers) or nothing)
