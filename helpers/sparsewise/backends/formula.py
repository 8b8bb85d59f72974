"""What every backend computes: the one update formula that all five optimizers are cases of."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

LOW_PRECISION = (torch.bfloat16, torch.float16)


class Formula(NamedTuple):
    """A rule's hyperparameters. With the step count, `at_step` turns them into that step's `Coefficients`."""

    lr: Any  # a number, or a tensor of one
    sign: float = 1.0
    l2: float = 0.0
    decay: float = 0.0  # decoupled from the moments
    mean_keep: float = 1.0
    mean_gain: float = 0.0
    square_keep: float = 1.0
    square_gain: float = 0.0
    gradient_share: float = 1.0
    mean_share: float = 0.0
    debias: float = 0.0  # 1 for Adam's bias correction
    eps: float = 0.0
    centered: float = 0.0
    velocity_keep: float = 0.0
    lr_decay: float = 0.0
    first_gain: float = 0.0  # added to `mean_gain` at step 1


class Coefficients(NamedTuple):
    """One step. A line is skipped when the table lacks its moment::

    g         = sign * gradient + l2 * weight
    mean      = mean_keep * mean + mean_gain * g
    square    = square_keep * square + square_gain * g**2
    direction = gradient_share * g + mean_share * mean
    direction = direction / (root_scale * sqrt(square, or its peak, or square - mean**2) + eps)
    direction = velocity = velocity_keep * velocity + direction
    weight    = shrink * weight - lr * direction
    """

    lr: float
    sign: float
    l2: float
    shrink: float
    mean_keep: float
    mean_gain: float
    square_keep: float
    square_gain: float
    gradient_share: float
    mean_share: float
    root_scale: float
    eps: float
    centered: float
    velocity_keep: float


def at_step(f: Formula, step: float, real: Any) -> Coefficients:
    """`step` counts from 1, and `real` is the type to give. numba compiles this too."""
    lr, root_scale = f.lr / (1 + (step - 1) * f.lr_decay), 1.0
    if f.debias:
        lr, root_scale = lr / (1 - f.mean_keep**step), (1 - f.square_keep**step) ** -0.5
    return Coefficients(
        real(lr), real(f.sign), real(f.l2), real(1 - f.lr * f.decay), real(f.mean_keep),
        real(f.mean_gain + f.first_gain * (step == 1)), real(f.square_keep), real(f.square_gain),
        real(f.gradient_share), real(f.mean_share), real(root_scale), real(f.eps), real(f.centered),
        real(f.velocity_keep),
    )  # fmt: skip


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in LOW_PRECISION else dtype


def mix(bits: Any) -> Any:
    """Hash to 32 bits; takes ints and int64 tensors alike.

    Rounding noise is a hash of (parameter, step, row, column), so it needs no generator to save and is
    the same on every device, rank and thread.
    """
    bits = bits & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return bits ^ (bits >> 15)


COLUMN_STRIDE = 0x61C88647  # spreads a row's columns over the hash's inputs
