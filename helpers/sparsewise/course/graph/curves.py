"""ROC and precision-recall curves of a link predictor."""

from __future__ import annotations

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from sklearn import metrics

from .data import Graph
from .gatne import GATNE
from .metrics import by_type, degree_by_type, score

# Not the course's palette, in which each colour stands for an optimizer.
_STYLES = [(colour, dashes) for dashes in ("-", "--") for colour in ("#44AA99", "#882255", "#999933", "k")]


def plot_curves(model: GATNE, graph: Graph) -> Figure:
    """Both curves on the test pairs, for each of the eight largest edge types. Faint ones are by degree."""
    layers = sorted(by_type(model, graph.test).items(), key=lambda item: -len(item[1][0]))
    baselines = degree_by_type(graph, graph.test)
    figure, (roc, pr) = plt.subplots(1, 2, figsize=(8, 3.6))
    for (edge_type, layer), (colour, dashes) in zip(layers, _STYLES, strict=False):
        ours, by_degree = score(*layer), score(*baselines[edge_type])
        name = repr(graph.edge_types[edge_type][:24])
        for labels, values in baselines[edge_type], layer:
            look = {"color": colour, "alpha": 1 if values is layer[1] else 0.3}
            false_rate, true_rate, _ = metrics.roc_curve(labels, values)
            precision, recall, _ = metrics.precision_recall_curve(labels, values)
            roc.plot(false_rate, true_rate, dashes, **look)
            pr.plot(recall, precision, dashes, **look)
        roc.lines[-1].set_label(f"{name}: {ours.roc_auc:.1f} ({by_degree.roc_auc:.1f})")
        pr.lines[-1].set_label(f"{name}: {ours.pr_auc:.1f} ({by_degree.pr_auc:.1f})")
    roc.set(title="ROC", xlabel="share of non-edges accepted", ylabel="share of edges found")
    pr.set(
        title="Precision and recall", xlabel="share of edges found", ylabel="share of accepted that are edges"
    )
    pr.set_ylim(-0.05, 1.05)  # leaves room for the legend
    for axes, place in (roc, "lower right"), (pr, "lower left"):
        for text in axes.legend(title="area in % (degree alone, drawn faint)", loc=place).get_texts():
            text.set_parse_math(False)  # the names are the reader's, and may hold a $
    return figure
