"""Data-parallel training of two big tables, on CPUs or GPUs. Run it again and it resumes.

    torchrun --standalone --nproc-per-node=2 examples/train_distributed.py --checkpoint run

Each rank holds both tables whole. With --shard it holds a part of each, and FSDP2 shards the rest of the model.
A run may resume with or without --shard, and on any number of ranks.
"""

import argparse
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import sparsewise as sw

BATCH = 512  # of all ranks together


class Recommender(nn.Module):
    def __init__(self, rows: int, device_of_tables: torch.device | str) -> None:
        super().__init__()
        self.users = nn.Embedding(rows, 16, sparse=True, device=device_of_tables)
        self.items = nn.Embedding(rows, 16, sparse=True, device=device_of_tables)
        self.head = nn.Linear(16, 1)

    def forward(self, users: Tensor, items: Tensor, clicks: Tensor) -> Tensor:
        """This rank's part of the loss. The ranks' gradients are averaged, and their shares may differ in size."""
        scores = self.head(self.users(users) + self.items(items)).squeeze(1)
        total = F.binary_cross_entropy_with_logits(scores, clicks, reduction="sum")
        return total * dist.get_world_size() / BATCH


def make_batch(step: int, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's share of a step's made-up clicks: everyone likes the even items."""
    ids = (rows ** torch.rand(2, BATCH, generator=torch.Generator().manual_seed(step))).long() - 1
    users, items = ids.tensor_split(dist.get_world_size(), dim=1)[dist.get_rank()]
    return users, items, (items % 2 == 0).float()


def build(rows: int, device: torch.device, sharded: bool) -> nn.Module:
    torch.manual_seed(0)
    if not sharded:
        model = Recommender(rows, device).to(device)
        return sw.distributed.wrap(model)  # in place of DistributedDataParallel
    model = Recommender(rows, "meta")  # no rank ever holds a whole table
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    parts = sw.distributed.shard(model, mesh)
    fully_shard(model, mesh=mesh, ignored_params=parts)
    return model


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments}


def saved_steps(folder: Path) -> list[int]:
    """torch writes `.metadata` last, so a save that a crash cut short does not count."""
    return sorted(int(path.parent.name.removeprefix("step-")) for path in folder.glob("step-*/.metadata"))


def train(folder: Path, steps: int, rows: int, device: torch.device, sharded: bool) -> None:
    model = build(rows, device, sharded)
    optimizer = sw.AdamW(model.parameters(), lr=0.02)
    optimizer.match_dense(model)
    if done := max(saved_steps(folder), default=0):
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=folder / f"step-{done}")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        if dist.get_rank() == 0:
            print(f"resuming after step {done}", flush=True)

    for step in range(done + 1, steps + 1):
        optimizer.zero_grad()
        loss = model(*(tensor.to(device) for tensor in make_batch(step, rows)))
        loss.backward()
        sw.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 25 == 0 or step == steps:
            dcp.save(state_of(model, optimizer), checkpoint_id=folder / f"step-{step}")
            if dist.get_rank() == 0:
                for older in saved_steps(folder)[:-1]:
                    shutil.rmtree(folder / f"step-{older}")
                print(f"step {step}: loss {loss.item():.3f}, saved", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, required=True, help="a folder that all ranks can reach")
    parser.add_argument("--shard", action="store_true", help="split the tables over the ranks")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rows", type=int, default=100_000)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("launch this with torchrun --standalone --nproc-per-node=2")
    if arguments.rows < 2 or arguments.steps < 1:
        parser.error("--rows must be at least 2, and --steps at least 1")
    if arguments.checkpoint.is_file() or not arguments.checkpoint.parent.is_dir():
        parser.error("--checkpoint must name a folder, in one that exists")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    train(arguments.checkpoint, arguments.steps, arguments.rows, device, arguments.shard)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
