"""`Sandbox` and `Provider`, the two classes that every provider implements.

A sandbox's calls are all built on `start`. Files are read and written by programs that run inside,
so a link or an archive entry can lead only to what the sandbox could reach by itself.
"""

import asyncio
import builtins
import contextlib
import dataclasses
import io
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, ClassVar, Literal

from sandbank_relay.home import default_home

from ..workspace.sync.mirror import Mirror
from . import tunnel
from .errors import (
    CapabilityNotSupported,
    ExecTimeout,
    FileTooLarge,
    ProviderError,
    UnsupportedOption,
)
from .gateway import AllowList, Connect, Handler, Key, Refusal, Stream, Upstream, url_inside
from .options import Options
from .process import CHUNK, ExecResult, ExitStatus, Process, Sink, Tail, Terminal, communicate

MAX_READ = 1 << 30
"""Bytes that `read_file` holds in memory, unless its caller allows more."""
SHELL = ("/bin/sh", "-c", "command -v bash >/dev/null && exec bash --norc; exec /bin/sh")
"""A terminal's default program. It skips start-up files, which could replace the sandbox's PATH."""
MISSING = 44
MUST_EXIST = f'[ -e "$1" ] || exit {MISSING}; '
REFUSE_SPECIAL = '[ -f "$1" ] || [ ! -e "$1" ] || { echo "not a regular file" >&2; exit 1; }; '

State = Literal["creating", "running", "stopped", "error", "terminated"]
Capability = Literal[
    "exec.stream", "sleep", "volumes", "snapshot", "port.expose", "port.forward", "terminal"
]
OnRefusal = Callable[[Refusal], Coroutine[Any, Any, None]]


def check_argv(argv: Sequence[str]) -> None:
    if isinstance(argv, str) or not argv:
        raise ValueError(
            "expected a list of a program and its arguments. For a shell line, use exec"
        )


