"""Chapter 07: how a sum of sparse tensors grows, and what that costs."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from sparsewise.course.drawing import Area, Sheet
from sparsewise.course.plots import COLORS, GREY, RED, subplots

LOOKS: dict[str, dict[str, Any]] = {
    "as reported": {"color": COLORS["SGD"]},
    "fresh ids": {"color": COLORS["broken"], "linewidth": 6},
    "momentum": {"color": COLORS["sparse"]},
    "coalesced": {"color": COLORS["sparse"]},
    "lazy": {"color": COLORS["sparsewise"], "linewidth": 6},
    "match_dense": {"color": COLORS["match_dense"]},
}


def step_times(sparse: Sequence[float], dense: Sequence[float]) -> Figure:
    figure, axes = subplots(size=(7, 3))
    axes.plot(sparse, ".", color=COLORS["broken"], label="sparse=True")
    axes.plot(dense, ".", color=COLORS["dense"], label="sparse=False")
    axes.set(title="The time of each step", xlabel="step", ylabel="time (ms)")
    axes.set_ylim(0, 1.6 * max(_late(sparse), _late(dense)))
    figure.legend(loc="outside right center")
    return figure


def piling_up(batches: Sequence[Sequence[int]], sums: Sequence[Tensor]) -> Figure:
    """A sparse sum after each batch, and the last one coalesced. Rows past the table's length are framed."""
    sheet, length = Sheet(), len(sums[0])
    titles = [f"after ids\n{list(ids)}" for ids in batches] + ["the same,\ncoalesced"]
    before = None
    for place, (title, tensor) in enumerate(zip(titles, [*sums, sums[-1].coalesce()], strict=True)):
        color = COLORS["sparse"] if place < len(sums) else GREY
        grid = sheet.grid(tensor, 5.4 * place, 0, title, color, limit=2, cell_width=1.5)
        if before:
            sheet.arrow((before.right[0] + 0.2, -0.8), (grid.x - 0.2, -0.8), dashed=place == len(sums))
        if grid.height > length:
            surplus = Area(grid.x, length, grid.width, grid.height - length)
            sheet.frame(surplus)
            sheet.text("more rows than\nthe table has", surplus.bottom[0], grid.height + 0.8, RED)
        before = grid
    return sheet.finish()


def costs(runs: Mapping[str, Any], dense: Any) -> Figure:
    """Each run has `stored` and `ms`, with an entry for each step."""
    figure, (left, right) = subplots(1, 2, size=(8, 3.3))
    for name, run in runs.items():
        left.plot(run.stored, label=name, **LOOKS[name])
        right.plot(run.ms, ".", color=LOOKS[name]["color"], markersize=4)
    left.plot(dense.stored, "--", color=COLORS["dense"], label="sparse=False")
    right.axhline(_late(dense.ms), color=COLORS["dense"], linestyle="--")
    left.set(title="Rows to work through (exact)", xlabel="step", ylabel="stored rows")
    right.set(title="Time (varies)", xlabel="step", ylabel="time of a step (ms)")
    right.set_ylim(0, 1.5 * max(_late(run.ms) for run in [dense, *runs.values()]))
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def coasting(dense: Mapping[int, float], **ours: Mapping[int, float]) -> Figure:
    """One weight by step: throughout under dense SGD, and as each of `ours` gave it to a lookup."""
    figure, axes = subplots(size=(7, 3))
    axes.plot(list(dense), list(dense.values()), color=COLORS["dense"], label="torch's SGD")
    for (name, seen), marker in zip(ours.items(), "sD", strict=True):
        axes.plot(list(seen), list(seen.values()), marker, color=LOOKS[name]["color"], label=name)
    axes.set(title="A row that is seldom in the batch", xlabel="step", ylabel="its weight")
    figure.legend(loc="outside right center")
    return figure


def sawtooth(stored: Sequence[int], table_rows: int, batch: int) -> Figure:
    figure, axes = subplots(size=(7, 3))
    axes.plot(stored, color=COLORS["sparse"], label="momentum buffer")
    axes.axhline(table_rows, color=COLORS["dense"], linestyle="--", label="the table")
    axes.axhline(batch, color=COLORS["sparsewise"], label="the batch")
    axes.set(title=f"At most {max(stored):,} stored rows", xlabel="step", ylabel="stored rows")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def _late(times: Sequence[float]) -> float:
    return statistics.median(times[-20:])
