"""Coding agents from npm. `scripts/install-agents.sh` puts them beside the virtual environment."""

import os
import sys
from pathlib import Path

import pytest

FOLDER = Path(sys.prefix, "agents")


def require_agent(name):
    """The folder with its program. Without it the test fails in CI, and elsewhere is left out."""
    if (folder := FOLDER / name / "node_modules/.bin").is_dir():
        return folder
    remedy = f"needs {name}: sh scripts/install-agents.sh {FOLDER} {name}"
    if os.environ.get("CI"):
        pytest.fail(remedy)
    pytest.skip(remedy)
