"""Score held-out pairs by cosine similarity, with the metrics of the GATNE paper's code."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from sklearn import metrics
from torch import Tensor

from .data import Graph
from .gatne import GATNE


class Scores(NamedTuple):
    """Percentages, as the literature reports them."""

    roc_auc: float
    pr_auc: float
    f1: float

    def __repr__(self) -> str:
        return f"ROC-AUC {self.roc_auc:.2f}, PR-AUC {self.pr_auc:.2f}, F1 {self.f1:.2f}"


@torch.no_grad()
def similarities(model: GATNE, pairs: Tensor) -> np.ndarray:
    """The cosine of each `(type, node, node, ...)` row's two vectors on that edge type."""
    cosines = []
    for chunk in pairs.to(model.key.device).split(4096):
        types, left, right = chunk[:, :3].unbind(dim=1)
        cosines.append(torch.linalg.vecdot(model.embed(left, types), model.embed(right, types)))
    return torch.cat(cosines).float().cpu().numpy()


def by_type(model: GATNE, pairs: Tensor) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Labels and cosines for each edge type in `pairs`."""
    return _grouped(similarities(model, pairs), pairs)


def degree_by_type(graph: Graph, pairs: Tensor) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Labels and, in place of cosines, the product of the two nodes' training degrees on that edge type."""
    n_types = len(graph.edge_types)
    slots = graph.train[:, 1:] * n_types + graph.train[:, :1]
    degree = slots.flatten().bincount(minlength=len(graph.nodes) * n_types)
    return _grouped(degree[pairs[:, 1:3] * n_types + pairs[:, :1]].prod(dim=1).numpy(), pairs)


def _grouped(values: np.ndarray, pairs: Tensor) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    types, labels = pairs[:, 0].numpy(), pairs[:, 3].numpy()
    return {int(kind): (labels[types == kind], values[types == kind]) for kind in np.unique(types)}


def score(labels: np.ndarray, cosines: np.ndarray) -> Scores:
    """F1 takes the number k of true edges as known, and predicts the k highest cosines and their ties.

    >>> score(np.array([1, 0, 1, 0]), np.array([0.9, 0.8, 0.7, 0.1]))
    ROC-AUC 75.00, PR-AUC 79.17, F1 50.00
    """
    precision, recall, _ = metrics.precision_recall_curve(labels, cosines)
    threshold = np.sort(cosines)[-labels.sum()]
    return Scores(
        100 * float(metrics.roc_auc_score(labels, cosines)),
        100 * float(metrics.auc(recall, precision)),
        100 * float(metrics.f1_score(labels, cosines >= threshold)),
    )


def evaluate(model: GATNE, pairs: Tensor) -> Scores:
    """Each metric on `graph.valid` or `graph.test`, averaged over the edge types."""
    return _mean_scores(by_type(model, pairs))


def degree_baseline(graph: Graph, pairs: Tensor) -> Scores:
    """What `evaluate` gives with no model at all, if a pair is likelier the more edges its nodes have."""
    return _mean_scores(degree_by_type(graph, pairs))


def _mean_scores(layers: dict[int, tuple[np.ndarray, np.ndarray]]) -> Scores:
    return Scores(*np.mean([score(*layer) for layer in layers.values()], axis=0).tolist())


def verdict(model: Scores, degrees: Scores, pairs: Tensor) -> str:
    """Whether the model's ROC-AUC on `pairs` clears both bars. Chance is the lowest, and luck moves it."""
    types = pairs[:, 0].unique()
    edges, non_edges = (pairs[pairs[:, 3] == label, 0].bincount()[types] for label in (1, 0))
    variances = (edges + non_edges + 1) / (12 * edges * non_edges)  # of a guesser's share of wins, by type
    luck = 2 * 100 * float(variances.sum().sqrt()) / len(types)
    if model.roc_auc <= 50 + luck:
        return f"The model is no better than guessing, which gives 50 ± {luck:.1f} on so many pairs."
    if model.roc_auc <= degrees.roc_auc:
        return "The model beats chance but not the degrees, which need no training."
    return "The model beats both chance and the degrees."
