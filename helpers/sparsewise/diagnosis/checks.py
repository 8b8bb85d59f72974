"""Faults that show in the set-up, or in what never happened during the run."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sparsewise.diagnosis.report import listed
from sparsewise.diagnosis.trail import in_pieces, is_finite, is_whole, numbers_in
from sparsewise.diagnosis.training import Training, parameters_of
from sparsewise.diagnosis.watch import Watch

_OPTIONS = {"weight_decay", "momentum", "betas", "eps", "amsgrad", "nesterov"}
_ONE_PER_ROW = ("slots", "exp_avg", "exp_avg_sq", "sum", "square_avg", "momentum_buffer")


def before_running(training: Training) -> None:
    note = training.note
    for optimizer in training.optimizers:
        for number, group in enumerate(optimizer.param_groups):
            if not group["params"]:
                note("empty-group", None, optimizer, group=number)
            unread = _OPTIONS - optimizer.defaults.keys() if optimizer.defaults else ()
            ignored = ", ".join(
                f"{name}={value}" for name, value in group.items() if name in unread and value
            )
            for parameter in group["params"]:
                if ignored:
                    note("ignored-option", parameter, optimizer, group=number, options=ignored)
                if parameter.is_meta and parameter.requires_grad:
                    note("meta-parameter", parameter, optimizer)
                state = optimizer.state.get(parameter, {}) if parameter in training.tables else {}
                kept = next((state[key] for key in _ONE_PER_ROW if isinstance(state.get(key), Tensor)), None)
                if kept is None or not kept.dim() or kept.shape[1:] not in ((), parameter.shape[1:]):
                    continue
                if len(kept) != len(parameter):
                    note("outgrown-state", parameter, optimizer, rows=len(parameter), kept=len(kept))
    for parameter in training.parameters():
        if not is_finite(parameter):
            rows = torch.atleast_1d(numbers_in(parameter))
            # Outside a table, -inf is how a mask or a forbidden transition is written.
            bad = ~rows.isfinite() if parameter in training.tables else rows.isnan() | (rows == torch.inf)
            if len(ids := bad.reshape(len(rows), -1).any(1).nonzero()[:, 0]):
                note("nan-rows", parameter, count=len(ids), rows=len(rows), first=listed(ids))


def after_running(watch: Watch, failed: bool) -> None:
    training, note = watch.training, watch.training.note
    held, scaled_passes = {*parameters_of(*training.optimizers)}, set().union(*watch.unscaled.values())
    for parameter in training.in_model:
        if parameter.requires_grad and parameter not in held:
            note("not-in-optimizer", parameter)
    for leaf, is_table in watch.strangers.items():
        if is_table and leaf not in held and not any(_is_copy(leaf, parameter) for parameter in held):
            note("not-in-optimizer", leaf)
    for parameter, trail in watch.trails.items():
        if len(trail.flushed) > 1 and all(trail.flushed[1:]):  # the first step follows our own look
            note("whole-read", parameter, rows=len(parameter))
    for optimizer in training.optimizers:
        if watch.stepped_bare[optimizer] & scaled_passes:
            note("unchecked-step", None, optimizer)

    is_scheduled = any("initial_lr" in group for each in training.optimizers for group in each.param_groups)
    if is_scheduled and not watch.snapshot.has(LRScheduler):
        note("not-restored", kind="scheduler", variable="scheduler")
    if scaled_passes and not watch.snapshot.has(GradScaler):
        note("not-restored", kind="GradScaler", variable="scaler")

    refused = {each.optimizer for each in training.found("no-inf-checks")}
    if failed and not refused:  # the step was cut short, so what did not happen proves nothing
        return
    if not watch.backward_passes and not any(trail.ever_applied for trail in watch.trails.values()):
        note("no-backward")
        return
    for optimizer in training.optimizers:
        _explain_untrained(watch, optimizer, optimizer in refused, failed)


def _explain_untrained(watch: Watch, optimizer: Optimizer, refused: bool, failed: bool) -> None:
    """`refused` is whether GradScaler found no gradient in this optimizer."""
    training, note, trails = watch.training, watch.training.note, watch.trails_of(optimizer)
    unknown = watch.strangers.keys() - training.parameters()
    for parameter in parameters_of(optimizer):
        if refused and not trails:
            note("all-frozen", parameter, optimizer)
        if nn.parameter.is_lazy(parameter):
            note("no-gradient", parameter)
    for parameter in (trail.parameter for trail in trails if not trail.reached):
        if any(_is_copy(leaf, parameter) for leaf in unknown):
            note("reads-a-copy", parameter)
        elif parameter in training.in_model:
            note("no-gradient", parameter)
        else:
            note("stale-parameter", parameter, optimizer, shape=tuple(parameter.shape))
    if any(trail.ever_filled for trail in trails) and not any(trail.ever_applied for trail in trails):
        if watch.steps[optimizer] or refused:
            note("gradient-cleared", None, optimizer)
        elif not failed:
            code = "always-skipped" if watch.unscaled[optimizer] else "never-steps"
            note(code, None, optimizer, calls=watch.calls)


def _is_copy(leaf: Tensor, parameter: Tensor) -> bool:
    both_dense = leaf.layout == parameter.layout == torch.strided
    if not (both_dense and leaf.shape == parameter.size() and is_whole(parameter)):
        return False
    return all(torch.equal(copy, original.to(copy)) for copy, original in in_pieces(leaf, parameter))


def between_ranks(training: Training) -> None:
    """Tables that several ranks hold whole, with different weights. All ranks must call it."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    tables = {
        (training.in_model[table], table.shape): table
        for table in training.tables
        if table.requires_grad and is_whole(table)
    }
    ours = {key: _checksum(table) for key, table in tables.items()}
    everyone: list[dict[object, int]] = [{}] * dist.get_world_size()
    dist.all_gather_object(everyone, ours)
    for key, table in tables.items():
        if any(theirs.get(key, ours[key]) != ours[key] for theirs in everyone):
            training.note("replicas-drift", table)


def _checksum(table: Tensor) -> int:
    """A sum of whole numbers does not depend on its order."""
    return sum(int(piece.contiguous().view(torch.int16).sum()) for (piece,) in in_pieces(table))
