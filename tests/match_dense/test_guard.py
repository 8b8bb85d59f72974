"""Whatever reads or writes a table finds what dense training would hold, with no flush."""

import copy
import gc
import io
import threading
import warnings
import weakref

import pytest
import torch
import torch.multiprocessing as mp
import torch.nn.functional as F
from dense_twins import (
    ROWS,
    TOLERANCE,
    WIDTH,
    Lookup,
    Run,
    assert_follows,
    assert_identical,
    either_rule,
    gap,
    twins,
)
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import sparsewise as sw
from library_tools import stored
from sparsewise.match_dense import is_matched, was_flushed

pytestmark = pytest.mark.filterwarnings("ignore:Under match_dense")
EVERY_ID = torch.arange(ROWS)


def test_an_average_of_weights():
    averages = []
    for run in twins():
        average = AveragedModel(run.model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        for _ in range(60):
            average.update_parameters(run.train(1).model)
        averages.append(average.module.table.weight)
    torch.testing.assert_close(*averages, rtol=0, atol=1e-4)


WRITES = {
    "data =": lambda table: setattr(table.weight, "data", F.normalize(table.weight.data)),
    "data.div_": lambda table: table.weight.data.div_(1.01),
    "a slice": lambda table: table.weight[5:9].zero_(),
    "setitem": lambda table: table.weight.__setitem__(7, 1.0),
    "out=": lambda table: torch.clamp(table.weight, -1, 1, out=table.weight),
    "init": lambda table: nn.init.constant_(table.weight, 0.5),
    "foreach": lambda table: torch._foreach_mul_([table.weight], 0.99),
    "state_dict": lambda table: table.state_dict()["weight"].mul_(0.99),
    "numpy": lambda table: table.weight.detach().numpy().__imul__(0.99),
    "as a vector": lambda table: nn.utils.vector_to_parameters(
        table.weight.flatten() / 1.01, table.parameters()
    ),
}


@either_rule
@pytest.mark.parametrize("write", WRITES)
def test_a_write_between_steps(name, options, write):
    ours, dense = twins(Lookup, name, options, moments="touched")
    for run in ours, dense:
        for steps in 9, 1, 1, 20:
            run.train(steps)
            with torch.no_grad():
                WRITES[write](run.model.table)
    assert_follows(ours, dense, 10)


VIEWS = {
    "data": lambda table: table.weight.data,
    "a slice of a view": lambda table: table.weight.detach().T[:, 3:],
    "state_dict": lambda table: table.state_dict()["weight"],
    "another Parameter": lambda table: nn.Parameter(table.weight.data),
    "numpy": lambda table: table.weight.detach().numpy(),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("early", [True, False], ids=["before match_dense", "after"])
def test_a_view_taken_earlier_reads_and_writes_the_table(view, early):
    ours, dense = twins(match=not early)
    views = [VIEWS[view](run.train(0 if early else 9).model.table) for run in (ours, dense)]
    ours.optimizer.match_dense(ours.model)
    for _ in range(2):
        for run in ours, dense:
            run.train(20)
        lags = not torch.allclose(stored(ours.model.table.weight), dense.model.table.weight, atol=1e-4)
        is_guarded = not early and view != "numpy"
        assert lags == is_guarded, "only memory that can be seen unguarded is kept current"
        with torch.no_grad():
            torch.testing.assert_close(*(each * 1 for each in views), rtol=0, atol=1e-4)
            for each in views:
                each[1] += 1
    assert_follows(ours, dense, 5)


def test_tables_that_are_parts_of_one_tensor():
    def build(sparse):
        model, flat = Lookup(sparse), torch.randn(2 * ROWS, WIDTH)
        model.table.weight, model.flat = nn.Parameter(flat[ROWS:]), flat
        return model

    ours, dense = (run.train(30) for run in twins(build))
    torch.testing.assert_close(ours.model.flat, dense.model.flat, rtol=0, atol=1e-4)


def test_torchs_function_on_a_bare_parameter():
    class Bare(Lookup):
        def __init__(self, sparse):
            super().__init__(sparse)
            self.table, self.sparse = nn.Parameter(torch.randn(ROWS, WIDTH)), sparse

        def forward(self, ids):
            return F.embedding(ids, self.table, sparse=self.sparse) * self.gain

    assert_follows(*twins(Bare, steps=60))


def test_autograd_grad_through_a_lookup_that_is_repeated():
    def gradient(run):
        table = run.train(30).model.table
        loss = checkpoint(lambda: table(EVERY_ID).square().sum(), use_reentrant=False)
        return torch.autograd.grad(loss, table.weight)[0].to_dense()

    torch.testing.assert_close(*map(gradient, twins()), rtol=0, atol=1e-3)


def test_reading_on_every_step_warns_once_and_names_the_line():
    watched = Run(True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "Under match_dense")
        for _ in range(12):  # now and then, or only about its shape, is no cost worth a word
            weight = watched.train(1).model.table.weight
            assert (weight.shape, weight.numel(), weight.grad.is_sparse) == (
                (ROWS, WIDTH),
                ROWS * WIDTH,
                True,
            )
        for _ in range(9):
            watched.train(2).model.table.weight.norm()
        assert not caught
        for _ in range(20):
            watched.train(1).model.table.weight.norm()  # this line
    (warning,) = caught
    with open(warning.filename) as source:
        assert source.readlines()[warning.lineno - 1].endswith("# this line\n")


@pytest.mark.parametrize("how", ["lookup", "weight"])
@pytest.mark.parametrize("moments", ["full", "touched"])
def test_another_thread_reads_rows_of_a_step_within_its_read(how, moments):
    """The upper rows get no gradient, so their size tells their step."""
    table = sw.Embedding.from_pretrained(torch.ones(4000, 8), freeze=False)
    optimizer = sw.AdamW(table.parameters(), lr=0.01, weight_decay=0.1, moments=moments)
    optimizer.match_dense(table)
    done, errors, upper = [0], [], torch.arange(2000, 4000)

    @torch.no_grad()
    def evaluate():
        while (first := done[0]) >= 0:
            steps = (table(upper) if how == "lookup" else table.weight[upper]).log() / torch.tensor(
                0.999
            ).log()
            last = done[0] + 1 if done[0] >= 0 else 300
            errors.append(max(first - steps.min(), steps.max() - last))

    (thread := threading.Thread(target=evaluate)).start()
    try:
        for step, ids in enumerate(torch.randint(2000, (300, 30)), 1):
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            optimizer.step()
            done[0] = step
            if step % 100 == 0:
                optimizer.flush()
    finally:
        done[0] = -1
        thread.join()
    assert len(errors) > 3 and max(errors) < 0.5


def test_a_spawned_process_gets_caught_up_rows():
    ours, dense = (run.train(30) for run in twins())
    with mp.get_context("spawn").Pool(1) as pool:
        seen = pool.apply(nn.Module.state_dict, (ours.model.table,))["weight"].clone()
    assert gap(ours, dense, {**ours.weights(), "table.weight": seen}) <= TOLERANCE
    assert_follows(ours, dense, 10)


@pytest.mark.parametrize("match", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_converting_the_model_by_swapping_tensors(match, dtype):
    runs = Run(True, match=match).train(20), Run(True, match=match).train(20)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        runs[0].model.to(dtype)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    runs[1].model.to(dtype)
    for run in runs:
        run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert_identical(runs[0].train(20), runs[1].train(20))
    assert runs[0].model.table.weight.grad.is_coalesced(), "the gradient's hook was lost"


@pytest.mark.parametrize("layer", [nn.Embedding, sw.Embedding])
def test_once_the_optimizer_is_gone_the_next_use_frees_its_moments(layer):
    run = Run(True, lambda sparse: Lookup(sparse, layer)).train(30)
    model, expected = run.model, copy.deepcopy(run.model).table.weight
    moment = weakref.ref(run.train(0).optimizer.state[model.table.weight]["exp_avg"])
    del run
    gc.collect()
    assert torch.equal(model.table(EVERY_ID), expected) and moment() is None
    assert torch.equal(model.table.weight, expected) and type(model.table.weight) is nn.Parameter


def test_dropping_a_run_frees_its_table_without_the_collector():
    Run(True).train(1)  # torch's lazy imports keep the frames of their first caller
    gc.disable()
    try:
        run = Run(True).train(3)
        memory = weakref.ref(run.model.table.weight.untyped_storage())
        del run
        assert memory() is None
    finally:
        gc.enable()


def test_float_ids_are_refused_as_by_torch():
    run = Run(True).train(20)
    with pytest.raises(RuntimeError, match="indices"):
        run.model.table(torch.tensor([1.0]))
    assert_identical(run.train(20), Run(True).train(20).flushed().train(20))


def test_a_state_that_a_trainer_replaces_by_a_copy_or_clears():
    ours, dense = twins()
    for run in ours, dense:
        state = run.train(20).optimizer.state
        state.update(copy.deepcopy(dict(state), {id(parameter): parameter for parameter in state}))
        run.train(20).optimizer.state.clear()
    assert_follows(ours, dense, 20)


def test_the_model_gets_no_hook_and_the_compiler_no_new_setting():
    before = torch._dynamo.config.get_config_copy()
    table = Run(True).train(3).model.table
    assert not (table._forward_hooks or table._forward_pre_hooks or table._state_dict_hooks)
    assert torch._dynamo.config.get_config_copy() == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_layer_is_saved_current_and_trains_on():
    ours, dense = (run.train(30) for run in twins())
    for run in ours, dense:
        run.model.table = torch.jit.script(run.model.table)
    for _ in range(2):
        torch.jit.save(ours.model.table, file := io.BytesIO())
        saved = torch.jit.load(io.BytesIO(file.getvalue())).weight
        torch.testing.assert_close(saved, dense.model.table.weight, rtol=0, atol=1e-4)
        for run in ours, dense:
            run.train(20)


@pytest.mark.parametrize("route", ["data =", "to_dlpack"])
def test_an_alias_that_the_guard_missed_is_current_from_the_next_step(route):
    def alias_of(weight):
        if route == "to_dlpack":
            return torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight))
        other = torch.zeros(1)
        other.data = weight
        return other

    runs = [run.train(30) for run in twins()]
    aliases = [alias_of(run.model.table.weight) for run in runs]
    for run in runs:
        run.train(1)
    torch.testing.assert_close(*aliases, rtol=0, atol=1e-4)


def test_a_bare_table_lags_while_the_loop_keeps_its_loss():
    table = nn.ParameterList([torch.ones(ROWS, WIDTH)])
    (optimizer := sw.AdamW(table.parameters())).match_dense(table)
    for step in range(3):
        optimizer.zero_grad()
        loss = sw.rows(table[0], [step]).sum()
        loss.backward()
        optimizer.step()
    assert is_matched(table[0]) and not was_flushed(table[0])
