"""Chapter 02: why Adam refuses a sparse gradient."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from sparsewise.course.drawing import Sheet
from sparsewise.course.plots import BLUE, COLORS, GREY, RED, subplots


def two_kinds(of_table: Tensor, of_layer: Tensor) -> Figure:
    """A model's two gradients, each with the optimizer that takes it and the one that does not."""
    sheet = Sheet()
    sparse = sheet.grid(of_table, 1, 0, "the table's gradient: sparse", COLORS["sparse"])
    dense = sheet.grid(of_layer, 11, sparse.height - 1, "the layer's gradient: dense", GREY, labels=[])
    top = sparse.height + 3.2
    lazy = sheet.box("SparseAdam", sparse.x, top, COLORS["sparse"], width=sparse.width)
    adam = sheet.box("Adam", dense.x, top, GREY, width=dense.width)
    sheet.arrow(sparse.at(0.3, 1), lazy.at(0.3, 0), "taken")
    sheet.arrow(dense.bottom, adam.top, "taken")
    sheet.arrow(sparse.at(1, 1), adam.at(0, 0), color=RED, dashed=True)
    sheet.arrow(dense.at(0, 1), lazy.at(1, 0), color=RED, dashed=True)
    sheet.text("refused", (sparse.right[0] + dense.x) / 2, top - 0.3, RED)
    return sheet.finish()


def second_step(steps: Mapping[str, tuple[Tensor, Tensor, Tensor]]) -> Figure:
    """A line for each optimizer: its gradient, its momentum and its move. Rows that moved unasked are framed."""
    sheet = Sheet()
    for line, (name, (gradient, momentum, move)) in enumerate(steps.items()):
        top, color = line * (len(move) + 3), COLORS[name]
        sheet.text(name, -0.5, top - 1.6, color, ha="left", weight="bold")
        gradient = gradient.to_dense()
        panels = {"gradient of step 2": gradient, "momentum after it": momentum, "how the table moved": move}
        grids = [
            sheet.grid(tensor, 7.6 * place, top, title, color, cell_width=1.8)
            for place, (title, tensor) in enumerate(panels.items())
        ]
        for row in move.any(dim=1).nonzero().flatten().tolist():
            in_batch = bool(gradient[row].any())
            sheet.arrow(grids[1].row(row).right, grids[2].row(row).left, color=GREY if in_batch else RED)
            if in_batch:
                sheet.arrow(grids[0].row(row).right, grids[1].row(row).left)
            else:
                sheet.frame(grids[2].row(row))
    return sheet.finish()


def tails(batches: Sequence[Tensor], moves: Mapping[str, Tensor]) -> Figure:
    """Each of `moves` has a row for each row of the table, and a column for each step."""
    figure, panels = subplots(1, len(moves), size=(8, 3.3), sharey=True)
    for axes, (name, move) in zip(panels, moves.items(), strict=True):
        in_batch = torch.zeros_like(move, dtype=torch.bool)
        for step, ids in enumerate(batches):
            in_batch[ids, step] = True
        for shown, colours in ((in_batch, "Blues"), (~in_batch, "Oranges")):
            distance = move.abs().masked_fill(~shown | (move == 0), torch.nan)
            axes.imshow(distance, cmap=colours, vmin=-0.15, vmax=1.3, aspect="auto")
        outside = int((move[~in_batch] != 0).sum())
        axes.set(title=f"{name}: {outside} moves outside the batch", xlabel="step")
        axes.grid(False)
    panels[0].set(ylabel="row", yticks=range(0, len(move), 5))
    keys = [Patch(color=BLUE, label="in the batch"), Patch(color=RED, label="not in the batch")]
    figure.legend(handles=keys, loc="outside lower center", ncols=2, title="A row moved (darker is further):")
    return figure
