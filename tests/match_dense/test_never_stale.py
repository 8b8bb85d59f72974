"""Evaluation, copies and checkpoints see caught-up rows, and a look at the whole table is a flush."""

import copy
import functools
import gc
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from dense_twins import (
    ROWS,
    TOLERANCE,
    WIDTH,
    Lookup,
    Run,
    assert_follows,
    assert_identical,
    either_embedding,
    either_rule,
    gap,
    one_cycle,
    twins,
)
from torch.fx.experimental.proxy_tensor import make_fx

import sparsewise as sw
from library_tools import stored

EVERY_ID = torch.arange(ROWS)


def through_a_file(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def in_inference_mode(model):
    with torch.inference_mode():
        return model.table(EVERY_ID)


def loaded_into_stock_torch(model):
    (stock := Lookup(False)).load_state_dict(through_a_file(model.state_dict()))
    return stock.table.weight


def as_a_replica(model):
    """What `replicate` does: this check of torch's, and then a copy to another GPU, in C++."""
    return F.embedding(EVERY_ID, stored(torch.nn.parallel.comm._handle_complex(model.table.weight)))


LOOKUPS = {
    "lookup": lambda model: model.table(EVERY_ID),
    "int32 lookup by keyword": lambda model: model.table(input=EVERY_ID.int()),
    "inference_mode": in_inference_mode,
    "rows": lambda model: sw.rows(model.table.weight, slice(None)),
    "forward itself": lambda model: model.table.forward(EVERY_ID),
}
LOOKS = {
    **LOOKUPS,
    "state_dict": lambda model: model.state_dict()["table.weight"],
    "the layer's state_dict": lambda model: model.table.state_dict()["weight"],
    "loaded into stock torch": loaded_into_stock_torch,
    "deepcopy": lambda model: copy.deepcopy(model).table.weight,
    "copy of a copy": lambda model: copy.deepcopy(copy.deepcopy(model)).table(EVERY_ID),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)).table.weight,
    "torch.save of the model": lambda model: through_a_file(model).table.weight,
    "AveragedModel": lambda model: torch.optim.swa_utils.AveragedModel(model).module.table.weight,
    "the weight": lambda model: model.table.weight,
    "data": lambda model: model.table.weight.data,
    "numpy": lambda model: torch.tensor(model.table.weight.detach().numpy()),
    "indexing": lambda model: model.table.weight[EVERY_ID],
    "a product": lambda model: F.linear(torch.eye(WIDTH), weight=model.table.weight).T,
    "a list": lambda model: torch.cat([model.table.weight]),
    "foreach": lambda model: torch._foreach_mul([model.table.weight], 1)[0],
    "a dense lookup": lambda model: F.embedding(EVERY_ID, model.table.weight),
    "a new Parameter": lambda model: torch.nn.Parameter(model.table.weight).clone(),
    "functional_call": lambda model: torch.func.functional_call(
        model.table, {"weight": model.table.weight.detach()}, EVERY_ID
    ),
    "vmap": lambda model: torch.vmap(model.table)(EVERY_ID[:, None])[:, 0],
    "a DataParallel replica": as_a_replica,
    "torch.tensor": lambda model: torch.tensor(model.table.weight),
    "as_tensor": lambda model: torch.as_tensor(model.table.weight, dtype=torch.float64).float(),
    "asarray": lambda model: torch.asarray(model.table.weight, copy=True, requires_grad=False),
    "new_tensor": lambda model: torch.zeros(1).new_tensor(model.table.weight),
    "tolist": lambda model: torch.tensor(model.table.weight.tolist()),
    "vmap over the rows": lambda model: torch.vmap(torch.clone)(model.table.weight),
    "func.grad": lambda model: torch.func.grad(lambda each: each.square().sum() / 2)(model.table.weight),
    "func.jvp": lambda model: torch.func.jvp(torch.clone, *[(model.table.weight,)] * 2)[0],
    "DLPack": lambda model: torch.from_dlpack(model.table.weight.detach()).clone(),
    "a scripted function": lambda model: torch.jit.CompilationUnit("def f(x):\n return x * 1\n").f(
        model.table.weight
    ),
    "plain": lambda model: sw.plain(model).table.weight,
}


@functools.cache
def dense_run():
    return Run(False).train(100)


def table_gap(weight):
    dense = dense_run()
    return gap(None, dense, {**dense.weights(), "table.weight": weight.detach()})


