"""Answers whether sparse gradients pay for a model, and with which settings."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsewise.diagnosis.names import Names, variables_of
from sparsewise.diagnosis.trail import is_whole
from sparsewise.diagnosis.trials import Choice, Trial, Trials
from sparsewise.nn.sparsify import holders

# The nearer to dense training, the earlier.
CHOICES = {
    "dense": Choice("dense"),
    "match_dense": Choice("full", matched=True),
    "match_dense, touched": Choice("touched", matched=True),
    "lazy": Choice("full"),
    "lazy, touched": Choice("touched"),
    "lazy, rowwise": Choice("rowwise"),
}
_WORTH_IT = 1.2  # times as fast, or as small


class Comparison(dict[str, Trial]):
    """A `Trial` for each choice, by name. `skipped` has the reason for each choice that does not apply.

    `best` names the choice to take, `verdict` says why, and `lines` is the code for it.
    """

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}
        self.best, self.verdict, self.lines = "dense", "", ""

    @property
    def pays(self) -> bool:
        return self.best != "dense"

    def __repr__(self) -> str:
        table = [f"{'':20}{'step':>12}{'memory':>16}{'from dense':>12}"]
        for name, trial in self.items():
            step = "estimated" if trial.step_ms is None else f"{trial.step_ms:,.2f} ms"
            distance = "" if trial.distance is None else f"{trial.distance:.2%}"
            table.append(f"{name:20}{step:>12}{trial.memory / 1e6:>13,.2f} MB{distance:>12}".rstrip())
        notes = [f"Left out {name}: {reason}" for name, reason in self.skipped.items()]
        if any("touched" in name for name in self):
            notes.append('"touched" grows towards the size of full moments as a run sees more rows.')
        paragraphs = [textwrap.fill(text, 80) for text in (*notes, self.verdict)]
        return "\n\n".join(["\n".join(table), *paragraphs, self.lines])


def compare(
    model: nn.Module, loss: Callable[[Any, Any], Tensor], batches: Iterable[Any], **adamw_options: Any
) -> Comparison:
    """Train copies of `model` for 30 steps, with dense AdamW and with each sparse choice, and say which to take.

    `loss(model, batch)` gives a scalar. The first 30 of `batches` are used, and fewer are repeated. The options are
    those of `torch.optim.AdamW`. The model and the random state stay as they were. A choice for which there is no
    room is estimated, not run.

    >>> net = nn.Linear(4, 1)
    >>> result = compare(net, lambda model, batch: model(batch).sum(), [torch.ones(4)], lr=0.01)
    >>> result.pays, result.lines
    (False, 'optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, fused=True)')
    """
    parameters = list(holders(model))
    if not callable(loss) or isinstance(loss, nn.Module) or isinstance(batches, Mapping):
        raise TypeError("Pass a function loss(model, batch), and then a list of batches or a DataLoader.")
    if unknown := adamw_options.keys() - inspect.signature(torch.optim.AdamW).parameters.keys():
        raise TypeError(
            f"torch's AdamW has no option {min(unknown)!r}. compare tries the sparse options itself."
        )
    if any(nn.parameter.is_lazy(each) or not is_whole(each) for each in parameters):
        raise ValueError(
            "Some parameters are lazy or sharded. Call a lazy model once; compare before you shard."
        )
    if "foreach" not in adamw_options and all(each.is_floating_point() for each in parameters):
        adamw_options.setdefault("fused", True)  # sparse has to beat torch at its fastest
    trials, result = Trials(model, loss, batches, adamw_options), Comparison()
    for name, choice in CHOICES.items():
        try:
            result[name] = trials.run(choice)
        except (ValueError, RuntimeError) as error:
            # These two take every option, so the first of them to run shows whether the loss works.
            if name == "dense" or (name == "lazy" and result["dense"].step_ms is None):
                raise
            result.skipped[name] = str(error).partition("\n")[0]
        if name != "dense" and trials.sparse.get(choice.moments) == []:
            del result[name]
            break
    result.best, result.verdict = _judge(result)
    result.lines = trials.lines(CHOICES[result.best], Names(model, variables_of(loss)))
    return result


def _judge(result: Comparison) -> tuple[str, str]:
    """The first choice that is worth it. If dense ran, only time counts."""
    dense, sparse = result["dense"], list(result)[1:]
    timed = {name: ms for name in sparse if (ms := result[name].step_ms)}
    if not sparse:
        return "dense", "Stay dense: no table of this model gets a sparse gradient. sw.diagnose says why."
    if dense.step_ms:
        for name, ms in timed.items():
            if CHOICES[name].moments == "full" and dense.step_ms >= _WORTH_IT * ms:
                return name, _pays(name, f"is {dense.step_ms / ms:.1f} times as fast as dense AdamW")
        return "dense", "Stay dense: no sparse choice was clearly faster."
    for name in timed or [min(sparse, key=lambda name: result[name].memory)]:
        if (share := result[name].memory / dense.memory) <= 1 / _WORTH_IT:
            return name, _pays(name, f"needs {share:.0%} of the memory of dense AdamW, which had no room")
    return "dense", "Stay dense: there was no room to time it, but sparse saves little memory."


def _pays(name: str, gain: str) -> str:
    model = "the same model" if CHOICES[name].matched else "another model, so check your score"
    return f"Sparse pays: {name} {gain}. It trains {model}."
