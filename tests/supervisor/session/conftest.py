import contextlib
import os
import secrets
import signal
import subprocess

import pytest

from sandbank_supervisor import Session
from sandbank_supervisor.agents import runner
from sandbank_supervisor.session import lifecycle
from support.programs import require


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDBANK_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(params=["local", "bubblewrap"])
def provider(request):
    if request.param == "bubblewrap":
        require("bwrap")
    return request.param


@pytest.fixture
async def session():
    """For what does not depend on the provider."""
    async with Session(["local"]) as session:
        yield session


@pytest.fixture
async def each_session(provider):
    async with Session([provider]) as session:
        yield session


@pytest.fixture
def long_grace(monkeypatch):
    """An agent that is ending has all the time that it needs, even on a busy machine."""
    monkeypatch.setattr(runner, "TERMINATION_GRACE", 100)
    monkeypatch.setattr(lifecycle, "GRACE", 100)


class Sleepers:
    """Processes that the host can tell from all others, by the time that they sleep."""

    def __init__(self):
        self.line = f"sleep 300.{secrets.randbelow(10**9):09}"
        detach = 'import os, sys; os.fork() or (os.setsid(), os.execvp("sleep", sys.argv[1:]))'
        self.daemonised = f"python3 -c '{detach}' {self.line}"

    def pids(self):
        table = subprocess.check_output(["ps", "-axww", "-o", "pid=,args="], text=True)
        rows = (row.strip().partition(" ") for row in table.splitlines())
        return [int(pid) for pid, _, arguments in rows if arguments.strip() == self.line]


@pytest.fixture
def sleepers():
    require("ps")
    sleepers = Sleepers()
    yield sleepers
    for pid in sleepers.pids():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
