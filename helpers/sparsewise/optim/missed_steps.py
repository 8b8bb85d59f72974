"""Formats 1 and 2 saved a `match_dense` table's moments as they lagged. Loading brings them up to date."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparsewise.backends import backend_for
from sparsewise.backends.backlog import Backlog
from sparsewise.match_dense.lag import catch_up_all, up_to_date
from sparsewise.table.moments import Keys, State, moments_of
from sparsewise.table.shard import whole_shape
from sparsewise.table.state import Table


def make_up(saved: dict[str, Any], parameter: Tensor, state: State, keys: Keys, index: int) -> None:
    """Catch `state` up. It works on copies, because the checkpoint may be loaded again."""
    weight = saved["weight"].detach().to("cpu", copy=True).contiguous()  # with its rows lagging
    history = saved["history"].to("cpu", torch.float64, copy=True).contiguous()
    clock = torch.tensor([saved["now"], saved["first_open"]], device="cpu")
    backlog = Backlog(saved["last"].to("cpu", copy=True).contiguous(), history, clock)
    if not (weight.shape == whole_shape(parameter) and "step" in state and backlog.is_sound(len(weight))):
        raise ValueError("The checkpoint's record of missed steps is damaged. Load another checkpoint.")
    is_lagging_too = torch.equal(weight, up_to_date(parameter).to(weight))  # as in a pickle of format 1
    state.update({key: each.to("cpu", copy=True) for key, each in state.items() if isinstance(each, Tensor)})
    table = Table(keys, seed=index + 1)
    moments, backend = moments_of(weight, state, keys), backend_for(weight)
    table.follow(state)
    table.set_up(weight, moments, [role for role in keys if keys[role] in state], backend, offload=False)
    if saved["moves_unseen_rows"]:
        table.reserve(torch.arange(len(weight), device="cpu"))
    catch_up_all(backend, table.arrays(weight)._replace(backlog=backlog))
    if is_lagging_too:
        up_to_date(parameter).detach().copy_(weight)
