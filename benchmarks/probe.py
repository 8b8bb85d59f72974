"""The yardstick: the least that a sparse Adam step on a GPU can be. One sort and two launches, with no checks.

It has fixed hyperparameters, takes float32 only, and trusts its ids.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from benchmarks.workloads import Step, Workload

_CHUNK, _PARTS_AT_ONCE = 16, 64


@triton.jit
def _adam(
    weights: tl.tensor, means: tl.tensor, squares: tl.tensor, steps: tl.tensor, at: tl.tensor,
    gradient: tl.tensor, mask: tl.tensor,
) -> None:  # fmt: skip
    step, weight = tl.load(steps), tl.load(weights + at, mask, other=0.0)
    mean = 0.9 * tl.load(means + at, mask, other=0.0) + 0.1 * gradient
    square = 0.999 * tl.load(squares + at, mask, other=0.0) + 0.001 * gradient * gradient
    mean_bias = 1 - tl.exp(step * -0.10536051565782628)  # log(0.9)
    square_bias = 1 - tl.exp(step * -0.0010005003335835344)  # log(0.999)
    tl.store(weights + at, weight - 0.001 * mean / mean_bias / (tl.sqrt(square / square_bias) + 1e-8), mask)
    tl.store(means + at, mean, mask)
    tl.store(squares + at, square, mask)


@triton.jit
def _add_within_a_run(total: tl.tensor, key: tl.tensor, addend: tl.tensor, its_key: tl.tensor) -> tl.tuple:
    return tl.where(key == its_key, total + addend, addend), its_key


@triton.jit
def step_chunks(
    weights: tl.tensor, means: tl.tensor, squares: tl.tensor, steps: tl.tensor, keys: tl.tensor, order: tl.tensor,
    gradients: tl.tensor, parts: tl.tensor, count: tl.tensor, width: tl.constexpr, bag: tl.constexpr,
    length: tl.constexpr, columns: tl.constexpr,
) -> None:  # fmt: skip
    """Steps the rows whose sorted ids lie within one chunk, and leaves the other sums in `parts`."""
    chunk = tl.program_id(0).to(tl.int64)
    column = (tl.program_id(1) * columns + tl.arange(0, columns))[None, :]
    position = chunk * length + tl.arange(0, length)
    key = tl.load(keys + position, position < count, other=-1)
    ends = key != tl.load(keys + position + 1, position + 1 < count, other=-2)
    carried = key == tl.load(keys + chunk * length - 1, chunk > 0, other=-2)
    source = tl.load(order + position, position < count, other=0) // bag
    inside = (position < count)[:, None] & (column < width)
    addends = tl.load(gradients + source[:, None] * width + column, inside, other=0.0)
    each_key = tl.broadcast_to(key[:, None], (length, columns))
    totals, _ = tl.associative_scan((addends, each_key), 0, _add_within_a_run)
    at = key.to(tl.int64)[:, None] * width + column
    _adam(weights, means, squares, steps, at, totals, inside & (ends & ~carried)[:, None])
    unfinished = tl.where(ends, carried, position % length == length - 1)
    part = 2 * chunk + tl.where(carried, 0, 1)
    tl.store(parts + part[:, None] * width + column, totals, inside & unfinished[:, None])


@triton.jit
def step_long_runs(
    weights: tl.tensor, means: tl.tensor, squares: tl.tensor, steps: tl.tensor, keys: tl.tensor, parts: tl.tensor,
    count: tl.tensor, width: tl.constexpr, length: tl.constexpr, columns: tl.constexpr, stride: tl.constexpr,
) -> None:  # fmt: skip
    """Steps the row whose run starts in this chunk and goes on past it."""
    chunk = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * columns + tl.arange(0, columns)
    first, later = chunk * length, chunk + 1
    key = tl.load(keys + first + length - 1, first + length <= count, other=-1)
    goes_on = key == tl.load(keys + first + length, first + length < count, other=-2)
    if goes_on & (key != tl.load(keys + first - 1, chunk > 0, other=-2)):
        total = tl.load(parts + (2 * chunk + 1) * width + column, column < width, other=0.0)
        while tl.load(keys + later * length, later * length < count, other=-2) == key:
            others = (later + tl.arange(0, stride))[:, None]
            same = tl.load(keys + others * length, others * length < count, other=-2) == key
            at = parts + 2 * others * width + column[None, :]
            total += tl.sum(tl.load(at, same & (column < width)[None, :], other=0.0), 0)
            later += stride
        _adam(weights, means, squares, steps, key.to(tl.int64) * width + column, total, column < width)


class Probe:
    """Adam for batches of exactly `count` ids."""

    def __init__(self, weight: Tensor, count: int) -> None:
        self.count, self.width = count, weight.shape[1]
        self.steps = weight.new_zeros(())
        self.state = weight, torch.zeros_like(weight), torch.zeros_like(weight), self.steps
        self.columns = min(128, triton.next_power_of_2(self.width))
        self.grid = triton.cdiv(count, _CHUNK), triton.cdiv(self.width, self.columns)
        self.parts = weight.new_empty(2 * self.grid[0], self.width)

    def step(self, ids: Tensor, gradients: Tensor) -> None:
        self.steps += 1
        keys, order = torch.sort(ids.int(), stable=True)
        step_chunks[self.grid](
            *self.state, keys, order, gradients, self.parts, self.count, self.width, 1, _CHUNK, self.columns
        )
        step_long_runs[self.grid](
            *self.state, keys, self.parts, self.count, self.width, _CHUNK, self.columns, _PARTS_AT_ONCE,
            num_warps=2,
        )  # fmt: skip


def contender(work: Workload, device: str) -> Step:
    """Behind torch's layer and autograd."""
    table = nn.Embedding(work.rows, work.width, sparse=True, device=device)
    probe = Probe(table.weight.data, work.outputs)

    def step(ids: Tensor, upstream: Tensor) -> None:
        table.weight.grad = None
        table(ids).backward(upstream)
        probe.step(table.weight.grad._indices()[0], table.weight.grad._values())  # type: ignore[attr-defined]

    return step
