"""A table's formula as float64 numbers on its device, and the coefficients that depend on the step count."""

import math
from functools import partial

import torch
import triton
import triton.language as tl

from sparsewise.backends.atomic import all_at_once
from sparsewise.backends.formula import Formula

(
    LR, SIGN, L2, DECAY, MEAN_KEEP, MEAN_GAIN, SQUARE_KEEP, SQUARE_GAIN, GRADIENT_SHARE, MEAN_SHARE, DEBIAS, EPS,
    CENTERED, VELOCITY_KEEP, LR_DECAY, FIRST_GAIN, LOG_MEAN_KEEP, LOG_SQUARE_KEEP,
    UNCOUNTED,  # 1 from the moment that rows are stepped until the step is counted
) = map(tl.constexpr, range(len(Formula._fields) + 3))  # fmt: skip


class OnDevice:
    """Only the numbers that change are sent, by an operator that neither waits nor upsets a capture."""

    def __init__(self, device: torch.device) -> None:
        self.numbers = torch.zeros(UNCOUNTED.value + 1, dtype=torch.float64, device=device)
        self.sent = [0.0] * UNCOUNTED.value

    def send(self, formula: Formula) -> None:
        wanted = [*map(float, formula)]
        wanted += [math.log(max(keep, 1e-30)) for keep in (formula.mean_keep, formula.square_keep)]
        if wanted != self.sent:
            changed = [place for place, number in enumerate(wanted) if number != self.sent[place]]
            fills = [partial(self.numbers[place].fill_, wanted[place]) for place in changed]
            all_at_once(*fills, partial(setattr, self, "sent", wanted))


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """Near 0 by its series, where the subtraction would lose the digits."""
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6 * (1 + x / 7))))))
    return tl.where(x > -0.125, series, 1 - tl.exp(x))


@triton.jit
def at_step(numbers: tl.tensor, rate: tl.tensor, steps: tl.tensor, real: tl.constexpr) -> tl.tuple:
    """The next step's lr, shrink, mean_gain and root_scale. Most cards are slow at float64, hence `real`."""
    lr = tl.load(numbers + LR) if rate is None else tl.load(rate).to(tl.float64)
    shrink = (1 - lr * tl.load(numbers + DECAY)).to(tl.float32).to(real)
    step, debias = (tl.load(steps) + 1).to(real), tl.load(numbers + DEBIAS) != 0
    mean_bias = tl.where(debias, _one_minus_exp(step * tl.load(numbers + LOG_MEAN_KEEP).to(real)), 1.0)
    square_bias = tl.where(debias, _one_minus_exp(step * tl.load(numbers + LOG_SQUARE_KEEP).to(real)), 1.0)
    lr = lr.to(real) / (1 + (step - 1) * tl.load(numbers + LR_DECAY).to(real)) / mean_bias
    mean_gain = tl.load(numbers + MEAN_GAIN) + tl.where(step == 1, tl.load(numbers + FIRST_GAIN), 0.0)
    return lr, shrink, mean_gain.to(real), 1 / tl.sqrt(square_bias)
