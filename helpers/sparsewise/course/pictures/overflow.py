"""Chapter 05: how an overflow gets into a table, and how it spreads."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from sparsewise.course.drawing import Sheet
from sparsewise.course.plots import BLUE, COLORS, RED, subplots


def two_roads(gradient: Tensor, bare: Tensor, checked: Tensor) -> Figure:
    """One unscaled gradient, and the table after a bare step and after `scaler.step`."""
    sheet = Sheet()
    source = sheet.grid(gradient, 0, 4.5, "after unscale_", cell_width=1.7)
    note = sheet.box("the scaler's note:\noverflow", source.x, 8.2, RED, width=source.width)
    sheet.arrow(source.bottom, note.top)
    broken = sheet.grid(bare, 14.5, 0, "the overflow is applied", limit=1, cell_width=1.7)
    kept = sheet.grid(checked, 14.5, 6.5, "the step is skipped", limit=1, cell_width=1.7)
    bare_step = sheet.box("optimizer.step()", 7, 2, RED, width=5.4)
    scaler_step = sheet.box("scaler.step(...)", 7, 8.5, BLUE, width=5.4)
    sheet.arrow(source.right, bare_step.bottom)
    sheet.arrow(source.right, scaler_step.top)
    sheet.arrow(note.right, scaler_step.left, color=RED)
    sheet.arrow(bare_step.right, broken.left)
    sheet.arrow(scaler_step.right, kept.left)
    return sheet.finish()


def spreading(tables: Sequence[Tensor], pairs: Sequence[Sequence[int]]) -> Figure:
    """The table at first, and after a step on each pair of rows."""
    sheet = Sheet()
    before = sheet.grid(tables[0], 0, 0, "after the overflow", limit=1, digits=1, cell_width=1.5)
    for place, (table, pair) in enumerate(zip(tables[1:], pairs, strict=True), 1):
        title = f"pair {pair[0]} and {pair[1]}"
        after = sheet.grid(table, 6.5 * place, 0, title, highlight=pair, limit=1, digits=1, cell_width=1.5)
        sick = [row for row in pair if tables[place - 1][row].isnan().any()]
        for row in pair:
            start = sick[0] if sick else row
            sheet.arrow(before.row(start).right, after.row(row).left, color=RED if sick else BLUE)
        before = after
    return sheet.finish()


def history(scales: Sequence[float], nan_percents: Sequence[float]) -> Figure:
    """A run's loss scale and its share of damaged rows, step by step."""
    figure, (top, bottom) = subplots(2, 1, size=(7, 3.8), sharex=True)
    damaged = [step for step, percent in enumerate(nan_percents) if percent]
    color = COLORS["broken"] if damaged else BLUE
    title = f"The first NaN comes at step {damaged[0]}" if damaged else "No NaN in the table"
    top.semilogy(scales, base=2, color=color, drawstyle="steps-post")
    top.set(title=title, ylabel="loss scale", ylim=(max(1, min(scales) / 2), 2 * max(scales)))
    bottom.plot(nan_percents, color=color)
    bottom.set(xlabel="step", ylabel="rows with NaN (%)", ylim=(-5, 105))
    return figure


def two_ways(x: Tensor, in_two_steps: Mapping[str, Tensor], in_one: Mapping[str, Tensor]) -> Figure:
    """The stages of two ways to compute one thing from `x`, each as a chain of columns."""
    sheet = Sheet()
    for top, stages in ((0, in_two_steps), (len(x) + 1.8, in_one)):
        before = sheet.grid(x, 0, top, "x", labels=[], limit=1e3, cell_width=2)
        for place, (title, numbers) in enumerate(stages.items(), len(in_two_steps) - len(stages)):
            look: dict[str, Any] = {"limit": 1e3, "digits": 1 if place else 6, "cell_width": 3.4}
            after = sheet.grid(numbers, 4 + 5.5 * place, top, title, labels=[], **look)
            sheet.arrow(before.right, after.left)
            before = after
    return sheet.finish()
