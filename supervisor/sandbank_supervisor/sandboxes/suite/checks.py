"""The tests of the suite."""

import asyncio
import random
import secrets
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import pytest
import pytest_asyncio

from ..errors import (
    CapabilityNotSupported,
    ExecTimeout,
    ProviderError,
    SandboxError,
    SandboxNotFound,
    UnsupportedOption,
)
from ..process import ExecResult
from ..sandbox import Capability, Provider, Sandbox

AWKWARD = "a b\n'$c' é"
PATIENCE = 30
Census = Callable[[], Awaitable[set[str]]]
SAMPLES = {
    "image": "debian",
    "resources": {"cpu": 1},
    "region": "eu",
    "volumes": {"data": "/data"},
    "user": "nobody",
    "network": False,
    "auto_destroy_minutes": 5,
}


async def until(sandbox: Sandbox, condition: str) -> None:
    """Wait until a shell line succeeds."""
    async with asyncio.timeout(PATIENCE):
        while (await sandbox.exec(condition)).exit_code:
            await asyncio.sleep(0.05)


async def until_ended(sandbox: Sandbox, pid_file: str) -> None:
    pid = int(await sandbox.read_file(pid_file))
    await until(sandbox, f"! kill -0 {pid} || grep -q '^State:.Z' /proc/{pid}/status")


