"""Reads the autograd graph of a loss: what reads each parameter, and how."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor

Node = Any  # torch.autograd.graph.Node, with the private fields that each kind has

COPIES = {"ToCopy", "Clone"}
LOOKUPS = {"Embedding", "EmbeddingBag"}
INDEXING = {"Index", "IndexSelect", "Slice", "Select", "Gather", "Split", "SplitWithSizes"}


def operation(node: Node) -> str:
    return re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])


def gives_sparse(node: Node) -> bool:
    ours = "Lookup" in operation(node)
    return ours or getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False)


def is_lookup(node: Node) -> bool:
    return gives_sparse(node) or operation(node) in LOOKUPS


def nodes_from(*roots: Any) -> set[Node]:
    """All that lies behind these losses or nodes."""
    seen: set[Node] = set()
    waiting = [getattr(root, "grad_fn", root) for root in roots]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def behind_sparse_lookups(nodes: Iterable[Node]) -> set[Tensor]:
    """The tables that are looked up with a sparse gradient, or the leaves that they were computed from."""
    tables = [node.next_functions[0][0] for node in nodes if gives_sparse(node)]
    return {node.variable for node in nodes_from(*tables) if hasattr(node, "variable")}


def readers(nodes: Iterable[Node]) -> dict[Tensor, list[Node]]:
    """For each leaf, the nodes that take it as an input."""
    found = defaultdict(list)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if hasattr(earlier, "variable"):
                found[earlier.variable].append(node)
    return found


def is_log_of_sigmoid(node: Node) -> bool:
    """Also through a cast, and through `1 - sigmoid(x)`. An added epsilon or a clamp makes it safe."""
    if operation(node) != "Log":
        return False
    node = node.next_functions[0][0]
    while node is not None and operation(node) in ("ToCopy", "Rsub", "View", "Squeeze"):
        node = node.next_functions[0][0]
    return node is not None and operation(node) == "Sigmoid"
