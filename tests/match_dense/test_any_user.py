"""Random things that users do, applied to sparsewise and to a twin on dense torch."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from torch import nn

import sparsewise as sw

pytestmark = pytest.mark.filterwarnings("ignore:Under match_dense", "ignore:To copy construct")

WIDTH = 3
RULES = {
    "AdamW": {"lr": 0.02, "weight_decay": 0.3, "eps": 1e-3},
    "SGD": {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.1},
}
READS = {
    "lookup": lambda layer: layer(torch.arange(len(layer.weight))),
    "some rows": lambda layer: sw.rows(layer.weight, [0, 5]),
    "tensor": lambda layer: torch.tensor(layer.weight),
    "vmap": lambda layer: torch.vmap(torch.sin)(layer.weight),
    "copy": lambda layer: copy.deepcopy(layer).weight,
    "as a list": lambda layer: torch.tensor(layer.weight.tolist()),
}
WRITES = {
    "scale": lambda weight: weight.mul_(0.9),
    "one row": lambda weight: weight[2].fill_(0.5),
    "through data": lambda weight: weight.data.add_(0.1),
    "new memory": lambda weight: setattr(weight, "data", weight.data.flip(1)),
    "transposed memory": lambda weight: setattr(weight, "data", weight.data.T.contiguous().T),
    "max_norm": lambda weight: F.embedding(torch.tensor([1, 4]), weight, max_norm=0.5, sparse=True),
}
VIEWS = {
    "data": lambda layer: layer.weight.data,
    "state_dict": lambda layer: layer.state_dict()["weight"],
    "some rows": lambda layer: layer.weight.detach()[2:6].T,
    "numpy": lambda layer: torch.from_numpy(layer.weight.detach().numpy()),
    "DLPack": lambda layer: torch.from_dlpack(layer.weight.detach()),
}


def moments_in(state):
    return [each for key, each in state.items() if key in ("exp_avg", "exp_avg_sq", "momentum_buffer")]


def replace_by_copies(state, weight):
    state[weight] = {key: each.clone() for key, each in state[weight].items()}


EDITS = {
    "halve": lambda state, weight: [each.mul_(0.5) for each in moments_in(state[weight])],
    "copy": replace_by_copies,
    "clear one": lambda state, weight: state[weight].clear(),
    "clear all": lambda state, weight: state.clear(),
    "delete": lambda state, weight: state.pop(weight, None),
}


def assert_close(ours, dense):
    torch.testing.assert_close(ours.detach() * 1, dense.detach() * 1, rtol=1e-3, atol=1e-3)


class Side:
    def __init__(self, layer, make_optimizer):
        torch.manual_seed(0)
        self.layer, self.make_optimizer, self.views = layer(), make_optimizer, []
        self.resting = None
        self.new_optimizer()

    def new_optimizer(self):
        self.optimizer = self.make_optimizer(self.layer.parameters())
        if self.layer.sparse:
            self.optimizer.match_dense(self.layer)

    @property
    def weight(self):
        return self.layer.weight


class Twins(RuleBasedStateMachine):
    @initialize(
        name=st.sampled_from(list(RULES)),
        layer=st.sampled_from([nn.Embedding, sw.Embedding]),
        moments=st.sampled_from(["full", "touched"]),
    )
    def build(self, name, layer, moments):
        self.moments, self.saved, self.generator = moments, None, torch.Generator().manual_seed(1)
        self.ours = Side(
            lambda: layer(16, WIDTH, sparse=True),
            lambda parameters: getattr(sw, name)(parameters, moments=moments, **RULES[name]),
        )
        self.dense = Side(
            lambda: nn.Embedding(16, WIDTH),
            lambda parameters: getattr(torch.optim, name)(parameters, **RULES[name]),
        )
        self.sides = self.ours, self.dense
        self.train(3, 1)

    @rule(steps=st.integers(1, 6), passes=st.integers(1, 3))
    def train(self, steps, passes):
        for batches in torch.randint(len(self.ours.weight), (steps, passes, 2), generator=self.generator):
            for side in self.sides:
                side.optimizer.zero_grad()
                for ids in batches:
                    side.loss = (side.layer(ids) - 1).square().sum()  # kept, as a loop's variable is
                    side.loss.backward()
                side.optimizer.step()

    @rule()
    def use_the_whole_table_in_a_loss(self):
        for side in self.sides:
            side.optimizer.zero_grad()
            (side.layer(torch.tensor([3])) @ side.weight.T).sin().mean().backward()
            side.optimizer.step()

    @rule(how=st.sampled_from(list(READS)))
    def read(self, how):
        assert_close(*(READS[how](side.layer) for side in self.sides))
        self.train(2, 1)

    @rule(how=st.sampled_from(list(WRITES)))
    def write(self, how):
        for side in self.sides:
            with torch.no_grad():
                WRITES[how](side.weight)
        self.train(2, 1)

    @rule(how=st.sampled_from(list(VIEWS)))
    def keep_a_view(self, how):
        for side in self.sides:
            side.views.append(VIEWS[how](side.layer))
        self.train(2, 1)

    @precondition(lambda self: self.ours.views)
    @rule()
    def use_and_drop_a_view(self):
        views = [side.views.pop(0) for side in self.sides]
        assert_close(*views)
        for view in views:
            view.mul_(0.9)

    @rule(dtype=st.sampled_from([torch.float32, torch.float64]))
    def convert(self, dtype):
        for side in self.sides:
            side.loss = side.resting = None
            side.layer.to(dtype)
            side.optimizer.load_state_dict(side.optimizer.state_dict())  # as torch needs
        self.train(2, 1)

    @rule(how=st.sampled_from(list(EDITS)))
    def edit_the_state(self, how):
        for side in self.sides:
            EDITS[how](side.optimizer.state, side.weight)
        self.train(2, 1)

    @precondition(lambda self: self.moments == "full")
    @rule()
    def read_the_moments(self):
        for pair in zip(*(moments_in(side.optimizer.state[side.weight]) for side in self.sides), strict=True):
            assert_close(*pair)

    @rule(rate=st.sampled_from([0.0, 0.01, 0.05]))
    def change_the_rate(self, rate):
        for side in self.sides:
            side.optimizer.param_groups[0]["lr"] = rate

    @rule()
    def save(self):
        self.saved = [io.BytesIO(), io.BytesIO()]
        for side, file in zip(self.sides, self.saved, strict=True):
            torch.save((side.layer.state_dict(), side.optimizer.state_dict()), file)
        self.train(2, 1)

    @precondition(lambda self: self.saved)
    @rule(fresh=st.booleans(), swapped=st.booleans())
    def load(self, fresh, swapped):
        """With full moments, each side can take the other's checkpoint."""
        files = self.saved[::-1] if swapped and self.moments == "full" else self.saved
        for side, file in zip(self.sides, files, strict=True):
            weights, state = torch.load(io.BytesIO(file.getvalue()))
            if fresh:
                side.new_optimizer()
            side.optimizer.load_state_dict(state)
            side.layer.load_state_dict(weights)
        self.train(2, 1)

    @rule()
    def start_a_new_optimizer(self):
        for side in self.sides:
            side.new_optimizer()
        self.train(2, 1)

    @rule(turns=st.integers(1, 3))
    def take_turns_with_another_optimizer(self, turns):
        for _ in range(turns):
            for side in self.sides:
                side.optimizer, side.resting = side.resting, side.optimizer
                if side.optimizer is None:
                    side.new_optimizer()
            self.train(2, 1)

    @rule()
    def replace_the_parameter_and_keep_its_attributes(self):
        for side in self.sides:
            old, side.layer.weight = side.weight, nn.Parameter(side.weight.detach().clone())
            vars(side.weight).update(vars(old))
            side.resting = None
        self.start_a_new_optimizer()

    @rule(rows=st.lists(st.integers(0, 15), max_size=4))
    def reset_rows(self, rows):
        self.ours.optimizer.reset_rows(self.ours.weight, rows)
        for moment in moments_in(self.dense.optimizer.state[self.dense.weight]):
            moment[rows] = 0

    @rule()
    def grow(self):
        self.saved = None
        for side in self.sides:
            old, side.resting = side.weight, None
            side.layer.weight = nn.Parameter(F.pad(old.detach(), (0, 0, 0, 2), value=0.3))
            if side is self.ours:
                side.optimizer.resize(old, side.weight)
                continue
            side.optimizer.param_groups[0]["params"] = [side.weight]
            state = side.optimizer.state.pop(old, {})
            grown = {key: F.pad(each, (0, 0, 0, 2)) if each.dim() else each for key, each in state.items()}
            side.optimizer.state[side.weight] = grown
        self.train(2, 1)

    def teardown(self):
        if hasattr(self, "sides"):
            assert_close(self.ours.weight, self.dense.weight)


TestTwins = Twins.TestCase
TestTwins.settings = settings(max_examples=120, stateful_step_count=12)
