import ast
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from sparsewise.course import interpreter

CHAPTERS = sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", CHAPTERS, ids=lambda path: path.stem)
def test_each_listed_size_is_still_in_its_chapter(path):
    notebook = nbformat.read(path, as_version=4)
    interpreter.shrink(notebook, path)
    assert all(ast.parse(cell.source) for cell in notebook.cells if cell.cell_type == "code")


def test_only_code_changes_and_a_stale_line_is_refused(tmp_path):
    (tmp_path / interpreter.FILE_NAME).write_text('[01_a]\n"range(400)" = "range(4)"\n[02_b]\n"x" = "y"')
    notebook = new_notebook(cells=[new_markdown_cell("range(400)"), new_code_cell("x = range(400)")])
    interpreter.shrink(notebook, tmp_path / "01_a.ipynb")
    assert [cell.source for cell in notebook.cells] == ["range(400)", "x = range(4)"]
    with pytest.raises(ValueError, match=r"'range\(400\)' once in 01_a.ipynb, but it is there 0 times"):
        interpreter.shrink(notebook, tmp_path / "01_a.ipynb")
