"""Turn one list of edges into training, validation and test parts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .data import Graph, GraphError, assemble, distinct_edges, edge_keys, edges_of
from .sides import find_sides

# One edge in 20 is for validation and one in 10 for the test, as in the GATNE paper.
ONE_IN_VALID, ONE_IN_TEST = 20, 10


def split_edges(
    nodes: Sequence[str], edge_types: Sequence[str], edges: Tensor, seed: int = 0, notes: Sequence[str] = ()
) -> Graph:
    """Hold out 5% and 10% of each type's `(type, node, node)` edges, each beside as many non-edges.

    Where a type has two sides, its non-edges cross them as its edges do. Any model can reject two users.
    """
    notes = list(notes)
    sides = [find_sides(edges[edges[:, 0] == t, 1:], len(nodes)) for t in range(len(edge_types))]
    # Repeats go first: otherwise a held-out edge could stay in training, written backwards.
    edges = distinct_edges(edges, len(nodes), notes)
    sizes = edges[:, 0].bincount(minlength=1).tolist()
    if max(sizes) < ONE_IN_VALID:
        raise GraphError(
            f"too few edges to hold any out: the commonest edge type has {max(sizes)} distinct edges, "
            f"and at least {ONE_IN_VALID} are needed."
        )
    generator = torch.Generator().manual_seed(seed)
    train, valid, test = [], [], []
    for name, side, layer in zip(edge_types, sides, edges.split(sizes), strict=False):
        layer = layer[torch.randperm(len(layer), generator=generator)]
        n_valid = len(layer) // ONE_IN_VALID
        n_held = n_valid + len(layer) // ONE_IN_TEST
        true = F.pad(layer[:n_held], (0, 1), value=1)
        false = F.pad(_non_edges(layer, n_held, len(nodes), generator, side), (0, 1), value=0)
        if side is not None and n_held:
            notes.append(
                f"type {name!r} links two sides, of {int((side > 0).sum()):,} and {int((side < 0).sum()):,} "
                "nodes, so its non-edges are drawn across them"
            )
        n_false_valid = len(false) * n_valid // max(n_held, 1)
        train.append(layer[n_held:])
        valid += [true[:n_valid], false[:n_false_valid]]
        test += [true[n_valid:], false[n_false_valid:]]
    return assemble(nodes, edge_types, torch.cat(train), torch.cat(valid), torch.cat(test), notes)


def _non_edges(
    layer: Tensor, count: int, n_nodes: int, generator: torch.Generator, side: Tensor | None
) -> Tensor:
    """Distinct unlinked pairs of one edge type's nodes: `count` of them, or all there are."""
    taken = edge_keys(layer, n_nodes)
    if side is None:
        left = right = layer[:, 1:].unique()
        count = min(count, len(left) * (len(left) - 1) // 2 - len(layer))
    else:
        left, right = (side > 0).nonzero().flatten(), (side < 0).nonzero().flatten()
        count = min(count, len(left) * len(right) - int((side[layer[:, 1:]].prod(dim=1) < 0).sum()))
    found = taken[:0]
    while len(found) < count:
        # One range for both ends, which each side's size divides.
        drawn = torch.randint(math.lcm(len(left), len(right)), (len(layer), 2), generator=generator)
        ends = torch.stack([left[drawn[:, 0] % len(left)], right[drawn[:, 1] % len(right)]], dim=1)
        keys = edge_keys(torch.cat([layer[:, :1], ends], dim=1), n_nodes)[ends[:, 0] != ends[:, 1]]
        found = torch.cat([found, keys[~torch.isin(keys, taken)]]).unique()
    return edges_of(found[torch.randperm(len(found), generator=generator)[:count]], n_nodes)
