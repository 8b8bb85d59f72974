"""Chapter 12: how GATNE-T builds a vector, and how well it predicts links."""

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn import metrics
from torch import Tensor

from sparsewise.course.drawing import Sheet
from sparsewise.course.graph import GATNE, Graph
from sparsewise.course.graph.metrics import by_type, degree_by_type
from sparsewise.course.plots import COLORS, GREY, subplots

# Not the course's palette, in which each colour stands for an optimizer.
TYPE_COLORS = ("#44AA99", "#882255", "#999933", "#000000")


@torch.no_grad()
def mix(model: GATNE, network: Graph, node: int, averages: Tensor, attention: Tensor) -> Figure:
    """One node's way from its neighbours to its vector on type 0, for two types and three columns."""
    sheet, n_types = Sheet(), len(network.edge_types)
    sheet.text(_short(network.nodes[node], 50), 10, -2.2, weight="bold")
    mixed = sheet.grid(
        (attention * averages).sum(dim=0, keepdim=True)[:, :3], 7.3, 9.4, labels=[], cell_width=1.8
    )
    sheet.text("2. mix", mixed.x - 0.3, mixed.y + 0.5, ha="right")
    for kind, (name, color) in enumerate(zip(network.edge_types[:2], TYPE_COLORS, strict=False)):
        x = 11.0 * kind if n_types > 1 else 5.5
        rows = model.neighbours[node, kind].unique()[:3]
        names = [_short(network.nodes[row // n_types], 26) for row in rows.tolist()]
        around = sheet.box("\n".join([*names, "…"]), x, 0, color, width=9, height=3)
        sheet.text(f"neighbours, {_short(name, 20)}", x + 4.5, -0.2, color, va="bottom")
        average = sheet.grid(averages[kind, None, :3], x + 1.8, 5.4, "", color, labels=[], cell_width=1.8)
        sheet.arrow(around.bottom, average.top, "1. average\ntheir edge rows", color)
        sheet.arrow(average.bottom, mixed.at(0.3 + 0.4 * kind, 0), color=color)
        side, align = (-1, "right") if kind == 0 else (1, "left")
        sheet.text(f"attention {attention[kind].item():.2f}", 10 + side * 4.2, 8.2, color, ha=align)
    ids = torch.tensor([node], device=averages.device)
    vector = sheet.grid(model.embed(ids, torch.zeros_like(ids))[:, :3], 7.3, 13, labels=[], cell_width=1.8)
    base = sheet.grid(model.base(ids)[:, :3], 0, 13, "its base row", GREY, labels=[], cell_width=1.8)
    sheet.arrow(mixed.bottom, vector.top, "3. widen, add,\nand scale to length 1")
    sheet.arrow(base.right, vector.left, "+")
    sheet.text("its vector", vector.right[0] + 0.3, 13.5, ha="left", weight="bold")
    return sheet.finish()


def progress(history: dict[int, float], by_degree: float) -> Figure:
    figure, axes = subplots(size=(6.4, 2.8))
    best = max(history, key=history.__getitem__)
    axes.plot(list(history), list(history.values()), "o-", color=COLORS["sparsewise"], label="GATNE-T")
    axes.plot(best, history[best], "o", ms=13, fillstyle="none", color="black", label="weights kept")
    axes.axhline(by_degree, color=GREY, linestyle="--", label="degree alone")
    axes.axhline(50, color=GREY, linestyle=":", label="chance")
    axes.set(title="Does the model clear both bars?", xlabel="step", ylabel="validation ROC-AUC (%)")
    figure.legend(loc="outside right center")
    return figure


def curves(model: GATNE, network: Graph) -> Figure:
    """Both curves on the test pairs, for each of the four largest edge types."""
    layers = by_type(model, network.test)
    largest = sorted(layers, key=lambda kind: -len(layers[kind][0]))[: len(TYPE_COLORS)]
    baselines = degree_by_type(network, network.test)
    figure, (roc, pr) = subplots(1, 2, size=(7, 3.8))
    for kind, color in zip(sorted(largest), TYPE_COLORS, strict=False):
        layer = layers[kind]
        name = repr(_short(network.edge_types[kind], 24))
        for (labels, values), dashes, label in (
            (layer, "-", name),
            (baselines[kind], "--", f"{name}, by degree"),
        ):
            false_rate, true_rate, _ = metrics.roc_curve(labels, values)
            precision, recall, _ = metrics.precision_recall_curve(labels, values)
            roc.plot(false_rate, true_rate, dashes, color=color, label=label)
            pr.plot(recall[:-1], precision[:-1], dashes, color=color)
    roc.set(title="ROC", xlabel="share of non-edges accepted", ylabel="share of edges accepted")
    pr.set(title="Precision against recall", xlabel="recall", ylabel="precision", ylim=(0, 1.05))
    for text in figure.legend(loc="outside lower center", ncols=2).get_texts():
        text.set_parse_math(False)  # the names are the reader's, and may hold a $
    return figure


def cut(
    cosines: np.ndarray, is_edge: np.ndarray, threshold: float, precision: float, recall: float
) -> Figure:
    figure, axes = subplots(size=(6.4, 2.8))
    for label, chosen, color in ("non-edges", ~is_edge, "#999999"), ("edges", is_edge, TYPE_COLORS[0]):
        axes.hist(
            cosines[chosen], bins=50, range=(min(cosines.min(), 0), 1), alpha=0.7, color=color, label=label
        )
    axes.axvline(threshold, color="black", label="threshold")
    title = (
        f"precision {precision:.1%}, recall {recall:.1%}" if recall or precision else "no edge is accepted"
    )
    axes.set(title=title, xlabel="cosine", ylabel="validation pairs")
    figure.legend(loc="outside right center")
    return figure


def _short(name: str, letters: int) -> str:
    return name if len(name) <= letters else name[: letters - 1] + "…"
