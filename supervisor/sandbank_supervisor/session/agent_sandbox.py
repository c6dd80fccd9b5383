"""An agent's sandbox: choosing its provider, setting it up, and taking it down again."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..agents.access import Access, without_keys
from ..agents.runner import Runner, run_shell
from ..agents.skills.install import install_ignored
from ..artifacts import Artifacts
from ..errors import SupervisorError
from ..log import Log
from ..policy import Person
from ..prepare.installation import Installation
from ..sandboxes import Choice, Needs, Sandbox, SandboxError, Scheduler
from ..specs.agent import AgentSpec, needs_of
from ..state import StateFile
from ..waiting import uninterrupted
from ..workspace import WorkspaceError
from .agent import Agent
from .folder import InPlace, WorkingFolder
from .prepare import Dependencies
from .services import Services

logger = logging.getLogger("sandbank.supervisor")


class SetupFailed(SupervisorError):
    """The agent's `setup` command did not succeed."""


class Facilities(NamedTuple):
    """What the sandboxes of one session share."""

    scheduler: Scheduler
    dependencies: Dependencies
    services: Services
    artifacts: Artifacts


class ReadySandbox(NamedTuple):
    sandbox: Sandbox
    env: Mapping[str, str]
    """The variables for the agent's processes."""


class AgentSandbox:
    """Makes a new sandbox around the agent's working folder for each of the agent's attempts."""

    def __init__(
        self,
        agent: Agent,
        file: StateFile,
        spec: AgentSpec,
        *,
        folder: WorkingFolder,
        log: Log,
        facilities: Facilities,
        parent: "AgentSandbox | None",
        on_created: Callable[[], None],
    ) -> None:
        self.current: Sandbox | None = None
        """None between two attempts, and after the agent's end."""
        self.access: Access
        self._agent, self._file, self._spec = agent, file, spec
        self._folder, self._log, self._facilities = folder, log, facilities
        self._parent, self._on_created = parent, on_created
        self._installation: Installation | None = None
        self._is_isolated = True

    def needs_of_child(self, spec: AgentSpec) -> Needs:
        """A sub-agent must not escape its parent's isolation by asking for another provider."""
        return needs_of(spec, isolated=self._is_isolated)

    @contextlib.asynccontextmanager
    async def open(
        self,
        runner: Runner,
        filling: asyncio.Task[None],
        *,
        variables: Mapping[str, str],
        relay_variables: Callable[[Sandbox], Awaitable[Mapping[str, str]]],
    ) -> AsyncIterator[ReadySandbox]:
        """Start a sandbox while `filling` copies the agent's files, and then set it up.

        However the block is left, the artifacts and the edits are fetched from the sandbox, and
        the sandbox is destroyed.
        """
        spec, folder, host = self._spec, self._folder, runner.host
        choice = await self._choose_provider()
        self.current = sandbox = await self._create(choice, runner, filling)
        self._on_created()
        async with contextlib.AsyncExitStack() as stack:

            def on_exit(clean_up: Callable[[], Awaitable[None]]) -> None:
                stack.push_async_callback(lambda: uninterrupted(clean_up()))

            self.access = Access(
                sandbox,
                spec.network,
                budget=host.budget,
                charge=host.charge,
                emit=host.emit,
                redactor=self._log.redactor,
            )
            on_exit(self.access.meter.flush)
            on_exit(lambda: self._destroy(sandbox))
            where = choice.provider.name, sandbox.id
            await self._file.save_progress(sandbox=where, lost_edits=None)

            self.access.services = services = self._facilities.services.named(spec.services)
            for service in services:
                await service.appear_in(sandbox)
            env = dict(variables)
            for secret in (*spec.secrets, *runner.secrets):
                env |= await self.access.add_secret(secret)
            if runner.has_token_in_sandbox or spec.setup:
                env |= await relay_variables(sandbox)

            await asyncio.shield(filling)
            await stack.enter_async_context(folder.used_by(choice.provider))
            if await sandbox.send_files(folder.files, env, self._log.note):
                on_exit(lambda: self._fetch_files(sandbox))
                # What `setup` installed was lost with the previous sandbox. A resumed run does not
                # fetch into the user's own folder, which the user may have changed by then.
                is_ours = not isinstance(spec.files, InPlace)
                await self._file.save_progress(is_set_up=False, is_mirrored=is_ours)
            if self._installation:
                await self._installation.install(sandbox)
            if sandbox.variables != self._file.state.sandbox_variables:
                await self._file.save_progress(sandbox_variables=dict(sandbox.variables))

            await asyncio.gather(
                *(each.ready_for(sandbox, folder.work, self._installation) for each in services)
            )
            await self._run_setup(sandbox, env)
            await install_ignored(sandbox, runner.config.skills)
            if not runner.has_token_in_sandbox:
                env.pop("SANDBANK_AUTH_TOKEN", None)
            if spec.artifacts:
                on_exit(lambda: self._keep_artifacts(sandbox))
            yield ReadySandbox(sandbox, env)

    async def _choose_provider(self) -> Choice:
        needs = self._parent.needs_of_child(self._spec) if self._parent else needs_of(self._spec)
        choice = await self._facilities.scheduler.choose(needs)
        self._agent.provider, self._agent.passed_over = choice.provider.name, choice.passed_over
        self._is_isolated = choice.provider.isolates
        if self._file.state.is_final_check and choice.provider.shares_files:
            # A check needs no network. Only in a cloud would the default allow more than the spec.
            return replace(choice, options={**choice.options, "network": None})
        return choice

    async def _create(self, choice: Choice, runner: Runner, filling: asyncio.Task[None]) -> Sandbox:
        options = self._folder.sandbox_options(choice.provider, dict(choice.options))
        options["env"] = without_keys(options["env"], runner.secrets)
        if mounts := await runner.mounts(choice.provider):
            options["mounts"] = [*options["mounts"], *mounts]
        self._agent.files.mkdir(parents=True, exist_ok=True)
        self._installation = await self._installation_for(choice, runner.host.person)
        if self._installation:
            options["overlays"] = await self._installation.overlays(filling)
        return await choice.provider.create(**options)

    async def _installation_for(self, choice: Choice, person: Person) -> Installation | None:
        """An agent that works in the user's own folder uses the dependencies that are there."""
        if isinstance(self._spec.files, InPlace):
            return None
        dependencies = self._facilities.dependencies
        own = self._file, self._folder, choice, self._log
        if self._file.state.is_final_check:
            return await dependencies.for_check(*own, person)
        if parent := self._parent:
            return await dependencies.for_task(*own, parent._installation, parent.current)
        return await dependencies.for_folder(*own)

    async def _run_setup(self, sandbox: Sandbox, env: Mapping[str, str]) -> None:
        if self._spec.setup and not self._file.state.is_set_up:
            status = await run_shell(sandbox, self._spec.setup, env, self._log)
            if not status.ok:
                problem = f"setup failed with {status}\n{self._log.tail()}".rstrip()
                raise SetupFailed(self.access.explain_failure(problem))
            await self._file.save_progress(is_set_up=True)

    async def _keep_artifacts(self, sandbox: Sandbox) -> None:
        artifacts = self._facilities.artifacts
        try:
            await artifacts.collect(sandbox, self._spec.artifacts, self._file.directory.name)
        except (SupervisorError, SandboxError, OSError) as error:
            self._log.note(problem := f"the agent's artifacts were not kept: {error}")
            await self._file.save_progress(lost_edits=problem)

    async def _fetch_files(self, sandbox: Sandbox) -> None:
        """A failed fetch fails the agent, unless the sandbox has died: then a restart may help."""
        try:
            await sandbox.fetch_files(self._folder.files)
        except (WorkspaceError, OSError) as error:
            problem = f"the agent's latest edits did not come back from its sandbox: {error}"
            self._file.change(lost_edits=problem)  # It is shown even if the agent reported success.
            self._log.note(problem)
            logger.warning("Sandbox %s: %s", sandbox.id, problem)
            if await sandbox.state() == "running":
                raise SupervisorError(problem) from error
        finally:
            await self._file.save_progress(is_mirrored=False)

    async def _destroy(self, sandbox: Sandbox) -> None:
        """A sandbox that cannot be destroyed causes a warning, and does not change the result."""
        self.current = None
        try:
            await sandbox.destroy()
        except (SandboxError, OSError) as error:
            logger.warning("Sandbox %s could not be destroyed: %s", sandbox.id, error)
        else:
            await self._file.save_progress(sandbox=None)
