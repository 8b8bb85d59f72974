"""Each chapter under papermill, with both ends of its sliders and a guard after each section.

With RERUN_SECTIONS=1 each chapter then runs its sections again, last to first, which takes twice as long.
"""

import os
from pathlib import Path

import pytest
import sections

from sparsewise.course import batch

ROOT = Path(__file__).parents[2]
OUT = ROOT / "out/test"
CHAPTERS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.stem)
def test_the_chapter_runs(chapter):
    OUT.mkdir(parents=True, exist_ok=True)
    parameters = {"out": str(OUT)} if batch.takes(chapter, "out") else {}
    rerun = os.environ.get("RERUN_SECTIONS") == "1"
    outcome = batch.execute(chapter, OUT / chapter.name, parameters, lambda copy: sections.guard(copy, rerun))
    assert outcome["status"] == "passed", f"{outcome['error']}\nSee {OUT / chapter.name}"
    assert outcome["figures"] or chapter.name.startswith("00")
