"""Turns an error from the step into findings, if the catalogue knows it or a sparse gradient caused it."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from sparsewise import _torch
from sparsewise.diagnosis import graph
from sparsewise.diagnosis.catalogue import code_of
from sparsewise.diagnosis.names import Named
from sparsewise.diagnosis.training import parameters_of
from sparsewise.diagnosis.watch import BACKWARD, Watch
from sparsewise.match_dense import is_matched
from sparsewise.nn.layers import SparsifiedEmbedding

_ABOUT_LAYOUT = re.compile(r"sparse(?!wise)|memory format|stride|storage|layout", re.IGNORECASE)
_TORCHS_LOOKUPS = (nn.Embedding, nn.EmbeddingBag, SparsifiedEmbedding)


def _quoted(error: Exception) -> str:
    gist = re.split(r" This could be because|\n", str(error))[0]
    return f"{type(error).__name__}: {textwrap.shorten(gist, 200)}"


def explain(error: Exception, watch: Watch) -> bool:
    """False for an error that is not one of the known ones."""
    training, optimizer, code = watch.training, watch.stepping, code_of(error)
    suspects = parameters_of(optimizer) if optimizer else training.parameters()
    sparse = [each for each in suspects if each.grad is not None and each.grad.is_sparse]
    culprits: Sequence[Tensor | None] = [None]  # the step as a whole
    if code == "no-inf-checks":
        for each in training.optimizers:
            if all(parameter.grad is None for parameter in parameters_of(each)):
                training.note(code, None, each, error=_quoted(error))
        return bool(training.found(code))
    if code == "id-out-of-range":
        culprits = [watch.looking_up]
    elif code == "dense-refused":
        culprits = [each for each in suspects if each.grad is not None and not each.grad.is_sparse]
    elif code in ("sparse-refused", "sparse-clipping", "sparse-operation") and sparse:
        culprits = sparse
    elif not code and optimizer and _ABOUT_LAYOUT.search(str(error)):
        code, culprits = "sparse-refused", sparse
    elif not code:
        code, culprits = _by_the_failed_call(error, watch)
    where = f"in {training.label(optimizer)}.step()" if optimizer else "outside the optimizer"
    for culprit in culprits:
        training.note(code, culprit, optimizer, error=_quoted(error), where=where)
    return bool(culprits)


def _by_the_failed_call(error: Exception, watch: Watch) -> tuple[str, list[Tensor]]:
    """Many of torch's messages never say "sparse", so go by what the call had in hand."""
    raised, function, tensors = watch.failed_call
    sparse = {parameter: trail for parameter, trail in watch.trails.items() if trail.is_sparse()}
    if raised is error and (shapes := {each.shape for each in tensors if each.is_sparse}):
        return "sparse-operation", [parameter for parameter in sparse if parameter.shape in shapes]
    if not (raised is error and function in BACKWARD and _ABOUT_LAYOUT.search(str(error))):
        return "", []
    if in_hooks := [parameter for parameter, trail in sparse.items() if trail.arriving]:
        return "sparse-operation", in_hooks
    tables = graph.behind_sparse_lookups(graph.nodes_from(*tensors))
    waiting = (each for each, trail in watch.trails.items() if trail.backward_pass < watch.backward_passes)
    return "sparse-backward", [parameter for parameter in waiting if parameter in tables]


def call_compiled(step: Callable[[], object], variables: Named, watch: Watch) -> None:
    """The watch keeps the compiler off. Where it may meet torch's own sparse layers, call once more with it."""
    # The compiler leaves its own graphs among the globals of any function that it has seen.
    readers_own = [value for name, value in variables if not name.startswith("__")]
    callables = [*watch.training.model.modules(), *readers_own]
    at_risk = [
        table
        for table, layers in watch.training.tables.items()
        if any(type(layer) in _TORCHS_LOOKUPS and layer.sparse for layer in layers) and not is_matched(table)
    ]
    if at_risk and any(map(_torch.is_compiled, callables)):
        watch.calls += 1
        try:
            step()
        except Exception as error:
            if not _ABOUT_LAYOUT.search(str(error)):
                raise
            for table in at_risk:
                watch.training.note("compiler-crash", table, error=_quoted(error))
