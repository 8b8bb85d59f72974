"""One optimizer for sparse and dense parameters, and the tools around it."""

from sparsewise import _released, distributed
from sparsewise.diagnosis import diagnose
from sparsewise.diagnosis.comparison import compare
from sparsewise.grad.clipping import clip_grad_norm_, clip_grad_value_
from sparsewise.grad.ownership import coalesce_grads_
from sparsewise.nn.collection import EmbeddingCollection
from sparsewise.nn.layers import Embedding, EmbeddingBag
from sparsewise.nn.lookups import rows
from sparsewise.nn.plain import plain
from sparsewise.nn.sparsify import sparsify, split_parameters
from sparsewise.optim._optimizers import SGD, Adagrad, Adam, AdamW, RMSprop
from sparsewise.optim.combine import combine
from sparsewise.optim.memory import plan_memory

__version__ = "0.3.0"
_released.keep_importable()

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "RMSprop",
    "clip_grad_norm_",
    "clip_grad_value_",
    "coalesce_grads_",
    "combine",
    "compare",
    "diagnose",
    "distributed",
    "plain",
    "plan_memory",
    "rows",
    "sparsify",
    "split_parameters",
]
