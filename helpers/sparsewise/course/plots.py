"""The look that all figures share."""

import io
from typing import Any

import matplotlib as mpl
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
