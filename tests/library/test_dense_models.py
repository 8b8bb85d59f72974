"""Models that dense torch trains and a sparse gradient would break, with dense torch as the oracle."""

import copy
import pickle
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import sparsewise as sw
from library_tools import ROWS, assert_same_weights, batches, make_model, train
from sparsewise.nn import flow

IDS = torch.tensor([[1, 2, 1], [0, 1, 3]])
OPTIMIZERS = ["SGD", "Adagrad", "RMSprop", "Adam", "AdamW"]


def twins(name="Embedding", **options):
    theirs = getattr(nn, name)(6, 4, **options)
    return getattr(sw, name).from_pretrained(theirs.weight.detach().clone(), freeze=False, **options), theirs


def assert_same_gradient(ours, theirs, loss, **tolerances):
    losses = loss(ours), loss(theirs)
    sum(losses).backward()
    torch.testing.assert_close(*losses, **tolerances)
    for mine, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.grad.to_dense(), expected.grad, **tolerances)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, weight: weight.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


UNARY = """clone neg abs square exp exp2 expm1 log1p rsqrt reciprocal sin cos tan sinh cosh asin acos asinh erf
erfc erfinv digamma lgamma round floor ceil trunc frac sign deg2rad rad2deg nan_to_num"""
PASSING = {name: lambda a, b, name=name: getattr(a, name)() for name in UNARY.split()} | {
    "sum": lambda a, b: 1 - a + b - 2 * b,
    "product": lambda a, b: a * b / 2,
    "alias": lambda a, b: a[...].expand(6, 4),
    "mixture": lambda a, b: a.addcmul(a, b).lerp(b, 0.3),
    "quantised": lambda a, b: torch.fake_quantize_per_tensor_affine(a, 0.1, 0, 0, 255),
    "own function": lambda a, b: StraightThrough.apply(a),
}
BLOCKING = {
    "cast": lambda a, b: a.double(),
    "slice": lambda a, b: a[1:],
    "cat": lambda a, b: torch.cat([a[:2], b]),
    "transpose": lambda a, b: a.T,
    "low rank": lambda a, b: a + b @ b[:4],
    "normalised": lambda a, b: F.normalize(a),
    "divided by columns": lambda a, b: a / torch.arange(1.0, 5.0),
    "sum with a tanh": lambda a, b: a + b.tanh(),
    "rows of rows": lambda a, b: sw.rows(a, [5, 4, 3, 2]),
}
LOOKUPS = {
    "rows": (sw.rows, lambda table, ids: table[ids]),
    **{
        name: tuple(
            lambda table, ids, layer=layer: torch.func.functional_call(layer, {"weight": table}, (ids,))
            for layer in twins(name)
        )
        for name in ("Embedding", "EmbeddingBag")
    },
}


@pytest.mark.parametrize("name", [*PASSING, *BLOCKING])
def test_a_computed_table_gets_a_sparse_gradient_only_where_it_flows(name):
    compute = (PASSING | BLOCKING)[name]
    for lookups in LOOKUPS.values():
        leaves = [nn.Parameter(torch.rand(6, 4) / 2 + 0.2) for _ in range(2)]
        ours, theirs = (
            torch.autograd.grad(lookup(compute(*leaves), IDS).sin().sum(), leaves, materialize_grads=True)
            for lookup in lookups
        )
        torch.testing.assert_close(
            *([each.to_dense() for each in side] for side in (ours, theirs)), rtol=1e-4, atol=1e-4
        )
        assert ours[0].is_sparse == (name in PASSING or name == "rows of rows")


def test_looking_at_a_division_does_not_make_a_checkpoint_recompute():
    weight, calls = nn.Parameter(torch.rand(6, 4)), []

    def forward(ids):
        calls.append(ids)
        return sw.rows(weight / torch.arange(1.0, 5.0), ids).sin()

    output = checkpoint(forward, IDS, use_reentrant=False)
    assert len(calls) == 1 and not flow.takes_sparse((weight / weight).grad_fn)
    output.sum().backward()
    expected = torch.autograd.grad((weight / torch.arange(1.0, 5.0))[IDS].sin().sum(), weight)
    torch.testing.assert_close((weight.grad,), expected)


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize(
    "change", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.orthogonal]
)
def test_a_parametrized_layer(name, change):
    ours, theirs = map(change, twins(name))
    ours.load_state_dict(theirs.state_dict())
    assert_same_gradient(ours, theirs, lambda layer: layer(IDS).sin().sum())
    assert "computed" in sw.sparsify(theirs).skipped[""]


