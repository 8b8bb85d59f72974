"""Chapter 09: what dense, lazy and matched optimizers do to a row that is seldom in the batch."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from sparsewise.course.drawing import Sheet
from sparsewise.course.plots import BLUE, COLORS, GREEN, GREY, subplots

_COLORS = {"dense": GREY, "lazy": BLUE, "match_dense": GREEN}
_CELL = 1.8


def _moves(path: Tensor, first_step: int, count: int) -> list[float]:
    return path.diff()[first_step - 2 :][:count].tolist()


def coasting(paths: Mapping[str, Tensor], seen_at: int) -> Figure:
    sheet, steps = Sheet(), range(seen_at - 1, seen_at + 6)
    for place, step in enumerate(steps):
        sheet.text(f"{step:,}", _CELL * (place + 0.5), -0.5, GREY, size=9)
    sheet.text("step", -0.2, -0.5, GREY, ha="right")
    sheet.grid([[int(step == seen_at) for step in steps]], 0, 0, labels=["gradient"], cell_width=_CELL)
    for place, (name, path) in enumerate(paths.items()):
        y, moves = 2.6 + 1.6 * place, _moves(path, steps[0], len(steps))
        lane = sheet.grid([moves], 0, y, color=COLORS[name], labels=[name], digits=1, cell_width=_CELL)
        sheet.text(f"… {path[-1]:.1f} in all", lane.right[0] + 0.2, y + 0.5, ha="left")
    sheet.arrow((1.5 * _CELL, 1), (1.5 * _CELL, 2.6))
    for place in range(1, len(steps) - 1):
        x = _CELL * (place + 0.5)
        sheet.arrow((x + 0.2, 2.6), (x + _CELL - 0.2, 2.6), bend=-0.5)
    sheet.text("m shrinks by 0.9 a step, and the row coasts", 4.6 * _CELL, 1.65, GREY, size=10)
    sheet.text("the row's move at each step (× lr)", 3.5 * _CELL, 5.9, GREY)
    return sheet.finish()


def catching_up(dense_path: Tensor, seen_at: int, asleep: int) -> Figure:
    sheet, moves = Sheet(), _moves(dense_path, seen_at, 1 + asleep)
    style: dict[str, Any] = {"digits": 1, "cell_width": 2.1, "limit": sum(moves)}
    dense = sheet.grid([moves], 0, 0, "the row's move at each step (× lr)", GREY, labels=["dense"], **style)
    sleeping = [[moves[0], *["asleep"] * asleep]]
    matched = sheet.grid(sleeping, 0, 3, color=GREEN, labels=["match_dense"], **style)
    total = sheet.grid([[sum(moves[1:])]], matched.width + 0.3, 3, color=GREEN, labels=[], **style)
    for place in range(1, len(moves)):
        sheet.arrow(dense.at((place + 0.5) / len(moves), 1), total.at(place / len(moves), 0), color=GREEN)
    sheet.text("in the batch", 1.05, 4.6, GREY)
    sheet.text("next read:\none jump", total.bottom[0], 4.9, GREEN)
    return sheet.finish()


def paths(travelled: Mapping[str, Tensor], seen_at: Sequence[int]) -> Figure:
    figure, axes = subplots()
    for name, path in travelled.items():
        wide = {"linewidth": 5, "alpha": 0.5} if name == "dense" else {}
        axes.plot(range(1, len(path) + 1), path, color=_COLORS[name], label=name, **wide)
    axes.plot(seen_at, [0] * len(seen_at), "k^", markersize=5, label="in the batch")
    title = (
        f"A rare row under AdamW: lazy goes {travelled['lazy'][-1] / travelled['dense'][-1]:.0%} of the way"
    )
    axes.set(title=title, xlabel="step", ylabel="distance travelled (× lr)")
    axes.legend(loc="upper left")
    return figure


def scores(results: Mapping[str, Tensor], rates: Mapping[str, float], baseline: float) -> Figure:
    figure, axes = subplots(size=(6.4, 2.4))
    axes.plot(baseline, len(results), "|", color="black", markersize=18)
    for row, (name, each) in enumerate(results.items()):
        axes.plot(each, [row] * len(each), "o", color=_COLORS[name], alpha=0.6)
        axes.plot(each.mean(), row, "|", color="black", markersize=18)
    axes.set_yticks(
        range(len(results) + 1), [*(f"{name}, lr {rates[name]}" for name in results), "popular films"]
    )
    axes.set(title="One dot for each seed, and the mean", xlabel="held-out Recall@20")
    axes.set_ylim(len(results) + 0.5, -0.5)
    return figure
