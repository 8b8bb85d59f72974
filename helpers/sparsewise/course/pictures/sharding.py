"""Chapter 15: which rank holds which rows of a table, and which rows travel."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from sparsewise.course import plots
from sparsewise.course.drawing import Sheet
from sparsewise.course.plots import BLUE, GREEN, GREY, ORANGE, RED

_OF_RANK = BLUE, GREEN


def drift(by_rank: Sequence[Tensor], right: Tensor) -> Figure:
    sheet, limit = Sheet(), float(torch.stack([*by_rank, right]).abs().max())
    sheet.text("how far each weight has moved", 7.8, -1.7, weight="bold")
    for rank, moved in enumerate(by_rank):
        sheet.grid(moved, 6 * rank, 0, f"on rank {rank}", RED, limit=limit, cell_width=1.8)
    sheet.grid(right, 6 * len(by_rank), 0, "in one process", GREY, limit=limit, cell_width=1.8)
    return sheet.finish()


def fsdp_step(blocks: Sequence[Tensor], gradient: Tensor) -> Figure:
    sheet, length = Sheet(), len(blocks[0])
    whole = sheet.grid(
        torch.cat(list(blocks)), 6.6, 0.8, "whole, on\nevery rank", GREY, digits=1, cell_width=1.5
    )
    for rank, block in enumerate(blocks):
        ids, top = range(rank * length, (rank + 1) * length), rank * (length + 1.6)
        held = sheet.grid(block, 0, top, f"rank {rank}", _OF_RANK[rank], labels=ids, digits=1, cell_width=1.5)
        sheet.arrow(held.right, whole.row(ids[length // 2]).left, "gather" if rank == 0 else "")
    stored = sheet.grid(gradient, 13.6, 2.3, "rank 0's sparse\ngradient", ORANGE, digits=1, cell_width=1.5)
    sheet.arrow(whole.right, stored.left, "backward")
    refusal = sheet.box("cannot be cut into\nthose two blocks", stored.x - 1.5, 6.5, RED)
    sheet.arrow(stored.bottom, refusal.top, color=RED)
    return sheet.finish()


def routes(parts: Sequence[Tensor], requests: Sequence[Sequence[Tensor]]) -> Figure:
    """`requests[rank][owner]` has the ids that a rank asked of an owner."""
    sheet, count, gap = Sheet(), len(parts), len(parts[0]) + 1.8
    held = []
    for owner, part in enumerate(parts):
        labels = [f"id {owner + count * row}" for row in range(len(part))]
        title = f"rank {owner} holds"
        held.append(sheet.grid(part, 0, gap * owner, title, _OF_RANK[owner], labels=labels, digits=1))
    for rank, asking in enumerate(requests):
        ids = torch.cat(list(asking)).tolist()
        rows = torch.stack([parts[id_ % count][id_ // count] for id_ in ids])
        batch = sheet.grid(rows, 11, gap * rank, f"rank {rank}'s batch", GREY, labels=[], digits=1)
        for place, id_ in enumerate(ids):
            owner, target = id_ % count, batch.row(place)
            sheet.text(f"id {id_}", target.right[0] + 0.2, target.right[1], ha="left")
            start = held[owner].row(id_ // count).right
            sheet.arrow(start, target.left, color=_OF_RANK[owner], dashed=owner == rank)
    sheet.text("solid: sent to the other rank; dashed: already there", 7, gap * count - 1, GREY)
    return sheet.finish()


def load(served: Mapping[str, Tensor], gigabytes: float) -> Figure:
    figure, panels = plots.subplots(1, 2, size=(6.8, 3.2), sharey=True)
    for axes, (name, rows), color in zip(panels, served.items(), (RED, BLUE), strict=True):
        axes.bar(range(len(rows)), rows, color=color)
        axes.set(title=f"{name}: rank 0 serves {rows[0] / rows.sum():.0%}", xlabel="rank")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    panels[0].set_ylabel("rows served in a step")
    figure.suptitle(f"{len(rows)} ranks, with {gigabytes:,.0f} GB of table and moments on each")
    return figure
