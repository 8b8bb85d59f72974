"""The recipes that version 0.1.0 asked readers to paste, word for word. They must keep working."""

import transformers
from lightning.pytorch.strategies import DDPStrategy

import sparsewise as sw


def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
    sw.clip_grad_norm_(self.parameters(), gradient_clip_val)


class SparseStrategy(DDPStrategy):
    def _setup_model(self, model):
        return sw.distributed.wrap(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)


class SparseTrainer(transformers.Trainer):
    def _clip_grad_norm(self, model):
        self.accelerator.unscale_gradients()
        return sw.clip_grad_norm_(model.parameters(), self.args.max_grad_norm or float("inf"))

    def _get_grad_norm(self, model, grad_norm=None):  # logs the norm, even at max_grad_norm=0
        return self._clip_grad_norm(model) if grad_norm is None else grad_norm


class ParallelSparseTrainer(SparseTrainer):
    def _wrap_model(self, model, training=True, dataloader=None):
        if not training or model is not self.model:
            return model
        return sw.distributed.wrap(self.accelerator.prepare_model(model, evaluation_mode=True))
