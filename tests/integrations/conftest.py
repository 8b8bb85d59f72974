import gc
import os
from unittest import mock

import pytest
import torch


@pytest.fixture(autouse=True)
def undo_what_trainers_set():
    gc.freeze()  # the trainers collect garbage in each run, which is slow with their imports in view
    with mock.patch.dict(os.environ), torch.random.fork_rng():
        yield
    gc.unfreeze()
