"""Chapter 13's data, models and clock."""

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from sparsewise.course import language, movielens


def test_held_out_titles_are_new_and_keep_their_own_year_and_genres():
    train, held_out = language.split_films(100, seed=1)
    assert len(held_out.titles) == len(held_out.years) == len(held_out.labels) == 100
    assert not set(train.titles) & set(held_out.titles)

    data = movielens.load()
    known = {
        (title, year, frozenset(genres) - {"IMAX"})
        for title, year, genres in zip(data.titles, data.years, data.genres, strict=True)
    }
    for part in (train, held_out):
        for title, year, labels in zip(part.titles, part.years, part.labels.tolist(), strict=True):
            genres = frozenset(genre for genre, has in zip(language.GENRES, labels, strict=True) if has)
            assert (title, year, genres) in known and year > 1900


def test_the_seed_decides_the_split():
    first, again, other = (language.split_films(50, seed)[1].titles for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("held_out", [0, 10_000])
def test_a_split_with_an_empty_side_is_refused(held_out):
    with pytest.raises(ValueError, match="number of films from 1 to"):
        language.split_films(held_out)


def test_the_stand_ins_tokenizer_repeats_and_pads_with_the_row_that_never_trains():
    titles = language.split_films()[0].titles
    tokenizer = language.word_tokenizer(titles)
    assert tokenizer.get_vocab() == language.word_tokenizer(titles).get_vocab()
    table = language.random_encoder(**language.STAND_IN, vocab_size=10).get_input_embeddings()
    assert tokenizer.pad_token_id == table.padding_idx


def test_activations_leave_out_the_weights_and_grow_with_the_tokens():
    short, long = language.activation_bytes(1, 4), language.activation_bytes(3, 8)
    widest = 4 * language.SHAPE["intermediate_size"] * language.SHAPE["num_hidden_layers"] * 4
    assert 2 * widest < short < 6 * widest  # GELU's input and output, and about ten vectors a quarter as wide
    assert long / short == pytest.approx(6, rel=0.05)


def test_the_clock_counts_optimizer_steps(tmp_path):
    class Line(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    clock = language.StepClock()
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, gradient_accumulation_steps=2, use_cpu=True, save_strategy="no"
    )
    transformers.Trainer(Line(1, 1), arguments, train_dataset=[{"x": [1.0]}] * 64, callbacks=[clock]).train()
    assert len(clock.ms) == 3


def test_the_real_model_loads_by_name_with_the_shape_and_knowledge_that_the_chapter_assumes():
    try:
        hf_hub_download(language.NAME, "config.json")
    except LocalEntryNotFoundError as error:  # a wrong name raises another error, and fails
        pytest.skip(f"The Hugging Face hub cannot be reached: {error}")
    encoder, tokenizer = language.pretrained_encoder(), language.pretrained_tokenizer()

    with torch.device("meta"):
        outline = language.random_encoder()
    assert type(encoder) is type(outline)
    assert {name: getattr(encoder.config, name) for name in language.SHAPE} == language.SHAPE
    assert encoder.num_parameters() == outline.num_parameters()
    assert encoder.dtype == torch.float32
    assert len(tokenizer) + 12 <= encoder.config.vocab_size, "no spare row for each decade"

    with torch.no_grad():
        war, same_in_german, other = (
            encoder(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(dim=0)
            for text in ("War and Peace", "Krieg und Frieden", "Toy Story")
        )
    assert (
        torch.cosine_similarity(war, same_in_german, 0) > 0.8 > 0.5 > torch.cosine_similarity(war, other, 0)
    )
