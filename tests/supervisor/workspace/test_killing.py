"""A process that is killed leaves the old state or the new one, and blocks nobody."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.command import environment


@contextmanager
def victims(home, url, *arguments):
    command = [sys.executable, Path(__file__).with_name("victim.py"), *arguments]
    env = environment(home, SANDBANK_WORKSPACE_URL=url)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:

        def killed_at(step):
            print(step, file=process.stdin, flush=True)
            status = int(process.stdout.readline())
            assert status in (0, -signal.SIGKILL)
            return bool(status)

        yield killed_at


@pytest.mark.parametrize("operation", ["sync", "transaction"])
async def test_sigkill_at_each_step(ws, url, folder, tmp_path, operation):
    await ws.take(folder("mine").write({"a": "start", "b": "start"}))
    checkout = await ws.materialize(box := folder("box"), label="victim")
    old, outcomes = "start", []
    with victims(tmp_path / "home", url, operation, ws.name, box.path, checkout.id) as killed_at:
        for step in range(200):
            new = str(step)
            box.write({"a": new, "b": new})
            killed = killed_at(step)
            await ws.export(found := folder(f"after{step}"))
            assert found.read() in ({"a": old, "b": old}, {"a": new, "b": new})
            old = found.read()["a"]
            assert [item.size for item in await ws.list("/files")] == [len(old)] * 2
            outcomes.append(old == new)
            if not killed:
                break
    assert not killed and outcomes[-1]
    assert outcomes.count(False) > 10


async def test_a_dead_holders_lock_runs_out(ws, url, tmp_path):
    with victims(tmp_path / "home", url, "lock", ws.name, "", "") as killed_at:
        assert killed_at(0)
    async with ws.lock("held", wait=100):
        pass
