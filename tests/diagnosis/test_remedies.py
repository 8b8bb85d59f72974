"""Each piece of code in each remedy, pasted as printed into a program that has the fault."""

import re
from pathlib import Path

import pytest
import torch
from diagnosis_scripts import NEED_RANKS, Net
from torch import nn

import sparsewise as sw
from sparsewise.diagnosis.catalogue import CATALOGUE
from sparsewise.diagnosis.names import Names

pytestmark = pytest.mark.filterwarnings(
    "ignore:Parameter group", "ignore:Anomaly Detection", "ignore:Error detected"
)

PROGRAM = """
import torch
import sparsewise as sw
device, ids, kept, scaler = "cpu", torch.tensor([[1, 2], [2, 3]]), torch.arange(30), None
checkpoint = Net().state_dict()
model = Net(); table = model.table; weight = table.weight
pair = lambda: [torch.optim.SparseAdam(model.table.parameters()), torch.optim.Adam(model.head.parameters())]
{model}
{optimizer}
{setup}
def each():
    return optimizer if isinstance(optimizer, list) else [optimizer]
def step():
    {clear}
    {forward}
    {backward}
    gradient = model.table.weight.grad
    {between}
    {update}
{later}
"""
SOUND = {
    **dict.fromkeys(("model", "setup", "between", "later"), "pass"),
    "optimizer": "optimizer = optimizers = pair()",
    "clear": "model.zero_grad()",
    "forward": "loss = model(ids)",
    "backward": "(scaler.scale(loss) if scaler else loss).backward()",
    "update": "[scaler.step(one) if scaler else one.step() for one in each()]; scaler and scaler.update()",
}


def using(optimizer, options=""):
    return {"optimizer": f"optimizer = {optimizer}(model.parameters(), {options})"}


SGD, OURS = using("torch.optim.SGD"), using("sw.Adam")
SCALED = {"setup": "scaler = torch.amp.GradScaler('cpu', 8.0)"}
FROZEN = {**SCALED, "model": "table.requires_grad_(False)"}
IN_HALF = "with torch.autocast(device, torch.float16): loss = model(ids)"
BARE = {**SCALED, "update": "scaler.step(optimizers[1]); optimizers[0].step(); scaler.update()"}
DAMAGED = {"model": "weight.data[40] = torch.nan"}
REPLACED = {**OURS, "later": "step(); old = weight; table.weight = torch.nn.Parameter(torch.randn(60, 4))"}
PRUNED = {**OURS, "later": "step(); old = weight; table.weight = torch.nn.Parameter(old.data[kept])"}
GROWN_IN_PLACE = {**OURS, "later": "step(); weight.data = torch.randn(60, 4)"}
PRUNED_IN_PLACE = {**OURS, "later": "step(); weight.data = weight.data[kept]"}
TRANSPOSED = "loss = model.head(torch.nn.functional.embedding(ids, weight.T.T, sparse=table.sparse)).sum()"
PENALTY = "loss = model(ids) + {}.square().sum()"
MASKED = {
    "setup": "kept = torch.arange(50) != 2",
    "later": "step(); weight.register_hook(lambda gradient: gradient * kept[:, None])",
}
COMPARING = "loss, batches = lambda model, ids: model(ids), [ids]; assert 'touched' in str({})"
BIG = "model.table = table = torch.nn.Embedding(20_000, 4)"

# Where a piece of code goes: in place of a part of the program, or with "+" after it.
NEW, AFTER_MODEL, LATER = {"+optimizer": "{}"}, {"+model": "{}"}, {"+later": "{}"}
JOIN = NEW
SPLIT = {"optimizer": "{}; optimizer = [torch.optim.SparseAdam(sparse), torch.optim.Adam(dense)]"}

