"""The packaged graph: MovieLens movies, linked when the same people like them or dislike them."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.nn import functional as F

from sparsewise.course import movielens

from .data import Graph, distinct_edges
from .split import split_edges

MIN_RATINGS = 10
MIN_SHARED_USERS = 3
LINKS = 10


def movie_graph(seed: int = 0) -> Graph:
    """Link each movie to the ten whose fans (4 stars or more) are most alike, and likewise for its critics.

    Likeness is the cosine of two movies' sets of users. Credit and terms: `movielens.CREDIT` and `TERMS`.
    """
    data = movielens.load()
    ratings = data.ratings
    movies = (ratings.movies.bincount() >= MIN_RATINGS).nonzero().flatten()
    opinions = {"disliked together": ratings.stars <= 3, "liked together": ratings.stars >= 4}
    edges = []
    for edge_type, holds in enumerate(opinions.values()):
        audience = torch.zeros(data.n_movies, data.n_users)
        audience[ratings.movies[holds], ratings.users[holds]] = 1
        audience = audience[movies]
        shared = (audience @ audience.T).fill_diagonal_(0)
        # Within a row this ranks as the cosine does. Exact inputs and a stable sort give one graph everywhere.
        likeness = (shared**2 / audience.sum(dim=1)).masked_fill(shared < MIN_SHARED_USERS, 0)
        best, targets = (part[:, :LINKS] for part in likeness.sort(dim=1, descending=True, stable=True))
        pairs = torch.stack([torch.arange(len(movies))[:, None].expand_as(targets), targets], dim=2)
        edges.append(F.pad(pairs[best > 0], (1, 0), value=edge_type))
    names = [f"{data.titles[movie]} ({data.years[movie]})" for movie in movies.tolist()]
    graph = split_edges(names, list(opinions), distinct_edges(torch.cat(edges), len(names), []), seed)
    return replace(graph, example_node=graph.nodes.index("Toy Story (1995)"))
