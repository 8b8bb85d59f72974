"""Predicts a table's memory before anything is allocated."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from sparsewise.backends.formula import arithmetic_dtype
from sparsewise.optim import _optimizers
from sparsewise.table.moments import capacity

_OPTIMIZERS = ("SGD", "Adagrad", "RMSprop", "Adam", "AdamW")


class Footprint(NamedTuple):
    """Bytes on the table's device. `scratch` is held only for a moment, but counts towards the peak."""

    weights: int
    gradients: int
    state: int
    scratch: int = 0

    @property
    def total(self) -> int:
        return sum(self)


class MemoryPlan(dict[str, Footprint]):
    """A `Footprint` for each choice that the optimizer allows. Prints as a table.

    With `offload=True`, `host` has each choice's peak bytes of pinned memory.
    """

    host: Mapping[str, int] = MappingProxyType({})

    def __repr__(self) -> str:
        lines: list[tuple[str, ...]] = [("", *Footprint._fields, "total", *["host"] * bool(self.host))]
        for name, each in self.items():
            sizes = *each, each.total, *([self.host[name]] if self.host else [])
            lines.append((name, *(f"{size / 1e6:,.1f} MB" for size in sizes)))
        return "\n".join(f"{name:8}" + "".join(f"{cell:>14}" for cell in cells) for name, *cells in lines)


def plan_memory(
    rows: int,
    width: int,
    *,
    ids_per_step: int,
    rows_seen: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cuda",
    optimizer: str | type = "Adam",
    **optimizer_options: Any,
) -> MemoryPlan:
    """Bytes for a `rows` × `width` table with dense gradients and with each `moments` choice, in lazy mode.

    `rows_seen` is how many distinct rows the run uses, by default all. Activations are not counted.
    "touched" moments keep spare places to grow into, which cost memory on any `device` but a CPU.

    >>> plan_memory(314_287, 3_000, ids_per_step=1_000, rows_seen=30_000, betas=(0.0, 0.999))
                   weights     gradients         state       scratch         total
    dense       3,771.4 MB    3,771.4 MB    7,542.9 MB        0.0 MB   15,085.8 MB
    full        3,771.4 MB       12.0 MB    7,542.9 MB        0.0 MB   11,326.3 MB
    touched     3,771.4 MB       12.0 MB      944.1 MB      235.7 MB    4,963.3 MB
    rowwise     3,771.4 MB       12.0 MB        1.3 MB        0.0 MB    3,784.7 MB
    """
    seen = rows if rows_seen is None else rows_seen
    counts = {"rows": rows, "width": width, "ids_per_step": ids_per_step, "rows_seen": seen}
    for label, count in counts.items():
        least = 1 if label in ("rows", "width") else 0
        if not isinstance(count, numbers.Integral) or count < least:
            raise ValueError(f"{label} is {count!r}. Pass a whole number, {least} or more.")
    if seen > rows:
        raise ValueError(f"rows_seen is {seen}, more than the table's {rows} rows. Count distinct rows.")
    name = getattr(optimizer, "__name__", optimizer)
    if name not in _OPTIMIZERS:
        raise ValueError(f"Unknown optimizer {name!r}. Choose from {', '.join(_OPTIMIZERS)}.")
    kind = getattr(_optimizers, name)
    group, rule = kind([torch.zeros(1)], **optimizer_options).param_groups[0], kind.rule
    moments, number = len(rule.roles(group)), arithmetic_dtype(dtype).itemsize
    weights, moment_row = rows * width * dtype.itemsize, width * number
    gradients = min(ids_per_step, rows) * (width * dtype.itemsize + 8)

    # While "touched" moments grow, one of them exists twice; the last time, at half the present capacity.
    places = capacity(seen + 1, rows)
    copied = places // 2 if moments and seen > ids_per_step else 0
    peak = moments * places + copied
    if torch.device(device).type == "cpu":  # a page takes no memory until it is written
        places, peak = seen + 1, max(moments * (seen + 1), (moments + 1) * copied)
    touched = moments * places * moment_row + 4 * rows if moments else 0
    growing = (peak - moments * places) * moment_row
    plan = MemoryPlan(
        dense=Footprint(weights, weights, moments * weights),
        full=Footprint(weights, gradients, moments * rows * moment_row),
        touched=Footprint(weights, gradients, touched, growing),
    )
    if group.get("capturable"):  # which needs fixed shapes
        del plan["touched"]
    with contextlib.suppress(ValueError):  # the optimizer has no "rowwise" moments under these options
        rowwise = kind([torch.zeros(1)], **{**optimizer_options, "moments": "rowwise"}).param_groups[0]
        per_element = len(rule.kept_roles(rowwise, "rowwise")) - 1
        plan["rowwise"] = Footprint(weights, gradients, rows * (per_element * moment_row + number))
    if group.get("offload"):
        plan.host = {"dense": 0}
        for choice in plan.keys() - {"dense"}:
            row_map = 4 * rows if choice == "touched" and moments else 0
            plan.host[choice] = plan[choice].state + plan[choice].scratch - row_map
            plan[choice] = Footprint(weights, gradients, row_map)
    return plan
