"""A short form of GATNE, the model in the reports of chapters 04 and 05, and a graph of films to train it on."""

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional as F

from sparsewise.course import graph
from sparsewise.course.settings import Run

NEIGHBOURS, EDGE_WIDTH, PAIRS_IN_A_BATCH = 10, 10, 256
PRIOR = -5  # added to each score, since most pairs are not linked


class LinkModel(nn.Module):
    """A vector for each film, from three sparse tables and one dense layer."""

    def __init__(self, neighbours: Tensor, width: int) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.base = nn.Embedding(len(neighbours), width, sparse=True)
        self.edge = nn.EmbeddingBag(len(neighbours), EDGE_WIDTH, sparse=True)
        self.context = nn.Embedding(len(neighbours), width, sparse=True)
        self.layer = nn.Linear(EDGE_WIDTH, width, bias=False)
        for weight in self.tables():
            nn.init.normal_(weight, std=0.1)

    def tables(self) -> list[Tensor]:
        return [self.base.weight, self.edge.weight, self.context.weight]

    def embed(self, films: Tensor, link_types: Tensor) -> Tensor:
        """A film's own row, plus what its neighbours say about it."""
        return F.normalize(self.base(films) + self.layer(self.edge(self.neighbours[films, link_types])))

    def forward(self, batch: graph.Batch) -> tuple[Tensor, Tensor]:
        """Scores for linked pairs of films, and for random pairs."""
        vectors = self.embed(batch.nodes, batch.types)
        linked = (vectors * self.context(batch.contexts)).sum(dim=1)
        random = vectors @ self.context(batch.negatives[0]).T
        return linked + PRIOR, random + PRIOR


class FilmLinks:
    """Two films are linked when the same people like both, or dislike both. Every model gets the same batches."""

    def __init__(self, run: Run, width: int, steps: int) -> None:
        films = graph.movie_graph(run.seed)
        walker = graph.Walker(films, run.seed, run.device)
        self.seed, self.device, self.width = run.seed, run.device, width
        self.neighbours = walker.neighbours(NEIGHBOURS).to(run.device)
        self.batches = [walker.batch(PAIRS_IN_A_BATCH) for _ in range(steps)]
        self.held_out = films.test.to(run.device)

    def new_model(self) -> LinkModel:
        torch.manual_seed(self.seed)
        return LinkModel(self.neighbours, self.width).to(self.device)

    @torch.no_grad()
    def roc_auc(self, model: LinkModel) -> float:
        """The chance that a held-out link gets closer vectors than a pair that is not linked."""
        link_types, left, right, is_link = self.held_out.T
        closeness = (model.embed(left, link_types) * model.embed(right, link_types)).sum(dim=1)
        return float(roc_auc_score(is_link.cpu(), closeness.cpu()))
