"""The source stays valid for Python 3.12, which CUDA container images provide."""

import ast

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("directory", ["adam_optax", "benchmarks", "examples", "tests"])
def test_source_parses_as_python_3_12(directory):
    paths = sorted((ROOT / directory).rglob("*.py"))
    assert paths
    for path in paths:
        ast.parse(path.read_text("utf-8"), path, feature_version=(3, 12))
