"""The services of a run. Each starts when the first agent needs it, and ends with the session.

A service's folder is `services/NAME` in the run's folder, and is laid out like an agent's.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..agents.runner import run_shell
from ..disk import remove_tree
from ..errors import SupervisorError
from ..log import Log
from ..prepare.installation import Installation
from ..redaction import Redactor
from ..runs import LOG
from ..sandboxes import (
    Choice,
    NoUsableProvider,
    Sandbox,
    SandboxError,
    Scheduler,
    UnsupportedOption,
)
from ..sandboxes.gateway import Refusal, Stream
from ..sandboxes.host import HostSandbox
from ..specs.agent import variables_of
from ..specs.services import ServiceSpec, mistakes_in_services
from ..state import AgentState, StateFile, state_files
from ..waiting import cancel_and_wait, first_of, uninterrupted
from ..workspace import WorkspaceError
from ..workspace.team.work import TeamWork
from .folder import WorkingFolder
from .prepare import Dependencies

FOLDER = "services"
SECONDS_BETWEEN_PROBES = 0.05
UNPRIVILEGED_USER = "nobody"

logger = logging.getLogger("sandbank.supervisor")


class Service:
    """One server. Once it has failed it stays down, because its agents may rely on its data."""

    def __init__(
        self,
        spec: ServiceSpec,
        file: StateFile,
        scheduler: Scheduler,
        dependencies: Dependencies,
        redactor: Redactor,
    ) -> None:
        self.name, self.port = file.state.name, spec.port
        self.failure: str | None = None
        """Why the server did not start, or has ended."""
        self._spec, self._file = spec, file
        self._scheduler, self._dependencies = scheduler, dependencies
        self._log = Log(file.directory / LOG, redactor)
        self._sandbox: Sandbox | None = None
        self._life: asyncio.Task[None] | None = None
        self._ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._is_published = False
        redactor.add_environment(variables_of(spec))

    async def appear_in(self, sandbox: Sandbox) -> None:
        """Open the service's port on an agent's own loopback, if the agent has one."""
        if not sandbox.has_network:
            await sandbox.open_port(self.port, self._connect)

    async def ready_for(
        self, sandbox: Sandbox, work: TeamWork | None, installation: Installation | None
    ) -> None:
        """Wait until an agent can use the server, or raise SupervisorError.

        The first caller starts it, with the files and dependencies which that agent was given.
        Cancelling leaves the server starting for the other agents.
        """
        if not self._life:
            name = f"the service {self.name!r}"
            self._life = asyncio.create_task(self._live(work, installation), name=name)
        await first_of(self._ready, self._life)
        if self._life.done():
            raise SupervisorError(self.failure or f"the service {self.name!r} has stopped")
        # An agent with network access shares this machine's loopback, so the port must be there.
        own = self._sandbox
        is_needed = sandbox.has_network and not self._is_published
        if is_needed and isinstance(own, HostSandbox) and not own.has_network:
            own.publish(self.port, at=self.port)
            self._is_published = True

    async def stop(self) -> None:
        if self._life:
            await cancel_and_wait(self._life)

    async def _connect(self) -> Stream:
        if not (self._sandbox and self._ready.done()):
            raise ConnectionRefusedError
        return await self._sandbox.connect(self.port)

    async def _live(self, work: TeamWork | None, installation: Installation | None) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._log.close)
            try:
                sandbox = await self._new_sandbox(stack, work, installation)
                self._fail(await self._serve(stack, sandbox))
            except (SandboxError, SupervisorError, WorkspaceError, OSError) as error:
                self._fail(f"could not be run: {error}")
            except Exception as error:
                logger.exception("Running the service %r failed unexpectedly", self.name)
                self._fail(f"could not be run: {error!r}")

    async def _new_sandbox(
        self, stack: contextlib.AsyncExitStack, work: TeamWork | None, agents: Installation | None
    ) -> Sandbox:
        choice = await self._scheduler.choose(self._spec.needs())
        provider, folder = choice.provider, WorkingFolder(self._file, self._log, work)
        await (filling := asyncio.create_task(self._fill(folder)))
        options = folder.sandbox_options(provider, dict(choice.options))
        if os.geteuid() == 0 and not options["user"] and "user" in provider.honours:
            options["user"] = UNPRIVILEGED_USER  # Many servers refuse to run as root.
        installation = None
        if agents and _image_of(agents.choice) == _image_of(choice):
            own = self._file, folder, choice, self._log
            installation = await self._dependencies.for_task(*own, agents, None)
            options["overlays"] = await installation.overlays(filling)
        self._sandbox = sandbox = await provider.create(**options)
        stack.push_async_callback(lambda: uninterrupted(self._destroy(sandbox)))
        sandbox.on_refusal(self._note_refusal)
        await stack.enter_async_context(folder.used_by(provider))
        if installation:
            await installation.install(sandbox)
        return sandbox

    async def _fill(self, folder: WorkingFolder) -> None:
        """In a resumed run, a service that has finished its `setup` keeps its files."""
        if self._file.state.is_set_up:
            return
        for name in ("files", "overlays"):
            await asyncio.to_thread(remove_tree, self._file.directory / name)
        self._file.change(prepared=None)
        folder.files.path.mkdir(parents=True)
        if (work := folder.work) and work.has_begun:
            await work.fill(folder.files, tree=work.given)

    async def _serve(self, stack: contextlib.AsyncExitStack, sandbox: Sandbox) -> str:
        """Start the server and watch it. Returns only if it fails, with what went wrong."""
        spec, log = self._spec, self._log
        if await self._is_listening(sandbox):  # The agents must not reach another server.
            return f"cannot use port {self.port}, which another server on this machine uses"
        try:
            async with asyncio.timeout(spec.start_timeout):
                if spec.setup and not self._file.state.is_set_up:
                    if not (status := await run_shell(sandbox, spec.setup, {}, log)).ok:
                        return f"failed in its setup, with {status}"
                    await self._file.save_progress(is_set_up=True)
                server = asyncio.create_task(run_shell(sandbox, spec.command, {}, log))
                stack.push_async_callback(cancel_and_wait, server)
                while not await self._is_ready(sandbox):
                    # A command that succeeds may have left the server in the background.
                    if server.done() and not (status := server.result()).ok:
                        return f"ended with {status} before it was ready"
                    await asyncio.sleep(SECONDS_BETWEEN_PROBES)
        except TimeoutError:
            return f"was not ready at port {self.port} after {spec.start_timeout:g} s"
        self._ready.set_result(None)
        status = await asyncio.shield(server)
        if status.ok and await self._is_listening(sandbox):
            await asyncio.Event().wait()
        return f"ended with {status}"

    async def _is_ready(self, sandbox: Sandbox) -> bool:
        if not await self._is_listening(sandbox):
            return False
        line = self._spec.ready
        return not (line and (await sandbox.exec(line, timeout=None)).exit_code)

    async def _is_listening(self, sandbox: Sandbox) -> bool:
        try:
            _, writer = await sandbox.connect(self.port)
        except OSError:
            return False
        writer.close()
        return True

    def _fail(self, how: str) -> None:
        cause = self._log.redactor.redact(f"the service {self.name!r} {how}")
        where = f"All of its output is in {self._file.directory / LOG}"
        self.failure = "\n".join(filter(None, [cause, self._log.tail(), where]))
        self._log.note(cause)
        if self._ready.done():
            logger.warning("The agents keep running, but %s. %s", cause, where)

    async def _note_refusal(self, refusal: Refusal) -> None:
        self._log.output(f"[The sandbox's gateway refused a request: {refusal.reason}]\n".encode())

    async def _destroy(self, sandbox: Sandbox) -> None:
        self._sandbox = None
        try:
            await sandbox.destroy()
        except SandboxError as error:
            logger.warning("Sandbox %s could not be destroyed: %s", sandbox.id, error)


class Services:
    def __init__(
        self,
        specs: Mapping[str, ServiceSpec],
        run_folder: Path,
        scheduler: Scheduler,
        dependencies: Dependencies,
        redactor: Redactor,
    ) -> None:
        self._specs, self._scheduler = specs, scheduler
        earlier = state_files(run_folder, FOLDER)
        self._services = {
            name: Service(
                spec,
                earlier.get(name) or StateFile(run_folder / FOLDER / name, AgentState(name)),
                scheduler,
                dependencies,
                redactor,
            )
            for name, spec in specs.items()
        }

    def named(self, names: Sequence[str]) -> list[Service]:
        return [self._services[name] for name in dict.fromkeys(names)]

    async def check(self, names: Sequence[str], who: str) -> None:
        """Find out before anything starts whether `who` can have these services."""
        for mistake in mistakes_in_services(names, self._specs):
            raise SupervisorError(f"for {who}, {mistake}")
        for name in names:
            try:
                await self._scheduler.choose(self._specs[name].needs())
            except (NoUsableProvider, UnsupportedOption) as error:
                raise type(error)(f"for the service {name!r}, {error}") from None

    async def close(self) -> None:
        await asyncio.gather(*(service.stop() for service in self._services.values()))


def _image_of(choice: Choice) -> tuple[str, object]:
    """Dependencies that were installed for one sandbox work in another if this is the same."""
    return choice.provider.name, choice.options.get("image")
