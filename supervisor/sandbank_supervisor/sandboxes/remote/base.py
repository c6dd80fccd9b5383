"""`RemoteProvider` and `RemoteSandbox`: what all remote providers share.

A subclass of the provider supplies the calls that start with `_`. The sandbox runs each command as
a detached job, over the channel that the provider opens.
"""

import asyncio
import base64
import builtins
import contextlib
import logging
import math
import os
import random
import re
import shlex
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import IO, Any, ClassVar, TypeVar

from sandbank_relay.settings import is_loopback

from ...errors import SupervisorError
from ...waiting import cancel_and_wait, keep_running
from ...workspace.sync.mirror import Mirror
from .. import reaper
from ..errors import (
    ProviderError,
    RateLimited,
    SandboxError,
    SandboxNotFound,
    UnsupportedOption,
    WrongState,
)
from ..gateway import Upstream
from ..gateway.allowlist import as_address
from ..options import Options
from ..process import TIME_IS_UP, ExitStatus, Process, Sink
from ..registry import built_in_keys
from ..sandbox import Provider, Sandbox, State, check_argv
from .channel import Channel, bounded
from .job import Batch, Job, ScriptFailed, Streamed, exports
from .ownership import PREFIX, Record, is_orphan, new_name
from .sync import RemoteSync, install_client

LABELS = {"sandbank": "1"}
NAME_LABEL = "sandbank-name"
ALWAYS_HONOURED = frozenset({"env", "timeout", "auto_destroy_minutes"})
CALL_TIMEOUT = 120
CREATE_TIMEOUT = 300
CLEANUP_TIMEOUT = 30
CLEANUP_PAUSE = 5.0
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 15.0
"""Seconds to wait after a rate limit. The pause doubles, and the service may ask for more."""
KILL_TIMEOUT = 15
ORPHAN_LIFETIME = 300
"""Seconds until the reaper destroys a sandbox. Until then, a resumed run can fetch its files."""
RELAY_TIMEOUT = 3.0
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
GO_HOME = """
for home in "${HOME:-/tmp}" "$PWD" /tmp; do [ -w "$home" ] && break; done
cd "$home" || exit
"""
MAKE_FOLDERS = """
for program in setsid base64 tail head tar gzip; do
  command -v $program >/dev/null || { echo "its image lacks the program $program"; exit 1; }
done
mkdir -p workspace && umask 077 && mkdir -p .sandbank/jobs || exit
"""
FIND_FOLDERS = """
[ -d .sandbank/jobs ] && echo "@$(pwd -P)@$(base64 2>/dev/null <.sandbank/workdir)@"; true
"""

T = TypeVar("T")

logger = logging.getLogger("sandbank.supervisor")


def labels(name: str) -> dict[str, str]:
    return {**LABELS, NAME_LABEL: name}


def size_of(options: Options) -> dict[str, int]:
    return {name: int(value) for name, value in (options.resources or {}).items()}


def error_for_status(status: int, text: str, headers: Mapping[str, str] = {}) -> SandboxError:
    """Translate an HTTP error response."""
    if status == 429:
        after = {name.lower(): value for name, value in headers.items()}.get("retry-after", "")
        return RateLimited(text, retry_after=float(after) if after.isdecimal() else None)
    return SandboxNotFound(text) if status in (404, 410) else ProviderError(f"{status}: {text}")


async def _retry_if_rate_limited(call: Callable[[], Awaitable[T]], deadline: float) -> T:
    """Raises the last RateLimited if the next try would come after `deadline`."""
    backoff, has_warned = FIRST_PAUSE, False
    while True:
        try:
            return await call()
        except RateLimited as error:
            # The random part keeps replicas that were refused together from returning together.
            pause = max(error.retry_after or 0, backoff) + random.uniform(0, backoff)
            if (left := deadline - time.monotonic()) < pause:
                raise
            if not has_warned:
                logger.warning(
                    "The service is busy. Trying again for up to %.0f s: %s", left, error
                )
        await asyncio.sleep(pause)
        backoff, has_warned = min(2 * backoff, LONGEST_PAUSE), True


