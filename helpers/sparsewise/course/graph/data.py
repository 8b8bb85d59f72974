"""A graph with several edge types, split for link prediction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .sides import find_sides

FEW_TEST_EDGES = 100


class GraphError(ValueError):
    """The graph cannot be used as it is. The message says where, why and what to do."""


@dataclass(frozen=True)
class Graph:
    """Nodes and edge types are numbered by their place in `nodes` and `edge_types`. Edges have no direction.

    `train` has one row `(type, node, node)` for each edge. `valid` and `test` have a fourth column:
    1 for an edge, 0 for a pair that is not one. A node without a training edge can have no vector, so it is
    in `left_out_nodes` and in no pair. `unseen_nodes` are those of them that the test named. `notes` list
    whatever was left out or assumed. `columns` and `first_edges` say how a file was understood.
    """

    nodes: list[str]
    edge_types: list[str]
    train: Tensor
    valid: Tensor
    test: Tensor
    unseen_nodes: list[str]
    notes: list[str]
    left_out_nodes: list[str] = field(default_factory=list)
    columns: str = ""
    first_edges: list[str] = field(default_factory=list)
    example_node: int = 0  # one to make suggestions for: the first in the file, which is often a user

    def candidates(self, node: int, edge_type: int) -> Tensor:
        """The nodes that `node` could be newly linked to. Where a type has two sides, those on the other."""
        ends = self.train[self.train[:, 0] == edge_type, 1:]
        sides = find_sides(ends, len(self.nodes))
        is_open = torch.ones(len(self.nodes), dtype=torch.bool)
        if sides is not None and sides[node] != 0:
            is_open = sides == -sides[node]
        is_open[ends[(ends == node).any(dim=1)].flatten()] = False
        is_open[node] = False
        return is_open.nonzero().flatten()

    def strict_test(self) -> Tensor:
        """`test` without the pairs that are training edges too, and without types left with one label."""
        n_nodes = len(self.nodes)
        pairs = self.test[~torch.isin(edge_keys(self.test, n_nodes), edge_keys(self.train, n_nodes))]
        return pairs[_has_both_labels(pairs, len(self.edge_types))[pairs[:, 0]]]

    def __repr__(self) -> str:
        counts = self.train[:, 0].bincount(minlength=len(self.edge_types)).tolist()
        lines = [f"{len(self.nodes):,} nodes and {len(self.train):,} training edges"]
        lines += [f"  type {name!r}: {count:,}" for name, count in zip(self.edge_types, counts, strict=True)]
        lines.append(f"{len(self.valid):,} validation pairs and {len(self.test):,} test pairs")
        if self.left_out_nodes:
            lines.append(
                f"{len(self.left_out_nodes):,} more nodes have no training edge, and get no vector "
                f"({len(self.unseen_nodes):,} test nodes are unseen in training)"
            )
        if self.first_edges:
            lines.append(f'With columns="{self.columns}", the first edges are:')
            lines += [f"  {edge}" for edge in self.first_edges]
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])


def edge_keys(edges: Tensor, n_nodes: int) -> Tensor:
    """One integer for each `(type, node, node)` row, the same in both directions."""
    low, high = edges[:, 1:3].aminmax(dim=1)
    return (edges[:, 0] * n_nodes + low) * n_nodes + high


def edges_of(keys: Tensor, n_nodes: int) -> Tensor:
    """The inverse of `edge_keys`, with the lower node first."""
    return torch.stack([keys // n_nodes**2, keys // n_nodes % n_nodes, keys % n_nodes], dim=1)


def distinct_edges(edges: Tensor, n_nodes: int, notes: list[str]) -> Tensor:
    """Sorted edges without loops or repeats, so that the order of a file's lines does not matter."""
    loop = edges[:, 1] == edges[:, 2]
    distinct = edges_of(edge_keys(edges[~loop], n_nodes).unique(), n_nodes)
    if loops := int(loop.sum()):
        notes.append(f"left out {loops:,} edges from a node to itself")
    if repeats := len(edges) - loops - len(distinct):
        notes.append(f"left out {repeats:,} edges that repeat another, in either direction")
    return distinct


