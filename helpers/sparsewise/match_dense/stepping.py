"""A step that leaves rows behind, for as long as nothing can see them unguarded."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from sparsewise import _torch
from sparsewise.backends import is_capturing
from sparsewise.backends.backlog import Backlog
from sparsewise.backends.formula import Formula
from sparsewise.backends.protocol import Arrays, Backend
from sparsewise.grad.ownership import owner_of
from sparsewise.match_dense import flush
from sparsewise.match_dense.guard import FLUSHES_BEFORE_WARNING, guard
from sparsewise.match_dense.lag import Lag, lag_of
from sparsewise.table.state import Table


def match(parameter: Tensor, table: Table) -> Lag:
    """Guard the parameter. A Lag outlives its optimizer, so that earlier views of the table stay guarded."""
    held = lag_of(parameter)
    lag = table.lag = held or table.lag or Lag()
    if lag.table() is not table:
        lag.forget()
        lag.table = weakref.ref(table)
    if held is None and (owner := owner_of(parameter)) is not None:
        owner.let_go()
        guard(parameter, lag)
        owner.connect()
        for module in table.holders:
            _torch.mark_parameters_changed(module)
    return lag


def step(
    parameter: Tensor,
    table: Table,
    backend: Backend,
    rows: Tensor,
    values: Tensor,
    formula: Formula,
    skip: Tensor | None,
) -> None:
    lag, tensors = match(parameter, table), table.tensors()
    with lag.lock:
        if lag.arrays is None:
            backlog = Backlog.empty(len(parameter), table.state["step"].device, table.trainable)
            for tensor in tensors:
                flush(tensor)  # another optimizer may have left it lagging
                guard(tensor, lag)
            lag.backend, lag.arrays = backend, table.arrays(parameter)._replace(backlog=backlog)
        elif lag.flushes_in_a_row < FLUSHES_BEFORE_WARNING:
            lag.flushes_in_a_row = 0
        if is_capturing(parameter):
            lag.keep_for_graph(lag.arrays)
        backend.step(lag.arrays, rows, values, formula, skip)
        lag.twins.clear()
        if _is_exposed(lag, lag.arrays, [parameter, *tensors]):
            _keep_current(lag, parameter)


def _is_exposed(lag: Lag, arrays: Arrays, tensors: list[Tensor]) -> bool:
    """Whether anything could read the lagging memory with no guard in its way."""
    views = list(lag.views.values()) if lag.views else []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if lag_of(tensor) is not lag or (tensor.is_cpu and storage.is_shared()):
            return True
        if others := _torch.count_aliases(storage) - 1:  # one is the lag's own
            guarded = [each for each in views if each is not tensor and lag_of(each) is lag]
            if others > sum(each.untyped_storage() is storage for each in guarded):
                return True
    held_natively = any(map(_torch.is_held_natively, tensors + views))
    return held_natively or any(each is not arrays for each in lag.in_graphs)


def _keep_current(lag: Lag, parameter: Tensor) -> None:
    lag.flush()
    lag.flushes_in_a_row += 1
    if lag.flushes_in_a_row == FLUSHES_BEFORE_WARNING:
        warnings.warn(
            f"Under match_dense, something else can see the memory of a table of shape {tuple(parameter.shape)} "
            "or of its moments: a tensor or view from before match_dense, a NumPy array, another process, "
            "TorchScript, stock DDP or an earlier CUDA graph. The result is right, but each step now costs a pass "
            "over the table. Delete that, or give it a clone.",
            stacklevel=2,
        )


def flush_before_scripting(models: Iterable[nn.Module]) -> None:
    for module in (module for model in models for module in model.modules()):
        is_guarded = any(map(lag_of, module.parameters(recurse=False)))
        if is_guarded and not hasattr(type(module), "__prepare_scriptable__"):
            vars(module)["__prepare_scriptable__"] = _FlushBeforeScripting(module)


class _FlushBeforeScripting:
    """`torch.jit.script` and `save` read a weight with no operator, but first call this attribute of its module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)

    def __call__(self) -> Any:
        module: Any = self.module()
        for parameter in module.parameters(recurse=False):
            flush(parameter)
        return module

    def __reduce__(self) -> Any:
        """A copy gets the module's own `to`, which does nothing here. So its pickle does not name this library."""
        module: Any = self.module()
        return functools.partial, (module.to,)  # printing a bare method would print its module, without end
