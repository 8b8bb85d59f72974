"""A lone chapter on a host that has torch and Jupyter, but not the course."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

from sparsewise.course import hosted

ROOT = Path(__file__).parents[2]

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The Python of a fresh environment that sees every package of this one except sparsewise. It is offline."""
    preinstalled = tmp_path / "preinstalled"
    preinstalled.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "sparsewise" not in entry.name:
            (preinstalled / entry.name).symlink_to(entry)
    venv.create(tmp_path / "host", symlinks=True)
    (site_packages,) = tmp_path.glob("host/lib/*/site-packages")
    (site_packages / "host.pth").write_text(f"import site; site.addsitedir({str(preinstalled)!r})\n")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # pip reads 0 as "no isolation"
    monkeypatch.chdir(tmp_path)
    return tmp_path / "host/bin/python"


def publish(folder, edit=lambda pyproject: pyproject):
    """The URL of a git repository that holds the working tree's package."""
    shutil.copytree(
        ROOT / "helpers", folder / "helpers", ignore=shutil.ignore_patterns("__py*", "*.egg-info")
    )
    shutil.copy(ROOT / "README.md", folder)
    (folder / "pyproject.toml").write_text(edit((ROOT / "pyproject.toml").read_text(encoding="utf-8")))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    environment = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
    for command in (["init"], ["add", "."], ["commit", "-m", "Publish"]):
        subprocess.run(git + command, cwd=folder, env=environment, check=True, capture_output=True)
    return folder.as_uri().replace("file://", "file://localhost")  # an older pip wants a host


@needs_git
def test_a_lone_chapter_installs_the_course_and_keeps_the_hosts_torch(host, tmp_path, monkeypatch):
    kernel = tmp_path / "jupyter/kernels/host/kernel.json"
    kernel.parent.mkdir(parents=True)
    command = [str(host), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel.write_text(json.dumps({"argv": command, "display_name": "host", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))

    notebook = nbformat.read(ROOT / "notebooks/01_sparse_gradients.ipynb", as_version=4)
    (install,) = [cell for cell in notebook.cells if "install" in cell.metadata.get("tags", [])]
    install.source = hosted.install_cell(publish(tmp_path / "the course"))
    # Up to its first picture. The chapter's own test runs the rest.
    drawn = next(
        place for place, cell in enumerate(notebook.cells) if "pictures." in cell.source.split("\n")[-1]
    )
    notebook.cells[drawn + 1 :] = [new_code_cell("print(course.__file__, torch.__file__, sep='\\n')")]
    NotebookClient(notebook, kernel_name="host", timeout=300).execute()

    course_file, torch_file = map(Path, notebook.cells[-1].outputs[0].text.splitlines())
    assert course_file.is_relative_to(tmp_path / "host") and torch_file.is_relative_to(
        tmp_path / "preinstalled"
    )
    assert [path.name.split("-")[0] for path in tmp_path.glob("host/lib/*/*/*.dist-info")] == ["sparsewise"]


@needs_git
def test_a_torch_that_is_too_old_is_reported_and_not_replaced(host, tmp_path):
    url = publish(tmp_path / "course", lambda pyproject: pyproject.replace('"torch>=', '"torch>=99'))
    result = subprocess.run([host, "-c", hosted.install_cell(url)], capture_output=True, text=True)
    assert "Expected pip to install the course beside this torch" in result.stderr
    assert metadata.version("torch") in result.stderr


def test_without_a_url_the_cell_asks_for_one(host):
    result = subprocess.run([host, "-c", hosted.install_cell("")], capture_output=True, text=True)
    assert "AssertionError: Expected the course's git URL" in result.stderr


def test_where_the_course_is_installed_the_cell_does_nothing():
    cell = hosted.install_cell('file:///no/"such"/repository')
    result = subprocess.run([sys.executable, "-c", cell], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
