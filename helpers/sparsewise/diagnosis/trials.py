"""Trains a copy of a model in one way and measures it, or estimates its memory where there is no room for that."""

from __future__ import annotations

import contextlib
import copy
import gc
import itertools
import math
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsewise.diagnosis import graph
from sparsewise.diagnosis.catalogue import code_of
from sparsewise.diagnosis.names import Names
from sparsewise.diagnosis.remedies import as_code
from sparsewise.diagnosis.snapshot import Snapshot
from sparsewise.diagnosis.trail import in_pieces, numbers_in
from sparsewise.diagnosis.training import AdamW
from sparsewise.nn.sparsify import LOOKUP_LAYERS, holders, looks_up, sparsify
from sparsewise.optim.memory import plan_memory

STEPS = 30
_LARGE_BYTES = 1e8
_HEADROOM = 1.25  # for activations and temporaries
_CONTAINER_FILES = [
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
]
_MAKE_DENSE = "register_post_accumulate_grad_hook(lambda p: setattr(p, 'grad', p.grad.to_dense()))"


class Choice(NamedTuple):
    moments: str  # a row of `plan_memory`
    matched: bool = False


class Trial(NamedTuple):
    """`memory` is the bytes of weights, gradients and optimizer state. An estimate has nothing else."""

    memory: int
    step_ms: float | None = None
    distance: float | None = None


class Trials:
    def __init__(
        self, model: nn.Module, loss: Callable[..., Tensor], batches: Iterable[Any], options: dict[str, Any]
    ) -> None:
        self.model, self.loss, self.options = model, loss, options
        with Snapshot():  # a DataLoader draws on the random state
            self.batches = list(itertools.islice(itertools.cycle(batches), STEPS))
        if not self.batches:
            raise ValueError("batches is empty. Pass a list of batches, a DataLoader or a fresh generator.")
        self.dense_weights: list[Tensor] = []
        self.sparse: dict[str, list[Tensor]] = {}  # by `moments`: the parameters that got a sparse gradient

    def run(self, choice: Choice) -> Trial:
        with Snapshot(), torch.enable_grad():  # so each trial also gets the same dropout
            self._prepare(nn.Embedding(1, 1), choice)  # it refuses options that this choice cannot follow
            least = self._estimate(choice, rows_seen=0)
            if least.total() > _LARGE_BYTES:
                gc.collect()  # the last trial's copy may be in a cycle
            try:
                if all(_HEADROOM * size < free_bytes(device) for device, size in least.items()):
                    return self._train(copy.deepcopy(self.model), choice)
            except RuntimeError as error:
                if code_of(error) != "out-of-memory":
                    raise
            return Trial(self._estimate(choice, rows_seen=None).total())

    def _prepare(self, model: nn.Module, choice: Choice) -> torch.optim.Optimizer:
        if choice.moments == "dense":
            for layer in model.modules():
                if isinstance(layer, LOOKUP_LAYERS):
                    layer.sparse = False
            return torch.optim.AdamW(model.parameters(), **self.options)
        sparsify(model)
        optimizer = AdamW(model.parameters(), moments=choice.moments, **self.options)  # type: ignore[arg-type]
        if choice.matched:
            optimizer.match_dense(model)
        return optimizer

    def lines(self, choice: Choice, names: Names) -> str:
        """What `_prepare` does, as code for the reader."""
        model, options = names.of(self.model), as_code(self.options)
        if choice.moments == "dense":
            layers = [each for each in self.model.modules() if isinstance(each, LOOKUP_LAYERS)]
            lines = [f"{names.of(layer)}.sparse = False" for layer in layers if layer.sparse]
            lines += [f"{names.of(parameter)}.{_MAKE_DENSE}" for parameter in self.sparse.get("dense", [])]
            return "\n".join([*lines, f"optimizer = torch.optim.AdamW({model}.parameters(){options})"])
        if choice.moments != "full":
            options += f", moments={choice.moments!r}"
        lazy = f"sw.sparsify({model})\noptimizer = sw.AdamW({model}.parameters(){options})"
        return f"{lazy}\noptimizer.match_dense({model})" if choice.matched else lazy

    def _train(self, model: nn.Module, choice: Choice) -> Trial:
        optimizer, sparse = self._prepare(model, choice), {}
        times: list[float] = []
        for batch in self.batches:
            start = _now()
            optimizer.zero_grad()
            loss = self.loss(model, batch)
            if not times:
                _check_loss(loss, model)
            loss.backward()
            for name, parameter in model.named_parameters():
                if parameter.grad is not None and parameter.grad.is_sparse:
                    sparse[name] = True
                    if choice.moments == "dense":  # it was read by `rows`, which has no dense mode
                        parameter.grad = parameter.grad.to_dense()
            optimizer.step()
            times.append(_now() - start)
        self.sparse[choice.moments] = [self.model.get_parameter(name) for name in sparse]
        held = [*model.parameters(), *(parameter.grad for parameter in model.parameters())]
        held += [value for state in optimizer.state.values() for value in state.values()]
        memory = sum(numbers_in(each).nbytes for each in held if isinstance(each, Tensor))
        if choice.moments == "dense":
            self.dense_weights = [parameter.detach().cpu() for parameter in model.parameters()]
        distance = self._from_dense(model) / (self._from_dense(self.model) or 1.0)
        return Trial(memory, 1000 * statistics.median(times), distance if self.dense_weights else None)

    def _from_dense(self, model: nn.Module) -> float:
        squares = 0.0
        for pair in zip(model.parameters(), self.dense_weights, strict=False):
            for ours, dense in in_pieces(*pair):
                squares += (ours.cpu() - dense).abs().double().square().sum().item()
        return math.sqrt(squares)

    def _estimate(self, choice: Choice, rows_seen: int | None) -> Counter[torch.device]:
        sizes: Counter[torch.device] = Counter()
        for parameter, modules in holders(self.model).items():
            if parameter.requires_grad and parameter.numel():
                is_table = all(looks_up(module, parameter) for module in modules)
                rows, width = parameter.shape if is_table else (1, parameter.numel())
                plan = plan_memory(
                    rows, width, ids_per_step=0, rows_seen=rows_seen, dtype=parameter.dtype, **self.options
                )
                sizes[parameter.device] += plan[choice.moments if is_table else "dense"].total
            else:
                sizes[parameter.device] += parameter.nbytes
        return sizes


def _check_loss(loss: object, model: nn.Module) -> None:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise ValueError("loss(model, batch) must return a tensor of one number that depends on the model.")
    leaves = graph.readers(graph.nodes_from(loss))
    if {leaf for leaf in leaves if isinstance(leaf, nn.Parameter)} - {*model.parameters()}:
        raise ValueError(
            "loss(model, batch) reads a parameter that is not in the model it is given, which is a copy. "
            "Use that argument, and put every other trainable parameter in the model, as with nn.ModuleDict."
        )


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def free_bytes(device: torch.device) -> float:
    """A host that does not say, as Linux does, is taken to have room."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    limits = [0 if device.type == "meta" else math.inf]
    with contextlib.suppress(OSError, ValueError):
        limits.append(1024 * _number_in("/proc/meminfo", "MemAvailable:"))
    for limit, usage, label in _CONTAINER_FILES:
        with contextlib.suppress(OSError, ValueError):  # with no limit, the file has no number
            limits.append(_number_in(limit) - _number_in(usage, label))
    return min(limits)


def _number_in(path: str, label: str = "") -> int:
    return int("".join(re.findall(rf"(?m)^{label}\s*(\d+)", Path(path).read_text())))
