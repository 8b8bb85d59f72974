"""A multilingual sentence encoder, an offline stand-in for it, and film titles to fine-tune either on."""

from __future__ import annotations

import random
import statistics
import tempfile
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers
from torch import Tensor

from sparsewise.course import movielens
from sparsewise.course.memory import peak_bytes
from sparsewise.course.settings import Run
from sparsewise.course.timing import wait_for

NAME = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SHAPE = {
    "vocab_size": 250_037,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}
STAND_IN = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
GENRES = (
    *("Action", "Adventure", "Animation", "Children", "Comedy", "Crime", "Documentary", "Drama", "Fantasy"),
    *("Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller", "War", "Western"),
)


class Films(NamedTuple):
    """`labels` has a row for each film, with a 1 for each of `GENRES` that it has."""

    titles: list[str]
    years: list[int]
    labels: Tensor


def split_films(held_out: int = 1500, seed: int = 0) -> tuple[Films, Films]:
    """MovieLens as `(train, held_out)`. Of films that share a title one is kept, so no title is in both."""
    data = movielens.load()
    labels = torch.tensor([[genre in genres for genre in GENRES] for genres in data.genres]).float()
    by_title = {title: film for film, title in enumerate(data.titles) if title and data.genres[film]}
    if not 0 < held_out < len(by_title):
        raise ValueError(f"held_out is a number of films from 1 to {len(by_title) - 1:,}; got {held_out!r}.")
    order = random.Random(seed).sample(list(by_title.values()), len(by_title))

    def films(chosen: list[int]) -> Films:
        return Films([data.titles[i] for i in chosen], [data.years[i] for i in chosen], labels[chosen])

    return films(order[held_out:]), films(order[:held_out])


def pretrained_tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained(NAME)


def pretrained_encoder() -> Any:
    """The real model. Its first use downloads 470 MB into the Hugging Face cache."""
    encoder = transformers.AutoModel.from_pretrained(NAME)
    for parameter in encoder.parameters():
        # The file is only mapped into memory. Rows that nobody reads would cost nothing, and flatter a sparse run.
        parameter.data = parameter.data.clone()
    return encoder


def random_encoder(**changes: int) -> Any:
    """The real model's architecture with random weights, and with `changes` to its `SHAPE`."""
    config: dict[str, Any] = SHAPE | changes
    return transformers.BertModel(transformers.BertConfig(**config))


def word_tokenizer(texts: Iterable[str]) -> Any:
    """A token for each word that occurs twice in `texts`.

    >>> word_tokenizer(["Toy Story", "Love Story"]).tokenize("Ghost Story")
    ['<unk>', 'story']
    """
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    words.normalizer = tokenizers.normalizers.Lowercase()
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    counter = tokenizers.trainers.WordLevelTrainer(
        min_frequency=2, special_tokens=["<pad>", "<unk>"], show_progress=False
    )
    words.train_from_iterator(texts, counter)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", unk_token="<unk>")


def examples(tokenizer: Any, texts: list[str], labels: Tensor) -> list[dict[str, Any]]:
    """Texts as `Trainer` takes them, cut to 24 tokens."""
    ids = tokenizer(texts, truncation=True, max_length=24)["input_ids"]
    return [{"input_ids": one, "labels": row} for one, row in zip(ids, labels.tolist(), strict=True)]


def quiet_arguments(run: Run, **options: Any) -> Any:
    """`TrainingArguments` for a run on the chapter's one device that saves and reports nothing."""
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),
        seed=run.seed,
        use_cpu=run.device.type == "cpu",
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=not run.full,
        **options,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or Trainer would spread each batch over all GPUs
    return arguments


def train_and_measure(trainer: Any) -> dict[str, float]:
    """Call `trainer.train()`. The peak is the weights plus the most that training adds to them."""
    clock = StepClock()
    trainer.add_callback(clock)
    trainer.remove_callback(transformers.PrinterCallback)
    weights = sum(weight.nbytes for weight in trainer.model.parameters())
    peak = weights + peak_bytes(trainer.train, trainer.args.device)
    return {"step (ms)": statistics.median(clock.ms), "peak (MB)": peak / 1e6}


@torch.no_grad()
def predict(trainer: Any, dataset: list[dict[str, Any]]) -> Tensor:
    """The logits of the trainer's model for each example."""
    model, device = trainer.model.eval(), trainer.args.device
    batches = (trainer.data_collator(dataset[start : start + 50]) for start in range(0, len(dataset), 50))
    return torch.cat([model(**batch.to(device))["logits"] for batch in batches]).cpu()


def activation_bytes(batch: int, length: int) -> int:
    """What the real model's layers keep for the backward pass in fp32 on a CPU. One layer runs, on one text."""
    encoder, kept = random_encoder(vocab_size=1, num_hidden_layers=1), {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    vectors = torch.zeros(1, length, SHAPE["hidden_size"], requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        encoder.encoder(vectors)
    for parameter in encoder.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(kept.values()) * batch * SHAPE["num_hidden_layers"]


class StepClock(transformers.TrainerCallback):
    """Collects in `ms` the time of each step: forward, backward, clipping and update, with the GPU's share."""

    def __init__(self) -> None:
        self.ms: list[float] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        wait_for(args.device)
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        wait_for(args.device)
        self.ms.append(1000 * (time.perf_counter() - self._started))
