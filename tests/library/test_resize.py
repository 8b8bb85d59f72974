import pytest
import torch
from torch import nn

import sparsewise as sw
from library_tools import ROWS, WIDTH, assert_identical, batches, make_model, snapshot, train

LARGER = 20


def small_and_large():
    """The same model, but for the rows that the small one has yet to get."""
    small, large = make_model(), make_model(rows=LARGER)
    small.load_state_dict({**large.state_dict(), "0.weight": large[0].weight[:ROWS]})
    return small, large


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("moments", ["full", "touched", "rowwise"])
@pytest.mark.parametrize(
    ("make", "options"), [(sw.AdamW, {}), (sw.Adagrad, {"initial_accumulator_value": 0.5})]
)
def test_a_grown_table_trains_as_if_it_had_always_been_large(device, make, options, moments, in_place):
    small, large = small_and_large()
    optimizers = [make(model.parameters(), moments=moments, **options) for model in (small, large)]
    for model, optimizer in zip((small, large), optimizers, strict=True):
        train(model, optimizer, batches(4))
    old = small[0].weight
    grown = torch.cat([old, large[0].weight[ROWS:]]).detach()
    if in_place:
        old.data = grown
    else:
        small[0].weight = nn.Parameter(grown)
    optimizers[0].resize(old, small[0].weight)
    for model, optimizer in zip((small, large), optimizers, strict=True):
        train(model, optimizer, batches(6, rows=LARGER))
    assert_identical(small.state_dict(), large.state_dict())


@pytest.mark.parametrize("moments", ["full", "touched", "rowwise"])
def test_growing_in_place_without_resize_is_refused(moments):
    model = make_model()
    optimizer = sw.Adam(model.parameters(), moments=moments)
    train(model, optimizer, batches(1))
    model[0].weight.data = torch.zeros(LARGER, WIDTH)
    with pytest.raises(RuntimeError, match=r"optimizer\.resize"):
        train(model, optimizer, [torch.tensor([LARGER - 1])])
    assert not model[0].weight.any()


@pytest.mark.parametrize("shape", [(ROWS - 1, WIDTH), (LARGER, WIDTH + 1), (LARGER,)])
def test_it_refuses_a_smaller_or_wider_table(shape):
    model = make_model()
    optimizer = sw.Adam(model.parameters())
    train(model, optimizer, batches(1))
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match="cannot go from"):
        optimizer.resize(model[0].weight, nn.Parameter(torch.zeros(shape)))
    with pytest.raises(ValueError, match="does not hold"):
        optimizer.resize(nn.Parameter(torch.zeros(shape)), nn.Parameter(torch.zeros(shape)))
    assert_identical(snapshot(model, optimizer), before)
