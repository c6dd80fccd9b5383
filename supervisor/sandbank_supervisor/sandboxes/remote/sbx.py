"""Docker Sandboxes on this machine, through the program `sbx`."""

import asyncio
import contextlib
import os
import shutil
from asyncio.subprocess import DEVNULL, PIPE, Process
from pathlib import Path
from typing import Any

from ...waiting import uninterrupted
from ..errors import ProviderError, UnsupportedOption
from ..options import Options, check_sources
from ..process import ExecResult
from .base import ALWAYS_HONOURED, RemoteProvider, size_of
from .channel import Channel, Feed
from .ownership import Record

FLAGS = {"cpu": "--cpus={}", "memory_mb": "--memory={}m"}
CALL_TIMEOUT = 60
LEAST_MEMORY_MB = 512
AGENTS = {"claude-code": "claude"}
"""The sbx agent that provides each runner's program and login. Other sandboxes use `shell`."""


async def _start(*arguments: str, **options: Any) -> Process:
    """If asyncio is cancelled halfway, it waits for pipes that the program's children hold open."""
    starting = asyncio.create_task(
        asyncio.create_subprocess_exec("sbx", *arguments, stdin=PIPE, **options)
    )
    try:
        return await uninterrupted(starting)
    except asyncio.CancelledError:
        if not (starting.cancelled() or starting.exception()):
            _kill(starting.result())
        raise


def _kill(process: Process) -> None:
    assert process.stdin
    process.stdin.close()
    with contextlib.suppress(ProcessLookupError):
        process.kill()


async def _sbx(*arguments: str, data: bytes = b"") -> ExecResult:
    process = await _start(*arguments, stdout=PIPE, stderr=PIPE)
    try:
        out, err = await process.communicate(data)
    except BaseException:
        _kill(process)
        raise
    status = await process.wait()
    return ExecResult(out.decode(errors="replace"), err.decode(errors="replace"), status)


async def _check_output(
    *arguments: str, data: bytes = b"", timeout: float | None = CALL_TIMEOUT
) -> str:
    try:
        result = await asyncio.wait_for(_sbx(*arguments, data=data), timeout)
    except TimeoutError:
        raise ProviderError(f"`sbx {arguments[0]}` hangs: run `sbx diagnose`") from None
    if result.exit_code:
        said = result.stderr.strip()[-2000:] or f"status {result.exit_code}"
        raise ProviderError(f"`sbx {arguments[0]}` failed: {said}")
    return result.stdout


async def _open_session(name: str, script: str) -> Process:
    line = "exec", "--interactive", name, "/bin/sh", "-c", script
    return await _start(*line, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)


async def _names() -> list[str]:
    """The names alone: Docker does not document the fields of `--json`."""
    return (await _check_output("ls", "--quiet")).split()


class Input:
    def __init__(self, pipe: asyncio.StreamWriter) -> None:
        self._pipe = pipe

    async def send(self, data: bytes) -> None:
        self._pipe.write(data)
        await self._pipe.drain()

    async def aclose(self) -> None:
        self._pipe.close()


class SbxChannel(Channel):
    def __init__(self, name: str) -> None:
        self._name = name

    async def run(self, script: str) -> ExecResult:
        return await _sbx("exec", self._name, "/bin/sh", "-c", script)

    async def upload(self, path: str, data: bytes) -> None:
        receive = ["/bin/sh", "-c", 'umask 077; cat >"$1"', "sh", path]
        await _check_output("exec", "--interactive", self._name, *receive, data=data)

    async def feed(self, script: str) -> Feed:
        process = await _open_session(self._name, script)
        assert process.stdin
        return Input(process.stdin)


class SbxProvider(RemoteProvider):
    name = "sbx"
    isolation = "a microVM on this machine, with none of its files, under sbx's network policy"
    capabilities = frozenset({"exec.stream"})
    honours = ALWAYS_HONOURED | {"image", "resources", "workdir"}
    online = False
    logins = frozenset(AGENTS)
    lifetime = 30
    sleeps_when_idle = True
    reaches_loopback = True
    network_advice = "Your `sbx policy` must allow that address too."

    def __init__(self, home: Path | None = None) -> None:
        super().__init__(home)
        self._sessions: dict[str, Process] = {}

    def validate(self, options: Options) -> None:
        super().validate(options)
        check_sources(options, self.name)
        if options.workdir and self._home.is_relative_to(os.path.realpath(options.workdir)):
            problem = (
                "`workdir` holds SANDBANK_HOME, whose tokens sbx cannot hide: move one of them"
            )
            raise UnsupportedOption(problem, self.name)
        if size_of(options).get("memory_mb", LEAST_MEMORY_MB) < LEAST_MEMORY_MB:
            raise UnsupportedOption(f"`memory_mb` must be at least {LEAST_MEMORY_MB}", self.name)

    async def why_unusable(self) -> str | None:
        if not shutil.which("sbx"):
            return "the program sbx is missing: install Docker Sandboxes, and run `sbx login`"
        try:
            await _names()
        except ProviderError as error:
            return str(error)
        return None

    async def _make(self, name: str, options: Options) -> str:
        flags = [FLAGS[key].format(value) for key, value in size_of(options).items()]
        if options.image:
            flags.append(f"--template={options.image}")
        agent = AGENTS.get(options.runner or "", "shell")
        mounted = [os.path.realpath(options.workdir)] if options.workdir else []
        await _check_output("create", f"--name={name}", *flags, agent, *mounted, timeout=None)
        return name

    async def _renew(self, sandbox_id: str, seconds: int) -> None:
        """sbx stops a sandbox about 30 s after its last session, so keep one session open.

        Users have observed this, but Docker does not document it. The session ends with its input,
        which closes when this process dies.
        """
        session = self._sessions.get(sandbox_id)
        if not session or session.returncode is not None:
            self._sessions[sandbox_id] = await _open_session(sandbox_id, "cat >/dev/null")

    async def _end_session(self, sandbox_id: str) -> None:
        if session := self._sessions.pop(sandbox_id, None):
            _kill(session)
            await session.wait()

    async def close(self) -> None:
        await super().close()
        await asyncio.gather(*map(self._end_session, list(self._sessions)))

    async def _records(self) -> list[Record]:
        """A stopped sandbox counts as running, since any command starts it."""
        return [Record(name, name, "running", 0) for name in await _names()]

    async def _connect(self, sandbox_id: str) -> Channel:
        return SbxChannel(sandbox_id)

    async def _remove(self, sandbox_id: str) -> None:
        """Docker does not document the error for a missing sandbox, so this checks the list."""
        await self._end_session(sandbox_id)
        if sandbox_id in await _names():
            try:
                await _check_output("rm", "--force", sandbox_id)
            except ProviderError:
                if sandbox_id in await _names():
                    raise
