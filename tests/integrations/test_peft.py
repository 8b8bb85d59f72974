"""PEFT's adapters on a token table, and new tokens, against the same model on dense torch."""

import pytest
import torch
from torch import nn

import sparsewise as sw
from library_tools import assert_same_weights

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules=["word_embeddings", "query"]),
    "dora": lambda: peft.LoraConfig(r=2, target_modules=["word_embeddings"], use_dora=True),
    "tokens beside lora": lambda: peft.LoraConfig(
        r=2, target_modules=["query"], trainable_token_indices=[3, 7]
    ),
    "tokens": lambda: peft.TrainableTokensConfig(target_modules=["word_embeddings"], token_indices=[3, 7]),
}
BATCHES = torch.randint(1, 20, (5, 2, 6), generator=torch.Generator().manual_seed(0))


def bert():
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes), False).eval()


def adapted(model, config):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config)


def trained(model, home):
    optimizer = home.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)
    if home is sw:
        optimizer.match_dense(model)
    for ids in BATCHES:
        optimizer.zero_grad()
        model(input_ids=ids).last_hidden_state[..., 0].sin().sum().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("how", ["sparsify first", "sparsify last", "sparsify twice", "our layer"])
@pytest.mark.parametrize("home", [sw, torch.optim], ids=["our optimizer", "torch's"])
def test_an_adapted_table_trains_as_on_dense_torch(adapter, how, home):
    model, config = bert(), ADAPTERS[adapter]
    if how == "our layer":
        weight = model.get_input_embeddings().weight
        model.set_input_embeddings(sw.Embedding.from_pretrained(weight, freeze=False, padding_idx=0))
    elif how != "sparsify last":
        assert "embeddings.word_embeddings" in sw.sparsify(model)
    model = adapted(model, config())
    if how in ("sparsify last", "sparsify twice"):
        ((name, reason),) = sw.sparsify(model).skipped.items()
        assert "word_embeddings" in name and "PEFT" in reason
    assert_same_weights(trained(model, home), trained(adapted(bert(), config()), torch.optim))


@pytest.mark.parametrize("first", [False, True])
def test_a_table_that_trains_in_full_beside_lora_is_sparse(first):
    def config():
        return peft.LoraConfig(r=2, target_modules=["query"], modules_to_save=["word_embeddings"])

    model = bert()
    if first:
        sw.sparsify(model)
    sw.sparsify(model := adapted(model, config()))
    assert_same_weights(trained(model, sw), trained(adapted(bert(), config()), torch.optim))
    assert model.get_input_embeddings().modules_to_save["default"].weight.grad.is_sparse


@pytest.mark.parametrize("adapter", ["lora", "tokens"])
def test_diagnose_names_the_remedy_for_torchs_own_sparse_layer(adapter):
    model = nn.ModuleDict({"word_embeddings": nn.Embedding(20, 4, sparse=True), "query": nn.Linear(4, 1)})
    optimizer = torch.optim.SGD(adapted(model, ADAPTERS[adapter]()).parameters())

    def step():
        optimizer.zero_grad()
        model.query(model.word_embeddings(torch.tensor([3, 4]))).sum().backward()
        optimizer.step()

    (finding,) = sw.diagnose(model, optimizer, step)
    assert finding.code == "sparse-backward" and "`sw.sparsify(model)`" in finding.remedy
    sw.sparsify(model)
    assert not sw.diagnose(model, optimizer, step)


def test_resize_follows_resize_token_embeddings():
    tables = []
    for home in sw, torch.optim:
        model = bert()
        optimizer = home.SGD(model.get_input_embeddings().parameters(), lr=0.01, weight_decay=1.0)
        if home is sw:
            sw.sparsify(model)
            optimizer.match_dense(model)
        for ids in [1, 2], [3], [24], [1]:
            if ids == [24]:
                torch.manual_seed(0)
                old = model.get_input_embeddings().weight
                new = model.resize_token_embeddings(25, mean_resizing=False).weight
                if home is sw:
                    optimizer.resize(old, new)
            model.zero_grad()
            model(torch.tensor([ids])).last_hidden_state[..., 0].sum().backward()
            optimizer.step()
        tables.append(new.detach())
    torch.testing.assert_close(*tables)
