"""Docker Sandboxes on this machine, through the program `sbx`."""

import asyncio
import contextlib
import shutil
from asyncio.subprocess import DEVNULL, PIPE

from ..errors import ProviderError
from ..options import Options
from ..process import ExecResult
from .base import ALWAYS_HONOURED, RemoteProvider, size_of
from .channel import Channel, Feed
from .ownership import Record

FLAGS = {"cpu": "--cpus={}", "memory_mb": "--memory={}m"}
CALL_TIMEOUT = 60


async def _sbx(*arguments: str, data: bytes = b"") -> ExecResult:
    process = await asyncio.create_subprocess_exec(
        "sbx", *arguments, stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    try:
        out, err = await process.communicate(data)
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        raise
    status = await process.wait()
    return ExecResult(out.decode(errors="replace"), err.decode(errors="replace"), status)


async def _must(*arguments: str, data: bytes = b"", timeout: float | None = CALL_TIMEOUT) -> str:
    try:
        result = await asyncio.wait_for(_sbx(*arguments, data=data), timeout)
    except TimeoutError:
        raise ProviderError(f"`sbx {arguments[0]}` hangs: run `sbx diagnose`") from None
    if result.exit_code:
        said = result.stderr.strip()[-2000:] or f"status {result.exit_code}"
        raise ProviderError(f"`sbx {arguments[0]}` failed: {said}")
    return result.stdout


async def _names() -> list[str]:
    """The names alone: Docker does not document the fields of `--json`."""
    return (await _must("ls", "--quiet")).split()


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
        await _must("exec", "--interactive", self._name, *receive, data=data)

    async def feed(self, script: str) -> Feed:
        line = "sbx", "exec", "--interactive", self._name, "/bin/sh", "-c", script
        process = await asyncio.create_subprocess_exec(
            *line, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
        )
        assert process.stdin
        return Input(process.stdin)


class SbxProvider(RemoteProvider):
    name = "sbx"
    isolation = "a microVM on this machine, with none of its files, under sbx's network policy"
    capabilities = frozenset({"exec.stream"})
    honours = ALWAYS_HONOURED | {"image", "resources"}
    resources = ("cpu", "memory_mb")
    online = False
    lifetime = None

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
        await _must("create", f"--name={name}", *flags, "shell", timeout=None)
        return name

    async def _records(self) -> list[Record]:
        """One that has stopped counts as running, since any command starts it."""
        return [Record(name, name, "running", 0) for name in await _names()]

    async def _connect(self, sandbox_id: str) -> Channel:
        return SbxChannel(sandbox_id)

    async def _remove(self, sandbox_id: str) -> None:
        """Docker does not document the error for one that is gone, so the list decides."""
        if sandbox_id in await _names():
            try:
                await _must("rm", "--force", sandbox_id)
            except ProviderError:
                if sandbox_id in await _names():
                    raise
