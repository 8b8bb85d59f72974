"""torch's DDP for the dense layers, and an exchange of rows for whatever may be a table."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sparsewise import _torch
from sparsewise.distributed.exchange import average_gradients
from sparsewise.distributed.sharded import names_of_parts, require_process_group
from sparsewise.grad.ownership import Owner
from sparsewise.nn.sparsify import LOOKUP_LAYERS, holders
from sparsewise.table.shard import shard_of

_MAY_HOLD_TABLES = (*LOOKUP_LAYERS, nn.ParameterList, nn.ParameterDict)
_PLAIN_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
_UNSUPPORTED = ("mixed_precision", "delay_all_reduce_named_params", "param_to_hook_all_reduce")


def wrap(model: nn.Module, *, tables: Iterable[Tensor] = (), **options: Any) -> SparseDataParallel:
    """Use in place of `DistributedDataParallel(model, **options)`.

    When `backward()` returns, every rank holds the same mean gradient, and only touched rows have travelled.
    Sharded tables are left alone. Other lookup layers and bare parameters are found without help. `tables` is
    for a parameter of one of torch's dense layers that the model reads by rows, such as the weight of a `Linear`
    under a sampled softmax.
    """
    return SparseDataParallel(model, tables=tables, **options)


def _is_dense_layer(module: nn.Module) -> bool:
    """True for Linear, Conv2d and the like, and their subclasses."""
    torch_class = next(
        kind for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn.modules")
    )
    return torch_class not in _PLAIN_CONTAINERS and not isinstance(module, _MAY_HOLD_TABLES)


class SparseDataParallel(DistributedDataParallel):
    """What `wrap` returns."""

    def __init__(self, module: nn.Module, *, tables: Iterable[Tensor] = (), **options: Any) -> None:
        held = holders(module)
        if isinstance(module, DistributedDataParallel):
            raise TypeError("The model is wrapped in DDP already. Pass model.module.")
        self._named_tables = [tables] if isinstance(tables, Tensor) else list(tables)
        if not all(isinstance(table, Tensor) and table in held for table in self._named_tables):
            raise ValueError("`tables` takes parameters of the model, as in tables=[model.output.weight].")
        if unsupported := [name for name in _UNSUPPORTED if options.get(name) is not None]:
            raise ValueError(f"DDP's {unsupported[0]} does not work with sparse gradients. Leave it out.")
        require_process_group("wrap")
        self._checks_shapes = options.get("init_sync", True)
        if parts := names_of_parts(module):  # they are hidden below, as DDP refuses a model of nothing else
            _torch.hide_from_ddp(module, _torch.hidden_from_ddp(module) - parts)
        super().__init__(module, **options)

    def _build_params_for_reducer(self) -> tuple[list[Tensor], list[bool]]:
        """Called by DDP when it is built or copied. Keeps from its buckets all that may be sparse."""
        self.parameters_to_ignore |= names_of_parts(self.module)
        trainable = [p for p in super()._build_params_for_reducer()[0] if not shard_of(p)]
        self._deal: Any = next(filter(None, map(shard_of, self.module.parameters())), None)
        held, named = holders(self.module), set(self._named_tables)
        # DDP stalls on a rank that uses none of its parameters, so the exchange takes any that may go unused.
        self._bucketed = [
            p
            for p in trainable
            if not (self.find_unused_parameters or p in named) and all(map(_is_dense_layer, held[p]))
        ]
        self._names = {p: name for name, p in self.module.named_parameters()}
        bucketed = set(self._bucketed)
        # By place, so that a table that is unfrozen or replaced by a larger one is still exchanged.
        self._places = [
            name.rpartition(".")[::2]
            for p, name in self._names.items()
            if p not in bucketed and name not in self.parameters_to_ignore
        ]
        if self._checks_shapes and self._places:
            _torch.check_shapes_across_processes(self.process_group, self._exchanged())
        self._checks_shapes = False
        self._watch = _BackwardWatch(self, trainable)
        # DDP's reducer cannot be built empty.
        reduced = self._bucketed or [torch.zeros(1, device=self.device, requires_grad=True)]
        return reduced, [False] * len(reduced)

    def _build_debug_param_to_name_mapping(self, parameters: list[Tensor]) -> dict[int, str]:
        return {index: self._names.get(parameter, "") for index, parameter in enumerate(parameters)}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_watch"}

    def _exchanged(self) -> list[Tensor]:
        return [self.module.get_submodule(path)._parameters[name] for path, name in self._places]

    def will_sync_module_buffers(self) -> bool:
        """Never in `forward`, so that one rank can evaluate alone. They are sent after `backward` instead."""
        return False

    @_torch.no_compiler_inside(recursive=False)
    def forward(self, *inputs: Any, **options: Any) -> Any:
        syncs = self.require_backward_grad_sync
        self.require_backward_grad_sync = syncs and bool(self._bucketed)
        self._watch.in_forward = syncs
        try:
            output = super().forward(*inputs, **options)
        finally:
            self.require_backward_grad_sync, self._watch.in_forward = syncs, False
        if syncs and torch.is_grad_enabled():
            self._watch.expect_backward(output)
        return output

    def _after_backward(self, reached: set[Tensor]) -> None:
        missed = [self._names[parameter] for parameter in self._bucketed if parameter not in reached]
        if missed and not self.static_graph:
            raise RuntimeError(
                f"{', '.join(missed[:5])} got no gradient on rank {self.process_group.rank()}. A table may go "
                "unused, but for a dense layer pass find_unused_parameters=True to sparsewise.distributed.wrap."
            )
        self._exchange()

    def _exchange(self) -> None:
        if self._deal is not None:  # a rank may be waiting at a sharded table that this one skipped
            self._deal.meet("end a backward pass beside")
        if self._places:
            average_gradients(self._exchanged(), self.process_group, self.device)
            for owner in self._watch.owners:  # a table's first gradient may come from another rank
                owner.connect()
        if self.broadcast_buffers and self.modules_buffers:
            self._sync_buffers()

    def register_comm_hook(self, state: object, hook: Any) -> None:
        """As in DDP, for the dense layers only."""
        if not self._bucketed:
            raise RuntimeError(
                "The hook would never run: it sees only torch's dense layers, and those only without "
                "find_unused_parameters. Leave it out."
            )
        super().register_comm_hook(state, hook)

    def join_hook(self, **options: Any) -> NoReturn:
        raise NotImplementedError(
            "join() would leave the ranks with different optimizer states. Give each rank the same number of "
            "batches, as DistributedSampler does."
        )


class _BackwardWatch:
    """Calls the wrapper once, at the end of each backward pass that follows a synchronised forward pass."""

    def __init__(self, wrapper: SparseDataParallel, parameters: list[Tensor]) -> None:
        self.wrapper = weakref.ref(wrapper)
        self.bucketed = set(wrapper._bucketed)
        self.owners = Owner.of(p for p in parameters if p not in self.bucketed)
        self.reached: set[Tensor] = set()
        self.in_forward = False  # where Lightning's manual optimization calls backward, and steps
        self.expecting = self.queued = False
        for parameter in parameters:
            weakref.finalize(wrapper, parameter.register_post_accumulate_grad_hook(self._on_gradient).remove)

    @_torch.no_compiler_inside
    def expect_backward(self, output: Any) -> None:
        self.expecting, self.queued, self.reached = True, False, set()
        # The outputs' hooks run even if no parameter is used, and before any checkpointed inner pass.
        for tensor in _torch.tensors_in(output):
            if tensor.requires_grad and not isinstance(tensor, nn.Parameter):
                tensor.register_hook(self._queue)

    def _on_gradient(self, parameter: Tensor) -> None:
        if parameter.grad is not None and parameter.grad.is_sparse and parameter in self.bucketed:
            warnings.warn(
                f"A dense layer's parameter of shape {tuple(parameter.shape)} got a sparse gradient, which is "
                "made dense and sent whole. Name it in sparsewise.distributed.wrap(model, tables=[...]).",
                stacklevel=1,
            )
            parameter.grad = parameter.grad.to_dense()
        self.reached.add(parameter)
        if self.expecting or self.in_forward:
            self._queue()

    def _queue(self, gradient: Tensor | None = None) -> None:
        if not self.queued:
            self.queued = True
            _torch.after_this_backward(self._finish)

    def _finish(self) -> None:
        self.queued = False
        if (wrapper := self.wrapper()) is None:
            return
        if self.in_forward:
            wrapper._exchange()
        elif self.reached or not self.bucketed:  # torch.autograd.grad reaches no parameter
            self.expecting &= not self.reached
            wrapper._after_backward(self.reached)
