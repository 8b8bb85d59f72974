"""The checkpoint format: torch's, plus a "sparsewise" entry. docs/checkpoints.md describes it."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from sparsewise.backends.backlog import Backlog
from sparsewise.backends.formula import arithmetic_dtype
from sparsewise.optim import options
from sparsewise.optim.rules import Group, Rule
from sparsewise.table import moments as storage
from sparsewise.table.moments import State
from sparsewise.table.state import Table

FORMAT = 2


def header_of(saved: Any, *keys: str) -> dict[str, Any]:
    """The "sparsewise" entry, which is empty for one of torch's checkpoints."""
    header = saved.get("sparsewise", {})
    if header and header.get("format") not in range(1, FORMAT + 1):
        raise ValueError(
            f"The checkpoint has format version {header.get('format')}, but this sparsewise reads versions up to "
            f"{FORMAT}. Upgrade sparsewise."
        )
    if missing := [key for key in keys if key not in saved]:
        raise ValueError(
            f"The checkpoint has no {missing[0]!r}, so it is not from this kind of optimizer. "
            "Pass what such an optimizer's state_dict() returned."
        )
    return header


def shapes_of(groups: list[Group]) -> list[list[int]]:
    return [list(parameter.size()) for group in groups for parameter in group["params"]]


def check_shapes(saved: list[list[int]], groups: list[Group]) -> None:
    shapes = shapes_of(groups)
    if len(saved) != len(shapes):
        raise ValueError(
            f"The checkpoint has {len(saved)} parameters and the optimizer has {len(shapes)}. "
            "Build the optimizer as in the saved run."
        )
    for index, (theirs, ours) in enumerate(zip(saved, shapes, strict=True)):
        if list(theirs) != ours:
            raise _wrong_shape(index, ours, f"it had shape {tuple(theirs)}")


def _wrong_shape(index: int, shape: Any, problem: str) -> ValueError:
    return ValueError(
        f"Parameter {index} has shape {tuple(shape)}, but in the checkpoint {problem}. Build the model as in the "
        "saved run; to grow a table, load first and then call optimizer.resize(old, new)."
    )


def read(saved: dict[str, Any], groups: list[Group], rule: Rule) -> tuple[list[Group], dict[Tensor, State]]:
    """The checked options and states of a checkpoint, ours or torch's. Tensors are adopted, not copied."""
    header = header_of(saved, "state", "param_groups")
    theirs, ours = ([len(group["params"]) for group in each] for each in (saved["param_groups"], groups))
    if theirs != ours:
        raise ValueError(
            f"The checkpoint's parameter groups have sizes {theirs} and the optimizer's have {ours}. "
            "Build the optimizer with the groups of the saved run."
        )
    if header:
        check_shapes(header["shapes"], groups)
    loaded, states, index = [], {}, 0
    for saved_group, group in zip(saved["param_groups"], groups, strict=True):
        loaded.append(_read_group(saved_group, group, rule, from_torch=not header))
        for key, parameter in zip(saved_group["params"], group["params"], strict=True):
            state = {key: value for key, value in saved["state"].get(key, {}).items() if value is not None}
            if state and not header:
                state[storage.IMPORTED] = torch.tensor(True)
            if state:
                states[parameter] = _read_state(state, parameter, loaded[-1], rule, index)
            index += 1
    return loaded, states


def _read_group(saved: Group, group: Group, rule: Rule, from_torch: bool) -> Group:
    if missing := [name for name in rule.options if name not in saved]:
        raise ValueError(
            f"The checkpoint has no option {missing[0]!r}, so it is not from {rule.name}. "
            "Load it into the optimizer class that saved it."
        )
    saved = copy.deepcopy(saved)
    if from_torch:
        saved.pop("capturable", None)  # how torch ran, not what it computed
        if (
            "betas" in saved and "amsgrad" not in saved
        ):  # SparseAdam, which never applied its groups' weight_decay
            saved.pop("weight_decay", None)
    merged = {**group, **saved, "params": group["params"]}
    merged.update(
        {name: True for name in ("capturable", "offload") if group.get(name)}
    )  # they suit this machine
    if isinstance(group["lr"], Tensor) and merged.get("capturable"):
        merged["lr"] = torch.as_tensor(merged["lr"]).to(group["lr"])
    if from_torch and "first_moment" in group:
        merged["first_moment"] = not options.drops_first_moment(merged)
    options.check_values(merged, rule)
    return merged


