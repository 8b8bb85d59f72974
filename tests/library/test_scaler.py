"""The stock GradScaler: an overflow anywhere skips the whole step."""

import pytest
import torch

import sparsewise as sw
from library_tools import assert_identical, assert_same_weights, batches, loss_of, make_model, snapshot, train

OPTIMIZERS = {
    "AdamW": lambda model: sw.AdamW(model.parameters()),
    "fused AdamW": lambda model: sw.AdamW(model.parameters(), fused=True, moments="touched"),
    "combine": lambda model: sw.combine(
        torch.optim.SparseAdam(model[0].parameters()), torch.optim.AdamW(model[2].parameters(), fused=True)
    ),
}
pytestmark = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)

OVERFLOWS = {
    "table": lambda model: (model[0](torch.tensor([1])) * 1e38).sum(),
    "dense layer": lambda model: (model[2].bias * 1e38).sum(),
    # At scale 1024 each of the three is 2e38, which is finite.
    "only the sum of duplicates": lambda model: (model[0](torch.tensor([1, 1, 1])) * 2e35).sum(),
}


@pytest.mark.parametrize("where", OVERFLOWS)
def test_an_overflow_changes_nothing_but_the_scale(device, make, where):
    model = make_model()
    optimizer, scaler = make(model), torch.amp.GradScaler(device, init_scale=1024)
    train(model, optimizer, batches(3))
    before = snapshot(model, optimizer)
    optimizer.zero_grad()
    scaler.scale(loss_of(model, torch.tensor([0, 2])) + OVERFLOWS[where](model)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert_identical(snapshot(model, optimizer), before)
    assert scaler.get_scale() == 512


def test_a_scaled_and_clipped_run_equals_an_unscaled_one(device, make):
    models = make_model(), make_model()
    for model, enabled in zip(models, (True, False), strict=True):
        optimizer, scaler = make(model), torch.amp.GradScaler(device, enabled=enabled)
        for ids in batches(5):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, ids)).backward()
            scaler.unscale_(optimizer)
            sw.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
    assert_same_weights(*models)


def test_a_table_without_a_gradient_is_no_error(device, make):
    model = make_model()
    optimizer, scaler, before = make(model), torch.amp.GradScaler(device), model[2].bias.item()
    scaler.scale(model[2].bias.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert model[2].bias.item() < before
