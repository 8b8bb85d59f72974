"""A function marked never_compiled runs eagerly, however the compiler comes upon it."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
import torch

from sparsewise import _torch


@pytest.fixture(params=["this torch", "a torch without its private names"])
def never_compiled(request, monkeypatch):
    if request.param != "this torch":
        monkeypatch.setattr(_torch, "torch", SimpleNamespace(_disable_dynamo=torch._disable_dynamo))
    torch.compiler.reset()
    return _torch.never_compiled


def compiled_operations(function, *batches):
    seen = set()

    def backend(graph, _):
        seen.update(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph

    for batch in batches:
        torch.compile(function, backend=backend)(batch)
    return seen


def cosine(x):
    return x.cos()


def test_when_compiled_code_calls_it(never_compiled):
    marked = never_compiled(lambda x: cosine(x))
    assert compiled_operations(lambda x: cosine(x).sin(), torch.ones(2)) == {"cos", "sin"}
    assert compiled_operations(lambda x: marked(x).sin(), torch.ones(2)) == {"sin"}


@pytest.mark.parametrize("marked", [True, False])
def test_when_autograd_calls_it_during_a_compiled_step(never_compiled, marked):
    def hook(parameter):
        parameter.grad = cosine(parameter.grad)

    weight = torch.ones(2, requires_grad=True)
    weight.register_post_accumulate_grad_hook(never_compiled(hook) if marked else hook)
    seen = compiled_operations(lambda x: (x * weight).sum().backward(), torch.zeros(2))
    assert ("cos" in seen) != marked and weight.grad.tolist() == [1, 1]


def test_many_parameters_cost_no_recompiling(never_compiled):
    weights, hook = (
        [torch.nn.Parameter(torch.ones(size)) for size in range(1, 13)],
        never_compiled(lambda _: None),
    )
    for weight in weights:
        weight.register_post_accumulate_grad_hook(hook)
    loss = sum(weight.sum() for weight in weights)
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled_operations(lambda x: (loss * x).backward(), torch.ones(()))
    assert all(weight.grad is not None for weight in weights)


def test_the_compiler_goes_on_after_it_raises(never_compiled):
    refusing = never_compiled(lambda x: x.view(5))

    def step(x):
        with contextlib.suppress(RuntimeError):
            refusing(x)
        return cosine(x)

    assert compiled_operations(step, torch.ones(2)) == {"cos"}


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="None is immortal here")
def test_it_loses_no_references(never_compiled):
    marked = never_compiled(lambda: None)
    marked()
    before = sys.getrefcount(None)
    for _ in range(1000):
        marked()
    assert abs(sys.getrefcount(None) - before) < 100