@given(st.lists(st.integers(0, 5), max_size=20), st.sampled_from([None, 1]), st.booleans())
def test_scale_grad_by_freq_stays_sparse(device, ids, padding, narrow):
    ours, theirs = twins(scale_grad_by_freq=True, padding_idx=padding)
    ids = torch.tensor([ids, ids], dtype=torch.int32 if narrow else torch.int64).T
    assert torch.equal(ours(ids), theirs(ids))
    assert_same_gradient(ours, theirs, lambda layer: layer(ids).sin().sum())
    assert ours.weight.grad.is_sparse


def test_scale_grad_by_freq_in_bags_and_in_sparsify():
    assert_same_gradient(*twins("EmbeddingBag", scale_grad_by_freq=True), lambda bags: bags(IDS).sin().sum())
    model = nn.ModuleList(home.Embedding(6, 4, scale_grad_by_freq=True, sparse=False) for home in (sw, nn))
    changed = sw.sparsify(model)
    assert changed == ["0"] and "scale_grad_by_freq" in changed.skipped["1"]


@pytest.mark.parametrize(
    ("name", "options"),
    [("Embedding", {"padding_idx": 1}), ("EmbeddingBag", {}), ("EmbeddingBag", {"mode": "max"})],
)
def test_jagged_ids(name, options):
    ids, (ours, theirs) = (
        torch.nested.nested_tensor([IDS[0], IDS[1, :2]], layout=torch.jagged),
        twins(name, **options),
    )
    assert ours(ids).shape == theirs(ids).shape
    numbers = (lambda output: output.values()) if name == "Embedding" else torch.clone
    assert_same_gradient(ours, theirs, lambda layer: numbers(layer(ids)).sin().sum())
    assert ours.weight.grad.is_sparse


@pytest.mark.parametrize("options", [{"scale_grad_by_freq": True}, {"sparse": False}])
def test_these_lookups_compile_whole(options):
    torch.compiler.reset()
    loss = lambda layer: layer(IDS).sin().sum()  # noqa: E731
    assert_same_gradient(*twins(**options), torch.compile(loss, backend="aot_eager", fullgraph=True))


