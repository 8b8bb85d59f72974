"""Several optimizers behind one."""

from __future__ import annotations

import inspect
import warnings
from collections import ChainMap, Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from sparsewise import _torch
from sparsewise.backends.atomic import before_ctrl_c
from sparsewise.grad.ownership import Owner
from sparsewise.optim import checkpoint, dcp
from sparsewise.optim.rules import Group


class Combined(Optimizer):
    """What `combine` returns. The parts are in `optimizers`."""

    def __init__(self, optimizers: tuple[Optimizer, ...]) -> None:
        self.__setstate__({"optimizers": optimizers})

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.optimizers: tuple[Optimizer, ...] = state["optimizers"]
        # Schedulers take an option in `defaults` to be in every group.
        first, *others = (optimizer.defaults for optimizer in self.optimizers)
        shared = {name: value for name, value in first.items() if all(name in other for other in others)}
        super().__setstate__({"defaults": shared})
        self._own()

    # Read afresh each time: loading a checkpoint gives torch's optimizers new groups and state.
    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property  # type: ignore[override]
    def state(self) -> ChainMap[torch.Tensor, Any]:
        return ChainMap(*(dict(optimizer.state) for optimizer in self.optimizers))

    @state.setter
    def state(self, state: Any) -> None:
        for optimizer in self.optimizers:
            optimizer.state.update({parameter: state[parameter] for parameter in optimizer.state})

    def _own(self) -> None:
        self._owners = Owner.of(parameter for group in self.param_groups for parameter in group["params"])

    def add_param_group(self, param_group: Group) -> None:
        raise TypeError(
            "Choose which optimizer gets the group: combined.optimizers[i].add_param_group(group)."
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._own()
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Call the closure once and step each optimizer; those that call it themselves, like LBFGS, go last."""
        searching = [optimizer for optimizer in self.optimizers if _needs_closure(optimizer)]
        if searching and closure is None:
            raise TypeError(f"{type(searching[0]).__name__} needs a closure. Call step(closure).")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        before_ctrl_c(
            lambda: [optimizer.step() for optimizer in self.optimizers if optimizer not in searching]
        )
        for optimizer in searching:
            optimizer.step(closure)
        return loss

    def state_dict(self) -> dict[str, Any]:
        for pre_hook in _torch.checkpoint_hooks(self, "state_dict_pre"):
            pre_hook(self)
        parts = [optimizer.state_dict() for optimizer in self.optimizers]
        saved = dcp.joined(parts) if dcp.is_calling() else self._with_header(parts)
        for post_hook in _torch.checkpoint_hooks(self, "state_dict_post"):
            saved = post_hook(self, saved) or saved
        return saved

    def _with_header(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        header = {"format": checkpoint.FORMAT, "shapes": checkpoint.shapes_of(self.param_groups)}
        return {"optimizers": parts, "sparsewise": header}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for pre_hook in _torch.checkpoint_hooks(self, "load_state_dict_pre"):
            state_dict = pre_hook(self, dict(state_dict)) or state_dict
        if (
            len(state_dict.get("param_groups", ())) == len(self.param_groups)
            and "sparsewise" not in state_dict
        ):
            state_dict = self._with_header(dcp.divided(state_dict, self.optimizers))
        header = checkpoint.header_of(state_dict, "optimizers", "sparsewise")
        if len(state_dict["optimizers"]) != len(self.optimizers):
            raise ValueError(
                f"The checkpoint holds {len(state_dict['optimizers'])} optimizers, not {len(self.optimizers)}. "
                "Combine the same optimizers as the saved run did."
            )
        checkpoint.check_shapes(header["shapes"], self.param_groups)
        replaced = []
        try:
            for optimizer, saved in zip(self.optimizers, state_dict["optimizers"], strict=True):
                replaced.append((optimizer, optimizer.state_dict()))
                optimizer.load_state_dict(saved)
        except BaseException:
            for optimizer, previous in replaced:
                optimizer.load_state_dict(previous)
            raise
        for post_hook in _torch.checkpoint_hooks(self, "load_state_dict_post"):
            post_hook(self)


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def combine(*optimizers: Optimizer) -> Combined:
    """Any optimizers as one, with one step, scheduler, checkpoint and overflow decision.

    >>> table, head = torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 1)
    >>> optimizer = combine(torch.optim.SparseAdam(table.parameters()), torch.optim.AdamW(head.parameters()))
    >>> len(optimizer.param_groups)
    2
    """
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise TypeError("combine takes one or more optimizers as separate arguments: combine(first, second).")
    held = Counter(p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])
    if twice := [parameter for parameter, count in held.items() if count > 1]:
        raise ValueError(
            f"A parameter of shape {tuple(twice[0].shape)} is in more than one optimizer and would step twice. "
            "Give each parameter to one; split_parameters(model) divides them."
        )
    for index, optimizer in enumerate(optimizers):
        if not all(group["params"] for group in optimizer.param_groups):
            warnings.warn(
                f"Optimizer {index} has an empty parameter group. If it was given a generator that had already "
                "been used up, pass a list instead.",
                stacklevel=2,
            )
    return Combined(optimizers)
