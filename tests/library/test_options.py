"""No option is ignored, and no mistake goes without a word."""

import math
import warnings

import pytest
import torch
from torch import nn

import sparsewise as sw
from library_tools import batches, make_model, train


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (sw.Adam, {"lr": -1}, "Invalid lr"),
        (sw.Adam, {"eps": math.nan}, "Invalid eps"),
        (sw.Adam, {"betas": (1.0, 0.9)}, "Invalid betas"),
        (sw.Adam, {"capturable": True, "moments": "touched"}, "needs fixed shapes"),
        (sw.AdamW, {"lr": torch.tensor(0.1), "foreach": True}, "no tensor as lr"),
        (sw.SGD, {"differentiable": True}, "differentiable=True is not supported"),
        (sw.SGD, {"nesterov": True}, "requires a momentum"),
        (sw.SGD, {"moments": "rowwise"}, "SGD has none"),
        (sw.Adam, {"moments": "rowwise", "amsgrad": True}, "amsgrad"),
        (sw.RMSprop, {"moments": "rowwise", "centered": True}, "centered"),
        (sw.Adam, {"moments": "row-wise"}, "Choose 'full', 'touched' or 'rowwise'"),
        (sw.Adam, {"max_grad_norm": 0}, "None not to clip"),
    ],
)
def test_a_bad_value_is_refused_as_an_argument_and_in_a_group(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(make_model().parameters(), **options)
    with pytest.raises(ValueError, match=message):
        make([{"params": make_model().parameters(), **options}])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("momentum", "would ignore it"),
        ("weight_deacy", "Did you mean 'weight_decay'"),
        ("max_grad_norm", "all groups"),
    ],
)
def test_a_group_option_that_would_be_lost_is_refused(option, message):
    model = make_model()
    optimizer = sw.Adam([{"params": model[0].parameters(), "name": "a label is fine"}])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": model[2].parameters(), option: 0.5})
    assert len(optimizer.param_groups) == 1


def test_an_empty_group_warns():
    model = make_model()
    with pytest.warns(UserWarning, match="group 1 is empty"):
        sw.Adam([{"params": model.parameters()}, {"params": iter([])}])


@pytest.mark.parametrize("trainable", [True, False])
def test_a_table_that_never_gets_a_gradient_warns_once(trainable):
    model, unused = make_model(), nn.Parameter(torch.zeros(7, 3), trainable)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(model, sw.Adam([*model.parameters(), unused]), batches(60))
    assert sum("(7, 3) got no gradient" in str(warning.message) for warning in caught) == trainable
