"""Each fault in a real script, beside a twin that differs in that fault alone and must come out clean."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from diagnosis_scripts import NEED_RANKS, Net, batch, fingerprint, script, stock_pair
from sklearn.metrics import roc_auc_score
from torch import nn, optim
from torch.amp import GradScaler

import sparsewise as sw
from sparsewise.diagnosis.catalogue import CATALOGUE
from sparsewise.diagnosis.report import NOTES

ROOT = Path(__file__).parents[2]
TABLE, HEAD = "table.weight", ("head.weight", "head.bias")
CASES = []


def expect(*findings, says="", variants=({},)):
    """Each finding is a code, or a code and its parameters."""
    listed = [(each, None) if isinstance(each, str) else each for each in findings]
    pairs = {(code, name) for code, *names in listed for name in names}

    def register(build):
        for variant in variants:
            label = "-".join([build.__name__, *(getattr(v, "__name__", str(v)) for v in variant.values())])
            CASES.append(pytest.param(build, variant, pairs, says, id=label))
        return build

    return register


@expect(
    ("sparse-refused", TABLE),
    variants=[
        *({"name": name} for name in ("Adam", "AdamW", "RMSprop", "Adadelta", "NAdam")),
        *({"name": name, "weight_decay": 0.1} for name in ("SGD", "Adagrad")),
    ],
)
def optimizer_without_sparse_support(faulty, name, **options):
    model = Net(sparse=faulty)
    return script(model, getattr(optim, name)(model.parameters(), **options))


@expect(("dense-refused", *HEAD))
def sparse_adam_for_everything(faulty):
    model = Net()
    return script(model, optim.SparseAdam(model.parameters()) if faulty else stock_pair(model))


@expect("sparse-unscale", says="SparseCPU")
def unscaling_as_old_torch_did(faulty):
    model = Net()

    def unscale():
        gradient = model.table.weight.grad
        if faulty:
            torch._amp_foreach_non_finite_check_and_unscale_([gradient], torch.zeros(1), torch.ones(1))

    return script(model, stock_pair(model), after_backward=unscale)


def summed_tables():
    model = nn.ModuleDict({name: nn.Embedding(50, 4, sparse=True) for name in "ab"})
    ids = torch.tensor([1, 2])
    return model, lambda: (model.a(ids) + model.b(ids)).square().mean()


@expect(
    ("shared-gradient", "a.weight", "b.weight"), variants=[{"cure": c} for c in ("sw", "combine", "fp32")]
)
def summed_tables_under_a_scaler(faulty, cure):
    model, loss = summed_tables()
    cure = None if faulty else cure
    optimizer = (sw.Adam if cure == "sw" else optim.SparseAdam)(model.parameters())
    optimizer = sw.combine(optimizer) if cure == "combine" else optimizer
    return script(model, optimizer, loss, scaler=GradScaler("cpu", enabled=cure != "fp32"))


@expect(("shared-gradient", "a.weight", "b.weight"))
def summed_tables_averaged_by_hand(faulty):
    model, loss = summed_tables()
    optimizer = (optim.SGD if faulty else sw.SGD)(model.parameters())
    return script(model, optimizer, loss, after_backward=lambda: [p.grad.div_(2) for p in model.parameters()])


@expect(("ignored-option", TABLE), says="weight_decay=0.1")
def weight_decay_in_sparse_adam(faulty):
    model = Net()
    groups = [{"params": model.table.parameters(), "weight_decay": 0.1 if faulty else 0.0}]
    return script(model, [optim.SparseAdam(groups), stock_pair(model)[1]])


@expect("no-inf-checks", "empty-group", ("not-in-optimizer", TABLE))
def used_up_generator(faulty):
    model = Net()
    parameters = model.table.parameters() if faulty else list(model.table.parameters())
    assert sum(p.numel() for p in parameters) == 200
    return script(
        model,
        [stock_pair(model)[1], optim.SparseAdam([{"params": parameters}])],
        scaler=GradScaler("cpu", 8.0),
    )


@expect("empty-group", says="Group 1 of AdamW")
def empty_group_that_one_optimizer_hides(faulty):
    model = Net()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return script(model, sw.AdamW([{"params": model.parameters()}, *[{"params": []}] * faulty]))


@expect("no-inf-checks", ("all-frozen", TABLE))
def frozen_table_with_an_optimizer_of_its_own(faulty):
    model = Net()
    model.table.requires_grad_(False)
    return script(model, stock_pair(model)[0 if faulty else 1 :], scaler=GradScaler("cpu", 8.0))


@expect("no-inf-checks", ("no-gradient", TABLE))
def detached_table_under_a_scaler(faulty):
    model = Net()
    cut = torch.detach if faulty else torch.clone
    loss = lambda: model.head(cut(model.table(batch()))).mean()  # noqa: E731
    return script(model, stock_pair(model), loss, scaler=GradScaler("cpu", 8.0))


@expect(("no-gradient", "spare.weight"))
def unused_table(faulty):
    model = Net()
    model.spare = nn.Embedding(5, 4, sparse=True).requires_grad_(faulty)
    return script(model, sw.Adam(model.parameters()))


@expect("no-backward")
def step_that_only_computes_the_loss(faulty):
    model, optimizer, step = script(model := Net(), stock_pair(model))
    return model, optimizer, (lambda: model(batch())) if faulty else step


@expect("gradient-cleared", variants=[{"to_none": True}, {"to_none": False}])
def zero_grad_after_backward(faulty, to_none):
    model = Net()
    optimizer = sw.Adam(model.parameters())
    return script(model, optimizer, after_backward=lambda: faulty and optimizer.zero_grad(to_none))


@expect("no-inf-checks", "gradient-cleared")
def zero_grad_after_backward_under_a_scaler(faulty):
    model = Net()
    pair = stock_pair(model)
    clear = lambda: faulty and pair[0].zero_grad()  # noqa: E731
    return script(model, pair, scaler=GradScaler("cpu", 8.0), after_backward=clear)


def in_fp16(model):
    with torch.autocast("cpu", torch.float16):
        return model(batch())


@expect("split-overflow", says="skip Adam, while SparseAdam stepped")
def overflow_in_one_of_two_optimizers(faulty):
    model = Net()
    nn.init.constant_(model.table.weight, 100.0)  # so the head's gradient is the larger by far
    nn.init.constant_(model.head.weight, 0.01)
    optimizer = stock_pair(model) if faulty else sw.combine(*stock_pair(model))
    return script(model, optimizer, lambda: in_fp16(model), scaler=GradScaler("cpu", 1024.0))


def stepping_by_hand(faulty, scale, unscale=True):
    model, scaler = Net(), GradScaler("cpu", scale)
    sparse, dense = stock_pair(model)
    if not faulty:
        return script(model, sw.combine(sparse, dense), lambda: in_fp16(model), scaler=scaler)

    def step():
        model.zero_grad()
        scaler.scale(in_fp16(model)).backward()
        if unscale:
            scaler.unscale_(sparse)
        sparse.step()
        scaler.step(dense)
        scaler.update()

    return model, [sparse, dense], step


@expect("unchecked-step", variants=[{"unscale": True}, {"unscale": False}])
def bare_step_before_any_overflow(faulty, unscale):
    return stepping_by_hand(faulty, 8.0, unscale)


@expect("unchecked-step", ("nan-update", TABLE), "always-skipped", says="not finite")
def bare_step_on_an_overflow(faulty):
    return stepping_by_hand(faulty, 2.0**24)


@expect("log-sigmoid")
def log_of_a_sigmoid(faulty):
    model = Net()
    log_sigmoid = (lambda x: x.sigmoid().log()) if faulty else F.logsigmoid
    return script(model, stock_pair(model), lambda: -log_sigmoid(model(batch())))


def with_damaged_rows(faulty):
    model = Net()
    if faulty:
        model.table.weight.data[[41, 47], 2] = torch.tensor([torch.nan, -torch.inf])
    return model


@expect(("nan-rows", TABLE), says="2 of 50 rows: 41, 47.")
def damaged_rows_outside_the_batch(faulty):
    model = with_damaged_rows(faulty)
    return script(model, stock_pair(model), lambda: model(batch(40)))


@expect("nan-scores", ("nan-rows", TABLE), says="Input contains NaN")
def evaluating_damaged_rows(faulty):
    model = with_damaged_rows(faulty)
    evaluate = lambda: roc_auc_score([0, 1], model.table.weight.detach()[40:42].sum(1))  # noqa: E731
    return script(model, stock_pair(model), lambda: model(batch(40)), after_backward=evaluate)


@expect("always-skipped", variants=[{"fused": False}, {"fused": True}])
def gradient_that_is_never_finite(faulty, fused):
    model = Net(sparse=False)
    loss = lambda: (0 * model(batch()) + (0 if faulty else 1)).sqrt() + model(batch())  # noqa: E731
    return script(model, optim.Adam(model.parameters(), fused=fused), loss, scaler=GradScaler("cpu"))


@expect("out-of-memory", says="in Hungry.step()")
def state_that_cannot_be_allocated(faulty):
    class Hungry(optim.SGD):
        def step(self):
            torch.empty(2**60 if faulty else 1, dtype=torch.uint8)
            super().step()

    model = Net()
    return script(model, Hungry(model.parameters()))


@expect(("mostly-zero-gradient", "0"), says="100 of its 20,000 rows")
def slices_of_a_big_parameter(faulty):
    model = nn.ParameterList([torch.randn(20_000, 2)])
    read = torch.Tensor.__getitem__ if faulty else sw.rows
    return script(model, sw.Adam(model.parameters()), lambda: read(model[0], slice(0, 100)).square().sum())


@expect(("reads-a-copy", "vectors"))
def converted_after_the_optimizer_was_built(faulty):
    vectors = nn.Parameter(torch.randn(9, 2))
    optimizer, once = optim.Adam([vectors]), vectors.double()
    return script(nn.Module(), optimizer, lambda: (once if faulty else vectors.double())[:3].square().sum())


@expect(("reads-a-copy", TABLE, *HEAD), variants=[{"dtype": torch.float32}, {"dtype": torch.float64}])
def model_copied_after_the_optimizer_was_built(faulty, dtype):
    model = Net()
    twin = copy.deepcopy(model).to(dtype) if faulty else model
    return script(model, stock_pair(model), lambda: twin(batch()))


@expect(
    ("missing-zero-grad", TABLE, *HEAD),
    variants=[{"make": make, "scaled": scaled} for make in (optim.SGD, sw.AdamW) for scaled in (False, True)],
)
def no_zero_grad(faulty, make, scaled):
    model = Net()
    scaler = GradScaler("cpu", enabled=scaled)
    return script(model, make(model.parameters()), zero_grad=not faulty, scaler=scaler)


@expect(("missing-zero-grad", TABLE))
def zero_grad_on_one_of_two_optimizers(faulty):
    model = Net()
    pair = stock_pair(model)
    clear = pair[1].zero_grad if faulty else model.zero_grad
    return script(model, pair, lambda: clear() or model(batch()), zero_grad=False)


@expect(("missing-zero-grad", TABLE, *HEAD))
def no_zero_grad_in_a_closure(faulty):
    model = Net()
    optimizer = sw.Adam(model.parameters())

    def closure():
        if not faulty:
            optimizer.zero_grad()
        model(batch()).backward()

    return model, optimizer, lambda: optimizer.step(closure)


@expect(("momentum-grows", TABLE))
def momentum_on_a_sparse_gradient(faulty):
    model = Net()
    return script(model, (optim.SGD if faulty else sw.SGD)(model.parameters(), momentum=0.9))


@expect(("gradient-grows", TABLE), says="50 backward passes")
def long_accumulation_on_a_small_table(faulty):
    model = Net(rows=8)

    def accumulate():
        for _ in range(49):
            model(batch(8)).backward()

    optimizer = stock_pair(model) if faulty else sw.Adam(model.parameters())
    return script(model, optimizer, lambda: model(batch(8)), after_backward=accumulate)


@expect(("ids-overwritten", TABLE), variants=[{"cure": "clone"}, {"cure": "sw"}])
def id_buffer_refilled_before_the_step(faulty, cure):
    model, ids = Net(), batch()
    cure = None if faulty else cure
    optimizer = sw.Adam(model.parameters()) if cure == "sw" else stock_pair(model)
    loss = lambda: model(ids.clone() if cure == "clone" else ids)  # noqa: E731
    return script(model, optimizer, loss, after_backward=lambda: ids.copy_(batch()))


def half_table(faulty, dtype, gradient, **options):
    table = nn.Embedding(50, 16, sparse=True, dtype=dtype)
    optimizer = (optim.SparseAdam if faulty else sw.Adam)(table.parameters(), lr=1e-4)
    return script(table, optimizer, lambda: (gradient * table(torch.arange(8))).sum(), **options)


@expect(("updates-rounded-away", "weight"), says="bfloat16")
def bf16_table(faulty):
    return half_table(faulty, torch.bfloat16, 1.0)


@expect(("fp16-moments", "weight"))
def fp16_table(faulty):
    return half_table(faulty, torch.float16, 1e-4)


@expect("fp16-with-scaler")
def fp16_table_under_a_scaler(faulty):
    return half_table(False, torch.float16, 1e-4, scaler=GradScaler("cpu", enabled=faulty))


@expect(("dense-gradient", TABLE), says="(Pow)", variants=[{"layer": nn.Embedding}, {"layer": sw.Embedding}])
def penalty_on_the_whole_table(faulty, layer):
    model = Net(layer=layer)
    penalised = lambda: model.table.weight if faulty else model.table(batch())  # noqa: E731
    return script(model, sw.Adam(model.parameters()), lambda: model(batch()) + penalised().square().sum())


@expect(("dense-gradient", TABLE), ("dense-refused", TABLE), says="(Index)")
def indexing_the_weight(faulty):
    model = Net()
    read = torch.Tensor.__getitem__ if faulty else sw.rows
    return script(model, stock_pair(model), lambda: model.head(read(model.table.weight, batch())).mean())


@expect(("dense-gradient", TABLE), says="(T)")
def tied_output_layer(faulty):
    model = Net(sparse=faulty)
    model.head = nn.Linear(4, 50)
    model.head.weight = model.table.weight
    return script(model, sw.Adam(model.parameters()))


@expect(("not-in-optimizer", *HEAD))
def layer_left_out(faulty):
    model = Net()
    return script(model, stock_pair(model)[: 1 if faulty else 2])


@expect(
    ("not-in-optimizer", TABLE),
    ("stale-parameter", "optimizers[0].param_groups[0]['params'][0]"),
    says="shape (50, 4)",
)
def table_replaced_by_a_larger_one(faulty):
    model = Net()
    optimizer, old = sw.Adam(model.parameters()), model.table.weight
    model.table = nn.Embedding(80, 4, sparse=True)
    if not faulty:
        optimizer.resize(old, model.table.weight)
    return script(model, optimizer)


@expect(("outgrown-state", TABLE), variants=[{"moments": kind} for kind in ("full", "touched", "rowwise")])
def table_grown_in_place(faulty, moments):
    model, optimizer, step = script(model := Net(), sw.Adam(model.parameters(), moments=moments))
    step()
    model.table.weight.data = torch.randn(80, 4)
    if not faulty:
        optimizer.resize(model.table.weight, model.table.weight)
    return model, optimizer, step


@expect(("stepped-twice", TABLE), says="SGD#2")
def table_in_two_optimizers(faulty):
    model = Net()
    return script(
        model, [optim.SGD((model if faulty else model.head).parameters()), optim.SGD([model.table.weight])]
    )


@expect("never-steps", says="SparseAdam")
def second_optimizer_forgotten(faulty):
    model = Net()
    pair = stock_pair(model)
    return model, pair, script(model, pair[faulty:])[2]


@expect("match-dense-missing")
def resumed_without_match_dense(faulty):
    saved, model = sw.AdamW((earlier := Net()).parameters()), Net()
    saved.match_dense(earlier)
    optimizer = sw.AdamW(model.parameters())
    optimizer.load_state_dict(saved.state_dict())
    if not faulty:
        optimizer.match_dense(model)
    return script(model, optimizer)


@expect(("sparse-clipping", TABLE), variants=[{"clip": "clip_grad_norm_"}, {"clip": "clip_grad_value_"}])
def clipping(faulty, clip):
    model = Net()
    clip = getattr(nn.utils if faulty else sw, clip)
    return script(model, stock_pair(model), after_backward=lambda: clip(model.parameters(), 0.1))


LOGGERS = {
    "histc": torch.histc,
    "mean": torch.mean,
    "max": lambda gradient: gradient.abs().max(),
    "view": lambda gradient: gradient.view(-1),
    "numpy": lambda gradient: gradient.numpy(),
    "contiguous": lambda gradient: gradient.contiguous(),  # torch's message does not say "sparse"
    "stack": lambda gradient: nn.utils.parameters_to_vector([gradient]),
}


@expect(
    ("sparse-operation", TABLE),
    variants=[{"name": name, "hooked": hooked} for name in LOGGERS for hooked in (False, True)],
)
def gradient_logger(faulty, name, hooked):
    model = Net()

    def log(gradient):
        LOGGERS[name](gradient if faulty else gradient.to_dense())

    if hooked:
        model.table.weight.register_hook(log)
    return script(model, stock_pair(model), after_backward=lambda: hooked or log(model.table.weight.grad))


COMPUTED = {
    "permute": lambda weight: weight.permute(1, 0),
    "slice": lambda weight: weight[1:],
    "index_copy": lambda weight: weight.index_copy(
        0, torch.tensor([0]), torch.ones(1, 4)
    ),  # no "sparse" either
}


@expect(("sparse-backward", "weight"), variants=[{"name": name} for name in COMPUTED])
def lookup_in_a_computed_table(faulty, name):
    table = nn.Embedding(5, 4)
    look_up = (lambda weight, ids: F.embedding(ids, weight, sparse=True)) if faulty else sw.rows
    return script(
        table, sw.SGD(table.parameters()), lambda: look_up(COMPUTED[name](table.weight), batch(4)).sum()
    )


@expect(("sparse-backward", TABLE), says="Half")
def two_lookups_in_float16(faulty):
    model = Net(layer=nn.Embedding if faulty else sw.Embedding).half()
    return script(model, sw.SGD(model.parameters(), momentum=0.9), lambda: model(batch()) + model(batch()))


@expect(("compiler-crash", TABLE))
def two_lookups_under_inductor(faulty):
    model = Net(layer=nn.Embedding if faulty else sw.Embedding)
    model.head.requires_grad_(False)
    torch.compiler.reset()
    both = torch.compile(lambda ids: (model.table(ids), model.table(ids)))
    return script(model, sw.SGD(model.parameters()), lambda: torch.mul(*both(batch())).sum())


def without_row_1(gradient):
    if not gradient.is_sparse:
        return gradient.index_fill(0, torch.tensor([1]), 0)
    return gradient * (torch.arange(len(gradient)) != 1)[:, None]


@expect(
    ("masked-rows-move", TABLE),
    says="weight decay: 1.",
    variants=[{"how": how} for how in ("dense", "dense, by hand", "lazy", "matched")],
)
def row_frozen_by_masking_its_gradient(faulty, how):
    model = Net(sparse="dense" not in how)
    weight, make = model.table.weight, optim.Adam if faulty and "dense" in how else sw.Adam
    optimizer, by_hand = make(model.parameters()), []
    if how == "matched":
        optimizer.match_dense(model)
    mask = lambda: by_hand and weight.grad[1].zero_()  # noqa: E731
    arguments = script(model, optimizer, lambda: model(torch.tensor([1, 2])), after_backward=mask)
    arguments[2]()
    by_hand.append(True) if "hand" in how else weight.register_hook(without_row_1)
    if not faulty:
        optimizer.train_rows(weight, torch.arange(50) != 1)
    return arguments


@expect(("outgrown-state", TABLE), variants=[{"moments": kind} for kind in ("full", "touched", "rowwise")])
def table_pruned_in_place(faulty, moments):
    model, optimizer, step = script(model := Net(rows=60), sw.Adam(model.parameters(), moments=moments))
    step()
    model.table.weight.data = model.table.weight.data[10:].clone()
    if not faulty:
        optimizer.resize(model.table.weight, model.table.weight, keep=slice(10, 60))
    return model, optimizer, step


@expect(
    ("meta-parameter", *(f"optimizers[0].param_groups[0]['params'][{place}]" for place in range(3))),
    variants=[{"home": optim}, {"home": sw}],
)
def optimizer_built_on_the_meta_device(faulty, home):
    model = Net(sparse=False).to("meta")
    early = home.Adam(model.parameters())
    model.load_state_dict(Net().state_dict(), assign=True)
    return script(model, early if faulty else home.Adam(model.parameters()))


@expect(
    ("id-out-of-range", TABLE),
    says="id 70 is out of range",
    variants=[{"layer": layer} for layer in (nn.Embedding, nn.EmbeddingBag, sw.Embedding, sw.EmbeddingBag)],
)
def id_past_the_last_row(faulty, layer):
    model = Net(layer=layer)
    return script(
        model, sw.Adam(model.parameters()), lambda: model(torch.tensor([[3, 70 if faulty else 49]]))
    )


@expect("id-out-of-range", says="id 9 is out of range for a table of 5 rows")
def id_past_the_last_row_of_a_bare_table_after_a_sound_lookup(faulty):
    model = Net()
    model.vectors = nn.Parameter(torch.randn(5, 4))
    loss = lambda: model(batch()) + sw.rows(model.vectors, [9 if faulty else 4]).sum()  # noqa: E731
    return script(model, sw.Adam(model.parameters()), loss)


@expect(
    ("not-in-optimizer", "model.tables['user'].weight"),
    variants=[
        {"layer": layer, "sparse": sparse}
        for layer in (nn.Embedding, sw.Embedding)
        for sparse in (False, True)
    ],
)
def tables_in_a_plain_dict(faulty, layer, sparse):
    model = Net()
    model.tables = (dict if faulty else nn.ModuleDict)({"user": layer(50, 4, sparse=sparse)})
    return script(
        model, sw.Adam(model.parameters()), lambda: model(batch()) + model.tables["user"](batch()).sum()
    )


@pytest.mark.parametrize(("build", "variant", "expected", "says"), CASES)
def test_the_fault_is_named_and_nothing_changes(build, variant, expected, says):
    torch.manual_seed(0)
    model, optimizer, step = build(True, **variant)
    before = fingerprint(model, optimizer)
    report = sw.diagnose(model, optimizer, step)
    assert {(each.code, each.parameter) for each in report} == expected, report
    assert says in " ".join(each.cause for each in report)
    assert fingerprint(model, optimizer) == before


@pytest.mark.parametrize(("build", "variant", "expected", "says"), CASES)
def test_the_healthy_twin_is_clean(build, variant, expected, says):
    torch.manual_seed(0)
    report = sw.diagnose(*build(False, **variant))
    assert not report, report


def test_the_wording_of_an_error_on_cuda():
    """The meta device lacks these kernels as CUDA does, and torch says so in the same words."""
    model = Net()
    elsewhere = torch.zeros(50, 4).to_sparse().to("meta")
    arguments = script(model, stock_pair(model), after_backward=lambda: elsewhere.histc())
    (finding,) = sw.diagnose(*arguments)
    assert finding.code == "sparse-operation" and "'SparseMeta' backend" in finding.cause


def raise_our_own(gradient):
    raise RuntimeError("this gradient is not to my taste")


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (raise_our_own, RuntimeError),
        (lambda gradient: gradient.shape + 1, TypeError),
        (lambda gradient: torch.ones(2) @ torch.ones(3), RuntimeError),
    ],
)
def test_an_error_that_is_not_about_the_layout_is_raised(mistake, error, hooked):
    model = Net()
    if hooked:
        model.table.weight.register_hook(mistake)
    with pytest.raises(error):
        sw.diagnose(
            *script(model, stock_pair(model), after_backward=lambda: mistake(model.table.weight.grad))
        )


def test_every_finding_has_a_case_a_line_in_the_docs_and_a_chapter():
    assert {code for case in CASES for code, _ in case.values[2]} == CATALOGUE.keys() - {*NOTES, *NEED_RANKS}
    lines = (ROOT / "docs/diagnose.md").read_text(encoding="utf-8").splitlines()
    assert sorted(line.split("`")[1] for line in lines if line.startswith("| `")) == sorted(CATALOGUE)
    chapters = {name for fault in CATALOGUE.values() for name in fault.chapters}
    assert [name for name in chapters if not (ROOT / f"notebooks/{name}.ipynb").exists()] == []
