"""Puts faults into words, with code in the reader's own names that keeps the reader's own options."""

from __future__ import annotations

import inspect
from typing import Any

from torch.optim import Optimizer

from sparsewise.diagnosis.catalogue import CATALOGUE
from sparsewise.diagnosis.names import Named, Names, items_in
from sparsewise.diagnosis.report import Finding, Report
from sparsewise.diagnosis.training import OURS, Adam, AdamW, Seen, Training, parameters_of, parts_of

_MOST_LISTED = 8
_NAMESAKES = {"SparseAdam": Adam, **{kind.__name__: kind for kind in OURS}}


def as_code(options: dict[str, Any]) -> str:
    return "".join(f", {name}={_plain(value)!r}" for name, value in options.items())


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value


class Wording:
    def __init__(self, training: Training, variables: Named) -> None:
        self.training, self.names = training, Names(training.model, variables)
        self.model, given = self.names.of(training.model), training.given
        # What the reader's variables do not name is reached through the optimizers.
        self.names.add(items_in("optimizers", given) if len(given) > 1 else [])
        for optimizer in [*given, *training.optimizers]:
            self.names.add([("optimizer", optimizer)])
            for number, group in enumerate(optimizer.param_groups):
                self.names.add(items_in(self._listed_in(optimizer, number), group["params"]))
        # A rebuilt optimizer leaves out the stale parameters, and takes the orphans where it has lost any.
        self.orphans = [each.parameter for each in training.found("not-in-optimizer")]
        gone = training.found("stale-parameter", "meta-parameter")
        self.stale = {each.parameter for each in gone} - training.in_model.keys()
        with_a_gap = (
            (optimizer, group)
            for optimizer in given
            for group in optimizer.param_groups
            if self.stale & {*group["params"]} or not group["params"]
        )
        self.heir, self.heirs_group = next(with_a_gap, (given[0], given[0].param_groups[-1]))

    def report(self, calls: int) -> Report:
        """The error that ended the run comes first, and the rest in the catalogue's order."""
        in_order = sorted(self.training.found(*CATALOGUE), key=lambda seen: "error" not in seen.facts)
        return Report([self._finding(seen) for seen in in_order], calls)

    def _finding(self, seen: Seen) -> Finding:
        training, names = self.training, self.names
        fault, holder = CATALOGUE[seen.code], self._holder(seen)
        label = "The optimizer" if seen.optimizer is None else training.label(seen.optimizer)
        cause = fault.cause.format(optimizer=label, **seen.facts)
        if "error" in seen.facts:
            cause += f" {seen.facts['error']}"
        weight = "table.weight" if seen.parameter is None else names.of(seen.parameter, "table.weight")
        table = weight.rpartition(".")[0]
        if name := training.in_model.get(seen.parameter):
            table = names.of(dict(training.model.named_modules())[name.rpartition(".")[0]])
        remedy = fault.remedy.format(
            model=self.model,
            weight=weight,
            table=table,
            holder=names.of(holder),
            ours=self._ours(holder),
            ours_touched=self._ours(holder, moments="touched"),
            combined=f"optimizer = sw.combine({', '.join(map(names.of, training.given))})",
            lr=_options(holder.param_groups[0], None).get("lr", 1e-3),
            device=repr(next((each.device.type for each in training.in_model), "cpu")),
            **seen.facts,
        )
        shown = None if seen.parameter is None else name or weight
        return Finding(seen.code, shown, cause, remedy, fault.chapters[0])

    def _holder(self, seen: Seen) -> Optimizer:
        """The optimizer that the remedy should speak of."""
        for optimizer in [*self.training.given, *self.training.optimizers]:
            if seen.optimizer in {*parts_of(optimizer)}:
                return optimizer
            if seen.optimizer is None and seen.parameter in {*parameters_of(optimizer)}:
                return optimizer
        return self.heir

    def _listed_in(self, optimizer: Optimizer, number: int) -> str:
        return f"{self.names.of(optimizer)}.param_groups[{number}]['params']"

    def _ours(self, optimizer: Optimizer, **more: object) -> str:
        """The statement that builds its namesake of ours, with the same groups and options."""
        namesake, groups = _NAMESAKES.get(type(next(parts_of(optimizer))).__name__), []
        for number, group in enumerate(optimizer.param_groups):
            wanted: list[Any] = [each for each in group["params"] if each not in self.stale]
            wanted += self.orphans if group is self.heirs_group else []
            if not wanted:
                continue
            if {*wanted} == self.training.in_model.keys():
                parameters = f"{self.model}.parameters()"
            elif len(wanted) > _MOST_LISTED and {*wanted} == {*group["params"]}:
                parameters = self._listed_in(optimizer, number)
            else:
                parameters = f"[{', '.join(self.names.of(each, 'table.weight') for each in wanted)}]"
            groups.append(parameters + as_code(_options(group, namesake) | more))
        arguments = groups[0] if groups else f"{self.model}.parameters()"
        if len(groups) > 1:
            arguments = f"[{', '.join(f'dict(params={group})' for group in groups)}]"
        return f"{self.names.of(optimizer)} = sw.{(namesake or AdamW).__name__}({arguments})"


def _options(group: dict[str, Any], namesake: type | None) -> dict[str, Any]:
    """The rate from before any schedule, and what differs from the namesake's defaults. With none, only decay."""
    arguments = inspect.signature(namesake or AdamW).parameters
    options = {"lr": group.get("initial_lr", group.get("lr"))}
    for name in arguments if namesake else ["weight_decay"]:
        if name not in ("params", "lr", "first_moment") and group.get(name) != arguments[name].default:
            options[name] = group.get(name)
    return {name: value for name, value in options.items() if value is not None}
