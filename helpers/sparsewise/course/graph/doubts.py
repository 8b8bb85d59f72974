"""What a file leaves open. Each doubt ends in the value of `columns` or `lines` that settles it."""

from __future__ import annotations

import itertools
import re
from collections import Counter

from .columns import UNKNOWN_KINDS, Row, ends_of, look, with_kinds
from .data import GraphError
from .rows import Rows

MAX_EDGE_TYPES = 100
LIST_ITEM = re.compile(r"[^\s,;|\[\]']+")  # of a list in one field, such as "a b" or "['a', 'b']"

Choices = dict[Row | str, str]  # roles for `columns` or a text for `lines`, and when each is right


def ask(rows: Rows, doubt: str, choices: Choices, line: int | None = None) -> GraphError:
    settings = [
        ("lines", value) if isinstance(value, str) else ("columns", ",".join(value)) for value in choices
    ]
    advice = ""
    if settings:
        listed = [
            f'  {name}="{value}" {when}'
            for (name, value), when in zip(settings, choices.values(), strict=True)
        ]
        name, value = settings[0]
        advice = "\n".join([" Set", *listed, f"With `make run`, write it as {name.upper()}={value}"])
    return rows.error(doubt + advice, line or next(iter(rows.body)))


def evident_roles(rows: Rows) -> Row:
    """Without a header that says so, the nodes are in the two columns that hold the same ids."""
    if rows.width < 2:
        raise ask(rows, "has one column, and an edge needs two. Put a tab or a comma between its ids.", {})
    neighbours: Choices = {("source", "target..."): "if a line is a node and all its neighbours"}
    is_ragged = len(set(map(len, rows.body.values()))) > 3
    values = [set(rows.column(place)) - {""} for place in range(rows.width)]
    varied = [place for place in range(min(rows.width, 12)) if len(values[place]) > 1]
    pairs = list(itertools.combinations(varied, 2))
    alike = [(a, b) for a, b in pairs if len(pairs) == 1 or _hold_the_same_ids(values[a], values[b])]
    choices: Choices = dict(neighbours) if is_ragged else {}
    for first, second in [*alike, *pairs[:3]][:6]:
        roles = with_kinds(
            tuple("?" if at in (first, second) else "-" for at in range(rows.width)), *UNKNOWN_KINDS
        )
        choices[roles] = f"if columns {first + 1} and {second + 1} hold the nodes"
        others = [
            at for at in range(rows.width) if at not in (first, second) and (at in varied or at < second)
        ]
        types = [at for at in others if _may_be_types(values[at])]
        typed = [(*roles[:at], "type", *roles[at + 1 :]) for at in types]
        for row in typed if rows.width <= 4 else typed[:1]:
            choices[row] = f"{choices[roles]}, and column {row.index('type') + 1} the edge's type"
        if alike == [(first, second)] and not types:
            return roles
        # A column after the nodes may as well be a weight. A wide range of numbers is unlike types too.
        is_plain = len(types) == 1 and types[0] < second and not rows.header
        if alike == [(first, second)] and is_plain and _look_like_types(values[types[0]], len(values[first])):
            return typed[0]
    raise ask(rows, "does not say what its columns hold.", choices | neighbours)


def check_lines(rows: Rows, roles: Row, lines_given: bool) -> None:
    needed = [place for place, role in enumerate(roles) if role != "-"]
    too_long = [line for line, row in rows.body.items() if len(row) > len(roles)]
    if too_long and not roles[-1].endswith(("-", "...")):
        doubt = f"has more than {len(roles)} columns. If an id holds the separator, put it in double quotes."
        choices = {(*roles, "-"): "to ignore the rest of a line", **_without(rows, too_long)}
        raise ask(
            rows,
            doubt,
            choices | {("source", "target..."): "if it is a node and its neighbours"},
            too_long[0],
        )
    needed = needed[:-1] if roles[-1].endswith("...") else needed
    short = [
        line for line, row in rows.body.items() if len(row) <= needed[-1] or not all(row[at] for at in needed)
    ]
    if short:
        doubt = f"lacks one of the columns {','.join(roles)}. Complete it, or check its separator."
        raise ask(rows, doubt, _without(rows, short), short[0])
    if needed == ends_of(roles) and not lines_given and _is_a_list_for_each(*map(rows.column, needed)):
        as_list = (*roles[: needed[1]], roles[needed[1]] + "...")
        choices = {
            as_list: "if it lists the node's neighbours",
            f"{next(iter(rows.body))}-": "if it is one id",
        }
        raise ask(rows, f"has what may be a list in column {needed[1] + 1}.", choices)
    odd = sorted({line for place in needed for line in _odd_lines(rows, place, place in ends_of(roles))})
    if odd and not lines_given:
        choices = {**_without(rows, odd), f"{next(iter(rows.body))}-": "if every line is an edge"}
        raise ask(rows, "is unlike the other edges.", choices, odd[0])


