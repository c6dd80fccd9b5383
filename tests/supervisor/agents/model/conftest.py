import pytest

from sandbank_supervisor import Session
from sandbank_supervisor.agents.model import hooks
from support.models import MODELS, ModelServer
from support.programs import require


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    require("bwrap")
    monkeypatch.setenv("SANDBANK_HOME", str(tmp_path / "home"))
    with ModelServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def interruptible(monkeypatch):
    """A call gives way to urgent mail at once."""
    monkeypatch.setattr(hooks, "LONG", 0)


@pytest.fixture(params=["anthropic", "openai"])
def model(request):
    return MODELS[request.param]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
async def session():
    async with Session(["bubblewrap"]) as session:
        yield session
