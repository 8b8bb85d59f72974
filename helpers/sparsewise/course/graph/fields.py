"""A file's lines as fields. Python's csv module finds the separator and splits them."""

from __future__ import annotations

import csv
import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import count, islice

import numpy as np

from .headers import is_header, roles
from .text import TextFile

SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
SAMPLE = 1000
_WORD = re.compile(r'(?:"[^"]*")+|[^\s,;|]+')
_BLANKS = str.maketrans("\t\xa0", "  ")


class Fields:
    """A file's rows. Each distinct text is stored once, in `values`; a field is its place in that list.

    Place 0 is the empty text. Nothing is read as a number, so `007` and `7` differ.
    """

    def __init__(self, file: TextFile) -> None:
        self.file, self.separator = file, _find_separator(file)
        raw: defaultdict[str, int] = defaultdict(count().__next__)
        codes, lines, starts = array("i"), array("i"), array("i", [0])
        for number, line in file.lines():
            fields = _split(line, self.separator)
            if fields[-1].endswith("\n"):
                raise file.error(number, 'a quote is not closed. Close it; write a " inside an id as "".')
            if "".join(fields).strip():
                codes.extend(map(raw.__getitem__, fields))
                lines.append(number)
                starts.append(len(codes))
        clean: defaultdict[str, int] = defaultdict(count(1).__next__, {"": 0})
        self.codes = np.array([clean[_clean(text)] for text in raw], dtype=np.int32)[codes]
        self.values = list(clean)
        self.lines, self.starts, self.widths = np.asarray(lines), np.asarray(starts)[:-1], np.diff(starts)
        if not len(self):
            raise file.error(None, "there are no edges, only separators.")
        self._check_comments()

    def __len__(self) -> int:
        return len(self.lines)

    def row(self, index: int) -> list[str]:
        start = self.starts[index]
        return [self.values[code] for code in self.codes[start : start + self.widths[index]]]

    def column(self, place: int) -> np.ndarray:
        """Each row's field at this place; 0 where the row is shorter."""
        return np.where(place < self.widths, self.codes.take(self.starts + place, mode="clip"), 0)

    @cached_property
    def filled(self) -> np.ndarray:
        """How many fields of each row are not empty."""
        return np.add.reduceat(self.codes > 0, self.starts, dtype=np.int32)

    def show(self, index: int) -> str:
        text = self.separator.join(self.row(index)).rstrip(self.separator)
        return repr(text if len(text) <= 60 else text[:57] + "...")

    def split(self, line: str) -> list[str]:
        return [_clean(field) for field in _split(line, self.separator)]

    def _check_comments(self) -> None:
        file = self.file
        used_by_ids = {value[0] for value in self.values[1:]}
        for number, (marker, text) in file.comments.items():
            if marker[0] in used_by_ids and text[:1].strip():
                raise file.error(
                    number,
                    f"this may be a comment or an edge, since some ids begin with {marker!r}. "
                    f"Put such ids in double quotes, and a space after a comment's {marker!r}.",
                )
        if commented := [*file.comments, *file.trailing_comments]:
            file.note(f"skipped the comments on {len(commented):,} lines, from line {min(commented)}")


def _split(line: str, separator: str) -> list[str]:
    """A last field that ends in a newline means that a quote was left open."""
    if separator == " ":
        line = line.translate(_BLANKS).lstrip(" ").rstrip(" ,;")
    return next(csv.reader([line + "\n"], delimiter=separator, skipinitialspace=True)) or [""]


def _clean(text: str) -> str:
    # macOS writes é as two code points, most other systems as one. Web pages bring no-break spaces.
    return unicodedata.normalize("NFC", text.replace("\xa0", " ").strip().strip("\u200b\ufeff"))


def _shape(line: str) -> str:
    """The line with an x for each word or quoted id, and without padding.

    >>> _shape('"a, b" ;  New York;;')
    'x;x x'
    """
    gaps = _WORD.split(line)[1:-1]
    return "x".join(["", *(gap.strip()[:1] or min(gap.replace("\xa0", " "), default="") for gap in gaps), ""])


def _find_separator(file: TextFile) -> str:
    """csv's sniffer decides, from the header if there is one, and otherwise from the edges."""
    sample = dict(islice(file.lines(), SAMPLE))
    if not sample:
        raise file.error(None, "there are no edges. Lines that begin with #, % or // are comments.")
    shapes = _usual_shapes(sample.values())
    declared = [
        separator
        for separator in SEPARATORS
        if all(separator in shape for shape in shapes)
        and any(_declares(line, separator) for line in islice(sample.values(), 50))
    ]
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(SEPARATORS, key=lambda separator: shapes[-1].count(separator) > 3)
    try:
        separator = sniffer.sniff("".join(declared[:1]) or "\n".join(shapes), "".join(SEPARATORS)).delimiter
    except csv.Error:
        cause = "found one column, or no steady separator. Put a tab, a comma or a space between the ids."
        raise file.error(min(sample), cause) from None
    rival = _rival(separator, shapes)
    if rival and not declared and not (rival == " " and f"{separator} " in sample[max(sample)]):
        cause = f"the columns may be separated by {SEPARATORS[separator]} or by {SEPARATORS[rival]}."
        raise file.error(min(sample), f"{cause} Add a header line, such as: source,target")
    return separator


def _usual_shapes(lines: Iterable[str]) -> list[str]:
    """A shape that comes only once is a title or a broken line, and has no say."""
    shapes = [shape for shape in map(_shape, lines) if len(shape) > 1]
    times = Counter(shapes)
    usual = [shape for shape in shapes if times[shape] > 1] or shapes or ["x"]
    tabs = max(shape.count("\t") for shape in usual)
    if sum(s.count("x") == tabs + 1 for s in shapes) > sum(s.count("\t") == tabs for s in shapes):
        return [shape.translate(_BLANKS) for shape in usual]  # spaces stand in for some tabs
    return usual


def _declares(line: str, separator: str) -> bool:
    names = _split(line, separator)
    is_title = separator == " " and None in roles(names)  # "edges from A to B"
    return f"sep={separator}" in line or (is_header(names) and not is_title)


def _rival(separator: str, shapes: list[str]) -> str | None:
    """Another separator that would cut each line into two to four columns too, as an edge list has."""
    for rival in " " if separator == "\t" else "".join(SEPARATORS).replace(separator, ""):
        if {shape.translate(_BLANKS).count(rival) for shape in shapes} in ({1}, {2}, {3}):
            return rival if all(rival in shape for shape in shapes) else None
    return None
