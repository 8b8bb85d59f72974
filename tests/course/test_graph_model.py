"""GATNE-T, its walks, its metrics and what is saved of it."""

import math
import re
from collections import Counter
from pathlib import Path

import matplotlib
import nbformat
import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F

import sparsewise as sw
from sparsewise.course import graph, plots
from sparsewise.course.graph.gatne import LOGIT_OFFSET
from sparsewise.course.graph.metrics import score
from sparsewise.course.graph.split import split_edges
from sparsewise.course.pictures.links import curves

NAMES = ["007", "7", "Zoë", *(f"n{i}" for i in range(117))]


@pytest.fixture(scope="module")
def clubs():
    """Each type links the members of its own clubs, which cut across the other type's. Node 0 has no type 1."""
    a, b = torch.triu_indices(120, 120, 1)
    same_club = [a // 12 == b // 12, (a % 10 == b % 10) & (a > 0)]
    edges = [F.pad(torch.stack([a, b], 1)[same], (1, 0), value=t) for t, same in enumerate(same_club)]
    return split_edges(NAMES, ["$\\near", "_far"], torch.cat(edges))


def links(network):
    return {(t, *ends) for t, a, b in network.train.tolist() for ends in ((a, b), (b, a))}


def randomised(network, **options):
    model = graph.GATNE(network, 8, **options)
    nn.init.normal_(model.context.weight, generator=torch.Generator().manual_seed(1))
    return model


def test_vectors_follow_the_papers_equations(clubs):
    model = graph.GATNE(clubs, 8).double().requires_grad_(False)
    vectors = graph.node_vectors(model)
    for node in range(0, 120, 7):
        u = torch.stack([model.edge.weight[rows].mean(0) for rows in model.neighbours[node]], dim=1)
        for r in range(2):
            a = (model.query[r] @ torch.tanh(model.key[r].T @ u)).softmax(0)
            v = model.base.weight[node] + model.project[r].T @ u @ a
            torch.testing.assert_close(vectors[r, node], (v / v.norm()).float())


def test_each_node_reads_its_neighbours_rows_of_the_right_type(clubs):
    rows, known = graph.GATNE(clubs, 8).neighbours, links(clubs) | {(1, 0, 0)}
    assert (rows % 2 == torch.arange(2)[:, None]).all()
    assert all(
        (row % 2, node, row // 2) in known for node in range(120) for row in rows[node].flatten().tolist()
    )


def test_each_pair_meets_its_groups_negatives_in_the_skip_gram_loss(clubs):
    model, batch = randomised(clubs), graph.Walker(clubs).batch(512, negatives=3)
    vectors, context = model.embed(batch.nodes, batch.types), model.context.weight
    positive = (vectors * context[batch.contexts]).sum(1) - LOGIT_OFFSET
    negative = (vectors[:, None] * context[batch.negatives.repeat_interleave(256, 0)]).sum(2) - LOGIT_OFFSET
    torch.testing.assert_close(model(batch), (positive, negative))
    expected = -(positive.sigmoid().log() + (-negative).sigmoid().log().sum(1)).mean()
    torch.testing.assert_close(graph.negative_sampling_loss(positive, negative, weight=3), expected)


def test_the_model_and_loss_on_chapter_12s_page_are_these(clubs):
    chapter = nbformat.read(Path(__file__).parents[2] / "notebooks/12_link_prediction.ipynb", 4)
    page = {"torch": torch, "nn": nn, "F": F, "sw": sw, "graph": graph, "seed": 0}
    for cell in chapter.cells:
        if cell.cell_type == "code" and re.search("def (average|table|walk_loss)|class GATNE", cell.source):
            exec(cell.source, page)
    ours, theirs, batch = randomised(clubs), page["GATNE"](clubs, 8), graph.Walker(clubs).batch(512)
    assert torch.equal(theirs.neighbours, ours.neighbours)
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(page["walk_loss"](theirs, batch), graph.negative_sampling_loss(*ours(batch)))


def test_the_loss_is_finite_where_log_of_sigmoid_is_not():
    logits = torch.tensor([-200.0], dtype=torch.float16)
    assert graph.negative_sampling_loss(logits, -logits, weight=1).item() == 400


@pytest.mark.parametrize("layers", [nn, sw], ids=["torch", "sparsewise"])
def test_sparse_gradients_equal_dense_ones(clubs, layers):
    sparse, dense = randomised(clubs, layers=layers), randomised(clubs, sparse=False)
    batch = graph.Walker(clubs).batch()
    for model in sparse, dense:
        graph.negative_sampling_loss(*model(batch)).backward()
    for (name, ours), theirs in zip(sparse.named_parameters(), dense.parameters(), strict=True):
        assert ours.grad.is_sparse == name.endswith(".weight") and theirs.grad.any()
        torch.testing.assert_close(ours.grad.to_dense(), theirs.grad)


def test_it_learns_a_different_structure_for_each_edge_type(clubs):
    model, walker = graph.GATNE(clubs, 16, layers=sw), graph.Walker(clubs)
    optimizer = sw.AdamW(model.parameters(), lr=0.03)
    before = graph.evaluate(model, clubs.test).roc_auc
    for _ in range(200):
        optimizer.zero_grad()
        graph.negative_sampling_loss(*model(walker.batch(256))).backward()
        optimizer.step()
    assert before < 85 and graph.evaluate(model, clubs.test).roc_auc > 97


def test_walks_stay_on_training_edges_of_one_type(clubs):
    known, walker = links(clubs), graph.Walker(clubs)

    def walks(max_hops):
        batch = walker.batch(1024, max_hops=max_hops)
        return set(zip(batch.types.tolist(), batch.nodes.tolist(), batch.contexts.tolist(), strict=True))

    assert walks(1) <= known
    longer = walks(2) - known
    assert longer
    assert all(any({(t, a, via), (t, via, b)} <= known for via in range(120)) for t, a, b in longer)


def test_a_hop_picks_among_all_neighbours_evenly(clubs):
    ends = Counter(graph.Walker(clubs).hop(torch.full((20_000,), 5), torch.tensor(0)).tolist())
    assert set(ends) == {b for t, a, b in links(clubs) if (t, a) == (0, 5)}
    assert max(ends.values()) < 1.2 * min(ends.values())


def test_the_seed_alone_decides_weights_and_walks(clubs):
    def draw(seed):
        torch.rand(1)
        return graph.GATNE(clubs, 8, seed=seed).base.weight, graph.Walker(clubs, seed).batch().contexts

    assert all(map(torch.equal, draw(1), draw(1))) and not any(map(torch.equal, draw(1), draw(2)))


@pytest.mark.parametrize("size", [0, 300])
def test_a_batch_that_cannot_be_grouped_is_refused(clubs, size):
    with pytest.raises(ValueError, match="multiple of 256"):
        graph.Walker(clubs).batch(size)


def test_scores_of_a_worked_example():
    # The edges rank first, second and fourth of five, so they win 5 of 6 couples.
    scores = score(np.array([1, 1, 0, 1, 0]), np.array([0.9, 0.8, 0.7, 0.6, 0.5]))
    assert scores == pytest.approx((100 * 5 / 6, 100 * (2 / 3 + (2 / 3 + 3 / 4) / 6), 100 * 2 / 3))


def test_each_edge_type_counts_equally(clubs):
    model = graph.GATNE(clubs, 8)
    first, second = (clubs.test[clubs.test[:, 0] == t] for t in range(2))
    expected = np.mean([graph.evaluate(model, first), graph.evaluate(model, second)], axis=0)
    assert graph.evaluate(model, torch.cat([first, first, first, second])) == pytest.approx(expected)


def test_the_degree_baseline_multiplies_training_degrees_on_the_pairs_own_type(clubs):
    degree = Counter((t, a) for t, a, _ in links(clubs))
    expected = []
    for edge_type in range(2):
        rows = [row for row in clubs.test.tolist() if row[0] == edge_type]
        products = [degree[t, a] * degree[t, b] for t, a, b, _ in rows]
        expected.append(100 * roc_auc_score([row[3] for row in rows], products))
    assert graph.degree_baseline(clubs, clubs.test).roc_auc == pytest.approx(np.mean(expected))


def test_curves_show_each_edge_types_name_as_text(clubs):
    with matplotlib.rc_context():
        plots.use_style()
        figure = curves(graph.GATNE(clubs, 8), clubs)
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert set(map(repr, clubs.edge_types)) <= {text.get_text() for text in legend.get_texts()}
    assert not any(legend.get_window_extent().overlaps(axes.get_window_extent()) for axes in figure.axes)


def test_a_users_candidates_are_the_items_that_it_lacks():
    pairs = [(0, user, item) for user in range(10) for item in range(10, 20) if (user + item) % 3]
    shop = split_edges([f"n{number:02}" for number in range(20)], ["buys"], torch.tensor(pairs))
    owned = {item for _, user, item in shop.train.tolist() if user == 4}
    assert set(shop.candidates(4, 0).tolist()) == set(range(10, 20)) - owned


def test_without_sides_any_unlinked_node_is_a_candidate(clubs):
    linked = {node for kind, *ends in clubs.train.tolist() if kind == 0 and 4 in ends for node in ends}
    assert set(clubs.candidates(4, 0).tolist()) == set(range(len(clubs.nodes))) - linked


def test_early_stopping_waits_and_restores_the_best_weights():
    model = nn.Linear(1, 1)
    stopping, stops = graph.EarlyStopping(model, patience=2), []
    for index, auc in enumerate([60, 50, 70, 70, 65]):
        nn.init.constant_(model.weight, index)
        stops.append(stopping.should_stop(auc))
    stopping.restore_best()
    assert stops == [False, False, False, False, True] and model.weight.item() == 2
    with pytest.raises(ValueError, match="diverged"):
        stopping.should_stop(math.nan)


def test_saved_vectors_give_the_models_scores_by_id(clubs, tmp_path):
    model, path = randomised(clubs), tmp_path / "new folder" / "vectors"
    graph.save_vectors(model, clubs, path)
    with np.load(path) as saved:
        assert saved["ids"].tolist() == NAMES and saved["edge_types"].tolist() == clubs.edge_types
        vectors = saved["vectors"]
    types, left, right, _ = clubs.test.numpy().T
    cosines = (vectors[types, left] * vectors[types, right]).sum(axis=1)
    np.testing.assert_allclose(cosines, graph.similarities(model, clubs.test), atol=1e-6)


def test_saving_untrained_vectors_warns(clubs, tmp_path):
    with pytest.warns(UserWarning, match="untrained"):
        graph.save_vectors(graph.GATNE(clubs, 8), clubs, tmp_path / "vectors.npz")


def test_vectors_are_not_saved_under_another_graphs_ids(clubs, tmp_path):
    other = split_edges(NAMES, ["one"], clubs.train[clubs.train[:, 0] == 0])
    with pytest.raises(ValueError, match="another graph"):
        graph.save_vectors(graph.GATNE(clubs, 8), other, tmp_path / "vectors.npz")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "degrees", "words"),
    [(49.2, 40.9, "guessing"), (53, 40, "guessing"), (70, 80, "not the degrees"), (70, 40, "both")],
)
def test_chance_is_the_lowest_bar(model, degrees, words):
    pairs = torch.tensor([[0, 0, 1, label] for label in (0, 1) for _ in range(200)])
    assert words in graph.verdict(graph.Scores(model, 0, 0), graph.Scores(degrees, 0, 0), pairs)
