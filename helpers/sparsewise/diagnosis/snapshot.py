"""Records objects and puts them back in place, bit for bit, so that every reference to them stays good.

A `state_dict` would not do: under `match_dense` it holds caught-up rows, not the rows as they are.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import operator
import random
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from sparsewise import _torch
from sparsewise._torch import never_compiled
from sparsewise.diagnosis.training import Training, parameters_of
from sparsewise.nn.eager import whole

_LARGE_BYTES = 64 << 20  # from here on a copy goes to a file
_PIECE_BYTES = 8 << 20
_LOOKED_INTO = (nn.Module, Optimizer, LRScheduler, GradScaler)


class Snapshot:
    """What is kept is restored when `undo` closes; a failure in one part does not stop the others."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self.undo = undo
        self._kept: dict[int, object] = {}  # holds the objects, so that no id is used again
        self._kept_bytes: set[tuple[torch.device, int, int]] = set()

    @never_compiled  # so its reads do not count as the user's
    def keep(self, root: object) -> None:
        waiting = [root]
        while waiting:
            thing = waiting.pop()
            if not isinstance(thing, int | float | str) and id(thing) not in self._kept:
                self._kept[id(thing)] = thing
                waiting += self._keep_one(thing)

    def _keep_one(self, thing: Any) -> list[object]:
        """Returns the objects inside it."""
        later = self.undo.callback
        if isinstance(thing, Tensor | nn.Module):  # a lazy one changes class at its first call
            later(_reclass, thing, type(thing))
        if isinstance(thing, Tensor):
            return self._keep_tensor(thing)
        if isinstance(thing, dict):
            later(_refill_dict, thing, dict(thing))
            return list(thing.values())
        if isinstance(thing, list | set | deque):
            later(_refill, thing, list(thing))
            return list(thing)
        if isinstance(thing, tuple):
            return list(thing)
        if isinstance(thing, _LOOKED_INTO) or type(thing).__module__.startswith("sparsewise."):
            return [getattr(thing, "__dict__", None)]
        if isinstance(thing, torch.Generator):
            later(thing.set_state, thing.get_state())
        elif isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
            later(thing.setstate, thing.getstate())
        elif isinstance(thing, np.random.BitGenerator):
            later(setattr, thing, "state", thing.state)
        elif isinstance(thing, np.random.RandomState):  # it also caches a normal draw
            later(thing.set_state, thing.get_state(legacy=False))
        return []

    def _keep_tensor(self, tensor: Tensor) -> list[object]:
        if tensor.is_meta:
            return []
        data = tensor.data
        is_plain = False
        if data.is_sparse:
            indices, values = data._indices().data, data._values().data
            self._keep_bytes(indices)
            self._keep_bytes(values)
            data = _torch.sparse_tensor(indices, values, data.shape, data.is_coalesced())
        elif type(data) is Tensor and data.layout == torch.strided and not data.is_nested:
            self._keep_bytes(data)
            is_plain = not (data.is_conj() or data.is_neg() or data.is_quantized)
        else:
            self.undo.callback(data.copy_, data.clone())
        if not tensor.is_leaf or tensor.is_inference():
            return []
        view = _viewer(data) if is_plain else lambda: data
        self.undo.callback(_rebind, tensor, view, tensor.grad, tensor.requires_grad)
        return [tensor.grad, vars(tensor)]

    def _keep_bytes(self, tensor: Tensor) -> None:
        if not tensor.numel():
            return
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        start, length = tensor.storage_offset() * tensor.itemsize, span * tensor.itemsize
        if (key := (tensor.device, tensor.data_ptr(), length)) in self._kept_bytes:
            return
        self._kept_bytes.add(key)
        memory = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        memory.set_(tensor.untyped_storage(), start, (length,))  # type: ignore[call-overload]
        if length < _LARGE_BYTES:
            self.undo.callback(_write_back, _viewer(memory), memory.to("cpu", copy=True))
            return
        try:
            file = self.undo.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            for piece in memory.split(_PIECE_BYTES):
                file.write(piece.cpu().numpy().data)
            file.flush()
        except OSError as error:
            raise OSError(
                f"diagnose could not save a tensor of {length / 1e6:,.0f} MB to a temporary file ({error}), "
                "so it has stopped. Set TMPDIR to a folder with room for the weights and the optimizer's state."
            ) from error
        self.undo.callback(_read_back, _viewer(memory), file)


