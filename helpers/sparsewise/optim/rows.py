"""Changes to which rows a table has, trains or shares. Each checks first, and flushes before it moves state."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsewise.backends import backend_for, reference
from sparsewise.match_dense.lag import memory_of
from sparsewise.nn.lookups import as_ids
from sparsewise.optim.rules import Group, Rule
from sparsewise.optim.steps import check_fit
from sparsewise.table.shard import shard_of, whole_shape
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


def _row_count(parameter: Tensor, caller: str) -> int:
    if not parameter.dim():
        raise ValueError(f"{caller}: a scalar has no rows. Pass a table.")
    return whole_shape(parameter)[0]


def train_only(parameter: Tensor, table: Table, group: Group, index: Index | None) -> None:
    row_count, mask = _row_count(parameter, "train_rows"), None
    if table.lag is not None and table.lag.in_graphs:
        raise RuntimeError("train_rows: a CUDA graph holds this table. Call it before capturing.")
    if index is not None:
        mask = torch.zeros(row_count, dtype=torch.bool, device=parameter.device)
        mask[_chosen(index, parameter, row_count, "train_rows")] = True
    table.settle()
    table.train_only(parameter, mask)
    if table.trainable is not None and "slots" in table.state:
        ids = table.trainable.nonzero()[:, 0]
        table.state.update(table.storage(parameter, group).rearranged(ids, ids, len(parameter)))


def reset(parameter: Tensor, table: Table, group: Group, index: Index) -> None:
    ids = _chosen(index, parameter, _row_count(parameter, "reset_rows"), "reset_rows").unique()
    if (shard := shard_of(parameter)) is not None:
        ids = ids[ids % shard.row_step == shard.first_row] // shard.row_step
    moments = table.storage(parameter, group)
    check_fit(parameter, moments)
    if table.lag is not None:  # the old moments still owe these rows the steps that they missed
        table.lag.catch_up(parameter, ids)
    if table.offloaded is not None:
        table.offloaded.wait()
    moments.reset(ids)


def resized(old: Tensor, new: Tensor, table: Table, group: Group, keep: Index | None) -> Table:
    """What takes the place of `table`."""
    if shard_of(old) is not None or shard_of(new) is not None:
        raise ValueError("resize: a sharded table cannot change size. Build it with spare rows instead.")
    moments, successor = table.storage(old, group), Table(table.keys, table.seed)
    # A table that was resized in place has lost its old length, which its state still knows.
    known_count = moments.row_count() if table.trainable is None else len(table.trainable)
    if new is old and known_count is None:  # no state to move, and nothing to check the ids against
        successor.follow(table.state)
        return successor
    row_count = _row_count(old, "resize") if known_count is None else known_count
    kept = _chosen(slice(None) if keep is None else keep, old, row_count, "resize")
    kept, targets = _places(old, new, kept, is_chosen=keep is not None)
    if not (
        new.is_leaf and new.dim() == old.dim() and new.shape[1:] == old.shape[1:] and len(new) >= len(kept)
    ):
        raise ValueError(
            f"resize: cannot go from shape {(row_count, *old.shape[1:])} to {tuple(new.shape)}. Pass a parameter of "
            "the same width, with at least as many rows; to prune, name the rows that stay with keep=ids."
        )
    table.settle()
    successor.follow(moments.rearranged(kept, targets, len(new)))
    if table.trainable is not None:
        mask = table.trainable.new_ones(len(new))
        mask[targets.to(mask.device)] = table.trainable[kept.to(mask.device)]
        successor.train_only(new, mask)
    return successor


def _spans(parameter: Tensor) -> dict[str, range]:
    """Which rows of a collection's parameter are whose."""
    sizes = vars(parameter).get("table_sizes", {})
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes.values())])
    return {name: range(*pair) for name, pair in zip(sizes, bounds, strict=True)}


def _places(old: Tensor, new: Tensor, kept: Tensor, is_chosen: bool) -> tuple[Tensor, Tensor]:
    """The rows that stay, and where each goes."""
    before, after = _spans(old), _spans(new)
    if not (before.keys() & after.keys() and sum(map(len, after.values())) == len(new)):
        if max(len(before), len(after)) > 1 and not is_chosen:
            raise ValueError(
                "resize cannot tell which rows of the collection are whose. Pass the weights of two collections "
                "whose tables have the same names, or name the rows that `new` begins with: keep=ids."
            )
        return kept, torch.arange(len(kept), device=kept.device)
    sources, targets = [], []
    for name in [name for name in after if name in before]:
        own = kept[(kept >= before[name].start) & (kept < before[name].stop)]
        if len(own) > len(after[name]):
            raise ValueError(
                f"resize: table {name!r} has room for {len(after[name])} of its {len(own)} rows. Name the rows "
                "that stay with keep=ids, counted through the whole collection."
            )
        sources.append(own)
        targets.append(torch.arange(len(own), device=kept.device) + after[name].start)
    return torch.cat(sources), torch.cat(targets)


def share(parameter: Tensor, table: Table, rule: Rule, group: Group) -> None:
    """No gradient has said yet which parameters are tables, so every matrix gets the group's `moments`."""
    moments = table.storage(parameter, group, group["moments"])
    roles = rule.kept_roles(group, moments.name)
    table.set_up(parameter, moments, roles, backend_for(memory_of(parameter)), offload=False)
    for tensor in table.state["step"], *moments.tensors().values():
        tensor.share_memory_()
