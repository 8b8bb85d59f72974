"""Averages gradients of any layout over the ranks, with dense collectives only.

The ranks first tell each other what they hold. Every later choice is made from that shared record, so all
issue the same collectives, and all add the same numbers in the same order.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from sparsewise.backends import backend_for
from sparsewise.backends.formula import arithmetic_dtype
from sparsewise.backends.pages import empty
from sparsewise.grad.summing import as_gradient, rows_and_values
from sparsewise.match_dense import flush, was_flushed

_NO_GRADIENT, _DENSE = -1, -2  # in place of a count of rows
_ALIGNMENT = 16  # bytes; a view of any dtype can start at a multiple of this
_SMALL = 1 << 18  # dense gradients with fewer elements share one all-reduce


@torch.no_grad()
def average_gradients(parameters: list[Tensor], group: dist.ProcessGroup, device: torch.device) -> None:
    """Give each parameter the mean gradient: dense if any rank's is, None if every rank's is, else sparse."""
    stored = {p: rows_and_values(p.grad) for p in parameters if p.grad is not None and p.grad.sparse_dim()}
    held = [
        len(stored[p][1]) if p in stored else _NO_GRADIENT if p.grad is None else _DENSE for p in parameters
    ]
    ours = torch.tensor([held, list(map(was_flushed, parameters))], device=device)
    everyone = ours.new_empty(group.size(), *ours.shape)
    dist.all_gather(list(everyone), ours, group)

    dense, row_counts = [], {}
    for parameter, (counts, flushed) in zip(parameters, everyone.permute(2, 1, 0).tolist(), strict=True):
        if any(flushed):  # a flush changes last bits, so one rank's look at a table must count for all
            flush(parameter)
        if _DENSE in counts:
            dense.append(parameter)
        elif max(counts) != _NO_GRADIENT:
            row_counts[parameter] = [max(count, 0) for count in counts]
    if row_counts:
        # Each stage frees the last one's buffers for reuse: fresh pages cost as much as the copies.
        for table, (ids, shares) in _gather_rows(row_counts, stored, group, device).items():
            rows, sums = backend_for(shares).sum_duplicates(ids, shares, len(table))
            table.grad = as_gradient(rows, sums.to(table.dtype), table.shape)
    for bucket in _buckets(dense):
        _average_densely(bucket, group)


def _gather_rows(
    row_counts: dict[Tensor, list[int]],
    stored: dict[Tensor, tuple[Tensor, Tensor]],
    group: dist.ProcessGroup,
    device: torch.device,
) -> dict[Tensor, tuple[Tensor, Tensor]]:
    """Every rank's ids and share of the mean, by table. A rank sends all its tables as one message."""
    tables = list(row_counts)
    messages = [_Message(tables, counts, device) for counts in zip(*row_counts.values(), strict=True)]
    for table, (rows, values) in zip(tables, messages[group.rank()].parts, strict=True):
        if table in stored:
            rows.copy_(stored[table][0].view(-1))
            values.copy_(stored.pop(table)[1])
            table.grad = None
    # An all-gather of unequal sizes. gloo's own would pad them to the longest, and copy each twice.
    # With three ranks or more they go one by one, or the survivors of a crash could wait for each other.
    transfers = [
        dist.broadcast(message.data, group=group, group_src=rank, async_op=len(messages) == 2)
        for rank, message in enumerate(messages)
        if len(message.data)
    ]
    for transfer in filter(None, transfers):
        transfer.wait()
    return {table: _join(table, [m.parts[place] for m in messages]) for place, table in enumerate(tables)}


class _Message:
    """Room for one rank's bytes, and a view of each table's ids and values in them."""

    def __init__(self, tables: list[Tensor], counts: tuple[int, ...], device: torch.device) -> None:
        fields: list[tuple[torch.dtype, tuple[int, ...]]] = []
        for table, count in zip(tables, counts, strict=True):
            fields += [(torch.int64, (count,)), (table.dtype, (count, *table.shape[1:]))]
        lengths = [dtype.itemsize * math.prod(shape) for dtype, shape in fields]
        *starts, size = 0, *itertools.accumulate(n + -n % _ALIGNMENT for n in lengths)
        self.data = empty((size,), torch.uint8, device)
        views = [
            self.data[start : start + length].view(dtype).view(shape)
            for (dtype, shape), start, length in zip(fields, starts, lengths, strict=True)
        ]
        self.parts = list(zip(views[::2], views[1::2], strict=True))


def _join(table: Tensor, from_each_rank: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    ids = torch.cat([rows for rows, _ in from_each_rank]).to(table.device)
    # Dividing first keeps a mean finite whose sum is not; float32 keeps 16-bit values from underflowing.
    shares = empty((len(ids), *table.shape[1:]), arithmetic_dtype(table.dtype), table.device)
    places = shares.split([len(rows) for rows, _ in from_each_rank])
    for (_, values), place in zip(from_each_rank, places, strict=True):
        torch.div(values.to(place), len(from_each_rank), out=place)
    return ids, shares


def _buckets(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    small = defaultdict(list)
    for parameter in parameters:
        if parameter.numel() < _SMALL:
            small[parameter.dtype, parameter.device].append(parameter)
        else:
            yield [parameter]
    yield from small.values()


def _average_densely(parameters: list[Tensor], group: dist.ProcessGroup) -> None:
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
    pieces = [gradient.contiguous().view(-1) for gradient in gradients]
    flat = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    dist.all_reduce(flat.div_(group.size()), group=group)
    means = flat.split([len(piece) for piece in pieces])
    for parameter, gradient, mean in zip(parameters, gradients, means, strict=True):
        parameter.grad = gradient.copy_(mean.view(gradient.shape))
