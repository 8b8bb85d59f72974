"""The benchmark of sharded tables, at toy size. No test here looks at a time."""

import importlib.util

import pytest
from benchmarks import sharded
from benchmarks.many_tables import Tables

TOY = Tables.of([300, 4000, 900], width=64, batch=64)


@pytest.mark.parametrize("name", sharded.CONTENDERS)
def test_each_contender_runs_each_round(ranks, name):
    if name == sharded.TORCHREC and not importlib.util.find_spec("torchrec"):
        pytest.skip("needs TorchRec")
    assert [len(times[name]) for times in ranks.run(sharded.step_times, TOY, [name], 2, count=2)] == [2, 2]


def test_memory_and_traffic_are_counted(ranks):
    (whole,) = ranks.run(sharded.bytes_held, TOY, False, count=1)
    assert whole == pytest.approx(3 * 5200 * 64 * 4, rel=0.001)
    assert ranks.run(sharded.bytes_held, TOY, True) == pytest.approx([whole / 3] * 3, rel=0.01)
    for rows, sent in ranks.run(sharded.rows_and_bytes, TOY, count=2):
        assert 0.5 < sent / (rows * 64 * 4) < 3  # about half of the rows go out, and as many gradients
