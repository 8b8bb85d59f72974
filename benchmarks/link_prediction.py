"""Chapter 12's training under four optimizers, on a CPU: python -m benchmarks.link_prediction"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import torch
from torch import nn

import sparsewise as sw
from benchmarks.memory import peak_so_far
from sparsewise.course import graph

WIDTH, STEPS, LR, WEIGHT_DECAY = 200, 3_000, 0.01, 0.1  # the chapter's, at size "full"
OURS, MATCHED, DENSE, STOCK = "sw.AdamW", "sw.AdamW, match_dense", "dense AdamW, fused", "Adam + SparseAdam"


def build(name: str, network: graph.Graph, seed: int) -> tuple[graph.GATNE, list[torch.optim.Optimizer]]:
    layers = sw if name in (OURS, MATCHED) else nn
    model = graph.GATNE(network, WIDTH, sparse=name != DENSE, layers=layers, seed=seed)
    if name == DENSE:
        return model, [torch.optim.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=True)]
    if name == STOCK:  # SparseAdam has no weight decay
        tables, dense = sw.split_parameters(model)
        return model, [torch.optim.SparseAdam(tables, LR), torch.optim.Adam(dense, LR)]
    optimizer = sw.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY)
    if name == MATCHED:
        optimizer.match_dense(model)
    return model, [optimizer]


def train(name: str, network: graph.Graph, seed: int, steps: int, scorings: int = 12) -> graph.GATNE:
    model, optimizers = build(name, network, seed)
    schedules = [torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps) for optimizer in optimizers]
    walker, stopping = graph.Walker(network, seed), graph.EarlyStopping(model, patience=3)
    for step in range(1, steps + 1):
        model.zero_grad()
        graph.negative_sampling_loss(*model(walker.batch())).backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        if step % (steps // scorings) == 0 and stopping.should_stop(graph.evaluate(model, network.valid)[0]):
            break
    stopping.restore_best()
    return model


def measured(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, its seconds, and how many megabytes the process's peak lies above where the work began.

    The kernel keeps the peak, because a sampling thread would slow the work that is being timed.
    """
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    return result, seconds, (peak_so_far(torch.device("cpu")) - before) / 1e6


def warm_up(name: str) -> None:
    """Load the libraries and compile the kernels, on a graph too small to leave memory behind."""
    train(name, random_graph(1_000)[0], seed=0, steps=4, scorings=1)


def random_graph(n_edges: int) -> tuple[graph.Graph, dict[str, float]]:
    """Write an edge list with two types and ten edges for each node, and measure the reading of it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "edges.txt")
        np.savetxt(
            path,
            np.random.default_rng(0).integers([2, n_edges // 10, n_edges // 10], size=(n_edges, 3)),
            "%d",
        )
        network, seconds, megabytes = measured(lambda: graph.read_graph(path, columns="type,node,node"))
        return network, {"file MB": path.stat().st_size / 1e6, "read s": seconds, "read MB": megabytes}


def load(data: str, seed: int) -> graph.Graph:
    return graph.read_graph(data, seed) if data else graph.movie_graph(seed)


def compete(name: str, data: str, seed: int) -> dict[str, Any]:
    network = load(data, seed)
    warm_up(name)
    before = psutil.Process().memory_info().rss / 1e6
    model, seconds, added = measured(lambda: train(name, network, seed, STEPS))
    scores = graph.evaluate(model, network.test)._asdict()
    strict = graph.evaluate(model, network.strict_test()).roc_auc
    costs = {"seconds": seconds, "training MB": added, "process MB": before + added}
    return {"optimizer": name, "seed": seed, **scores, "strict roc_auc": strict, **costs}


def scale(n_edges: int) -> dict[str, Any]:
    warm_up(OURS)
    network, reading = random_graph(n_edges)
    _, seconds, added = measured(lambda: train(OURS, network, seed=0, steps=20, scorings=1))
    training = {"20 steps s": seconds, "training MB": added}
    return {
        "edges": n_edges,
        **reading,
        **training,
        "estimate MB": graph.training_bytes(network, WIDTH) / 1e6,
    }


def in_fresh_process(work: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """Memory that one run has freed would hide the next one's peak."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as child:
        row = child.submit(work, *arguments).result()
    print(*(f"{key}={v:.2f}" if isinstance(v, float) else f"{key}={v}" for key, v in row.items()), flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="", help="a folder or an edge list; by default the film graph")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--scaling", action="store_true", help="measure random graphs of three sizes instead")
    options = parser.parse_args()
    if options.scaling:
        for n_edges in 250_000, 1_000_000, 4_000_000:
            in_fresh_process(scale, n_edges)
        return
    for seed in options.seeds:
        network = load(options.data, seed)
        usual, strict = (
            graph.degree_baseline(network, pairs) for pairs in (network.test, network.strict_test())
        )
        print(f"degree alone, seed {seed}: {usual}, strict ROC-AUC {strict.roc_auc:.2f}")
    names = OURS, MATCHED, DENSE, STOCK
    rows = [in_fresh_process(compete, name, options.data, seed) for seed in options.seeds for name in names]
    runs = pd.DataFrame(rows).drop(columns="seed").groupby("optimizer", sort=False)
    print(
        "\nMean",
        runs.mean().round(2).to_string(),
        "\nRange",
        (runs.max() - runs.min()).round(2).to_string(),
        sep="\n",
    )


if __name__ == "__main__":
    main()
