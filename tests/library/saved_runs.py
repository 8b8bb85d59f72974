"""The runs whose files are in saved_formats/. Never rewrite a file there.

To add the files of a new format, run this as a script with the release that writes it.
"""

import io
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import sparsewise as sw
from library_tools import WIDTH, make_model, snapshot, train

FOLDER = Path(__file__).with_name("saved_formats")
DATA = list(torch.arange(24).square().remainder(29).view(8, 3) % 12)
RUNS = {
    "SGD": lambda model: sw.SGD(model.parameters(), lr=0.1, momentum=0.9),
    "Adagrad rowwise": lambda model: sw.Adagrad(model.parameters(), moments="rowwise"),
    "RMSprop": lambda model: sw.RMSprop(model.parameters(), momentum=0.5, centered=True),
    "Adam touched": lambda model: sw.Adam(model.parameters(), lr=0.01, amsgrad=True, moments="touched"),
    "Adam rowwise": lambda model: sw.Adam(model.parameters(), lr=0.01, betas=(0.0, 0.9), moments="rowwise"),
    "AdamW match_dense": lambda model: sw.AdamW(model.parameters(), lr=0.01, weight_decay=0.1),
    "Adam bfloat16": lambda model: sw.Adam(model.bfloat16().parameters(), lr=0.01),
    "combine": lambda model: sw.combine(
        sw.Adam(model[0].parameters()), sw.SGD(model[2].parameters(), momentum=0.9)
    ),
}
# Since format 2, these are pickled whole, and the first four saved by torch.distributed.checkpoint.
MORE_RUNS = {
    "AdamW match_dense": RUNS["AdamW match_dense"],
    "SGD touched match_dense": lambda model: sw.SGD(
        model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1, moments="touched"
    ),
    "Adam rowwise train_rows": RUNS["Adam rowwise"],
    "combine": RUNS["combine"],
    "our layer match_dense bfloat16": lambda model: sw.AdamW(model.bfloat16().parameters(), lr=0.01),
    "bags": RUNS["RMSprop"],
    "collection match_dense": RUNS["AdamW match_dense"],
}
DISTRIBUTED = list(MORE_RUNS)[:4]


def build(name):
    model = make_model(layer=sw.Embedding if "our layer" in name else nn.Embedding)
    if "bags" in name:
        model[0] = nn.Sequential(nn.Unflatten(0, (3, 1)), sw.EmbeddingBag(12, WIDTH))
    if "collection" in name:
        tables = sw.EmbeddingCollection({"user": 12, "item": 13, "shop": 14}, WIDTH)
        model[0] = nn.Sequential(nn.Unflatten(0, (1, 3)), tables, nn.Flatten(0, 1))
    optimizer = {**RUNS, **MORE_RUNS}[name](model)
    if "match_dense" in name:
        optimizer.match_dense(model)
    return model, optimizer


def first_half(name):
    model, optimizer = build(name)
    if "train_rows" in name:
        optimizer.train_rows(model[0].weight, slice(2, None))
    train(model, optimizer, DATA[:5])
    return model, optimizer


def second_half(model, optimizer):
    train(model, optimizer, DATA[5:])
    return model.state_dict()


def save_checkpoints(path):
    runs = {name: first_half(name) for name in RUNS}
    torch.save({name: (snapshot(*run), second_half(*run)) for name, run in runs.items()}, path)


def save_pickles(path):
    saved = {}
    for name in MORE_RUNS:
        model, optimizer = first_half(name)
        torch.save({"model": model, "optimizer": optimizer}, file := io.BytesIO())
        pickled = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        saved[name] = pickled, snapshot(model, optimizer)[0], second_half(model, optimizer)
    torch.save(saved, path)


def save_distributed(path):
    saved = {}
    for name in DISTRIBUTED:
        model, optimizer = first_half(name)
        saved[f"{name}, by get_state_dict"] = dict(
            zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)
        )
        saved[f"{name}, model"], saved[f"{name}, optimizer"] = model, optimizer
    dcp.save(saved, checkpoint_id=path)


def save_bare(path):
    """Only format 2 went into such a folder unpacked."""
    dcp.save({name: first_half(name)[1].state_dict() for name in DISTRIBUTED[:3]}, checkpoint_id=path)


if __name__ == "__main__":
    version = sw.Adam([torch.zeros(1)]).state_dict()["sparsewise"]["format"]
    for save, name in (
        (save_checkpoints, f"format_{version}.pt"),
        (save_pickles, f"pickles_{version}.pt"),
        (save_distributed, f"distributed_{version}"),
    ):
        if not (FOLDER / name).exists():
            save(FOLDER / name)
