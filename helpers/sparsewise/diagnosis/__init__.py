"""Runs a training step a few times, says what is wrong with it, and puts everything back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from sparsewise.diagnosis import checks, errors
from sparsewise.diagnosis.remedies import Wording
from sparsewise.diagnosis.report import Finding, Report
from sparsewise.diagnosis.snapshot import GENERATORS, Snapshot
from sparsewise.diagnosis.training import Seen, Training
from sparsewise.diagnosis.variables import Named, variables_of
from sparsewise.diagnosis.watch import Watch

__all__ = ["Finding", "Report", "diagnose"]

NOTES = ("lazy-updates", "whole-read", "dense-tables", "not-restored")
_RESTORED = (LRScheduler, GradScaler, AveragedModel, *GENERATORS)


def diagnose(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    step: Callable[[], object],
    *,
    steps: int = 3,
    max_calls: int = 50,
    restore: Sequence[object] = (),
) -> Report:
    """Call `step()` until each optimizer has taken `steps` steps, and report the faults seen.

    `step` takes no arguments and trains on one batch. The model, the optimizers and the random state are restored,
    even if it raises; batches that it consumed are not. So are the schedulers, GradScalers, averaged models and
    generators among its own variables. List any that it reaches through another object in `restore`.
    The copies take memory for tensors under 64 MB, and room in a temporary file for larger ones.

    >>> import torch
    >>> table = nn.Embedding(10, 2, sparse=True)
    >>> optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    >>> def step():
    ...     table(torch.tensor([1, 2])).square().sum().backward()
    ...     optimizer.step()
    >>> [(finding.code, finding.parameter) for finding in diagnose(table, optimizer, step)]
    [('missing-zero-grad', 'weight')]
    """
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(
            f"step must be a function that trains on one batch, not {type(step).__name__}. "
            "Pass the function itself, without calling it."
        )
    if not (isinstance(steps, int) and isinstance(max_calls, int) and 2 <= steps <= max_calls):
        raise ValueError(
            f"steps is {steps!r} and max_calls is {max_calls!r}. Some faults show only in a second step, "
            "so pass whole numbers with 2 <= steps <= max_calls."
        )
    if not isinstance(restore, list | tuple):
        raise TypeError(
            f"restore takes a list, not {type(restore).__name__}. Pass restore=[scheduler, scaler]."
        )
    training, variables = Training(model, optimizer), variables_of(step)
    if unfit := list(checks.unfit_to_run(training)):
        return _report(training, variables, unfit, calls=0)

    with Snapshot() as snapshot:
        snapshot.keep(*training.given, model)
        snapshot.keep(*(value for _, value in variables if issubclass(type(value), _RESTORED)))
        snapshot.keep(
            *restore,
            *(getattr(each, "__dict__", None) for each in restore if not isinstance(each, Optimizer)),
        )
        snapshot.keep_random_state()
        seen, failure = list(checks.before_running(training)), []
        with Watch(training, snapshot) as watch:
            try:
                while watch.calls < max_calls and not watch.has_seen(steps):
                    watch.call(step)
            except Exception as error:
                if not (failure := list(errors.explain(error, watch))):
                    raise
        seen += [
            *checks.after_running(watch, failure),
            *watch.seen,
            *watch.whole_reads(),
            *_not_restored(watch),
        ]
        if not failure:
            seen += checks.between_ranks(training)
            if tables := errors.at_risk_when_compiled(training, variables):
                watch.calls += 1
                failure = errors.when_compiled(step, tables)
    return _report(training, variables, failure + seen, watch.calls)


def _not_restored(watch: Watch) -> Iterator[Seen]:
    def lacks(kind: type) -> bool:
        return not any(isinstance(each, kind) for each in watch.snapshot.kept.values())

    groups = [group for optimizer in watch.training.optimizers for group in optimizer.param_groups]
    if any("initial_lr" in group for group in groups) and lacks(LRScheduler):
        yield Seen("not-restored", kind="scheduler", variable="scheduler")
    if any(watch.unscaled.values()) and lacks(GradScaler):
        yield Seen("not-restored", kind="GradScaler", variable="scaler")


def _report(training: Training, variables: Named, seen: list[Seen], calls: int) -> Report:
    first: dict[object, Seen] = {}
    for each in seen:  # most faults are seen again at every call
        about = (each.optimizer, str(each.facts)) if each.parameter is None else id(each.parameter)
        first.setdefault((each.code, about), each)
    distinct = list(first.values())
    found = list(map(Wording(training, variables, distinct).finding, distinct))
    notes = [each for each in found if each.code in NOTES]
    return Report([each for each in found if each.code not in NOTES], calls, notes)
