"""Runs a plan on a tiny table beside the reference. A result is compared before any kernel indexes with it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.backends import reference
from sparsewise.backends.backlog import SWEEP_EVERY, Backlog
from sparsewise.backends.formula import Formula
from sparsewise.backends.protocol import Arrays, Bags
from sparsewise.backends.triton.plans import FEW_IDS, Form, Plan, sum_groups

_ROWS, _PADDING = 20, 2
# Its own, and never reseeded, so that reused memory cannot hold the right answer from an earlier check.
_generator = torch.Generator().manual_seed(0)


def check(plan: Plan) -> None:
    with torch.device("cpu"):
        (_check_step if plan.kind.call in ("step", "catch_up") else _check_lookup)(plan, plan.kind.table)


def _random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Near 1, so that no sum cancels."""
    return (0.5 + torch.rand(shape, generator=_generator, dtype=torch.float32)).to(dtype)


def _sent(tensors: Any, form: Form, dtype: torch.dtype | None = None) -> Any:
    """Copies on the device, as badly aligned as the real ones may be."""

    def send(tensor: Tensor) -> Tensor:
        memory = torch.empty(tensor.numel() + 1, dtype=dtype or tensor.dtype, device=form.device)
        return (memory[:-1] if form.aligned else memory[1:]).view(tensor.shape).copy_(tensor)

    return _torch.map_only(Tensor, send, tensors)


def _compare(what: str, all_found: Any, all_expected: Any) -> None:
    for found, expected in zip(_torch.leaves(all_found), _torch.leaves(all_expected), strict=True):
        if isinstance(found, Tensor):
            near = max(1e-3, 4 * torch.finfo(found.dtype).eps) if found.is_floating_point() else 0.0
            if found.shape != expected.shape or not found.cpu().double().allclose(
                expected.double(), near, near
            ):
                raise ArithmeticError(f"on a test table, {what} differ from plain torch's")


def _table(form: Form, missed_steps: int = 2) -> tuple[Arrays, Formula]:
    """If it lags, all rows but the last are behind."""
    formula = Formula(0.5, decay=0.0625, eps=0.5, square_keep=0.875, square_gain=0.125, velocity_keep=0.5)
    if "mean" in form.moments:
        formula = formula._replace(mean_keep=0.75, mean_gain=0.25, gradient_share=0.0, mean_share=1.0)
        formula = formula._replace(debias=1.0) if "square" in form.moments else formula._replace(l2=0.0625)
    state: Any = {role: _random(_ROWS + 1, *[form.width] * (role != "row_square")) for role in form.moments}
    if "slots" in state:
        for moment in state.values():
            moment[0] = 0  # the slot of unseen rows
        state["slots"] = torch.arange(_ROWS, 0, -1, dtype=torch.int32)
    state["backlog"] = Backlog.empty(_ROWS, torch.device("cpu"), None) if form.lags else None
    table = Arrays(
        _random(_ROWS, form.width, dtype=form.dtype), step=torch.zeros((), dtype=torch.float64), **state
    )
    for _ in range(missed_steps * form.lags):
        reference.step(table, torch.tensor([_ROWS - 1]), _random(1, form.width), formula, None)
    return table, formula


def _check_lookup(plan: Plan, form: Form) -> None:
    call, _, (ids_dtype, _, bounds_dtype, scales_dtype), learning, mean = plan.kind
    table, _ = _table(form)
    for count in FEW_IDS + 9, 3 * _ROWS:  # each way of sorting
        ids, bounds = torch.randint(_ROWS, (count,), generator=_generator), torch.tensor([0, 3, 3, count])
        ids[1], ids[::2] = _PADDING, _ROWS - 1  # the last row's run crosses chunks
        sent_ids = _sent(ids, form, ids_dtype)
        sent_bounds = bounds_dtype and _sent(bounds, form, bounds_dtype)
        notes = torch.where(ids == _PADDING, _ROWS, ids)
        if learning:
            keys, order = notes.sort(stable=True)
            notes = torch.cat([ids[:1], keys, order, ((keys != keys.roll(1)) & (keys < _ROWS)).cumsum(0)])
        _compare("the ids", found := plan.note(sent_ids, sent_bounds, _ROWS, _PADDING), notes)
    groups = plan.groups(found, sent_ids, _ROWS, True)
    rows, _ = reference.gather(table, ids, -1, False, True)
    addends = upstream = _random(count, form.width, dtype=form.dtype)
    if call == "gather":
        _compare("the rows", plan.gather(_sent(table, form), sent_ids, _PADDING, learning, True)[0], rows)
    elif call == "pool":
        scales = _random(count, dtype=scales_dtype or torch.float32)
        bag, counted = torch.repeat_interleave(bounds.diff()), ids != _PADDING
        bags = Bags(sent_bounds, scales_dtype and _sent(scales, form), mean)
        output, groups = plan.pool(_sent(table, form), sent_ids, bags, _PADDING, learning, True)
        shares = counted.float() * (scales if scales_dtype else 1)
        shares = (shares / bag[counted].bincount()[bag] if mean else shares)[:, None]
        _compare("the bags", output, shares.new_zeros(3, form.width).index_add_(0, bag, rows * shares))
        if learning:
            _compare("the ids' bags", groups[2].cpu()[counted], bag[counted])
        upstream, addends = upstream[:3], upstream[bag] * shares
    if learning:
        sums = sum_groups(upstream.to(form.device), table.weight.shape, _PADDING, groups)
        _compare("the summed gradients", sums, reference.sum_duplicates(ids, addends, _ROWS, _PADDING))


def _check_step(plan: Plan, form: Form) -> None:
    # So that the step begins with a sweep. Each missed step adds some milliseconds to the check.
    table, formula = _table(form, SWEEP_EVERY) if plan.kind.call == "step" else _table(form)
    rows = torch.tensor([2, 5, _ROWS - 1])
    sent, sent_rows = _sent(table, form), _sent(rows, form, plan.kind.dtypes[0])
    if plan.kind.call == "catch_up":
        plan.catch_up(sent, sent_rows)
        reference.catch_up(table, rows)
    else:
        _, gradient_dtype, rate_dtype, skip_dtype = plan.kind.dtypes
        gradient, skip = _random(3, form.width, dtype=gradient_dtype), torch.zeros(())
        lr = _sent(torch.tensor(formula.lr), form, rate_dtype) if rate_dtype else formula.lr
        sent_skip = skip_dtype and _sent(skip, form, skip_dtype)
        plan.step(sent, sent_rows, _sent(gradient, form), formula._replace(lr=lr), sent_skip)
        reference.step(table, rows, gradient, formula, skip)
    _compare("the updated rows or counters", sent, table)
