"""Makes stock GradScaler skip a step on all ranks or on none. It looks only at its own rank's gradients."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsewise import _torch
from sparsewise.distributed.deal import Deal
from sparsewise.grad.ownership import owner_of
from sparsewise.table.shard import NEEDS_OURS


def watch_gradient(deal: Deal, weight: Tensor) -> None:
    trainable = weight.requires_grad
    weight.requires_grad_(True)  # a frozen table takes no hook, but may be unfrozen later
    weight.register_post_accumulate_grad_hook(partial(_on_gradient, deal))
    weight.requires_grad_(trainable)


def _on_gradient(deal: Deal, weight: Any) -> None:
    # Only a lookup by the layer reaches the spare row.
    if not (weight.grad.is_sparse and (weight.grad._indices()[0] == deal.spare_row).any()):
        raise RuntimeError(
            f"The model uses the weight of {deal.name} directly, but it is sharded: each rank's weight holds only "
            "some rows. Read rows by calling the layer, or leave this table out of shard()."
        )
    before = deal.unowned_version
    now = deal.unowned_version = None if owner_of(weight) else weight._version
    if None not in (before, now) and before != now:
        raise RuntimeError(
            f"Something other than sparsewise is training {deal.name}, which is sharded. {NEEDS_OURS}"
        )
    _torch.after_this_backward(partial(_share_overflow, deal, weight))


def _share_overflow(deal: Deal, weight: Any) -> None:
    values = weight.grad._values()
    is_finite = torch.stack(values.aminmax()).isfinite().all()
    if not all(deal.meet("finish the gradient of", is_finite)):
        values[weight.grad._indices()[0] == deal.spare_row] = math.inf
    weight.grad.__class__ = ShardGradient


class ShardGradient(Tensor):
    """GradScaler unscales all gradients in one call, which torch refuses if only some of them are DTensors."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        with _torch.subclasses_disabled():
            if function is _torch.check_and_unscale:
                gradients, *verdict_and_scale = arguments
                function([each for each in gradients if not hasattr(each, "device_mesh")], *verdict_and_scale)
                if spread := [each for each in gradients if hasattr(each, "device_mesh")]:
                    function(spread, *verdict_and_scale)
                return None
            result = function(*arguments, **(options or {}))
        return result.as_subclass(cls) if function is Tensor._values else result