class RemoteProvider(Provider):
    """The base class of cloud providers. An instance belongs to the first event loop to use it."""

    honours = ALWAYS_HONOURED
    resources: ClassVar[tuple[str, ...]] = ("cpu", "memory_mb")
    """The keys that `Options.resources` may have, if it is supported. Each takes a whole number."""
    online: ClassVar[bool] = True
    """Whether its sandboxes have the internet by default, which satisfies `network=True`."""
    lifetime: float | None = 300
    """Seconds that a sandbox outlives its supervisor. None if the service has no expiry."""
    sleeps_when_idle: ClassVar[bool] = False
    """Whether the service only pauses an idle sandbox, and never removes it.

    If so, `_renew` keeps the sandbox awake for `lifetime`, and the reaper stands in for an expiry.
    The sandbox's id must be its name.
    """
    reaches_loopback: ClassVar[bool] = False
    """Whether to carry connections to servers on this machine's loopback. Needs `exec.stream`."""
    network_advice: ClassVar[str] = ""
    """A sentence that is added to the error if a sandbox cannot reach the relay."""

    @property
    def variables(self) -> tuple[str, ...]:
        """The variables that must be set. Their values are hidden in errors.

        A provider in another package sets this as a class attribute.
        """
        return built_in_keys(self.name)

    @property
    def shares_files(self) -> bool:
        return False

    def __init__(self, home: Path | None = None) -> None:
        super().__init__(home)
        self._channels: dict[str, Channel] = {}
        self._renewals: dict[str, asyncio.Task[None]] = {}
        self._timed_out: set[str] = set()

    @abstractmethod
    async def _make(self, name: str, options: Options) -> str:
        """Start a sandbox that lasts for `lifetime`, and return its id.

        Give the sandbox this `name`, or else `labels(name)`. The base class applies the options
        `env`, `timeout` and `auto_destroy_minutes`.
        """

    @abstractmethod
    async def _records(self) -> builtins.list[Record]:
        """List all sandboxes that have `LABELS`, or whose name starts with `PREFIX`."""

    @abstractmethod
    async def _connect(self, sandbox_id: str) -> Channel: ...

    @abstractmethod
    async def _remove(self, sandbox_id: str) -> None:
        """Remove a sandbox. If it is gone already, this may raise SandboxNotFound."""

    async def _renew(self, sandbox_id: str, seconds: int) -> None:
        """Let the sandbox expire `seconds` from now. Needed unless `lifetime` is None."""
        raise NotImplementedError

    async def _expose(self, sandbox_id: str, port: int) -> str:
        """Needed for the capability port.expose."""
        raise NotImplementedError

    def _translate(self, error: Exception) -> SandboxError | None:
        """Translate an error of the SDK. `errors` adds the provider and the sandbox's id.

        Return None for a plain ProviderError.
        """
        return None

    @contextlib.contextmanager
    def errors(self, sandbox_id: str | None = None) -> Iterator[None]:
        """Raise whatever goes wrong as a SandboxError that names provider and sandbox."""
        try:
            yield
        except Exception as error:
            if isinstance(error, SandboxError) and error.provider:
                raise
            ours = error if isinstance(error, SandboxError) else self._translate(error)
            ours = ours or ProviderError(f"{type(error).__name__}: {error}".removesuffix(": "))
            text = str(ours)
            if sandbox_id in self._timed_out:
                text = f"{TIME_IS_UP}: {text}"
            for name in self.variables:
                if len(value := os.environ.get(name, "")) >= 8:
                    text = text.replace(value, f"${name}")
            SandboxError.__init__(ours, text, self.name, sandbox_id)
            if ours is error:
                raise
            raise ours from error

    @contextlib.asynccontextmanager
    async def calling(self, sandbox_id: str | None = None) -> AsyncIterator[None]:
        """Wraps a call to the service, to translate its errors and limit its time."""
        with self.errors(sandbox_id):
            try:
                async with bounded(CALL_TIMEOUT):
                    yield
            except TimeoutError as error:
                raise ProviderError(str(error) or "the service did not answer in time") from error

    async def why_unusable(self) -> str | None:
        if unset := [name for name in self.variables if not os.environ.get(name)]:
            return f"its settings are missing: set {' and '.join(unset)}"
        return None

    def validate(self, options: Options) -> None:
        is_given_anyway = options.network is True and self.online
        super().validate(replace(options, network=None) if is_given_anyway else options)
        for entry in options.allow_list.entries if options.allow_list else ():
            if entry.port or as_address(entry.host):
                problem = f"the service's firewall takes only names without a port, not {entry}"
                raise UnsupportedOption(f"`network`: {problem}", self.name)
        for name, value in (options.resources or {}).items():
            if not (name in self.resources and value > 0 and value % 1 == 0):
                problem = f"`resources` takes whole numbers above 0 for {', '.join(self.resources)}"
                raise UnsupportedOption(f"{problem}, and not {name} = {value}", self.name)
        for name in options.env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                problem = f"the variable name {name!r} may have only letters, digits and '_'"
                raise UnsupportedOption(problem, self.name)

    async def _create(self, options: Options) -> Sandbox:
        if reason := await self.why_unusable():
            raise ProviderError(reason, self.name)
        with self.errors():
            name, limit = new_name(self._home), options.timeout or CREATE_TIMEOUT
        deadline = time.monotonic() + limit
        attempts: builtins.list[asyncio.Task[str]] = []

        async def make() -> str:
            if attempts:  # The refusal may have come after the service had made the sandbox.
                for sandbox_id in await self._ids_of(name):
                    await self.destroy(sandbox_id)
            if self.sleeps_when_idle:
                reaper.destroy_at_exit(self.name, self._home, name, delay=ORPHAN_LIFETIME)
            attempts.append(making := asyncio.create_task(self._make(name, options)))
            await asyncio.wait([making])  # A cancellation must not lose the service's answer.
            with self.errors():
                return making.result()

        try:
            async with asyncio.timeout(limit):
                sandbox_id = await _retry_if_rate_limited(make, deadline)
                sandbox = RemoteSandbox(self, sandbox_id)
                sandbox.allow_list = options.allow_list
                sandbox.has_network = options.network is not False
                await _retry_if_rate_limited(partial(sandbox.set_up, options), deadline)
        except BaseException as error:
            if attempts:
                await asyncio.shield(self._remove_half_made(name, attempts[-1]))
            if isinstance(error, TimeoutError):
                raise ProviderError(f"no sandbox was ready after {limit} s", self.name) from None
            raise
        end = time.monotonic() + (options.lifetime or math.inf)
        renewing = keep_running("Renewing a sandbox", partial(self._keep_alive, sandbox_id, end))
        self._renewals[sandbox_id] = asyncio.create_task(renewing)
        return sandbox

    async def _ids_of(self, name: str) -> builtins.list[str]:
        return [record.id for record in await self._ours() if record.name == name]

    async def _remove_half_made(self, name: str, making: asyncio.Task[str]) -> None:
        """Look for the sandbox by name, since the service may create it without ever answering."""
        try:
            async with asyncio.timeout(CLEANUP_TIMEOUT):
                while True:
                    answered, _ = await asyncio.wait([making], timeout=CLEANUP_PAUSE)
                    if answered and not making.cancelled() and not making.exception():
                        found = [making.result()]
                    else:
                        found = await self._ids_of(name)
                    if found or answered:
                        break
                await cancel_and_wait(making)
                for sandbox_id in found:
                    await self.destroy(sandbox_id)
                reaper.forget(name)
        except (SandboxError, TimeoutError) as error:
            reason = str(error) or f"the service gave no answer in {CLEANUP_TIMEOUT} s"
            logger.warning("Sandbox %s may be left; run `sandbank clean`: %s", name, reason)
        finally:
            await cancel_and_wait(making)

    async def _keep_alive(self, sandbox_id: str, end: float) -> None:
        """Renew the lifetime while this process lives, and destroy the sandbox at `end`."""
        is_due = self.sleeps_when_idle
        while self.lifetime and (is_due or end - time.monotonic() > self.lifetime / 5):
            await asyncio.sleep(0 if is_due else self.lifetime / 5)
            is_due = False
            try:
                with self.errors(sandbox_id):
                    async with bounded(max(self.lifetime / 5, 5)):
                        await self._renew(sandbox_id, math.ceil(self.lifetime))
            except SandboxNotFound:
                return
            except SandboxError as error:
                logger.warning("A sandbox's lifetime was not renewed: %s", error)
        if end < math.inf:
            await asyncio.sleep(end - time.monotonic())
            self._renewals.pop(sandbox_id, None)
            self._timed_out.add(sandbox_id)
            try:
                await self.destroy(sandbox_id)
            except SandboxError as error:
                logger.warning("A sandbox's time is up, but it was not destroyed: %s", error)

    async def channel(self, sandbox_id: str) -> Channel:
        if sandbox_id not in self._channels:
            with self.errors(sandbox_id):
                try:
                    channel = await self._connect(sandbox_id)
                except Exception as error:
                    if isinstance(self._translate(error) or error, SandboxNotFound):
                        raise WrongState("the sandbox is terminated") from error
                    raise
                if self._channels.setdefault(sandbox_id, channel) is not channel:
                    await channel.close()
        return self._channels[sandbox_id]

    async def _ours(self) -> builtins.list[Record]:
        async with self.calling():
            records = await self._records()
        return [r for r in records if r.name.startswith(PREFIX) and r.state != "terminated"]

    async def record(self, sandbox_id: str) -> Record:
        for record in await self._ours():
            if record.id == sandbox_id:
                return record
        raise SandboxNotFound("the service has no such sandbox", self.name, sandbox_id)

    async def get(self, sandbox_id: str) -> Sandbox:
        sandbox = RemoteSandbox(self, sandbox_id)
        if (await self.record(sandbox_id)).state == "running":
            await sandbox.attach()
        return sandbox

    async def list(
        self, state: State | None = None, limit: int | None = None
    ) -> builtins.list[Sandbox]:
        records = sorted(await self._ours(), key=lambda record: record.created)
        wanted = [record for record in records if state in (None, record.state)]
        return [RemoteSandbox(self, record.id) for record in wanted[:limit]]

    async def destroy(self, sandbox_id: str) -> None:
        if renewal := self._renewals.pop(sandbox_id, None):
            renewal.cancel()

        async def remove() -> None:
            with contextlib.suppress(SandboxNotFound):
                async with self.calling(sandbox_id):
                    await self._remove(sandbox_id)

        try:
            await _retry_if_rate_limited(remove, time.monotonic() + CLEANUP_TIMEOUT)
            reaper.forget(sandbox_id)
        finally:
            if channel := self._channels.pop(sandbox_id, None):
                with self.errors(sandbox_id):
                    await channel.close()

    async def leftovers(self) -> builtins.list[Sandbox]:
        return [
            RemoteSandbox(self, r.id) for r in await self._ours() if is_orphan(r.name, self._home)
        ]

    async def close(self) -> None:
        """This also stops the renewals, so the sandboxes that were not destroyed expire."""
        while self._renewals:
            self._renewals.popitem()[1].cancel()
        while self._channels:
            with self.errors():
                await self._channels.popitem()[1].close()


