"""Read a graph from a folder of three files, or from one edge list. See docs/link-prediction.md."""

from __future__ import annotations

import re
import unicodedata
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .columns import Columns, find_columns
from .data import Graph, GraphError, assemble
from .fields import Fields
from .split import split_edges
from .text import TextFile, check_size

MAX_EDGE_TYPES = 100
ONLY_TYPE = "edge"  # the name of the type in files without that column

_PARTS = (("train",), ("valid", "val", "validation"), ("test",))
_SUFFIXES = (".txt", ".csv", ".tsv")
_LABELS = {
    **dict.fromkeys(["1", "1.0", "1,0", "+1", "true", "yes"], 1),
    **dict.fromkeys(["0", "0.0", "0,0", "-1", "false", "no"], 0),
}


def read_graph(path: str | Path, seed: int = 0, two_sided: bool | None = None) -> Graph:
    """Read `train`, `valid` and `test` from a folder, or split a single edge list using `seed`.

    `two_sided` says whether the node columns hold two kinds, such as users and items, so that one id names
    a different node in each. By default a header such as `user,item` decides, and a note tells.
    """
    if two_sided not in (None, True, False):
        raise ValueError(f"two_sided is True, False or None, not {two_sided!r}.")
    path = Path(path).expanduser()
    notes: list[str] = []
    try:
        paths = _find_parts(path) if path.is_dir() else [path]
        for file in paths:
            check_size(file)
        parts = [find_columns(Fields(TextFile(file, notes)), labelled=i > 0) for i, file in enumerate(paths)]
    except OSError as error:
        start = "" if path.is_absolute() else f" A relative path starts from {Path.cwd()}."
        cause = f"{error.strerror}. Check the path and its permissions.{start}"
        raise GraphError(f"{error.filename}: {cause}") from None

    edge_types = _edge_types(parts[0])
    prefixes = _prefixes(parts, two_sided, notes)
    names = [_end_names(part, parts[0], prefixes) for part in parts]
    nodes = sorted({name for ends in names for end in ends for name in end.values()})
    notes += _doubtful(edge_types, "edge types") + _doubtful(nodes, "ids")
    node_numbers = {name: number for number, name in enumerate(nodes)}
    train, *held_out = (
        _numbered(part, parts[0], edge_types, ends, node_numbers)
        for part, ends in zip(parts, names, strict=True)
    )
    try:
        if held_out:
            return assemble(nodes, edge_types, train, held_out[0], held_out[1], notes)
        return split_edges(nodes, edge_types, train, seed, notes)
    except GraphError as error:
        raise GraphError(f"{path}: {error}") from None


def _find_parts(folder: Path) -> list[Path]:
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() in _SUFFIXES)
    paths = []
    for stems in _PARTS:
        named = [file for file in files if file.stem.lower() in stems]
        if not named:
            raise GraphError(
                f"{folder}: there is no {stems[0]}.txt (or .csv, .tsv). A folder needs train, valid and "
                "test; to have one edge list split for you, give the path of that file."
            )
        if len(named) > 1:
            raise GraphError(f"{folder}: there are both {named[0].name} and {named[1].name}. Keep one.")
        paths += named
    return paths


def _edge_types(train: Columns) -> list[str]:
    if train.types is None:
        return [ONLY_TYPE]
    codes, firsts = np.unique(train.types, return_index=True)
    if len(codes) > MAX_EDGE_TYPES:
        cause = f"brings edge type {MAX_EDGE_TYPES + 1} of {len(codes):,}; the limit is {MAX_EDGE_TYPES}."
        raise train.error(np.sort(firsts)[MAX_EDGE_TYPES], f"{cause} Merge or drop the rare types.")
    return sorted(train.fields.values[code] for code in codes)


def _prefixes(parts: list[Columns], two_sided: bool | None, notes: list[str]) -> list[str]:
    """What goes before the ids of each node column: their kinds, if two kinds would otherwise merge."""
    train = parts[0]
    ids = [_end_names(part, train, ["", ""]) for part in parts]
    left, right = ({name for ends in ids for name in ends[side].values()} for side in (0, 1))
    if not (shared := left & right):
        return ["", ""]
    example = min(shared)
    if two_sided or (two_sided is None and train.kinds):
        first, second = train.kinds or ("left", "right")
        notes.append(
            f"took the columns for two kinds of node, so '{first}:{example}' and '{second}:{example}' differ. "
            "If they are one kind, make the header source,target"
        )
        return [f"{first}:", f"{second}:"]
    if two_sided is None and train.kinds is None:
        notes.append(
            f"took both columns for one kind of node, so {example!r} is the same node in each. If they hold "
            "two kinds, make the header user,item, or the scores will mean nothing"
        )
    return ["", ""]


def _end_names(part: Columns, train: Columns, prefixes: list[str]) -> list[dict[int, str]]:
    """For each node column, the name of each code in it."""
    return [
        {code: prefix + part.fields.values[code] for code in np.unique(end).tolist()}
        for prefix, end in zip(prefixes, _ends(part, train), strict=True)
    ]


def _ends(part: Columns, train: Columns) -> np.ndarray:
    """The two node columns, in the order of the training file's."""
    return part.ends.T[::-1] if part.kinds and part.kinds[::-1] == train.kinds else part.ends.T


def _doubtful(names: list[str], what: str) -> list[str]:
    """Names are taken as written, so point out the ones that may be slips."""
    first: dict[str, str] = {}
    twins = []
    for name in names:
        loose = re.sub(r"\.0*$|\W", "", unicodedata.normalize("NFKC", name).casefold())
        if loose and first.setdefault(loose, name) != name:
            twins.append(f"{first[loose]!r} and {name!r}")
    notes = [f"kept {len(twins):,} pairs of look-alike {what} apart, such as {twins[0]}"] if twins else []
    if missing := [first[word] for word in ("na", "nan", "null", "none", "inf") if word in first]:
        notes.append(f"took {missing} for {what}, not for missing values")
    if rounded := [name for name in names if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", name)]:
        notes.append(f"a spreadsheet may have rounded and merged {what} such as {rounded[0]!r}")
    return notes


def _numbered(
    part: Columns, train: Columns, edge_types: list[str], names: list[dict[int, str]], nodes: dict[str, int]
) -> Tensor:
    values = part.fields.values

    def look_up(codes: np.ndarray, numbers: list[int], cause: str) -> np.ndarray:
        found = np.array(numbers)[codes]
        if (found < 0).any():
            edge = (found < 0).argmax()
            raise part.error(edge, cause.replace("{}", repr(values[codes[edge]]), 1))
        return found

    if (part.types is None) != (train.types is None):
        cause = "no type column, but {} has one" if part.types is None else "a type column, but {} has none"
        raise part.error(0, f"has {cause.format(train.fields.file.path.name)}. Is the label missing?")
    columns = [np.zeros(len(part.ends), np.int64)]
    for end, name in zip(_ends(part, train), names, strict=True):
        columns.append(np.array([nodes.get(name.get(code, ""), -1) for code in range(len(values))])[end])
    if part.types is not None:
        types = {name: number for number, name in enumerate(edge_types)}
        cause = f"has the edge type {{}}, which no training edge has. Use one of {edge_types[:10]}."
        columns[0] = look_up(part.types, [types.get(value, -1) for value in values], cause)
    if part.labels is not None:
        cause = "has the label {}. Write 1 for an edge and 0 for a pair that is not one."
        columns.append(look_up(part.labels, [_LABELS.get(value.lower(), -1) for value in values], cause))
    return torch.from_numpy(np.column_stack(columns).astype(np.int64))
