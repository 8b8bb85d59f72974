"""Chapter 03: find the tables whose gradients are one piece of memory."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sparsewise.course.exercises import Exercise

Tables = dict[str, nn.Embedding]

NAMES = ["word", "position", "gate", "segment", "country"]
MODELS: list[Callable[..., Tensor]] = [
    lambda a, b, c: (a + b) * c,
    lambda a, b: a * b,
    lambda a, b, c: a + b + c,
    lambda a, b, c, d: (a + b) * (c + d),
    lambda a, b: 2 * a + 2 * b,  # equal gradients, each in memory of its own
    lambda a, b, unused: a + b,
    lambda a, b, c, d, e: (a + b + c) * d * e,
    lambda a, b, c: a * (b + c),
]


def make_case(number: int) -> tuple[Tables]:
    model = MODELS[number % len(MODELS)]
    names = [NAMES[place] for place in torch.randperm(len(NAMES))][: model.__code__.co_argcount]
    tables = {name: nn.Embedding(4, 2, sparse=True) for name in names}
    ids = torch.randint(4, (3,))
    model(*(table(ids) for table in tables.values())).square().sum().backward()
    return (tables,)


def _values(tables: Tables) -> dict[str, Tensor]:
    return {
        name: table.weight.grad._values() for name, table in tables.items() if table.weight.grad is not None
    }


def by_torch(tables: Tables) -> list[str]:
    return _alike(_values(tables), Tensor.is_set_to)


def _alike(values: dict[str, Tensor], same: Callable[[Tensor, Tensor], bool]) -> list[str]:
    return sorted({a for a in values for b in values if a != b and same(values[a], values[b])})


def describe(tables: Tables) -> dict[str, object]:
    values = _values(tables)
    addresses = list(dict.fromkeys(tensor.data_ptr() for tensor in values.values()))
    places = {name: f"buffer {addresses.index(tensor.data_ptr()) + 1}" for name, tensor in values.items()}
    return {"where each gradient is stored": {name: places.get(name) for name in tables}}


exercise = Exercise(
    make_case,
    by_torch,
    "`table.weight.grad._values().data_ptr()` is the address of a gradient's memory. Look for addresses that "
    "occur more than once.",
    describe=describe,
    cases=3 * len(MODELS),
)


@exercise.mistake("Two gradients can hold equal numbers in separate memory. Compare where they are stored.")
def compares_values(tables: Tables) -> list[str]:
    return _alike(_values(tables), torch.equal)


@exercise.mistake(
    "That never finds any sharing. Two tensors can be different objects, and still use the same memory."
)
def compares_objects(tables: Tables) -> list[str]:
    return _alike(_values(tables), lambda a, b: a is b)


@exercise.mistake("The first table of each sharing set is missing. It is unscaled twice too.")
def forgets_the_first(tables: Tables) -> list[str]:
    addresses = {name: values.data_ptr() for name, values in _values(tables).items()}
    earlier = list(addresses.values())
    return sorted(name for place, name in enumerate(addresses) if addresses[name] in earlier[:place])


@exercise.mistake("Those are the right tables. Now sort their names.")
def does_not_sort(tables: Tables) -> list[str]:
    return [name for name in tables if name in by_torch(tables)]


@exercise.mistake("The `.grad` of a table that was not used is `None`. Skip such tables.")
def expects_every_gradient(tables: Tables) -> list[str]:
    values = {name: table.weight.grad._values() for name, table in tables.items()}  # type: ignore[union-attr]
    return _alike(values, Tensor.is_set_to)