def test_a_gradient_for_each_sample():
    def each_sample(layer):
        loss = lambda weights, ids: torch.func.functional_call(layer, weights, (ids,)).sin().sum()  # noqa: E731
        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(layer.named_parameters()), IDS)

    torch.testing.assert_close(*map(each_sample, twins()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_several_lookups_of_one_16_bit_table(either_kernels, dtype, name, count):
    ours, theirs = (layer.to(dtype) for layer in twins(name))

    def loss(layer):
        layer.unused = layer(IDS)  # in another graph, which this backward pass must not wait for
        return sum(layer(IDS + shift).float().sum() * (shift + 1) for shift in range(count))

    assert_same_gradient(ours, theirs, loss, rtol=0.02, atol=0.02)
    assert ours.weight.grad.is_sparse


def test_float16_lookups_in_a_graph_that_is_differentiated_twice_and_then_freed():
    table = sw.Embedding(6, 4, dtype=torch.float16)
    first, second = table(IDS), table(IDS[0])
    node, both = weakref.ref(first.grad_fn), first.sum() + second.sum()
    for loss, expected in (both, 5), (first.sum(), 3), (both, 5):
        (gradient,) = torch.autograd.grad(loss, table.weight, retain_graph=True)
        assert gradient.to_dense()[1].tolist() == [expected] * 4
    del first, both, loss
    assert node() is None


@pytest.mark.parametrize("matched", [False, True])
def test_a_lazy_layer_in_the_model(matched):
    def trained(home):
        model = make_model(sparse=False)
        model[2] = nn.LazyLinear(1)
        optimizer = home.AdamW(model.parameters(), lr=0.1)
        if home is sw:
            assert sw.sparsify(model) == ["0"]
            if matched:
                optimizer.match_dense(model)
        train(model, optimizer, batches(5, every_row=not matched))
        return model

    assert_same_weights(trained(sw), trained(torch.optim))


@pytest.mark.parametrize("only_the_table", [False, True])
def test_an_optimizer_left_with_meta_parameters_refuses_to_step(only_the_table):
    model = make_model()
    (part := model[0] if only_the_table else model).to("meta")
    optimizer = sw.AdamW(model.parameters())
    part.load_state_dict((make_model()[0] if only_the_table else make_model()).state_dict(), assign=True)
    with pytest.raises(RuntimeError, match=r"meta device.*Build it after"):
        train(model, optimizer, batches(1))
    assert_same_weights(model, make_model())
    assert not optimizer.state


def test_meta_parameters_that_are_filled_in_place_train():
    model, dense = make_model().to("meta"), make_model(sparse=False)
    optimizer = sw.AdamW(model.parameters(), lr=0.1)
    optimizer.match_dense(model)
    for empty, filled in zip(model.parameters(), copy.deepcopy(dense).parameters(), strict=True):
        torch.utils.swap_tensors(empty, filled)
    train(model, optimizer, batches(8))
    train(dense, torch.optim.AdamW(dense.parameters(), lr=0.1), batches(8))
    assert_same_weights(model, dense)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("layer", [nn.Embedding, sw.Embedding, sw.EmbeddingBag])
@pytest.mark.parametrize("options", [{}, {"moments": "touched", "max_grad_norm": 1.0}, {"matched": True}])
def test_whole_steps_on_fake_tensors(name, layer, options):
    with FakeTensorMode():
        model = nn.Sequential(layer(10**9, 64, sparse=True), nn.Linear(64, 1))
        optimizer = getattr(sw, name)(model.parameters(), **({} if "matched" in options else options))
        if "matched" in options and name in ("SGD", "Adam", "AdamW"):
            optimizer.match_dense(model)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.zeros(2, 3, dtype=torch.int64)).sum().backward()
            optimizer.step()
    assert model[0].weight.grad.is_sparse and model[0].weight in optimizer.state


@pytest.mark.parametrize("tied", [False, True])
def test_rowwise_moments_on_a_tied_table_are_not_dropped_in_silence(tied):
    model = nn.Sequential(nn.Embedding(ROWS, 4, sparse=True), nn.Linear(4, ROWS))
    if tied:
        model[1].weight = model[0].weight
    optimizer = sw.Adam(model.parameters(), moments="rowwise")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model(IDS).sum().backward()
            optimizer.step()
    assert sum("tied to an output layer" in str(each.message) for each in caught) == tied
    assert optimizer.state[model[0].weight]["exp_avg_sq"].dim() == 1 + tied


def rebuilt(optimizer, model):
    options = {
        key: value for key, value in optimizer.state_dict()["param_groups"][0].items() if key != "params"
    }
    return type(optimizer)(params=model.parameters(), **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"moments": "touched"}) for name in OPTIMIZERS),
        ("AdamW", {"moments": "rowwise", "betas": (0.0, 0.9)}),
    ],
)
def test_an_optimizer_rebuilt_from_its_groups_options_trains_alike(name, options):
    models = make_model(), make_model()
    first, second = (getattr(sw, name)(m.parameters(), lr=0.02, weight_decay=0.1, **options) for m in models)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(models[0], first, batches(4))
        train(models[1], rebuilt(second, models[1]), batches(4))
    assert_same_weights(*models)


@pytest.mark.parametrize("between", ["nothing", "sparsify", "new memory"])
def test_rebuilding_names_the_loss_of_match_dense(between):
    model = make_model(sparse=between != "sparsify")
    optimizer = sw.AdamW(model.parameters())
    optimizer.match_dense(model)
    sw.sparsify(model)
    if between == "new memory":
        model[0].weight.data = torch.randn_like(model[0].weight)
    with pytest.warns(UserWarning, match="was under match_dense") as caught:
        train(model, rebuilt(optimizer, model), batches(3))
    assert len(caught) == 1


def test_a_sparsified_layer_copies_as_torchs_own_and_keeps_no_model_alive():
    model = make_model(sparse=False)
    assert sw.sparsify(model) == ["0"] and type(copy.deepcopy(model)[0]) is nn.Embedding
    assert b"sparsewise" not in pickle.dumps(model)
    scripted = make_model(sparse=False)
    sw.sparsify(scripted)
    assert torch.equal(torch.jit.script(scripted)(IDS), model(IDS))
    gone = weakref.ref(model)
    del model
    assert gone() is None
