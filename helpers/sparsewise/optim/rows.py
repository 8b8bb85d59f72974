"""Changes to which rows a table has, trains or shares. Each checks first, and flushes before it moves state."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from sparsewise.backends import backend_for, reference
from sparsewise.backends.atomic import all_at_once
from sparsewise.nn.lookups import as_ids
from sparsewise.optim.rules import Group, Rule
from sparsewise.table import moments
from sparsewise.table.state import Table

Index = Tensor | slice | Sequence[int]


def _chosen(index: Index, like: Tensor, row_count: int, caller: str) -> Tensor:
    """The ids that a list of ids, a slice or a mask names."""
    ids = as_ids(index, torch.empty(row_count, 0, device=like.device))
    if ids.dtype == torch.bool and ids.shape == (row_count,):
        return ids.nonzero()[:, 0]
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(
            f"{caller}: got {ids.dtype} of shape {tuple(ids.shape)}. Pass integer ids, a slice, or a boolean mask of "
            f"{row_count} rows."
        )
    reference.check_ids(ids.cpu(), row_count)
    return ids.reshape(-1).long()


def train_rows(parameter: Tensor, table: Table, group: Group, index: Index | None) -> None:
    mask = None
    if not parameter.dim():
        raise ValueError("train_rows: a scalar has no rows. Freeze it with requires_grad_(False).")
    if table.captured:
        raise RuntimeError("train_rows: a CUDA graph holds this table's step. Call it before capturing.")
    if index is not None:
        ids = _chosen(index, parameter, len(parameter), "train_rows")
        mask = torch.zeros(len(parameter), dtype=torch.bool, device=parameter.device).index_fill_(
            0, ids, True
        )
    table.flush(parameter)
    table.wait_for_device()
    state = dict(table.state)
    if mask is not None and "slots" in state:
        ids, fill = mask.nonzero()[:, 0], group.get("initial_accumulator_value", 0.0)
        state = moments.rearranged(state, table.keys, ids, ids, len(parameter), fill)
    all_at_once(partial(table.state.update, state), partial(setattr, table, "trainable", mask))


def zero_frozen(gradient: Tensor, table: Table) -> None:
    """So that frozen rows count in no norm."""
    if table.trainable is not None:
        frozen, values = ~table.trainable.to(gradient.device), gradient.detach()
        if gradient.is_sparse:
            frozen, values = frozen[values._indices()[0]], values._values()
        values.masked_fill_(frozen.view(-1, *[1] * (values.dim() - 1)), 0)


def resized(
    old: Tensor, new: Tensor, table: Table, group: Group, keep: Index | None
) -> tuple[moments.State, Tensor | None]:
    """The state and the mask of trainable rows for `new`."""
    held = table.state.get(
        "slots", next(iter(moments.moments_in(table.state, table.keys).values()), table.trainable)
    )
    held = table.aside if held is None else held
    # A table that was resized in place has lost its old length, which its state still knows.
    row_count = len(held) if held is not None and held.dim() else len(old) if old.dim() else 0
    if (
        new is old and held is None and keep is not None
    ):  # no state to move, and nothing to check the ids against
        return dict(table.state), None
    kept = (
        torch.arange(row_count, device=old.device)
        if keep is None
        else _chosen(keep, old, row_count, "resize")
    )
    if not (
        new.is_leaf
        and old.dim()
        and new.dim() == old.dim()
        and new.shape[1:] == old.shape[1:]
        and len(new) >= len(kept)
    ):
        raise ValueError(
            f"resize: cannot go from shape {(row_count, *old.shape[1:])} to {tuple(new.shape)}. Pass a parameter of "
            "the same width, with at least as many rows; to prune, name the rows that stay with keep=ids."
        )
    table.flush(old)
    table.wait_for_device()
    mask, targets = None, torch.arange(len(kept), device=kept.device)
    if table.trainable is not None:
        mask = torch.ones(len(new), dtype=torch.bool, device=new.device)
        mask[: len(kept)] = table.trainable[kept.to(table.trainable.device)]
    fill = group.get("initial_accumulator_value", 0.0)
    return moments.rearranged(table.state, table.keys, kept, targets, len(new), fill), mask


def check_sharing(group: Group, table: Table) -> None:
    if group["moments"] == "touched" or "slots" in table.state:
        raise ValueError(
            "share_memory: moments='touched' grows, which processes cannot share. Use 'full' or 'rowwise'."
        )


def share(parameter: Tensor, table: Table, rule: Rule, group: Group) -> None:
    """No gradient has said yet which parameters are tables, so every matrix gets the group's `moments`."""
    table.flush(parameter)
    kind = moments.kind_of(parameter, table.state, rule.keys) or (
        group["moments"] if parameter.dim() > 1 else "full"
    )
    roles = [
        role
        for role in rule.roles(group)
        if role != "mean" or kind != "rowwise" or group.get("first_moment", True)
    ]
    moments.allocate(
        parameter, table.state, rule.keys, roles, kind, group.get("initial_accumulator_value", 0.0), False
    )
    table.arrays(parameter, backend_for(parameter))
    for tensor in table.state.values():
        tensor.share_memory_()
