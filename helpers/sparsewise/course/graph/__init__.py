"""Link prediction on graphs with several edge types: data, GATNE-T and its metrics."""

from .data import Graph, GraphError
from .gatne import GATNE, NEGATIVE_WEIGHT, negative_sampling_loss, training_bytes
from .metrics import Scores, degree_baseline, evaluate, similarities, verdict
from .movies import movie_graph
from .reader import read_graph
from .stopping import EarlyStopping
from .vectors import node_vectors, save_vectors
from .walks import Batch, Walker

__all__ = [
    "GATNE",
    "NEGATIVE_WEIGHT",
    "Batch",
    "EarlyStopping",
    "Graph",
    "GraphError",
    "Scores",
    "Walker",
    "degree_baseline",
    "evaluate",
    "movie_graph",
    "negative_sampling_loss",
    "node_vectors",
    "read_graph",
    "save_vectors",
    "similarities",
    "training_bytes",
    "verdict",
]
