"""`plain` gives a model that torch's tools for serving take, with the numbers of the one that trained."""

import copy
import io

import onnxruntime
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from torch import nn
from torch.ao.quantization import float_qparams_weight_only_qconfig, quantize_dynamic

import sparsewise as sw

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")

SIZES = {"items": 9, "user.id": 7, "a tag": 8}
IDS = torch.arange(24).view(2, 3, 4) % 7
IN_8_BITS = dict.fromkeys((nn.Embedding, nn.EmbeddingBag), float_qparams_weight_only_qconfig)


class EveryCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.bags = sw.Embedding(9, 4, padding_idx=1), sw.EmbeddingBag(9, 4, mode="sum")
        self.fields, self.pooled = sw.EmbeddingCollection(SIZES, 4), sw.EmbeddingCollection(SIZES, 4, "sum")

    def forward(self, ids):
        first, rows = ids[:, :, 0].contiguous(), ids[:, 0].contiguous()
        offsets = torch.arange(ids.size(0)) * 3
        found = [
            self.words(first),
            self.bags(rows),
            self.fields(first),
            self.fields({"user.id": rows, "items": first})["user.id"],
            self.pooled(ids),
            self.pooled(ids, ids / 7),
            self.pooled({"a tag": rows}, {"a tag": rows / 7})["a tag"],
            self.pooled({"items": (rows.flatten(), offsets)})["items"],
        ]
        return torch.cat([each.flatten(1) for each in found], 1)


