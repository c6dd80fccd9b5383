import os
import shlex
import sys

import pytest

from sandbank_supervisor.agents.acp import conversation
from support.command import ROOT
from support.models import ModelServer
from support.programs import require


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """The scripted model, in a world with no login, proxy or key but the made-up one."""
    require("bwrap")
    for name in list(os.environ):
        if name.upper().startswith(
            ("ANTHROPIC_", "OPENAI_", "GEMINI_", "GOOGLE_")
        ) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("SANDBANK_HOME", str(tmp_path / "home"))
    with ModelServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def project(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/note.txt").write_text("a tpyo\n")
    return tmp_path / "files"


@pytest.fixture
def small(monkeypatch):
    """The options of an agent that is `support.acp_agent`."""
    # It always starts its MCP server, however long that takes on a busy machine.
    monkeypatch.setattr(conversation, "CONNECT_PATIENCE", 60)
    monkeypatch.setattr(conversation, "LIST_PATIENCE", 60)
    script = str(ROOT / "tests/support/acp_agent.py")
    return {
        "runner": "acp",
        "command": shlex.join([sys.executable, script]),
        "mounts": [script],
        "asks_permission": True,
        "secrets": ["OPENAI_API_KEY"],
    }
