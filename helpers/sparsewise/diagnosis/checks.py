"""Faults that show in the set-up, or in what never happened during the run."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.distributed as dist

from sparsewise.diagnosis.trail import is_finite, is_whole, numbers_in
from sparsewise.diagnosis.training import Seen, Training, parameters_of
from sparsewise.diagnosis.updates import listed
from sparsewise.diagnosis.watch import Watch

_OPTIONS = ("weight_decay", "momentum", "betas", "eps", "amsgrad", "nesterov")
_ONE_PER_ROW = ("slots", "exp_avg", "exp_avg_sq", "sum", "square_avg", "momentum_buffer")


def unfit_to_run(training: Training) -> Iterator[Seen]:
    """torch could write past the end of state that is too small, and there is nothing to watch on the meta device."""
    for optimizer in training.optimizers:
        for parameter in parameters_of(optimizer):
            if parameter.is_meta and parameter.requires_grad:
                yield Seen("meta-parameter", parameter, optimizer)
            state = optimizer.state.get(parameter, {})
            kept = next((state[key] for key in _ONE_PER_ROW if state.get(key) is not None), None)
            if not (isinstance(kept, torch.Tensor) and kept.dim() and training.lookup_layers(parameter)):
                continue
            if kept.shape[1:] in ((), parameter.shape[1:]) and len(kept) != len(parameter):
                yield Seen("outgrown-state", parameter, optimizer, rows=len(parameter), kept=len(kept))


def before_running(training: Training) -> Iterator[Seen]:
    for optimizer in training.optimizers:
        for number, group in enumerate(optimizer.param_groups):
            if not group["params"]:
                yield Seen("empty-group", None, optimizer, group=number)
            ignored = [name for name in _OPTIONS if name not in optimizer.defaults and group.get(name)]
            if ignored and optimizer.defaults:
                options = ", ".join(f"{name}={group[name]}" for name in ignored)
                for parameter in group["params"]:
                    yield Seen("ignored-option", parameter, optimizer, group=number, options=options)
    for parameter in training.with_values():
        if not is_finite(parameter):
            rows = torch.atleast_1d(numbers_in(parameter))
            # Outside a table, -inf is how a mask or a forbidden transition is written.
            bad = (
                ~rows.isfinite() if training.lookup_layers(parameter) else rows.isnan() | (rows == torch.inf)
            )
            if len(ids := bad.reshape(len(rows), -1).any(1).nonzero()[:, 0]):
                yield Seen(
                    "nan-rows", parameter, count=f"{len(ids):,}", rows=f"{len(rows):,}", first=listed(ids)
                )


def _is_copy(leaf: torch.Tensor, parameter: torch.Tensor) -> bool:
    if leaf.shape != parameter.shape or not is_whole(parameter):
        return False
    if not leaf.layout == parameter.layout == torch.strided:
        return False
    pieces = (torch.atleast_1d(each.detach()).split(4096) for each in (leaf, parameter))
    return all(torch.equal(copy, original.to(copy)) for copy, original in zip(*pieces, strict=True))


def after_running(watch: Watch, failure: list[Seen]) -> Iterator[Seen]:
    training, trails = watch.training, watch.trails
    held, known = {*training.held()}, {*training.parameters()}
    for parameter in training.in_model:
        if parameter.requires_grad and parameter not in held:
            yield Seen("not-in-optimizer", parameter)
    for table in (leaf for leaf, is_table in watch.strangers.items() if is_table and leaf not in held):
        if not any(_is_copy(table, parameter) for parameter in held):
            yield Seen("not-in-optimizer", table)

    nothing_to_check = any(each.code == "no-inf-checks" for each in failure)
    if failure and not nothing_to_check:  # the step was cut short, so what did not happen proves nothing
        return
    if not watch.backward_passes and not any(trail.ever_applied for trail in trails.values()):
        yield Seen("no-backward")
        return

    for optimizer in training.optimizers:
        parameters = parameters_of(optimizer)
        trainable = [trails[parameter] for parameter in parameters if parameter in trails]
        refused = nothing_to_check and all(parameter.grad is None for parameter in parameters)
        if refused and not trainable:
            yield from (Seen("all-frozen", parameter, optimizer) for parameter in parameters)
        lazy = filter(torch.nn.parameter.is_lazy, parameters)
        yield from (Seen("no-gradient", parameter) for parameter in lazy)
        for parameter in (trail.parameter for trail in trainable if not trail.reached):
            if any(_is_copy(leaf, parameter) for leaf in watch.strangers if leaf not in known):
                yield Seen("reads-a-copy", parameter)
            elif parameter in training.in_model:
                yield Seen("no-gradient", parameter)
            else:
                yield Seen("stale-parameter", parameter, optimizer, shape=tuple(parameter.shape))
        if any(trail.ever_filled for trail in trainable) and not any(t.ever_applied for t in trainable):
            if watch.steps[optimizer] or refused:
                yield Seen("gradient-cleared", None, optimizer)
            elif not failure:
                code = "always-skipped" if watch.skips[optimizer] else "never-steps"
                yield Seen(code, None, optimizer, calls=watch.calls)


def between_ranks(training: Training) -> Iterator[Seen]:
    """Tables that several ranks hold whole, with different weights. All ranks must call it."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    tables = {
        (name, table.shape): table
        for table, name in training.in_model.items()
        if training.lookup_layers(table) and table.requires_grad and is_whole(table)
    }
    ours = {key: _checksum(table) for key, table in tables.items()}
    everyone: list[dict[object, int]] = [{}] * dist.get_world_size()
    dist.all_gather_object(everyone, ours)
    for key, table in tables.items():
        if any(theirs.get(key, ours[key]) != ours[key] for theirs in everyone):
            yield Seen("replicas-drift", table)


def _checksum(table: torch.Tensor) -> int:
    """A sum of whole numbers does not depend on its order."""
    return sum(int(piece.contiguous().view(torch.int16).sum()) for piece in table.detach().split(4096))