def assemble(
    nodes: Sequence[str],
    edge_types: Sequence[str],
    train: Tensor,
    valid: Tensor,
    test: Tensor,
    notes: Sequence[str] = (),
) -> Graph:
    """Keep the nodes that have a training edge, and the held-out pairs that can be scored with them."""
    notes = list(notes)
    train = distinct_edges(train, len(nodes), notes)
    seen = train[:, 1:].flatten().bincount(minlength=len(nodes)) > 0
    in_test = test[:, 1:3].unique()
    unseen = [nodes[node] for node in in_test[~seen[in_test]].tolist()]
    parts, train_keys = [train], edge_keys(train, len(nodes))
    for name, pairs in ("validation", valid), ("test", test):
        pairs = _scorable(pairs, seen, edge_types, name, notes)
        positives = edge_keys(pairs[pairs[:, 3] == 1], len(nodes))
        if leaked := int(torch.isin(positives, train_keys).sum()):
            notes.append(f"{leaked:,} of the {len(positives):,} {name} edges are training edges too; kept")
        parts.append(pairs)
    notes += _doubts(train, parts[2], edge_types, len(nodes))
    new_number = seen.cumsum(0) - 1
    for part in parts:
        part[:, 1:3] = new_number[part[:, 1:3]]
    kept = [nodes[node] for node in seen.nonzero().flatten().tolist()]
    left_out = [nodes[node] for node in (~seen).nonzero().flatten().tolist()]
    return Graph(kept, list(edge_types), parts[0], parts[1], parts[2], unseen, notes, left_out)


def _doubts(train: Tensor, test: Tensor, edge_types: Sequence[str], n_nodes: int) -> list[str]:
    """What would make a type's test score mislead."""
    notes = []
    for edge_type in test[:, 0].unique().tolist():
        name, pairs = edge_types[edge_type], test[test[:, 0] == edge_type]
        true, false = (pairs[pairs[:, 3] == label, 1:3] for label in (1, 0))
        if len(true) < FEW_TEST_EDGES:
            notes.append(f"the test of type {name!r} is tiny, {len(true)} edges, so chance sways its score")
        sides = find_sides(torch.cat([train[train[:, 0] == edge_type, 1:], true]), n_nodes)
        if sides is not None and (within := int((sides[false].prod(dim=1) > 0).sum())):
            notes.append(
                f"type {name!r} has two sides, and {within:,} of its {len(false):,} test non-edges lie within "
                "one. They are easy to reject, which inflates the score"
            )
    return notes


def _has_both_labels(pairs: Tensor, n_types: int) -> Tensor:
    return ((pairs[:, 0] * 2 + pairs[:, 3]).bincount(minlength=2 * n_types).view(-1, 2) > 0).all(dim=1)


def _scorable(pairs: Tensor, seen: Tensor, edge_types: Sequence[str], name: str, notes: list[str]) -> Tensor:
    known = seen[pairs[:, 1:3]].all(dim=1)
    if unknown := int((~known).sum()):
        notes.append(f"left out {unknown:,} of {len(pairs):,} {name} pairs: a node has no training edge")
    pairs = pairs[known]
    has_both = _has_both_labels(pairs, len(edge_types))
    if not has_both.any():
        raise GraphError(
            f"nothing to score: no edge type has both a {name} edge and a non-edge between nodes that have "
            f"training edges ({unknown:,} of {len(known):,} pairs name another node). Use a larger graph, "
            "leave some pairs unlinked, give both labels, and spell each id the same way throughout."
        )
    for edge_type in (~has_both).nonzero().flatten().tolist():
        notes.append(f"type {edge_types[edge_type]!r} has no {name} score: it lacks edges or non-edges")
    return pairs[has_both[pairs[:, 0]]]
