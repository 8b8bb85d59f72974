"""The cell that lets one chapter run alone on a hosted notebook such as Colab."""

import json

REPOSITORY = ""  # the course's public git URL; `make refresh` writes it into every chapter

_CELL = """\
# On Colab and the like, this installs the course. Where it is there, it does nothing.
import subprocess
import sys
from importlib import metadata

repository = {url}  # the course's git URL
if not any(metadata.distributions(name="sparsewise")):
    assert repository, "Expected the course's git URL in `repository`. Fill it in."
    command = [sys.executable, "-m", "pip", "install"]
    command.append(f"sparsewise[course] @ git+{{repository}}")
    command.append(f"torch=={{metadata.version('torch')}}")
    pip = subprocess.run(command, capture_output=True, text=True)
    assert pip.returncode == 0, (
        f"Expected pip to install the course beside this torch.\\n{{pip.stderr}}"
    )\
"""


def install_cell(repository: str = REPOSITORY) -> str:
    """It pins the host's torch, so that pip refuses rather than replace a build that fits the host's GPU."""
    return _CELL.format(url=json.dumps(repository, ensure_ascii=False))
