"""After a Ctrl-C at any line, each table is as before or as after, and the run saves and goes on."""

import copy
import functools
import itertools
import linecache
import signal
import sys
import threading
import time

import pytest
import torch
from torch import nn

import sparsewise as sw

ROWS = 24
BATCHES = torch.randint(ROWS, (20, 1, 5), generator=torch.Generator().manual_seed(0), device="cpu")
MODES = {
    "lazy": (sw.Embedding, {}, False),
    "touched, match_dense": (nn.Embedding, {"moments": "touched"}, True),
    "bags, match_dense": (sw.EmbeddingBag, {}, True),
}


class Run:
    def __init__(self, mode, steps):
        layer, options, matched = MODES[mode]
        torch.manual_seed(0)
        self.table, self.done = layer(ROWS, 3, sparse=True), 0
        self.optimizer = sw.AdamW(self.table.parameters(), lr=0.1, weight_decay=0.5, **options)
        if matched:
            self.optimizer.match_dense(self.table)
        for _ in range(steps):
            self.step()

    def backward(self):
        self.optimizer.zero_grad()
        self.table(BATCHES[self.done].to(self.table.weight.device)).sin().sum().backward()

    def step(self):
        self.backward()
        self.optimizer.step()
        self.done += 1

    def save(self):
        return self.table.state_dict(), self.optimizer.state_dict()

    def load(self, saved):
        self.table.load_state_dict(saved[0])
        self.optimizer.load_state_dict(saved[1])

    def future(self, mode):
        """The weights now and one step on, which shows the moments too: in this run, and resumed from its file."""
        now, resumed = self.table(torch.arange(ROWS)[:, None]).detach(), Run(mode, 0)
        resumed.load(copy.deepcopy(self.save()))
        for run in self, resumed:
            run.done = -1
            run.step()
        return torch.stack([now.view(ROWS, 3), self.table.weight.detach(), resumed.table.weight.detach()])


def interrupted(action, line, packages=("sparsewise",), visited=None):
    """Run `action`, and interrupt it before its `line`th line. False if it has fewer."""
    lines = itertools.count(1)

    def trace(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        # A kernel is one native call on a real device.
        if not module.startswith(packages) or (".triton." in module and not module.endswith(".calls")):
            return None
        # Python handles no signal between the end of a block and its `__exit__`.
        if linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with "):
            return trace
        if event == "line" and visited is not None:
            visited.append((module, frame.f_lineno))
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert next(lines) <= line or not line, "the interrupt was lost"
    return False


def assert_nothing_global_changed():
    assert torch.is_grad_enabled() and torch._C._is_torch_function_enabled()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


# What comes before, and what is interrupted.
ACTIONS = {
    "the first step": (0, None, Run.step),
    "a step": (2, None, Run.step),
    "a step after a read": (2, Run.save, Run.step),
    "a step after a write": (2, lambda run: run.table.weight.data.mul_(0.5), Run.step),
    "flush": (2, None, lambda run: run.optimizer.flush()),
    "save": (2, None, Run.save),
    "load": (3, None, lambda run: run.optimizer.load_state_dict(run.earlier[1])),
    "reset_rows": (2, None, lambda run: run.optimizer.reset_rows(run.table.weight, slice(9))),
    "train_rows": (2, None, lambda run: run.optimizer.train_rows(run.table.weight, slice(9))),
}


def check_every_line(mode, steps, before, action):
    """Each line is interrupted the first and the last time that it runs."""
    earlier = Run(mode, 1).save()

    def prepared():
        run = Run(mode, steps)
        run.earlier = copy.deepcopy(earlier)
        if before:
            before(run)
        return run

    action(finished := prepared())
    outcomes, seen, lines = [prepared().future(mode), finished.future(mode)], set(), []
    interrupted(functools.partial(action, prepared()), 0, visited=lines)
    numbered = list(enumerate(lines, 1))
    for line in {
        *{place: n for n, place in numbered}.values(),
        *{place: n for n, place in numbered[::-1]}.values(),
    }:
        run = prepared()
        assert interrupted(functools.partial(action, run), line)
        assert_nothing_global_changed()
        found = run.future(mode)
        matches = [torch.allclose(found, each, rtol=1e-5, atol=1e-6) for each in outcomes]
        assert any(matches), f"neither before nor after, when interrupted at {lines[line - 1]}"
        seen.add(matches.index(True))
    assert len(lines) > 20
    return seen


@pytest.mark.parametrize(
    ("mode", "action"),
    [
        ("lazy", "the first step"),
        ("bags, match_dense", "a step"),
        *(("touched, match_dense", each) for each in ACTIONS),
    ],
)
def test_at_every_line(mode, action):
    check_every_line(mode, *ACTIONS[action])


def test_at_every_line_of_a_plain_torch_step_that_sweeps(monkeypatch):
    monkeypatch.setattr("sparsewise.backends.backlog.SWEEP_EVERY", 2)
    with sw.backends.using("torch"):
        assert check_every_line(
            "touched, match_dense", 2, Run.backward, lambda run: run.optimizer.step()
        ) == {0, 1}


@pytest.mark.parametrize("combined", [False, True])
def test_a_real_ctrl_c_leaves_the_whole_model_before_or_after_even_inside_torchs_update(combined):
    def prepared():
        torch.manual_seed(0)
        model = nn.Sequential(sw.Embedding(ROWS, 3), nn.Linear(3, 1))
        parts = [sw.Adam(model[0].parameters()), torch.optim.Adam(model[1].parameters())] if combined else []
        optimizer = sw.combine(*parts) if combined else sw.Adam(model.parameters())
        model(BATCHES[0]).sum().backward()
        return model, optimizer

    def weights(model):
        return nn.utils.parameters_to_vector(model.parameters()).tolist()

    model, optimizer = prepared()
    outcomes, seen = [weights(model), optimizer.step() or weights(model)], set()
    for line in itertools.count(1):
        model, optimizer = prepared()
        if not interrupted(
            optimizer.step,
            line,
            ("sparsewise", "torch.optim.adam"),
        ):
            break
        assert_nothing_global_changed()
        seen.add(outcomes.index(weights(model)))
    assert 0 in seen and 1 in seen


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs signals to threads")
def test_signals_at_random_moments():
    mode = "touched, match_dense"
    outcomes = [Run(mode, steps).future(mode) for steps in range(14, 20)]
    hits = 0
    for delay in torch.rand(100).tolist():
        run, main = Run(mode, 14), threading.get_ident()
        (timer := threading.Timer(delay / 500, signal.pthread_kill, (main, signal.SIGINT))).daemon = True
        try:
            timer.start()
            for _ in range(5):
                run.step()
            timer.join()
            time.sleep(0.01)  # the signal lands here at the latest
        except KeyboardInterrupt:
            hits += run.done < 19
        assert_nothing_global_changed()
        found = run.future(mode)
        assert any(torch.equal(found, each) for each in outcomes)
    assert hits


def test_an_error_in_torchs_update_comes_before_any_table_moves():
    model = nn.Sequential(sw.Embedding(ROWS, 3), nn.Linear(3, 1))
    optimizer, before = sw.AdamW(model.parameters(), foreach=True), copy.deepcopy(model.state_dict())
    optimizer.param_groups[0]["lr"] = torch.tensor(0.1)
    model(BATCHES[0]).sum().backward()
    with pytest.raises(RuntimeError, match="lr as a Tensor"):
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