def _viewer(tensor: Tensor) -> Callable[[], Tensor]:
    """Holds its memory but no tensor on it, which `match_dense` would search the heap for at each step."""
    dtype, device = tensor.dtype, tensor.device
    place: Any = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return lambda: torch.empty(0, dtype=dtype, device=device).set_(*place)


def _write_back(view: Callable[[], Tensor], saved: Tensor) -> None:
    saved = saved.to((memory := view()).device)
    if not torch.equal(memory, saved):  # memory that did not change may be read-only
        memory.copy_(saved)


def _read_back(view: Callable[[], Tensor], file: IO[bytes]) -> None:
    file.seek(0)
    for piece in view().split(_PIECE_BYTES):
        _write_back(piece.detach, torch.frombuffer(bytearray(file.read(len(piece))), dtype=torch.uint8))


def _reclass(thing: object, kind: type) -> None:
    if type(thing) is not kind:
        thing.__class__ = kind


@never_compiled
def _rebind(tensor: Tensor, view: Callable[[], Tensor], gradient: Tensor | None, requires_grad: bool) -> None:
    data = view()
    if tensor.grad is not gradient:
        if gradient is not None and gradient.shape != tensor.shape:
            # Left over from before the table grew; torch takes it only while the shapes agree.
            tensor.data = data.new_empty(()).expand(gradient.shape)
        else:
            tensor.data = data
        tensor.grad = gradient
    if type(data) is Tensor and data.layout in (torch.strided, torch.sparse_coo) and not data.is_nested:
        tensor.data = data
    tensor.requires_grad_(requires_grad)


def _same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _refill_dict(container: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if not (_same(container, saved) and _same(container.values(), saved.values())):
        container.clear()
        container.update(saved)


def _refill(container: Any, saved: list[Any]) -> None:
    if not _same(container, saved):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


@never_compiled
def _show(parameters: list[Tensor]) -> list[dict[str, Any]]:
    """A table that is current is plain memory, to record and to put back. Returns what is noted on that memory."""
    for parameter in parameters:
        whole(parameter)
    return [_torch.marks(parameter) for parameter in parameters]


def _alive(*kinds: type) -> list[Any]:
    """The step is a black box, so what it may use is found through the garbage collector."""
    wanted = list(kinds)
    for kind in wanted:
        wanted += type.__subclasses__(kind)
    everything = gc.get_objects()
    return list(itertools.compress(everything, map(set(wanted).__contains__, map(type, everything))))


@contextlib.contextmanager
def restoring(training: Training) -> Iterator[Snapshot]:
    """Keep everything that a training step may change, and put it back on the way out."""
    always_kept = (GradScaler, AveragedModel, random.Random, np.random.BitGenerator, np.random.RandomState)
    alive = _alive(Optimizer, LRScheduler, *always_kept)
    model = training.model
    with contextlib.ExitStack() as undo:
        snapshot = Snapshot(undo)
        snapshot.keep(_show(list(training.names)))
        snapshot.keep([model, *training.names, *model.buffers(), *training.given, *training.optimizers])
        for thing in alive:
            trains = getattr(thing, "optimizer", None) if isinstance(thing, LRScheduler) else thing
            if isinstance(thing, always_kept) or any(
                parameter in training.names
                for parameter in parameters_of(trains)  # type: ignore[arg-type]
            ):
                snapshot.keep(thing)
        # By name, since the collector lists nothing that `gc.freeze()` has hidden.
        snapshot.keep([torch.default_generator, random._inst, np.random.mtrand._rand])
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        if any(parameter.is_mps for parameter in training.names):
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        undo.callback(_show, list(training.names))
        yield snapshot
