"""The learned vectors, for use outside the notebook."""

from __future__ import annotations

import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .data import Graph
from .gatne import GATNE


@torch.no_grad()
def node_vectors(model: GATNE) -> Tensor:
    """Every node's unit vector on every edge type, on the CPU: `(types, nodes, dim)`."""
    n_nodes, n_types, _ = model.neighbours.shape
    vectors = torch.empty(n_types, n_nodes, model.base.embedding_dim)
    for first in range(0, n_nodes, 4096):
        nodes = torch.arange(first, min(first + 4096, n_nodes), device=model.key.device)
        for edge_type in range(n_types):
            vectors[edge_type, first : first + 4096] = model.embed(nodes, torch.full_like(nodes, edge_type))
    return vectors


def save_vectors(model: GATNE, graph: Graph, path: str | Path) -> None:
    """Write a file for `numpy.load`: `vectors[t, n]` belongs to `edge_types[t]` and `ids[n]`."""
    if model.neighbours.shape[:2] != (len(graph.nodes), len(graph.edge_types)):
        raise ValueError("This model was built for another graph. Train it again on this one.")
    if not model.context.weight.any():  # it starts at zero
        warnings.warn("This model is untrained, so the saved vectors are random numbers.", stacklevel=2)
    vectors, path = node_vectors(model).numpy(), Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.savez(file, ids=np.array(graph.nodes), edge_types=np.array(graph.edge_types), vectors=vectors)