class ProviderWithClient(RemoteProvider):
    """A provider whose `_client` is a cached property. After `close`, a call opens a new client."""

    async def close(self) -> None:
        await super().close()
        if client := vars(self).pop("_client", None):
            await self._close_client(client)

    async def _close_client(self, client: Any) -> None:
        await client.aclose()


class ProviderWithVolumes(RemoteProvider):
    """The services put no labels on volumes, so these calls see all of the account's."""

    @abstractmethod
    async def _volumes(self) -> builtins.list[str]: ...

    @abstractmethod
    async def _make_volume(self, name: str) -> None: ...

    @abstractmethod
    async def _remove_volume(self, name: str) -> None: ...

    async def _create(self, options: Options) -> Sandbox:
        if options.volumes and (absent := options.volumes.keys() - await self.list_volumes()):
            problem = f"there is no volume {min(absent)}: make it with `create_volume`"
            raise ProviderError(problem, self.name)
        return await super()._create(options)

    async def create_volume(self, name: str) -> str:
        if name not in await self.list_volumes():
            async with self.calling():
                await self._make_volume(name)
        return name

    async def list_volumes(self) -> builtins.list[str]:
        async with self.calling():
            return sorted(await self._volumes())

    async def delete_volume(self, name: str) -> None:
        if name in await self.list_volumes():
            async with self.calling():
                await self._remove_volume(name)


