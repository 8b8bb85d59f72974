"""Whether a reader's result is the expected one, in whichever reasonable form it comes."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

_NUMERIC = (torch.Tensor, np.ndarray, np.bool_, Real)


def matches(attempt: Any, expected: Any, rtol: float, atol: float) -> bool:
    """Both may be tensors of any layout, numbers, text, errors, or lists and dicts of them."""
    if isinstance(expected, Exception):
        return type(attempt) is type(expected) and str(attempt)[:30] == str(expected)[:30]  # sizes come later
    if isinstance(expected, Mapping):
        same_keys = isinstance(attempt, Mapping) and attempt.keys() == expected.keys()
        return same_keys and all(matches(attempt[key], expected[key], rtol, atol) for key in expected)
    if isinstance(expected, list | tuple):
        if isinstance(attempt, torch.Tensor | np.ndarray):
            attempt = _dense(attempt).tolist()
        same_length = isinstance(attempt, list | tuple) and len(attempt) == len(expected)
        return same_length and all(matches(a, e, rtol, atol) for a, e in zip(attempt, expected, strict=True))
    if not isinstance(expected, _NUMERIC):
        return not isinstance(attempt, _NUMERIC) and bool(attempt == expected)
    try:
        ours, theirs = _dense(attempt), _dense(expected)
    except (TypeError, ValueError, RuntimeError):  # not numbers at all
        return False
    if not torch.as_tensor(expected).is_floating_point():
        rtol = 0.0  # a count that is off by one is wrong, however large
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)


def _dense(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().cpu().double()
    return torch.tensor(value, dtype=torch.float64)
