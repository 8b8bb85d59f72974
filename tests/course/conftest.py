"""Guards for nbval, a browser, and error lines for the tests of the error index and of the site's search."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest
import sections
from playwright.sync_api import sync_playwright


def pytest_collection_modifyitems(items):
    """A chapter that nbval runs gets the guards of run_chapters.py, and needs no second run there."""
    under_nbval = {item.path: item.parent.nb for item in items if item.path.suffix == ".ipynb"}
    for notebook in under_nbval.values():
        sections.guard(notebook, rerun=False)

    def runs_twice(item):
        return item.path.name == "run_chapters.py" and item.callspec.params["chapter"] in under_nbval

    items[:] = [item for item in items if not runs_twice(item)]


@pytest.fixture(scope="module")  # Playwright's event loop must not outlast the tests that use it
def browser():
    program = next(filter(None, map(shutil.which, ["google-chrome", "chromium", "chromium-browser"])), None)
    if program is None:
        pytest.skip("needs chromium or google-chrome on PATH")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program)
        yield launched
        launched.close()


@pytest.fixture(scope="session")
def shown_errors():
    """Each chapter's name with the message of each traceback in its saved outputs."""
    found = []
    for path in sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb")):
        outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]
        text = "".join(output.text for output in outputs if output.get("name") == "stderr")
        for shown in text.split("Traceback (most recent call last):")[1:]:
            found.append((path.stem, re.search(r"(?m)^\S.*", shown)[0]))
    return found


@pytest.fixture(scope="session")
def pasted_errors():
    """Lines as other devices, older versions and forums give them, with the chapter that each leads to."""

    def no_kernel(operator, backend, kind="NotImplementedError"):
        return (
            f"{kind}: Could not run 'aten::{operator}' with arguments from the '{backend}' backend. This could "
            f"be because the operator doesn't exist. 'aten::{operator}' is only available for these backends: "
            "[CPU, CUDA, SparseCsrCPU, BackendSelect]."
        )

    return {
        "RuntimeError: Cannot get indices on an uncoalesced tensor, please call .coalesce() first": "01",
        "[rank0]: RuntimeError: NAdam does not support sparse gradients": "02",
        "AttributeError: 'torch.cuda.sparse.FloatTensor' object has no attribute 'addcmul_'": "02",
        no_kernel("addcmul.out", "SparseCUDA"): "02",
        no_kernel("_amp_non_finite_check_and_unscale_", "SparseCUDA", "RuntimeError"): "03",
        no_kernel("_amp_non_finite_check_and_unscale_", "SparseCUDA").replace("'", "\u2019"): "03",
        'Traceback (most recent call last):\n  File "a.py"\nAssertionError: No inf checks\n were recorded': "04",
        "ValueError: Input y_score contains NaN.": "05",
        "ValueError: Input contains infinity or a value too large for dtype('float16').": "05",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.51 GiB. GPU 0 has a total capacity": "06",
        "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 15.90 GiB": "06",
        "RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58": "06",
        "RuntimeError: DefaultCPUAllocator: not enough memory: you tried to allocate 3771444000 bytes.": "06",
        no_kernel("linalg_vector_norm", "SparseCUDA"): "11",
        no_kernel("_foreach_norm.Scalar", "SparseCUDA"): "11",
        no_kernel("clamp_min_", "SparseCPU"): "11",
        "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4242": "11",
        no_kernel("chunk_cat", "SparseCUDA").replace("aten::", "fsdp::"): "15",
        "RuntimeError: aten.stack.default: got mixed torch.Tensor and DTensor, need to convert all": "15",
        "IndexError: id 70 is out of range for a table of 50 rows. Map ids into 0..49": "01",
        no_kernel("native_batch_norm", "SparseCUDA"): None,
        no_kernel("linalg_vector_norm", "QuantizedCPU"): None,
        "KeyError: '<img src=x onerror=\"document.title=1\">'": None,
    }


@pytest.fixture(scope="session")
def described_symptoms():
    return {
        "The AUC is NaN": "05",
        "my loss goes to inf": "05",
        "sparse SGD is slow": "07",
        "training gets slower every epoch": "07",
        "OOM": "06",
        "the table doesn't fit on my GPU": "06",
        "my embeddings don\u2019t update": "08",
        "the loss is stuck": "08",
        "accuracy dropped after switching to SparseAdam": "09",
        "is sparse=True worth it?": "01",
        "how do I clip gradients": "11",
        "the weights differ between GPUs": "15",
        "FSDP": "15",
        "Adam doesn't work with sparse embeddings": "02",
        "weight decay with sparse=True": "02",
        "GradScaler and sparse": "03",
        "results differ from dense": "09",
        "multi-GPU embedding": "11",
        "DDP crashes": "11",
        "Lightning": "11",
        "torch.compile": "11",
    }
