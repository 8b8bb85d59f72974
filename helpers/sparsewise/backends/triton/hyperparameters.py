"""A formula as one kernel argument, and the coefficients that depend on the step count."""

import math
from collections import namedtuple

import triton
import triton.language as tl

from sparsewise.backends.formula import Formula

# They arrive as float32, as in torch's own updates. Bias correction needs more digits, so its logarithms come too.
Numbers = namedtuple("Numbers", [*Formula._fields, "log_mean_keep", "log_square_keep"])  # type: ignore[misc]


def as_numbers(formula: Formula) -> Numbers:
    logs = math.log(formula.mean_keep or 1e-30), math.log(formula.square_keep or 1e-30)
    return Numbers._make((*map(float, formula), *logs))


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """Near 0 by its series, where the subtraction would lose the digits."""
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6 * (1 + x / 7))))))
    return tl.where(x > -0.125, series, 1 - tl.exp(x))


@triton.jit
def at_step(f: tl.tuple, rate: tl.tensor, steps: tl.tensor, real: tl.constexpr) -> tl.tuple:
    """The next step's lr, shrink, mean_gain and root_scale. Most cards are slow at float64, hence `real`."""
    lr = tl.cast(f.lr, tl.float64) if rate is None else tl.load(rate).to(tl.float64)
    shrink = (1 - lr * f.decay).to(tl.float32).to(real)
    step = (tl.load(steps) + 1).to(real)
    mean_bias = tl.where(f.debias != 0, _one_minus_exp(step * f.log_mean_keep), 1.0)
    square_bias = tl.where(f.debias != 0, _one_minus_exp(step * f.log_square_keep), 1.0)
    lr = lr.to(real) / (1 + (step - 1) * f.lr_decay) / mean_bias
    mean_gain = (step == 1).to(real) * f.first_gain + f.mean_gain
    return lr, shrink, mean_gain, 1 / tl.sqrt(square_bias)
