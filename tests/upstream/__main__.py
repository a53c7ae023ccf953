"""Runs the tests in optax's wheel that touch Adam: `python -m tests.upstream [pytest options]`."""

import os
import re
import sys
from pathlib import Path

import optax
import pytest

root = Path(optax.__file__).parent
files = [
    str(path)
    for path in sorted(root.rglob("*_test.py"))
    if re.search("adam|amsgrad|muon|galore", path.read_text())
]
options = ["-p", "tests.upstream.swap", "-p", "no:cacheprovider", "-c", os.devnull, "--rootdir", str(root)]
sys.exit(pytest.main([*options, *sys.argv[1:], *files]))
