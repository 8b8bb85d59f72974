"""The examples of docs/serving.md run as printed, and do what the page says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from torch import nn

import sparsewise as sw

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

PAGE = (Path(__file__).parents[2] / "docs/serving.md").read_text(encoding="utf-8")
EXAMPLES = {
    section.partition("\n")[0]: found[1]
    for section in re.split(r"(?m)^#+ ", PAGE)
    if (found := re.search(r"(?s)```python\n(.*?)```", section))
}
START, *GROWING, SHIP = list(EXAMPLES)[: list(EXAMPLES).index("Ship a model") + 1]
FORMATS = list(EXAMPLES)[len(GROWING) + 2 :]
OTHER_IDS = torch.tensor([[1499, 499, 289], [0, 0, 0], [7, 8, 9]])


def train(names, steps=3):
    for _ in range(steps):
        names["model"](torch.randint(30, (16, 3))).square().mean().backward()
        names["optimizer"].step()
        names["optimizer"].zero_grad()


class DenseOptimizer(torch.optim.AdamW):
    """The page's calls, by hand on torch's own state."""

    def __init__(self, params, moments):
        super().__init__(params)

    def match_dense(self, model):
        pass

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = parameter.grad.to_dense()
        super().step()

    def resize(self, old, new, keep=slice(None)):
        state = self.state[new] = self.state.pop(old)
        for key in "exp_avg", "exp_avg_sq":
            kept = state[key][keep]
            at = 1000 if len(old) == 1500 else len(kept)  # new users come before the items
            state[key] = torch.cat([kept[:at], torch.zeros(len(new) - len(kept), 16), kept[at:]])
        group = self.param_groups[0]
        group["params"] = [new if each is old else each for each in group["params"]]

    def reset_rows(self, parameter, index):
        for key in "exp_avg", "exp_avg_sq":
            self.state[parameter][key][index] = 0


def grown(folder, old="", new=""):
    """The program up to shipping, with some training after each example."""
    torch.manual_seed(0)
    script = folder / "ranker.py"  # TorchScript reads the model's source
    script.write_text(EXAMPLES[START].replace(old, new))
    names = {"DenseOptimizer": DenseOptimizer}
    exec(compile(script.read_text(), script, "exec"), names)
    train(names)
    for heading in GROWING:
        exec(EXAMPLES[heading], names)
        train(names)
    return names


def test_no_example_is_missed():
    assert len(EXAMPLES) == PAGE.count("```python")


@pytest.mark.parametrize("moments", ["touched", "full"])
def test_growing_ends_at_the_weights_of_dense_torch(moments, tmp_path):
    ours = grown(tmp_path, "touched", moments)["model"]
    theirs = grown(tmp_path, "sw.AdamW", "DenseOptimizer")["model"]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=2e-5)


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """The folder of files, the trained model's scores, and what each format loads."""
    folder = tmp_path_factory.mktemp("shipped")
    names, servers = grown(folder), {}
    exec(EXAMPLES[SHIP], names)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for heading in FORMATS:
            exec(EXAMPLES[heading], names)
            servers[heading] = names.pop("loaded", None)
    servers["ONNX"] = lambda ids: torch.from_numpy(names["session"].run(None, {"ids": ids.numpy()})[0])
    return folder, names["model"](OTHER_IDS), servers


@pytest.mark.parametrize("heading", FORMATS)
def test_each_format_gives_the_models_scores_and_refuses_an_unknown_id(shipped, heading):
    _, expected, servers = shipped
    serve, tolerance = servers[heading], 0.03 if heading == "8 bits" else 1e-5
    torch.testing.assert_close(serve(OTHER_IDS), expected, rtol=0, atol=tolerance)
    for unknown in [1500, 0, 0], [-1, 0, 0], [0, 0, 290], [0, 0, -1]:
        ids = torch.tensor([unknown] * 2)
        if heading == "ONNX" and unknown[2] < 0:
            assert serve(ids).equal(serve(ids % 290))
            continue
        with pytest.raises((IndexError, RuntimeError, InvalidArgument), match=r"(?i)index|indices|range"):
            serve(ids)


def test_8_bits_take_under_half_of_the_file(shipped):
    small, large = ((shipped[0] / name).stat().st_size for name in ("ranker-8-bits.pt", "ranker.pt"))
    assert small < large / 2


def test_the_exported_files_need_no_sparsewise(shipped):
    script = """import sys, torch
sys.modules["sparsewise"] = None
for loaded in torch.export.load("ranker.pt2").module(), *map(torch.jit.load, ["ranker.pt", "ranker-8-bits.pt"]):
    assert loaded(torch.zeros(2, 3).long()).shape == (2, 1)"""
    subprocess.run([sys.executable, "-c", script], cwd=shipped[0], check=True)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_the_8_bit_example_avoids_torchs_bag_that_always_sums(mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bags = nn.Sequential(sw.EmbeddingBag.from_pretrained(torch.eye(3) + 1, mode=mode))
    names, ids = {"torch": torch, "nn": nn, "served": sw.plain(bags)}, torch.tensor([[0, 1, 2]])
    exec(EXAMPLES["8 bits"], names)
    torch.testing.assert_close(names["loaded"](ids), bags(ids), rtol=0, atol=0.02)
    assert bool(names["tables"]) == (mode == "sum")
    every_bag = {nn.EmbeddingBag: names["float_qparams_weight_only_qconfig"]}
    assert names["quantize_dynamic"](names["served"], every_bag)(ids).round().tolist() == [[4] * 3]
