import asyncio
import os
import subprocess
import sys
import textwrap
import uuid

import pytest

from sandbank_supervisor.sandboxes import provider_named
from support.programs import require


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture(params=["bubblewrap", "local"])
async def provider(request, home):
    if request.param == "bubblewrap":
        require("bwrap")
    provider = provider_named(request.param, home=home)
    yield provider
    for sandbox in await provider.list():
        await sandbox.destroy()


@pytest.fixture
def workdir(tmp_path):
    folder = tmp_path / "work"
    folder.mkdir()
    return folder


@pytest.fixture
async def sandbox(provider, workdir):
    return await provider.create(workdir=workdir)


class Sleepers:
    """Processes that the host can recognise, by the odd time for which they sleep."""

    def __init__(self):
        self.command = f"sleep 200.{uuid.uuid4().int % 10**12}"
        self.daemons = (
            f"{self.command} & ({self.command} &); "
            f"python3 -c 'import os; os.fork() and os._exit(0); os.setsid(); "
            f'os.fork() and os._exit(0); os.execvp("sleep", "{self.command}".split())\''
        )

    def count(self):
        listing = subprocess.run(["ps", "axww", "-o", "args="], capture_output=True, check=True)
        return listing.stdout.splitlines().count(self.command.encode())

    async def reach(self, count):
        async with asyncio.timeout(30):
            while self.count() != count:
                await asyncio.sleep(0.02)


@pytest.fixture
def sleepers():
    require("ps")
    return Sleepers()


@pytest.fixture
async def elsewhere(provider, home):
    """Runs async code, with `provider` at hand, in another process whose output is piped."""
    started = []

    async def start(code, python=sys.executable, env=None):
        script = (
            "import asyncio, os\n"
            "from sandbank_supervisor.sandboxes import provider_named\n"
            f"provider = provider_named({provider.name!r})\n"
            f"async def main():\n{textwrap.indent(textwrap.dedent(code), '    ')}\n"
            "asyncio.run(main())"
        )
        env = {**os.environ, "SANDBANK_HOME": str(home), **(env or {})}
        started.append(
            await asyncio.create_subprocess_exec(
                python, "-uc", script, stdout=subprocess.PIPE, env=env
            )
        )
        return started[-1]

    yield start
    for process in started:
        if process.returncode is None:
            process.kill()
        await process.wait()
