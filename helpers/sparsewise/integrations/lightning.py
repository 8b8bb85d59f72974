"""Lightning's `Trainer`, for models with sparse gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy, Strategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import sparsewise as sw


class SparseStrategy(DDPStrategy):
    """`DDPStrategy` on `sparsewise.distributed.wrap`. `SparseTrainer` needs no such argument."""

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        return sw.distributed.wrap(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if not any(group.get("offload") for each in self.optimizers for group in each.param_groups):
            return Strategy.load_optimizer_state_dict(self, checkpoint)
        # Lightning would go on to move all state to the GPU.
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)


class SparseTrainer(Trainer):
    """Use in place of `lightning.Trainer`, with the same arguments.

    It clips sparse gradients as the `gradient_clip_*` arguments or the module's `clip_gradients` calls say,
    and on several processes exchanges only the touched rows. The optimizer is the module's own.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        strategy = self.strategy
        if isinstance(strategy, DeepSpeedStrategy) or not isinstance(
            strategy, SingleDeviceStrategy | DDPStrategy
        ):
            raise ValueError(
                f"{type(strategy).__name__} shards parameters, which needs dense gradients. "
                "Pass strategy='ddp', or use lightning.Trainer with dense tables."
            )
        # Lightning has chosen both objects from many options by now, so it is too late for subclasses.
        _override(self.precision_plugin, Precision.clip_grad_by_norm, _clip_by_norm)
        _override(self.precision_plugin, Precision.clip_grad_by_value, _clip_by_value)
        _override(self.precision_plugin, MixedPrecision.clip_gradients, _unscale_and_clip)
        _override(strategy, Strategy.load_optimizer_state_dict, SparseStrategy.load_optimizer_state_dict)
        _override(strategy, DDPStrategy._setup_model, SparseStrategy._setup_model)


def _override(instance: Any, stock: Callable[..., Any], ours: Callable[..., Any]) -> None:
    """A method that the user has overridden stays."""
    if getattr(type(instance), stock.__name__, None) is stock:
        setattr(instance, stock.__name__, partial(ours, instance))


def _clip_by_norm(plugin: Precision, optimizer: Optimizer, clip_val: float) -> None:
    sw.clip_grad_norm_(plugin.main_params(optimizer), clip_val)


def _clip_by_value(plugin: Precision, optimizer: Optimizer, clip_val: float) -> None:
    sw.clip_grad_value_(plugin.main_params(optimizer), clip_val)


def _unscale_and_clip(plugin: MixedPrecision, optimizer: Optimizer, clip_val: float, *how: Any) -> None:
    """Lightning refuses to clip for an optimizer that can unscale in its own step, as a capturable one can."""
    if clip_val > 0 and plugin.scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
        plugin.scaler.unscale_(optimizer)
    Precision.clip_gradients(plugin, optimizer, clip_val, *how)
