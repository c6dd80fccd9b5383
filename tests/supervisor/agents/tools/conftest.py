import copy

import pytest

from sandbank_supervisor.agents.tools import Tools
from sandbank_supervisor.sandboxes import provider_named
from support.programs import require


@pytest.fixture
def workdir(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture(params=["local", "bubblewrap"])
async def sandbox(request, tmp_path, workdir, monkeypatch):
    """With the parameter `no-stream`, one that offers `exec` but not `start`, like some clouds."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    name = "local" if request.param == "local" else "bubblewrap"
    if name == "bubblewrap":
        require("bwrap")
    provider = provider_named(name, home=tmp_path / "home")
    real = await provider.create(workdir=workdir, env={"GIVEN": "made-up-secret"})
    yield WithoutStreams(real) if request.param == "no-stream" else real
    await real.destroy()


class WithoutStreams:
    def __init__(self, real):
        self._real = real
        self.provider = copy.copy(real.provider)
        self.provider.capabilities = frozenset()

    async def start(self, *args, **options):
        raise self.provider.lacks("exec.stream")

    def __getattr__(self, name):
        return getattr(self._real, name)


@pytest.fixture
async def make(sandbox):
    made = []

    def make(*args, **options):
        made.append(Tools(sandbox, *args, **options))
        return made[-1]

    yield make
    for tools in made:
        await tools.close()


@pytest.fixture
def tools(make):
    return make()


@pytest.fixture
def put(workdir):
    def put(name, content=""):
        path = workdir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return put
