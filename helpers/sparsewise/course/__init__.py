"""What only the notebooks use: data, models, plots, sliders and exercises. Needs the `course` extra."""

from sparsewise.course.exercises import Exercise, exercise
from sparsewise.course.plots import COLORS
from sparsewise.course.settings import Run, start
from sparsewise.course.sliders import Slider, explore
from sparsewise.course.timing import median_ms, time_ms
from sparsewise.course.tracebacks import expect_error

__all__ = [
    "COLORS",
    "Exercise",
    "Run",
    "Slider",
    "exercise",
    "expect_error",
    "explore",
    "median_ms",
    "start",
    "time_ms",
]
