"""The static site's sliders, on one small chapter: drawn ahead, cached, and moved in a real browser."""

import io
import itertools
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from PIL import Image

from sparsewise.course import frames, sliders
from sparsewise.course.saving import KERNELSPEC

ROOT = Path(__file__).parents[2]
MARKUP = '<img src=x onerror="document.title=1"> & "b"'
# A frame is one colour, which says what it was drawn for.
CHAPTER = f"""\
from matplotlib.figure import Figure
from sparsewise import course

def draw(red, green):
    figure = Figure(figsize=(9, 2), facecolor=(red / 255, (150 if green == {MARKUP!r} else 50) / 255, 0))
    figure.add_subplot().axis("off")
    return figure
"""
EXPLORE = f"""\
red = course.Slider([0, 100, 200], start=100)
course.explore(draw, red=red, green=course.Slider(["plain", {MARKUP!r}], label={MARKUP!r}))"""


def small_chapter(code=CHAPTER, prose="# 01 A chapter", last="print(1)"):
    still = [new_output("display_data", {"text/plain": text}) for text in (sliders.WAKE_UP, "<Figure>")]
    cells = [new_markdown_cell(prose), new_code_cell(code), new_code_cell(EXPLORE, outputs=still)]
    metadata = {"kernelspec": KERNELSPEC, "language_info": {"name": "python"}}
    return new_notebook(cells=[*cells, new_code_cell(last)], metadata=metadata)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a project")
    (folder / "notebooks").mkdir()
    (folder / "README.md").write_text("# Home\n")
    nbformat.write(small_chapter(last="never_run()"), folder / "notebooks/01_small.ipynb")
    assert frames.main([f"--notebooks={folder / 'notebooks'}", f"--cache={folder / frames.CACHE}"]) == 0
    options = ["--quiet", "--fail-on-warning", "--conf-dir", ROOT / "docs/site", folder, folder / "site"]
    subprocess.run([sys.executable, "-m", "sphinx", *options], check=True)
    return folder


@pytest.fixture
def visit(project, browser):
    def opened(**options):
        page = browser.new_page(offline=True, **options)
        page.goto((project / "site/notebooks/01_small.html").as_uri())
        return page

    return opened


def colour(page):
    """The red and green at the middle of the figure, as it is on the screen."""
    picture = page.locator(".sliders img")
    picture.evaluate("image => image.decode()")
    shot = Image.open(io.BytesIO(picture.screenshot())).convert("RGB")
    return shot.getpixel((shot.width // 2, shot.height // 2))[:2]


def test_the_keyboard_reaches_every_setting_and_text_stays_text(visit):
    page = visit(viewport={"width": 1280, "height": 800})
    assert colour(page) == (100, 50) and sliders.WAKE_UP not in page.content()
    red, green = page.get_by_role("slider", name="red"), page.get_by_role("slider", name=MARKUP)
    for (moves, shade), (key, tint) in itertools.product(
        enumerate([0, 100, 200]), [("Home", 50), ("End", 150)]
    ):
        red.press("Home")
        for _ in range(moves):
            page.keyboard.press("ArrowRight")
        page.keyboard.press("Tab")
        page.keyboard.press(key)
        assert colour(page) == (shade, tint)
    assert page.locator(".sliders output").all_inner_texts() == ["200", MARKUP]
    assert green.get_attribute("aria-valuetext") == MARKUP
    assert page.locator(".sliders img").count() == 1

    page.goto(page.url.replace("notebooks/01_small", "README"))
    page.go_back()
    assert colour(page)[0] == [0, 100, 200][int(red.input_value())]


def test_a_finger_moves_it_on_a_phone(visit):
    page = visit(viewport={"width": 375, "height": 700}, has_touch=True, is_mobile=True)
    red = page.get_by_role("slider", name="red")
    track = red.bounding_box()
    red.tap(position={"x": track["width"] - 5, "y": track["height"] / 2})
    assert colour(page) == (200, 50) and track["height"] >= 44
    assert page.locator(".sliders img").bounding_box()["width"] <= 375
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_without_scripts_the_first_figure_stays(visit):
    page = visit(java_script_enabled=False)
    assert page.get_by_role("slider", name="red").is_disabled()
    assert page.locator(".sliders img").get_attribute("src").endswith("/0-2.png")


def test_frames_are_drawn_again_only_if_what_they_depend_on_changes(project, monkeypatch):
    cache = project / frames.CACHE
    assert not frames.draw_ahead(project / "notebooks/01_small.ipynb", cache)

    def is_cached(notebook):
        return frames.folder_for("01_small", notebook, cache).exists()

    assert is_cached(small_chapter(prose="# Other words", last="other_code()"))
    assert not is_cached(small_chapter(code=CHAPTER.replace("255", "256")))
    monkeypatch.setattr(frames, "_library_key", lambda: ["another version"])
    assert not is_cached(small_chapter())


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_git_ignores_the_frames():
    paths = [str(frames.CACHE / "01_small/key/0-0.png"), "site/_frames/01_small/key/0-0.png"]
    assert subprocess.check_output(["git", "check-ignore", *paths], cwd=ROOT, text=True).split() == paths


def test_a_setting_that_cannot_be_drawn_is_named_and_too_many_are_refused(monkeypatch):
    monkeypatch.setenv(sliders.FRAMES_VARIABLE, "1")
    with pytest.raises(RuntimeError, match=r"cannot be drawn at \{'x': 0\}: ZeroDivisionError"):
        sliders.explore(lambda x: 1 / x, x=sliders.Slider([0, 1]))
    with pytest.raises(ValueError, match="have 81 settings, and the site draws at most 64"):
        sliders.explore(print, x=sliders.Slider(range(9)), y=sliders.Slider(range(9)))