# code: (the fault, then where each piece of its remedy goes, or that and a fault of its own)
CASES = {
    "sparse-refused": (using("torch.optim.Adam"), NEW),
    "dense-refused": (using("torch.optim.SparseAdam"), NEW),
    "sparse-operation": ({"between": "gradient.histc()"}, *[{"between": "{}.histc()"}] * 2),
    "sparse-backward": (
        {**SGD, "forward": TRANSPOSED},
        {
            "model": "table.sparse = False",
            "forward": "loss = model.head({}).sum()",
        },
        "tests/integrations/test_peft.py",
        AFTER_MODEL,
    ),
    "sparse-unscale": (
        {
            **SGD,
            **SCALED,
            "between": "torch._amp_foreach_non_finite_check_and_unscale_([gradient], torch.zeros(1), torch.ones(1))",
        },
        {"between": "{}"},
    ),
    "shared-gradient": (
        {
            **SCALED,
            "model": "model.other = torch.nn.Embedding(50, 4, sparse=True)",
            "optimizer": "optimizer = optimizers = [torch.optim.SGD(model.parameters())]",
            "forward": "loss = model.head(table(ids) + model.other(ids)).square().sum()",
        },
        NEW,
        JOIN,
    ),
    "ignored-option": ({"setup": "optimizers[0].param_groups[0]['weight_decay'] = 0.1"}, LATER),
    "no-inf-checks": (FROZEN, JOIN),
    "empty-group": (
        {
            "optimizer": "given = model.parameters(); list(given); optimizer = torch.optim.SGD([dict(params=given)])"
        },
        {"optimizer": "given = {}; list(given); optimizer = torch.optim.SGD([dict(params=given)])"},
    ),
    "all-frozen": (FROZEN, AFTER_MODEL),
    "no-gradient": ({"forward": "loss = model.head(table(ids).detach()).sum()"}, AFTER_MODEL),
    "no-backward": ({"backward": "pass"}, {"backward": "{}"}),
    "gradient-cleared": (
        {**SGD, "clear": "pass", "between": "optimizer.zero_grad()"},
        {"clear": "{}", "between": ""},
    ),
    "split-overflow": (
        {
            "model": "weight.data.fill_(100); model.head.weight.data.fill_(0.01)",
            "setup": "scaler = torch.amp.GradScaler('cpu', 1024.0)",
            "forward": IN_HALF,
        },
        JOIN,
    ),
    "unchecked-step": (BARE, {"update": "scaler.step(optimizers[1]); {}; scaler.update()"}),
    "log-sigmoid": (
        {"forward": "x = model(ids); loss = -x.sigmoid().log()"},
        {"forward": "x = model(ids); loss = -{}"},
    ),
    "nan-rows": (DAMAGED, LATER),
    "nan-update": (
        {**BARE, "setup": "scaler = torch.amp.GradScaler('cpu', 2.0**24)", "forward": IN_HALF},
        {"update": "{}; scaler.update()", "optimizer": "optimizer = [sw.Adam(model.parameters())]"},
        {
            "forward": "loss = (0 * model(ids)).sqrt()",
            "later": "with pytest.raises(RuntimeError, match='returned nan'), {}: step()\n"
            "def step(): model.zero_grad(); model(ids).backward(); [one.step() for one in each()]",
        },
    ),
    "nan-scores": (
        {
            **DAMAGED,
            "between": "from sklearn.metrics import roc_auc_score as auc; auc([0, 1], weight.data[40, :2])",
        },
        LATER,
    ),
    "always-skipped": (
        {**SCALED, "model": "weight.data.fill_(1e5)", "forward": IN_HALF},
        {"setup": "", "forward": "with {}: loss = model(ids)"},
    ),
    "out-of-memory": (
        {  # asks for more than any machine has, in place of a dense gradient that does not fit
            **SGD,
            "model": "table.sparse = False",
            "between": "gradient.is_sparse or torch.empty(2**60, dtype=torch.uint8)",
        },
        AFTER_MODEL,
        {"model": "", **NEW},
        {"model": "", "setup": COMPARING},
    ),
    "mostly-zero-gradient": (
        {**SGD, "model": BIG, "forward": "loss = model.head(table.weight[ids]).sum()"},
        {"forward": "loss = model.head({}).sum()"},
        {**AFTER_MODEL, "forward": SOUND["forward"], "between": "assert gradient.is_sparse"},
        {**NEW, "forward": "loss = model.head(sw.rows(table.weight, ids)).sum()"},
    ),
    "reads-a-copy": (
        {
            **SGD,
            "setup": "once = weight.double()",
            "forward": "loss = model.head(once[ids].float()).sum()",
            "model": "table.sparse = False",
        },
        {"+optimizer": "table.double(); {}"},
    ),
    "missing-zero-grad": ({**SGD, "clear": "pass"}, {"clear": "{}"}),
    "momentum-grows": (using("torch.optim.SGD", "momentum=0.9"), NEW),
    "gradient-grows": (
        {"backward": "for _ in range(20): model(torch.randint(50, (99,))).backward()"},
        {"+backward": "{}"},
        NEW,
    ),
    "ids-overwritten": ({"between": "ids.copy_(ids.flip(0))"}, {"forward": "loss = model({})"}, NEW, JOIN),
    "updates-rounded-away": (
        {
            "model": "table.bfloat16().weight.data.fill_(1)",
            "forward": "loss = model.head(table(ids).float()).sum()",
        },
        AFTER_MODEL,
        NEW,
    ),
    "fp16-moments": (
        {"model": "table.half()", "forward": "loss = 1e-4 * model.head(table(ids).float()).sum()"},
        AFTER_MODEL,
        NEW,
    ),
    "fp16-with-scaler": (
        {**SCALED, "model": "table.half()", "forward": "loss = model.head(table(ids).float()).sum()"},
        AFTER_MODEL,
        {**NEW, "setup": ""},
    ),
    "dense-gradient": (
        {**SGD, "forward": PENALTY.format("weight")},
        {"forward": PENALTY},
        {**NEW, "forward": SOUND["forward"]},
        AFTER_MODEL,
    ),
    "not-in-optimizer": (
        {"optimizer": "optimizer = pair()[1]"},
        NEW,
        AFTER_MODEL,
    ),
    "stale-parameter": (
        REPLACED,
        LATER,
        {"+later": "new = table.weight; {}"},
        ({"+later": "new = table.weight; {}"}, PRUNED),
    ),
    "outgrown-state": (GROWN_IN_PLACE, LATER, LATER, (LATER, PRUNED_IN_PLACE)),
    "stepped-twice": ({"optimizer": "optimizer = [pair()[0], torch.optim.SGD(model.parameters())]"}, SPLIT),
    "never-steps": ({**SGD, "update": "pass"}, {"update": "{}"}),
    "meta-parameter": (
        {**SGD, "model": "model.to('meta')"},
        {"+model": "{}; model.load_state_dict(checkpoint)"},
        {"setup": "model.load_state_dict(checkpoint, assign=True); {}"},
    ),
    "masked-rows-move": (
        MASKED,
        {**NEW, "+later": "optimizer[0].train_rows(weight, kept)"},
        (LATER, {**MASKED, **OURS}),
    ),
    "lazy-updates": ({}, {**NEW, "setup": "optimizer[0].match_dense(model)"}, ({"setup": "{}"}, OURS)),
    "whole-read": (
        {**OURS, "setup": "optimizer.match_dense(model)", "between": "weight[ids].norm()"},
        {"between": "{}.norm()"},
    ),
    "match-dense-missing": (
        {
            **OURS,
            "setup": "(first := sw.Adam((other := Net()).parameters())).match_dense(other)",
            "later": "optimizer.load_state_dict(first.state_dict())",
        },
        LATER,
    ),
    "sparse-clipping": (
        {"between": "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)"},
        *[{"between": "{}"}] * 2,
    ),
    "id-out-of-range": ({"setup": "ids += 48"}, {"+setup": "ids -= {}.min"}),
    "dense-tables": ({**SGD, "model": BIG}, {"setup": COMPARING, "+later": "sw.sparsify(model)"}),
    "not-restored": (
        {"setup": "hidden = [[torch.optim.lr_scheduler.StepLR(optimizer[0], 1)]]"},
        {"later": "scheduler = hidden[0][0]; assert not {}"},
    ),
    "compiler-crash": (
        {
            "setup": "torch.compiler.reset(); both = torch.compile(lambda ids: (model.table(ids), model.table(ids)))",
            "forward": "loss = model.head(torch.mul(*both(ids))).sum()",
        },
        AFTER_MODEL,
    ),
}


