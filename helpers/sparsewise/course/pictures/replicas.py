"""Chapter 11: gradients on several ranks, each of which holds the whole table."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from torch import Tensor

from sparsewise.course import plots
from sparsewise.course.drawing import Sheet
from sparsewise.course.plots import BLUE, GREY, ORANGE, RED


def two_gradients(right: Tensor, under_ddp: Tensor) -> Figure:
    sheet, limit = Sheet(), float(right.max())
    sheet.text("the gradient of table a", 4, -1.7, weight="bold")
    sheet.grid(right, 0, 0, "one process", GREY, limit=limit, cell_width=2)
    sheet.grid(under_ddp, 6, 0, "DDP, two ranks", RED, limit=limit, cell_width=2)
    return sheet.finish()


def divided_twice(seen: Sequence[Tensor]) -> Figure:
    """The shared values after the backward pass, and after each table's division."""
    sheet = Sheet()
    titles, colors = ("one buffer", "right", "too small"), (ORANGE, ORANGE, RED)
    grids = [
        sheet.grid(values, 5.5 + 5.6 * place, 0.6, title, color, labels=[], cell_width=1.8)
        for place, (values, title, color) in enumerate(zip(seen, titles, colors, strict=True))
    ]
    for place, name in enumerate("ab"):
        sheet.arrow(sheet.box(f"{name}'s gradient", 0, 2.2 * place).right, grids[0].left)
        sheet.arrow(grids[place].right, grids[place + 1].left, f"÷ 2, for {name}")
    return sheet.finish()


def surprises(**by_use: tuple[str, Tensor | None]) -> Figure:
    """For each use of a table, the kind of gradient that DDP expects, and the gradient that comes."""
    sheet = Sheet()
    for place, (use, (expected, gradient)) in enumerate(by_use.items()):
        middle = 6.5 * place
        sheet.text(use, middle, -0.7, weight="bold")
        plan = sheet.box(f"DDP expects\na {expected} gradient", middle - 2.6, 0, GREY, width=5.2)
        if gradient is None:
            sheet.text("and gets none", middle, 3.4, RED)
        else:
            title = f"and gets a {'sparse' if gradient.is_sparse else 'dense'} one"
            sheet.text(title, middle, 3.4, RED)
            sheet.grid(gradient, middle - 0.8, 4.1, "", RED, cell_width=1.6)
        sheet.arrow(plan.bottom, (plan.bottom[0], 2.9))
    return sheet.finish()


def rows_sent(by_rank: Sequence[tuple[Tensor, Tensor]]) -> Figure:
    """Each rank's sparse gradient before the exchange, and after it."""
    sheet = Sheet()
    owns, means = [], []
    for rank, (own, mean) in enumerate(by_rank):
        top = 4.8 * rank
        owns.append(sheet.grid(own, 0, top + 0.5, f"rank {rank}'s own rows", ORANGE, limit=3))
        means.append(sheet.grid(mean, 11, top, f"the mean, on rank {rank}", BLUE, limit=3))
    for sender, own_area in enumerate(owns):
        for receiver, mean_area in enumerate(means):
            kept = sender == receiver
            sheet.arrow(
                own_area.right, mean_area.left, "kept" if kept else "", GREY if kept else BLUE, dashed=kept
            )
    sheet.text("ids and rows\nare sent", 1.6, 3.3, BLUE, size=10)
    return sheet.finish()


def traffic(counts: Tensor, received: Mapping[str, Tensor], distinct_ids: int) -> Figure:
    figure, axes = plots.subplots()
    for (name, sizes), color in zip(received.items(), (GREY, BLUE), strict=True):
        axes.loglog(counts, sizes / 1e6, "o-", color=color, label=name)
    axes.set_xticks(counts, counts.tolist())
    axes.minorticks_off()
    axes.set(title=f"{distinct_ids:,} distinct ids in each rank's batch", xlabel="ranks")
    axes.set(ylabel="received by a rank, a step (MB)", ylim=(0.01, 1000))
    axes.legend(loc="upper left")
    return figure
