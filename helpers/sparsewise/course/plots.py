"""The look that all figures share, and the picture of a tiny table that many chapters draw."""

import io
from typing import Any

import matplotlib as mpl
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

# The Okabe-Ito palette, which readers with a colour deficiency can tell apart.
GREY, ORANGE, BLUE, GREEN = "#555555", "#E69F00", "#0072B2", "#009E73"
RED, SKY, PINK, BROWN = "#D55E00", "#56B4E9", "#CC79A7", "#8C6D31"

COLORS = {
    "dense": GREY,  # torch's optimizers on dense gradients: the reference
    "Adam": GREY,
    "AdamW": GREY,
    "sparse": ORANGE,  # stock torch on sparse gradients
    "SparseAdam": ORANGE,
    "SGD": PINK,
    "FBGEMM": BROWN,
    "sparsewise": BLUE,  # lazy, with full moments
    "full": BLUE,
    "touched": SKY,
    "rowwise": "#332288",
    "match_dense": GREEN,
    "broken": RED,  # the failure that a chapter is about
}


class Picture(Figure):
    """A figure that pyplot does not know of, so a notebook shows it once: where it is the result of a cell."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png", bbox_inches="tight")
        return png.getvalue()


def subplots(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (6.4, 3.2), **options: Any
) -> tuple[Figure, Any]:
    """As `plt.subplots`, for a function that returns its figure. `size` is in inches."""
    figure = Picture(figsize=size)
    return figure, figure.subplots(rows, columns, **options)


def use_style() -> None:
    mpl.rcParams.update(
        {
            "figure.figsize": (7.0, 3.4),
            "figure.dpi": 110,
            "figure.constrained_layout.use": True,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.grid": True,
            "axes.axisbelow": True,
            "axes.titlesize": 11,
            "axes.titlelocation": "left",
            "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, RED, PINK, SKY, GREY, BROWN]),
            "grid.color": "#E6E6E6",
            "lines.linewidth": 2,
            "legend.frameon": False,
        }
    )


def draw_table(
    axes: Axes,
    table: torch.Tensor,
    title: str = "",
    *,
    limit: float | None = None,
    height: int = 0,
    digits: int = 2,
) -> None:
    """Draw a small matrix with its numbers. A sparse one shows its stored rows, labelled with their ids.

    `limit` is the value that gets the deepest colour, and `height` the number of rows to leave room for:
    give the same ones to tables that are compared.
    """
    table = table.detach().cpu()
    if table.is_sparse:
        ids, values = table._indices()[0].tolist(), table._values().double()
    else:
        ids, values = list(range(len(table))), table.double()
    limit = limit or values.nan_to_num(0, 0, 0).abs().max().item() or 1.0
    colours = mpl.colormaps["PuOr_r"].with_extremes(bad=RED)
    axes.imshow(values.numpy(), cmap=colours, vmin=-2 * limit, vmax=2 * limit, aspect="auto")
    for row, numbers in enumerate(values.tolist()):
        for column, number in enumerate(numbers):
            text = f"{round(number, digits) + 0.0:g}"  # + 0.0 turns -0 into 0
            axes.text(column, row, text, ha="center", va="center", color="black" if number else "#999999")
    axes.set(title=title, xlabel="column", ylabel="id of stored row" if table.is_sparse else "row")
    axes.set_xticks(range(values.shape[1]))
    axes.set_yticks(range(len(ids)), [str(id_) for id_ in ids])
    axes.set_ylim(max(height, len(ids)) - 0.5, -0.5)
    axes.grid(False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
