import gc

import pytest


@pytest.fixture(autouse=True)
def small_heap():
    """`diagnose` reads every object that the collector lists. Only those made by the test matter."""
    gc.freeze()
    yield
    gc.unfreeze()
