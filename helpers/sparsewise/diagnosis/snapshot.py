"""Records objects and puts them back in place, bit for bit, so that every reference to them stays good."""

from __future__ import annotations

import contextlib
import operator
import random
import tempfile
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sparsewise.diagnosis.trail import local
from sparsewise.diagnosis.training import OURS
from sparsewise.match_dense.lag import up_to_date

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_LARGE_BYTES = 64 << 20  # from here on a copy goes to a file
_PIECE_BYTES = 8 << 20


class Snapshot(contextlib.ExitStack):
    """The global random state, and whatever is kept, is restored on the way out.

    The last goes first, and a failure in one part does not stop the others.
    """

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[int, object] = {}  # holds the objects, so that no id is used again
        self.keep(torch.default_generator, random._inst, np.random.mtrand._rand)
        if torch.cuda.is_initialized():
            self.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        if torch.backends.mps.is_available():
            self.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())

    def has(self, kind: type) -> bool:
        return any(isinstance(each, kind) for each in self._kept.values())

    def set_gradient_aside(self, parameter: Tensor) -> None:
        self.callback(_give_gradient, parameter, parameter.grad)
        parameter.grad = None

    def keep(self, *things: Any) -> None:
        for thing in things:
            if not isinstance(thing, int | float | str) and id(thing) not in self._kept:
                self._kept[id(thing)] = thing
                self._keep_one(thing)

    def _keep_one(self, thing: Any) -> None:
        if isinstance(thing, nn.modules.lazy.LazyModuleMixin) or nn.parameter.is_lazy(thing):
            self.callback(setattr, thing, "__class__", type(thing))  # its first call changes that
        if isinstance(thing, OURS):
            self._keep_our_optimizer(thing)
        elif isinstance(thing, nn.Module | Optimizer | LRScheduler | GradScaler):
            self.keep(vars(thing))
        elif isinstance(thing, Tensor):
            self._keep_tensor(thing)
        elif isinstance(thing, dict):
            self.callback(_refill, thing, dict(thing))
            self.keep(*thing.values())
        elif isinstance(thing, list):
            self.callback(operator.setitem, thing, slice(None), list(thing))
            self.keep(*thing)
        elif isinstance(thing, tuple):
            self.keep(*thing)
        elif isinstance(thing, torch.Generator | np.random.RandomState):
            self.callback(thing.set_state, thing.get_state())  # type: ignore[arg-type]
        elif isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
            self.callback(thing.setstate, thing.getstate())
        elif isinstance(thing, np.random.Generator):
            self.callback(setattr, thing.bit_generator, "state", thing.bit_generator.state)

    def _keep_our_optimizer(self, optimizer: Any) -> None:
        """Once it is flushed, its checkpoint and its weights are all that there is to it."""
        optimizer.flush()
        saved = optimizer.state_dict()
        self.callback(optimizer.load_state_dict, saved)
        self.keep(saved, optimizer.param_groups)  # both hold live tensors
        self.callback(optimizer.flush)

    def _keep_tensor(self, tensor: Tensor) -> None:
        if tensor.is_meta:
            return
        if tensor.is_leaf and tensor.requires_grad:
            self.callback(_give_gradient, tensor, tensor.grad)
            self.keep(tensor.grad)
        if isinstance(tensor, nn.Parameter):
            self.callback(setattr, tensor, "requires_grad", tensor.requires_grad)
        if nn.parameter.is_lazy(tensor):
            self.callback(setattr, tensor, "data", torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return
        whole = up_to_date(tensor).data
        data = local(whole)
        if type(data) is not Tensor or data.layout != torch.strided or data.is_nested:
            self.callback(torch.no_grad()(tensor.copy_), tensor.detach().clone())
            return
        memory = data.untyped_storage()
        if type(whole) is Tensor:
            # No view is held, since `match_dense` would have to keep it current at every step.
            self.callback(
                _rebind, tensor, data.dtype, memory, data.storage_offset(), data.shape, data.stride()
            )
        if id(memory) not in self._kept:
            self._kept[id(memory)] = memory
            self._keep_bytes(memory)

    def _keep_bytes(self, memory: UntypedStorage) -> None:
        file = self.enter_context(tempfile.SpooledTemporaryFile(_LARGE_BYTES))  # noqa: SIM115
        try:
            for piece in _bytes_of(memory).split(_PIECE_BYTES):
                file.write(piece.cpu().numpy().data)
            file.flush()
        except OSError as error:
            raise OSError(
                f"diagnose could not save a tensor of {memory.nbytes() / 1e6:,.0f} MB to a temporary file ({error}), "
                "so it has stopped. Set TMPDIR to a folder with room for the weights and the optimizer's state."
            ) from error
        self.callback(_read_back, memory, file)


def _bytes_of(memory: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


def _read_back(memory: UntypedStorage, file: IO[bytes]) -> None:
    file.seek(0)
    for piece in _bytes_of(memory).split(_PIECE_BYTES):
        saved = torch.tensor(np.frombuffer(file.read(len(piece)), np.uint8), device=piece.device)
        if not torch.equal(piece[: len(saved)], saved):  # memory that did not change may be read-only
            piece[: len(saved)] = saved


def _rebind(tensor: Tensor, dtype: torch.dtype, memory: UntypedStorage, *place: Any) -> None:
    before = torch.empty(0, dtype=dtype, device=memory.device).set_(memory, *place)
    if (tensor.data.data_ptr(), tensor.data.shape) != (before.data_ptr(), before.shape):
        tensor.data = before


def _give_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    """One that is left from before the table grew is of no use, and torch would refuse it."""
    parameter.grad = gradient if gradient is not None and gradient.shape == parameter.size() else None


def _refill(container: dict[Any, Any], saved: dict[Any, Any]) -> None:
    now, before = ([*each, *each.values()] for each in (container, saved))
    if list(map(id, now)) != list(map(id, before)):  # one that did not change may be frozen
        container.clear()
        container.update(saved)
