"""Holding edges out, and the packaged graph."""

import pytest
import torch
from torch.nn import functional as F

from sparsewise.course import graph
from sparsewise.course.graph.data import assemble
from sparsewise.course.graph.split import split_edges

NAMES = [str(number) for number in range(60)]


def undirected(rows):
    return [(row[0], *sorted(row[1:3])) for row in rows.tolist()]


@pytest.fixture(scope="module")
def edges():
    """With loops, repeats and both directions."""
    drawn = torch.randint(60, (1500, 3), generator=torch.Generator().manual_seed(0))
    drawn[:, 0] %= 2
    return drawn


def test_the_parts_are_disjoint_and_hold_every_edge_and_no_false_non_edge(edges):
    network = split_edges(NAMES, ["a", "b"], edges)
    held = torch.cat([network.valid, network.test])
    true, false = (undirected(held[held[:, 3] == label]) for label in (1, 0))
    expected = {edge for edge in undirected(edges) if edge[1] != edge[2]}
    assert sorted(undirected(network.train) + true) == sorted(expected)
    assert len(set(false)) == len(false) and not set(false) & expected
    assert all(a != b for _, a, b in false)
    for edge_type in range(2):
        total = sum(edge[0] == edge_type for edge in expected)
        for part, one_in in (network.valid, 20), (network.test, 10):
            assert part[part[:, 0] == edge_type, 3].bincount().tolist() == [total // one_in] * 2


def test_the_seed_decides_the_split_and_the_order_of_edges_does_not(edges):
    first, flipped = (split_edges(NAMES, ["a", "b"], e, seed=3) for e in (edges, edges.flip(0)[:, [0, 2, 1]]))
    assert torch.equal(first.test, flipped.test) and torch.equal(first.train, flipped.train)
    assert not torch.equal(first.test, split_edges(NAMES, ["a", "b"], edges, seed=4).test)


def test_a_rare_type_is_trained_on_but_not_scored(edges):
    network = split_edges(NAMES, ["a", "b", "rare"], torch.cat([edges, torch.tensor([[2, 0, 1]])]))
    assert [2, 0, 1] in network.train.tolist() and 2 not in network.test[:, 0]
    assert "type 'rare' has no test score: it lacks edges or non-edges" in network.notes


def test_leaves_that_lose_their_only_edge_are_reported_unseen():
    ring = [[0, node, (node + hop) % 30] for node in range(30) for hop in (1, 2, 3, 4)]
    network = split_edges(NAMES, ["a"], torch.tensor(ring + [[0, node, node + 30] for node in range(30)]))
    assert network.unseen_nodes and not set(network.unseen_nodes) & set(network.nodes)
    assert network.train[:, 1:].unique().tolist() == list(range(len(network.nodes)))


def shop(seed):
    """Type 0 links users 0-19 to items 20-59. Type 1 links users to each other."""
    drawn = torch.randint(40, (400, 2), generator=torch.Generator().manual_seed(seed))
    return torch.cat(
        [
            F.pad(torch.stack([drawn[:, 0] % 20, drawn[:, 1] + 20], 1), (1, 0)),
            F.pad(drawn[:99] % 20, (1, 0), value=1),
        ]
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", ["columns", "either direction", "stray edges", "two shops"])
def test_non_edges_cross_the_sides_that_edges_cross(form, seed):
    edges = shop(seed)
    if form == "either direction":
        edges[::2] = edges[::2][:, [0, 2, 1]]
    if form == "stray edges":
        edges = torch.cat([edges, torch.tensor([[0, 1, 2], [0, 30, 31]])])
    if form == "two shops":
        edges = edges[(edges[:, 0] == 1) | (edges[:, 1] % 2 == (edges[:, 2] < 40))]
    network = split_edges(NAMES, ["buys", "knows"], edges, seed)
    held = torch.cat([network.valid, network.test])
    false = [
        (t, int(network.nodes[a]), int(network.nodes[b])) for t, a, b, _ in held[held[:, 3] == 0].tolist()
    ]
    assert {(t, a < 20, b < 20) for t, a, b in false} == {(0, True, False), (1, True, True)}
    assert not set(false) & set(undirected(edges))
    assert [note[:27] for note in network.notes if "sides" in note] == ["type 'buys' links two sides"]


def test_a_two_sided_graph_with_every_edge_has_nothing_to_score():
    complete = torch.tensor([[0, user, item] for user in range(8) for item in range(8, 16)])
    with pytest.raises(graph.GraphError, match="leave some pairs unlinked"):
        split_edges(NAMES, ["a"], complete)


def test_a_tiny_test_is_pointed_out():
    assert (
        "the test of type 'a' is tiny, 6 edges, so chance sways its score"
        in split_edges(
            NAMES, ["a"], torch.tensor([[0, n, (n + hop) % 30] for n in range(30) for hop in (1, 2)])
        ).notes
    )
    assert not any("tiny" in note for note in graph.movie_graph().notes)


def test_the_strict_test_has_no_training_edge_in_either_direction():
    train = torch.tensor([[0, 0, 1], [0, 2, 3], [1, 0, 1]])
    test = torch.tensor([[0, 1, 0, 1], [0, 1, 2, 1], [0, 0, 3, 0], [1, 0, 1, 1], [1, 0, 3, 0]])
    network = assemble(NAMES[:4], ["a", "b"], train, test.clone(), test)
    assert network.strict_test().tolist() == [[0, 1, 2, 1], [0, 0, 3, 0]]


def test_the_film_graph_links_sequels_and_names_each_film_once():
    films = graph.movie_graph()
    assert (len(set(films.nodes)), len(films.train)) == (2245, 25_799)
    held = torch.cat([films.valid, films.test])
    edges = undirected(torch.cat([films.train, held[held[:, 3] == 1, :3]]))
    pair = sorted(films.nodes.index(title) for title in ("Toy Story (1995)", "Toy Story 2 (1999)"))
    assert (films.edge_types.index("liked together"), *pair) in edges
    assert torch.equal(films.strict_test(), films.test)
