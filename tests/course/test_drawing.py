"""The primitives that the chapters draw their mechanisms with."""

import pytest
import torch

from sparsewise.course.drawing import INCHES_PER_UNIT, Sheet, Span


def words_on(sheet):
    return [text.get_text() for text in sheet.axes.texts]


def test_a_sparse_grid_shows_its_stored_rows_under_their_ids():
    values = torch.tensor([[torch.nan], [-0.004], [-1.257], [-torch.inf]])
    sheet = Sheet()
    area = sheet.grid(torch.sparse_coo_tensor([[3, 1, 3, 7]], values, check_invariants=True), 0, 0)
    assert words_on(sheet) == ["NaN", "0", "−1.26", "−inf", "3", "1", "3", "7"]
    assert area.row(2).right == (area.width, 2.5)


@pytest.mark.parametrize("x", [-40, 0, 40])
def test_the_figure_holds_all_that_was_drawn_at_one_scale(x):
    sheet = Sheet()
    box = sheet.box("a $box$", x, -3)
    lanes = sheet.timeline({"host": [Span(0, 2, "launch")], "GPU": [Span(0, 9, idle=True)]}, x, 30)
    sheet.arrow(box.bottom, lanes["host"][0].top, "a label that sticks out to the right of everything")
    figure = sheet.finish()
    for artist in [*sheet.axes.texts, *sheet.axes.patches]:
        assert all(figure.bbox.contains(*corner) for corner in artist.get_window_extent().corners())
    left, right = sheet.axes.get_xlim()
    assert figure.get_figwidth() == pytest.approx((right - left) * INCHES_PER_UNIT)
