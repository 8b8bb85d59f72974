"""Sliders over a function that draws a figure."""

import base64
import html
import io
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets
import matplotlib.pyplot as plt
from IPython.display import display
from matplotlib.figure import Figure

from sparsewise.course.tracebacks import format_error

TEST_VARIABLE = "SPARSEWISE_TEST_SLIDERS"
FRAMES_VARIABLE = "SPARSEWISE_FRAMES"  # frames.py sets it, and reads the output of the type below
FRAMES_MIME = "application/vnd.sparsewise.frames+json"
MOST_SETTINGS = 64  # of one figure's sliders together: the site holds a picture for each
WAKE_UP = (
    "Run the chapter to move the sliders: in JupyterLab, choose Run ▸ Run All Cells. "
    "They need a running kernel, and a reload loses them unless you have saved."
)


class Slider:
    """A slider over `values`, in order. It starts at `start`, or at the first value.

    >>> Slider([10, 1_000, 100_000], start=1_000, label="rows").describe("n")
    'rows = 1,000 (from 10 to 100,000)'
    """

    def __init__(self, values: Iterable[Any], start: Any = None, label: str | None = None) -> None:
        self.values = list(values)
        if len(self.values) < 2:
            raise ValueError("A slider needs at least two values.")
        self.start = self.values[0] if start is None else start
        if self.start not in self.values:
            raise ValueError(f"The slider starts at {start!r}, which is not one of its values.")
        self.label = label

    def describe(self, name: str) -> str:
        first, last = _show(self.values[0]), _show(self.values[-1])
        return f"{self.label or name} = {_show(self.start)} (from {first} to {last})"

    def for_site(self, name: str) -> dict[str, Any]:
        label = self.label or name.replace("_", " ")
        return {"label": label, "values": [*map(_show, self.values)], "start": self.values.index(self.start)}

    def widget(self, name: str) -> ipywidgets.SelectionSlider:
        return ipywidgets.SelectionSlider(
            options=[(_show(value), value) for value in self.values],
            value=self.start,
            description=self.label or name.replace("_", " "),
            continuous_update=False,
            style={"description_width": "12em"},
            layout={"width": "38em", "max_width": "100%"},
        )


def explore(draw: Callable[..., Figure], **sliders: Slider) -> None:
    """Show `draw(**values)` under one slider for each argument, and redraw it when a slider is released.

    Without a kernel the reader sees the first figure and what to run. An error in a widget's callback
    fails no test, so with SPARSEWISE_TEST_SLIDERS=1 `draw` is also called at both ends of each slider.
    """
    if os.environ.get(FRAMES_VARIABLE) == "1":
        _display_frames(draw, sliders)
        return
    start = {name: slider.start for name, slider in sliders.items()}
    if os.environ.get(TEST_VARIABLE) == "1":
        settings_of(sliders)
        for name, slider in sliders.items():
            for end in (slider.values[0], slider.values[-1]):
                if end != slider.start:
                    _render(draw, {**start, name: end})
    first_png = _render(draw, start)

    # What changes lives in widgets, whose state a reloaded page gets back from the kernel.
    widgets = {name: slider.widget(name) for name, slider in sliders.items()}
    picture = ipywidgets.Image(value=first_png, layout={"max_width": "100%", "align_self": "flex-start"})
    problem = ipywidgets.HTML()

    def redraw(_change: object) -> None:
        try:
            picture.value = _render(draw, {name: widget.value for name, widget in widgets.items()})
            problem.value, picture.layout.display = "", None
        except Exception as error:  # JupyterLab would hide it in the log console
            problem.value, picture.layout.display = f"<pre>{html.escape(format_error(error))}</pre>", "none"

    for widget in widgets.values():
        widget.observe(redraw, names="value")
    live = ipywidgets.VBox([*widgets.values(), picture, problem])
    live.add_class(f"live-{live.model_id}")
    display(live)
    settings = "; ".join(slider.describe(name.replace("_", " ")) for name, slider in sliders.items())
    _display_still(first_png, f"{WAKE_UP} Shown here: {settings}.", live.model_id)


def settings_of(sliders: dict[str, Slider]) -> list[dict[str, Any]]:
    """Every combination of the sliders' values. The last slider changes fastest."""
    count = math.prod(len(slider.values) for slider in sliders.values())
    if count > MOST_SETTINGS:
        raise ValueError(
            f"These sliders have {count:,} settings, and the site draws at most {MOST_SETTINGS} ahead. "
            "Give them fewer values."
        )
    combinations = itertools.product(*(slider.values for slider in sliders.values()))
    return [dict(zip(sliders, values, strict=True)) for values in combinations]


def _display_frames(draw: Callable[..., Figure], sliders: dict[str, Slider]) -> None:
    frames = []
    for setting in settings_of(sliders):
        try:
            frames.append(base64.b64encode(_render(draw, setting)).decode())
        except Exception as error:
            raise RuntimeError(f"The figure cannot be drawn at {setting}: {error!r}") from error
    described = [slider.for_site(name) for name, slider in sliders.items()]
    display({FRAMES_MIME: {"sliders": described, "frames": frames}}, raw=True)


def _display_still(png: bytes, note: str, key: str) -> None:
    """Ordinary outputs, which outlive the kernel. The page hides them for as long as the widget `key` works."""
    style = f"""<style>
    body:has(.live-{key}:not(.jupyter-widgets-disconnected)) .still-{key},
    .live-{key}.jupyter-widgets-disconnected,
    .jp-OutputArea-child:has(+ * p.still-{key}) .jp-OutputArea-output:not(:has(*)) {{ display: none; }}
    </style>"""  # the last of the three is JupyterLab's "model not found"
    text = f'{style}<p class="still-{key}"><em>{html.escape(note)}</em></p>'
    display({"text/html": text, "text/plain": note}, raw=True)
    encoded = base64.b64encode(png).decode()
    image = f'<img class="still-{key}" alt="The figure" src="data:image/png;base64,{encoded}">'
    display({"text/html": image, "image/png": encoded, "text/plain": "<Figure>"}, raw=True)


def drop_live_parts(data: dict[str, str]) -> None:
    """Leave of one of `explore`'s outputs the plain note or figure, which is the same in every run."""
    text = data.get("text/html", "")
    if text.startswith('<img class="still-'):
        del data["text/html"]
    elif note := re.search(r'</style><p class="still-\w+">(.*)', text, re.DOTALL):
        data["text/html"] = f"<p>{note[1]}"


def _render(draw: Callable[..., Figure], values: dict[str, Any]) -> bytes:
    already_open = set(plt.get_fignums())
    try:
        figure = draw(**values)
        if not isinstance(figure, Figure):
            raise TypeError(f"The function must return its matplotlib figure, not {type(figure).__name__}.")
        png = io.BytesIO()
        figure.savefig(png, format="png", bbox_inches="tight")
    finally:  # the notebook would show an open figure a second time
        for number in set(plt.get_fignums()) - already_open:
            plt.close(number)
    return png.getvalue()


def _show(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:g}"
