"""The work of an agent that is a shell line: its files, its setup and its attempts."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sandbank_agent import AgentCompleted

from ..sandboxes import ExitStatus, Process, Provider, Sandbox, SandboxError
from .agent import Agent, State
from .files import private_copy
from .link import Link, new_token
from .log import Log
from .spec import AgentSpec, sandbox_options
from .tasks import cancel_and_wait, uninterrupted

TERMINATION_GRACE = 2.0
"""Seconds between SIGTERM and the end of the sandbox."""
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 5.0
"""Seconds before a restart. They double, so that a crash at start does not spin."""

logger = logging.getLogger("sandbank.supervisor")


class Verdict(NamedTuple):
    """The result that an agent gets unless it has given itself one."""

    status: str
    summary: str


@dataclass
class Command:
    agent: Agent
    spec: AgentSpec
    replica_variables: dict[str, str]
    provider: Provider
    link: Link
    home: Path
    log: Log
    set_state: Callable[[State], None]

    def __post_init__(self) -> None:
        self.sandbox: Sandbox | None = None
        self.has_had_sandbox = asyncio.Event()
        self._source = None if self.spec.files is None else Path(self.spec.files).absolute()
        self._options = sandbox_options(self.spec)

    async def run(self, token: str) -> Verdict:
        """Run until an attempt settles the matter. However this ends, no process is left."""
        self.agent.files.mkdir(parents=True)
        self.agent.log.touch()
        if self._source:
            await private_copy(self._source, self.agent.files, data_folder=self.home)
        pause = FIRST_PAUSE
        while True:
            async with self._new_sandbox() as sandbox:
                identity = await self.link.variables(sandbox, self.agent.name, token)
                env = identity | self.replica_variables
                if self.spec.setup and self.agent.attempt == 1:
                    status = await self._execute(sandbox, self.spec.setup, env)
                    if not status.ok:
                        return self.failure(f"setup failed with {status}")
                self.set_state("running")
                status = await self._execute(sandbox, self.spec.command, env)
            if status.ok:
                return Verdict("success", self.log.tail())
            attempts = f" (attempt {self.agent.attempt})" if self.spec.restarts else ""
            verdict = self.failure(f"ended with {status}{attempts}")
            if self.agent.attempt > self.spec.restarts:
                return verdict
            try:
                await self.link.restart(self.agent.name, token := new_token())
            except AgentCompleted:
                return verdict
            self.log.note(f"ended with {status}{attempts}; restarting")
            self.agent.attempt += 1
            self.set_state("restarting")
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def failure(self, cause: str) -> Verdict:
        return Verdict("failure", f"{cause}\n{self.log.tail()}".rstrip())

    @contextlib.asynccontextmanager
    async def _new_sandbox(self) -> AsyncIterator[Sandbox]:
        """One for each attempt, so that nothing a crashed one left running meets the next."""
        self.sandbox = sandbox = await self.provider.create(
            workdir=self.agent.files, **self._options
        )
        self.has_had_sandbox.set()
        try:
            yield sandbox
        finally:
            self.sandbox = None
            await uninterrupted(_destroy(sandbox))

    async def _execute(self, sandbox: Sandbox, line: str, env: dict[str, str]) -> ExitStatus:
        """Cancelling asks the process to end, and gives it a moment to."""
        self.log.forget_tail()
        process = await sandbox.start(["/bin/sh", "-c", line], env=env, merge_stderr=True)
        following = asyncio.create_task(self._follow(process))
        try:
            return await asyncio.shield(following)
        except asyncio.CancelledError:
            with contextlib.suppress(SandboxError):
                await process.kill(signal.SIGTERM)
            await asyncio.wait([following], timeout=TERMINATION_GRACE)
            raise
        finally:
            await cancel_and_wait(following)

    async def _follow(self, process: Process) -> ExitStatus:
        while data := await process.stdout.read(1 << 16):
            self.log.output(data)
        return await process.wait()


async def _destroy(sandbox: Sandbox) -> None:
    """A sandbox that will not go is the user's to know of, but no part of the agent's result."""
    try:
        await sandbox.destroy()
    except (SandboxError, OSError) as error:
        logger.warning("Sandbox %s could not be destroyed: %s", sandbox.id, error)