def _read_state(state: dict[str, Any], parameter: Tensor, group: Group, rule: Rule, index: int) -> State:
    if unknown := sorted(state.keys() - {"step", "slots", storage.IMPORTED, *rule.keys.values()}):
        raise ValueError(
            f"The checkpoint holds {unknown[0]!r}, which {rule.name} does not keep. "
            "Load it into the optimizer class that saved it."
        )
    # A momentum buffer may have been turned on since the last step, and starts from zero anyway.
    optional = {"momentum_buffer"} if group.get("first_moment", True) else {"momentum_buffer", "exp_avg"}
    needed = {rule.keys[role] for role in rule.roles(group)} - optional
    if needed and (missing := sorted({"step", *needed} - state.keys())):
        raise ValueError(
            f"Parameter {index}'s state in the checkpoint lacks {missing[0]!r}, and its next step would be far too "
            "large. Load a whole checkpoint, or delete that parameter's state to start it afresh."
        )
    if problem := storage.mismatch(parameter.shape, state, rule.keys):
        raise _wrong_shape(index, parameter.shape, problem)
    moments = storage.moments_in(state, rule.keys)
    by_rows = getattr(state.get("step"), "dtype", None) == torch.float64  # torch counts in float32
    device = "cpu" if group.get("offload") and (by_rows or storage.IMPORTED in state) else parameter.device
    for key, moment in moments.items():
        # torch would cast to the parameter's dtype, and so destroy a 16-bit table's float32 moments.
        keeps_dtype = moment.dtype in (arithmetic_dtype(parameter.dtype), parameter.dtype.to_real())
        dense = moment.to_dense() if moment.is_sparse else moment
        state[key] = dense.to(device, moment.dtype if keeps_dtype else parameter.dtype)
    if "slots" in state:
        slots = state["slots"] = state["slots"].to(parameter.device, torch.int32).contiguous()
        places = min(map(len, moments.values()), default=0)
        if len(slots) and not 0 <= slots.min() <= slots.max() < places:
            raise ValueError(
                f"Parameter {index}'s row map in the checkpoint points outside its moments. If training went on "
                "after state_dict() was called, save or deep-copy it first."
            )
    if "step" in state:
        step = state["step"]
        step = step if isinstance(step, Tensor) else torch.tensor(float(step), device="cpu")
        state["step"] = step.to("cpu", copy=not step.is_shared())  # workers go on sharing their count
    return state


def missed_steps(table: Table) -> dict[str, Any] | None:
    """Showing the table first means that no later step can change the rows that are saved."""
    table.show()
    if table.backlog is None or table.aside is None:
        return None
    last, history, clock = table.backlog
    now, first_open = clock.tolist()
    saved = {"weight": table.aside, "last": last, "history": history, "now": now, "first_open": first_open}
    return {**saved, "moves_unseen_rows": table.moves_unseen_rows}


def read_table(table: Table, parameter: Tensor, header: dict[str, Any], index: int) -> None:
    """Fill a new table from the checkpoint's header."""
    if (trainable := header.get("train_rows", {}).get(index)) is not None:
        if (trainable.shape, trainable.dtype) != (parameter.shape[:1], torch.bool):
            raise ValueError("The checkpoint's mask of trainable rows is damaged. Load another checkpoint.")
        table.trainable = trainable.to(parameter.device)
    if (saved := header.get("missed_steps", {}).get(index)) is not None:
        history = saved["history"].to("cpu", torch.float64, copy=True).contiguous()
        clock = torch.tensor([saved["now"], saved["first_open"]], device="cpu")
        backlog = Backlog(saved["last"].to("cpu", copy=True).contiguous(), history, clock)
        if not (
            saved["weight"].shape == parameter.shape
            and "step" in table.state
            and backlog.is_sound(len(parameter))
        ):
            raise ValueError("The checkpoint's record of missed steps is damaged. Load another checkpoint.")
        table.backlog, table.aside, table.shown = backlog, saved["weight"], True
        table.moves_unseen_rows = saved["moves_unseen_rows"]
        if saved["weight"].data_ptr() == parameter.data_ptr():  # format 1, pickled with the lagging parameter
            table.set_aside(parameter.data, parameter.data.clone())