def pieces(remedy):
    return re.findall(r"`(.+?)`", remedy)


def diagnosed(parts):
    names = {"Net": Net, "pytest": pytest}
    exec(PROGRAM.format(**parts), names)
    return names, names["sw"].diagnose(names["model"], names["optimizer"], names["step"])


@pytest.mark.parametrize(
    ("code", "number"), [(code, number) for code in CASES for number in range(len(CASES[code]) - 1)]
)
def test_the_remedy_mends_the_program(code, number):
    fault, places = CASES[code][0], CASES[code][1 + number]
    if isinstance(places, tuple):
        places, fault = places
    parts = SOUND | fault
    _, report = diagnosed(parts)
    piece = pieces(next(each.remedy for each in [*report, *report.notes] if each.code == code))[number]
    if isinstance(places, str):  # it needs another package
        assert f"`{piece}`" in (Path(__file__).parents[2] / places).read_text(encoding="utf-8")
        return
    for part, line in places.items():
        name, pasted = part.lstrip("+"), line.replace("{}", piece)
        parts[name] = f"{parts[name]}; {pasted}" if part != name else pasted
    names, report = diagnosed(parts)
    assert not report and code not in {note.code for note in report.notes}, report
    before = torch.cat([each.detach().flatten() for each in names["model"].parameters()])
    for _ in range(report.calls):
        names["step"]()
    after = torch.cat([each.detach().flatten() for each in names["model"].parameters()])
    assert after.isfinite().all() and not torch.equal(after, before)


