import contextlib
import importlib
import os
import signal
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from sparsewise import backends
from sparsewise.course.ranks import Ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:  # Triton reads this as it loads; the processes that tests start must not inherit it
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"), contextlib.suppress(ImportError):
        importlib.import_module("sparsewise.backends.triton.calls").serve(torch.device("cpu"), forced=True)


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """Thousands of tiny steps are quicker without threads, and the other cores run other tests."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def ctrl_c_as_in_a_terminal():
    """A job started in the background ignores Ctrl-C, and so would every process that a test starts."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(scope="session")
def ranks():
    """Three processes that all tests share. Each `run` gives them a new process group."""
    started = Ranks(3)
    yield started
    started.close()


@contextlib.contextmanager
def on_backend(name):
    """Triton's kernels run on a GPU if there is one, or else in its interpreter. New tensors go to that device."""
    if name == "triton":
        pytest.importorskip("triton")
    place = "cuda" if HAS_GPU and name in ("triton", "torch on cuda") else "cpu"
    with contextlib.ExitStack() as stack:
        stack.enter_context(backends.using("auto" if name == "numba" else name.split()[0]))
        if place == "cuda":
            stack.enter_context(torch.device(place))
        yield place


# The interpreter is too slow for every test, so `device` and `either_kernels` take Triton only on a GPU.
@pytest.fixture(params=["numba", "torch", *["triton", "torch on cuda"] * HAS_GPU])
def device(request):
    with on_backend(request.param) as place:
        yield place


@pytest.fixture(params=["numba", "torch"])
def either_kernels(request):
    with on_backend(request.param):
        yield


@pytest.fixture(params=["numba", "torch", "triton"])
def backend(request):
    with on_backend(request.param) as place:
        yield backends.backend_for(torch.empty(1, device=place))


@pytest.fixture
def triton():
    with on_backend("triton") as place:
        yield place
