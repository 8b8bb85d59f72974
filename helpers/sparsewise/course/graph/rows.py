"""A text file as rows of fields, with its header and the lines that should hold edges."""

from __future__ import annotations

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from functools import cache
from pathlib import Path

import torch
from bs4 import UnicodeDammit

from sparsewise.course.settings import free_memory

from .columns import Row, look, picked, roles_of
from .data import GraphError

MAX_BYTES = 1_000_000_000
MAX_TITLE_LINES = 50
MEMORY_PER_LINE = 700  # bytes at the peak; see benchmarks/link_prediction.py
COMMENT = re.compile(r"\s*(?:(?:#+|%+|//)(?:\s+|$)|%%|```)")
BRACKETED = re.compile(r"^\s*[(\[]([^()\[\]]*)[)\]],?\s*$")  # a printed tuple or list


class Rows:
    """`body` maps a line's number to its fields. All is text, so `007` and `7` differ."""

    def __init__(self, path: Path, names: Row = (), lines: str = "") -> None:
        self.path = path
        self._text = self._read()
        self.body = self._split()
        self.width = Counter(map(len, self.body.values())).most_common(1)[0][0]
        self.uses = Counter(itertools.chain.from_iterable(set(self.body.values())))
        self.header: Row = ()
        self.skipped: list[int] = []
        self._find_header(names)
        if lines:
            self._keep(lines)
        if not self.body:
            raise self.error("there are no edges" + (f" in lines={lines!r}." if lines else "."))

    def column(self, place: int) -> list[str]:
        return [row[place] if place < len(row) else "" for row in self.body.values()]

    def show(self, line: int) -> str:
        text = self._text[line - 1].strip()
        return f"line {line}: {text if len(text) <= 60 else text[:57] + '...'!r}"

    def error(self, cause: str, line: int | None = None) -> GraphError:
        return GraphError(f"{self.path}, {self.show(line)} {cause}" if line else f"{self.path}: {cause}")

    def _read(self) -> list[str]:
        if (size := self.path.stat().st_size) > MAX_BYTES:
            raise self.error(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}. Use a part of it.")
        if not self.path.is_file():  # a pipe or a device has no size to check
            raise self.error("this is not a regular file. Save the edges in one.")
        if not size:
            raise self.error("there are no edges.")
        decoded = UnicodeDammit(self.path.read_bytes(), user_encodings=["utf-8", "cp1252"])
        text = decoded.unicode_markup
        if text is None or decoded.contains_replacement_characters or "\0" in text:
            raise self.error("this is not plain text. Open it, and save the edges as CSV in UTF-8.")
        if json := re.match(r'\s*(?P<array>\[\s*)?\{\s*"', text):
            one_a_line = not json["array"]
            convert = (
                f"pandas.read_json(path, lines={one_a_line}, dtype=False).to_csv('edges.csv', index=False)"
            )
            raise self.error(f"this is JSON. If each record is an edge, convert it with {convert}")
        needed = MEMORY_PER_LINE * max(text.count("\n"), text.count("\r")) / 1e9
        if needed > (free := free_memory(torch.device("cpu")) / 1e9):
            raise self.error(f"it needs {needed:.1f} GB of memory, and {free:.1f} is free. Use a part of it.")
        return io.StringIO(text, newline=None).readlines()

    def _split(self) -> dict[int, Row]:
        lines = ["" if COMMENT.match(line) else line for line in self._text]
        # A short line is the least likely to have punctuation in its ids. The very shortest may be a title.
        sample = sorted(filter(re.compile(r"\w").search, lines[:1000]), key=len)
        if not sample:
            raise self.error("there are no edges.")
        typical = sample[len(sample) // 4]
        if all(map(BRACKETED.fullmatch, sample)):
            lines, typical = [BRACKETED.sub(r"\1", line) for line in lines], BRACKETED.sub(r"\1", typical)
        if not re.search("[\t;|, ]", typical):  # MovieLens has a separator of two characters
            lines, typical = [line.replace("::", "\t") for line in lines], typical.replace("::", "\t")
        sniffer, clean, rows, line = csv.Sniffer(), cache(_clean), {}, 1
        sniffer.preferred = list("\t;|, ")
        try:
            self._separator = sniffer.sniff(typical.strip(" \n"), "\t;|, ").delimiter
            reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
            for fields in reader:
                while fields and not clean(fields[-1]):
                    fields.pop()
                if fields:
                    rows[line] = tuple(map(clean, fields))
                line = reader.line_num + 1
        except csv.Error as error:
            remedy = "Put a tab or a comma between ids, and quote a whole id or none of it."
            raise self.error(f"cannot be split into columns ({error}). {remedy}", line) from None
        return rows

    def _find_header(self, names: Row) -> None:
        """Set aside the titles and the header. Their words come up in no edge."""
        top = list(itertools.islice(self.body.items(), MAX_TITLE_LINES))
        sample = list(self.body.values())[len(self.body) // 2 :][:1000]
        for line, row in top:
            recurring = sum(self.uses[text] > row.count(text) for text in row if text)
            # The last columns may be empty below their names. Between spaces, more words make a title.
            fits = len(row) == self.width or (len(row) > self.width and self._separator != " ")
            if not recurring and fits and (picked(names, row) or roles_of(row)):
                self.header = row
            elif not recurring and len(row) == self.width and _is_above_numbers(row, sample):
                self.header = self.header or row
            elif self.header or len(row) == self.width or 2 * recurring > len(row):
                break
            else:
                self.skipped.append(line)
            del self.body[line]
        self.body = {line: row for line, row in self.body.items() if row != self.header}  # joined exports
        comments = [COMMENT.sub("", line, 1) for line in self._text[: top[0][0] - 1]]
        for row in (tuple(re.findall(r"[^\s,;|]+", comment)) for comment in comments):
            if not self.header and len(row) == self.width and roles_of(row):  # as numpy and SNAP write it
                self.header = row

    def _keep(self, lines: str) -> None:
        if not re.fullmatch(r"(\s*\d+(-\d*)?\s*(,|$))+", lines):
            raise self.error(f'lines={lines!r} is not a list of line numbers. Write it as "2-500,502-".')
        parts = re.findall(r"(\d+)(-?)(\d*)", lines)
        spans = [range(int(a), int(b or (len(self._text) if dash else a)) + 1) for a, dash, b in parts]
        kept = {line: row for line, row in self.body.items() if any(line in span for span in spans)}
        self.skipped += sorted(self.body.keys() - kept.keys())
        self.body = kept


def _is_above_numbers(row: Row, later: list[Row]) -> bool:
    """Whether a plain word heads a column in which all else has digits."""
    columns = zip(row, zip(*(other for other in later if len(other) == len(row)), strict=True), strict=False)
    return any(
        look(name) == "word" and [*map(look, texts)].count("word") <= 1 < len(texts)
        for name, texts in columns
    )


def _clean(text: str) -> str:
    # macOS writes é as two code points, most other systems as one. Web pages bring invisible spaces.
    return unicodedata.normalize("NFC", text.replace("\xa0", " ").strip().strip("\u200b\ufeff\x1a"))
