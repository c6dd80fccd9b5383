"""A container. Commands go straight to its keeper; the engine pauses and copies it."""

import asyncio
import contextlib
from pathlib import Path
from secrets import token_hex
from signal import SIGKILL
from typing import Any

from aiodocker import DockerError

from ..cgroups import count_memory_kills
from ..errors import SandboxError, WrongState
from ..host import HostSandbox
from ..options import MEGABYTE, WORKDIR
from ..piped import FindCause
from ..process import ExitStatus, over_memory_limit
from ..sandbox import Provider, State
from .container import name_of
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
        self._asleep = path.with_suffix(".asleep")  # So that commands need not ask the engine.
        self._kills = 0

    async def state(self) -> State:
        return STATES.get((await self._engine_state()).get("Status", ""), "terminated")

    async def sleep(self) -> None:
        """Freeze every process. They keep their memory, and go on after `wake`."""
        if await self._live_state("sleep") == "running":
            async with self._engine.client("pause it", self.id) as docker:
                await docker.containers.container(self._name).pause()
        self._asleep.touch()

    async def wake(self) -> None:
        if await self._live_state("wake") == "stopped":
            async with self._engine.client("wake it", self.id) as docker:
                await docker.containers.container(self._name).unpause()
        self._asleep.unlink(missing_ok=True)

    async def snapshot(self) -> str:
        """Save the container's files as an image, except for its workdir, mounts and volumes."""
        running = await self._live_state("take a snapshot") == "running"
        tag = f"{self.id}-{token_hex(4)}"
        async with self._engine.client("take a snapshot", self.id) as docker:
            container = docker.containers.container(self._name)
            await container.commit(repository=SNAPSHOTS, tag=tag, pause=running, config={})
        return f"{SNAPSHOTS}:{tag}"

    @property
    def is_asleep(self) -> bool:
        return self._asleep.exists()

    def watch_limits(self) -> FindCause:
        return self._find_cause if self._memory else super().watch_limits()

    async def _find_cause(self) -> str | None:
        """The memory limit, if the kernel has just killed a process for it."""
        with contextlib.suppress(TimeoutError, SandboxError):
            async with asyncio.timeout(EXPLAIN_TIMEOUT):
                return await self._out_of_memory()
        return None

    async def _out_of_memory(self) -> str | None:
        cause = over_memory_limit(self._memory / MEGABYTE)
        with contextlib.suppress(WrongState):
            reader = await self.start(["/bin/sh", "-c", f"cat {KILL_COUNTERS}"])
            counters = (await reader.stdout.read()).decode(errors="replace")
            if (kills := count_memory_kills(counters)) is not None:
                before, self._kills = self._kills, kills
                return cause if kills > before else None
            if await super().state() == "running":
                return None
        if not self.control_path.with_suffix(".lifeline").exists():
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

    async def _live_state(self, action: str) -> State:
        if (state := await self.state()) not in ("running", "stopped"):
            raise WrongState(f"cannot {action}: the sandbox is {state}", NAME, self.id)
        return state
