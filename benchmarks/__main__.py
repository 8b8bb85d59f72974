"""Speed and memory against the peers. This is `make bench`; docs/performance.md gives the method."""

from __future__ import annotations

import argparse
import multiprocessing.forkserver
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import figures, first_step, goals, memory, speed, tables
from sparsewise.course.plots import use_style
from sparsewise.course.settings import check_parameters, hardware, versions

PARTS = ["speed", "scaling", "first-step", "memory", *goals.PARTS]


def measure(parts: list[str], rounds: int, device: torch.device, out: Path) -> Iterator[str]:
    yield f"{hardware(device)}; " + ", ".join(f"{name} {version}" for name, version in versions().items())
    if "speed" in parts:
        yield f"Copy bandwidth: {speed.bytes_a_second(device) / 1e9:.0f} GB/s"
        races = speed.races(rounds, device)
        figures.of_races(races).savefig(out / "speed.png")
        yield tables.of_races(races)
    if "scaling" in parts:
        yield tables.of_scalings(speed.scalings(rounds, device))
    if "first-step" in parts and device.type == "cpu":
        yield tables.of_delays(first_step.delays())
    if "memory" in parts and (peaks := memory.peaks(device, out)):
        figures.of_peaks(peaks).savefig(out / "memory.png")
        yield tables.of_peaks(peaks)
    yield from goals.measure(parts, rounds, device)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=15, help="turns that each contender gets")
    parser.add_argument("--out", type=Path, default=Path("out/bench"))
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more, to give a spread")
    try:
        device = check_parameters(options.device, "small", 0)
    except ValueError as error:
        parser.error(str(error))
    multiprocessing.forkserver.ensure_running()  # while this process is still small
    torch.manual_seed(0)
    use_style()
    options.out.mkdir(parents=True, exist_ok=True)
    with (options.out / "results.md").open("w", encoding="utf-8") as results:
        for text in measure(options.only, options.rounds, device, options.out):
            for file in (None, results):
                print(text, end="\n\n", file=file, flush=True)
    print(f"Tables and figures are in {options.out}")


if __name__ == "__main__":
    main()