def test_every_piece_of_every_remedy_is_run():
    assert CASES.keys() == CATALOGUE.keys() - NEED_RANKS
    for code, (_, *places) in CASES.items():
        assert len(pieces(CATALOGUE[code].remedy)) == len(places), code


READER = """
import torch
from torch import nn, optim
import sparsewise as sw
model = optimizer = "another model's, from earlier in the notebook"
net = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.Linear(4, 1))
{build}
def train():
    net.zero_grad()
    net(torch.tensor([1, 2])).sum().backward()
    for each in {given}:
        each.step()
"""
KEPT = ("lr", "betas", "weight_decay", "momentum")


@pytest.mark.parametrize(
    ("build", "given", "kind"),
    [
        ("opt = optim.AdamW(net.parameters(), 0.03, (0.8, 0.9), weight_decay=0.2)", "[opt]", "AdamW"),
        ("opt = optim.SGD(net.parameters(), 0.03, momentum=0.7)", "[opt]", "SGD"),
        ("opt = optim.RMSprop(net.parameters(), torch.tensor(0.25))", "[opt]", "RMSprop"),
        ("opt = optim.Adamax(net.parameters(), 0.03, weight_decay=0.2)", "[opt]", "AdamW"),
        (
            "opt = optim.Adam([dict(params=[net[0].weight], lr=0.5), dict(params=net[1].parameters())], 0.03)",
            "[opt]",
            "Adam",
        ),
        (
            "a, b = optim.Adam(net[0].parameters(), 0.5), optim.SGD(net[1].parameters(), 0.03)",
            "[a, b]",
            "Adam",
        ),
        (
            "opts = [optim.SGD(net[1].parameters(), 0.03), optim.SparseAdam(net[0].parameters(), 0.5)]\n"
            "net[0] = nn.Embedding(60, 4, sparse=True)",
            "opts",
            "Adam",
        ),
    ],
)
def test_a_remedy_uses_the_readers_names_and_keeps_each_groups_options(build, given, kind):
    def options():
        groups = [group for each in eval(given, names) for group in each.param_groups]
        return [{name: group[name] for name in KEPT if group.get(name)} for group in groups]

    exec(READER.format(build=build, given=given), names := {})
    before, report = options(), sw.diagnose(names["net"], eval(given, names), names["train"])
    statement = pieces(report[0].remedy)[0]
    exec(statement, names)
    assert f"= sw.{kind}(" in statement and options() == before
    assert not sw.diagnose(names["net"], eval(given, names), names["train"])


@pytest.mark.parametrize(
    "hold",
    [
        lambda table: nn.Sequential(nn.Identity(), nn.Identity(), table)[1:],  # its names start at 1
        lambda table: nn.ModuleList([nn.Identity(), nn.ModuleList([table])]),
        lambda table: nn.ModuleDict({"0": nn.ModuleDict({"class": nn.ModuleDict({"user's id": table})})}),
    ],
)
def test_a_layer_in_a_container_can_be_replaced_under_the_name_that_a_remedy_gives_it(hold):
    table, successor = nn.Embedding(5, 2), sw.Embedding(5, 2)
    net = hold(table)
    names = Names(net, [("table", table), ("net", net)])
    assert eval(names.of(table.weight), {"net": net}) is table.weight
    exec(f"{names.of(table)} = successor", {"net": net, "successor": successor})
    assert [*map(id, net.parameters())] == [id(successor.weight)]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_remedy_reaches_into_a_scripted_model():
    net = torch.jit.script(nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.Linear(2, 1)))
    table, *head = net.parameters()
    optimizer = torch.optim.SGD(head)

    def step():
        net.zero_grad()
        net(torch.tensor([1])).sum().backward()
        optimizer.step()

    (finding,) = sw.diagnose(net, optimizer, step)
    exec(pieces(finding.remedy)[-1], {"net": net})
    assert not table.requires_grad and not sw.diagnose(net, optimizer, step)
