"""Turns an error from the step into findings, if the catalogue knows it or a sparse gradient caused it."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from sparsewise import _torch
from sparsewise.diagnosis.catalogue import CATALOGUE
from sparsewise.diagnosis.training import Seen, Training, parameters_of
from sparsewise.diagnosis.variables import Named
from sparsewise.diagnosis.watch import Watch
from sparsewise.match_dense import is_matched
from sparsewise.nn.layers import SparsifiedEmbedding

_ABOUT_LAYOUT = re.compile(r"sparse(?!wise)|memory format|stride|storage|layout", re.IGNORECASE)
_TORCHS_LOOKUPS = (nn.Embedding, nn.EmbeddingBag, SparsifiedEmbedding)
_RAISED_BY_A_SPARSE_GRADIENT = ("sparse-refused", "sparse-clipping", "sparse-operation")


def _quoted(error: Exception) -> str:
    gist = re.split(r" This could be because|\n", str(error))[0]
    return f"{type(error).__name__}: {textwrap.shorten(gist, 200)}"


def explain(error: Exception, watch: Watch) -> Iterator[Seen]:
    """Nothing for an error that is not one of the known ones."""
    message, optimizer, quoted = f"{type(error).__name__}: {error}", watch.stepping, _quoted(error)
    code = next((code for code, fault in CATALOGUE.items() if fault.raised_as(message)), None)
    suspects = watch.training.parameters() if optimizer is None else parameters_of(optimizer)
    gradients = {each: each.grad for each in suspects if each.grad is not None}
    sparse = [each for each, gradient in gradients.items() if gradient.is_sparse]
    culprits: list[Tensor | None] = [None]
    if code == "no-inf-checks":
        for each in watch.training.optimizers:
            if all(parameter.grad is None for parameter in parameters_of(each)):
                yield Seen(code, None, each, error=quoted)
        return
    if code == "id-out-of-range":
        culprits = [watch.looking_up]
    elif code == "dense-refused":
        culprits = [each for each, gradient in gradients.items() if not gradient.is_sparse]
    elif code in _RAISED_BY_A_SPARSE_GRADIENT and sparse:
        culprits = [*sparse]
    elif code is None and optimizer is not None and _ABOUT_LAYOUT.search(message):
        code, culprits = "sparse-refused", [*sparse]
    elif code is None:
        code, culprits = _by_the_failed_call(error, watch)
    where = f"in {watch.training.label(optimizer)}.step()" if optimizer else "outside the optimizer"
    for parameter in culprits:
        yield Seen(code, parameter, optimizer, error=quoted, where=where)


def _by_the_failed_call(error: Exception, watch: Watch) -> tuple[str, list[Tensor | None]]:
    """Many of torch's messages never say "sparse", so go by what the call had in hand."""
    raised, shapes = watch.failed_call
    if raised is not error:
        return "", []
    trails = watch.trails.values()
    if shapes:
        return "sparse-operation", [
            t.parameter for t in trails if t.is_sparse() and t.parameter.shape in shapes
        ]
    if not (watch.in_backward and _ABOUT_LAYOUT.search(str(error))):
        return "", []
    if hooked := [trail.parameter for trail in trails if trail.arriving and trail.is_sparse()]:
        return "sparse-operation", [*hooked]
    waiting = (trail.parameter for trail in trails if trail.backward_pass < watch.backward_passes)
    return "sparse-backward", [parameter for parameter in waiting if parameter in watch.behind_sparse_lookups]


def at_risk_when_compiled(training: Training, variables: Named) -> list[Tensor]:
    """The tables of torch's own sparse layers, if the model or one of the step's functions is compiled."""
    if not any(map(_torch.is_compiled, [*training.model.modules(), *(value for _, value in variables)])):
        return []
    return [
        parameter
        for parameter in training.in_model
        for layer in training.lookup_layers(parameter)
        if type(layer) in _TORCHS_LOOKUPS and layer.sparse and not is_matched(parameter)
    ]


def when_compiled(step: Callable[[], object], tables: list[Tensor]) -> list[Seen]:
    """The watch keeps the compiler off, so call the step once more without it."""
    try:
        step()
    except Exception as error:
        if not _ABOUT_LAYOUT.search(str(error)):
            raise
        return [Seen("compiler-crash", parameter, error=_quoted(error)) for parameter in tables]
    return []
