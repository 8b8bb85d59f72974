"""Tell a file's edges from its titles and header, and find which column holds what."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from .data import GraphError
from .fields import SAMPLE, Fields
from .headers import is_header, kinds, role, roles

MAX_TITLE_LINES = 50
MIN_COUNTED = 20  # above fewer lines, an edge's small numbers too often equal their count


@dataclass(frozen=True)
class Columns:
    """A file's edges, as places in `fields.values`. `rows` are their places among the file's rows.

    `kinds` is what the header says of the node columns: two kinds, `()` for one kind, or None for nothing.
    """

    fields: Fields
    rows: np.ndarray
    ends: np.ndarray
    types: np.ndarray | None
    labels: np.ndarray | None
    kinds: tuple[str, ...] | None = None

    def error(self, edge: int | np.integer, cause: str) -> GraphError:
        return _error(self.fields, self.rows[edge], cause)


def find_columns(fields: Fields, labelled: bool) -> Columns:
    """By the header's names if there is one; otherwise the order is `[type] node node [label]`."""
    layout = _Layout(fields, labelled)
    header = layout.find_header()
    if header:
        first, line, names = header
        places = _named_places(fields, line, names, labelled)
        surplus = fields.filled - sum(fields.column(place) > 0 for place in range(len(names)))
        expected = f"the columns that line {line} names"
        declared = kinds([names[place] for place in places["node"]])
    else:
        declared = None
        first, places = layout.first_edge(), layout.places()
        if first:
            _check_unknown_header(fields, first - 1, places, layout.used)
        surplus = fields.filled - len(layout.used)
        expected = f"the {len(layout.used)} columns that most lines have"

    is_edge = np.arange(len(fields)) >= first
    for index in range(first):
        if fields.filled[index] > 1:  # joined exports repeat their header
            is_edge &= ~_equal_rows(fields, index)
        if not header or fields.lines[index] != header[1]:
            what = "the counts of nodes and edges" if layout.holds_counts(index) else "a heading"
            fields.file.note(f"took line {fields.lines[index]} for {what}: {fields.show(index)}")
    rows = is_edge.nonzero()[0]
    if not len(rows):
        raise fields.file.error(None, "there are no edges below the header.")

    found = {role: np.stack([fields.column(place)[rows] for place in at], 1) for role, at in places.items()}
    broken = (surplus[rows] > 0) | (np.hstack(list(found.values())) == 0).any(axis=1)
    if broken.any():
        index = rows[broken.argmax()]
        if surplus[index] > 0:
            cause = f"has more than {expected}. Remove the rest, or quote an id that holds a separator."
        else:
            cause = f"lacks one of {expected}. Complete the line or remove it."
        raise _error(fields, index, cause)
    if len(rows) > 2 and layout.resemblance(rows[-1]) < 0:
        raise _error(fields, rows[-1], "looks like a footer. Remove it, or move it up if it is an edge.")
    types, labels = (found[role][:, 0] if role in found else None for role in ("type", "label"))
    columns = Columns(fields, rows, found["node"], types, labels, declared)
    if not header and not labelled:
        _check_type_column(columns)
    return columns


