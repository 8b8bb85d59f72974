"""A trainer holds its optimizer in a cycle, so the collector may free it at any moment."""

import gc

import torch
from numba.core.compiler_lock import global_compiler_lock

import sparsewise as sw


def train(sparse):
    torch.manual_seed(0)
    table = torch.nn.Embedding(9, 4, sparse=sparse)
    optimizer = (sw.AdamW if sparse else torch.optim.AdamW)(table.parameters(), lr=0.1)
    if sparse:
        optimizer.match_dense(table)
    for row in torch.arange(9):
        optimizer.zero_grad()
        table(row).sum().backward()
        optimizer.step()
    optimizer.trainer = [optimizer]
    return table


def test_rows_catch_up_if_that_is_during_a_compilation():
    with global_compiler_lock:
        table = train(sparse=True)
        gc.collect()
    torch.testing.assert_close(table.weight, train(sparse=False).weight, rtol=1e-4, atol=1e-4)
