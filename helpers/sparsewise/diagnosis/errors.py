"""Turns an error from the step into findings, if it is a known one or a sparse gradient caused it."""

from __future__ import annotations

import dis
import re
import textwrap
import traceback
from collections.abc import Callable

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.diagnosis.report import Finding
from sparsewise.diagnosis.training import parameters_of
from sparsewise.diagnosis.watch import Watch

_BY_MESSAGE = {
    r"_amp_\w*unscale_.*Sparse": "sparse-unscale",
    r"Attempting to unscale FP16": "fp16-with-scaler",
    r"Input (\w+ )?contains (NaN|infinity)": "nan-scores",
    r"state is from a run with match_dense": "match-dense-missing",
}
_COMPILER = ("torch._dynamo", "torch._inductor", "torch._functorch")
_LAYOUT = r"memory format|stride|storage|layout"
_NO_MEMORY = r"can't allocate memory|out of memory|not enough memory"


def _quoted(error: Exception) -> str:
    gist = re.split(r" This could be because|\n", str(error))[0]
    return f"{type(error).__name__}: {textwrap.shorten(gist, 200)}"


def _modules(error: Exception) -> list[str]:
    return [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]


def explain(error: Exception, watch: Watch) -> list[Finding]:
    """Empty for an error that is not one of the known ones."""
    training, optimizer, message = watch.training, watch.stepping, str(error)
    quoted, says_sparse = _quoted(error), "sparse" in message.lower().replace("sparsewise", "")

    def blame(code: str, sparse: bool) -> list[Finding]:
        suspects = training.names if optimizer is None else parameters_of(optimizer)
        return [
            training.finding(code, parameter, optimizer, error=quoted)
            for parameter in suspects
            if parameter.grad is not None and parameter.grad.is_sparse == sparse
        ]

    for pattern, code in _BY_MESSAGE.items():
        if re.search(pattern, message):
            return [training.finding(code, error=quoted)]
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or re.search(_NO_MEMORY, message):
        where = f"in {training.label(optimizer)}.step()" if optimizer else "outside the optimizer"
        return [training.finding("out-of-memory", where=where, error=quoted)]
    if "No inf checks were recorded" in message:
        return [
            training.finding("no-inf-checks", None, each, error=quoted)
            for each in training.optimizers
            if all(parameter.grad is None for parameter in parameters_of(each))
        ]
    if optimizer and "does not support dense gradients" in message:
        return blame("dense-refused", sparse=False)
    if isinstance(error, RuntimeError) and says_sparse:
        if "torch.nn.utils.clip_grad" in _modules(error):
            return blame("sparse-clipping", sparse=True)
        if optimizer:
            return blame("sparse-refused", sparse=True)
    code, culprits = _sparse_culprits(error, watch, says_sparse)
    return [training.finding(code, parameter, optimizer, error=quoted) for parameter in culprits]


def _sparse_culprits(error: Exception, watch: Watch, says_sparse: bool) -> tuple[str, list[Tensor]]:
    """Many of torch's messages never say "sparse", so go by what the failed call had in hand."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    assert last is not None
    module, is_raise = (
        _modules(error)[-1],
        last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"],
    )
    if (is_raise and not module.startswith("torch.")) or not (says_sparse or isinstance(error, RuntimeError)):
        return "", []  # the user's own, or the library's, which names its cause
    looked_up = [trail.parameter for trail in watch.trails.values() if trail.is_sparse()]
    if module.startswith("torch.autograd"):
        blocked = [parameter for parameter in watch.trails if parameter in watch.blocked]
        # Otherwise it failed in someone's own backward function, or in adding up a table's gradients.
        waiting = [each for each in looked_up if watch.trails[each].backward_pass < watch.backward_passes]
        return "sparse-backward", blocked or ((waiting or looked_up) if says_sparse else [])
    if not (says_sparse or module.startswith(("torch.", "sparsewise.")) or re.search(_LAYOUT, str(error))):
        return (
            "",
            [],
        )  # the watch sees no calls in a backward hook, whose frame holds more than the failed call did
    in_hand = _torch.leaves(list(last.tb_frame.f_locals.values()))
    shapes = {each.shape for each in in_hand if isinstance(each, Tensor) and each.is_sparse}
    culprits = [each for each in looked_up if each.shape in shapes] or (looked_up if says_sparse else [])
    return "sparse-refused" if watch.stepping else "sparse-operation", culprits


def when_compiled(step: Callable[[], object], watch: Watch) -> list[Finding]:
    """The watch keeps the compiler off, so call the step once more without it."""
    try:
        step()
    except Exception as error:
        if not any(module.startswith(_COMPILER) for module in _modules(error)):
            raise
        return [
            watch.training.finding("compiler-crash", parameter, error=_quoted(error))
            for parameter in watch.risky_to_compile
        ]
    return []
