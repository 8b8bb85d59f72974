"""A chapter's page shows the lesson and little else. Folded cells are not on the page."""

import ast
import re
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell

from sparsewise.course.saving import FOLDED

CHAPTERS = sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))
LINES_TO_THE_FAILURE, LINES_IN_A_CELL, COLUMNS = 30, 22, 88  # blank lines do not count
PLOT_CODE = r"\bmatplotlib\b|\bplt\.|\b(?:ax|axes|figure|sheet)\.\w+\(|\b(?:subplots|draw_table|Sheet)\("


def shown_code(cells):
    code = [cell for cell in cells if cell.cell_type == "code"]
    return [cell for cell in code if not FOLDED & set(cell.metadata.get("tags", []))]


def length(cell):
    return sum(bool(line.strip()) for line in cell.source.splitlines())


def shown_lines(cells):
    return [line for cell in shown_code(cells) for line in cell.source.splitlines()]


def late_failure(cells):
    """A failure that raises nothing is in the cell that is tagged `failure`."""
    if not any(re.search(r"(?m)^## Symptom", cell.source) for cell in cells):
        return []
    lines = 0
    for cell in shown_code(cells):
        lines += length(cell)
        if "expect_error(" in cell.source or "failure" in cell.metadata.get("tags", []):
            return [f"the first failure ends on line {lines}"] if lines > LINES_TO_THE_FAILURE else []
    return ["no cell calls expect_error or is tagged `failure`"]


def long_cells(cells):
    long = [cell for cell in shown_code(cells) if length(cell) > LINES_IN_A_CELL]
    return [f"{length(cell)} lines: {cell.source.splitlines()[0]}" for cell in long]


def wide_lines(cells):
    return [line for line in shown_lines(cells) if len(line) > COLUMNS]


def plot_code(cells):
    return [line for line in shown_lines(cells) if re.search(PLOT_CODE, line)]


def stacked_closures(cells):
    """Functions that return a function of their own, and partials that are given partials."""
    found = []
    for node in (node for cell in shown_code(cells) for node in ast.walk(ast.parse(cell.source))):
        if isinstance(node, ast.FunctionDef):
            inner = {child.name for child in node.body if isinstance(child, ast.FunctionDef)}
            results = [child.value for child in node.body if isinstance(child, ast.Return)]
            if any(isinstance(value, ast.Lambda) or getattr(value, "id", "") in inner for value in results):
                found.append(node.name)
        elif isinstance(node, ast.Call) and re.match(r"partial\(.*\bpartial\(", ast.unparse(node)):
            found.append(ast.unparse(node))
    return found


def no_way_on(cells):
    leads_on = cells[-1].cell_type == "markdown" and re.search(r"(?ms)^\W*Next\b.*\]\(", cells[-1].source)
    return [] if leads_on else ['the last cell needs a line that starts with "Next", and a link']


RULES = {
    late_failure: "x = 1\n" * 30 + "with expect_error(KeyError): pass",
    long_cells: "x = 1\n" * 23,
    wide_lines: "x = " + "1" * 85,
    plot_code: "axes.plot(losses)",
    stacked_closures: "def make():\n    def step(): pass\n    return step",
    no_way_on: "x = 1",
}


@pytest.mark.parametrize("path", CHAPTERS, ids=lambda path: path.stem)
def test_the_chapter_keeps_the_page_rules(path):
    cells = nbformat.read(path, as_version=4).cells
    faults = [f"{rule.__name__}: {fault}" for rule in RULES for fault in rule(cells)]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_each_rule_finds_a_page_that_breaks_it(rule):
    assert rule([new_markdown_cell("## Symptom"), new_code_cell(RULES[rule])])
