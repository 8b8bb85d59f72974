import subprocess
import sys
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup

from sparsewise.course.error_index import PROBLEMS, find

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site") / "html"
    options = ["--quiet", "--fail-on-warning", "--conf-dir", "docs/site", ".", folder]
    built = subprocess.run(
        [sys.executable, "-m", "sphinx", *options], cwd=ROOT, capture_output=True, text=True
    )
    assert built.returncode == 0, built.stderr
    return folder


@pytest.fixture
def phone(browser):
    page = browser.new_page(viewport={"width": 375, "height": 700}, offline=True)
    page.set_default_timeout(120_000)
    yield page
    page.close()


@cache
def parse(page):
    return BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser")


@cache
def anchors(page):
    return {tag["id"] for tag in parse(page).select("[id]")}


def test_no_internal_link_is_dead(site):
    dead, checked = [], 0
    for page in site.rglob("*.html"):
        for tag in parse(page).select("[href], [src]"):
            link = urlsplit(tag.get("href") or tag.get("src") or "")
            if link.scheme or link.netloc:
                continue
            checked += 1
            target = (page.parent / unquote(link.path)).resolve() if link.path else page
            if not target.is_file() or (link.fragment and unquote(link.fragment) not in anchors(target)):
                dead.append(f"{page.name}: {link.geturl()}")
    assert dead == [] and checked > 500


def test_every_chapter_and_page_is_in_the_menu_and_the_search_index(site):
    menu = {link["href"] for link in parse(site / "README.html").select(".sidebar-tree a")}
    sources = [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("docs/*.md"), ROOT / "CHANGELOG.md"]
    assert menu == {path.relative_to(ROOT).with_suffix(".html").as_posix() for path in sources}
    assert "addcmul_" in (site / "searchindex.js").read_text(encoding="utf-8")
    assert parse(site / "index.html").a["href"] == "README.html"


def test_a_slider_leaves_a_figure_and_a_solution_is_folded(site):
    page = parse(site / "notebooks/12_link_prediction.html")
    (slider,) = (cell for cell in page.select("div.cell") if "course.explore(" in cell.text)
    assert len(slider.select("img")) == 1
    assert any("def solution" in folded.text for folded in page.select("details:not([open])"))
    assert page.text.count("Show the solution") == 1


def offered(page):
    links = page.locator(".error-match a").evaluate_all("links => links.map(link => link.href)")
    return [Path(unquote(urlsplit(link).path)).stem for link in links]


def chapters(pasted):
    return [name for problem in find(pasted) for name in problem.chapters]


def test_the_search_leads_from_a_whole_error_line_to_its_chapter(site, phone, shown_errors):
    phone.set_viewport_size({"width": 1400, "height": 800})
    phone.goto((site / "docs/api.html").as_uri())
    for line in [*dict.fromkeys(line for _, line in shown_errors), "SparseCUDA", "CUDA out of memory"]:
        phone.get_by_label("Search", exact=True).fill(line)
        with phone.expect_navigation():
            phone.keyboard.press("Enter")
        assert offered(phone) == chapters(line) != []
        assert not phone.get_by_text("did not match").is_visible()
    phone.locator(".error-match a").first.click()
    assert phone.locator("article h1").inner_text().startswith("06")


@pytest.mark.parametrize("name", ["docs/errors.html", "notebooks/00_start_here.html"])
def test_the_paste_box_agrees_with_the_notebook_on_every_wording(
    site, phone, pasted_errors, described_symptoms, name
):
    phone.goto((site / name).as_uri())
    for line in [
        *pasted_errors,
        *described_symptoms,
        *(line for problem in PROBLEMS for line in problem.lines),
        "sparse",
    ]:
        phone.get_by_placeholder("Paste your error").fill(line)
        assert offered(phone) == chapters(line), line
        assert phone.locator(".error-matches img").count() == 0


def test_an_unknown_error_leads_to_the_index(site, phone):
    phone.goto((site / "notebooks/00_start_here.html").as_uri())
    phone.get_by_placeholder("Paste your error").fill("KeyError: 'shoe'")
    phone.get_by_role("link", name="the whole index").click()
    assert phone.locator("article h1").inner_text().startswith("Index of errors")


def test_on_a_phone_or_a_laptop_no_page_scrolls_sideways_nor_does_code_or_an_error(site, phone):
    boxes = "html, .cell_input pre, article blockquote, #if-you-came-with-a-problem .table-wrapper"
    too_wide = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.tagName)"
    for page in [site / "README.html", *site.glob("docs/*.html"), *site.glob("notebooks/*.html")]:
        phone.goto(page.as_uri())
        for width in 375, 1280:
            phone.set_viewport_size({"width": width, "height": 700})
            assert phone.locator(boxes).evaluate_all(too_wide) == [], (page.name, width)


def test_on_a_phone_a_wrapped_line_of_code_stays_inside_its_indentation(site, phone):
    phone.goto((site / "notebooks/14_gpu_step.html").as_uri())
    starts_of_rows = """lines => lines.map(line => {
        const text = document.createRange();
        text.selectNodeContents(line);
        const boxes = [...text.getClientRects()].filter(box => box.width > 0);
        const wrapped = boxes.filter(box => box.top > boxes[0].top + 5).map(box => box.left - boxes[0].left);
        return [line.textContent, Math.min(...wrapped), parseFloat(getComputedStyle(line).fontSize)];
    })"""
    lines = phone.locator(".cell .code-line:visible").evaluate_all(starts_of_rows)
    wrapped = [(text, left / size) for text, left, size in lines if text.startswith("    ") and left < 375]
    assert wrapped
    for text, ems in wrapped:  # a column is 0.6 em wide
        assert ems > 0.6 * (len(text) - len(text.lstrip(" "))), text
