"""What a work is given: its sandbox, its place on the relay, the budget, Task and a person."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandbank_agent import AgentCompleted, AsyncClient, Completion, SandbankError

from ..errors import SupervisorError
from ..link.link import Link
from ..policy import Person
from ..redaction import Redactor
from ..runs import LiveRun
from ..sandboxes import ExitStatus, Process, Sandbox, SandboxError, Scheduler
from ..sandboxes.remote.sandbox import RemoteSandbox
from ..specs.agent import AgentSpec, needs_of, passed_variables, tools_of
from ..specs.budget import Budget, Usage
from ..specs.task import TaskRequest, TaskResult
from ..waiting import cancel_and_wait, uninterrupted
from ..workspace.sync.mirror import Mirror
from ..workspace.sync.private_copy import InPlace, private_copy, set_aside
from .agent import Agent, State
from .journal import Journal
from .log import Log
from .outpost import outpost
from .past import Past
from .place import Place
from .share import Commons, Share

if TYPE_CHECKING:
    from ..specs.subagents import SubagentType
    from .lifecycle import Lifecycle
    from .tree import Tree
    from .work import Work

TERMINATION_GRACE = 2.0
"""Seconds between SIGTERM and the end of the sandbox."""

logger = logging.getLogger("sandbank.supervisor")


class SetupFailed(SupervisorError):
    pass


@dataclass(frozen=True)
class Surroundings:
    """What all the agents of a session share."""

    scheduler: Scheduler
    link: Link
    run: LiveRun
    home: Path
    budget: Budget
    person: Person
    redactor: Redactor
    tree: "Tree"
    past: Past
    commons: Commons | None
    work_class: Callable[[AgentSpec], Awaitable[type["Work"]]]
    state_changed: Callable[[Agent], object]
    deliver_mail: Callable[[], Awaitable[None]]
    announce_failure: Callable[["Lifecycle", Completion], Awaitable[None]]


class Assignment:
    def __init__(
        self, agent: Agent, spec: AgentSpec, variables: dict[str, str], around: Surroundings
    ) -> None:
        self.agent = agent
        self.spec = spec
        self.folder = agent.log.parent
        self.redactor = around.redactor
        self.redactor.add_environment({**passed_variables(spec.pass_env), **spec.env})
        self.log = Log(agent.log, self.redactor)
        self.link = around.link
        self.budget = around.budget
        self.person = around.person
        self._source = None if spec.files is None else Path(spec.files).absolute()
        if isinstance(spec.files, InPlace):
            agent.files, self._source = Path(spec.files).resolve(), None
        self.files = Mirror(agent.files)
        self.filling: asyncio.Task[None] | None = None
        """Copies a parent's files in. Nothing runs in the sandbox before it has ended."""
        self.background_tasks: set[str] = set()
        """The children whose result has yet to be put in the agent's inbox."""
        self.place = Place()
        self.transcript: Path | None = None
        """Where the work keeps its conversation, if it has one."""
        self.labels: dict[str, str] = {}
        """What each activity of a sub-agent says of its Task."""
        self.current_sandbox: Sandbox | None = None
        self.has_had_sandbox = asyncio.Event()
        self._reporter: AsyncClient | None = None
        self._lost_edits: str | None = None
        self._variables = variables
        self._around = around
        self.journal = around.past.journals.get(agent.name) or Journal(agent.name)
        agent.attempt, agent.usage = self.journal.attempt, self.journal.usage
        agent.sent, agent.received = around.past.sent[agent.name], around.past.received[agent.name]
        agent.changes = self.journal.changes
        self.commons = around.commons
        self.share = Share(self.commons, self) if self.commons and spec.files is None else None
        """Its part in the workspace, unless its files come from elsewhere."""
        self.needs = needs_of(spec)
        self.isolated = True
        """Whether its children are kept from providers that isolate nothing."""

    @property
    def tools(self) -> tuple[str, ...]:
        """The names of its tools. At the greatest depth, Task is not among them."""
        deepest = self.agent.depth >= self.budget.limits.max_depth
        return tuple(name for name in tools_of(self.spec) if not (deepest and name == "Task"))

    @property
    def types(self) -> Mapping[str, "SubagentType"]:
        return self._around.tree.types

    async def task(self, request: TaskRequest) -> TaskResult:
        """Run a child to its end, or raise TaskRefused. Cancelling cancels the child."""
        return await self._around.tree.start(self.agent.name, request).result()

    async def start_task(self, request: TaskRequest) -> str:
        """Start a child and return its name. Its result arrives as a message."""
        child = self._around.tree.start(self.agent.name, request, background=True)
        await asyncio.wait([child.prepared])  # It can be written to, and has the files as they are.
        return child.name

    def connect(self, token: str) -> AsyncClient:
        return self.link.as_agent(self.agent.name, token)

    async def charge(self, usage: Usage) -> None:
        self.budget.charge(usage)
        self.agent.usage += usage
        self.save_progress()
        await self.emit("usage", asdict(usage))

    async def emit(self, type: str, data: Mapping[str, Any]) -> None:
        """Record an activity. One that the relay refuses is no reason to stop working."""
        self._reporter = self._reporter or self.link.in_the_name_of(self.agent.name)
        try:
            await self._reporter.call("events.emit", type=type, data={**data, **self.labels})
        except AgentCompleted:
            pass  # Its history has ended.
        except SandbankError as error:
            logger.warning("An activity of agent %r was not recorded: %s", self.agent.name, error)

    def set_state(self, state: State) -> None:
        if self.agent.state != "completed":
            self.agent.state = state
            self._around.state_changed(self.agent)

    async def save(self) -> None:
        """Write down what a supervisor that resumes the run will need."""
        await uninterrupted(asyncio.to_thread(self._save))

    def _save(self) -> None:
        agent, journal = self.agent, self.journal
        journal.parent, journal.depth = agent.parent, agent.depth
        journal.attempt, journal.usage = agent.attempt, agent.usage
        journal.save(self._around.run.folder)

    def save_progress(self) -> None:
        """As `save`, where a full disk is no reason to stop."""
        try:
            self._save()
        except OSError as error:
            logger.warning("The progress of agent %r was not saved: %s", self.agent.name, error)

    async def close(self) -> None:
        if self.share:
            await uninterrupted(self.share.close())
        self.agent.sync_error = self.agent.sync_error or self._lost_edits
        self.log.close()
        if self._reporter:
            await self._reporter.close()

    async def prepare_files(self) -> None:
        journal = self.journal
        if self.agent.name in self._around.past.journals:
            self.log.note("the run was resumed")
        if self._around.run.is_resumed and not (journal.has_files or self.agent.depth):
            journal.checkout = None
            if kept := set_aside(self.folder / "files"):
                self.log.note(note := f"its files are made anew; what it had is now in {kept}")
                logger.warning("Agent %r: %s", self.agent.name, note)
        self.agent.files.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.agent.log.touch()
        if self.share:
            await self.share.open()
        elif self._source and not journal.has_files:
            home = self._around.home
            copied = await private_copy(self._source, self.agent.files, data_folder=home)
            self.files = Mirror(self.agent.files, tracked=copied)
        journal.has_files = True
        await self.save()

    @contextlib.asynccontextmanager
    async def sandbox(
        self, token: str, *, relay: bool = True
    ) -> AsyncIterator[tuple[Sandbox, dict[str, str]]]:
        """A new sandbox around the agent's files, set up, and the variables for its processes.

        Without `relay`, the way to the relay is opened only if there is a `setup`.
        """
        choice = await self._around.scheduler.choose(self.needs)
        self.agent.provider, self.agent.passed_over = choice.provider.name, choice.passed_over
        self.isolated = choice.provider.isolates
        shared = {"workdir": self.agent.files} if "workdir" in choice.provider.honours else {}
        self.current_sandbox = sandbox = await choice.provider.create(**shared, **choice.options)
        self.has_had_sandbox.set()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._destroy, sandbox)
            if isinstance(sandbox, RemoteSandbox):
                self.journal.sandbox, self._lost_edits = (sandbox.provider.name, sandbox.id), None
                self.save_progress()
            env = self._variables
            if relay or self.spec.setup:
                env = await self.link.variables(sandbox, self.agent.name, token) | env
            if self.filling:
                await asyncio.shield(self.filling)
            if isinstance(sandbox, RemoteSandbox):
                await stack.enter_async_context(
                    outpost(
                        sandbox, self.files, env, self.log, self._note_loss, self._note_mirrored
                    )
                )
                self.journal.is_set_up = False  # What `setup` installed went with the last one.
            if self.spec.setup and not self.journal.is_set_up:
                status = await self.execute(sandbox, self.spec.setup, env)
                if not status.ok:
                    raise SetupFailed(f"setup failed with {status}\n{self.log.tail()}".rstrip())
                self.journal.is_set_up = True
                self.save_progress()
            self.set_state("running")
            yield sandbox, env

    def _note_loss(self, problem: str) -> None:
        """A result that the agent has given itself stands, and must not hide this."""
        self._lost_edits = problem
        self.log.note(problem)

    def _note_mirrored(self, is_mirrored: bool) -> None:
        # A folder of the user's own may have moved on by the time that the run is resumed.
        self.journal.is_mirrored = is_mirrored and not isinstance(self.spec.files, InPlace)
        self.save_progress()

    async def _destroy(self, sandbox: Sandbox) -> None:
        self.current_sandbox = None
        if await uninterrupted(_destroy(sandbox)) and self.journal.sandbox:
            self.journal.sandbox = None
            self.save_progress()

    async def execute(
        self,
        sandbox: Sandbox,
        line: str,
        env: dict[str, str],
        follow: Callable[[Process], Awaitable[object]] | None = None,
    ) -> ExitStatus:
        """Run a shell line into the log, or let `follow` serve its three streams.

        Cancelling asks the process to end, and gives it a moment to.
        """
        self.log.forget_tail()
        argv = ["/bin/sh", "-c", line]
        if isinstance(sandbox, RemoteSandbox):
            async with sandbox.batch(argv, env, fed=bool(follow)) as job:
                return await self._attend(job, follow)
        process = await sandbox.start(argv, env=env, stdin=bool(follow), merge_stderr=not follow)
        return await self._attend(process, follow)

    async def _attend(
        self, process: Process, follow: Callable[[Process], Awaitable[object]] | None
    ) -> ExitStatus:
        async def to_its_end() -> ExitStatus:
            await (follow(process) if follow else self.log.follow(process.stdout))
            return await process.wait()

        following = asyncio.create_task(to_its_end())
        try:
            return await asyncio.shield(following)
        except asyncio.CancelledError:
            with contextlib.suppress(SandboxError):
                await process.kill(signal.SIGTERM)
            await asyncio.wait([following], timeout=TERMINATION_GRACE)
            raise
        finally:
            await cancel_and_wait(following)


async def _destroy(sandbox: Sandbox) -> bool:
    """A sandbox that will not go is the user's to know of, but no part of the agent's result."""
    try:
        await sandbox.destroy()
    except (SandboxError, OSError) as error:
        logger.warning("Sandbox %s could not be destroyed: %s", sandbox.id, error)
        return False
    return True
