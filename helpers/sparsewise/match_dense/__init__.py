"""Training as the dense optimizer would, at sparse cost.

Rows lag behind the steps that they miss. A lookup catches its own rows up, and any other look at the table or its
moments is a flush: it brings both up to date, for good.
"""

from torch import Tensor

from sparsewise.match_dense.lag import lag_of


def is_matched(parameter: Tensor) -> bool:
    return (lag := lag_of(parameter)) is not None and lag.table() is not None


def was_flushed(parameter: Tensor) -> bool:
    """Whether a matched table has been brought up to date since its last step."""
    return (lag := lag_of(parameter)) is not None and lag.arrays is None


def flush(parameter: Tensor) -> None:
    if (lag := lag_of(parameter)) is not None:
        lag.flush()
