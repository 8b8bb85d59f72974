"""SparseTrainer on a dense model, against Trainer on the same model with the same arguments."""

import random
from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("transformers")

from training_runs import (
    BATCH,
    EXAMPLES,
    ROWS,
    Model,
    as_under_torchrun,
    error,
    halfway,
    training_arguments,
)
from transformers import BertConfig, BertForMaskedLM, BertForSequenceClassification, Seq2SeqTrainer, Trainer

import sparsewise as sw
from sparsewise.integrations.transformers import SparseTrainer

USUAL = {"learning_rate": 0.02, "weight_decay": 0.3, "warmup_steps": 3, "logging_steps": 1}
BERT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def build(kind, folder, batch=BATCH, **options):
    arguments = training_arguments(folder, batch, **USUAL | options)
    return kind(Model(sparse=False), arguments, train_dataset=EXAMPLES)


def train(kind, folder, resume=False, **options):
    trainer = build(kind, folder, **options)
    trainer.train(halfway(folder) if resume else None)
    return trainer.model.state_dict()


def drawn_options(seed):
    choose = random.Random(seed).choice
    return {
        "optim": choose(["adamw_torch", "adamw_torch_fused"]),
        "learning_rate": choose([0.003, 0.03]),
        "weight_decay": choose([0, 0.1, 2]),
        "adam_beta1": choose([0.0, 0.5, 0.9]),
        "adam_beta2": choose([0.9, 0.999]),
        "adam_epsilon": choose([1e-8, 1e-3]),
        "lr_scheduler_type": choose(["linear", "cosine", "constant"]),
        "max_grad_norm": [0.3, 0, -1, 100][seed % 4],
    }


@pytest.mark.parametrize(
    "options", [*map(drawn_options, range(6)), {"optim": "sgd", "optim_args": "momentum=0.8"}], ids=str
)
def test_gives_trainers_weights_and_logged_norms(options, tmp_path):
    norms, weights = [], []
    for kind in (SparseTrainer, Trainer):
        trainer = build(kind, tmp_path, save_strategy="no", **options)
        trainer.train()
        assert trainer.model.words.sparse == (kind is SparseTrainer)
        weights.append(trainer.model.state_dict())
        norms.append([entry["grad_norm"] for entry in trainer.state.log_history[:-1]])
    assert error(*weights) < 1e-3
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "sgd", "adagrad", "rmsprop"])
def test_has_trainers_groups_and_the_chosen_storage(optim, tmp_path):
    options = {"optim": optim, "optim_args": "momentum=0.5, eps=0.001, lr_decay=0.1"}
    trainer = build(partial(SparseTrainer, moments="touched", match_dense=False), tmp_path, **options)
    ours, stock = trainer.sparse_optimizer, build(Trainer, tmp_path, **options).create_optimizer()
    assert type(ours) is getattr(sw, type(stock).__name__)
    for found, expected in zip(ours.param_groups, stock.param_groups, strict=True):
        assert [p.shape for p in found["params"]] == [p.shape for p in expected.pop("params")]
        assert expected.items() <= found.items() and found["moments"] == "touched"
    trainer.train()
    assert trainer.sparse_optimizer is ours


def test_without_match_dense_an_unused_row_stands_still(tmp_path):
    start = Model(sparse=False).words.weight[0]  # no example has id 0
    assert torch.equal(train(partial(SparseTrainer, match_dense=False), tmp_path)["words.weight"][0], start)
    assert not torch.equal(train(SparseTrainer, tmp_path)["words.weight"][0], start)


def test_resumes_its_own_checkpoint_and_trainers(tmp_path):
    ours = partial(SparseTrainer, moments="touched")
    torch.testing.assert_close(train(ours, tmp_path), train(ours, tmp_path, resume=True), rtol=0, atol=0)
    dense = train(Trainer, tmp_path / "dense")
    assert error(train(ours, tmp_path / "dense", resume=True), dense) < 1e-3


def train_and_describe_wrapper(folder, batch):
    trainer = build(SparseTrainer, folder, batch, ddp_bucket_cap_mb=3, ddp_find_unused_parameters=False)
    trainer.train()
    return trainer.model.state_dict(), trainer.model_wrapped.bucket_bytes_cap


def test_two_processes_obey_the_arguments(ranks, tmp_path):
    (first, cap), (second, _) = ranks.run(as_under_torchrun, train_and_describe_wrapper, tmp_path, count=2)
    assert error(first, second) == 0 and cap == 3 * 2**20
    assert error(first, train(Trainer, tmp_path / "dense")) < 1e-3


def test_each_model_from_model_init_gets_its_own_optimizer(tmp_path):
    arguments = training_arguments(tmp_path, **USUAL)
    trainer = SparseTrainer(args=arguments, model_init=lambda: Model(sparse=False), train_dataset=EXAMPLES)
    trainer.train()
    trainer.train()
    assert error(trainer.model.state_dict(), train(Trainer, tmp_path)) < 1e-3


