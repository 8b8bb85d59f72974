"""Chapter 01: a lookup, the forms of its gradient, and when the sparse one pays."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from sparsewise.course.drawing import Sheet
from sparsewise.course.plots import BLUE, COLORS, GREY, ORANGE, subplots
from sparsewise.diagnosis.comparison import Comparison


def lookup(weight: Tensor, ids: Tensor, looked_up: Tensor) -> Figure:
    sheet, limit = Sheet(), weight.abs().max().item()
    table = sheet.grid(weight, 0, 0, "the table", highlight=ids.tolist(), limit=limit)
    top = (len(weight) - len(ids)) / 2
    labels = [f"id {id_}" for id_ in ids.tolist()]
    rows = sheet.grid(looked_up, 10, top, f"table({ids.tolist()})", labels=labels, limit=limit)
    for place, id_ in enumerate(ids.tolist()):
        sheet.arrow(table.row(id_).right, rows.row(place).left)
    return sheet.finish()


def three_forms(sparse: Tensor, coalesced: Tensor, dense: Tensor) -> Figure:
    sheet, limit = Sheet(), dense.abs().max().item()
    ids, distinct = sparse._indices()[0].tolist(), coalesced.indices()[0].tolist()
    first = sheet.grid(sparse, 0, 0, "sparse:\none row per lookup", ORANGE, limit=limit)
    second = sheet.grid(coalesced, 7.5, 0, "coalesced:\none row per id", BLUE, limit=limit)
    third = sheet.grid(dense, 15, 0, "dense:\nevery row", GREY, limit=limit)
    for place, id_ in enumerate(ids):
        sheet.arrow(first.row(place).right, second.row(distinct.index(id_)).left)
    for place, id_ in enumerate(distinct):
        sheet.arrow(second.row(place).right, third.row(id_).left)
    return sheet.finish()


def time_by_size(sizes: Sequence[int], ms: Mapping[str, Sequence[float]], device: torch.device) -> Figure:
    figure, axes = subplots()
    for name, times in ms.items():
        axes.loglog(sizes, times, "o-", color=COLORS[name], label=name)
    axes.set(
        title=f"A step of 1,024 ids on {device}", xlabel="rows in the table", ylabel="time per step (ms)"
    )
    axes.legend(loc="upper left")
    return figure


def comparison(result: Comparison) -> Figure:
    """A choice that was only estimated has no bar for its time or its distance."""
    figure, panels = subplots(1, 3, size=(7.2, 2.8), sharey=True)
    families = {"dense": "dense", "match_dense": "match_dense", "lazy": "sparsewise"}
    colors = [COLORS[families[name.partition(",")[0]]] for name in result]
    columns: dict[str, list[float | None]] = {
        "time per step (ms)": [trial.step_ms for trial in result.values()],
        "memory (MB)": [trial.memory / 1e6 for trial in result.values()],
        "distance from dense (%)": [trial.distance and 100 * trial.distance for trial in result.values()],
    }
    for axes, (label, values) in zip(panels, columns.items(), strict=True):
        bars = axes.barh(list(result), [value or 0 for value in values], color=colors)
        axes.bar_label(bars, ["not run" if value is None else f"{value:,.1f}" for value in values], padding=3)
        axes.set(xlabel=label)
        axes.margins(x=0.35)
        axes.grid(False, axis="y")
    panels[0].invert_yaxis()
    panels[0].get_yticklabels()[list(result).index(result.best)].set_weight("bold")
    figure.suptitle(f"Shorter is better. The verdict is {result.best}.", size=11)
    return figure


def gradient_sizes(gradient: Tensor) -> Figure:
    forms = {"coalesced": gradient.coalesce(), "sparse": gradient}
    sizes = [form._values().nbytes + form._indices().nbytes for form in forms.values()]
    sizes.append(gradient.numel() * gradient.itemsize)
    rows = [form._nnz() for form in forms.values()] + [len(gradient)]
    figure, axes = subplots(size=(6.4, 2.2))
    bars = axes.barh([*forms, "dense"], [size / 1e6 for size in sizes], color=[BLUE, ORANGE, GREY])
    axes.bar_label(bars, [f"{count:,} rows" for count in rows], padding=4)
    axes.margins(x=0.25)
    axes.set(title=f"The gradient of {gradient._nnz():,} lookups", xlabel="size (MB)")
    return figure
