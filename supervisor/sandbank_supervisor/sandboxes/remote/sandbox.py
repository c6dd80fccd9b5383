"""A remote sandbox: commands and files as detached jobs, over its provider's channel."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from secrets import token_hex
from typing import IO, TYPE_CHECKING, Any, BinaryIO

from ...errors import SupervisorError
from ...waiting import cancel_and_wait
from ...workspace.sync.mirror import Mirror
from .. import gateway
from ..errors import ExecTimeout, SandboxError, SandboxNotFound, UnsupportedOption
from ..gateway import Key
from ..process import ExecResult, ExitStatus, Process
from ..provider import Options, State
from ..sandbox import Sandbox, Sink, _Tail, check_argv
from . import tunnel
from .channel import Channel
from .job import Job, ScriptFailed, exports
from .process import Batch, Streamed
from .sync import RemoteSync, install_client

if TYPE_CHECKING:
    from .base import RemoteProvider

KILL_TIMEOUT = 15
RELAY_PATIENCE = 3.0
RELAY_PROBE = """
import sys, sandbank_agent as s
try:
    with s.Client(transport="http", retry_for=float(sys.argv[1])) as client:
        client.agents()
except s.AgentCompleted:
    pass
except s.SandbankError as error:
    sys.exit(str(error))
"""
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
    outlives_supervisor = True

    def __init__(
        self,
        provider: "RemoteProvider",
        sandbox_id: str,
        allow_list: gateway.AllowList | None = None,
    ) -> None:
        super().__init__(provider, sandbox_id, ".")
        self._allow_list = allow_list
        self.own_folder = ""
        """Where Sandbank keeps its files in the sandbox, outside `workdir`."""
        self.place = provider.name, sandbox_id
        self._sync: RemoteSync | None = None
        self._spent: list[str] = []
        self._tasks: set[asyncio.Task[Any]] = set()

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
        self.provider.require("exec.stream", self.id)
        check_argv(argv)
        job = partial(self.job, argv, cwd=cwd, env=env, merge_stderr=merge_stderr)
        process = Streamed(job, self, stdin)
        self._own(process.running)
        await process.started()
        return process

    @contextlib.asynccontextmanager
    async def batch(
        self, argv: Sequence[str], env: Mapping[str, str], *, has_input: bool
    ) -> AsyncIterator[Process]:
        process = Batch(partial(self.job, argv, env=env, merge_stderr=not has_input))
        if not has_input:
            process.close_stdin()
        try:
            yield process
        finally:
            await cancel_and_wait(process.running)

    async def send_files(
        self, files: Mirror, env: Mapping[str, str], warn: Callable[[str], None]
    ) -> bool:
        await install_client(self.check_call, self.own_folder)
        if "SANDBANK_RELAY_URL" in env:
            await self._check_relay(env)
        self._sync = RemoteSync(files, self.check_call, self.own_folder)
        await self._sync.start(warn)
        return True

    async def fetch_files(self, files: Mirror) -> None:
        await (self._sync or RemoteSync(files, self.check_call, self.own_folder)).finish()

    async def _check_relay(self, env: Mapping[str, str]) -> None:
        said = bytearray()
        probe = ["python3", "-c", RELAY_PROBE, str(RELAY_PATIENCE)]
        async with self.job(probe, env=env, merge_stderr=True) as job:
            status = await job.follow(said.extend, said.extend)
        if not status.ok:
            raise SupervisorError(
                f"its {self.provider.name} sandbox cannot reach the relay at "
                f"{env['SANDBANK_RELAY_URL']}. Run `sandbank serve` at an address that the sandbox "
                "can reach, and name it with --relay or Session(relay=...). The sandbox says: "
                + said[-500:].decode(errors="replace").strip()
            )

    async def reach(self, url: str, key: Key | None = None) -> str:
        """Only what needs a key, or is not on the allow-list, goes by way of this machine."""
        upstream = gateway.Upstream.of(url)
        if not key:
            if not self._allow_list or self._allow_list.allows(*upstream.address):
                return url
            if "exec.stream" not in self.provider.capabilities:
                raise UnsupportedOption(
                    f"cannot reach {upstream.authority}: serve it under a name at port 80 or 443, "
                    "and add that name to `network`",
                    *self.place,
                )
        handle = upstream.handler(key, self._report_refusal)
        process = await self.start(["python3", "-I", "-S", "-c", tunnel.REMOTE_PROGRAM], stdin=True)
        if not (port := (await process.stdout.readline()).strip()).isdigit():
            await process.kill()
            said = (await process.stderr.read(2000)).decode(errors="replace").strip()
            raise ScriptFailed(f"cannot open a gateway: {said}", *self.place)
        self._own(asyncio.create_task(tunnel.serve(process, handle)))
        return gateway.url_inside(url, int(port))

    async def destroy(self) -> None:
        try:
            await cancel_and_wait(*self._tasks)
        finally:
            await super().destroy()

    def _own(self, task: asyncio.Task[Any]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def expose_port(self, port: int) -> str:
        self.provider.require("port.expose", self.id)
        self._check_port(port)
        async with self.provider.calling(self.id):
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
            error = ExecTimeout(problem, *self.place)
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
        async with self.call() as channel:
            job = Job(f"{self.own_folder}/jobs/{token_hex(8)}", self._run, channel.output_size)
        own, folder = shlex.quote(self.own_folder), shlex.quote(self._locate(cwd or ""))
        preamble = (
            f"[ -e {own}/env ] && . {own}/env\n"
            f'[ -d {own}/lib ] && export PATH={own}/bin:"$PATH"\n'
            f"{exports({**self.variables, **(env or {})})}"
            f'[ -d {own}/lib ] && export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{own}/lib\n'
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
            raise ScriptFailed(err.text().strip() or str(status), *self.place)

    async def _pipe(
        self, argv: Sequence[str], source: BinaryIO | None, out: Sink, err: Sink
    ) -> ExitStatus:
        async with self.job(argv, cwd="/", source=source) as job:
            return await job.follow(out, err)

    async def run_on_path(
        self, script: str, path: str, *, source: BinaryIO | None = None, sink: Sink = len
    ) -> None:
        await self.attach()
        await super().run_on_path(script, path, source=source, sink=sink)

    async def _run(self, script: str) -> str:
        # Finished jobs are cleared by the next call, which saves one of their own.
        spent, self._spent = self._spent, []
        clearing = "".join(f"rm -rf {shlex.quote(prefix)}.*\n" for prefix in spent)
        async with self.call() as channel:
            result = await channel.run(clearing + script)
        if result.exit_code:
            said = (result.stdout + result.stderr).strip()[-2000:]
            problem = said or f"a command of ours ended with status {result.exit_code}"
            raise ScriptFailed(problem, *self.place)
        return result.stdout

    async def _upload(self, path: str, data: bytes) -> None:
        async with self.call() as channel:
            await channel.upload(path, data)

    @contextlib.asynccontextmanager
    async def call(self) -> AsyncIterator[Channel]:
        async with self.provider.calling(self.id):
            yield await self.provider.channel(self.id)
