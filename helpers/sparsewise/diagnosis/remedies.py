"""Puts faults into words, with code in the reader's own names that keeps the reader's own options."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sparsewise.diagnosis.catalogue import CATALOGUE
from sparsewise.diagnosis.report import Finding
from sparsewise.diagnosis.training import OURS, Adam, AdamW, Seen, Training, parameters_of, parts_of
from sparsewise.diagnosis.variables import Named, items_in, name_of

_MOST_LISTED = 8


def path_to(model: str, name: str, getter: str = "get_parameter") -> str:
    """Code for the parameter or the module of that name."""
    if all(part.isidentifier() and not keyword.iskeyword(part) for part in name.split(".")):
        return f"{model}.{name}"
    return f"{model}.{getter}({name!r})" if name else model


def as_code(options: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(plain, value))
        return value.item() if hasattr(value, "item") else value

    return "".join(f", {name}={plain(value)!r}" for name, value in options.items())


class Wording:
    def __init__(self, training: Training, variables: Named, seen: list[Seen]) -> None:
        self.training, self.variables = training, variables
        self.model = name_of(training.model, variables, "model")
        self.orphans = [each.parameter for each in seen if each.code == "not-in-optimizer"]
        gone = ("stale-parameter", "meta-parameter")
        self.stale = {each.parameter for each in seen if each.code in gone} - training.in_model.keys()
        # The optimizer that should take the orphans is one that has lost a parameter, if any has.
        bereft = (
            each for each in training.given if self.stale & {*parameters_of(each)} or not parameters_of(each)
        )
        self.heir = next(bereft, training.given[0])

    def finding(self, seen: Seen) -> Finding:
        fault, parameter, training = CATALOGUE[seen.code], seen.parameter, self.training
        label = "The optimizer" if seen.optimizer is None else training.label(seen.optimizer)
        cause = fault.cause.format(optimizer=label, **seen.facts)
        if "error" in seen.facts:
            cause += f" {seen.facts['error']}"
        holder, name = self._holder(seen), training.in_model.get(parameter)  # type: ignore[arg-type]
        weight = "table.weight" if parameter is None else self._parameter(parameter)
        table = (
            weight.rpartition(".")[0]
            if name is None
            else path_to(self.model, name.rpartition(".")[0], "get_submodule")
        )
        remedy = fault.remedy.format(
            model=self.model,
            weight=weight,
            table=table,
            holder=self._optimizer(holder),
            ours=self._ours(holder),
            ours_touched=self._ours(holder, moments="touched"),
            combined=f"optimizer = sw.combine({', '.join(map(self._optimizer, training.given))})",
            lr=_options(holder.param_groups[0], AdamW, ["lr"]).get("lr", 1e-3),
            device=repr(next((each.device.type for each in training.in_model), "cpu")),
            variable=seen.facts.get("variable"),
        )
        shown = None if parameter is None else name or weight
        return Finding(seen.code, shown, cause, remedy, fault.chapters[0])

    def _optimizer(self, optimizer: Optimizer) -> str:
        given = self.training.given
        is_listed = len(given) > 1 and optimizer in given
        default = f"optimizers[{given.index(optimizer)}]" if is_listed else "optimizer"
        return name_of(optimizer, self.variables, default)

    def _holder(self, seen: Seen) -> Optimizer:
        for optimizer in [*self.training.given, *self.training.optimizers]:
            if seen.optimizer in {*parts_of(optimizer)}:
                return optimizer
            if seen.optimizer is None and seen.parameter in {*parameters_of(optimizer)}:
                return optimizer
        return self.heir

    def _parameter(self, parameter: Tensor) -> str:
        training = self.training
        if parameter in training.in_model:
            return path_to(self.model, training.in_model[parameter])
        named = list(self.variables)
        for path, module in training.model.named_modules():
            prefix = path_to(self.model, path, "get_submodule")
            named += items_in((f"{prefix}.{name}", value) for name, value in vars(module).items())
        named += [
            (f"{name}.weight", each.weight)
            for name, each in named
            if issubclass(type(each), nn.Embedding | nn.EmbeddingBag)
        ]
        for optimizer in [*training.given, *training.optimizers]:
            groups = f"{self._optimizer(optimizer)}.param_groups"
            named += items_in(
                (f"{groups}[{number}]['params']", group["params"])
                for number, group in enumerate(optimizer.param_groups)
            )
        return name_of(parameter, named, "table.weight")

    def _parameters(self, wanted: list[Any], as_they_are: str | None) -> str:
        if {*wanted} == self.training.in_model.keys():
            return f"{self.model}.parameters()"
        if len(wanted) > _MOST_LISTED and as_they_are:
            return as_they_are
        return f"[{', '.join(map(self._parameter, wanted))}]"

    def _ours(self, optimizer: Optimizer, **more: object) -> str:
        """The statement that builds its namesake of ours, with the same groups and options."""
        name, theirs = self._optimizer(optimizer), type(next(parts_of(optimizer))).__name__
        namesakes = {"SparseAdam": Adam, **{kind.__name__: kind for kind in OURS}}
        kind = namesakes.get(theirs, AdamW)
        carried = inspect.signature(kind).parameters if theirs in namesakes else ["lr", "weight_decay"]
        orphans, groups = self.orphans if optimizer is self.heir else [], []
        for number, group in enumerate(optimizer.param_groups):
            wanted = [each for each in group["params"] if each not in self.stale]
            as_they_are: str | None = f"{name}.param_groups[{number}]['params']"
            has_lost = len(wanted) < len(group["params"]) or not wanted
            if has_lost or (orphans and number == len(optimizer.param_groups) - 1):
                wanted, orphans, as_they_are = wanted + orphans, [], None
            if wanted:
                groups.append(
                    self._parameters(wanted, as_they_are) + as_code(_options(group, kind, carried) | more)
                )
        if len(groups) > 1:
            groups = [f"[{', '.join(f'dict(params={group})' for group in groups)}]"]
        return f"{name} = sw.{kind.__name__}({groups[0] if groups else f'{self.model}.parameters()'})"


def _options(group: dict[str, Any], kind: type, names: Iterable[str]) -> dict[str, Any]:
    """The rate from before any schedule, and the options that are not `kind`'s defaults."""
    defaults = {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    group = {**group, "lr": group.get("initial_lr", group.get("lr"))}
    chosen = {
        name: group[name]
        for name in names
        if name not in ("params", "first_moment") and group.get(name) is not None
    }
    return {name: value for name, value in chosen.items() if name == "lr" or value != defaults[name]}