class RemoteSandbox(Sandbox):
    """A sandbox from `Provider.list` has the `workdir` "." until its first use connects it."""

    provider: RemoteProvider

    def __init__(self, provider: RemoteProvider, sandbox_id: str) -> None:
        super().__init__(provider, sandbox_id, ".")
        self.private_folder = ""
        """Where Sandbank keeps its files in the sandbox, outside `workdir`."""
        self._has_mounted_workdir = False
        self._sync: RemoteSync | None = None
        self._finished_jobs: list[str] = []

    async def set_up(self, options: Options) -> None:
        """Give a new sandbox its variables, and note its working folder if one is mounted."""
        await self._find_folders(GO_HOME + MAKE_FOLDERS + FIND_FOLDERS)
        if options.env:
            await self._upload(f"{self.private_folder}/env", os.fsencode(exports(options.env)))
        if options.workdir:
            self.workdir, self._has_mounted_workdir = os.path.realpath(options.workdir), True
            await self._upload(f"{self.private_folder}/workdir", os.fsencode(self.workdir))

    async def attach(self) -> None:
        """Find the working folder of a sandbox that has been set up."""
        if not self.private_folder:
            await self._find_folders(GO_HOME + FIND_FOLDERS)

    async def _find_folders(self, script: str) -> None:
        # Cloudflare answers for a container that has ended by starting an empty one.
        if "@" not in (output := await self._run(script)):
            raise WrongState("the sandbox has ended, and its files are gone", *self._error_context)
        home, mounted, _ = output.split("@", 1)[1].rsplit("@", 2)
        self.workdir = os.fsdecode(base64.b64decode(mounted)) or f"{home}/workspace"
        self.private_folder = f"{home}/.sandbank"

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
        process = Streamed(job, self._call, stdin)
        self._track(process.running)
        if not await process.started():
            raise WrongState("the sandbox is terminated", *self._error_context)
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
        await install_client(self.check_call, self.private_folder)
        if "SANDBANK_RELAY_URL" in env:
            await self._check_relay(env)
        if self._has_mounted_workdir:
            return False
        self._sync = RemoteSync(files, self.check_call, self.private_folder)
        await self._sync.start(self._has_new_edits, warn)
        return True

    async def fetch_files(self, files: Mirror) -> None:
        await (self._sync or RemoteSync(files, self.check_call, self.private_folder)).finish()

    async def _has_new_edits(self) -> bool:
        """Whether a file in the working folder was modified since this last returned True."""
        folder, mark = shlex.quote(self.workdir), shlex.quote(f"{self.private_folder}/checked")
        newer = f"find {folder} -newer {mark} 2>/dev/null | head -n 1"
        script = f'if [ ! -e {mark} ] || [ -n "$({newer})" ]; then touch {mark}; echo edited; fi'
        return "edited" in await self._run(script)

    async def _check_relay(self, env: Mapping[str, str]) -> None:
        probe = shlex.join(["python3", "-c", RELAY_PROBE, str(RELAY_TIMEOUT)])
        if (result := await self.exec(probe, timeout=None, env=env)).exit_code:
            raise SupervisorError(
                f"its {self.provider.name} sandbox cannot reach the relay at "
                f"{env['SANDBANK_RELAY_URL']}. Run `sandbank serve` at an address that the sandbox "
                "can reach, and name it with --relay or Session(relay=...). "
                + f"{self.provider.network_advice} The sandbox says: ".lstrip()
                + result.stderr[-500:].strip()
            )

    def _reaches_directly(self, upstream: Upstream) -> bool:
        if self.provider.reaches_loopback and is_loopback(upstream.address[0]):
            return False
        if super()._reaches_directly(upstream):
            return True
        if "exec.stream" not in self.provider.capabilities:  # The gateway's tunnel needs it.
            raise UnsupportedOption(
                f"cannot reach {upstream.authority}: serve it under a name at port 80 or 443, "
                "and add that name to `network`",
                *self._error_context,
            )
        return False

    async def destroy(self) -> None:
        try:
            await cancel_and_wait(*self._tasks)
        finally:
            await super().destroy()

    async def expose_port(self, port: int) -> str:
        self.provider.require("port.expose", self.id)
        self._check_port(port)
        async with self.provider.calling(self.id):
            return await self.provider._expose(self.id, port)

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
        """Upload a job with `source` as its input. An error or a cancellation kills the job."""
        self.provider.validate(Options(env=env or {}))
        await self.attach()
        async with self._call() as channel:
            job = Job(f"{self.private_folder}/jobs/{token_hex(8)}", self._run, channel.output_size)
        own, folder = shlex.quote(self.private_folder), shlex.quote(self._locate(cwd or ""))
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
            self._finished_jobs.append(job.prefix)

    async def _pipe(
        self,
        argv: Sequence[str],
        source: IO[bytes] | None,
        out: Sink,
        err: Sink,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> ExitStatus:
        async with self.job(argv, cwd=cwd, env=env, source=source) as job, asyncio.timeout(timeout):
            return await job.follow(out, err)

    async def run_on_path(
        self, script: str, path: str, *, source: IO[bytes] | None = None, sink: Sink = len
    ) -> None:
        await self.attach()
        await super().run_on_path(script, path, source=source, sink=sink)

    async def _run(self, script: str) -> str:
        # The files of finished jobs are removed with the next script, which saves a call.
        finished, self._finished_jobs = self._finished_jobs, []
        clearing = "".join(f"rm -rf {shlex.quote(prefix)}.*\n" for prefix in finished)
        async with self._call() as channel:
            result = await channel.run(clearing + script)
        if result.exit_code:
            output = (result.stdout + result.stderr).strip()[-2000:]
            problem = (
                output or f"one of Sandbank's own commands ended with status {result.exit_code}"
            )
            raise ScriptFailed(problem, *self._error_context)
        return result.stdout

    async def _upload(self, path: str, data: bytes) -> None:
        async with self._call() as channel:
            await channel.upload(path, data)

    @contextlib.asynccontextmanager
    async def _call(self) -> AsyncIterator[Channel]:
        async with self.provider.calling(self.id):
            yield await self.provider.channel(self.id)
