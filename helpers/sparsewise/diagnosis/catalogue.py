"""Every fault that `diagnose` or the course's index of errors knows. The words are in catalogue.toml."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Fault:
    """The head of catalogue.toml explains the fields."""

    chapters: Sequence[str]
    cause: str
    remedy: str
    errors: Sequence[str] = ()
    pattern: str = ""
    symptom: str = ""
    words: Sequence[str] = ()

    def raised_as(self, message: str) -> bool:
        return bool(self.pattern and re.search(self.pattern, message, re.IGNORECASE))


_WORDS = tomllib.loads(files(__package__).joinpath("catalogue.toml").read_text(encoding="utf-8"))
CHAPTERS: dict[str, str] = _WORDS.pop("chapters")
CATALOGUE = {
    code: Fault(**{**fields, "chapters": [CHAPTERS[str(number)] for number in fields["chapters"]]})
    for code, fields in _WORDS.items()
}
