"""Chapter 08: four faults that raise no error."""

from collections.abc import Mapping

import torch
from matplotlib.figure import Figure
from torch import Tensor

from sparsewise.course.drawing import Area, Sheet
from sparsewise.course.plots import BLUE, COLORS, GREY, ORANGE, RED, subplots


def borrowed_ids(indices_before: Tensor, gradient: Tensor) -> Figure:
    sheet, ids = Sheet(), gradient._indices()[0].tolist()
    before = sheet.grid(indices_before[0], 6, 2, "one buffer", labels=[])
    after = sheet.grid(ids, 11.5, 2, "the same buffer", RED, labels=[])
    for name, y in (("your ids", 0.8), ("grad.indices", 4.2)):
        owner = sheet.box(name, 0, y, width=4.2)
        sheet.arrow(owner.right, before.left)
    sheet.arrow(before.right, after.left, "ids.copy_")
    table = sheet.grid(gradient.to_dense(), 16.5, 0, "the gradient\nthat is applied", RED, highlight=ids)
    for place, id_ in enumerate(ids):
        sheet.arrow(after.row(place).right, table.row(id_).left, color=RED)
    return sheet.finish()


def replaced_table(in_model: Tensor, in_optimizer: Tensor) -> Figure:
    sheet = Sheet()
    for x, owner, name, weight in (
        (0, "model.films", "new", in_model),
        (10, "optimizer", "old", in_optimizer),
    ):
        box = sheet.box(owner, x, 0, width=6.6)
        table = sheet.grid(weight, x, 3, "")
        sheet.text(f"{name} table", *table.at(0.5, -0.5 / len(weight)))
        sheet.arrow(box.at(0.21, 1), (table.top[0], 2.1))
        gradient = [["None"]] if weight.grad is None else weight.grad.to_dense()
        grid = sheet.grid(gradient, x + 3.8, 3, "its .grad", ORANGE, labels=[])
        outcome = "so the step skips it" if weight.grad is None else "and no optimizer applies it"
        sheet.text(outcome, x + 3.3, 3.7 + max(table.height, grid.height), RED)
    return sheet.finish()


def rounding(dtype: torch.dtype, update: float) -> Figure:
    sheet, length = Sheet(), 16
    gap = torch.finfo(dtype).eps / 2  # just below 1
    sheet.frame(Area(0, 0, length, 0), GREY)
    for x, number in ((0, 1 - gap), (length, 1)):
        sheet.frame(Area(x, -0.3, 0, 0.6), GREY)
        sheet.text(f"{number:.4g}", x, 0.9, weight="bold")
    sheet.text(
        f"{str(dtype).removeprefix('torch.')} has no number in this gap of {gap:.2g}", length / 2, 0.9, GREY
    )
    landing = length * (1 - update / gap)
    wanted = sheet.box(f"1 − {update:g}", landing - 7, -2.6, BLUE)
    sheet.arrow(wanted.right, (landing, 0), color=BLUE)
    stored = torch.tensor(1 - update).to(dtype).item()
    result = sheet.box(f"stored as {stored:g}", length - 2.2, -2.6, RED)
    sheet.arrow(result.bottom, (length * (1 - (1 - stored) / gap), -0.3), color=RED)
    return sheet.finish()


def dense_sum(of_lookup: Tensor, of_penalty: Tensor, total: Tensor) -> Figure:
    sheet, limit, middle = Sheet(), total.max().item(), len(total) / 2
    sheet.grid(of_lookup, 0, middle - of_lookup._nnz() / 2, "from the lookup:\nsparse", ORANGE, limit=limit)
    sheet.text("+", 4.6, middle, size=18)
    sheet.grid(of_penalty, 6.5, 0, "from the penalty:\ndense", GREY, limit=limit)
    sheet.text("=", 11, middle, size=18)
    sheet.grid(total, 13, 0, "weight.grad:\ndense", GREY, limit=limit)
    return sheet.finish()


def error_curves(curves: Mapping[str, Mapping[int, float]]) -> Figure:
    figure, axes = subplots()
    for (name, curve), line in zip(curves.items(), ("-", ":", "--"), strict=False):
        color = COLORS["SparseAdam" if name == "healthy" else "broken"]
        axes.plot(curve.keys(), curve.values(), line, color=color, label=name)
    axes.set(title="Three runs without an error or a warning", xlabel="step", ylabel="held-out RMSE (stars)")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def paths(lr: float, by_torch: Tensor, ours: Tensor) -> Figure:
    figure, axes = subplots()
    steps = torch.arange(1, len(ours) + 1)
    axes.plot(steps, steps * lr, color=GREY, linewidth=5, alpha=0.5, label="exact")
    axes.plot(steps, by_torch.mean((1, 2)), color=COLORS["SparseAdam"], label="SparseAdam")
    axes.plot(steps, ours.mean((1, 2)), color=BLUE, label="sw.Adam, mean of all weights")
    axes.step(steps, ours[:, 0, 0], color=BLUE, linewidth=0.8, label="sw.Adam, one weight")
    axes.set(title=f"A bfloat16 table at lr {lr:g}", xlabel="step", ylabel="distance travelled")
    axes.legend(loc="upper left")
    return figure
