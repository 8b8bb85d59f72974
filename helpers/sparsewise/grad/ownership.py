"""Gives each parameter a sparse gradient of its own, with one stored row per distinct id.

torch's sparse gradients share memory with each other and with the batch's ids, and hold duplicates. By the
time of `step()`, GradScaler and DDP have already worked on them, so they are mended as they arrive.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise._torch import never_compiled
from sparsewise.backends import backend_for, is_capturing
from sparsewise.backends.formula import LOW_PRECISION
from sparsewise.grad import summing
from sparsewise.grad.pile import Pile

_WORTH_A_PILE = 3  # times the rows of the arriving gradient


class Hook:
    """Holds its owner weakly, or the parameter would keep it alive."""

    def __init__(self, owner: Owner) -> None:
        self.owner = weakref.ref(owner)

    @never_compiled  # a compiled training step would trace the kernels
    def __call__(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse and (owner := self.owner()) is not None:
            owner.receive(gradient)

    @never_compiled
    def before_adding(self, arriving: tuple[Tensor | None]) -> tuple[Tensor] | None:
        owner = self.owner()
        return None if owner is None else owner.join(arriving[0])


def owner_of(parameter: Tensor) -> Owner | None:
    for hook in _torch.gradient_hooks(parameter):
        if type(hook) is Hook and (owner := hook.owner()) is not None:
            return owner
    return None


def may_wait(parameter: Tensor) -> bool:
    """False inside a CUDA graph's capture, and while a capturable optimizer holds it."""
    owner = owner_of(parameter)
    return not is_capturing(parameter) and (owner is None or not owner.is_capturable())


def _sum_may_wait(parameter: Tensor, gradient: Tensor) -> bool:
    return may_wait(parameter) or not backend_for(gradient._values()).ON_DEVICE


class Owner:
    """Shared by the optimizers and wrappers that hold a parameter. The hook goes with the last of them."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter, self.identity = parameter, 0
        self.capturable_in: weakref.ref[Any] | None = None  # an optimizer
        self.was_matched = False  # by one of its optimizers' `match_dense`
        self._has_received = False  # a sparse gradient, since the last step
        self._joining: tuple[Any, Any] | None = None  # autograd's node, kept alive, and our hook on it
        self._pile: Pile | None = None

    @classmethod
    @never_compiled
    def of(cls, parameters: Iterable[Tensor]) -> list[Owner]:
        owners = [owner_of(parameter) or cls(parameter) for parameter in parameters]
        for owner in owners:
            owner.connect()
        return owners

    def connect(self) -> None:
        """Get ready for the next backward pass.

        It runs on every step, because `model.to()` or a lazy module can swap the tensor that has the hook.
        """
        parameter = self.parameter
        if self._joining is not None:
            self.let_go()
        if _torch.identity(parameter) != self.identity:
            self._attach_hook()
        self._has_received = False
        gradient = parameter.grad
        if gradient is not None and _torch_cannot_add(gradient) and parameter.requires_grad:
            self._start_joining(_torch.gradient_edge(parameter).node)

    def _attach_hook(self) -> None:
        parameter = self.parameter
        if owner_of(parameter):
            _torch.reconnect_gradient_hooks(parameter)
        elif parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex()):
            if torch.nn.parameter.is_lazy(parameter):
                return
            trainable = parameter.requires_grad
            parameter.requires_grad_(True)  # a frozen parameter takes no hook, but may be unfrozen later
            weakref.finalize(self, parameter.register_post_accumulate_grad_hook(Hook(self)).remove)
            parameter.requires_grad_(trainable)
        self.identity = _torch.identity(parameter)

    def is_capturable(self) -> bool:
        return self.capturable_in is not None and self.capturable_in() is not None

    def receive(self, gradient: Tensor) -> None:
        if not summing.claim(gradient):
            if not _torch.holds_data(gradient):
                return
            self.refill(summing.summed_copy(gradient, _sum_may_wait(self.parameter, gradient)))
        if self._has_received or _torch_cannot_add(gradient):
            self._start_joining(_torch.running_node())
        self._has_received = True

    def refill(self, contents: Tensor) -> None:
        """The gradient stays the same object, which the user may have kept."""
        held: Any = self.parameter.grad
        if held.requires_grad:
            self.parameter.grad = contents
        else:
            held.data = contents

    def _start_joining(self, node: Any) -> None:
        if hasattr(node, "variable") and (self._joining is None or self._joining[0] is not node):
            self._joining = node, node.register_prehook(Hook(self).before_adding)

    def let_go(self) -> None:
        """A node that outlives its step would remember the parameter's old shape and stream."""
        if self._joining is not None:
            self._joining[1].remove()
        self._pile = self._joining = None

    def join(self, new: Tensor | None) -> tuple[Tensor] | None:
        """Add `new` to the held gradient, and leave autograd an empty one to add."""
        held = self.parameter.grad
        if held is None or new is None or not (_has_plain_rows(held) and _has_plain_rows(new)):
            return None
        if not (self.parameter.requires_grad and self._joining and _torch.is_last_hook(self._joining[1])):
            return None  # autograd is about to drop `new`, or another hook to change it
        wait = _sum_may_wait(self.parameter, held)
        if wait and held._nnz() > _WORTH_A_PILE * new._nnz():
            if self._pile is None or not self._pile.is_behind(held):
                self._pile = Pile(held)
            rows, values = summing.rows_and_values(new)
            joined = self._pile.add(rows[0], values)
        else:
            ids = torch.cat([held._indices(), new._indices()], 1)
            sums = summing.summed(ids, torch.cat([held._values(), new._values()]), held.shape[0], wait)
            joined = summing.as_gradient(*sums, held.shape, wait, hand_over=True)
        self.refill(joined)
        return (torch.zeros_like(new),)


def _has_plain_rows(gradient: Tensor) -> bool:
    return gradient.is_sparse and gradient.sparse_dim() == 1 and not gradient.requires_grad


def _torch_cannot_add(gradient: Tensor) -> bool:
    return gradient.dtype in LOW_PRECISION and gradient.is_cpu and gradient.is_sparse


def as_list(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


@never_compiled
def coalesce_grads_(parameters: Tensor | Iterable[Tensor]) -> None:
    """Replace each sparse gradient by a coalesced one that shares no memory. Dense ones stay as they are.

    >>> table = torch.nn.Embedding(5, 1, sparse=True)
    >>> table(torch.tensor([3, 1, 3])).sum().backward()
    >>> coalesce_grads_(table.parameters())
    >>> table.weight.grad.indices().tolist(), table.weight.grad.values().tolist()
    ([[1, 3]], [[1.0], [2.0]])
    """
    for parameter in as_list(parameters):
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse and _torch.holds_data(gradient):
            owner, backend = owner_of(parameter), backend_for(gradient._values())
            wait = _sum_may_wait(parameter, gradient)
            # What a CUDA graph has summed must stay where its replays write.
            is_summed = backend.ON_DEVICE and backend.is_summed(gradient, gradient._indices())
            if owner is None:
                parameter.grad = summing.summed_copy(gradient, wait)
                parameter.grad.__class__ = type(gradient)  # a shard's has a class of its own
            elif not (is_summed or (wait and gradient.is_coalesced())):
                owner.refill(summing.summed_copy(gradient, wait))