def test_mixes_with_another_subclass_of_trainer(tmp_path):
    class Both(SparseTrainer, Seq2SeqTrainer):
        pass

    arguments = training_arguments(tmp_path, **USUAL)
    arguments.generation_config = None  # all that Seq2SeqTrainingArguments adds to training
    trainer = Both(Model(sparse=False), arguments, train_dataset=EXAMPLES)
    trainer.train()
    assert trainer.model.words.sparse and error(trainer.model.state_dict(), train(Trainer, tmp_path)) < 1e-3


def test_bert_is_saved_with_caught_up_rows(tmp_path):
    texts = [
        {"input_ids": [int(e["ids"]), int(e["ids"]) // 2, 0], "labels": int(e["ids"] % 2)} for e in EXAMPLES
    ]

    def moved(kind):
        torch.manual_seed(0)
        model = BertForSequenceClassification(BertConfig(vocab_size=ROWS, **BERT))
        start = model.get_input_embeddings().weight.detach().clone()
        trainer = kind(model, training_arguments(tmp_path, num_train_epochs=1, **USUAL), train_dataset=texts)
        trainer.train()
        trainer.save_model()
        assert len(sw.split_parameters(model)[0]) == (3 if kind is SparseTrainer else 0)
        return BertForSequenceClassification.from_pretrained(tmp_path).get_input_embeddings().weight - start

    found, expected = moved(SparseTrainer), moved(Trainer)
    assert (found - expected).norm() < 1e-2 * expected.norm()


def test_says_why_a_tied_table_stays_dense(tmp_path):
    trainer = SparseTrainer(BertForMaskedLM(BertConfig(vocab_size=9, **BERT)), training_arguments(tmp_path))
    with pytest.warns(UserWarning, match="leaves bert.embeddings.word_embeddings dense.*tied"):
        trainer.create_optimizer()


@pytest.mark.filterwarnings("error")
def test_an_empty_no_decay_group_is_no_cause_for_a_warning(tmp_path):
    trainer = SparseTrainer(Model(sparse=False).words, training_arguments(tmp_path))
    assert [len(group["params"]) for group in trainer.sparse_optimizer.param_groups] == [1, 0]


@pytest.mark.parametrize(
    ("ours", "options", "message"),
    [
        ({"moments": "rowwise"}, {}, "rowwise.*match_dense=False"),
        ({"moments": "some"}, {}, "Invalid moments"),
        ({}, {"optim": "adagrad"}, "Adagrad.*match_dense=False"),
        ({}, {"optim": "adafactor"}, "no counterpart of .*Adafactor. Set `optim`"),
    ],
)
def test_what_cannot_be_followed_is_refused_each_time(ours, options, message, tmp_path):
    trainer = build(partial(SparseTrainer, **ours), tmp_path, **options)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), Model(sparse=False).state_dict(), rtol=0, atol=0)


def test_options_that_an_own_optimizer_would_lose_are_refused(tmp_path):
    model = Model(sparse=True)
    optimizers = (sw.AdamW(model.parameters()), None)
    with pytest.raises(ValueError, match="Leave out `optimizers`"):
        SparseTrainer(model, training_arguments(tmp_path), optimizers=optimizers, moments="touched")


def test_sharding_is_refused(tmp_path):
    class Sharded(SparseTrainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.is_fsdp_enabled = True  # Accelerate turns FSDP on only where there are GPUs

    with pytest.raises(ValueError, match="FSDP and DeepSpeed"):
        build(Sharded, tmp_path)


@pytest.mark.parametrize("match_dense", [True, False])
def test_rows_chosen_before_training_are_the_only_ones_that_train(match_dense, tmp_path):
    trainer = build(partial(SparseTrainer, moments="touched", match_dense=match_dense), tmp_path)
    trainer.sparse_optimizer.train_rows(trainer.model.words.weight, [1, 2])
    trainer.train()
    moved = (trainer.model.words.weight != Model(sparse=False).words.weight).any(1)
    assert moved.nonzero().flatten().tolist() == [1, 2]


def test_offload_reaches_the_optimizer_and_changes_no_number(tmp_path):
    trainer = build(partial(SparseTrainer, offload=True), tmp_path)
    trainer.train()
    assert all(group["offload"] for group in trainer.sparse_optimizer.param_groups)
    assert error(trainer.model.state_dict(), train(SparseTrainer, tmp_path)) == 0


def test_offloaded_moments_resume_on_the_host_when_there_are_several_gpus(tmp_path):
    offloading = partial(SparseTrainer, offload=True)
    assert error(train(offloading, tmp_path), train(offloading, tmp_path, resume=True)) == 0
    trainer = build(offloading, tmp_path)
    trainer.create_optimizer_and_scheduler(1)
    with mock.patch.multiple(type(trainer.args), world_size=2, device=torch.device("meta")):
        trainer._load_optimizer_and_scheduler(halfway(tmp_path))
    moments = trainer.sparse_optimizer.state[trainer.model.words.weight]["exp_avg"]
    assert moments.is_cpu and moments.any()
