"""Chapter 03: what GradScaler does to a gradient, and how it comes to do it twice."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from torch import Tensor

from sparsewise.course.drawing import Area, Sheet
from sparsewise.course.plots import BLUE, COLORS, GREY, RED, subplots


def round_trip(true: Tensor, direct: Tensor, scaled: Tensor, unscaled: Tensor, scale: float) -> Figure:
    """Three gradients on their way through fp16, without a scale and with one."""
    sheet = Sheet()

    def column(numbers: Tensor, x: float, y: float, title: str) -> Area:
        written = [f"{number:.2g}" for number in numbers.tolist()]
        area = sheet.grid(written, x, y, title, labels=[], cell_width=3)
        for row in (numbers == 0).nonzero().flatten().tolist():
            sheet.frame(area.row(row))
            sheet.text("lost", area.right[0] + 0.3, y + row + 0.5, RED, ha="left")
        return area

    start = column(true, 0, 2.3, "true gradients")
    plain = column(direct, 9, 0, "in fp16")
    large = column(scaled, 9, 4.6, "in fp16")
    end = column(unscaled, 17.5, 4.6, "in fp32")
    sheet.arrow(start.right, plain.left, "no scale")
    sheet.arrow(start.right, large.left, f"× {scale:,.0f}", BLUE)
    sheet.arrow(large.right, end.left, f"unscale:\n÷ {scale:,.0f}", BLUE)
    return sheet.finish()


def buffers(addresses: Sequence[int], seen: Sequence[Sequence[Tensor]], scale: float) -> Figure:
    """The memory behind the gradients of `a` and `b`.

    `seen` has the values of both at three times: after backward, after unscaling `a`, and after unscaling `b`.
    """
    sheet = Sheet()
    shared = addresses[0] == addresses[1]
    color = RED if shared else BLUE
    owners = [sheet.box(f"{name}.weight.grad", 0, 0.5 + 3 * place) for place, name in enumerate("ab")]
    for time, title in enumerate(["after backward", "after unscaling a", "after unscaling b"]):
        sheet.text(title, 8.5 + 6.7 * time, 0.7 if shared else -0.7)
    for place in range(1 if shared else 2):
        top = 1.5 if shared else 3 * place
        grids = [
            sheet.grid(values[place], 6.5 + 6.7 * time, top, "", color, labels=[], digits=3, cell_width=2)
            for time, values in enumerate(seen)
        ]
        for time in (1, 2):
            divided = not seen[time][place].equal(seen[time - 1][place])
            label = f"÷ {scale:,.0f}" if divided else ""
            sheet.arrow(
                grids[time - 1].right, grids[time].left, label, color if divided else GREY, dashed=not divided
            )
        for owner in owners if shared else [owners[place]]:
            sheet.arrow(owner.right, grids[0].left)
        if shared:
            sheet.text("one buffer", grids[0].bottom[0], grids[0].bottom[1] + 0.6, RED, weight="bold")
    return sheet.finish()


def reading_order(batch: Sequence[str]) -> Figure:
    """The way in which a GRU goes through a batch of texts, with and without `batch_first`."""
    sheet, texts = Sheet(), [text.split() for text in batch]
    across = sheet.grid(texts, 0, 0, "as reported: from text to text", labels=[], cell_width=3)
    along = sheet.grid(
        texts, across.width + 2, 0, "batch_first=True: along each text", labels=[], cell_width=3
    )
    for column in range(len(texts[0])):
        x = across.x + 3 * column + 0.25
        sheet.arrow((x, 0), (x, across.height), color=RED)
    for row in range(len(texts)):
        sheet.arrow(along.row(row).at(0, 0.92), along.row(row).at(1, 0.92), color=BLUE)
    return sheet.finish()


def loss_curves(stock: Sequence[float], ours: Sequence[float]) -> Figure:
    figure, axes = subplots(size=(7, 3))
    axes.plot(stock, color=COLORS["SparseAdam"], label="SparseAdam", linewidth=5)
    axes.plot(ours, color=COLORS["sparsewise"], label="sw.Adam")
    axes.set(
        title=f"SparseAdam ends at a loss of {stock[-1]:.3f}", xlabel="step", ylabel="mean squared error"
    )
    axes.set_ylim(-0.03, 1.05)
    figure.legend(loc="outside right center")
    return figure
