"""System programs that some tests need."""

import os
import shutil

import pytest

DEBIAN_PACKAGES = {
    "bwrap": "bubblewrap",
    "initdb": "postgresql",
    "ps": "procps",
    "rg": "ripgrep",
    "tinyproxy": "tinyproxy-bin",
}


def require(program):
    """The program's path. Without it the test fails in CI, and elsewhere is left out by name."""
    if path := shutil.which(program):
        return path
    remedy = f"needs {program}: apt-get install {DEBIAN_PACKAGES.get(program, program)}"
    if os.environ.get("CI"):
        pytest.fail(remedy)
    pytest.skip(remedy)
