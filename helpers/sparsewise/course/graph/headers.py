"""The column names that people give to an edge list."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Edges have no direction, so it does not matter which node column is which.
_ROLES = {
    "node": r"(node)?(source|src|from|head|subject|target|tgt|dst|dest|destination|to|tail|object|u|v)"
    r"(node)?(id)?|(node|vertex)(id)?[12ab]?|id[12]",
    "type": r"(edge|link|e)?(type|kind|layer|rel|relation|relationship|predicate)(type|id)?",
    "label": r"label|y|isedge|truth",
    "unused": r"|id|index|row|unnamed0|(edge)?weight|score|count|time|timestamp|date|notes?|comments?"
    r"|ratings?|stars",
}
# Two columns with two of these names hold two kinds of node, each numbered on its own.
_KINDS = re.compile(
    r"(user|customer|client|buyer|shopper|visitor|viewer|listener|reader|reviewer|member|account|session|student"
    r"|author|actor|patient|item|product|sku|asin|isbn|article|movie|film|book|song|track|artist|playlist|video"
    r"|game|app|ad|news|post|page|business|venue|restaurant|recipe|basket|order|course|question|paper|document"
    r"|word|tag|group|drug|disease|gene|protein)s?(id|idx|index|no|number|code|key|name|title)?|([ui])id"
)


def role(name: str) -> str | None:
    """What a column of this name holds, if the name is a known one.

    >>> role("Edge Type"), role("FromNodeId"), role("weight"), role("colour")
    ('type', 'node', 'unused', None)
    """
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, _plain(name))), None)


def kinds(names: Sequence[str]) -> tuple[str, ...]:
    """The two kinds of node that these names declare, or nothing.

    >>> kinds(["userId", "Movie ID", "rating"]), kinds(["user", "friend"]), kinds(["user", "user_id"])
    (('user', 'movie'), (), ())
    """
    found = tuple(filter(None, map(_kind, names)))
    return found if len(found) == len(set(found)) == 2 else ()


def roles(names: Sequence[str]) -> list[str | None]:
    """What each column of a header holds."""
    found = [role(name) for name in names]
    if found.count("node") < 2 and kinds(names):
        found = [None if known == "node" else known for known in found]
        found = ["node" if _kind(name) else known for name, known in zip(names, found, strict=True)]
        if found[:3] == [None, "node", "node"] and "type" not in found:  # the order of a file with no header
            found[0] = "type"
    return found


def is_header(fields: Sequence[str]) -> bool:
    return roles(fields).count("node") == 2


def _kind(name: str) -> str | None:
    match = _KINDS.fullmatch(_plain(name))
    return match and (match[1] or {"u": "user", "i": "item"}[match[3]])


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