@either_embedding
@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.filterwarnings("ignore:To copy construct", "ignore::DeprecationWarning")
def test_it_is_current_and_is_a_flush_unless_it_is_a_lookup(layer, look):
    watched, unwatched = (Run(True, functools.partial(Lookup, layer=layer)).train(100) for _ in range(2))
    assert table_gap(stored(watched.model.table.weight)) > 10 * TOLERANCE
    assert table_gap(LOOKS[look](watched.model.eval())) <= TOLERANCE
    if look not in LOOKUPS:
        unwatched.flushed()
    assert_identical(watched.train(20), unwatched.train(20))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_flush_makes_the_weight_what_lookups_gave(mode, either_kernels):
    run = Run(True, moments="touched").train(100)
    looked_up = run.model.table(EVERY_ID)
    for _ in range(2):
        with mode():
            run.optimizer.flush()
        assert torch.equal(stored(run.model.table.weight), looked_up)
    assert_follows(run, Run(False).train(100))


def test_a_model_that_outlives_its_optimizer_is_current_and_plain():
    model = Run(True).train(100).model
    gc.collect()
    assert table_gap(model.table.weight) <= TOLERANCE
    assert b"sparsewise" not in pickle.dumps(model.table)


@either_embedding
@pytest.mark.parametrize("how", ["export", "trace", "make_fx"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_exported_model(layer, how):
    run = Run(True, functools.partial(Lookup, layer=layer)).train(100)
    expected = run.model(EVERY_ID)
    if how == "export":
        exported = torch.export.export(run.model, (EVERY_ID,)).module()
    elif how == "make_fx":
        exported = make_fx(run.model)(EVERY_ID.flip(0))
    else:
        exported = torch.jit.trace(run.model, EVERY_ID)
    assert torch.equal(exported(EVERY_ID), expected)


@either_rule
@pytest.mark.parametrize("moments", ["full", "touched"])
@pytest.mark.parametrize("at", [0, 1, 270])
def test_resuming_is_bit_identical(name, options, moments, at, either_kernels):
    make = functools.partial(Run, True, Lookup, name, options, one_cycle, moments=moments)
    first = make().train(at)
    resumed = make().load(first.save())
    assert_identical(resumed, first)
    assert_identical(resumed.train(30), first.train(30))


@pytest.mark.parametrize("order", [("model", "optimizer"), ("optimizer", "model")], ids="-".join)
@pytest.mark.parametrize("into", ["fresh", "matched afterwards", "trained", "the same run"])
def test_resuming_in_any_order_and_into_any_run(order, into):
    first = Run(True).train(70)
    saved, expected = first.save(), Run(True).train(70).flushed().train(40)
    if into == "the same run":
        resumed = first.train(25)
    else:
        resumed = Run(True, match=into != "matched afterwards").train(33 * (into == "trained"))
    resumed.load(saved, order)
    if into == "matched afterwards":
        resumed.optimizer.match_dense(resumed.model)
    assert_identical(resumed.train(40), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saving_again_before_the_next_step(dtype):
    make = functools.partial(Run, True, lambda sparse: Lookup(sparse).to(dtype))
    first = make().train(70)
    third = make().load(make().load(first.save()).save())
    assert_identical(third.train(40), first.train(40))


def test_a_checkpoint_written_by_one_kind_of_kernels_goes_on_under_the_other():
    with sw.backends.using("torch"):
        saved = Run(True).train(100).save()
    assert_follows(Run(True).load(saved), Run(False).train(100))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
@pytest.mark.parametrize("order", [1, -1])
def test_model_and_optimizer_copied_together(duplicate, order):
    first, second = Run(True).train(70), Run(True)
    second.model, second.optimizer = duplicate((first.model, first.optimizer)[::order])[::order]
    assert_identical(second, first)
    second.optimizer.match_dense(second.model)
    second.done = first.done
    assert_identical(second.train(40), first.train(40))


def test_a_whole_model_saved_beside_the_optimizers_state_dict():
    first, second = Run(True).train(70), Run(True)
    second.model, saved = through_a_file((first.model, first.optimizer.state_dict()))
    second.optimizer, second.done = sw.AdamW(second.model.parameters()), first.done
    second.optimizer.load_state_dict(saved)
    second.optimizer.match_dense(second.model)
    assert_identical(second.train(40), first.train(40))


def test_an_optimizer_checkpoint_with_other_weights_keeps_those_weights():
    ours, dense = twins()
    for run in (ours, dense):
        earlier = run.train(30).weights()
        saved = run.train(40).save()
        run.load(saved, ["optimizer"]).model.load_state_dict(earlier)
    assert_follows(ours, dense, 100)
