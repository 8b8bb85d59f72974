"""The code in docs/trainers.md runs as printed, on the versions that it names."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

for package in ("lightning", "accelerate", "transformers"):
    pytest.importorskip(package)

import lightning  # noqa: E402
from accelerate import Accelerator  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402
from training_runs import BATCH, EXAMPLES, Model, forget_accelerate_settings, training_arguments  # noqa: E402

import sparsewise as sw  # noqa: E402

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/trainers.md").read_text(encoding="utf-8")
SNIPPETS = dict(re.findall(r"(?s)\n## (\w+)\n.*?```python\n(.*?)```", MANUAL))


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch)["loss"]


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")
@pytest.mark.parametrize("heading", ["transformers", "Lightning", "Accelerate"])
def test_a_snippet_trains_a_dense_model_on_sparse_gradients(heading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    forget_accelerate_settings()
    model = Model(sparse=False)
    names = {"sw": sw, "Task": Task, "model": model, "dataset": EXAMPLES}
    names |= {"loader": DataLoader(EXAMPLES, BATCH), "accelerator": Accelerator(cpu=True)}
    if heading == "transformers":
        names["arguments"] = training_arguments(tmp_path)
    exec(SNIPPETS[heading], names)
    if heading == "Accelerate":
        names["model"](**next(iter(names["loader"])))["loss"].backward()
        names["optimizer"].step()
    assert model.words.sparse and not model.words.weight.equal(Model(sparse=False).words.weight)


@pytest.mark.parametrize("package", ["lightning", "accelerate", "transformers"])
def test_the_stated_version_is_the_pinned_one(package):
    (pinned,) = re.findall(rf"(?m)^{package}==(\S+)", (ROOT / "constraints.txt").read_text(encoding="utf-8"))
    assert f"| {package} | {pinned} |" in MANUAL.lower()


def test_the_package_imports_no_framework():
    script = "import sys, sparsewise.integrations; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert not {"lightning", "transformers", "accelerate"} & set(loaded.split())
