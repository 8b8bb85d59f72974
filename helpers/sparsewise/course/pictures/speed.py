"""Chapter 10: where a step's time goes, and how one pass differs from many."""

from collections.abc import Mapping

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from torch.profiler import profile

from sparsewise.backends import backend_name
from sparsewise.course.drawing import Area, Sheet
from sparsewise.course.plots import BLUE, COLORS, GREY, ORANGE, subplots

_OPERATOR = "aten::"
_OUR_OWN = "#BBBBBB"


def slowest_operators(profiler: profile, device: torch.device) -> Figure:
    operators = [event for event in profiler.key_averages() if event.key.startswith(_OPERATOR)]
    clocks = {"CPU": "self_cpu_time_total"}
    if device.type == "cuda":
        clocks["GPU"] = "self_device_time_total"
    figure, panels = subplots(1, len(clocks), size=(6.4, 3), squeeze=False)
    for axes, (name, clock) in zip(panels[0], clocks.items(), strict=True):
        ms = {event.key.removeprefix(_OPERATOR): getattr(event, clock) / 1000 for event in operators}
        slowest = sorted(ms, key=ms.__getitem__)[-8:]
        axes.barh(slowest, [ms[each] for each in slowest], color=COLORS["SparseAdam"])
        axes.set(xlabel=f"{name} time (ms)")
    calls = sum(event.count for event in operators)
    figure.suptitle(f"One step of SparseAdam makes {calls:,} calls. Which cost most?", size=11)
    return figure


def passes(recording: profile, ids: Tensor) -> Figure:
    """The recorded operators that follow the summing, in two orders: across the rows, and down each row."""
    names = [event.name.removeprefix(_OPERATOR) for event in recording.events() if event.cpu_parent is None]
    names, rows = names[names.index("index_select") :], ids.unique().tolist()
    turns = torch.arange(1, len(names) * len(rows) + 1)
    sheet = Sheet()
    many = sheet.grid(turns.view(len(names), -1), 0, 0, "", ORANGE, labels=names, cell_width=1.8)
    one = sheet.grid(turns.view(len(rows), -1).T, many.width + 2, 0, "", BLUE, labels=[], cell_width=1.8)
    for area, title, color in (many, f"{len(names)} passes", ORANGE), (one, "one pass", BLUE):
        sheet.text(title, area.top[0], -1.5, color, weight="bold")
        for place, row in enumerate(rows):
            sheet.text(f"row {row}", area.x + 1.8 * (place + 0.5), -0.5)
    for place in range(len(names)):
        sheet.frame(many.row(place), ORANGE)
    for place in range(len(rows)):
        sheet.frame(Area(one.x + 1.8 * place, 0, 1.8, len(names)), BLUE)
    sheet.text("each operator\nvisits every row", many.bottom[0], len(names) + 1)
    sheet.text("each row gets\nevery operation", one.bottom[0], len(names) + 1)
    return sheet.finish()


def sorting(ids: Tensor, values: Tensor, sorted_ids: np.ndarray, order: np.ndarray) -> Figure:
    """A batch's gradients as they come, in the order of their ids, and summed."""
    sheet, rows = Sheet(), np.unique(sorted_ids).tolist()
    totals = torch.stack([values[ids == row].sum(dim=0) for row in rows])
    limit = totals.abs().max().item()
    given = sheet.grid(values, 0, 0, "values", GREY, labels=_named(ids.tolist()), limit=limit)
    neighbours = sheet.grid(
        values[order], 7.5, 0, "values[order]", labels=_named(sorted_ids.tolist()), limit=limit
    )
    summed = sheet.grid(totals, 14.5, 1, "total", labels=_named(rows), limit=limit)
    for place, (row, source) in enumerate(zip(sorted_ids.tolist(), order.tolist(), strict=True)):
        sheet.arrow(given.row(source).right, neighbours.row(place).left)
        sheet.arrow(neighbours.row(place).right, summed.row(rows.index(row)).left, color=BLUE)
    return sheet.finish()


def _named(ids: list[int]) -> list[str]:
    return [f"id {id_}" for id_ in ids]


def race(ms: Mapping[str, float], floor: float, device: torch.device) -> Figure:
    figure, axes = subplots(size=(6.4, 2.9))
    labels = [f"{time:.2f} ms, {ms['SparseAdam'] / time:.1f}×" for time in ms.values()]
    _bars(axes, ms, labels, device)
    axes.axvline(floor, color="black", linestyle=":", label="floor")
    axes.set(title=f"How near is each to the floor? sparsewise uses {backend_name(device)}")
    figure.legend(loc="outside lower right")
    return figure


def duel(ms: Mapping[str, float], batch: int, device: torch.device) -> Figure:
    figure, axes = subplots(size=(6.4, 1.8))
    _bars(axes, ms, [f"{time:.2f} ms" for time in ms.values()], device)
    axes.set(title=f"A batch of {batch:,}: {ms['SparseAdam'] / ms['sparsewise']:.1f} times as fast")
    return figure


def _bars(axes: Axes, ms: Mapping[str, float], labels: list[str], device: torch.device) -> None:
    colors = [COLORS["sparsewise"] if "sw." in name else COLORS.get(name, _OUR_OWN) for name in ms]
    axes.bar_label(axes.barh(list(ms), list(ms.values()), color=colors), labels, padding=4)
    axes.set(xlabel=f"a whole step on {device} (ms)")
    axes.margins(x=0.35)
    axes.grid(False)
    axes.invert_yaxis()
