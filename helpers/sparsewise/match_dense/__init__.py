"""Hides from all other code that rows lag: a table guards itself, and the views of its memory."""

from torch import Tensor

from sparsewise._torch import never_compiled
from sparsewise.table.state import table_of


@never_compiled
def is_matched(parameter: Tensor) -> bool:
    return table_of(parameter) is not None


@never_compiled
def was_flushed(parameter: Tensor) -> bool:
    """Whether someone has looked at the whole table since its last step."""
    return (table := table_of(parameter)) is not None and table.read_whole_at is not None