def may_be_numbered_apart(pairs: list[tuple[str, str]]) -> bool:
    """Users and items that are numbered apart meet by chance, as in 7,7, or their numbers end far apart."""
    left, right = Counter(first for first, _ in pairs), Counter(second for _, second in pairs)
    loops_by_chance = sum(count * right[name] for name, count in left.items()) / len(pairs)
    loops = sum(first == second for first, second in pairs)
    if loops > 1 and loops / 4 < loops_by_chance < 4 * loops:
        return True
    if not all(name.isdecimal() and len(name) < 30 for name in (*left, *right)):
        return False
    is_sorted = len({int(first) < int(second) for first, second in pairs}) == 1  # as one kind is often saved
    low, high = sorted(max(map(int, names)) for names in (left, right))
    return low < 0.9 * high and not is_sorted


def _odd_lines(rows: Rows, place: int, holds_nodes: bool) -> list[int]:
    """Totals, missing values, comments, counts and headers that would pass for edges."""
    texts = dict(zip(rows.body, rows.column(place), strict=True))
    look_of = {text: look(text) for text in set(texts.values())}
    counts = Counter(look_of[text] for text in texts.values())
    rare = {kind for kind, count in counts.items() if count <= max(3, len(texts) // 100) < len(texts) // 4}
    are_numbers = holds_nodes and counts.keys() - rare == {"number"}
    odd = [
        line for line, text in texts.items() if look_of[text] in (rare if are_numbers else rare & {"comment"})
    ]
    first, last = next(iter(texts)), next(reversed(texts))
    odd += [line for line in (first, last) if look_of[texts[line]] in rare and rows.uses[texts[line]] == 1]
    is_new = all(rows.uses[text] == 1 and look(text) == "word" for text in rows.body[first])
    is_count = texts[first] == str(len(texts) - 1) and rows.uses[texts[first]] == 1
    return [*odd, first] if (is_new or is_count) and not rows.header and len(texts) > 20 else odd


def _is_a_list_for_each(nodes: list[str], texts: list[str]) -> bool:
    has_parts = sum(LIST_ITEM.fullmatch(text) is None for text in texts)
    return len(set(nodes)) == len(nodes) > 20 and 2 * has_parts > len(texts)


def _without(rows: Rows, lines: list[int]) -> Choices:
    """The choice that skips these lines, unless they are too many to list."""
    groups = itertools.groupby(rows.body, set(lines).__contains__)
    spans = [f"{kept[0]}-{kept[-1]}" for kept in (list(group) for skipped, group in groups if not skipped)]
    return {",".join(spans): f"to leave out such lines ({len(lines):,})"} if 0 < len(spans) <= 20 else {}


def _hold_the_same_ids(left: set[str], right: set[str]) -> bool:
    """Unrelated columns of numbers share some by chance, so those must share most."""
    shared = left & right
    return len(shared) > (0.5 if all(map(str.isdecimal, shared)) else 0.05) * len(left | right)


def _may_be_types(texts: set[str]) -> bool:
    return 0 < len(texts) <= MAX_EDGE_TYPES and not any(re.fullmatch(r"-?\d*[.,]\d+", text) for text in texts)


def _look_like_types(texts: set[str], n_nodes: int) -> bool:
    return len(texts) ** 2 <= n_nodes or not all(map(str.isdecimal, texts))
