"""The model and optimizers under diagnosis: who holds which parameter, and what it is called."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sparsewise.nn.sparsify import holders, looks_up
from sparsewise.optim._optimizers import SGD, Adagrad, Adam, AdamW, RMSprop

OURS = (SGD, Adagrad, RMSprop, AdamW, Adam)


class Seen:
    """A fault before it is put into words. `facts` fill in the catalogue's cause."""

    def __init__(
        self, code: str, parameter: Tensor | None = None, optimizer: Optimizer | None = None, **facts: object
    ) -> None:
        self.code, self.parameter, self.optimizer, self.facts = code, parameter, optimizer, facts


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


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
        self.model, self.holders = model, holders(model)
        self.given: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        if not self.given or not all(isinstance(each, Optimizer) for each in self.given):
            raise TypeError(
                f"Expected an optimizer or a list of optimizers, but got {type(optimizer).__name__}. "
                "Call diagnose(model, optimizer, step)."
            )
        self.in_model: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self.optimizers: list[Optimizer] = []
        for each in self.given:
            self.adopt(each)

    def adopt(self, optimizer: Optimizer) -> None:
        self.optimizers += [part for part in parts_of(optimizer) if part not in self.optimizers]

    def held(self) -> list[Tensor]:
        return [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]

    def parameters(self) -> list[Tensor]:
        return list(dict.fromkeys([*self.in_model, *self.held()]))

    def label(self, optimizer: Optimizer) -> str:
        """Its class, numbered from the second of that name."""
        name = type(optimizer).__name__
        earlier = self.optimizers[: self.optimizers.index(optimizer)]
        namesakes = sum(type(other).__name__ == name for other in earlier)
        return f"{name}#{namesakes + 1}" if namesakes else name

    def with_values(self) -> list[Tensor]:
        """A lazy module's parameters have none before its first call."""
        return [each for each in self.parameters() if not (nn.parameter.is_lazy(each) or each.is_meta)]

    def lookup_layers(self, parameter: Tensor) -> list[nn.Module]:
        return [module for module in self.holders.get(parameter, []) if looks_up(module, parameter)]