class Sandbox(ABC):
    """Relative paths start at `workdir`. Cancelling a call kills the command that it ran."""

    def __init__(self, provider: "Provider", sandbox_id: str, workdir: str) -> None:
        self.provider = provider
        self.id = sandbox_id
        self._error_context = provider.name, sandbox_id
        """The arguments with which an error names this sandbox."""
        self.workdir = workdir
        """The working folder, as processes inside see it."""
        self.variables: dict[str, str] = {}
        """Variables for the commands that are started through this object from now on."""
        self.has_network = True
        """False if the sandbox is known to reach nothing but the gateway."""
        self.allow_list: AllowList | None = None
        """The only hosts that the sandbox may reach, if its `network` is a list."""
        self._refusal_listener: tuple[asyncio.AbstractEventLoop, OnRefusal] | None = None
        self._gateway_ports: dict[tuple[object, ...], int] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    @abstractmethod
    async def state(self) -> State: ...

    @abstractmethod
    async def start(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bool = False,
        merge_stderr: bool = False,
    ) -> Process:
        """Start a program, with `env` on top of the sandbox's variables (`exec.stream`).

        Its input is empty unless `stdin` is set. A cancelled start leaves no process.
        """

    async def reach(
        self, url: str, key: Key | None = None, *, requests: Sequence[str] | None = None
    ) -> str:
        """Let the sandbox reach the server at `url`, and return the URL to use inside.

        With a `key`, the gateway passes only the requests that the key is for, and adds the key to
        them. Otherwise it passes those that match `requests`, such as "POST /rpc", or all.
        """
        upstream = Upstream.of(url)
        if not key and self._reaches_directly(upstream):
            return url
        which = upstream, key, None if requests is None else tuple(requests)
        if which not in self._gateway_ports:
            handle = upstream.handler(key, requests, self._report_refusal)
            self._gateway_ports[which] = await self._open_gateway(handle, has_key=key is not None)
        return url_inside(url, self._gateway_ports[which])

    def _reaches_directly(self, upstream: Upstream) -> bool:
        """Whether the sandbox can connect to this server without the gateway."""
        is_allowed = not self.allow_list or self.allow_list.allows(*upstream.address)
        return self.has_network and is_allowed

    async def _open_gateway(self, handle: Handler, *, has_key: bool) -> int:
        """Serve a new port on the sandbox's loopback until the sandbox ends. Returns the port."""
        process = await self.start(tunnel.COMMAND, stdin=True)
        if not (port := (await process.stdout.readline()).strip()).isdigit():
            await process.kill()
            output = (await process.stderr.read(2000)).decode(errors="replace").strip()
            raise ProviderError(f"cannot open a gateway: {output}", *self._error_context)
        self._track(asyncio.create_task(tunnel.serve(process, handle)))
        return int(port)

    def _track(self, task: asyncio.Task[Any]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    @contextlib.asynccontextmanager
    async def batch(
        self, argv: Sequence[str], env: Mapping[str, str], *, has_input: bool
    ) -> AsyncIterator[Process]:
        """Start a process that gets all of its input before its output is read.

        Unlike `start`, this works on every provider. Without input, stderr is merged into stdout.
        """
        yield await self.start(argv, env=env, stdin=has_input, merge_stderr=not has_input)

    async def send_files(
        self, files: Mirror, env: Mapping[str, str], warn: Callable[[str], None]
    ) -> bool:
        """Get the sandbox ready for an agent whose working folder is `files`.

        Returns whether the sandbox has a copy, which `fetch_files` must bring back. A sandbox on
        this machine works in the folder itself.
        """
        return False

    async def fetch_files(self, files: Mirror) -> None:  # noqa: B027
        """Fetch the sandbox's copy for the last time, even if another process sent it."""

    def on_refusal(self, callback: OnRefusal) -> None:
        """Await `callback` on this event loop for each request that the gateway refuses."""
        self._refusal_listener = asyncio.get_running_loop(), callback

    async def refusal_for(self, host: str, port: int) -> str | None:
        """Apply `network` to a request that the supervisor is about to make for the sandbox.

        Returns None if the request is allowed. Otherwise it reports the refusal as the gateway
        does, and returns the reason. `host` is as `normalize_host` writes it.
        """
        if self.has_network and not self.allow_list:
            return None
        if reason := (self.allow_list or AllowList(())).objection(host, port):
            await self._report_refusal(Refusal(host, port, reason))
        return reason

    async def _report_refusal(self, refusal: Refusal) -> None:
        if self._refusal_listener:
            loop, callback = self._refusal_listener
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(callback(refusal), loop))

    async def destroy(self) -> None:
        await self.provider.destroy(self.id)

    async def sleep(self) -> None:
        raise self.provider.lacks("sleep", self.id)

    async def wake(self) -> None:
        raise self.provider.lacks("sleep", self.id)

    async def snapshot(self) -> str:
        raise self.provider.lacks("snapshot", self.id)

    async def expose_port(self, port: int) -> str:
        """A URL at which this machine reaches the server at `port` in the sandbox."""
        raise self.provider.lacks("port.expose", self.id)

    async def connect(self, port: int) -> Stream:
        """Connect to `port` on the sandbox's loopback. Raises OSError if nothing listens there."""
        raise self.provider.lacks("port.forward", self.id)

    async def open_port(self, port: int, connect: Connect) -> None:
        """Listen at `port` on the sandbox's loopback, and join each connection to `connect()`.

        `connect` runs on the event loop of a background thread.
        """
        raise self.provider.lacks("port.forward", self.id)

    async def terminal(
        self,
        argv: Sequence[str] = SHELL,
        *,
        columns: int = 80,
        rows: int = 24,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Terminal:
        """Start a program, by default a shell, on a new pseudo-terminal in the sandbox."""
        raise self.provider.lacks("terminal", self.id)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        timeout: float | None = 120,
        *,
        env: Mapping[str, str] | None = None,
    ) -> ExecResult:
        """Run a shell line to its end, or kill it after `timeout` seconds and raise ExecTimeout."""
        out, err = Tail(), Tail()
        try:
            argv = ["/bin/sh", "-c", command]
            status = await self._pipe(argv, None, out.add, err.add, cwd, env, timeout)
        except TimeoutError:
            error = ExecTimeout(f"the command was killed after {timeout} s", *self._error_context)
            error.stdout, error.stderr = out.text(), err.text()
            raise error from None
        return ExecResult(out.text(), err.text(), status.shell_code)

    async def check_call(
        self, argv: Sequence[str], source: IO[bytes] | None = None, sink: Sink = len
    ) -> None:
        """Run a program in `workdir`, with streams of any size, and raise if it fails."""
        err = Tail(2000)
        if not (status := await self._pipe(argv, source, sink, err.add)).ok:
            raise ProviderError(err.text().strip() or str(status), *self._error_context)

    async def read_file(self, path: str, *, limit: int = MAX_READ) -> bytes:
        return await self._collect(MUST_EXIST + REFUSE_SPECIAL + 'exec cat "$1"', path, limit)

    async def write_file(self, path: str, content: bytes | str) -> None:
        """Create or replace a file, and the folders above it. Text is written as UTF-8."""
        data = content.encode() if isinstance(content, str) else content
        script = REFUSE_SPECIAL + 'mkdir -p "${1%/*}/" && exec cat > "$1"'
        await self.run_on_path(script, path, source=io.BytesIO(data))

    async def write_ignored(self, path: str, content: bytes | str) -> None:
        """Write a file, and have git ignore its folder, so that it is not taken for work."""
        await self.write_file(os.path.join(os.path.dirname(path), ".gitignore"), "*\n")
        await self.write_file(path, content)

    async def read_dir(self, path: str = ".") -> list[str]:
        """The sorted names in a folder, hidden ones included."""
        script = 'cd "$1" && exec find . -mindepth 1 -maxdepth 1 -print0'
        found = await self._collect(MUST_EXIST + script, path, MAX_READ)
        return sorted(os.fsdecode(name[2:]) for name in found.split(b"\0") if name)

    async def file_exists(self, path: str) -> bool:
        return await self._test("-e", path)

    async def is_directory(self, path: str) -> bool:
        return await self._test("-d", path)

    async def upload_archive(self, archive: str | os.PathLike[str], path: str = ".") -> None:
        """Unpack the host's tar.gz file `archive` into the folder `path`, as a stream."""
        script = 'mkdir -p "$1" && cd "$1" && exec tar --no-same-owner -xzf -'
        with open(archive, "rb") as source:
            await self.run_on_path(script, path, source=source)

    async def download_archive(self, archive: str | os.PathLike[str], path: str = ".") -> None:
        """Pack the folder `path` into the host's tar.gz file `archive`, whole or not at all."""
        partial = Path(f"{os.fspath(archive)}.{os.urandom(8).hex()}.part")
        try:
            with partial.open("xb") as file:
                script = MUST_EXIST + 'cd "$1" && exec tar -czf - .'
                await self.run_on_path(script, path, sink=file.write)
            partial.replace(archive)
        finally:
            partial.unlink(missing_ok=True)

    def _check_port(self, port: int) -> None:
        if not 0 < port < 1 << 16:
            message = f"a port is from 1 to 65535, not {port}"
            raise UnsupportedOption(message, *self._error_context)

    def _locate(self, path: str) -> str:
        """The absolute form of `path`, which no program can take for an option."""
        return os.path.join(self.workdir, path)

    async def _test(self, flag: str, path: str) -> bool:
        return bool(await self._collect(f'if [ {flag} "$1" ]; then echo yes; fi', path, CHUNK))

    async def _collect(self, script: str, path: str, limit: int) -> bytes:
        content = io.BytesIO()

        def add(chunk: bytes) -> None:
            if content.tell() + len(chunk) > limit:
                raise FileTooLarge(
                    f"{path!r} is over {limit} bytes: raise `limit`, or use download_archive",
                    *self._error_context,
                )
            content.write(chunk)

        await self.run_on_path(script, path, sink=add)
        return content.getvalue()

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
        """Run a program to its end. A timeout, an error or a cancellation kills it."""
        async with asyncio.timeout(timeout):
            process = await self.start(argv, cwd=cwd, env=env, stdin=source is not None)
            return await communicate(process, source, out, err)

    async def run_on_path(
        self, script: str, path: str, *, source: IO[bytes] | None = None, sink: Sink = len
    ) -> None:
        """Run a shell script that gets `path` as $1, and raise if it fails."""
        argv = ["/bin/sh", "-c", script, "sh", self._locate(path)]
        err = Tail(2000)
        status = await self._pipe(argv, source, sink, err.add, cwd="/")
        if status.code == MISSING:
            raise FileNotFoundError(f"{self.provider.name} sandbox {self.id} has no {path!r}")
        if not status.ok:
            reason = err.text().strip() or status
            raise ProviderError(f"{path!r}: {reason}", *self._error_context)


