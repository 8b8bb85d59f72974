"""Chapter 13: what a language model's table costs to train, and how to train only its new rows."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from sparsewise.course.drawing import Sheet
from sparsewise.course.plots import BLUE, COLORS, GREY, RED, subplots

_PARTS = "#332288", "#88CCEE", "#44AA99", "#DDCC77"  # not the course's palette, which stands for optimizers


def copies(tensors: Mapping[str, Tensor], words: Sequence[str], used: Sequence[int]) -> Figure:
    """Tensors of one shape side by side, with the rows that hold only zeros marked."""
    sheet = Sheet()
    for place, (name, tensor) in enumerate(tensors.items()):
        labels = [] if place else words
        area = sheet.grid(tensor, 4.3 * place, 0, name, labels=labels, highlight=used, cell_width=1.8)
        if idle := int((tensor == 0).all(dim=1).sum()):
            sheet.text(f"{idle} rows\nof zeros", area.bottom[0], area.height + 0.9, RED)
    return sheet.finish()


def old_and_new_rows(before: Tensor, afters: Mapping[str, Tensor], new_rows: Sequence[int]) -> Figure:
    """One table before a step, and after each way to take it. Old rows that changed are framed in red."""
    sheet, limit = Sheet(), before.abs().max().item()
    labels = ["new" if row in new_rows else "old" for row in range(len(before))]
    sheet.grid(before, 0, 0, "before", GREY, labels=labels, limit=limit, cell_width=1.8)
    for place, (name, after) in enumerate(afters.items(), 1):
        area = sheet.grid(after, 6 * place, 0, name, BLUE, labels=[], limit=limit, cell_width=1.8)
        moved = [
            row for row, label in enumerate(labels) if label == "old" and not after[row].equal(before[row])
        ]
        for row in moved:
            sheet.frame(area.row(row))
        verdict = f"{len(moved)} old rows\nchanged" if moved else "no old row\nchanged"
        sheet.text(verdict, area.bottom[0], area.height + 0.9, RED if moved else BLUE)
    return sheet.finish()


def side_by_side(results: Mapping[str, Mapping[str, float]], to_beat: float, title: str) -> Figure:
    table = pd.DataFrame(results).T
    figure, panels = subplots(1, len(table.columns), size=(7, 2.7), sharey=True)
    panels[0].bar_label(panels[0].barh("counting words", to_beat, color="#BBBBBB"), fmt="{:.1f}", padding=3)
    colors = [COLORS[name] for name in ("dense", "match_dense", "touched")]
    for axes, (measure, values) in zip(panels, table.items(), strict=True):
        axes.bar_label(axes.barh(table.index, values, color=colors), fmt="{:,.1f}", padding=3)
        axes.margins(x=0.5)
        axes.set(xlabel=measure)
        axes.grid(False)
    panels[0].set(xlim=(50, 90))  # from chance
    panels[0].invert_yaxis()
    figure.suptitle(title, size=11)
    return figure


def memory(dense: Mapping[str, float], sparse: Mapping[str, float], batch: int) -> Figure:
    """Each run's megabytes, part by part."""
    figure, axes = subplots(size=(6.4, 2.4))
    megabytes = pd.DataFrame({"Trainer": dense, "SparseTrainer": sparse}).T
    megabytes.plot.barh(ax=axes, stacked=True, color=_PARTS, width=0.7, legend=False)
    share = sum(sparse.values()) / sum(dense.values())
    axes.set(title=f"{batch:,} texts: the sparse run needs {share:.0%}", xlabel="memory (MB)")
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=len(dense))
    return figure
