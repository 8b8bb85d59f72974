"""One rank's part of a table whose rows are dealt out like cards, and how rows travel between the ranks."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_PIECE = 1 << 20  # numbers; a table is built, saved and loaded in pieces of this size
Views = list[Tensor]  # one for each rank


class Deal:
    """Row `i` belongs to rank `i % ranks`, so ids that are sorted by frequency load all ranks alike.

    Each part ends with a spare row, which no id names and no checkpoint holds. Every lookup includes it, so a rank
    that nobody asks still has a gradient, counts the step, and has a place to show another rank's overflow.
    """

    def __init__(self, name: str, row_count: int, device: torch.device) -> None:
        self.name, self.row_count, self.device = name, row_count, device
        self.first_row, self.row_step = dist.get_rank(), dist.get_world_size()
        self.spare_row = self.held_below(row_count)
        # The weight's version at its last gradient, if no optimizer of ours held it then.
        self.unowned_version: int | None = None

    def held_below(self, row: int) -> int:
        return len(range(self.first_row, row, self.row_step))

    def local_row(self, row: int | None) -> int | None:
        return row // self.row_step if row is not None and row % self.row_step == self.first_row else None

    def meet(self, action: str, note: Tensor | float = 0.0) -> list[float]:
        """Exchange a number with each rank, and raise unless all are about to do the same.

        Every exchange starts with this, whose size never varies. Ranks that are out of step would otherwise hang.
        """
        code = zlib.crc32(f"{action} {self.name}".encode())
        ours = torch.full((self.row_step, 2), code, dtype=torch.float64, device=self.device)
        ours[:, 1] = note
        theirs = torch.empty_like(ours)
        dist.all_to_all_single(theirs, ours)
        codes, notes = theirs.T.tolist()
        if others := [rank for rank, other in enumerate(codes) if other != code]:
            raise RuntimeError(
                f"Rank {self.first_row} is about to {action} {self.name}, but rank {others[0]} is not. All ranks "
                "must build, call, backpropagate through, clip, save and load a sharded table together. A rank "
                "with nothing to do passes an empty batch."
            )
        return notes

    def exchange(self, rows: Tensor, sending: list[int], receiving: list[int]) -> Tensor:
        received = rows.new_empty(sum(receiving), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), receiving, sending)
        return received

    def joint_norm(self, norm: Tensor, norm_type: float) -> Tensor:
        if norm_type <= 0:
            raise ValueError(f"norm_type is {norm_type}, but {self.name} is sharded. Pass a positive one.")
        norms = torch.tensor(self.meet("clip", norm), dtype=torch.float64, device="cpu")
        return torch.linalg.vector_norm(norms, norm_type).to(norm)

    def draw(self, part: Tensor) -> None:
        """As `nn.Embedding` starts. Each piece has a seed of its own, so it does not matter which rank draws it."""
        seed = int(self.meet("draw", torch.randint(1 << 52, (), device="cpu"))[0])
        generator, length = torch.Generator(part.device), _rows_in_a_piece(part)
        for first in range(0, self.row_count, length * self.row_step):
            spans = self.spans(length, first)
            ours = spans[self.first_row]
            piece = part.new_empty(len(ours), part.shape[1])
            piece.normal_(generator=generator.manual_seed(seed + ours.start // length))
            self.fill(part, piece, spans)

    @torch.no_grad()
    def fill(self, part: Tensor, block: Tensor, spans: list[range]) -> None:
        """Deal out each rank's `block`, which holds its span of the table."""
        for dealt, ordered in self._rounds(part, block, spans):
            self._move(ordered, dealt)
        part[self.spare_row] = 0

    def spans(self, length: int | None = None, first: int = 0) -> list[range]:
        """`length` rows for each rank in turn, while they last. By default, those that a DTensor gives it."""
        length, rows = length or math.ceil(self.row_count / self.row_step), range(first, self.row_count)
        return [rows[rank * length : (rank + 1) * length] for rank in range(self.row_step)]

    @torch.no_grad()
    def to_checkpoint(self, per_row: Tensor) -> Tensor:
        """In the table's own order, a block to each rank. The copy is on the host, since the card may be full."""
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard  # slow to import

        self.meet("save")
        whole = per_row.new_empty(self.row_count, *per_row.shape[1:], device="meta")
        block = self.spans()[self.first_row]
        mesh = DeviceMesh.from_group(dist.group.WORLD, self.device.type)  # type: ignore[arg-type]
        outline = DTensor.from_local(
            whole[block.start : block.stop], mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
        )
        saved: Any = torch.empty_like(outline, device="cpu")
        for dealt, ordered in self._rounds(per_row, saved.to_local(), self.spans()):
            self._move(dealt, ordered)
        return saved

    @torch.no_grad()
    def from_checkpoint(self, whole: Any) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        if len(whole) != self.row_count:
            raise ValueError(
                f"{self.name} has {self.row_count} rows, but {len(whole)} in the checkpoint. Build the model as in "
                "the saved run."
            )
        shape = self.spare_row + 1, *whole.shape[1:]
        if not isinstance(whole, DTensor):
            part = whole.new_zeros(shape)
            part[:-1] = whole[self.first_row :: self.row_step]
            return part
        self.meet("load")
        block = whole.redistribute(placements=[Shard(0)]).to_local()
        self.fill(part := block.new_empty(shape), block, self.spans())
        return part

    def _rounds(self, part: Tensor, block: Tensor, spans: list[range]) -> Iterator[tuple[Views, Views]]:
        """The blocks go piece by piece. For each rank: our part's rows in its piece, and its rows in our piece."""
        ranks, length = self.row_step, _rows_in_a_piece(part)
        for first in range(0, len(spans[0]), length):
            piece, pieces = block[first : first + length], [span[first : first + length] for span in spans]
            start = pieces[self.first_row].start
            yield (
                [part[self.held_below(span.start) : self.held_below(span.stop)] for span in pieces],
                [piece[(rank - start) % ranks :: ranks] for rank in range(ranks)],
            )

    def _move(self, sources: Views, targets: Views) -> None:
        sending, receiving = list(map(len, sources)), list(map(len, targets))
        received = self.exchange(torch.cat(sources).to(self.device), sending, receiving)
        for target, rows in zip(targets, received.split(receiving), strict=True):
            target.copy_(rows)


def _rows_in_a_piece(per_row: Tensor) -> int:
    return max(_PIECE // per_row.shape[1:].numel(), 1)
