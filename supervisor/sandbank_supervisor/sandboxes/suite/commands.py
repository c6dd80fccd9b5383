"""Running commands and, where the provider streams, programs."""

import asyncio
import random
import signal

import pytest

from ..errors import CapabilityNotSupported, ExecTimeout
from ..process import ExecResult
from ..sandbox import Sandbox
from .base import AWKWARD, PATIENCE, Base, until, until_ended


class Commands(Base):
    async def test_exec_gives_the_output_and_the_exit_code(self, sandbox: Sandbox) -> None:
        assert await sandbox.exec("echo é; echo no >&2; exit 3") == ExecResult("é\n", "no\n", 3)
        assert (await sandbox.exec("kill -TERM $$")).exit_code == 143
        assert await sandbox.exec("cat") == ExecResult("", "", 0)
        assert (await sandbox.exec("yes | head -1")).stdout == "y\n"

    async def test_commands_run_in_the_working_folder(self, sandbox: Sandbox, folder: str) -> None:
        assert (await sandbox.exec(f"mkdir '{folder} a'; pwd")).stdout == f"{sandbox.workdir}\n"
        inside = await sandbox.exec("pwd", cwd=f"{folder} a")
        assert inside.stdout == f"{sandbox.workdir}/{folder} a\n"

    async def test_variables_arrive_as_given(self, sandbox: Sandbox) -> None:
        line = 'printf %s "$GIVEN|$OTHER|"'
        assert (await sandbox.exec(line, env={"OTHER": "new"})).stdout == f"{AWKWARD}|new|"
        assert (await sandbox.exec(line)).stdout == f"{AWKWARD}|old|"

    async def test_a_timeout_kills_the_command(self, sandbox: Sandbox, folder: str) -> None:
        line = f"sleep 100 & echo $! > {folder}; echo so far; wait"
        for timeout in (0.4, 3, PATIENCE):  # It may take a busy machine longer to begin.
            with pytest.raises(ExecTimeout, match=sandbox.id) as caught:
                await sandbox.exec(line, timeout=timeout)
            if caught.value.stdout:
                break
        assert caught.value.stdout == "so far\n"
        await until_ended(sandbox, folder)

    async def test_cancelling_kills_the_command(self, sandbox: Sandbox, folder: str) -> None:
        running = asyncio.create_task(sandbox.exec(f"sleep 100 & echo $! > {folder}; wait"))
        await until(sandbox, f"test -s {folder}")
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        await until_ended(sandbox, folder)

    async def test_it_streams_or_says_that_it_cannot(self, sandbox: Sandbox) -> None:
        if "exec.stream" not in sandbox.provider.capabilities:
            with pytest.raises(CapabilityNotSupported, match=r"exec\.stream"):
                await sandbox.start(["true"])
            return
        cat = await sandbox.start(["cat"], stdin=True)
        await cat.write(b"first\n")
        assert await cat.stdout.readline() == b"first\n"
        data = random.Random(1).randbytes(self.large)
        _, echoed = await asyncio.gather(cat.write(data), cat.stdout.readexactly(len(data)))
        assert echoed == data
        cat.close_stdin()
        assert (await cat.wait()).ok
        with pytest.raises(BrokenPipeError):
            await cat.write(b"late")

        merged = await sandbox.start(["sh", "-c", "echo 1; echo 2 >&2; echo 3"], merge_stderr=True)
        assert (await merged.stdout.read(), await merged.stderr.read()) == (b"1\n2\n3\n", b"")

        killed = await sandbox.start(["sh", "-c", "echo up; exec sleep 100"])
        assert await killed.stdout.readline() == b"up\n"
        await killed.kill(signal.SIGTERM)
        assert (await killed.wait()).shell_code == 143
        await killed.kill()
