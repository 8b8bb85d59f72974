"""The model and optimizers under diagnosis, and the faults seen in them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from sparsewise.nn.sparsify import holders, looks_up
from sparsewise.optim._optimizers import SGD, Adagrad, Adam, AdamW, RMSprop

OURS = (SGD, Adagrad, RMSprop, AdamW, Adam)


class Seen(NamedTuple):
    """A fault before it is put into words. `facts` fill in the catalogue's text."""

    code: str
    parameter: Tensor | None
    optimizer: Optimizer | None
    facts: dict[str, Any]


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    return [parameter for each in optimizers for group in each.param_groups for parameter in group["params"]]


def parts_of(optimizer: Optimizer) -> Iterator[Optimizer]:
    """The optimizers that do the work, inside `combine` or a trainer's wrapper."""
    inner = getattr(optimizer, "optimizers", None) or [getattr(optimizer, "optimizer", None)]
    if isinstance(inner, list | tuple) and all(isinstance(part, Optimizer) for part in inner):
        for part in inner:
            yield from parts_of(part)
    else:
        yield optimizer


class Training:
    def __init__(self, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer]) -> None:
        self.model = model
        self.tables = {
            parameter: layers
            for parameter, modules in holders(model).items()
            if (layers := [module for module in modules if looks_up(module, parameter)])
        }
        self.in_model: dict[Any, str] = {parameter: name for name, parameter in model.named_parameters()}
        self.given: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        if not self.given or not all(isinstance(each, Optimizer) for each in self.given):
            raise TypeError(
                f"Expected an optimizer or a list of optimizers, but got {type(optimizer).__name__}. "
                "Call diagnose(model, optimizer, step)."
            )
        self.optimizers = list(dict.fromkeys(part for each in self.given for part in parts_of(each)))
        self.seen: dict[object, Seen] = {}

    def note(
        self, code: str, parameter: Tensor | None = None, optimizer: Optimizer | None = None, **facts: Any
    ) -> None:
        """Most faults are seen again at every call, and only the first time counts."""
        about = (optimizer, str(facts)) if parameter is None else id(parameter)
        self.seen.setdefault((code, about), Seen(code, parameter, optimizer, facts))

    def found(self, *codes: str) -> list[Seen]:
        return [each for code in codes for each in self.seen.values() if each.code == code]

    def parameters(self) -> list[Tensor]:
        """Those with values. A lazy module's have none before its first call."""
        known = dict.fromkeys([*self.in_model, *parameters_of(*self.optimizers)])
        return [each for each in known if not (nn.parameter.is_lazy(each) or each.is_meta)]

    def label(self, optimizer: Optimizer) -> str:
        """Its class, numbered from the second of that name."""
        name = type(optimizer).__name__
        place = [each for each in self.optimizers if type(each).__name__ == name].index(optimizer)
        return f"{name}#{place + 1}" if place else name
