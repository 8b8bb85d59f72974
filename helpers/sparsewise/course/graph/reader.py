"""Read a graph from a folder of three files, or from one edge list. See docs/link-prediction.md."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

import torch

from .columns import UNKNOWN_KINDS, Row, ends_of, picked, roles_of, with_kinds
from .data import Graph, GraphError, assemble
from .doubts import LIST_ITEM, MAX_EDGE_TYPES, Choices, ask, check_lines, evident_roles, may_be_numbered_apart
from .rows import Rows
from .split import split_edges

Edge = tuple[str, str, str, int, int]  # type, node, node, label, line

_PARTS = ("train", "valid|val|validation", "test")
_LABELS = {"1|1[.,]0|\\+1|true|yes": 1, "0|0[.,]0|-1|false|no": 0}


def read_graph(path: str | Path, seed: int = 0, columns: str = "", lines: str = "") -> Graph:
    """Read `train`, `valid` and `test` from a folder, or split a single edge list using `seed`.

    A file that can be read in two ways is refused with the value of `columns` or `lines` that settles it.

    Args:
        columns: What each column holds, such as "type,node,node" or "user,item,-"; or names from the header.
        lines: The lines that hold edges, such as "2-500,502-". In a folder, those of the training file.
    """
    path = Path(path).expanduser()
    if not isinstance(columns, str):
        raise GraphError(f'columns={columns!r} must be text, such as "node,node" or "user,item,-".')
    names = tuple(name.strip() for name in columns.split(",")) if columns else ()
    try:
        first, *others = [_find_part(path, part) for part in _PARTS] if path.is_dir() else [path]
        train, *held_out = files = [Rows(first, names, str(lines)), *map(Rows, others)]
    except OSError as error:
        start = "" if path.is_absolute() else f" A relative path starts from {Path.cwd()}."
        raise GraphError(f"{error.filename}: {error.strerror}. Check the path.{start}") from None

    roles = _given_roles(train, names) if names else roles_of(train.header, True) or evident_roles(train)
    parts = [_edges(train, roles, bool(lines))]
    parts += [_edges(rows, _held_out_roles(rows, roles), True, roles) for rows in held_out]
    notes = [
        f"skipped {len(f.skipped):,} lines of {f.path.name}, from {f.show(f.skipped[0])}"
        for f in files
        if f.skipped
    ]
    if non_edges := sum(not edge[3] for edge in parts[0]):
        notes.append(f"left out {non_edges:,} training lines whose label says that they are no edge")
    parts[0] = [edge for edge in parts[0] if edge[3]]
    left, right = _prefixes(train, roles, parts, notes)
    types = {name: number for number, name in enumerate(sorted({edge[0] for edge in parts[0]}))}
    if len(types) > MAX_EDGE_TYPES:
        doubt = f"has one of {len(types):,} types, and the limit is {MAX_EDGE_TYPES}. Merge the rare ones."
        raise ask(
            train, doubt, {tuple("-" if role == "type" else role for role in roles): "to ignore the types"}
        )
    nodes = sorted({name for part in parts for _, a, b, _, _ in part for name in (left + a, right + b)})
    notes += _slips(list(types), "edge types") + _slips(nodes, "ids")
    shown = [f"line {line}: {left + a!r} – {right + b!r}, of type {t!r}" for t, a, b, _, line in parts[0][:3]]

    ids, tensors = {name: number for number, name in enumerate(nodes)}, []
    for rows, part in zip(files, parts, strict=True):
        if line := next((edge[4] for edge in part if edge[0] not in types), None):
            raise rows.error(f"has a type that no training edge has. Use one of {list(types)[:10]}.", line)
        numbered = [(types[t], ids[left + a], ids[right + b], label) for t, a, b, label, _ in part]
        tensors.append(torch.tensor(numbered, dtype=torch.int64).view(-1, 4))
    try:
        if held_out:
            graph = assemble(nodes, list(types), tensors[0][:, :3], tensors[1], tensors[2], notes)
        else:
            graph = split_edges(nodes, list(types), tensors[0][:, :3], seed, notes)
    except GraphError as error:
        raise GraphError("\n  ".join([f"{path}: {error} The first edges were read as:", *shown])) from None
    kept = {name: number for number, name in enumerate(graph.nodes)}
    example = next((kept[left + edge[1]] for edge in parts[0] if left + edge[1] in kept), 0)
    return replace(graph, columns=",".join(roles), first_edges=shown, example_node=example)


def _find_part(folder: Path, stems: str) -> Path:
    found = sorted(
        file for file in folder.iterdir() if re.fullmatch(rf"(?i)({stems})\.(txt|csv|tsv)", file.name)
    )
    if not found:
        raise GraphError(
            f"{folder}: there is no {stems.split('|')[0]}.txt (or .csv, .tsv). A folder needs train, valid and "
            "test; to have one edge list split for you, give the path of that file."
        )
    if len(found) > 1:
        raise GraphError(f"{folder}: there are both {found[0].name} and {found[1].name}. Keep one.")
    return found[0]


def _given_roles(rows: Rows, names: Row) -> Row:
    by_name = picked(names, rows.header)
    roles = roles_of(by_name or names, any_word=True)
    if roles is None:
        raise rows.error(
            f"columns={','.join(names)!r} must name two columns of nodes, as node,node and user,item do. "
            "The others are type, label, or - for a column to ignore."
        )
    words = [(by_name or names)[end].rstrip(".") for end in ends_of(roles)]
    if words[0] == words[1] or not (by_name or roles_of(names)):  # the user's own words for the kinds
        roles = with_kinds(roles, *words)
    return (*roles[:-1], roles[-1] + "...") if names[-1].endswith("...") else roles


def _held_out_roles(rows: Rows, training: Row) -> Row:
    unnamed = tuple(role.rstrip(".") for role in training[: rows.width - 1])
    roles = roles_of(rows.header) or (training if "label" in training else (*unnamed, "label"))
    if "label" not in roles or len(ends_of(roles)) != 2 or ("type" in roles) != ("type" in training):
        raise ask(
            rows, f"must have the columns {','.join(training)}, and a label: 1 for an edge, else 0.", {}
        )
    return roles


def _edges(rows: Rows, roles: Row, lines_given: bool, training: Row = ()) -> list[Edge]:
    check_lines(rows, roles, lines_given)
    first, second = ends_of(roles)
    if [training[end] for end in ends_of(training)] == [roles[second], roles[first]] != [roles[first]] * 2:
        first, second = second, first
    is_list = roles[-1].endswith("...")
    in_one_field = is_list and max(map(len, rows.body.values())) == len(roles)
    types = rows.column(roles.index("type")) if "type" in roles else ["edge"] * len(rows.body)
    labels = rows.column(roles.index("label")) if "label" in roles else ["1"] * len(rows.body)
    meaning = {
        text: n for text in set(labels) for form, n in _LABELS.items() if re.fullmatch(form, text.lower())
    }
    edges = []
    for (line, row), edge_type, label in zip(rows.body.items(), types, labels, strict=True):
        if label not in meaning:
            as_type: Choices = {
                tuple("type" if role == "label" else role for role in roles): "if that is its type"
            }
            doubt = f"has the label {label!r}, which must be 1 for an edge or 0 for none."
            raise ask(rows, doubt, {} if training or "type" in roles else as_type, line)
        fields = row[second:] if is_list else row[second : second + 1]
        others = LIST_ITEM.findall(" ".join(fields)) if in_one_field else fields
        edges += [(edge_type, row[first], other, meaning[label], line) for other in others if other]
    return edges


def _prefixes(train: Rows, roles: Row, parts: list[list[Edge]], notes: list[str]) -> tuple[str, str]:
    """What goes before the ids at each end: their kinds, if two kinds would otherwise merge."""
    shared = {edge[1] for part in parts for edge in part} & {edge[2] for part in parts for edge in part}
    left, right = (roles[end].rstrip(".") for end in ends_of(roles))
    if not shared or left == right:
        return "", ""
    if (left, right) != UNKNOWN_KINDS:
        return f"{left}:", f"{right}:"
    one, two = with_kinds(roles, "node", "node"), with_kinds(roles, "user", "item")
    doubt = f"both columns have the id {min(shared)!r}"
    if parts[0] and may_be_numbered_apart([edge[1:3] for edge in parts[0]]):
        choices: Choices = {
            two: "if they hold two kinds of node, such as users and items",
            one: "if they hold one kind",
        }
        raise ask(train, f"may hold one kind of node or two: {doubt}.", choices)
    notes.append(
        f'{doubt}, which is taken for one node. For two kinds of node, set columns="{",".join(two)}"'
    )
    return "", ""


def _slips(names: list[str], what: str) -> list[str]:
    """Names are taken as written, so point out the ones that may be slips."""
    first: dict[str, str] = {}
    loose = ((re.sub(r"\.0*$|\W", "", normalize("NFKC", name).casefold()) or name, name) for name in names)
    twins = [f"{first[key]!r} and {name!r}" for key, name in loose if first.setdefault(key, name) != name]
    notes = [f"kept {len(twins):,} pairs of look-alike {what} apart, such as {twins[0]}"] if twins else []
    if missing := [first[word] for word in ("na", "nan", "null", "none") if word in first]:
        notes.append(f"took {missing} for {what}, not for missing values")
    if rounded := [name for name in names if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", name)]:
        notes.append(f"a spreadsheet may have rounded and merged {what} such as {rounded[0]!r}")
    return notes
