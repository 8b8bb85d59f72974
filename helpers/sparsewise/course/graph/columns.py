"""The role of each column: "type", "label", "-" for one to ignore, or the kind of node that it holds."""

from __future__ import annotations

import re

Row = tuple[str, ...]

UNKNOWN_KINDS = ("source", "target")  # two columns of nodes, which may hold one kind or two

_END = r"(node)?(source|src|from|start|head|subject|u|target|tgt|dst|dest|destination|to|end|tail|object|v)(node)?"
_KIND = (
    r"node|vertex|user|customer|client|buyer|visitor|listener|reviewer|member|account|student|author|actor"
    r"|person|item|product|sku|asin|isbn|article|movie|film|book|song|track|artist|playlist|video|game|page"
    r"|business|course|paper|document|word|tag|group|drug|disease|gene|protein|uid|iid"
)
_OTHERS = {
    "type": r"(edge|link)?(type|kind|layer|rel|relation(ship)?|predicate|action|event|behaviou?r)(type|id)?",
    "label": r"label|isedge",
    "-": r"|id|index|unnamed0|(edge)?weight|score|rating|stars|count|plays|price|time|timestamp|date",
}


def roles_of(names: Row, any_word: bool = False) -> Row | None:
    """None unless just two of the names stand for nodes. With `any_word`, unknown names may be those two.

    >>> roles_of(("order_id", "userId", "movie_id:token", "Remarks"))
    ('-', 'user', 'movie', '-')
    """
    words = [_plain(name) for name in names]
    roles = [next((role for role, form in _OTHERS.items() if re.fullmatch(form, word)), "") for word in words]
    forms = [rf"{_END}(id|idx|name)?", rf"(?P<kind>{_KIND})s?(id|idx|no|name)?[12ab]?(id)?"]
    for form in [*forms, ".+"] if any_word else forms:
        ends = {
            at: match
            for at, word in enumerate(words)
            if (match := re.fullmatch(form, word)) and not roles[at]
        }
        if len(ends) == 2 and roles.count("type") <= 1 and roles.count("label") <= 1:
            for (at, match), unknown in zip(ends.items(), UNKNOWN_KINDS, strict=True):
                roles[at] = match.groupdict().get("kind", unknown)
            return tuple(role or "-" for role in roles)
    return None


def picked(names: Row, header: Row) -> Row | None:
    """The header with "-" for each column that `names` leaves out, if it has them all."""
    wanted, words = {*map(_plain, names)}, [*map(_plain, header)]
    if not names or len(wanted) < len(names) or not all(word and words.count(word) == 1 for word in wanted):
        return None
    return tuple(name if word in wanted else "-" for name, word in zip(header, words, strict=True))


def ends_of(roles: Row) -> list[int]:
    return [place for place, role in enumerate(roles) if role not in _OTHERS]


def with_kinds(roles: Row, *kinds: str) -> Row:
    """
    >>> with_kinds(("type", "source", "target..."), "user", "item")
    ('type', 'user', 'item...')
    """
    new = dict(zip(ends_of(roles), kinds, strict=True))
    return tuple(re.sub(r"^[^.]*", new.get(place, role), role) for place, role in enumerate(roles))


def look(text: str) -> str:
    if re.fullmatch(r"[-+]?\d+([.,]\d+)?", text):
        return "number"
    if text.startswith(("#", "%", "//")):
        return "comment"
    return "code" if re.search(r"\d", text) else "word"


def _plain(name: str) -> str:
    return re.sub(r"(?<=\w):.*|[\W_]", "", name.casefold())
