"""A container. Commands go straight to its keeper; the engine pauses and copies it."""

import asyncio
import contextlib
import dataclasses
import re
import socket
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from secrets import token_hex
from signal import SIGKILL
from typing import Any

from aiodocker import DockerError

from .. import background, control, gateway
from ..errors import SandboxError, WrongState
from ..gateway import Key
from ..host import HostSandbox
from ..options import WORKDIR
from ..process import ExitStatus, Process
from ..sandbox import Provider, State
from .container import MEGABYTE, name_of
from .engine import NAME, Engine
from .launch import NOT_FOUND

STATES: dict[str, State] = {
    "created": "creating",
    "running": "running",
    "paused": "stopped",
    "dead": "error",
}
SNAPSHOTS = "localhost/sandbank-snapshot"
KILL_COUNTERS = "/sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control"
EXPLAIN_TIMEOUT = 10


class DockerSandbox(HostSandbox):
    def __init__(
        self, provider: Provider, sandbox_id: str, engine: Engine, path: Path, host: dict[str, Any]
    ) -> None:
        super().__init__(provider, sandbox_id, str(WORKDIR), path, host["NetworkMode"] == "host")
        self._engine = engine
        self._name = name_of(sandbox_id)
        self._memory: int = host.get("Memory") or 0
        self._asleep = path.with_suffix(".asleep")  # Spares each command a question to the engine.
        self._kills = 0
        self._ports: dict[int, int] = {}

    async def state(self) -> State:
        return STATES.get((await self._engine_state()).get("Status", ""), "terminated")

    async def start(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bool = False,
        merge_stderr: bool = False,
    ) -> Process:
        self._check_awake()
        process = await super().start(
            argv, cwd=cwd, env=env, stdin=stdin, merge_stderr=merge_stderr
        )
        return ContainedProcess(process, self)

    async def reach(self, url: str, key: Key | None = None) -> str:
        self._check_awake()
        return await super().reach(url, key)

    async def sleep(self) -> None:
        """Freeze every process. They keep their memory, and go on after `wake`."""
        if await self._state_to("sleep") == "running":
            async with self._engine.client("pause it", self.id) as docker:
                await docker.containers.container(self._name).pause()
        self._asleep.touch()

    async def wake(self) -> None:
        if await self._state_to("wake") == "stopped":
            async with self._engine.client("wake it", self.id) as docker:
                await docker.containers.container(self._name).unpause()
        self._asleep.unlink(missing_ok=True)

    async def snapshot(self) -> str:
        """An image of its files, but for the working folder, mounts and volumes."""
        running = await self._state_to("take a snapshot") == "running"
        tag = f"{self.id}-{token_hex(4)}"
        async with self._engine.client("take a snapshot", self.id) as docker:
            container = docker.containers.container(self._name)
            await container.commit(repository=SNAPSHOTS, tag=tag, pause=running, config={})
        return f"{SNAPSHOTS}:{tag}"

    async def expose_port(self, port: int) -> str:
        """A URL on this machine's loopback, which works with the network off too."""
        self._check_port(port)
        if port not in self._ports:
            with self._keeper_errors("expose a port"):
                keeper = control.connect(self._control)
            listener = socket.create_server(("127.0.0.1", 0))
            self._ports[port] = listener.getsockname()[1]
            handle = gateway.pipe_to(partial(self.connect, port))
            background.submit(gateway.serve(listener, handle, keeper))
        return f"http://127.0.0.1:{self._ports[port]}"

    @property
    def is_asleep(self) -> bool:
        return self._asleep.exists()

    async def explain(self, status: ExitStatus) -> ExitStatus:
        """`status`, with the memory limit as its cause if the kernel has just killed for that."""
        if self._memory and not (status.ok or status.cause):
            with contextlib.suppress(TimeoutError, SandboxError):
                async with asyncio.timeout(EXPLAIN_TIMEOUT):
                    return dataclasses.replace(status, cause=await self._out_of_memory())
        return status

    async def _out_of_memory(self) -> str | None:
        cause = f"it exceeded its memory limit of {self._memory // MEGABYTE} MB"
        with contextlib.suppress(WrongState):
            reader = await super().start(["/bin/sh", "-c", f"cat {KILL_COUNTERS}"])
            counters = await reader.stdout.read()
            await reader.wait()
            if found := re.search(rb"^oom_kill (\d+)", counters, re.MULTILINE):
                before, self._kills = self._kills, int(found[1])
                return cause if self._kills > before else None
            if await super().state() == "running":
                return None
        if not self._control.with_suffix(".lifeline").exists():
            return None  # It is being destroyed.
        while (state := await self._engine_state()).get("Running"):
            await asyncio.sleep(0.05)
        if state.get("OOMKilled"):
            return cause
        # Podman 4 does not say why. Nothing inside can kill the keeper: only the kernel, or a user.
        killed = state.get("ExitCode") == ExitStatus(signal=SIGKILL).shell_code
        return f"its container was killed, most likely because {cause}" if killed else None

    async def _engine_state(self) -> dict[str, Any]:
        async with self._engine.client("inspect it", self.id) as docker:
            try:
                return dict((await docker.containers.get(self._name))["State"])
            except DockerError as error:
                if error.status != NOT_FOUND:
                    raise
        return {}

    async def _state_to(self, action: str) -> State:
        if (state := await self.state()) not in ("running", "stopped"):
            raise WrongState(f"cannot {action}: the sandbox is {state}", NAME, self.id)
        return state

    def _check_awake(self) -> None:
        if self.is_asleep:
            raise WrongState("it is asleep: wake it first", NAME, self.id)


class ContainedProcess:
    """Implements `Process`, and tells a failure for want of memory from others."""

    def __init__(self, process: Process, sandbox: DockerSandbox) -> None:
        self.stdout, self.stderr = process.stdout, process.stderr
        self._process = process
        self._sandbox = sandbox
        self._explained: asyncio.Task[ExitStatus] | None = None

    async def write(self, data: bytes) -> None:
        await self._process.write(data)

    def close_stdin(self) -> None:
        self._process.close_stdin()

    async def wait(self) -> ExitStatus:
        status = await self._process.wait()
        self._explained = self._explained or asyncio.create_task(self._sandbox.explain(status))
        return await asyncio.shield(self._explained)

    async def kill(self, signal: int = SIGKILL) -> None:
        """A frozen keeper cannot answer. It passes the signal on when it wakes."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if self._sandbox.is_asleep else None):
                await self._process.kill(signal)