class Provider(ABC):
    """Makes sandboxes of one kind. It never falls back to another provider."""

    name: ClassVar[str]
    isolation: ClassVar[str]
    """Describes how its sandboxes are isolated, as a phrase that is shown in brackets."""
    isolates: ClassVar[bool] = True
    capabilities: ClassVar[frozenset[Capability]]
    honours: ClassVar[frozenset[str]]
    """The fields of `Options` that the provider supports."""
    takes_allow_list: ClassVar[bool] = False
    """Whether it can limit a sandbox to a list of hosts, given as `network`."""
    logins: ClassVar[frozenset[str]] = frozenset()
    """The coding agents, by the name of their runner, that its sandboxes have a login for."""

    def __init__(self, home: Path | None = None) -> None:
        """This makes no calls and starts nothing. `home` is Sandbank's data folder."""
        self._home = Path(home or default_home()).resolve()

    @property
    def shares_files(self) -> bool:
        """Whether an agent's sandbox works in the agent's folder itself, and not in a copy."""
        return "workdir" in self.honours

    def require(self, capability: Capability, sandbox_id: str | None = None) -> None:
        if capability not in self.capabilities:
            raise self.lacks(capability, sandbox_id)

    def lacks(self, capability: Capability, sandbox_id: str | None = None) -> Exception:
        has = ", ".join(sorted(self.capabilities)) or "none"
        message = f"the capability {capability} is missing (this provider has: {has})"
        return CapabilityNotSupported(message, self.name, sandbox_id)

    def validate(self, options: Options) -> None:
        """Raise UnsupportedOption unless the provider supports every given option."""
        try:
            allow_list = options.allow_list
        except ValueError as error:
            raise UnsupportedOption(f"`network`: {error}", self.name) from None
        if allow_list and not self.takes_allow_list:
            raise UnsupportedOption(
                "cannot limit `network` to a list of hosts: use another provider, such as "
                "bubblewrap or docker",
                self.name,
            )
        for option in dataclasses.fields(options):
            given = getattr(options, option.name) not in (None, (), [], {})
            is_allow_list = option.name == "network" and allow_list
            if given and option.name not in {*self.honours, "runner"} and not is_allow_list:
                raise UnsupportedOption(
                    f"does not support `{option.name}`: leave it out, or use another provider",
                    self.name,
                )
        for name in ("timeout", "auto_destroy_minutes"):
            if (value := getattr(options, name)) is not None and not value > 0:
                raise UnsupportedOption(f"`{name}` must be above 0, not {value}", self.name)
        for name, value in options.env.items():
            if not name or "=" in name or not isinstance(value, str) or "\0" in name + value:
                raise UnsupportedOption(
                    f"the variable {name!r} needs a name without '=' and a text value without NUL",
                    self.name,
                )

    async def create(self, **options: Any) -> Sandbox:
        """Make a running sandbox from the fields of `Options`.

        A failure, a timeout or cancellation removes the half-made sandbox.
        """
        checked = Options(**options)
        self.validate(checked)
        return await self._create(checked)

    @abstractmethod
    async def _create(self, options: Options) -> Sandbox: ...

    @abstractmethod
    async def why_unusable(self) -> str | None:
        """None if the provider works on this machine; otherwise the cause and its remedy."""

    async def try_out(self, image: str | None = None) -> str | None:
        """Check more than `why_unusable` has time for, and raise SandboxError if that fails.

        `sandbank doctor` calls this. Returns a remark if something could not be checked.
        """
        return None

    @abstractmethod
    async def get(self, sandbox_id: str) -> Sandbox:
        """Reconnect to a sandbox, whichever process made it, or raise SandboxNotFound."""

    @abstractmethod
    async def list(
        self, state: State | None = None, limit: int | None = None
    ) -> builtins.list[Sandbox]:
        """The sandboxes that have not been destroyed, oldest first."""

    @abstractmethod
    async def destroy(self, sandbox_id: str) -> None:
        """Return once none of the sandbox's processes is left. A missing sandbox is no error."""

    async def can_overlay(self) -> bool:
        """Whether `overlays` work on this machine."""
        return False

    async def fingerprint(self, options: Options) -> str:
        """A text that changes when packages installed in such a sandbox may no longer work."""
        return options.image or ""

    async def create_volume(self, name: str) -> str:
        """Create an empty volume, unless it exists already, and return its name."""
        raise self.lacks("volumes")

    async def list_volumes(self) -> builtins.list[str]:
        raise self.lacks("volumes")

    async def delete_volume(self, name: str) -> None:
        """Remove a volume and its files. A missing volume is no error."""
        raise self.lacks("volumes")

    async def leftovers(self) -> builtins.list[Sandbox]:
        """The sandboxes of this data folder whose owner has ended, for `sandbank clean`."""
        return await self.list(state="terminated")

    async def close(self) -> None:  # noqa: B027
        """Close the provider's connections. Sandboxes stay as they are."""
