"""Find the two sides of a graph such as users and items, whose edges all cross from one to the other."""

from __future__ import annotations

import torch
from scipy.sparse import coo_array, csgraph
from torch import Tensor

MAX_STRAY_SHARE = 0.05


def find_sides(ends: Tensor, n_nodes: int) -> Tensor | None:
    """1 or -1 for each node of these `(node, node)` rows and 0 for the rest, or None if there are no sides.

    >>> find_sides(torch.tensor([[0, 1], [1, 2], [3, 2]]), 5)
    tensor([ 1, -1,  1, -1,  0])
    >>> find_sides(torch.tensor([[0, 1], [1, 2], [2, 0]]), 3)
    """
    ends = ends[ends[:, 0] != ends[:, 1]]
    if not len(ends):
        return None
    first, second = (column.bincount(minlength=n_nodes) for column in ends.T)
    is_member = first + second > 0
    is_first = _colouring(ends, n_nodes)
    if is_first is None:  # a few stray edges must not hide the sides that the columns show
        is_first = first > second
        if (is_first[ends[:, 0]] == is_first[ends[:, 1]]).float().mean() > MAX_STRAY_SHARE:
            return None
    return torch.where(is_first == is_first[ends.min()], 1, -1) * is_member


def _colouring(ends: Tensor, n_nodes: int) -> Tensor | None:
    """Give each node a twin, and link it to its neighbours' twins. Only an odd cycle leads it to its own."""
    sources, twins = torch.cat([ends, ends.flip(1)]).int().T.numpy()
    links = coo_array((sources >= 0, (sources, twins + n_nodes)), shape=(2 * n_nodes, 2 * n_nodes))
    own, twin = torch.from_numpy(csgraph.connected_components(links, directed=False)[1]).long().view(2, -1)
    if (own == twin).any():
        return None
    # Pieces that are not linked to each other take their sides from the order of the columns.
    votes = own[ends[:, 0]].bincount(minlength=2 * n_nodes)
    return (votes[own] > votes[twin]) | ((votes[own] == votes[twin]) & (own < twin))
