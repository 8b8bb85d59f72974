"""The benchmarks' parts that have targets, at toy sizes. No test here looks at a time."""

import pytest
import torch
from benchmarks import goals, many_tables, runs, tables
from benchmarks.many_tables import Tables
from benchmarks.speed import Race
from benchmarks.targets import Target, at_worst
from benchmarks.workloads import ADAM, GPU_WORKLOADS, SPARSE_ADAM, Captured, Workload

from sparsewise import backends

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOYS = [Workload(50, 4, 20, zipf=True), Workload(50, 4, 5, zipf=False, bag=4)]
TOY_TABLES = [Tables.of([3, 40, 9], 4, 6), Tables.of([3, 40, 9], 4, 6, bag=2, power=1.05)]
TOO_BIG = Workload(10**12, 128, 1, zipf=False)


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(goals, "bytes_a_second", lambda device: 1e9)
    monkeypatch.setattr(runs, "STEPS_TO_SETTLE", 3)
    monkeypatch.setattr(runs.gc, "collect", lambda: 0)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(runs, "peak_bytes", lambda contender, work, device: 900)
    with backends.using("auto" if DEVICE.type == "cuda" else "torch"):  # which compiles nothing
        yield


def findings(part, *workloads):
    found = list(part(2, DEVICE, *workloads))
    targets = [each for each in found if isinstance(each, Target)]
    return "\n".join(each for each in found if isinstance(each, str)), targets


@pytest.mark.parametrize(
    ("part", "work", "goals_set"),
    [
        (goals.gpu_step, TOYS, [1.5, 1.5, 5, 10]),
        (goals.many, TOY_TABLES, [5, 5]),
        (goals.nvidia, TOY_TABLES[1], [1.35, 1.35]),
        (goals.gpu_memory, TOYS[0], [1.08, 1.1, 1]),
    ],
)
def test_a_part_gives_its_workloads_their_floors_and_its_targets(part, work, goals_set):
    text, targets = findings(part, work)
    assert "| floor |" in text
    assert all(f"| {each} |" in text for each in (work if isinstance(work, list) else [work]))
    assert [target.goal for target in targets] == goals_set
    assert len(tables.of_targets(targets).splitlines()) == 2 + len(targets)


def test_a_workload_that_does_not_fit_is_skipped_in_words():
    text, targets = findings(goals.gpu_step, [TOO_BIG, TOYS[0]])
    assert f"Skipped {TOO_BIG}: it needs 2,048,000.0 GB" in text
    assert "worst of 1 " in targets[0].name
    assert findings(goals.gpu_step, [TOO_BIG])[1] == findings(goals.gpu_memory, TOO_BIG)[1] == []


def test_contenders_that_do_not_fit_together_run_in_groups(monkeypatch):
    monkeypatch.setattr(runs, "room_for", lambda work, device: 2)
    race = runs.race(many_tables.CONTENDERS, TOY_TABLES[0], 3, DEVICE, 1e9)
    assert {name: len(turns) for name, turns in race.turns.items()} == dict.fromkeys(
        many_tables.CONTENDERS, 3
    )


def test_a_cpu_says_which_parts_it_skips():
    (text,) = goals.measure(["speed", "nvidia", "gpu-step"], 2, torch.device("cpu"))
    assert text.startswith("Skipped without a GPU: gpu-step, nvidia.")


def test_a_target_is_judged_on_the_worst_workload():
    races = [
        Race(work, {SPARSE_ADAM: [6.0, 6.0], ADAM: [ms, ms]}, {ADAM: 0.5})
        for work, ms in zip(TOYS, (1.0, 3.0), strict=True)
    ]
    (faster,) = at_worst("faster", races, SPARSE_ADAM, ADAM, 2.5, 4)
    (slower,) = at_worst("slower", races, ADAM, SPARSE_ADAM, 0.5, None, at_most=True)
    where = f"{TOYS[1]}: 3.000 ms, floor 0.500"
    assert tables.of_targets([faster, slower]).splitlines()[2:] == [
        f"| faster | 2 | at least 2.5 | 4 | **no** | {where} |",
        f"| slower | 0.5 | at most 0.5 |  | yes | {where} |",
    ]


def test_a_captured_step_is_given_each_batch():
    total = torch.zeros(20, dtype=torch.int64, device=DEVICE)
    step = Captured(lambda work, device: lambda ids, upstream: total.add_(ids), TOYS[0], DEVICE.type)
    total.zero_()
    batches = [TOYS[0].fresh_ids().to(DEVICE) for _ in range(3)]
    for ids in batches:
        step(ids, None)
    assert torch.equal(total, sum(batches))


@pytest.mark.parametrize("power", [1, 1.05])
def test_ids_follow_the_power_law_within_their_own_table(power):
    ids = Tables.of([3, 1000], 4, 50_000, power=power).fresh_ids()
    assert ids[:, 0].unique().tolist() == [0, 1, 2] and ids.max() < 1000

    def mass(end):
        return torch.linspace(1, end, 100_000).pow(-power).mean().item() * (end - 1)

    assert ids[:, 1].bincount().max().item() / len(ids) == pytest.approx(mass(2) / mass(1001), rel=0.04)


def test_the_workloads_are_those_of_the_targets():
    assert (len(GPU_WORKLOADS), many_tables.NVIDIA.outputs) == (9, 1_048_570)
    assert {len(work.sizes) for work in many_tables.WORKLOADS} == {26, 100}


def test_the_counts_are_of_the_gpu_kernels_with_or_without_a_gpu():
    pytest.importorskip("triton")
    text, (target,) = findings(goals.launches_and_waits)
    rows = {name: cells for name, *cells in (line.strip("| ").split(" | ") for line in text.splitlines())}
    launches = {name: int(rows[name][0].split(",")[0]) for name in (SPARSE_ADAM, ADAM)}
    assert 0 < launches[ADAM] <= launches[SPARSE_ADAM] * 0.6
    assert rows["capturable=True"][0].endswith(", 0") and target.measured == 1
