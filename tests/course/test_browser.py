"""A reader's first minutes, from `make lab` on, in the real JupyterLab and a real browser."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from playwright.sync_api import expect

from sparsewise.course.saving import KERNELSPEC

ROOT = Path(__file__).parents[2]
CHAPTER = "12_link_prediction.ipynb"  # is only read
SMALL = "00_small.ipynb"  # is run, twice
SMALL_CELL = """\
from sparsewise import course

def draw(rows):
    figure, axes = course.plots.subplots()
    axes.bar(["rows"], [rows])
    return figure

with course.expect_error(KeyError, "lost"):
    {}["lost"]
course.explore(draw, rows=course.Slider([64, 1_024, 65_536], start=1_024))"""
WAKE_UP = "Run the chapter to move the sliders"

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


@pytest.fixture
def printed_url(tmp_path):
    """The URL that `make lab` prints in a copy of the course, with none of the developer's own settings."""
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    small = new_notebook(cells=[new_code_cell(SMALL_CELL)], metadata={"kernelspec": KERNELSPEC})
    nbformat.write(small, tmp_path / "notebooks" / SMALL)
    shutil.copy(ROOT / "Makefile", tmp_path)
    jupyter = tmp_path / ".venv/bin/jupyter"
    jupyter.parent.mkdir(parents=True)
    jupyter.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m jupyter "$@"\n')
    jupyter.chmod(0o755)

    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    folders = {name: tmp_path / f".{name}" for name in names}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = {"ip": "127.0.0.1", "port": probe.getsockname()[1]}
    offline = {
        "open_browser": False,
        "news_url": None,
        "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "extension_manager": "readonly",
    }
    config = folders["JUPYTER_CONFIG_DIR"] / "jupyter_server_config.json"
    config.parent.mkdir()
    config.write_text(json.dumps({"ServerApp": server, "LabApp": offline}))

    log = tmp_path / "lab.log"
    command = ["make", "lab", "--assume-old=.venv/.installed"]
    options = {"cwd": tmp_path, "env": {**os.environ, **folders}, "start_new_session": True}
    with log.open("w") as output, subprocess.Popen(command, stderr=output, **options) as lab:
        try:
            deadline = time.monotonic() + 120
            while not (found := re.search(r"(http://\S+token=\w+)\s", log.read_text())):
                assert lab.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield found[1]
        finally:
            os.killpg(lab.pid, signal.SIGTERM)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 1000})
    page.set_default_timeout(120_000)
    page.on("dialog", lambda dialog: dialog.accept())  # "Leave this page?"
    # JupyterLab counts a notebook as changed once its kernel has started, and asks before it closes it.
    page.add_locator_handler(page.get_by_role("button", name="Discard"), lambda button: button.click())
    expect.set_options(timeout=120_000)
    return page


class Reader:
    def __init__(self, page):
        self.page = page
        self.cell = page.locator(".jp-CodeCell:visible", has_text="course.explore(")
        self.figure = self.cell.locator(".jp-OutputArea img:visible")
        self.handle = self.cell.locator(".noUi-handle")
        self.note = self.cell.get_by_text(WAKE_UP)

    def choose(self, menu, item):
        self.page.get_by_role("menuitem", name=menu, exact=True).click()
        self.page.locator(".lm-Menu").get_by_text(item, exact=True).click()

    def open_chapter(self, name=SMALL):
        self.page.locator(".jp-DirListing-item", has_text=name).dblclick()

    def wait_for_the_kernel(self):
        indicator = self.page.locator(".jp-Notebook-ExecutionIndicator:visible")
        expect(indicator).to_have_attribute("data-status", "idle")

    def run_all(self):
        self.wait_for_the_kernel()
        self.choose("Run", "Run All Cells")
        expect(self.handle).to_be_visible()
        expect(self.page.locator(".jp-InputPrompt", has_text="*")).to_have_count(0)

    def save(self):
        self.choose("File", "Save Notebook")
        expect(self.page.locator(".lm-TabBar-tab.jp-mod-dirty", has_text=SMALL)).to_have_count(0)

    def drags_and_sees_a_new_figure(self, to):
        expect(self.handle).to_be_visible()
        expect(self.note).to_be_hidden()
        expect(self.figure).to_have_count(1)
        before = self.picture()
        track = self.cell.locator(".noUi-base").bounding_box()
        self.handle.hover()
        self.page.mouse.down()
        self.page.mouse.move(track["x"] + {"64": -20, "65,536": track["width"] + 20}[to], track["y"], steps=3)
        self.page.mouse.up()
        expect(self.cell.locator(".widget-readout")).to_have_text(to)
        deadline = time.monotonic() + 120
        while self.picture() == before:
            assert time.monotonic() < deadline, "the figure stayed as it was"
            time.sleep(0.1)

    def picture(self):
        return self.figure.evaluate("async image => [...await (await fetch(image.src)).bytes()]")

    def sees_the_figure_and_what_to_run(self):
        expect(self.note).to_be_visible()
        expect(self.figure).to_have_count(1)
        expect(self.handle).to_be_hidden()


def test_a_slider_works_through_a_reload_a_reopening_and_a_restart(printed_url, page):
    reader = Reader(page)
    page.goto(printed_url)
    expect(page.locator(".jp-Notebook h1")).to_contain_text("00")

    page.set_viewport_size({"width": 1280, "height": 14_000})  # JupyterLab draws only the cells in view
    reader.open_chapter(CHAPTER)
    reader.sees_the_figure_and_what_to_run()
    expect(page.locator(".jp-InputPlaceholder", has_text="Solution")).to_be_visible()
    text = page.locator(".jp-Notebook:visible").inner_text()
    assert "Answer" in text and "def solution" not in text and "high precision costs" not in text
    too_wide = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).map(box => box.innerText)"
    code = page.locator(".jp-CodeCell .cm-scroller:visible")
    assert code.count() > 10 and code.evaluate_all(too_wide) == []
    reader.choose("File", "Close Tab")
    page.set_viewport_size({"width": 1280, "height": 1000})

    reader.open_chapter()
    reader.run_all()
    errors = page.locator("[data-mime-type='application/vnd.jupyter.stderr']:visible")
    expect(errors).to_have_count(1)  # the lesson's
    reader.drags_and_sees_a_new_figure("65,536")

    reader.save()
    page.reload()
    reader.drags_and_sees_a_new_figure("64")

    reader.save()
    reader.choose("File", "Close Tab")
    expect(reader.cell).to_have_count(0)
    reader.open_chapter()
    reader.drags_and_sees_a_new_figure("65,536")

    reader.choose("Kernel", "Restart Kernel…")
    page.locator(".jp-Dialog .jp-mod-accept").click()
    reader.sees_the_figure_and_what_to_run()

    reader.save()
    page.reload()
    reader.sees_the_figure_and_what_to_run()
    expect(reader.cell.get_by_text("model not found")).to_have_count(1)
    expect(reader.cell.get_by_text("model not found")).to_be_hidden()

    reader.run_all()
    reader.drags_and_sees_a_new_figure("64")

    page.reload()  # without saving
    reader.sees_the_figure_and_what_to_run()
    expect(reader.note).to_contain_text("a reload loses them unless you have saved")
