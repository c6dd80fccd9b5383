import pytest

from sandbank_supervisor.sandboxes import provider_named
from support.programs import require


@pytest.fixture
def workdir(tmp_path):
    folder = tmp_path / "it's [my] work"
    folder.mkdir()
    return folder


@pytest.fixture(params=["bubblewrap", "local"])
async def sandbox(request, tmp_path, workdir, monkeypatch):
    if request.param == "bubblewrap":
        require("bwrap")
    monkeypatch.setenv("SANDBANK_HOME", str(tmp_path / "home"))
    sandbox = await provider_named(request.param).create(workdir=workdir, env={"TZ": "XYZ-14"})
    yield sandbox
    await sandbox.destroy()
