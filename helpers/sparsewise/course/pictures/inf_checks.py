"""Chapter 04: what an optimizer holds, and what two optimizers do with one overflow."""

from collections.abc import Mapping, Sequence
from textwrap import fill

from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsewise.course.drawing import FAINT, Area, Sheet
from sparsewise.course.plots import BLUE, COLORS, GREY, RED, subplots


def wiring(cases: Mapping[str, tuple[nn.Embedding, Optimizer]]) -> Figure:
    """For each case, the table that the optimizer points to and the table that the model uses."""
    sheet, top = Sheet(), 0.0

    def table_box(name: str, weight: Tensor, y: float) -> Area:
        has, color = ("no gradient", RED) if weight.grad is None else ("has a gradient", BLUE)
        return sheet.box(f"{name}: {has}", 10.3, y, color, width=7)

    for name, (table, optimizer) in cases.items():
        held = optimizer.param_groups[0]["params"]
        connected = any(parameter is table.weight for parameter in held)
        sheet.text(name, 0, top - 0.6, ha="left", weight="bold")
        owner = sheet.box("optimizer", 0, top)
        group = sheet.box("group" if held else "empty group", 4.7, top, GREY if held else RED, width=4.2)
        sheet.arrow(owner.right, group.left)
        if held and not connected:
            sheet.arrow(group.right, table_box("old table", held[0], top).left, color=RED)
            top += 1.3
        used = table_box("table", table.weight, top)
        if connected:
            sheet.arrow(group.right, used.left)
        sheet.arrow(sheet.box("model", 18.7, top).left, used.right)
        top += 2.7
    return sheet.finish()


def checklist(findings: Mapping[str, Mapping[str, bool]]) -> Figure:
    """A line of answers for each mistake. The first "no" is framed."""
    sheet, questions = Sheet(), list(next(iter(findings.values())))
    rows = [["yes" if answer else "no" for answer in answers.values()] for answers in findings.values()]
    grid = sheet.grid(rows, 0, 0, labels=[], cell_width=3.4)
    for column, question in enumerate(questions):
        sheet.text(fill(question, 11), 3.4 * (column + 0.5), -0.2, va="bottom")
    for place, (mistake, row) in enumerate(zip(findings, rows, strict=True)):
        sheet.text(mistake, grid.x - 0.3, place + 0.5, ha="right")
        if "no" in row:
            sheet.frame(Area(3.4 * row.index("no"), place, 3.4, 1))
    return sheet.finish()


def decisions(
    gradients: Mapping[str, Tensor], moved: Sequence[str], optimizers: Sequence[Optimizer]
) -> Figure:
    """From each parameter's scaled gradient, through the optimizer that holds it, to what became of it."""
    sheet, half = Sheet(), 0 < len(moved) < len(gradients)
    names = [type(optimizer).__name__ for optimizer in optimizers]
    if len(optimizers) == 1:
        boxes = 2 * [sheet.box("one\noptimizer", 5.5, 0, BLUE, width=4.2, height=3)]
    else:
        boxes = [sheet.box(name, 5.5, 2 * place, COLORS[name], width=4.2) for place, name in enumerate(names)]
    sheet.text("scaled gradient", 1.5, -0.7)
    for place, ((name, gradient), box) in enumerate(zip(gradients.items(), boxes, strict=True)):
        y = 2 * place + 0.5
        cell = sheet.grid(gradient.to_dense(), 0, y - 0.5, labels=[name], cell_width=3)
        sheet.arrow(cell.right, (box.x, y))
        outcome = f"the {name} moves" if name in moved else f"the {name} stays"
        result = sheet.box(outcome, 13, y - 0.5, RED if half else GREY, width=5.2)
        sheet.arrow(
            (box.right[0], y), result.left, "step" if name in moved else "skip", dashed=name not in moved
        )
    verdict = "half a step" if half else "a whole step" if moved else "no step"
    sheet.text(verdict, 15.6, -0.7, RED if half else GREY, weight="bold")
    return sheet.finish()


def skipped_steps(moved: Sequence[Sequence[bool]]) -> Figure:
    """`moved` says for each step whether the tables moved, and whether the layer did."""
    figure, axes = subplots(size=(7.5, 2.2))
    for lane in (0, 1):
        for other_moved, color, label in ((False, FAINT, "both skipped"), (True, RED, "half a step")):
            steps = [
                step for step, pair in enumerate(moved) if not pair[lane] and pair[1 - lane] == other_moved
            ]
            axes.vlines(steps, lane - 0.4, lane + 0.4, color=color, label=None if lane else label)
    axes.set_yticks([0, 1], ["SparseAdam\n(the tables)", "Adam\n(the layer)"])
    axes.set(title="Steps that each optimizer skipped", xlabel="step", xlim=(0, len(moved)), ylim=(1.6, -0.6))
    axes.grid(False)
    figure.legend(loc="outside upper right", ncols=2)
    return figure
