"""Every fault that `diagnose` or the course's index of errors knows. The words are in catalogue.toml."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Fault(NamedTuple):
    """The head of catalogue.toml explains the fields."""

    chapters: Sequence[str]
    cause: str
    remedy: str
    errors: Sequence[str] = ()
    pattern: str = ""
    symptom: str = ""
    words: Sequence[str] = ()


_WORDS = tomllib.loads(files(__package__).joinpath("catalogue.toml").read_text(encoding="utf-8"))
CATALOGUE = {code: Fault(**fields) for code, fields in _WORDS.items()}


def code_of(error: Exception) -> str:
    """Empty if the catalogue does not know it."""
    message = f"{type(error).__name__}: {error}"
    for code, fault in CATALOGUE.items():
        if fault.pattern and re.search(fault.pattern, message, re.IGNORECASE):
            return code
    return ""
