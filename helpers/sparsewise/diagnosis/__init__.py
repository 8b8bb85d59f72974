"""Runs a training step a few times, says what is wrong with it, and puts everything back."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from sparsewise.diagnosis import checks, errors
from sparsewise.diagnosis.names import variables_of
from sparsewise.diagnosis.remedies import Wording
from sparsewise.diagnosis.report import Finding, Report
from sparsewise.diagnosis.snapshot import GENERATORS, Snapshot
from sparsewise.diagnosis.training import Training
from sparsewise.diagnosis.watch import Watch

__all__ = ["Finding", "Report", "diagnose"]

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
    checks.before_running(training)
    if training.found("meta-parameter", "outgrown-state"):  # torch could write past the end of such state
        return Wording(training, variables).report(calls=0)

    with Snapshot() as snapshot:
        snapshot.keep(*training.given, model, *restore)
        snapshot.keep(*(value for _, value in variables if issubclass(type(value), _RESTORED)))
        snapshot.keep(*(getattr(each, "__dict__", ()) for each in restore if not isinstance(each, Optimizer)))
        watch, failed = Watch(training, snapshot), False
        try:
            watch.run(step, steps, max_calls)
        except Exception as error:
            if not (failed := errors.explain(error, watch)):
                raise
        checks.after_running(watch, failed)
        if not failed:
            checks.between_ranks(training)
            errors.call_compiled(step, variables, watch)
    return Wording(training, variables).report(watch.calls)
