"""Several optimizers behind one."""

from __future__ import annotations

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparsewise import _torch
from sparsewise.backends.atomic import uninterrupted
from sparsewise.grad.ownership import Owner
from sparsewise.optim import checkpoint, dcp, scaling
from sparsewise.optim.methods import SparseOptimizer
from sparsewise.optim.rules import Group
from sparsewise.table.shard import NEEDS_OURS, shard_of


class _States(MutableMapping[Tensor, Any]):
    """The parts' states as one. Each edit goes to the part that holds the parameter."""

    def __init__(self, optimizers: tuple[Optimizer, ...]) -> None:
        self.optimizers = optimizers

    def _state_with(self, parameter: Tensor) -> MutableMapping[Tensor, Any]:
        for optimizer in self.optimizers:
            held = (each for group in optimizer.param_groups for each in group["params"])
            if parameter in optimizer.state or any(each is parameter for each in held):
                return optimizer.state
        raise KeyError(parameter)

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._state_with(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, state: Any) -> None:
        self._state_with(parameter)[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._state_with(parameter)[parameter]

    def __contains__(self, parameter: Any) -> bool:
        return any(parameter in optimizer.state for optimizer in self.optimizers)

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401  # indexing makes an entry

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for optimizer in self.optimizers for parameter in optimizer.state)

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self.optimizers)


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
    def state(self) -> _States:
        return _States(self.optimizers)

    @state.setter
    def state(self, state: Any) -> None:
        given = dict(state)
        self.state.clear()
        self.state.update(given)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Only where a part must not wait, because Lightning then refuses to clip."""
        scaling.check_for_scaler(self.param_groups)
        is_capturable = any(group.get("capturable") for group in self.param_groups)
        return is_capturable and all(map(_takes_verdict, self.optimizers))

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
        self._step([optimizer for optimizer in self.optimizers if optimizer not in searching])
        for optimizer in searching:
            optimizer.step(closure)
        return loss

    @uninterrupted
    def _step(self, optimizers: list[Optimizer]) -> None:
        verdict: dict[str, Any] = {
            name: vars(self)[name] for name in ("grad_scale", "found_inf") if name in vars(self)
        }
        # So that a refusal changes nothing: others go first, and ours have made their checks by then.
        optimizers = sorted(optimizers, key=_is_ours)
        _check_steps(optimizers[1:])
        for optimizer in optimizers:
            vars(optimizer).update(verdict)  # as GradScaler gave it to this one
            try:
                optimizer.step()
            finally:
                for name in verdict:
                    del vars(optimizer)[name]

    def _check_step(self) -> None:
        _check_steps(self.optimizers)

    def state_dict(self) -> dict[str, Any]:
        for pre_hook in _torch.checkpoint_hooks(self, "state_dict_pre"):
            pre_hook(self)
        parts = [optimizer.state_dict() for optimizer in self.optimizers]
        saved: dict[str, Any] = dcp.Packable(self._with_header(parts), dcp.joined)
        for post_hook in _torch.checkpoint_hooks(self, "state_dict_post"):
            saved = post_hook(self, saved) or saved
        return saved

    def _with_header(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        header = {"format": checkpoint.FORMAT, "shapes": checkpoint.shapes_of(self.param_groups)}
        return {"optimizers": parts, "sparsewise": header}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(state_dict.get("param_groups", ())) == len(self.param_groups):  # in torch's layout
            state_dict = self._with_header(dcp.divided(state_dict, self.optimizers))
        for pre_hook in _torch.checkpoint_hooks(self, "load_state_dict_pre"):
            state_dict = pre_hook(self, dict(state_dict)) or state_dict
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


def _takes_verdict(optimizer: Optimizer) -> bool:
    if isinstance(optimizer, SparseOptimizer):  # asking it would check its gradients again
        return scaling.all_capturable(optimizer.param_groups)
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def _is_ours(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, SparseOptimizer | Combined)


def _check_steps(optimizers: Iterable[Any]) -> None:
    for optimizer in filter(_is_ours, optimizers):
        optimizer._check_step()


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
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if any(map(shard_of, parameters)) and not _is_ours(optimizer):
            raise ValueError(f"Optimizer {index} holds a sharded table. {NEEDS_OURS}")
        if not all(group["params"] for group in optimizer.param_groups):
            warnings.warn(
                f"Optimizer {index} has an empty parameter group. If it was given a generator that had already "
                "been used up, pass a list instead.",
                stacklevel=2,
            )
    return Combined(optimizers)
