"""The measurements as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable

from benchmarks.memory import BASELINE, Peak
from benchmarks.speed import Race, Scaling, Turns, ratio
from benchmarks.targets import Target
from benchmarks.workloads import ADAGRAD, ADAM, BEHIND_TORCH, DENSE, FBGEMM, MATCH_DENSE, SPARSE_ADAM

_COMPARISONS = [
    (SPARSE_ADAM, BEHIND_TORCH),
    (SPARSE_ADAM, ADAM),
    (FBGEMM, ADAGRAD),
    (DENSE, MATCH_DENSE),
    (MATCH_DENSE, ADAM),
]


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _with_quartiles(turns: Turns) -> str:
    low, middle, high = statistics.quantiles(turns, n=4, method="inclusive")
    digits = 3 if middle < 1 else 2 if middle < 10 else 1
    return f"{middle:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def of_races(races: list[Race]) -> str:
    header = [str(race.work) for race in races]
    times = [[name, *(_with_quartiles(race.turns[name]) for race in races)] for name in races[0].turns]
    floors = [
        [f"floor for {name}", *(f"{race.floors[name]:.2f}" for race in races)] for name in races[0].floors
    ]
    ratios = [
        [f"{slower} ÷ {faster}", *(f"{ratio(race.turns[slower], race.turns[faster]):.2f}" for race in races)]
        for slower, faster in _COMPARISONS
        if slower in races[0].turns
    ]
    return (
        _table(["ms a step (quartiles)", *header], times + floors)
        + "\n\n"
        + _table(["ratio of times", *header], ratios)
    )


def of_scalings(scalings: list[Scaling]) -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for each in scalings:
        rows.setdefault((str(each.before), str(each.after)), []).append(f"{each.ratio:.2f}×")
    names = dict.fromkeys(each.contender for each in scalings)
    return _table(["from", "to", *names], ([*pair, *ratios] for pair, ratios in rows.items()))


def of_peaks(peaks: dict[str, Peak]) -> str:
    def cells(name: str, peak: Peak) -> list[str]:
        training, *others = ("" if size is None else f"{size / 1e9:.2f}" for size in peak)
        return [name, training, f"{peak.training / peaks[BASELINE].training:.2f}", *others]

    header = ["peak GB", "training", "÷ SGD's", "and saving", "loading and going on"]
    return _table(header, (cells(*each) for each in peaks.items()))


def of_delays(delays: dict[str, list[float]]) -> str:
    rows = ([mode, *(f"{each:.1f}" for each in seconds)] for mode, seconds in delays.items())
    return _table(["seconds to start", "first ever", "cached"], rows)


def of_runs(races: list[Race], comparisons: list[tuple[str, str]]) -> str:
    """A row for each workload."""
    names = list(races[0].turns)
    pairs = [pair for pair in comparisons if set(pair) <= set(names)]
    times = (
        [str(work), f"{floors[ADAM]:.3f}", *(_with_quartiles(turns[name]) for name in names)]
        for work, turns, floors in races
    )
    ratios = (
        [str(work), *(f"{ratio(turns[slower], turns[faster]):.2f}" for slower, faster in pairs)]
        for work, turns, _ in races
    )
    return (
        _table(["ms a step (quartiles)", "floor", *names], times)
        + "\n\n"
        + _table(["ratio of times", *(" ÷ ".join(pair) for pair in pairs)], ratios)
    )


def of_counts(counts: dict[str, dict[str, list[int]]]) -> str:
    names = dict.fromkeys(name for column in counts.values() for name in column)
    rows = (
        [name, *(", ".join(map(str, column.get(name, []))) for column in counts.values())] for name in names
    )
    return _table(["launches, waits a step on a GPU", *counts], rows)


def of_host_times(turns: dict[str, Turns]) -> str:
    rows = ([name, _with_quartiles(each)] for name, each in turns.items())
    return _table(["with null launches", "the host's ms a step (quartiles)"], rows)


def of_gpu_peaks(peaks: dict[str, int], table_bytes: int) -> str:
    rows = ([name, f"{size / 1e9:.2f}", f"{size / table_bytes:.3f}"] for name, size in peaks.items())
    return _table(["peak on the GPU", "GB", "÷ the table"], rows)


def of_targets(targets: list[Target]) -> str:
    def cells(target: Target) -> list[str]:
        goal = f"{'at most' if target.at_most else 'at least'} {target.goal:g}"
        aim = "" if target.aim is None else f"{target.aim:g}"
        met = "yes" if target.is_met else "**no**"
        return [target.name, f"{round(target.measured, 3):g}", goal, aim, met, target.where]

    return _table(["", "measured", "target", "aim", "met", "where"], map(cells, targets))
