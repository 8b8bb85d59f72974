"""What the project sets out to reach, and how a measurement is held against it."""

from __future__ import annotations

import statistics
from typing import NamedTuple

from benchmarks.speed import Race, ratio
from benchmarks.workloads import ADAM


class Target(NamedTuple):
    name: str
    measured: float
    goal: float
    aim: float | None = None
    at_most: bool = False
    where: str = ""

    @property
    def is_met(self) -> bool:
        return self.measured <= self.goal if self.at_most else self.measured >= self.goal


def beside_floor(race: Race, name: str) -> str:
    return f"{race.work}: {statistics.median(race.turns[name]):.3f} ms, floor {race.floors[ADAM]:.3f}"


def at_worst(
    name: str, races: list[Race], over: str, under: str, goal: float, aim: float | None, at_most: bool = False
) -> list[Target]:
    """The ratio of two contenders' times on the workload that is least favourable, if there is any."""
    if not races:
        return []
    worst = (max if at_most else min)(races, key=lambda race: ratio(race.turns[over], race.turns[under]))
    measured, where = (
        ratio(worst.turns[over], worst.turns[under]),
        beside_floor(worst, over if at_most else under),
    )
    return [Target(name, measured, goal, aim, at_most, where)]
