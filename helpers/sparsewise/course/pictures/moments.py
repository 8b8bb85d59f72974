"""Chapter 06: where Adam's memory goes, and two ways to store less."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from torch import Tensor

from sparsewise.course.drawing import FAINT, Sheet
from sparsewise.course.plots import BLUE, COLORS, GREY, RED, subplots
from sparsewise.optim.memory import Footprint

PARTS = {"weights": "0.25", "gradients": "0.55", "state": BLUE, "scratch": COLORS["touched"]}


def four_tables(weights: Tensor, gradient: Tensor, state: Mapping[str, Tensor]) -> Figure:
    """All that exists after Adam's first step, under the call that made it. The rows in use are framed."""
    sheet, used = Sheet(), gradient.any(dim=1).nonzero().flatten().tolist()
    held = {
        "weights": weights,
        "gradient": gradient,
        "first moment": state["exp_avg"],
        "second moment": state["exp_avg_sq"],
    }
    grids = [
        sheet.grid(tensor, 5.6 * place, 0, title, RED if place else GREY, highlight=used, digits=1)
        for place, (title, tensor) in enumerate(held.items())
    ]
    for call, made in {"you": grids[:1], "backward()": grids[1:2], "the first step()": grids[2:]}.items():
        width = made[-1].right[0] - made[0].x
        box = sheet.box(f"made by\n{call}", made[0].x, len(weights) + 1.2, width=width)
        for grid in made:
            sheet.arrow((grid.bottom[0], box.y), grid.bottom)
    return sheet.finish()


def two_copies(original: Tensor, copy: Tensor) -> Figure:
    """A parameter that the optimizer holds, and the copy of it that the loss reads."""
    sheet = Sheet()
    held = sheet.grid(original, 0, 0, "the original", labels=[], limit=1)
    read = sheet.grid(copy, 10.5, 0, "the copy", GREY, labels=[], limit=1)
    sheet.arrow(held.at(1, 0.3), read.at(0, 0.3), "copied once", dashed=True)
    sheet.arrow(read.at(0, 0.9), held.at(1, 0.9), "gradients")
    optimizer = sheet.box("optimizer", held.x, held.height + 1.5, width=held.width)
    loss = sheet.box("loss", read.x, read.height + 1.5, width=read.width)
    sheet.arrow(optimizer.top, held.bottom, "updates", BLUE)
    sheet.arrow(loss.top, read.bottom, "reads", RED)
    return sheet.finish()


def row_map(full: Mapping[str, Tensor], touched: Mapping[str, Tensor]) -> Figure:
    """One moment, from the states of two optimizers that took the same steps."""
    sheet, color, slots = Sheet(), COLORS["touched"], touched["slots"].tolist()
    sheet.text('"full"', -0.5, -1.6, BLUE, ha="left", weight="bold")
    sheet.grid(full["exp_avg_sq"], 0, 0, "second moment", digits=1)
    sheet.text('"touched"', 7, -1.6, BLUE, ha="left", weight="bold")
    rows = sheet.grid(slots, 7.5, 0, "row map", color, limit=1e3)
    places = sheet.grid(touched["exp_avg_sq"], 13, 0, "second moment", color, digits=1)
    for row, place in enumerate(slots):
        if place:
            sheet.arrow(rows.row(row).right, places.row(place).left, color=BLUE)
    sheet.text("for all rows\nnot yet used", places.right[0] + 0.3, 0.5, FAINT, ha="left")
    return sheet.finish()


def row_means(full: Mapping[str, Tensor], rowwise: Mapping[str, Tensor]) -> Figure:
    """The second moment of each weight, and of each row."""
    sheet, color = Sheet(), COLORS["rowwise"]
    each = sheet.grid(full["exp_avg_sq"], 0, 0, '"full"', digits=1)
    means = sheet.grid(rowwise["exp_avg_sq"], 8.5, 0, '"rowwise"', color)
    for row in rowwise["exp_avg_sq"].nonzero().flatten().tolist():
        sheet.arrow(each.row(row).right, means.row(row).left, "mean", color)
    return sheet.finish()


def plans(
    planned: Mapping[str, Footprint], limit: float, measured: Mapping[str, int] | None = None
) -> Figure:
    """A bar for each plan, against a limit in bytes."""
    figure, axes = subplots(size=(7.5, 3.2))
    ends = [0.0] * len(planned)
    for part, shade in PARTS.items():
        gigabytes = [getattr(plan, part) / 1e9 for plan in planned.values()]
        axes.barh(list(planned), gigabytes, left=ends, color=shade, label=part)
        ends = [end + more for end, more in zip(ends, gigabytes, strict=True)]
    axes.axvline(limit / 1e9, color=RED, linestyle="--", label="limit")
    if measured:
        peaks = [peak / 1e9 for peak in measured.values()]
        axes.plot(peaks, list(measured), "D", color="white", markeredgecolor="black", label="measured")
    fitting = sum(plan.total <= limit for plan in planned.values())
    axes.set(title=f"{fitting} of {len(planned)} fit in {limit / 1e9:.3g} GB", xlabel="memory (GB)")
    axes.set_xlim(0, 1.05 * max(*ends, limit / 1e9))
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=6)
    return figure


def loss_curves(losses: Mapping[str, Sequence[float]]) -> Figure:
    """The first curve is thick, so that it shows under an equal one."""
    figure, axes = subplots(size=(7, 3))
    for place, (name, curve) in enumerate(losses.items()):
        storage, _, variant = name.partition(",")
        look = {"linewidth": 2 if place else 6, "linestyle": ":" if variant else "-"}
        axes.semilogy(curve, color=COLORS[storage], label=name, **look)
    axes.set(title="Does it still learn?", xlabel="step", ylabel="mean squared error")
    figure.legend(loc="outside right center")
    return figure
