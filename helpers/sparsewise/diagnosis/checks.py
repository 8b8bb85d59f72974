"""Faults that show in the set-up, or in what never happened during the run."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from sparsewise._torch import never_compiled
from sparsewise.diagnosis.report import Finding
from sparsewise.diagnosis.trail import is_finite
from sparsewise.diagnosis.training import Training, parameters_of
from sparsewise.diagnosis.updates import listed
from sparsewise.diagnosis.watch import Watch
from sparsewise.nn.eager import whole

_OPTIONS = ("weight_decay", "momentum", "betas", "eps", "amsgrad", "nesterov")
_ONE_PER_ROW = ("slots", "exp_avg", "exp_avg_sq", "sum", "square_avg", "momentum_buffer")


def unfit_to_run(training: Training) -> Iterator[Finding]:
    """torch could write past the end of state that is too small, and there is nothing to watch on the meta device."""
    for optimizer in training.optimizers:
        for parameter in parameters_of(optimizer):
            if parameter.is_meta and parameter.requires_grad:
                yield training.finding("meta-parameter", parameter, optimizer)
            state = optimizer.state.get(parameter, {})
            kept = next((state[key] for key in _ONE_PER_ROW if state.get(key) is not None), None)
            if not (isinstance(kept, torch.Tensor) and kept.dim() and training.lookup_layers(parameter)):
                continue
            if kept.shape[1:] in ((), parameter.shape[1:]) and len(kept) != len(parameter):
                yield training.finding(
                    "outgrown-state", parameter, optimizer, rows=len(parameter), kept=len(kept)
                )


@never_compiled  # so its reads do not count as the user's
def before_running(training: Training) -> list[Finding]:
    for parameter in training.with_values():
        whole(parameter)
    return list(_in_the_set_up(training))


def _in_the_set_up(training: Training) -> Iterator[Finding]:
    for optimizer in training.optimizers:
        for number, group in enumerate(optimizer.param_groups):
            if not group["params"]:
                yield training.finding("empty-group", None, optimizer, group=number)
            ignored = [name for name in _OPTIONS if name not in optimizer.defaults and group.get(name)]
            if ignored and optimizer.defaults:
                options = ", ".join(f"{name}={group[name]}" for name in ignored)
                for parameter in group["params"]:
                    yield training.finding(
                        "ignored-option", parameter, optimizer, group=number, options=options
                    )
    for parameter in training.with_values():
        if not is_finite(parameter):
            rows = torch.atleast_1d(parameter.detach())
            # Outside a table, -inf is how a mask or a forbidden transition is written.
            bad = (
                ~rows.isfinite() if training.lookup_layers(parameter) else rows.isnan() | (rows == torch.inf)
            )
            if len(ids := bad.reshape(len(rows), -1).any(1).nonzero()[:, 0]):
                yield training.finding(
                    "nan-rows", parameter, count=f"{len(ids):,}", rows=f"{len(rows):,}", first=listed(ids)
                )


def _is_copy(leaf: torch.Tensor, parameter: torch.Tensor) -> bool:
    if leaf.shape != parameter.shape or not leaf.layout == parameter.layout == torch.strided:
        return False
    pieces = (torch.atleast_1d(each.detach()).split(4096) for each in (leaf, parameter))
    return all(torch.equal(copy, original.to(copy)) for copy, original in zip(*pieces, strict=True))


def after_running(watch: Watch, failure: list[Finding]) -> Iterator[Finding]:
    training, trails = watch.training, watch.trails
    held = {parameter for optimizer in training.optimizers for parameter in parameters_of(optimizer)}
    orphans = [p for p in training.in_model if p.requires_grad and p not in held]
    yield from (training.finding("not-in-optimizer", parameter) for parameter in orphans)

    nothing_to_check = any(each.code == "no-inf-checks" for each in failure)
    if failure and not nothing_to_check:  # the step was cut short, so what did not happen proves nothing
        return
    if not watch.backward_passes and not any(trail.ever_applied for trail in trails.values()):
        yield training.finding("no-backward")
        return

    for optimizer in training.optimizers:
        parameters = parameters_of(optimizer)
        trainable = [trails[parameter] for parameter in parameters if parameter in trails]
        refused = nothing_to_check and all(parameter.grad is None for parameter in parameters)
        if refused and not trainable:
            yield from (training.finding("all-frozen", parameter, optimizer) for parameter in parameters)
        lazy = filter(torch.nn.parameter.is_lazy, parameters)
        yield from (training.finding("no-gradient", parameter) for parameter in lazy)
        for parameter in (trail.parameter for trail in trainable if not trail.reached):
            if any(_is_copy(leaf, parameter) for leaf in watch.strangers if leaf not in training.names):
                yield training.finding("reads-a-copy", parameter)
            elif parameter in training.in_model:
                yield training.finding("no-gradient", parameter)
            else:
                alike = [
                    training.names[new]
                    for new in orphans
                    if new in trails and new.shape[1:] == parameter.shape[1:]
                ]
                successor = f" It seems to have been replaced by {alike[0]}." if len(alike) == 1 else ""
                yield training.finding(
                    "stale-parameter", parameter, optimizer, shape=tuple(parameter.shape), successor=successor
                )
        if any(trail.ever_filled for trail in trainable) and not any(t.ever_applied for t in trainable):
            if watch.steps[optimizer] or refused:
                yield training.finding("gradient-cleared", None, optimizer)
            elif not failure:
                code = "always-skipped" if watch.skips[optimizer] else "never-steps"
                yield training.finding(code, None, optimizer, calls=watch.calls)
