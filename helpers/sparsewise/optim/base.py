"""The optimizer that routes each parameter by its gradient: dense ones to torch, sparse ones to a backend."""

from __future__ import annotations

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from sparsewise import _torch
from sparsewise._torch import hooked_on_demand, never_compiled
from sparsewise.backends.atomic import all_at_once, before_ctrl_c
from sparsewise.grad.clipping import clip_grad_norm_
from sparsewise.grad.ownership import Owner, coalesce_grads_
from sparsewise.match_dense import views
from sparsewise.match_dense.guard import guard
from sparsewise.nn.sparsify import holders, looks_up, notice_adapters
from sparsewise.optim import checkpoint, dcp, options, rows
from sparsewise.optim.rules import Group, Rule
from sparsewise.optim.steps import DenseStep, RowStep, take_over
from sparsewise.table import moments
from sparsewise.table.state import Table, table_of

_STEPS_BEFORE_UNUSED = 20


class SparseOptimizer(torch.optim.Optimizer):
    """What the five optimizers share."""

    rule: ClassVar[Rule]

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        # Left out while unset: torch.distributed.checkpoint demands each of a group's keys of an older checkpoint.
        defaults = {
            name: value for name, value in defaults.items() if value or name not in self.rule.optional
        }
        options.check_values(defaults, self.rule)
        self._start()
        super().__init__(params, defaults)
        notice_adapters()

    def _start(self) -> None:
        self._tables: dict[Tensor, Table] = {}
        self._owners: dict[Tensor, Owner] = {}
        self._matches_dense = False  # by a call, or by a checkpoint
        self._has_model = False
        self._is_primed = False
        self._steps_taken = 0
        self._ever_had_gradient: set[int] = set()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler then hands over its verdict instead of waiting for it. Lightning would refuse to clip."""
        return all(group.get("capturable") for group in self.param_groups)

    def _each(self) -> Iterator[tuple[int, Tensor, Group]]:
        pairs = ((parameter, group) for group in self.param_groups for parameter in group["params"])
        return ((index, *pair) for index, pair in enumerate(pairs))

    def _find(self, parameter: Tensor, refusal: str) -> tuple[Table, Group]:
        for index, held, group in self._each():
            if held is parameter:
                return self._table(parameter, index), group
        raise ValueError(refusal)

    def _table(self, parameter: Tensor, index: int) -> Table:
        """Trainers replace `state[parameter]` by a copy, and users clear it, so the table follows that."""
        if self._is_primed:
            self._unprime()
        state, table = self.state.get(parameter), self._tables.get(parameter)
        if table is None:
            table = self._tables[parameter] = Table({}, self.rule.keys, index + 1, self)
        if state is not table.state and (state or table.state):
            if not state:
                table.locked(table.flush, parameter)
            table.state = state or {}
        return table

    @never_compiled
    def _own(self, groups: list[Group]) -> None:
        for group in groups:
            self._owners.update(zip(group["params"], Owner.of(group["params"]), strict=True))
            for parameter in group["params"]:
                _torch.marks(parameter)["capturable"] = weakref.ref(self) if group.get("capturable") else None

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        options.check_names(
            group, {**dict.fromkeys(self.rule.optional), **self.defaults}, type(self).__name__
        )
        options.check_values(group, self.rule)
        if self.param_groups and group["max_grad_norm"] != self.param_groups[0]["max_grad_norm"]:
            raise ValueError(
                "max_grad_norm bounds the norm of all groups together. Pass it to the constructor."
            )
        if "betas" in group and group.get("first_moment") is None:
            group["first_moment"] = not options.drops_first_moment(group)
        if not group["params"]:
            warnings.warn(
                f"Parameter group {len(self.param_groups)} is empty. If it was given a generator that had "
                "already been used up, pass a list instead.",
                stacklevel=3,
            )
        self.param_groups.append(group)
        self._own([group])

    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. All checks come before the first change."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's, whose profiler label alone costs a tenth of a small step."""
        for owner in self._owners.values():
            owner.connect()
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @never_compiled
    def _step(self) -> None:
        if self._is_primed or not self.state:
            self._unprime()
            if dcp.is_calling():
                return self._prime()
        if self._matches_dense and not self._has_model:
            raise RuntimeError(
                "This optimizer's state is from a run with match_dense. Call optimizer.match_dense(model) "
                "before stepping on, or the tables would train differently from here."
            )
        if not self._steps_taken:
            self._check_first_step()
        steps, given = self._plan(), vars(self)
        scale, max_norm = given.get("grad_scale"), self.param_groups[0]["max_grad_norm"]
        if scale is not None or max_norm is not None:
            self._scale_gradients(steps, scale, max_norm)
            steps = self._plan(again=True)
        for each in steps:
            each.prepare()
        if len(steps) == 1 and isinstance(steps[0], RowStep):  # which is atomic by itself
            steps[0].run(given.get("found_inf"))
        else:
            before_ctrl_c(lambda: [each.run(given.get("found_inf")) for each in steps])
        self._steps_taken += 1
        if self._steps_taken == _STEPS_BEFORE_UNUSED:
            self._warn_of_unused_tables()

    def _check_first_step(self) -> None:
        trained = {parameter: group for _, parameter, group in self._each() if parameter.requires_grad}
        if (meta := [each for each in trained if each.is_meta]) and all(each.grad is None for each in meta):
            raise RuntimeError(
                "This optimizer holds parameters on the meta device, which have no values to train. "
                "Build it after to_empty() or load_state_dict(assign=True) has replaced them."
            )
        gradients = {each: each.grad for each in trained if each.grad is not None and each.dim() > 1}
        largest = max(gradients, key=lambda each: each.numel(), default=None)
        if largest is not None and trained[largest]["moments"] == "rowwise":
            table = self._tables.get(largest)
            if not gradients[largest].is_sparse and (table is None or table.trainable is None):
                warnings.warn(
                    f"The largest parameter, of shape {tuple(largest.shape)}, gets full moments in spite of "
                    "moments='rowwise', because its gradient is dense. If it is a table, it needs sparse=True and "
                    "must not be tied to an output layer; sparsewise.diagnose tells which.",
                    stacklevel=2,
                )

    def _prime(self) -> None:
        """In place of a step on dense zeros, which would decide `moments`, show only the keys that it would make."""
        self._is_primed = True
        self.state.update(
            {p: dict.fromkeys(dcp.plain_keys(self.rule, group)) for _, p, group in self._each()}
        )

    def _unprime(self) -> None:
        if self._is_primed:
            all_at_once(partial(self.state.clear), partial(setattr, self, "_is_primed", False))

    def _plan(self, again: bool = False) -> list[DenseStep | RowStep]:
        """torch's updates come first: they make checks of their own."""
        by_torch: list[DenseStep | RowStep] = []
        fresh: dict[Tensor, moments.State] = {}
        by_rows, index, rule, matched = [], -1, self.rule, self._matches_dense
        for group in self.param_groups:
            dense = None
            for parameter in group["params"]:
                index += 1
                if (gradient := parameter.grad) is None:
                    continue
                self._ever_had_gradient.add(index)
                if not (table := self._table(parameter, index)).state:
                    fresh[parameter] = table.state
                if gradient.is_sparse and not gradient.sparse_dim():
                    gradient = parameter.grad = gradient.to_dense()
                if not gradient.is_sparse and gradient.layout != torch.strided:
                    raise TypeError(
                        f"A gradient has layout {gradient.layout}. Convert it with to_sparse_coo()."
                    )
                if not again:
                    self._look_after(parameter, table, group)
                if gradient.is_sparse or not DenseStep.takes(parameter, table, rule, group):
                    by_rows.append(RowStep(parameter, gradient, table, rule, group, matched))
                else:
                    if dense is None:
                        by_torch.append(dense := DenseStep(rule, group))
                    dense.tables[parameter] = table
        self.state.update(fresh)  # only now that nothing was refused
        return by_torch + by_rows

    def _look_after(self, parameter: Tensor, table: Table, group: Group) -> None:
        # A capturable parameter's memory, which has the mark that says so, may have moved.
        if (owner := self._owners.get(parameter)) is None or group.get("capturable"):
            self._own([{**group, "params": [parameter]}])
            owner = self._owners[parameter]
        owner.connect()
        if self._matches_dense:
            views.count_passes(parameter, table)
        elif not table.state and self._was_matched(parameter):
            warnings.warn(
                f"A table of shape {tuple(parameter.shape)} was under match_dense, but this optimizer is not, so "
                "its rows now train lazily. If it was rebuilt from the first, call its match_dense(model) too.",
                stacklevel=2,
            )

    def _notes(self, parameter: Tensor) -> tuple[dict[str, Any], ...]:
        """The first outlives this optimizer, and the second the parameter's memory. No pickle holds either."""
        return _torch.marks(parameter), vars(Owner.of([parameter])[0])

    def _was_matched(self, parameter: Tensor) -> bool:
        found = [notes.pop("was matched", False) for notes in self._notes(parameter)]
        return any(found) and parameter.grad is not None and parameter.grad.is_sparse

    def _scale_gradients(
        self, steps: list[DenseStep | RowStep], scale: Tensor | None, max_norm: float | None
    ) -> None:
        parameters = [parameter for each in steps for parameter in each.tables]
        coalesce_grads_(parameters)
        gradients = {p: p.grad.detach() for p in parameters if p.grad is not None}
        if scale is not None:
            for gradient in gradients.values():
                (gradient._values() if gradient.is_sparse else gradient).div_(scale.to(gradient.device))
        if max_norm is not None:
            for parameter, gradient in gradients.items():
                rows.zero_frozen(gradient, self._tables[parameter])
            clip_grad_norm_(parameters, max_norm)

    def _warn_of_unused_tables(self) -> None:
        unused = [
            tuple(parameter.shape)
            for index, parameter, _ in self._each()
            if parameter.requires_grad and parameter.dim() > 1 and index not in self._ever_had_gradient
        ]
        if unused:
            warnings.warn(
                f"Parameters of shape {', '.join(map(str, unused))} got no gradient in {self._steps_taken} steps. "
                "They may be unused, detached or replaced; sparsewise.diagnose tells which.",
                stacklevel=2,
            )

    @never_compiled
    def match_dense(self, model: nn.Module) -> None:
        """From now on, train as the dense torch optimizer would, at sparse cost.

        A row catches up on the steps it missed when it is next used. Whatever reads or writes a table finds it as
        dense training has it.
        """
        held, tables = holders(model), []
        for index, parameter, group in self._each():
            sparse = [module for module in held[parameter] if looks_up(module, parameter) and module.sparse]
            # A group of dense layers may use any option. Bare tables are checked at their first gradient.
            if sparse or len(self.param_groups) == 1:
                options.check_catch_up(group, self.rule, group["moments"])
            if sparse and len(sparse) == len(held[parameter]):
                tables.append((parameter, self._table(parameter, index)))
        if any(held.values()) and not any(held[parameter] for _, parameter, _ in self._each()):
            raise ValueError(
                "The model holds none of this optimizer's parameters. Pass the model that it trains."
            )
        for parameter, table in tables:  # now, so that the first lookup takes the same path as all later ones
            if _torch.holds_data(parameter):
                take_over(parameter, table)
                table.locked(table.attach, parameter)
                guard(parameter)
        for _, parameter, _ in self._each():  # any of them may get a sparse gradient later
            for notes in self._notes(parameter):
                notes["was matched"] = True
        self._matches_dense = self._has_model = True

    @never_compiled
    def flush(self) -> None:
        """Bring every row up to date in place. In a distributed run, call it on all ranks or on none."""
        with _torch.outside_tracers():
            for index, parameter, _ in self._each():
                (table := self._table(parameter, index)).locked(table.flush, parameter)

    @never_compiled
    def train_rows(self, parameter: Tensor, index: rows.Index | None) -> None:
        """Train only these rows: ids, a slice or a mask, or None for all. The others keep their bits."""
        table, group = self._find(
            parameter, "train_rows: this optimizer does not hold that parameter. Pass layer.weight."
        )
        table.locked(rows.train_rows, parameter, table, group, index)

    @never_compiled
    def resize(self, old: Tensor, new: Tensor, keep: rows.Index | None = None) -> None:
        """Train `new` in place of `old`. It begins with the rows `keep` of `old`, or all, which keep their state.

        Copying the old weights into `new` is the caller's job. For a table changed in place, pass it twice.
        """
        table, group = self._find(
            old, "resize: this optimizer does not hold `old`. Pass the parameter that was replaced."
        )
        if new is not old and any(parameter is new for _, parameter, _ in self._each()):
            raise ValueError(
                "resize: this optimizer holds `new` already. Call resize instead of add_param_group."
            )
        state, trainable = table.locked(rows.resized, old, new, table, group, keep)
        successor = Table(state, self.rule.keys, table.seed, self)
        successor.trainable, successor.offload = trainable, table.offload
        parameters = [new if parameter is old else parameter for parameter in group["params"]]
        all_at_once(
            *(partial(held.pop, old, None) for held in (self.state, self._tables, self._owners)),
            partial(self.state.update, {new: state} if state else {}),
            partial(self._tables.update, {new: successor}),
            partial(group["params"].__setitem__, slice(None), parameters),
        )
        self._own([group])
        self._owners[new].accumulator = None  # autograd's record of the old shape

    @never_compiled
    def share_memory(self) -> None:
        """Create all state now, in shared memory, for forked workers to step together."""
        found = [
            (parameter, self._table(parameter, index), group) for index, parameter, group in self._each()
        ]
        for _, table, group in found:
            rows.check_sharing(group, table)
        for parameter, table, group in found:
            table.locked(rows.share, parameter, table, self.rule, group)
            self.state[parameter] = table.state

    @never_compiled
    def state_dict(self) -> dict[str, Any]:
        """torch's layout plus a "sparsewise" entry. As in torch, the tensors are the live ones, not copies."""
        primed = self._is_primed
        tables = {index: self._table(parameter, index) for index, parameter, _ in self._each()}
        missed = {index: table.locked(checkpoint.missed_steps, table) for index, table in tables.items()}
        for table in tables.values():
            table.wait_for_device()
        saved = super().state_dict()
        saved["state"] = {key: moments.for_saving(state) for key, state in saved["state"].items() if state}
        saved["sparsewise"] = {
            "format": checkpoint.FORMAT,
            "shapes": checkpoint.shapes_of(self.param_groups),
            "match_dense": self._matches_dense,
            "missed_steps": {index: steps for index, steps in missed.items() if steps},
            "train_rows": {
                index: table.trainable for index, table in tables.items() if table.trainable is not None
            },
        }
        if not dcp.is_calling():
            return saved
        if primed:
            self._prime()
        return dcp.packed(saved, self.param_groups, self.rule)

    @never_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this class or of torch's namesake; if it is refused, nothing changes."""
        state_dict = dict(state_dict)
        for pre_hook in _torch.checkpoint_hooks(self, "load_state_dict_pre"):
            state_dict = pre_hook(self, state_dict) or state_dict
        state_dict = dcp.unpacked(state_dict)
        groups, states = checkpoint.read(state_dict, self.param_groups, self.rule)
        header, tables = state_dict.get("sparsewise", {}), {}
        for index, parameter, _ in self._each():
            table = tables[parameter] = Table(states.get(parameter, {}), self.rule.keys, index + 1, self)
            if "train_rows" not in header and parameter in self._tables:  # a checkpoint that has no say in it
                table.trainable = self._tables[parameter].trainable
            table.offload = parameter.is_cuda and any(
                each.is_cpu and each.dim() for each in table.state.values()
            )
            checkpoint.read_table(table, parameter, header, index)
        for table in self._tables.values():  # the model keeps the weights that it has been showing
            table.locked(table.show)
            table.wait_for_device()
        matched = self._has_model or header.get("match_dense", False)
        all_at_once(
            *(partial(group.update, loaded) for group, loaded in zip(self.param_groups, groups, strict=True)),
            partial(self.state.clear),
            partial(self.state.update, states),
            partial(vars(self).update, _tables=tables, _matches_dense=matched, _is_primed=False),
        )
        for parameter, table in tables.items():
            if table_of(parameter) is not None:
                take_over(parameter, table)
                table.attach(parameter)
        self._own(self.param_groups)
        for post_hook in _torch.checkpoint_hooks(self, "load_state_dict_post"):
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "param_groups": self.param_groups, "checkpoint": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"defaults": state["defaults"], "param_groups": state["param_groups"]})
        self.state = defaultdict(dict)
        self._start()
        self.load_state_dict(state["checkpoint"])
