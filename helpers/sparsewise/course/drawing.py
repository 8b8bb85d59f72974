"""Draw a mechanism: tensors as grids of cells, boxes, arrows and timelines.

One unit is the height of a cell, x grows to the right and y grows downwards. Text has one size in every
drawing, so a drawing that is at most 20 units wide can be read on a phone.

>>> sheet = Sheet()
>>> ids = sheet.box("ids = [1]", 0, 1)
>>> table = sheet.grid(torch.eye(3), 7, 0, "table", highlight=[1])
>>> sheet.arrow(ids.right, table.row(1).left, "look up")
>>> figure = sheet.finish()
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch, Rectangle
from matplotlib.transforms import Affine2D, Bbox

from sparsewise.course.plots import BLUE, GREY, RED, Picture

INCHES_PER_UNIT = 0.32
FONT_SIZE = 11
INK, FAINT, PAPER = "#1A1A1A", "#8A8A8A", "#F3F3F3"
LETTER_WIDTH = 0.29  # in units, at FONT_SIZE

Point = tuple[float, float]


@dataclass(frozen=True)
class Area:
    """Where something was drawn. Its sides are the points at which arrows start and end."""

    x: float
    y: float
    width: float
    height: float
    margin: float = 0.0  # taken by the row labels, to the left of x

    def at(self, across: float, down: float) -> Point:
        """The point at these shares of the width and the height."""
        return self.x + across * self.width, self.y + down * self.height

    @property
    def left(self) -> Point:
        return self.x - self.margin, self.y + self.height / 2

    @property
    def right(self) -> Point:
        return self.at(1, 0.5)

    @property
    def top(self) -> Point:
        return self.at(0.5, 0)

    @property
    def bottom(self) -> Point:
        return self.at(0.5, 1)

    def row(self, place: int) -> "Area":
        """One row of a grid, counted from the top."""
        return replace(self, y=self.y + place, height=1)


class Span(NamedTuple):
    """A stretch of one lane of a timeline. An idle one is hatched."""

    start: float
    end: float
    label: str = ""
    color: str = BLUE
    idle: bool = False


class Sheet:
    """An endless sheet to draw on. `finish` cuts it to what was drawn."""

    def __init__(self) -> None:
        self.figure = Picture()
        self.figure.set_layout_engine("none")
        self.axes = self.figure.add_axes((0, 0, 1, 1))
        self.axes.set_axis_off()
        self._show(Bbox.from_extents(0, 0, 20, 10))

    def text(self, text: str, x: float, y: float, color: str = INK, **style: Any) -> None:
        """Text that is centred on the point. `style` goes to matplotlib, as in ha="left" or weight="bold"."""
        style = {"ha": "center", "va": "center", "size": FONT_SIZE, "parse_math": False, **style}
        self.axes.text(x, y, text, color=color, **style)

    def box(
        self, text: str, x: float, y: float, color: str = GREY, *, width: float = 0, height: float = 0
    ) -> Area:
        """A rounded box whose top left corner is at the point. Without a size it fits its text."""
        lines = text.split("\n")
        width = width or LETTER_WIDTH * max(map(len, lines)) + 0.8
        area = Area(x, y, width, height or 0.4 + 0.6 * len(lines))
        colors: dict[str, Any] = {"facecolor": tint(color, 0.13), "edgecolor": color}
        self.axes.add_patch(FancyBboxPatch((x, y), area.width, area.height, _ROUNDED, lw=1.3, **colors))
        self.text(text, *area.at(0.5, 0.5))
        return area

    def grid(
        self,
        table: Any,
        x: float,
        y: float,
        title: str = "",
        color: str = BLUE,
        *,
        highlight: Collection[int] = (),
        labels: Sequence[object] | None = None,
        limit: float | None = None,
        digits: int = 2,
        cell_width: float = 0,
    ) -> Area:
        """A tensor, or a list of rows of numbers and text, whose first cell's top left corner is at the point.

        A vector is one column, and a sparse tensor shows its stored rows. Rows are labelled with their ids,
        or with `labels`; pass `labels=[]` for none. The rows at the places in `highlight` get a frame.
        Cells deepen in colour up to `limit`, zeros are grey, and NaN and infinities are red. Without a
        `cell_width` they fit the longest entry, and are 1.4 wide for up to three letters.
        """
        ids, rows = _ids_and_rows(table)
        names = [str(label) for label in (ids if labels is None else labels)]
        margin = 0.2 + LETTER_WIDTH * max(map(len, names)) if names else 0.0
        longest = max((len(_written(value, digits)) for row in rows for value in row), default=0)
        cell_width = cell_width or max(1.4, 0.35 + LETTER_WIDTH * longest)
        area = Area(x, y, cell_width * max(map(len, rows), default=1), len(rows), margin)
        sizes = [abs(value) for row in rows for value in row if not isinstance(value, str)]
        limit = limit or max(filter(math.isfinite, sizes), default=0) or 1.0
        for place, row in enumerate(rows):
            for column, value in enumerate(row):
                cell = Area(x + column * cell_width, y + place, cell_width, 1)
                paper, ink = _colors(value, color, limit)
                self._fill(cell, paper)
                self.text(_written(value, digits), *cell.at(0.5, 0.53), ink)
        for place, name in enumerate(names):
            self.text(name, x - 0.2, y + place + 0.5, INK if place in highlight else FAINT, ha="right")
        for place in highlight:
            self.frame(area.row(place), color)
        if title:
            self.text(title, x + area.width / 2, y - 0.2, va="bottom")
        return area

    def frame(self, area: Area, color: str = RED, *, dashed: bool = False) -> None:
        """A line round something that is already drawn."""
        patch = FancyBboxPatch((area.x, area.y), area.width, area.height, _ROUNDED, fill=False, zorder=2)
        patch.set(edgecolor=color, linewidth=1.6, linestyle="--" if dashed else "-")
        self.axes.add_patch(patch)

    def arrow(
        self,
        start: Point,
        end: Point,
        label: str = "",
        color: str = GREY,
        *,
        bend: float = 0.0,
        dashed: bool = False,
    ) -> None:
        """An arrow, with its label above it or, if it is steep, to its right. Try a `bend` of 0.2 or -0.2."""
        patch = FancyArrowPatch(
            start, end, arrowstyle="-|>", connectionstyle=f"arc3,rad={bend}", shrinkA=3, shrinkB=3
        )
        patch.set(color=color, linewidth=1.4, linestyle=(0, (3, 2)) if dashed else "-", zorder=2.5)
        patch.set_mutation_scale(13)
        self.axes.add_patch(patch)
        across, down = end[0] - start[0], end[1] - start[1]
        x = start[0] + across / 2 - bend * down / 2
        y = start[1] + down / 2 + bend * across / 2
        if label and abs(down) > abs(across):
            self.text(label, x + 0.3, y, color, ha="left")
        elif label:
            clearance = abs(down / across) * LETTER_WIDTH * len(label) / 2  # from an arrow that slopes
            self.text(label, x, y - 0.2 - clearance, color, va="bottom")

    def timeline(
        self, lanes: Mapping[str, Sequence[Span]], x: float, y: float, *, scale: float = 1.0
    ) -> dict[str, list[Area]]:
        """Named lanes, 1.6 units apart. Time 0 is at `x`, and a unit of time is `scale` units long."""
        end = scale * max(span.end for spans in lanes.values() for span in spans)
        areas = {}
        for place, (name, spans) in enumerate(lanes.items()):
            top = y + 1.6 * place
            self._fill(Area(x, top, end, 1), PAPER)
            self.text(name, x - 0.3, top + 0.5, ha="right")
            areas[name] = [Area(x + scale * s.start, top, scale * (s.end - s.start), 1) for s in spans]
            for span, area in zip(spans, areas[name], strict=True):
                self._span(span, area)
        return areas

    def finish(self) -> Figure:
        """The figure, which is as large as the drawing."""
        drawn = [*self.axes.patches, *self.axes.texts, *self.axes.lines]
        for artist in drawn:
            artist.set_clip_on(False)
        pixels = Bbox.union([artist.get_window_extent() for artist in drawn])
        corners = self.axes.transData.inverted().transform(pixels.get_points())
        self._show(Bbox([corners.min(axis=0), corners.max(axis=0)]).padded(0.15))
        return self.figure

    def _show(self, units: Bbox) -> None:
        self.figure.set_size_inches(units.transformed(Affine2D().scale(INCHES_PER_UNIT)).size)
        self.axes.set(xlim=(units.x0, units.x1), ylim=(units.y1, units.y0))

    def _fill(self, area: Area, color: Any, **style: Any) -> None:
        style = {"facecolor": color, "edgecolor": "white", "lw": 1.5, **style}
        self.axes.add_patch(Rectangle((area.x, area.y), area.width, area.height, **style))

    def _span(self, span: Span, area: Area) -> None:
        if span.idle:
            self._fill(area, "white", hatch="////", edgecolor=tint(span.color, 0.35), lw=0)
        else:
            self._fill(area, tint(span.color, 0.45))
        backing = {"facecolor": "white", "lw": 0, "pad": 1.5} if span.idle else None
        self.text(span.label, *area.at(0.5, 0.53), bbox=backing)


_ROUNDED = "round,pad=0,rounding_size=0.15"


def tint(color: str, strength: float) -> tuple[float, float, float]:
    """`color`, thinned with white: 0 is white and 1 is the colour itself."""
    red, green, blue = (1 - strength * (1 - part) for part in to_rgb(color))
    return red, green, blue


def _written(value: float | str, digits: int) -> str:
    if isinstance(value, str):
        return value
    if math.isnan(value):
        return "NaN"
    return f"{round(value, digits) + 0.0:g}".replace("-", "−")  # + 0.0 turns -0 into 0


def _colors(value: float | str, color: str, limit: float) -> tuple[Any, str]:
    """Of a cell and of its text."""
    if isinstance(value, str):
        return PAPER, INK
    if not math.isfinite(value):
        return RED, "white"
    if value == 0:
        return PAPER, FAINT
    return tint(color, 0.18 + 0.32 * min(abs(value) / limit, 1)), INK


def _ids_and_rows(table: Any) -> tuple[list[int], list[list[float | str]]]:
    ids = list(range(len(table)))
    if torch.is_tensor(table):
        table = table.detach().cpu()
        if table.is_sparse:
            ids, table = table._indices()[0].tolist(), table._values()
        table = table.tolist()
    return ids, [list(row) if isinstance(row, list | tuple) else [row] for row in table]
