import pytest

from sandbank_supervisor import Session
from sandbank_supervisor.agents.model import hooks, requests
from support.models import GEMINI, MODELS, ModelServer, turns
from support.programs import require
from support.waiting import eventually


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    require("bwrap")
    monkeypatch.setenv("SANDBANK_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(requests, "FIRST_PAUSE", 0)
    with ModelServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def interruptible(monkeypatch):
    """A call gives way to urgent mail at once."""
    monkeypatch.setattr(hooks, "INTERRUPT_AFTER", 0)


@pytest.fixture(params=["anthropic", "openai"])
def model(request):
    return MODELS[request.param]


@pytest.fixture(params=[*MODELS.values(), GEMINI])
def any_model(request):
    """A model for each of the four APIs."""
    return request.param


@pytest.fixture
def run(session, server):
    """Runs an agent to its end. The model gives these replies, and writes any summary."""

    async def run(replies, model=MODELS["anthropic"], **options):
        work = turns({"": replies})
        server.script = lambda request: work(request) if request.tools else "The summary."
        name = f"lead-{len(session.agents)}"
        agent = await session.spawn(name, model=model, prompt="Work.", **options)
        await agent.wait(90)
        return agent

    return run


@pytest.fixture
def activities(session):
    """Returns the data of the session's activities of one type."""
    seen = []
    session.on_activity(seen.append)

    async def of_type(type, count=1):
        await eventually(lambda: sum(each.type == type for each in seen) >= count)
        return [each.data for each in seen if each.type == type]

    return of_type


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
async def session():
    async with Session(["bubblewrap"]) as session:
        yield session
