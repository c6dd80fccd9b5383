"""A remote sandbox: commands and files as detached jobs, over its provider's channel."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from secrets import token_hex
from typing import IO, TYPE_CHECKING, BinaryIO

from ..errors import ExecTimeout, SandboxError, SandboxNotFound, UnsupportedOption
from ..key import Key
from ..process import ExecResult, ExitStatus, Process
from ..provider import Options, State
from ..sandbox import Sandbox, Sink, _Tail
from .channel import Channel, bounded
from .job import Job, ScriptFailed, exports

if TYPE_CHECKING:
    from .base import RemoteProvider

CALL_TIMEOUT = 120
KILL_TIMEOUT = 15
SETTLE_IN = """
for program in setsid base64 tail head tar gzip; do
  command -v $program >/dev/null || { echo "its image lacks the program $program"; exit 1; }
done
for home in "${HOME:-/tmp}" "$PWD" /tmp; do [ -w "$home" ] && break; done
cd "$home" && mkdir -p workspace && umask 077 && mkdir -p .sandbank/jobs && echo "@$(pwd -P)@"
"""


class RemoteSandbox(Sandbox):
    """One from `Provider.list` is not contacted until it is used. Till then `workdir` is "."."""

    provider: "RemoteProvider"

    def __init__(self, provider: "RemoteProvider", sandbox_id: str) -> None:
        super().__init__(provider, sandbox_id, ".")
        self.own_folder = ""
        """Where Sandbank keeps its files in the sandbox, outside `workdir`."""
        self._spent: list[str] = []

    async def attach(self, env: Mapping[str, str] | None = None) -> None:
        """Find the working folder. With `env`, give a new sandbox its variables."""
        if not self.own_folder:
            home = (await self._run(SETTLE_IN)).split("@", 1)[-1].rpartition("@")[0]
            self.workdir, self.own_folder = f"{home}/workspace", f"{home}/.sandbank"
        if env:
            await self._upload(f"{self.own_folder}/env", os.fsencode(exports(env)))

    async def state(self) -> State:
        try:
            return (await self.provider.record(self.id)).state
        except SandboxNotFound:
            return "terminated"

    async def start(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bool = False,
        merge_stderr: bool = False,
    ) -> Process:
        raise self.provider.lacks("exec.stream", self.id)

    async def reach(self, url: str, key: Key | None = None) -> str:
        if key:
            problem = "a key cannot be kept from a remote sandbox: use bubblewrap or docker"
            raise UnsupportedOption(problem, self.provider.name, self.id)
        return url

    async def expose_port(self, port: int) -> str:
        self.provider.require("port.expose", self.id)
        with self.provider.errors(self.id):
            return await self.provider._expose(self.id, port)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        timeout: float | None = 120,
        *,
        env: Mapping[str, str] | None = None,
    ) -> ExecResult:
        out, err = _Tail(), _Tail()
        try:
            async with self.job(["/bin/sh", "-c", command], cwd=cwd, env=env) as job:
                async with asyncio.timeout(timeout):
                    status = await job.follow(out.add, err.add)
        except TimeoutError:
            problem = f"the command was killed after {timeout} s"
            error = ExecTimeout(problem, self.provider.name, self.id)
            error.stdout, error.stderr = out.text(), err.text()
            raise error from None
        return ExecResult(out.text(), err.text(), status.shell_code)

    @contextlib.asynccontextmanager
    async def job(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        source: IO[bytes] | None = None,
        merge_stderr: bool = False,
    ) -> AsyncIterator[Job]:
        """A job to `follow`, with `source` as its input. An error or cancellation kills it."""
        self.provider.validate(Options(env=env or {}))
        await self.attach()
        async with self._call() as channel:
            job = Job(f"{self.own_folder}/jobs/{token_hex(8)}", self._run, channel.output_size)
        own, folder = shlex.quote(self.own_folder), shlex.quote(self._locate(cwd or ""))
        preamble = (
            f"[ -e {own}/env ] && . {own}/env\n{exports(env or {})}"
            f'[ -d {own}/lib ] && export PATH={own}/bin:"$PATH" '
            f'PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{own}/lib\n'
            f"cd {folder} || exit 126"
        )
        try:
            parts = 0
            while source and (part := source.read(channel.upload_size)):
                await self._upload(f"{job.prefix}.in.{parts:08}", part)
                parts += 1
            script = job.script(preamble, argv, fed=parts > 0, merge_stderr=merge_stderr)
            await self._upload(f"{job.prefix}.run", script)
            yield job
        except BaseException:
            with contextlib.suppress(SandboxError, TimeoutError):
                await asyncio.shield(asyncio.wait_for(job.kill(), KILL_TIMEOUT))
            raise
        else:
            self._spent.append(job.prefix)

    async def check_call(
        self, argv: Sequence[str], source: IO[bytes] | None = None, sink: Sink = len
    ) -> None:
        """Run a program in `workdir`, and raise if it fails."""
        err = _Tail(2000)
        async with self.job(argv, source=source) as job:
            status = await job.follow(sink, err.add)
        if not status.ok:
            raise ScriptFailed(err.text().strip() or str(status), self.provider.name, self.id)

    async def _pipe(
        self, argv: Sequence[str], source: BinaryIO | None, out: Sink, err: Sink
    ) -> ExitStatus:
        async with self.job(argv, cwd="/", source=source) as job:
            return await job.follow(out, err)

    async def _on_path(
        self, script: str, path: str, *, source: BinaryIO | None = None, sink: Sink = len
    ) -> None:
        await self.attach()
        await super()._on_path(script, path, source=source, sink=sink)

    async def _run(self, script: str) -> str:
        # Finished jobs are cleared by the next call, which saves one of their own.
        spent, self._spent = self._spent, []
        clearing = "".join(f"rm -rf {shlex.quote(prefix)}.*\n" for prefix in spent)
        async with self._call() as channel:
            result = await channel.run(clearing + script)
        if result.exit_code:
            said = (result.stdout + result.stderr).strip()[-2000:]
            problem = said or f"a command of ours ended with status {result.exit_code}"
            raise ScriptFailed(problem, self.provider.name, self.id)
        return result.stdout

    async def _upload(self, path: str, data: bytes) -> None:
        async with self._call() as channel:
            await channel.upload(path, data)

    @contextlib.asynccontextmanager
    async def _call(self) -> AsyncIterator[Channel]:
        with self.provider.errors(self.id):
            async with bounded(CALL_TIMEOUT):
                yield await self.provider.channel(self.id)
