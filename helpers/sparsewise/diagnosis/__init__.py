"""Runs a training step a few times, says what is wrong with it, and puts everything back."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import nn
from torch.optim import Optimizer

from sparsewise.diagnosis import checks, errors
from sparsewise.diagnosis.report import Finding, Report
from sparsewise.diagnosis.snapshot import restoring
from sparsewise.diagnosis.training import Training
from sparsewise.diagnosis.watch import Watch

__all__ = ["Finding", "Report", "diagnose"]


def diagnose(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    step: Callable[[], object],
    *,
    steps: int = 3,
    max_calls: int = 50,
) -> Report:
    """Call `step()` until each optimizer has taken `steps` steps, and report the faults seen.

    `step` takes no arguments and trains on one batch. Weights, buffers, gradients, optimizers, schedulers,
    GradScalers and random generators are restored, even if it raises; batches that it consumed are not.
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
    training = Training(model, optimizer)
    if unfit := list(checks.unfit_to_run(training)):
        return Report([*unfit, *checks.before_running(training)])

    with restoring(training) as snapshot:
        found, failure = checks.before_running(training), []
        with Watch(training, snapshot) as watch:
            try:
                while watch.calls < max_calls and not watch.has_seen(steps):
                    watch.call(step)
            except Exception as error:
                if not (failure := errors.explain(error, watch)):
                    raise
        found += checks.after_running(watch, failure)
        if watch.risky_to_compile and not failure:
            watch.calls += 1
            failure = errors.when_compiled(step, watch)
    return Report([*failure, *found, *watch.findings], watch.calls, [*watch.notes, *watch.whole_reads()])
