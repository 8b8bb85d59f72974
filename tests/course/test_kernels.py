"""How a chapter gets Triton, or goes on without it."""

import os
import sys

import pytest
import torch

from sparsewise.course.kernels import load_triton


def test_without_triton_it_says_so_and_keeps_the_data_small(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert load_triton(torch.device("cpu")) == (None, None)
    assert "Triton is not installed" in capsys.readouterr().out
    assert os.environ["TRITON_INTERPRET"] == "1"


def test_a_change_of_device_asks_for_a_restart(triton):
    assert load_triton(torch.device(triton))[0] is sys.modules["triton"]
    with pytest.raises(RuntimeError, match="Restart the notebook's kernel"):
        load_triton(torch.device("cpu" if triton == "cuda" else "cuda"))
