"""Gives each parameter a sparse gradient of its own, with one stored row per distinct id.

torch's sparse gradients share memory with each other and with the batch's ids, and hold duplicates. By the
time of `step()`, GradScaler and DDP have already worked on them, so they are mended as they arrive.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise._torch import never_compiled
from sparsewise.backends import backend_for
from sparsewise.backends.formula import LOW_PRECISION
from sparsewise.grad.summing import may_wait, summed_copy


class Hook:
    """Holds its owner weakly, or the parameter would keep it alive."""

    def __init__(self, owner: Owner) -> None:
        self.owner = weakref.ref(owner)

    @classmethod
    def on(cls, parameter: Tensor) -> Hook | None:
        return next(
            (hook for hook in _torch.gradient_hooks(parameter) if isinstance(hook, cls) and hook.owner()),
            None,
        )

    @never_compiled  # a compiled training step would trace the kernels
    def __call__(self, parameter: Tensor) -> None:
        gradient, owner = parameter.grad, self.owner()
        if owner is None or gradient is None or not gradient.is_sparse:
            return
        coalesced = _torch.marks(gradient._values()).pop("handed over", None)
        if coalesced is not None:
            gradient._coalesced_(coalesced)  # autograd drops the flag when it stores a gradient
        elif _torch.holds_data(gradient):
            parameter.grad = summed_copy(parameter, gradient)
        if gradient.dtype in LOW_PRECISION and gradient.is_cpu:
            owner.accumulate_for_torch()


@never_compiled
def _join(parameter: Tensor, arriving: tuple[Tensor | None]) -> tuple[Tensor] | None:
    held, (new,) = parameter.grad, arriving
    if held is None or new is None or not (held.is_sparse and new.is_sparse):
        return None
    joined = (held.float() + new.float()).coalesce().to(held.dtype)
    parameter.grad = None
    return (joined,)


class Owner:
    """Shared by the optimizers and wrappers that hold a parameter. The hook goes with the last of them."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter, self.identity = parameter, 0
        self.accumulator: Any = None

    @classmethod
    @never_compiled
    def of(cls, parameters: Iterable[Tensor]) -> list[Owner]:
        owners = [
            ((hook := Hook.on(parameter)) and hook.owner()) or cls(parameter) for parameter in parameters
        ]
        for owner in owners:
            owner.connect()
        return owners

    def connect(self) -> None:
        """Cheap to repeat, which it needs: a lazy module or `model.to` may put another tensor in the parameter."""
        parameter = self.parameter
        if (identity := _torch.identity(parameter)) == self.identity:
            return
        if Hook.on(parameter):
            _torch.reconnect_gradient_hooks(parameter)
        elif parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex()):
            if torch.nn.parameter.is_lazy(parameter):
                return
            trainable = parameter.requires_grad
            parameter.requires_grad_(True)  # a frozen parameter takes no hook, but may be unfrozen later
            weakref.finalize(self, parameter.register_post_accumulate_grad_hook(Hook(self)).remove)
            parameter.requires_grad_(trainable)
        self.identity, self.accumulator = identity, None

    def accumulate_for_torch(self) -> None:
        """torch lacks some CPU kernels to add two 16-bit sparse tensors, so join them before it tries."""
        node = torch.autograd.graph.get_gradient_edge(self.parameter).node
        if node is not self.accumulator:
            node.register_prehook(partial(_join, self.parameter))
            self.accumulator = node  # the hook lives only as long as its node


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
            owned, backend = (hook := Hook.on(parameter)) and hook.owner(), backend_for(parameter)
            summed = gradient.is_coalesced() if may_wait(parameter, backend) else backend.is_summed(gradient)
            if not (owned and summed):
                parameter.grad = summed_copy(parameter, gradient)
