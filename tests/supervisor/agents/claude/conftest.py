import os

import pytest

from support.models import ModelServer
from support.programs import require


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """The scripted model, in a world with no login, proxy or key but the made-up one."""
    require("bwrap")
    for name in list(os.environ):
        if name.upper().startswith(("ANTHROPIC_", "CLAUDE")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "user"))
    monkeypatch.setenv("SANDBANK_HOME", str(tmp_path / "home"))
    with ModelServer() as server:
        for name in ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"):
            monkeypatch.setenv(name, server.env[name])
        yield server


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/note.txt").write_text("a tpyo\n")
    return tmp_path / "project"
