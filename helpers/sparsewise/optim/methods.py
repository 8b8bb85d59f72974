"""What the five optimizers offer besides the step."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from sparsewise import _torch
from sparsewise._torch import never_compiled
from sparsewise.backends.atomic import uninterrupted
from sparsewise.match_dense import stepping
from sparsewise.nn.sparsify import holders, looks_up_sparsely
from sparsewise.optim import checkpoint, dcp, options, rows
from sparsewise.optim.base import _Stepper
from sparsewise.optim.rules import Group
from sparsewise.table.state import Table


class SparseOptimizer(_Stepper):
    """What the five optimizers share."""

    def _entries(self) -> list[tuple[Tensor, Table, Group]]:
        return [(each, self._table(each, index), group) for index, each, group in self._each()]

    def _find(self, parameter: Tensor, refusal: str) -> tuple[Table, Group]:
        for index, held, group in self._each():
            if held is parameter:
                return self._table(parameter, index), group
        raise ValueError(refusal)

    @uninterrupted
    def match_dense(self, model: nn.Module) -> None:
        """From now on, train as the dense torch optimizer would, at sparse cost.

        A row catches up on the steps it missed when it is next looked up. Any other use of a table, or of its
        moments, first brings all rows up to date.
        """
        held, entries, tables = holders(model), self._entries(), []
        for parameter, table, group in entries:
            sparse = [layer for layer in held[parameter] if looks_up_sparsely(layer, parameter)]
            # A group of dense layers may use any option. Bare tables are checked at their first gradient.
            if sparse or len(self.param_groups) == 1:
                options.check_catch_up(group, self.rule, group["moments"])
            if sparse and len(sparse) == len(held[parameter]):
                tables.append((parameter, table))
        if any(held.values()) and not any(held[parameter] for parameter, _, _ in entries):
            raise ValueError(
                "The model holds none of this optimizer's parameters. Pass the model that it trains."
            )
        for parameter, table, _ in entries:
            table.holders.update(held[parameter])
        for parameter, table in tables:  # now, so that the first lookup takes the same path as all later ones
            stepping.match(parameter, table)
        self._matching.models.add(model)
        stepping.flush_before_scripting([model])
        for owner in self._owners.values():
            owner.was_matched = True
        self._matching.is_on = self._matching.was_called = True

    @uninterrupted
    def flush(self) -> None:
        """Bring every row and its moments up to date now, as any look at a whole table would."""
        for table in self._tables.values():
            table.flush()

    @uninterrupted
    def train_rows(self, parameter: Tensor, index: rows.Index | None) -> None:
        """Train only these rows: ids, a slice or a mask, or None for all. The others keep their bits."""
        refusal = "train_rows: this optimizer does not hold that parameter. Pass layer.weight."
        rows.train_only(parameter, *self._find(parameter, refusal), index)

    @uninterrupted
    def reset_rows(self, parameter: Tensor, index: rows.Index) -> None:
        """Start these rows' moments afresh: ids, a slice or a mask. Their weights are the caller's to set."""
        refusal = "reset_rows: this optimizer does not hold that parameter. Pass layer.weight."
        rows.reset(parameter, *self._find(parameter, refusal), index)

    @uninterrupted
    def resize(self, old: Tensor, new: Tensor, keep: rows.Index | None = None) -> None:
        """Train `new` in place of `old`. It begins with the rows `keep` of `old`, or all, which keep their state.

        Between two collections, that holds for each table by its name. Copying the old weights into `new` is the
        caller's job. For a table changed in place, pass it twice.
        """
        table, group = self._find(
            old, "resize: this optimizer does not hold `old`. Pass the parameter that was replaced."
        )
        if new is not old and any(parameter is new for _, parameter, _ in self._each()):
            raise ValueError(
                "resize: this optimizer holds `new` already. Call resize instead of add_param_group."
            )
        successor = rows.resized(old, new, table, group, keep)
        if (owner := self._owners.pop(old, None)) is not None:
            owner.let_go()
        self.state.pop(old, None)
        del self._tables[old]
        self._tables[new] = successor
        if successor.state:
            self.state[new] = successor.state
        group["params"][:] = [new if parameter is old else parameter for parameter in group["params"]]
        self._own([new], group)
        if table.lag is not None:
            stepping.match(new, successor)

    @uninterrupted
    def share_memory(self) -> None:
        """Create all state now, in shared memory, for forked workers to step together."""
        entries = self._entries()
        if any(group["moments"] == "touched" or "slots" in table.state for _, table, group in entries):
            raise ValueError(
                "share_memory: moments='touched' grows, which processes cannot share. Use 'full' or 'rowwise'."
            )
        for parameter, table, group in entries:
            rows.share(parameter, table, self.rule, group)
            self.state[parameter] = table.state

    @never_compiled
    def state_dict(self) -> dict[str, Any]:
        """torch's layout plus a "sparsewise" entry. As in torch, the tensors are the live ones, not copies."""
        self.flush()
        saved = checkpoint.write(super().state_dict(), self._entries(), self._matching.is_on)
        return dcp.packable(saved, self.param_groups, self.rule)

    @never_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this class or of torch's namesake; if it is refused, nothing changes."""
        state_dict = dcp.unpacked(state_dict)
        for pre_hook in _torch.checkpoint_hooks(self, "load_state_dict_pre"):
            state_dict = pre_hook(self, state_dict) or state_dict
        self.flush()
        self._adopt(checkpoint.read(state_dict, self.param_groups, self.rule))
        for post_hook in _torch.checkpoint_hooks(self, "load_state_dict_post"):
            post_hook(self)

    @uninterrupted
    def _adopt(self, loaded: checkpoint.Loaded) -> None:
        for group, saved in zip(self.param_groups, loaded.groups, strict=True):
            group.update(saved)
            self._own(group["params"], group)
        self.state.clear()
        self.state.update(loaded.states)
        for parameter, table, _ in self._entries():
            table.settle()
            if loaded.masks is not None:
                table.train_only(parameter, loaded.masks.get(parameter))
        self._matching.is_on = self._matching.was_called or loaded.matches_dense

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "param_groups": self.param_groups, "checkpoint": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "checkpoint" not in state:  # as in `__setstate__({"state": defaultdict(dict)})`, which resets it
            return super().__setstate__(state)
        super().__setstate__({"defaults": state["defaults"], "param_groups": state["param_groups"]})
        self.state = defaultdict(dict)
        self._start()
        self.load_state_dict(state["checkpoint"])