@pytest.mark.asyncio(loop_scope="class")
class ProviderSuite:
    """Most tests share one sandbox, and all share one event loop."""

    options: ClassVar[Mapping[str, Any]] = {}
    """Keywords for every `create`, such as an image."""
    large: ClassVar[int] = 3_000_000
    """The bytes of a large file."""

    @pytest_asyncio.fixture(scope="class", loop_scope="class")
    @classmethod
    async def sandbox(cls, provider: Provider) -> AsyncIterator[Sandbox]:
        sandbox = await provider.create(**cls.options, env={"GIVEN": AWKWARD, "OTHER": "old"})
        yield sandbox
        await sandbox.destroy()

    @pytest_asyncio.fixture(scope="class", loop_scope="class", autouse=True)
    @classmethod
    async def _close(cls, provider: Provider) -> AsyncIterator[None]:
        yield
        await provider.close()

    @pytest.fixture
    def folder(self) -> str:
        """A name in the shared sandbox that no other test uses."""
        return f"test-{secrets.token_hex(4)}"

    # Commands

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

    async def test_a_terminal_takes_keys_and_has_a_size(self, sandbox: Sandbox) -> None:
        if "terminal" not in sandbox.provider.capabilities:
            return
        size = "import os; print('size', *os.get_terminal_size(), os.environ['OTHER'])"
        line = 'python3 -c "$0"; read typed </dev/tty; python3 -c "$0"; exec cat'
        terminal = await sandbox.terminal(["/bin/sh", "-c", line, size], columns=100, rows=30)
        async with asyncio.timeout(PATIENCE):
            assert await terminal.stdout.readline() == b"size 100 30 old\r\n"
            terminal.resize(61, 17)
            await terminal.write(b"go\r")
            assert await terminal.stdout.readuntil(b"old\r\n") == b"go\r\nsize 61 17 old\r\n"
            # Ctrl-C goes to `cat`, because Python can miss a signal just before it blocks.
            await terminal.write(b"ready\r")
            assert await terminal.stdout.readuntil(b"ready\r\nready\r\n") == b"ready\r\n" * 2
            await terminal.write(b"\x03")
            assert (await terminal.wait()).shell_code == 128 + signal.SIGINT
            talker = await sandbox.terminal(["head", "-c", "200000", "/dev/zero"])
            assert await talker.stdout.read() == bytes(200_000)

    # Files and archives

    async def test_bytes_come_back_as_written(self, sandbox: Sandbox, folder: str) -> None:
        for data in (random.Random(0).randbytes(self.large), b""):
            await sandbox.write_file(f"{folder}/a/data", data)
            assert await sandbox.read_file(f"{sandbox.workdir}/{folder}/a/data") == data

    async def test_odd_names_stay_names(self, sandbox: Sandbox, folder: str) -> None:
        names = sorted(["-n", ".hidden", "a b\nc", "$(touch x)*", "é'\""])
        for name in names:
            await sandbox.write_file(f"{folder}/{name}", name)
            assert await sandbox.read_file(f"{folder}/{name}") == name.encode()
        assert await sandbox.read_dir(folder) == names

    async def test_asking_about_paths(self, sandbox: Sandbox, folder: str) -> None:
        await sandbox.write_file(f"{folder}/file", "12345")
        paths = [folder, f"{folder}/file", "absent"]
        assert [await sandbox.file_exists(path) for path in paths] == [True, True, False]
        assert [await sandbox.is_directory(path) for path in paths] == [True, False, False]
        for call in (sandbox.read_file, sandbox.read_dir):
            with pytest.raises(FileNotFoundError, match="absent"):
                await call("absent")
        with pytest.raises(ProviderError, match="over 4 bytes"):
            await sandbox.read_file(f"{folder}/file", limit=4)

    async def test_an_archive_carries_a_folder(
        self, sandbox: Sandbox, folder: str, tmp_path: Path
    ) -> None:
        data = random.Random(2).randbytes(self.large // 10)
        await sandbox.write_file(f"{folder}/deep/data", data)
        await sandbox.exec("echo 'echo ran' > run; chmod +x run; ln -s run link; ln run to", folder)
        await sandbox.download_archive(tmp_path / "tree.tgz", folder)
        copy = f"{folder}-copy"
        for _ in range(2):
            await sandbox.upload_archive(tmp_path / "tree.tgz", copy)
        assert await sandbox.read_file(f"{copy}/deep/data") == data
        assert (await sandbox.exec("./link; ./to; readlink link", copy)).stdout == "ran\nran\nrun\n"

    async def test_failed_transfers_raise_and_lose_nothing(
        self, sandbox: Sandbox, tmp_path: Path
    ) -> None:
        kept = tmp_path / "kept.tgz"
        kept.write_text("not an archive")
        with pytest.raises(FileNotFoundError):
            await sandbox.download_archive(kept, "absent")
        with pytest.raises(ProviderError):
            await sandbox.upload_archive(kept)
        assert [file.read_text() for file in tmp_path.glob("kept*")] == ["not an archive"]

    # Making, finding and ending sandboxes, and the declared capabilities

    @pytest.fixture
    def doomed(self) -> Mapping[str, Any]:
        """Keywords with which `create` fails halfway. Override it to make a late step fail."""
        return {"timeout": 0.001}

    @pytest.fixture
    def census(self, provider: Provider) -> Census:
        """Lists the sandboxes that exist. Override it to ask the service directly."""

        async def listed() -> set[str]:
            return {sandbox.id for sandbox in await provider.list()}

        return listed

    async def test_it_is_usable(self, provider: Provider) -> None:
        assert await provider.why_unusable() is None

    async def test_it_is_found_again(self, provider: Provider, sandbox: Sandbox) -> None:
        again = await provider.get(sandbox.id)
        assert await again.state() == "running"
        line = "id -u; pwd"
        assert await again.exec(line) == await sandbox.exec(line)
        assert sandbox.id in [found.id for found in await provider.list(state="running")]
        assert len(await provider.list(limit=1)) == 1
        assert sandbox.id not in [found.id for found in await provider.leftovers()]

    async def test_a_second_sandbox_is_apart_and_ends_alone(
        self, provider: Provider, sandbox: Sandbox, folder: str
    ) -> None:
        await sandbox.write_file(folder, "")
        other = await provider.create(**self.options)
        try:
            assert (await other.exec(f'test ! -e {folder} && test -z "$GIVEN"')).exit_code == 0
        finally:
            await other.destroy()
        await provider.destroy(other.id)
        assert await other.state() == "terminated"
        assert other.id not in [found.id for found in await provider.list()]
        with pytest.raises(SandboxNotFound):
            await provider.get(other.id)
        with pytest.raises(SandboxError, match=other.id):
            await other.exec("true")
        assert await sandbox.file_exists(folder)

    async def test_a_failure_halfway_through_creating_leaves_nothing(
        self, provider: Provider, census: Census, doomed: Mapping[str, Any]
    ) -> None:
        before = await census()
        with pytest.raises(SandboxError):
            await provider.create(**{**self.options, **doomed})
        assert await census() <= before

    async def test_a_cancelled_creation_leaves_nothing(
        self, provider: Provider, census: Census
    ) -> None:
        before, began = await census(), time.monotonic()
        whole = await provider.create(**self.options)
        duration = time.monotonic() - began
        await whole.destroy()
        for share in (0.2, 0.7):
            creating = asyncio.create_task(provider.create(**self.options))
            await asyncio.wait([creating], timeout=duration * share)
            creating.cancel()
            await asyncio.wait([creating])
            if not creating.cancelled():
                await creating.result().destroy()
            assert await census() <= before

    async def test_an_option_is_never_ignored(self, provider: Provider) -> None:
        refused = {name: value for name, value in SAMPLES.items() if name not in provider.honours}
        for name, value in {**refused, "timeout": 0}.items():
            with pytest.raises(UnsupportedOption, match=f"{provider.name}: .*`{name}`"):
                await provider.create(**{**self.options, name: value})

    async def test_a_missing_capability_raises(self, sandbox: Sandbox) -> None:
        calls: list[tuple[Capability, Callable[[], Awaitable[object]]]] = [
            ("sleep", sandbox.sleep),
            ("sleep", sandbox.wake),
            ("snapshot", sandbox.snapshot),
            ("port.expose", lambda: sandbox.expose_port(8000)),
            ("port.forward", lambda: sandbox.connect(8000)),
            ("terminal", sandbox.terminal),
        ]
        for capability, call in calls:
            if capability not in sandbox.provider.capabilities:
                with pytest.raises(CapabilityNotSupported, match=sandbox.id):
                    await call()

    async def test_a_volume_is_made_listed_and_deleted(
        self, provider: Provider, folder: str
    ) -> None:
        if "volumes" not in provider.capabilities:
            with pytest.raises(CapabilityNotSupported, match="volumes"):
                await provider.create_volume(folder)
            return
        try:
            assert [await provider.create_volume(folder) for _ in range(2)] == [folder, folder]
            assert (await provider.list_volumes()).count(folder) == 1
        finally:
            await provider.delete_volume(folder)
        await provider.delete_volume(folder)
        assert folder not in await provider.list_volumes()
        with pytest.raises(SandboxError, match=f"no volume {folder}"):
            await provider.create(**self.options, volumes={folder: "/data"})

    async def test_the_declared_capabilities_work(
        self, provider: Provider, sandbox: Sandbox, folder: str
    ) -> None:
        """Snapshots are left to the provider's own tests, because they outlive their sandbox."""
        await sandbox.write_file(folder, "kept")
        if "port.expose" in provider.capabilities:
            assert (await sandbox.expose_port(8000)).startswith(("http://", "https://"))
        if "sleep" in provider.capabilities:
            await sandbox.sleep()
            try:
                assert await sandbox.state() == "stopped"
            finally:
                await sandbox.wake()
        assert await sandbox.state() == "running"
        assert await sandbox.read_file(folder) == b"kept"
