"""Says why a gradient is dense where a sparse one was meant, or would pay."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from sparsewise.diagnosis.graph import LOOKUPS
from sparsewise.diagnosis.trail import nonzero_rows
from sparsewise.diagnosis.training import Seen, Training

_MANY_ROWS = 10_000
_HUGE_BYTES = 256 << 20  # below this, a dense lookup layer may be a fair choice
_FEW_USED = 0.1
_INDEXING = ("Index", "IndexSelect", "Slice", "Select", "Gather", "Split", "SplitWithSizes")


def needlessly_dense(training: Training, parameter: Tensor, readers: set[tuple[str, bool]]) -> Iterator[Seen]:
    gradient, dense = parameter.grad, {name for name, sparse in readers if not sparse}
    if gradient is None or gradient.layout != torch.strided or not dense or not parameter.dim():
        return
    if any(sparse for _, sparse in readers) or any(
        layer.sparse for layer in training.lookup_layers(parameter)
    ):
        yield Seen("dense-gradient", parameter, operations=", ".join(sorted(dense)))
        return
    if parameter.dim() < 2 or not dense.issubset(_INDEXING + LOOKUPS):
        return
    used, rows = len(nonzero_rows(gradient)), len(parameter)
    if not 0 < used <= _FEW_USED * rows:
        return
    if dense.intersection(LOOKUPS) and parameter.nbytes < _HUGE_BYTES:
        if sum(len(each) for each in training.with_values() if training.lookup_layers(each)) >= _MANY_ROWS:
            yield Seen("dense-tables", parameter)
    elif rows >= _MANY_ROWS:
        yield Seen("mostly-zero-gradient", parameter, used=used, rows=rows)