class _Layout:
    """What the file's usual line looks like."""

    def __init__(self, fields: Fields, labelled: bool) -> None:
        self.fields, self.labelled = fields, labelled
        sample = [_used(fields.row(index)) for index in range(min(len(fields), SAMPLE))]
        counts = Counter(used for used in reversed(sample) if len(used) > 1)  # later lines win a tie
        self.used = max(counts, key=counts.__getitem__, default=sample[0])
        self.example = sample.index(self.used)
        self.usual = fields.filled == len(self.used)

    def places(self) -> dict[str, list[int]]:
        used = list(self.used)
        places = {"label": [used.pop()]} if self.labelled else {}
        if len(used) not in (2, 3):
            wanted = "[type] node node label" if self.labelled else "[type] node node"
            cause = f"has {len(self.used)} columns; expected {wanted}. Name any others in a header line."
            raise _error(self.fields, self.example, cause)
        return {**places, "node": used[-2:], **({"type": used[:1]} if len(used) == 3 else {})}

    def find_header(self) -> tuple[int, int, list[str]] | None:
        """The first row below the header, the header's line number and its names."""
        fields = self.fields
        for index in range(min(len(fields), MAX_TITLE_LINES)):
            names = fields.row(index)
            is_title = len(names) > max(self.used) + 1 and None in roles(names)  # "edges from A to B"
            if (
                is_header(names)
                and not (is_title and fields.separator == " ")
                and not any(self._recur(index))
            ):
                for above in range(index):
                    if sum(self._recur(above)) > 1:
                        raise _error(fields, above, "is an edge above the header. Put the header first.")
                return index + 1, fields.lines[index], names
        for line, (_, text) in fields.file.comments.items():  # numpy and SNAP put the header in a comment
            if line > fields.lines[0]:
                break
            names = fields.split(text)
            if is_header(names) and _used(names) == self.used and None not in roles(names):
                return 0, line, names
        return None

    def first_edge(self) -> int:
        fields = self.fields
        for index in range(min(len(fields), MAX_TITLE_LINES)):
            row = fields.row(index)
            if self.holds_counts(index):
                return index + 1
            if _used(row) != self.used:
                recurs = self._recur(index)
                if sum(recurs) > len(recurs) / 2 or all(_pattern(text) in ("", "0") for text in row):
                    return index  # a broken edge, which the caller reports
            elif (resemblance := self.resemblance(index)) > 0:
                return index
            elif resemblance == 0:
                cause = "may be a header or an edge. Begin the file with a header such as: source target"
                raise _error(fields, index, cause)
        raise fields.file.error(None, "found no edges near the top. Put a # before each title line.")

    def holds_counts(self, index: int) -> bool:
        """Is this a line such as `30 120`, for 30 nodes and the 120 edges below it?"""
        fields, row = self.fields, [text for text in self.fields.row(index) if text]
        if len(row) > 3 or not all(re.fullmatch(r"\d{1,12}", text) for text in row):
            return False
        numbers, below = [*map(int, row)], len(fields) - index - 1
        # Some formats count an edge once and list it in both directions.
        edges = next((number for number in numbers[::-1] if below in (number, 2 * number)), None)
        if not edges or below < MIN_COUNTED:
            return False
        numbers.remove(edges)
        ends = [fields.column(place)[index + 1 :] for place in self.places()["node"]]
        if any(number < min(len(np.unique(end)) for end in ends) for number in numbers):
            return False
        if _used(fields.row(index)) == self.used and all(self._recur(index)):
            cause = "may be the counts of nodes and edges, or an edge. Remove it, or put a header above it."
            raise _error(fields, index, cause)
        return True

    def resemblance(self, index: int) -> int:
        """Fields that look like the rest of their column, less those that cannot belong to it."""
        fields, row = self.fields, self.fields.row(index)
        others = self._others(index)[-SAMPLE:]
        if _used(row) != self.used or not len(others):
            return 0
        total = 0
        for place, recurs in zip(self.used, self._recur(index), strict=True):
            pattern = _pattern(row[place])
            patterns = {_pattern(fields.values[code]) for code in set(fields.column(place)[others].tolist())}
            is_category = len(self.used) > 2 and place == self.used[-1 if self.labelled else 0]
            if recurs or ("0" in pattern and pattern in patterns):
                total += 1
            elif is_category or patterns == {"0"} or ("0" not in pattern and all("0" in p for p in patterns)):
                total -= 1
        return total

    def _others(self, index: int) -> np.ndarray:
        return (self.usual & ~_equal_rows(self.fields, index)).nonzero()[0]

    def _recur(self, index: int) -> list[bool]:
        """For each filled field of a row: does a different row of the usual shape hold the same text?"""
        fields, others = self.fields, self._others(index)
        elsewhere = np.zeros(len(fields.values), dtype=bool)
        for place in self.used:
            elsewhere[fields.column(place)[others]] = True
        codes = fields.codes[fields.starts[index] :][: fields.widths[index]]
        return elsewhere[codes[codes > 0]].tolist()


def _named_places(fields: Fields, line: int, names: list[str], labelled: bool) -> dict[str, list[int]]:
    held = roles(names)
    places = {r: [place for place, other in enumerate(held) if other == r] for r in ("node", "type", "label")}
    if len(places["type"]) > 1 or len(places["label"]) > 1:
        raise fields.file.error(line, "two columns could be the type or the label. Rename one.")
    if labelled and not places["label"]:
        raise fields.file.error(line, "no column is named 'label'. It holds 1 for an edge and 0 for none.")
    if not labelled and places["label"]:
        cause = "every line here must be an edge. Remove the label column, or name it 'type' if it is that."
        raise fields.file.error(line, cause)
    if None in held and not places["type"]:
        cause = f"is column {names[held.index(None)]!r} the edge type? Name it 'type' if so, else remove it."
        raise fields.file.error(line, cause)
    if ignored := [name for name, r in zip(names, held, strict=True) if name and r not in places]:
        fields.file.note(f"ignored the columns {ignored}")
    return {r: at for r, at in places.items() if at}


def _check_unknown_header(
    fields: Fields, index: int, places: dict[str, list[int]], used: tuple[int, ...]
) -> None:
    """The few names that we do know must agree with the usual order of columns."""
    names = fields.row(index)
    named = {place: role(names[place]) for place in used} if _used(names) == used else {}
    for place, name in named.items():
        if name in ("type", "label") and place in places["node"]:
            cause = "does not name two node columns. Call them source and target."
            raise _error(fields, index, cause)


def _check_type_column(columns: Columns) -> None:
    """`node node weight` and `node type node` have three columns too, and must not pass as ours."""
    if columns.types is None:
        left, right = (np.count_nonzero(np.bincount(c)) for c in columns.ends.T)
        if left <= 5 < right:
            columns.fields.file.note(f"took the first column for nodes, though it has only {left} values")
    else:
        types, left, right = (np.count_nonzero(np.bincount(c)) for c in (columns.types, *columns.ends.T))
        if types > max(1, min(left, right) / 2):
            raise columns.error(
                0,
                f"does not seem to be 'type node node': the columns hold {types:,}, {left:,} and {right:,} "
                "distinct values. Name them in a header line, such as: source target weight (or user item rating)",
            )


def _equal_rows(fields: Fields, index: int) -> np.ndarray:
    equal = fields.filled == fields.filled[index]
    for place in _used(fields.row(index))[:8]:
        column = fields.column(place)
        equal &= column == column[index]
    return equal


def _used(row: list[str]) -> tuple[int, ...]:
    return tuple(place for place, text in enumerate(row) if text)


def _pattern(text: str) -> str:
    """'u17' and 'u4' both give 'u0'; any number gives '0'."""
    return "0" if re.fullmatch(r"[-+]?\d+([.,]\d+)?", text) else re.sub(r"\d+", "0", text)


def _error(fields: Fields, index: int, cause: str) -> GraphError:
    return fields.file.error(fields.lines[index], f"{fields.show(index)} {cause}")
