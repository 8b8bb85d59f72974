"""The five optimizers: torch's arguments and defaults, plus `moments`, `max_grad_norm` and `offload`.

The module is private so that packages which list `Optimizer`'s subclasses by name, as PyKEEN does, skip these.
"""

from __future__ import annotations

from typing import Any, Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT

from sparsewise.optim import rules
from sparsewise.optim.methods import SparseOptimizer

Moments = Literal["full", "touched", "rowwise"]


def _arguments(scope: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in scope.items() if name not in ("self", "__class__")}


class SGD(SparseOptimizer):
    """`torch.optim.SGD` for sparse and dense gradients. Momentum and weight decay cost only the batch's rows.

    `moments`, `max_grad_norm`, `offload` and `capturable` are explained by `help(sparsewise.Adam)`.
    """

    rule = rules.SGDRule()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        moments: Moments = "full",
        max_grad_norm: float | None = None,
        offload: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(**_arguments(locals()))


class Adagrad(SparseOptimizer):
    """`torch.optim.Adagrad` for sparse and dense gradients; `moments="rowwise"` is row-wise Adagrad.

    `moments`, `max_grad_norm`, `offload` and `capturable` are explained by `help(sparsewise.Adam)`.
    """

    rule = rules.AdagradRule()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        moments: Moments = "full",
        max_grad_norm: float | None = None,
        offload: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(**_arguments(locals()))


class RMSprop(SparseOptimizer):
    """`torch.optim.RMSprop` for sparse and dense gradients.

    `moments`, `max_grad_norm` and `offload` are explained by `help(sparsewise.Adam)`.
    """

    rule = rules.RMSpropRule()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        moments: Moments = "full",
        max_grad_norm: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(**_arguments(locals()))


class Adam(SparseOptimizer):
    """Adam for a model that has both sparse and dense gradients.

    A dense gradient gets torch's own update. A sparse one updates only the rows that it holds, so the others get
    no momentum and no weight decay. Call `match_dense(model)` to train as dense Adam would.

    It takes the arguments of `torch.optim.Adam`, and:

    Args:
        moments: How a table's moments are stored. "full" keeps two copies of the table. "touched" keeps them only
            for rows that have had a gradient, with the same result. "rowwise" shares one second moment in a row.
        max_grad_norm: Clip the joint norm of all gradients inside `step`, after GradScaler has unscaled them.
        offload: Keep a GPU table's moments in host memory.
        first_moment: With "rowwise" and beta1 = 0 no first moment is kept. Pass True to keep it anyway, for a
            scheduler that raises beta1 later.
        capturable: As in torch, the step never waits for the device, so a CUDA graph can hold it. A bad id is then
            a device assert.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Embedding(4, 2, sparse=True), torch.nn.Linear(2, 1))
    >>> optimizer = Adam(model.parameters(), lr=0.1)
    >>> before = model[0].weight.detach().clone()
    >>> model(torch.tensor([1, 3])).sum().backward()
    >>> optimizer.step()
    >>> (model[0].weight != before).any(1)
    tensor([False,  True, False,  True])
    """

    rule = rules.AdamRule()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        moments: Moments = "full",
        max_grad_norm: float | None = None,
        offload: bool = False,
        first_moment: bool | None = None,
    ) -> None:
        super().__init__(**_arguments(locals()))


class AdamW(Adam):
    """`torch.optim.AdamW` for sparse and dense gradients. Weight decay reaches all rows only with `match_dense`.

    `moments`, `max_grad_norm`, `offload` and `first_moment` are explained by `help(sparsewise.Adam)`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        moments: Moments = "full",
        max_grad_norm: float | None = None,
        offload: bool = False,
        first_moment: bool | None = None,
        decoupled_weight_decay: bool = True,
    ) -> None:
        """The last argument lets an optimizer be rebuilt from its group's options."""
        if not decoupled_weight_decay:
            raise ValueError("AdamW always decouples its weight decay. Use Adam for the other kind.")
        super().__init__(**_arguments(locals()))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:  # as in torch, an Adam checkpoint does not turn AdamW into Adam
            group["decoupled_weight_decay"] = True
