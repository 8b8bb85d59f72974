"""What happens to gradients between GradScaler and the update."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsewise.grad.clipping import clip_grad_norm_
from sparsewise.grad.ownership import coalesce_grads_
from sparsewise.optim.rules import Group
from sparsewise.table.state import Table


def all_capturable(groups: list[Group]) -> bool:
    return all(group.get("capturable") for group in groups)


def check_for_scaler(groups: list[Group]) -> None:
    """GradScaler asks an optimizer what it supports just before it steps, which is the moment to refuse."""
    devices = set()
    for group in groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            devices.add(gradient.device.type)
            if gradient.dtype is torch.float16 and gradient.is_sparse and group.get("capturable"):
                raise ValueError(
                    "GradScaler waits for the device to check a float16 table's gradient, which capturable=True "
                    "forbids. Keep the table in float32 or bfloat16."
                )
    if devices >= {"cpu", "cuda"}:
        raise RuntimeError(
            "GradScaler cannot serve gradients on both the CPU and a GPU: it reads its copy of the scale on the CPU "
            "before that has arrived. Use bfloat16 autocast, which needs no scaler, or put the table on the GPU "
            "with offload=True."
        )


@torch.no_grad()
def unscale_and_clip(tables: dict[Tensor, Table], scale: Tensor | None, max_norm: float | None) -> None:
    coalesce_grads_(tables)
    gradients = {parameter: gradient for parameter in tables if (gradient := parameter.grad) is not None}
    if scale is not None:
        numbers = [each._values() if each.is_sparse else each for each in gradients.values()]
        for device in {each.device for each in numbers}:
            torch._foreach_div_(
                [each for each in numbers if each.device == device], scale.to(device).view(())
            )
    if max_norm is not None:
        for parameter, gradient in gradients.items():
            if (trainable := tables[parameter].trainable) is not None:
                _zero_frozen(gradient, ~trainable.to(gradient.device))
        clip_grad_norm_(tables, max_norm)


def _zero_frozen(gradient: Tensor, frozen: Tensor) -> None:
    """So that frozen rows count in no norm."""
    if gradient.is_sparse:
        frozen, gradient = frozen[gradient._indices()[0]], gradient._values()
    gradient.masked_fill_(frozen.view(-1, *[1] * (gradient.dim() - 1)), 0)
