"""Lightning's `Trainer`, for models with sparse gradients."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sparsewise import coalesce_grads_, distributed


class SparseStrategy(DDPStrategy):
    """`DDPStrategy` on `sparsewise.distributed.wrap`. `SparseTrainer` needs no such argument."""

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        return distributed.wrap(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)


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
        # Lightning has chosen both objects from many options by now. One method of each has to change.
        self.precision_plugin.main_params = _stored_gradients  # type: ignore[method-assign, assignment]
        if isinstance(strategy, DDPStrategy) and type(strategy)._setup_model is DDPStrategy._setup_model:
            strategy._setup_model = partial(SparseStrategy._setup_model, strategy)  # type: ignore[method-assign, arg-type]


def _stored_gradients(optimizer: Optimizer) -> Iterator[Tensor]:
    """What Lightning clips: for a sparse gradient, a stand-in whose dense `.grad` is the stored rows."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    coalesce_grads_(parameters)
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            rows = parameter.grad.values()
            parameter = rows.detach()
            parameter.grad = rows
        yield parameter
