"""The backend for a GPU. A call goes to the plan for its kind once that has passed its check, or to plain torch."""

from __future__ import annotations

import sys
import threading
import warnings
from typing import Any

import torch
from torch import Tensor

from sparsewise.backends import reference
from sparsewise.backends.formula import Formula
from sparsewise.backends.protocol import Arrays, Backend, Bags, Groups
from sparsewise.backends.triton import plans, selfcheck
from sparsewise.backends.triton.plans import Form, Kind, Plan

NAME, ON_DEVICE = "triton", True
_MOST_IDS, _MOST_ROWS = 2**30 - 1, 2**31 - 2
_MOMENTS = "mean", "square", "row_square", "peak", "velocity", "slots"

passed: dict[Kind, Plan] = {}
problems: dict[torch.device, str] = {}
_forced: dict[torch.device, bool] = {}  # whether the user asked for Triton, so that a problem is an error
_lock = threading.RLock()


def serve(device: torch.device, forced: bool) -> Backend:
    """This backend, or the reference once a kernel has failed on `device`. So ask each time."""
    if _forced.get(device) is not forced:
        _forced[device] = forced
        _admit(Kind("note", Form(device, torch.float32, 1), (torch.int64, torch.int16, None, None)))
    if forced and device in problems:
        remedy = "Unset SPARSEWISE_KERNELS to use plain torch. On a CPU they need TRITON_INTERPRET=1."
        raise RuntimeError(f"{problems[device]} SPARSEWISE_KERNELS=triton forces them. {remedy}")
    return reference if device in problems else sys.modules[__name__]


def _admit(kind: Kind) -> Any:
    """Its plan, or the reference if the kernels cannot be trusted on its device."""
    device = kind.table.device
    if device.type == "cuda" and (
        torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode() > 1
    ):
        raise RuntimeError(
            "sparsewise compiles and checks its kernels on first use, which waits for the GPU. "
            "Run this same code once before you capture it or forbid waits."
        )
    with _lock:
        unchecked = {kind} - passed.keys()
        while unchecked and device not in problems:
            try:
                selfcheck.check(plan := Plan(unchecked.pop()))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # no C compiler, an old card, a wrong result
                problems[device] = f"Triton's kernels fail on {device} ({type(error).__name__}: {error})."
                if not _forced.get(device):
                    warnings.warn(f"{problems[device]} sparsewise uses plain torch there.", stacklevel=2)
            else:
                passed[plan.kind] = plan
                unchecked = _once_rows_lag(device) - passed.keys()
    return serve(device, _forced.get(device, False)) if device in problems else passed[kind]


def _once_rows_lag(device: torch.device) -> set[Kind]:
    """Under match_dense no row lags in the first step. The second may already be captured, so check ahead."""
    forms = {kind.table for kind in passed if kind.table.lags and kind.table.device == device}
    reads = [kind for kind in passed if kind.call in ("gather", "pool")]
    coming = {Kind("catch_up", form, (torch.int64,)) for form in forms}
    return coming | {
        kind._replace(table=form) for kind in reads for form in forms if form[:4] == kind.table[:4]
    }


def _form(table: Arrays, gradient: Tensor | None = None) -> Form:
    weight, lags, moments = table.weight, table.backlog is not None, []
    addresses = weight.data_ptr() if gradient is None else weight.data_ptr() | gradient.data_ptr()
    for role in _MOMENTS if lags or gradient is not None else ():
        if (moment := getattr(table, role)) is not None:
            moments.append(role)
            addresses |= moment.data_ptr()
    return Form(
        weight.device, weight.dtype, weight.shape[1:].numel(), addresses % 16 == 0, tuple(moments), lags
    )


def _lookup(
    call: str, form: Form, ids: Tensor, row_count: int, learning: bool, bags: Bags | None = None
) -> Any:
    if ids.numel() > _MOST_IDS or row_count > _MOST_ROWS:
        raise ValueError(
            f"The GPU kernels take up to {_MOST_IDS:,} ids at once and {_MOST_ROWS:,} rows, not {ids.numel():,} and "
            f"{row_count:,}. Split the batch or the table, or set SPARSEWISE_KERNELS=torch."
        )
    bounds, scales, mean = bags or (None, None, False)
    dtypes = ids.dtype, torch.int16 if row_count < 2**15 else torch.int32, _dtype(bounds), _dtype(scales)
    return passed.get(kind := Kind(call, form, dtypes, learning, mean)) or _admit(kind)


def _dtype(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def gather(table: Arrays, ids: Tensor, padding: int, learning: bool, wait: bool) -> tuple[Tensor, Groups]:
    plan = _lookup("gather", _form(table), ids, table.weight.shape[0], learning)
    return plan.gather(table, ids, padding, learning, wait)


def pool(table: Arrays, ids: Tensor, bags: Bags, padding: int, learning: bool, wait: bool) -> Any:
    plan = _lookup("pool", _form(table), ids, table.weight.shape[0], learning, bags)
    return plan.pool(table, ids, bags, padding, learning, wait) if bags.bounds.numel() > 1 else None


def sum_groups(values: Tensor, shape: torch.Size, padding: int, groups: Groups) -> tuple[Tensor, Tensor]:
    fell_back = len(groups) == 1  # the reference notes just the ids
    return (reference.sum_groups if fell_back else plans.sum_groups)(values, shape, padding, groups)


def sum_duplicates(ids: Tensor, values: Tensor, row_count: int, padding: int = -1, wait: bool = True) -> Any:
    if values.shape[0] != ids.numel():
        raise ValueError(f"Values of shape {tuple(values.shape)} need one row for each of {ids.numel()} ids.")
    form = Form(values.device, values.dtype, values.shape[1:].numel())
    plan = _lookup("sum_duplicates", form, ids, row_count, learning=True)
    return plan.sum_duplicates(ids, values, row_count, padding, wait)


def is_summed(gradient: Tensor, ids: Tensor) -> bool:
    return ids.untyped_storage() in plans.summed  # looking at the rows would be a wait


def catch_up(table: Arrays, rows: Tensor) -> None:
    kind = Kind("catch_up", _form(table), (rows.dtype,))
    (passed.get(kind) or _admit(kind)).catch_up(table, rows)


def step(table: Arrays, rows: Tensor, gradient: Tensor, formula: Formula, skip: Tensor | None) -> None:
    form = _form(table, gradient := gradient.contiguous())
    rate = formula.lr if isinstance(formula.lr, Tensor) and formula.lr.device == form.device else None
    skip = None if skip is None else skip.to(form.device)
    kind = Kind("step", form, (rows.dtype, gradient.dtype, _dtype(rate), _dtype(skip)))
    if (plan := passed.get(kind) or _admit(kind)) is reference:  # which takes no repeats and no rows below 0
        rows = rows.reshape(-1)
        kept = (rows >= 0) & (rows.diff(prepend=rows.new_full((1,), -1)) != 0)
        rows, gradient = rows[kept], gradient[kept]
    plan.step(table, rows, gradient, formula, skip)
