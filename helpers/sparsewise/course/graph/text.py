"""The lines of a text file, however it was encoded, without its comments."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer
import torch

from sparsewise.course.settings import free_memory

from .data import GraphError

MAX_BYTES = 1_000_000_000
MAX_LINE = 100_000
MEMORY_PER_LINE = 300  # bytes at the peak of reading and splitting; see benchmarks/link_prediction.py
ENCODINGS = ["utf_8", "utf_32", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]

_COMMENT = re.compile(r'\s*(?:"(?=# ))?(#+|%+|//|```)')
_SPREADSHEET_ERROR = re.compile(r"#(N/A\b|NAME\?|(DIV/0|VALUE|REF|NUM|NULL)!)")
_TRAILING_COMMENT = re.compile(r"\s#\s")


def check_size(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise GraphError(
            f"{path}: the file has {size:,} bytes, and the limit is {MAX_BYTES:,}. Use a part of the graph."
        )
    if not path.is_file():  # a pipe or a device has no size to check
        raise GraphError(f"{path}: this is not a regular file. Save the edges in one.")


def _is_lines(text: str) -> bool:
    """Read in the wrong encoding, an edge list has NULs, or loses its line ends and separators."""
    return not text.strip("\r\n") or (
        "\0" not in text and all(re.search(c, text) for c in ("[\r\n]", "[\t -~]"))
    )


class TextFile:
    """One of the reader's files. Errors and notes about it carry its name."""

    def __init__(self, path: Path, notes: list[str]) -> None:
        self.path, self.notes = path, notes
        self.comments: dict[int, tuple[str, str]] = {}  # line number: marker, text
        self.trailing_comments: list[int] = []
        self.data = path.read_bytes()
        self._check_memory()
        self.encoding = self._find_encoding()

    def error(self, line: int | None, cause: str) -> GraphError:
        return GraphError(f"{self.path}, line {line}: {cause}" if line else f"{self.path}: {cause}")

    def note(self, text: str) -> None:
        self.notes.append(f"{self.path.name}: {text}")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines that hold something. Comments go to `comments` as they pass."""
        self.comments, self.trailing_comments = {}, []
        for number, line in enumerate(io.TextIOWrapper(io.BytesIO(self.data), self.encoding), 1):
            line = line.strip("\n\ufeff\x1a")  # joined files have inner marks; DOS ends with Ctrl-Z
            if len(line) > MAX_LINE:
                raise self.error(number, "this is not a line of text. Save as CSV, with one edge a line.")
            comment = _COMMENT.match(line)
            if "#" in line and (
                cell := (_SPREADSHEET_ERROR.match if comment else _SPREADSHEET_ERROR.search)(line)
            ):
                raise self.error(number, f"{cell[0]} is a spreadsheet's error. Mend or remove the line.")
            if comment:
                self.comments[number] = comment[1], line[comment.end() :]
                continue
            if "#" in line and (comment := _TRAILING_COMMENT.search(line, line.rfind('"') + 1)):
                self.trailing_comments.append(number)
                line = line[: comment.start()]
            if line and not line.isspace():
                yield number, line

    def _find_encoding(self) -> str:
        # Ids are not prose, so no reading is dropped or ranked by how much it looks like prose.
        readings = charset_normalizer.from_bytes(self.data, threshold=math.inf, cp_isolation=ENCODINGS)
        fitting = [reading.encoding for reading in readings if _is_lines(str(reading))]
        encoding = min(fitting, key=ENCODINGS.index, default="")
        # With any UTF-8 beside Windows-1252, one id could be spelled in two ways.
        if not encoding or (encoding == "cp1252" and not self.data.decode(errors="ignore").isascii()):
            good = re.split("[\0\ufffd]", self.data.decode(errors="replace"), maxsplit=1)[0]
            raise self.error(
                good.count("\n") + 1,
                "this is not a line of text in the file's encoding. Save as CSV in UTF-8, with one edge a "
                "line. If the file is an archive or a workbook, open it first.",
            )
        if encoding == "cp1252":
            self.note("this is not UTF-8, so it was read as Windows-1252")
        return encoding

    def _check_memory(self) -> None:
        lines = max(self.data.count(b"\n"), self.data.count(b"\r"))
        needed, free = MEMORY_PER_LINE * lines, free_memory(torch.device("cpu"))
        if needed > free:
            cause = (
                f"its {lines:,} lines need {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free."
            )
            raise self.error(None, f"{cause} Use a part of the graph, or a bigger machine.")
