"""Sandboxes on this machine. In each one, a keeper process starts and ends all the others.

Under `SANDBANK_HOME/sandboxes/PROVIDER`, a sandbox has its keeper's socket `ID.sock`, and the
folder `ID` unless it was given a working folder. `local` and `bubblewrap` add a record, `ID.json`.
Only the keeper knows the sandbox's variables, so no secret is stored.
"""

import asyncio
import builtins
import contextlib
import json
import re
import shutil
import socket
import sys
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any

from ..disk import too_new
from ..errors import SupervisorError
from . import background, control, gateway, python
from .errors import ProviderError, SandboxNotFound, WrongState
from .gateway import proxy
from .options import Options, check_sources
from .piped import FindCause, PipedProcess, TerminalProcess
from .process import Process, Terminal
from .sandbox import SHELL, Provider, Sandbox, State, check_argv

FORMAT = 1
FILES = ("draft", "json", "sock")
CREATE_TIMEOUT = 60
DESTROY_TIMEOUT = 30
ID_PATTERN = re.compile(r"[0-9a-f]{20}")

_keeper_ends: dict[str, Future[None]] = {}
"""The end of each running keeper that this process has started, by its sandbox's id."""


def new_id() -> str:
    """Ids sort by age."""
    return f"{time.time_ns() // 1000:013x}{token_hex(4)}"[:20]


@dataclass(frozen=True)
class Plan:
    """How a provider wants a keeper started."""

    wrapper: Sequence[str]
    """The start of a command line, which runs the keeper in its sandbox."""
    tracking: str
    """How the keeper finds the sandbox's processes. See `keeper.Keeper`."""
    workdir: str
    network: bool


