"""The Python blocks of the README and the docs run unmodified."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, read_python_blocks

PAGES = [path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if read_python_blocks(path)]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_every_block_of_a_page_runs(path, tmp_path):
    """A page's blocks form one program, whose assertions check the page's claims."""
    program = "\n".join(read_python_blocks(path))
    if "import torch" in program:
        pytest.importorskip("torch")
    environment = os.environ | ({"JAX_PLATFORMS": "cpu"} if "jax_num_cpu_devices" in program else {})
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, stderr=subprocess.PIPE, timeout=300
    )
    assert result.returncode == 0, result.stderr.decode()
