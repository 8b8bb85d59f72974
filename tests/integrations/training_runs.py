"""One training run, written for a plain loop and for each trainer.

Every run clips, accumulates two batches, follows OneCycleLR, and saves halfway. With `resume` it starts there.
A smaller `batch` means that several processes share each one.
"""

import gc
import os
from dataclasses import dataclass
from unittest import mock

import lightning
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, DistributedSampler

import sparsewise as sw
from sparsewise.integrations.lightning import SparseTrainer as SparseLightningTrainer
from sparsewise.integrations.transformers import SparseTrainer

ROWS, BATCH, ACCUMULATE, STEPS, EPOCHS, MAX_NORM = 300, 8, 2, 24, 2, 0.5
SCALE = 2.0**19  # overflows float16, so the first steps are skipped
IDS = (
    ROWS ** torch.rand(BATCH * ACCUMULATE * STEPS // EPOCHS, generator=torch.Generator().manual_seed(0))
).long()
EXAMPLES = [{"ids": id_} for id_ in IDS]


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(ROWS, 8, sparse=sparse)
        self.tags = (sw.Embedding if sparse else nn.Embedding)(ROWS, 8)
        self.history = nn.EmbeddingBag(ROWS, 8, sparse=sparse)
        self.genres = (sw.EmbeddingBag if sparse else nn.EmbeddingBag)(ROWS, 8, mode="sum", padding_idx=0)
        self.head = nn.Linear(8, 1)

    def forward(self, ids):
        bags = torch.stack([ids, ids // 2, ids // 5], 1)
        pooled = self.history(bags) + self.genres(bags)
        scores = self.head(self.words(ids) + self.tags(ids // 3) + pooled)[:, 0]
        return {"loss": (scores.float() - ids % 2).square().mean()}


def error(found, expected):
    """The worst parameter's difference, over the distance that it travelled."""
    start = Model(sparse=False).state_dict()
    return max(
        (found[name] - expected[name]).norm() / (expected[name] - start[name]).norm() for name in start
    )


@dataclass(frozen=True)
class Run:
    moments: str = "full"
    match_dense: bool = False
    precision: str = "no"
    sparse: bool = True
    stock: bool = False  # torch's optimizer, and the trainer as it comes
    rule: str = "AdamW"
    capturable: bool = False

    def optimizer(self, model, max_grad_norm=MAX_NORM):
        options = {"params": model.parameters(), "weight_decay": 0.1}
        if self.capturable:
            options["capturable"] = True
        if self.stock:
            optimizer = getattr(torch.optim, self.rule)(**options)
        else:
            optimizer = getattr(sw, self.rule)(**options, moments=self.moments, max_grad_norm=max_grad_norm)
        if self.match_dense:
            optimizer.match_dense(model)
        return optimizer, OneCycleLR(optimizer, 0.03, STEPS + 1, cycle_momentum=self.rule != "Adagrad")


def with_plain_loop(run, schedules_skipped_steps):
    model = Model(run.sparse)
    optimizer, scheduler = run.optimizer(model, max_grad_norm=None)
    scaler = torch.amp.GradScaler("cpu", SCALE, enabled=run.precision == "fp16")
    dtype = torch.float16 if run.precision == "fp16" else torch.bfloat16
    for batches in IDS.repeat(EPOCHS).view(STEPS, ACCUMULATE, BATCH):
        optimizer.zero_grad()
        for ids in batches:
            with torch.autocast("cpu", dtype, enabled=run.precision != "no"):
                loss = model(ids)["loss"]
            scaler.scale(loss / ACCUMULATE).backward()
        scaler.unscale_(optimizer)
        sw.clip_grad_norm_(model.parameters(), MAX_NORM)
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        if schedules_skipped_steps or scaler.get_scale() == scale:
            scheduler.step()
    assert run.precision != "fp16" or scaler.get_scale() < SCALE
    return model.state_dict()


class Task(lightning.LightningModule):
    max_grad_norm = None

    def __init__(self, run):
        super().__init__()
        self.run, self.model = run, Model(run.sparse)

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        self.model(**batch)

    def configure_optimizers(self):
        optimizer, scheduler = self.run.optimizer(self, self.max_grad_norm)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class TaskWhoseOptimizerClips(Task):
    max_grad_norm = MAX_NORM


class ManualTask(Task):
    def __init__(self, run):
        super().__init__(run)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        optimizer, steps = self.optimizers(), (index + 1) % ACCUMULATE == 0
        with optimizer.toggle_model(sync_grad=steps):
            self.manual_backward(self.model(**batch)["loss"] / ACCUMULATE)
        if steps:
            if not self.max_grad_norm:
                self.clip_gradients(optimizer, MAX_NORM, "norm")
            optimizer.step()
            self.lr_schedulers().step()
            optimizer.zero_grad()


class ManualTaskWhoseOptimizerClips(ManualTask):
    max_grad_norm = MAX_NORM


def with_lightning(run, folder, resume=False, batch=BATCH, task=Task, kind=SparseLightningTrainer, **options):
    task = task(run)
    if task.automatic_optimization and not task.max_grad_norm:
        options.setdefault("gradient_clip_val", MAX_NORM)
    if run.precision == "fp16":  # on a CPU, precision="16-mixed" would turn into bfloat16
        options["plugins"] = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", SCALE))
    elif run.precision == "bf16":
        options["precision"] = "bf16-mixed"
    trainer = (lightning.Trainer if run.stock else kind)(
        accelerator="cpu",
        devices=BATCH // batch,
        max_epochs=EPOCHS,
        accumulate_grad_batches=ACCUMULATE if task.automatic_optimization else 1,
        callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    checkpoint = folder / "epoch=0.ckpt" if resume else None
    in_order = DistributedSampler(EXAMPLES, trainer.world_size, trainer.global_rank, shuffle=False)
    trainer.fit(
        task, DataLoader(EXAMPLES, batch, sampler=in_order), DataLoader(EXAMPLES, ROWS), ckpt_path=checkpoint
    )
    return task.model.state_dict()


def forget_accelerate_settings():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def enable_fp16_on_cpu(accelerator):
    """Accelerate does this itself only on a GPU."""
    accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", SCALE)


def with_accelerate(run, folder, resume=False, batch=BATCH):
    forget_accelerate_settings()
    accelerator = Accelerator(cpu=True, mixed_precision=run.precision, gradient_accumulation_steps=ACCUMULATE)
    accelerator.step_scheduler_with_optimizer = accelerator.num_processes == 1
    if run.precision == "fp16":
        enable_fp16_on_cpu(accelerator)
    model = inner = Model(run.sparse)
    optimizer, scheduler, loader = accelerator.prepare(*run.optimizer(model), DataLoader(EXAMPLES, batch))
    if accelerator.num_processes == 1:
        model = accelerator.prepare(model)
    else:
        model = sw.distributed.wrap(accelerator.prepare_model(model, evaluation_mode=True))
    if resume:
        accelerator.load_state(folder)
    for epoch in range(resume, EPOCHS):
        for examples in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**examples)["loss"])
                if run.stock and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
                optimizer.step()
                if accelerator.sync_gradients:
                    scheduler.step()
                optimizer.zero_grad()
        if epoch == 0:
            accelerator.save_state(folder)
    return inner.state_dict()


def training_arguments(folder, batch=BATCH, **options):
    forget_accelerate_settings()
    usual = {
        "use_cpu": True,
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": ROWS,
        "gradient_accumulation_steps": ACCUMULATE,
        "max_grad_norm": MAX_NORM,
        "train_sampling_strategy": "sequential",
        "save_strategy": "epoch",
        "disable_tqdm": True,
        "report_to": "none",
    }
    return transformers.TrainingArguments(folder, **usual | options)


def halfway(folder):
    return str(folder / f"checkpoint-{STEPS // EPOCHS}")


def with_transformers(run, folder, resume=False, batch=BATCH, kind=SparseTrainer, **options):
    precision = {"bf16": run.precision == "bf16", "fp16": run.precision == "fp16"}
    arguments = training_arguments(folder, batch, eval_strategy="epoch", **precision, **options)
    model = Model(run.sparse)
    trainer = (transformers.Trainer if run.stock else kind)(
        model, arguments, train_dataset=EXAMPLES, eval_dataset=EXAMPLES, optimizers=run.optimizer(model, None)
    )
    if run.precision == "fp16":
        enable_fp16_on_cpu(trainer.accelerator)
    trainer.train(halfway(folder) if resume else None)
    return model.state_dict()


def elsewhere(work, *arguments, **options):
    """Call `work` in a process that other tests share."""
    gc.freeze()  # the trainers collect garbage in each run, which is slow with their imports in view
    with mock.patch.dict(os.environ):
        return work(*arguments, **options)


def as_under_torchrun(rank, work, *arguments):
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with mock.patch.dict(os.environ, place, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1"):
        return elsewhere(work, *arguments, batch=BATCH // 2)