class HostSandbox(Sandbox):
    def __init__(
        self, provider: Provider, sandbox_id: str, workdir: str, control_path: Path, network: bool
    ) -> None:
        super().__init__(provider, sandbox_id, workdir)
        self.control_path = control_path
        self.has_network = network
        self._exposed: dict[int, int] = {}

    @property
    def is_asleep(self) -> bool:
        return False

    def watch_limits(self) -> FindCause:
        async def no_cause() -> None:
            return None

        return no_cause

    async def state(self) -> State:
        try:
            control.connect(self.control_path).close()
        except ConnectionError:
            return "terminated"
        return "running"

    async def start(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bool = False,
        merge_stderr: bool = False,
    ) -> Process:
        folder, env = self._for_process(argv, cwd, env)
        with self._keeper_errors(f"start {argv[0]!r} in {folder}"):
            return await PipedProcess.start(self, argv, folder, env, stdin, merge_stderr)

    async def terminal(
        self,
        argv: Sequence[str] = SHELL,
        *,
        columns: int = 80,
        rows: int = 24,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Terminal:
        folder, env = self._for_process(argv, cwd, {"TERM": "xterm-256color", **(env or {})})
        with self._keeper_errors(f"open a terminal in {folder}"):
            return await TerminalProcess.open(self, argv, folder, env, columns, rows)

    def _for_process(
        self, argv: Sequence[str], cwd: str | None, env: Mapping[str, str] | None
    ) -> tuple[str, dict[str, str]]:
        """Check the arguments for a new process, and return its folder and its variables."""
        check_argv(argv)
        self._check_awake()
        self.provider.validate(Options(env=env or {}))
        return str(Path(self.workdir, cwd or "")), {**self.variables, **(env or {})}

    def _reaches_directly(self, upstream: gateway.Upstream) -> bool:
        return self.has_network and upstream.is_direct

    async def _open_gateway(self, handle: gateway.Handler, *, has_key: bool) -> int:
        # A key's meter charges the budget, which is not thread-safe.
        return await self._serve(handle, on_this_loop=has_key)

    async def expose_port(self, port: int) -> str:
        """The URL is on this machine's loopback, and works with the network off too."""
        self._check_port(port)
        if port not in self._exposed:
            self._exposed[port] = port if self.has_network else self.publish(port, at=0)
        return f"http://127.0.0.1:{self._exposed[port]}"

    def publish(self, port: int, at: int) -> int:
        """Forward the port `at` on this machine's loopback to `port` in the sandbox.

        If `at` is 0, any free port is used. Returns the port on this machine, which stays open
        until the sandbox or this process ends.
        """
        with self._keeper_errors(f"expose port {port}"), contextlib.ExitStack() as undo:
            keeper = undo.enter_context(control.connect(self.control_path))
            listener = socket.create_server(("127.0.0.1", at))
            undo.pop_all()
        number = int(listener.getsockname()[1])
        handle = gateway.pipe_to(partial(self.connect, port))
        background.submit(gateway.serve(listener, handle, keeper))
        return number

    async def open_port(self, port: int, connect: gateway.Connect) -> None:
        self._check_port(port)
        await self._serve(gateway.pipe_to(connect), port)

    async def _open_proxy(self, allowed: gateway.AllowList) -> None:
        await self._serve(proxy.proxy_handler(allowed, self._report_refusal), proxy.PROXY_PORT)
        for host, port in allowed.loopback_servers:
            handle = gateway.pipe_to(partial(asyncio.open_connection, host, port))
            await self._serve(handle, port, host=host)

    async def connect(self, port: int) -> gateway.Stream:
        self._check_port(port)
        try:
            return await self._connect("127.0.0.1", port)
        except ConnectionRefusedError:
            # A server that listens at "localhost", as Vite does, may have only the IPv6 address.
            with contextlib.suppress(OSError):
                return await self._connect("::1", port)
            raise

    async def _connect(self, host: str, port: int) -> gateway.Stream:
        with await control.request(self.control_path, "socket", host) as connection:
            inside = await control.receive_socket(connection)
        with inside:
            inside.setblocking(False)
            await asyncio.get_running_loop().sock_connect(inside, (host, port))
            return await asyncio.open_connection(sock=inside.dup())

    async def _serve(
        self,
        handle: gateway.Handler,
        port: int = 0,
        *,
        host: str = "127.0.0.1",
        on_this_loop: bool = False,
    ) -> int:
        """Serve a port on the sandbox's loopback until the sandbox ends, and return its number."""
        self._check_awake()
        action = f"listen at port {port}" if port else "open a gateway"
        with self._keeper_errors(action), contextlib.ExitStack() as undo:
            keeper = undo.enter_context(await control.request(self.control_path, "socket", host))
            listener = undo.enter_context(await control.receive_socket(keeper))
            listener.bind((host, port))
            listener.listen(socket.SOMAXCONN)
            undo.pop_all()
        port = int(listener.getsockname()[1])
        serving = gateway.serve(listener, handle, keeper)
        if on_this_loop:
            self._track(asyncio.create_task(serving))
        else:
            background.submit(serving)
        return port

    def _check_awake(self) -> None:
        if self.is_asleep:
            raise WrongState("the sandbox is asleep: wake it first", *self._error_context)

    @contextlib.contextmanager
    def _keeper_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except ConnectionError:
            raise WrongState(
                f"cannot {action}: the sandbox is terminated", *self._error_context
            ) from None
        except OSError as error:
            raise ProviderError(
                f"cannot {action}: {error.strerror}", *self._error_context
            ) from error


class KeeperProvider(Provider):
    """What `local`, `bubblewrap` and `docker` share. Each of their sandboxes is a `HostSandbox`."""

    capabilities = frozenset({"exec.stream", "port.expose", "port.forward", "terminal"})
    honours = frozenset({"workdir", "env", "network", "mounts", "auto_destroy_minutes", "timeout"})
    takes_allow_list = True

    def __init__(self, home: Path | None = None) -> None:
        super().__init__(home)
        self._folder = self._home / "sandboxes" / self.name

    def validate(self, options: Options) -> None:
        super().validate(options)
        check_sources(options, self.name)

    async def create(self, **options: Any) -> Sandbox:
        """For a list of hosts, turn the sandbox's network off and open the gateway's proxy."""
        self.validate(checked := Options(**options))
        if not (allowed := checked.allow_list):
            return await self._create(checked)
        # HTTPS is not decrypted on the way, so the sandbox must trust what the supervisor trusts.
        certificates = await asyncio.to_thread(proxy.trusted_certificates)
        trust = dict.fromkeys(proxy.CA_VARIABLES if certificates else (), proxy.CA_BUNDLE)
        env = {**trust, **checked.env, **proxy.proxy_variables(allowed)}
        sandbox = await self._create(replace(checked, network=False, env=env))
        try:
            assert isinstance(sandbox, HostSandbox)
            sandbox.allow_list = allowed
            await sandbox._open_proxy(allowed)
            await sandbox.write_file(proxy.CA_BUNDLE, certificates)
        except BaseException:
            await asyncio.shield(sandbox.destroy())
            raise
        return sandbox

    @contextlib.asynccontextmanager
    async def _starting(self, sandbox_id: str, options: Options) -> AsyncIterator[None]:
        """Limits the time that a sandbox takes to start, and explains why it did not."""
        timeout = options.timeout or CREATE_TIMEOUT
        try:
            async with asyncio.timeout(timeout):
                yield
        except (OSError, control.LaunchFailed) as error:
            reason = f"not ready after {timeout} s" if type(error) is TimeoutError else error
            raise ProviderError(f"could not start: {reason}", self.name, sandbox_id) from error

    def _check_id(self, sandbox_id: str) -> None:
        if not ID_PATTERN.fullmatch(sandbox_id):
            raise SandboxNotFound("that is not an id of this provider", self.name, sandbox_id)

    def _private_folder(self) -> Path:
        for folder in (self._home, self._folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._folder

    def _make_workdir(self, sandbox_id: str, options: Options) -> Path:
        folder = self._private_folder()
        workdir = Path(options.workdir or folder / sandbox_id).resolve()
        workdir.mkdir(exist_ok=True)
        return workdir

    def _path(self, sandbox_id: str, kind: str) -> Path:
        return self._folder / f"{sandbox_id}.{kind}"

    def _remove_files(self, sandbox_id: str, *kinds: str) -> None:
        for kind in kinds:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self._path(sandbox_id, kind).unlink()


class HostProvider(KeeperProvider):
    """Starts each keeper as a child process, and records its sandbox in a file."""

    _sandbox_type: type[HostSandbox] = HostSandbox

    @abstractmethod
    def _launchers(self) -> Path:
        """Where a sandbox sees the folder that `python.launchers` makes."""

    @abstractmethod
    def _environment(self, options: Options) -> dict[str, str]:
        """The variables that a sandbox has unless its options replace them."""

    @abstractmethod
    def _plan(self, sandbox_id: str, options: Options, workdir: Path) -> Plan: ...

    def _release(self, sandbox_id: str) -> None:
        """Remove what `_plan` made for a sandbox that has ended. It may block."""

    async def fingerprint(self, options: Options) -> str:
        """Compiled packages belong to one version of Python or Node.js."""
        env = {**self._environment(options), **options.env}
        programs = [sys.executable, shutil.which("node", path=env["PATH"])]
        files = [Path(program).resolve() for program in programs if program]
        return repr([(str(file), file.stat().st_size, file.stat().st_mtime) for file in files])

    async def _create(self, options: Options) -> Sandbox:
        sandbox_id = new_id()
        try:
            async with self._starting(sandbox_id, options):
                await self._launch(sandbox_id, options)
        except BaseException:
            self._release(sandbox_id)
            self._remove_files(sandbox_id, *FILES)
            shutil.rmtree(self._folder / sandbox_id, ignore_errors=True)
            raise
        return await self.get(sandbox_id)

    async def _launch(self, sandbox_id: str, options: Options) -> None:
        plan = self._plan(sandbox_id, options, self._make_workdir(sandbox_id, options))
        # The record is written first, so that a full disk leaves no keeper behind. It gets its
        # real name, which makes the sandbox visible, only once the keeper runs.
        draft = self._path(sandbox_id, "draft")
        draft.write_text(
            json.dumps({"format": FORMAT, "workdir": plan.workdir, "network": plan.network})
        )
        end = _keeper_ends[sandbox_id] = await control.launch(
            plan.wrapper,
            self._path(sandbox_id, "sock"),
            python.with_client({**self._environment(options), **options.env}, self._launchers()),
            plan.tracking,
            options.lifetime,
        )
        end.add_done_callback(lambda _: _keeper_ends.pop(sandbox_id))
        draft.replace(self._path(sandbox_id, "json"))

    async def get(self, sandbox_id: str) -> Sandbox:
        self._check_id(sandbox_id)
        path = self._path(sandbox_id, "json")
        try:
            record = json.loads(path.read_bytes())
            if why := too_new("it", record["format"], FORMAT):
                raise ValueError(why)
            workdir, network = record["workdir"], record["network"]
        except FileNotFoundError:
            raise SandboxNotFound(f"not found in {self._folder}", self.name, sandbox_id) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ProviderError(f"cannot read {path}: {error}", self.name, sandbox_id) from error
        control_path = self._path(sandbox_id, "sock")
        return self._sandbox_type(self, sandbox_id, workdir, control_path, network)

    async def list(
        self, state: State | None = None, limit: int | None = None
    ) -> builtins.list[Sandbox]:
        found = []
        for path in sorted(self._folder.glob("*.json")):
            with contextlib.suppress(SandboxNotFound):
                sandbox = await self.get(path.stem)
                if state is None or await sandbox.state() == state:
                    found.append(sandbox)
        return found[:limit]

    async def destroy(self, sandbox_id: str) -> None:
        """The keeper is told before the first wait, so a cancelled call still ends the sandbox."""
        if not ID_PATTERN.fullmatch(sandbox_id):
            return
        try:
            async with asyncio.timeout(DESTROY_TIMEOUT):
                with (
                    contextlib.suppress(ConnectionError),
                    await control.request(self._path(sandbox_id, "sock"), "stop") as connection,
                ):
                    await control.receive(connection)
                if end := _keeper_ends.get(sandbox_id):
                    await background.result(end)
            await asyncio.to_thread(self._release, sandbox_id)
            self._remove_files(sandbox_id, *FILES)
        except (OSError, SupervisorError) as error:
            reason = str(error) or f"it still runs after {DESTROY_TIMEOUT} s"
            raise ProviderError(f"could not destroy it: {reason}", self.name, sandbox_id) from error
