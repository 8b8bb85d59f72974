"""The transformers `Trainer`, at sparse cost."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

import sparsewise as sw
from sparsewise.match_dense import flush

_NAMESAKES = {
    getattr(torch.optim, ours.__name__): ours for ours in (sw.SGD, sw.Adagrad, sw.RMSprop, sw.Adam, sw.AdamW)
}


class SparseTrainer(Trainer):
    """Use in place of `transformers.Trainer`, with the same arguments.

    It makes the model's tables sparse, and trains with sparsewise's namesake of the optimizer that `Trainer`
    would build: the same groups, rate, decay and clipping. `moments` and `offload` go to that optimizer.
    With `match_dense` the result is `Trainer`'s; without it, rows outside the batch stand still.

    Given `optimizers=`, it leaves the model and the optimizer as they are.
    """

    model: nn.Module

    def __init__(
        self,
        *arguments: Any,
        moments: str = "full",
        match_dense: bool = True,
        offload: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ValueError(
                "FSDP and DeepSpeed shard parameters, which needs dense gradients. "
                "Leave out `fsdp` and `deepspeed`, or use transformers.Trainer."
            )
        if self.optimizer is not None and (moments != "full" or not match_dense or offload):
            raise ValueError(
                "moments, match_dense and offload describe the optimizer that SparseTrainer builds. "
                "Leave out `optimizers`, or set them on your own optimizer."
            )
        self._match_dense = match_dense
        self._storage = {"moments": moments, "offload": offload}

    @property
    def sparse_optimizer(self) -> Any:
        """The optimizer itself, outside Accelerate's wrapper. Before `train`, this builds it."""
        optimizer = self.create_optimizer()
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer

    def train(self, *arguments: Any, **options: Any) -> Any:
        """As `Trainer.train`. It leaves every row current, even for code that reads a table by its address."""
        try:
            return super().train(*arguments, **options)
        finally:
            for parameter in self.model.parameters():
                flush(parameter)

    def create_optimizer(self, *arguments: Any, **options: Any) -> Optimizer:
        if self.optimizer is None:
            stock, self.optimizer = super().create_optimizer(*arguments, **options), None
            optimizer = _namesake(stock, self._storage)
            for name, reason in sw.sparsify(self.model).skipped.items():
                warnings.warn(f"SparseTrainer leaves {name} dense: {reason}.", stacklevel=2)
            if self._match_dense:
                try:
                    optimizer.match_dense(self.model)
                except ValueError as error:
                    raise ValueError(f"{error} Or pass match_dense=False to SparseTrainer.") from None
            self.optimizer = optimizer
        return self.optimizer

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # Trainer both clips and measures the norm for its logs through this method.
        self.accelerator.clip_grad_norm_ = partial(_clip_grad_norm_, self.accelerator)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """On several GPUs, Trainer would read offloaded moments straight onto the card."""
        parts: dict[str, Any] = {OPTIMIZER_NAME: self.optimizer, SCHEDULER_NAME: self.lr_scheduler}
        offloaded = any(group.get("offload") for group in self.sparse_optimizer.param_groups)
        if not (offloaded and checkpoint and all(Path(checkpoint, name).is_file() for name in parts)):
            return super()._load_optimizer_and_scheduler(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(torch.load(Path(checkpoint, name), map_location="cpu", weights_only=True))

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        accelerator = self.accelerator
        if not training or model is not self.model or accelerator.distributed_type == DistributedType.NO:
            return super()._wrap_model(model, training, dataloader)
        # evaluation_mode only skips stock DDP: the model still gets its device, autocast and compiler.
        model = accelerator.prepare_model(model, evaluation_mode=True)
        return sw.distributed.wrap(model, **accelerator.ddp_handler.to_kwargs())


def _namesake(stock: Optimizer, storage: dict[str, Any]) -> Any:
    """sparsewise's optimizer with the groups and options of torch's."""
    if (ours := _NAMESAKES.get(type(stock))) is None:
        raise ValueError(
            f"sparsewise has no counterpart of {type(stock).__module__}.{type(stock).__name__}. Set `optim` to "
            "'adamw_torch', 'adamw_torch_fused', 'sgd', 'adagrad' or 'rmsprop', or pass your own in `optimizers`."
        )
    accepted = inspect.signature(ours).parameters
    defaults = {name: value for name, value in stock.defaults.items() if name in accepted}
    with warnings.catch_warnings():
        # Trainer's no-decay group may be empty. It stays, so that Trainer's checkpoints load.
        warnings.filterwarnings("ignore", r"Parameter group \d+ is empty")
        return ours(stock.param_groups, **defaults, **storage)


def _clip_grad_norm_(
    accelerator: Accelerator, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
) -> Tensor:
    accelerator.unscale_gradients()
    return sw.clip_grad_norm_(parameters, max_norm, norm_type)
