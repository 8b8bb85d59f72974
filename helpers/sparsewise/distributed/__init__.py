"""Training on several processes, with dense collectives only: `wrap` replicates tables, and `shard` splits them."""

from sparsewise.distributed.replicated import SparseDataParallel, wrap
from sparsewise.distributed.sharded import shard

__all__ = ["SparseDataParallel", "shard", "wrap"]
