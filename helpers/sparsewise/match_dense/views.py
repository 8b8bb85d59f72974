"""What a step under `match_dense` does about those who can see the table: guard them, or keep it current."""

from __future__ import annotations

import gc
import threading
import warnings
import weakref

from torch import Tensor, nn

from sparsewise import _torch
from sparsewise.match_dense.guard import Guarded, guard, users_line
from sparsewise.table.state import Table

_PASSES_BEFORE_WARNING = 5
_SEARCH_EVERY = 64  # steps, while each makes a pass anyway: a search reads every object in the process


def count_passes(parameter: Tensor, table: Table) -> None:
    """Warn once if step after step finds that the whole table was read."""
    place, table.read_whole_at = table.read_whole_at, None
    table.passes_in_a_row = table.passes_in_a_row + 1 if place else 0
    table.stepping_thread = threading.get_ident()
    if place and table.passes_in_a_row >= _PASSES_BEFORE_WARNING and not table.warned:
        table.warned = True
        warnings.warn_explicit(
            f"Under match_dense, {place[0]}:{place[1]} uses all of a table of shape {tuple(parameter.shape)} on "
            "every step, or steps one that NumPy, another process or a larger tensor shares. The result is right, "
            "but each step now costs a pass over the table. Do that less often, read rows with the layer or "
            "sparsewise.rows, or share a clone.",
            UserWarning,
            *place,
        )


def guard_all(parameter: Tensor, table: Table) -> bool:
    """Guard the parameter and each tensor that shares its memory. False if something else can see that memory."""
    guard(parameter)
    storage = parameter.untyped_storage()
    if is_shared(parameter):
        return False
    if not (aliases := _torch.count_aliases(parameter)):
        return True
    if not storage.resizable():  # the sign that NumPy may hold one of them
        return False
    views = {
        id(view): view for held in table.views if (view := held()) is not None and _shares(view, parameter)
    }
    if len(views) < aliases and table.passes_in_a_row % _SEARCH_EVERY <= 1:
        found = (
            each
            for each in gc.get_objects()
            if type(each) in (Tensor, nn.Parameter) or Guarded in type(each).__bases__
        )
        views = {id(each): each for each in found if each is not parameter and _shares(each, parameter)}
    table.views = list(map(weakref.ref, views.values()))
    for view in views.values():
        guard(view)
    return len(views) >= aliases


def is_shared(parameter: Tensor) -> bool:
    """With another process, or with the rest of a larger tensor."""
    return (
        parameter.is_cpu and parameter.is_shared()
    ) or parameter.untyped_storage().nbytes() != parameter.nbytes


def _shares(view: Tensor, parameter: Tensor) -> bool:
    return _torch.marks(view) is _torch.marks(parameter)


def keep_current(parameter: Tensor, table: Table) -> None:
    """After a step, for a table that `guard_all` could not hide."""
    table.read_whole_at = users_line()
    if is_shared(parameter):
        table.flush(parameter)
    else:
        table.show()