def saved(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def in_onnx_runtime(model, ids):
    program = torch.onnx.export(model.eval(), (ids,), input_names=["ids"], dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return lambda ids: torch.from_numpy(session.run(None, {"ids": ids.numpy()})[0])


TOOLS = {
    "as it is": lambda model: model,
    "script": lambda model: saved(torch.jit.script(model)),
    "trace": lambda model: saved(torch.jit.trace(model, IDS.flip(0))),
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (IDS.flip(0),)).module(),
    "8 bits": lambda model: quantize_dynamic(model, IN_8_BITS),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_it_serves_the_rows_that_dense_training_ends_with(tool):
    model = EveryCall()
    dense = copy.deepcopy(model)
    for layer in dense.children():
        layer.sparse = False
    ours, theirs = sw.AdamW(model.parameters(), lr=0.1), torch.optim.AdamW(dense.parameters(), lr=0.1)
    ours.match_dense(model)
    for ids in IDS, IDS * 0, IDS * 0:  # so that most rows lag
        for each, optimizer in (model, ours), (dense, theirs):
            optimizer.zero_grad()
            each(ids).sin().sum().backward()
            optimizer.step()
    served, tolerance = TOOLS[tool](sw.plain(model)), 0.04 if tool == "8 bits" else 1e-4
    torch.testing.assert_close(served(IDS), dense(IDS), atol=tolerance, rtol=0)
    assert tool != "8 bits" or not list(served.parameters())


def test_the_copy_shares_nothing_and_keeps_ties_hooks_and_modes():
    model = EveryCall().eval()
    model.again, model.bags.weight = model.fields, model.words.weight
    model.fields.requires_grad_(False).register_forward_hook(lambda layer, ids, rows: rows)
    model.words.register_forward_hook(lambda layer, ids, rows: 2 * rows)
    served, expected = sw.plain(model), model(IDS)
    assert (type(served.words), type(served.bags), served.words.sparse) == (
        nn.Embedding,
        nn.EmbeddingBag,
        False,
    )
    assert (type(model.words), type(model.fields)) == (sw.Embedding, sw.EmbeddingCollection)
    assert served.again is served.fields and served.bags.weight is served.words.weight
    assert not any(layer.training for layer in served.modules())
    assert torch.equal(served.fields.table("a tag"), model.fields.table("a tag"))
    assert not served.fields.table("a tag").requires_grad
    for parameter in model.parameters():
        parameter.detach().zero_()
    torch.testing.assert_close(served(IDS), expected)


@pytest.mark.parametrize("tool", ["as it is", "script"])
def test_a_bare_collection_keeps_its_call(tool):
    tables = sw.EmbeddingCollection(SIZES, 4, "mean")
    served = TOOLS[tool](sw.plain(tables))
    for ids in IDS, {"a tag": IDS[0], "items": IDS[1]}, {"items": (IDS[0, 0], torch.tensor([0, 1]))}:
        torch.testing.assert_close(served(ids), tables(ids))
    for wrong in IDS.repeat(1, 2, 1), {"item": IDS[0]}, {"user.id": IDS[0] + 1}:
        with pytest.raises((AssertionError, KeyError, RuntimeError, torch.jit.Error)):
            served(wrong)


def test_the_copy_takes_jagged_bags():
    tables = sw.EmbeddingCollection(SIZES, 4, "sum")
    ids = {"items": torch.nested.nested_tensor_from_jagged(IDS[0, 0], torch.tensor([0, 1, 4]))}
    torch.testing.assert_close(sw.plain(tables)(ids), tables(ids))


@pytest.mark.parametrize("mode", [None, "sum"])
@pytest.mark.parametrize("copied", [lambda tables: tables, sw.plain], ids=["itself", "plain"])
def test_an_unknown_id_is_an_error_in_onnx_runtime(copied, mode):
    tables, ids = sw.EmbeddingCollection(SIZES, 4, mode), (IDS if mode else IDS[:, :, 0]).clone()
    served = in_onnx_runtime(copied(tables), ids)
    torch.testing.assert_close(served(ids), tables(ids))
    for unknown in SIZES["items"], -1:
        ids[0, 0] = unknown
        with pytest.raises(InvalidArgument, match="out of data bounds"):
            served(ids)


@pytest.mark.parametrize("tool", ["script", "fx"])
def test_a_tool_that_cannot_follow_a_collection_names_plain(tool):
    with pytest.raises(TypeError, match=r"sparsewise\.plain\(model\)"):
        TOOLS[tool](nn.Sequential(sw.EmbeddingCollection(SIZES, 4)))


@pytest.mark.parametrize("tool", ["trace", "export"])
def test_the_other_tools_need_no_copy(tool):
    model = EveryCall()
    torch.testing.assert_close(TOOLS[tool](model)(IDS), model(IDS))


@pytest.mark.parametrize("kind", [sw.Embedding, sw.EmbeddingBag, sw.EmbeddingCollection])
def test_a_subclass_of_our_layers_is_refused(kind):
    with pytest.raises(TypeError, match="would lose what Mine adds"):
        sw.plain(type("Mine", (kind,), {})(SIZES if kind is sw.EmbeddingCollection else 9, 4))


@pytest.mark.parametrize(
    ("mode", "call"),
    [
        (None, (IDS[:, :, 0], IDS[:, :, 0] / 7)),
        (None, ({"items": IDS[0]}, {"items": IDS[0] / 7})),
        ("sum", ({"items": IDS[0]}, {"item": IDS[0] / 7})),
    ],
)
def test_weights_that_would_be_ignored_are_refused(mode, call):
    with pytest.raises(AssertionError, match="per_sample_weights need"):
        sw.plain(sw.EmbeddingCollection(SIZES, 4, mode))(*call)


def test_a_checkpoint_of_tables_in_another_order_does_not_load():
    first, second = (
        sw.plain(sw.EmbeddingCollection(each, 4)) for each in (SIZES, dict(reversed(SIZES.items())))
    )
    with pytest.raises(RuntimeError, match="Missing key"):
        first.load_state_dict(second.state_dict())


def test_a_table_is_found_by_any_name_and_in_8_bits():
    tables = sw.EmbeddingCollection({0: 5, 1: 7}, 4)
    small = quantize_dynamic(sw.plain(tables), IN_8_BITS)
    torch.testing.assert_close(small.table(1), tables.table(1), rtol=0, atol=0.02)


@pytest.mark.parametrize(
    "build",
    [
        lambda: sw.Embedding(9, 4),
        lambda: nn.Embedding(9, 4),
        lambda: sw.EmbeddingBag(9, 4),
        lambda: sw.EmbeddingCollection(SIZES, 4),
    ],
)
def test_a_parametrized_layer_becomes_torchs_too(build):
    sw.sparsify(layer := build())
    served = sw.plain(nn.utils.parametrizations.weight_norm(layer))
    assert not isinstance(served, sw.nn.layers._SparseWhileTrained | sw.EmbeddingBag)
    torch.testing.assert_close(served(IDS[:, :, 0]), layer(IDS[:, :, 0]))
