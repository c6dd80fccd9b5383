"""How a session opens and closes: its parts, and the order in which they come and go."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from sandbank_agent import AsyncClient, SandbankError

from ..agents.kinds import Preflight, work_class
from ..errors import SessionEnded, SupervisorError
from ..lifecycle.agent import Agent
from ..lifecycle.assignment import Surroundings
from ..lifecycle.desk import Desk
from ..lifecycle.past import Past
from ..lifecycle.roster import Roster
from ..lifecycle.share import open_commons
from ..lifecycle.tree import Tree
from ..link import remote
from ..link.link import CANCEL_SESSION, CANCELLED, Address, Link, UnreadMessage
from ..policy import Person
from ..redaction import Redactor
from ..runs import LiveRun
from ..sandboxes import Scheduler
from ..specs.budget import Budget, Limits
from ..specs.session import WorkspaceSpec
from ..specs.subagents import SubagentType
from ..waiting import cancel_and_wait, keep_running, uninterrupted
from ..workspace import Merged, Workspace
from .activity import Activity
from .board import Board
from .context import Context
from .deadlocks import Deadlocks
from .listeners import Callbacks, Listeners
from .mail import Mail
from .open_files import allow_open_files
from .premises import open_premises

logger = logging.getLogger("sandbank.supervisor")


class SessionBase:
    id: str
    folder: Path
    """Holds the agents' files and logs, which outlast the session."""
    provider: str
    isolation: str
    """One sentence on what the provider keeps its sandboxes from."""
    passed_over: dict[str, str]
    """For each provider listed before the chosen one, why it does not work here."""
    workspace: Workspace | None = None
    taken: Merged | None = None
    """What the workspace took in from its `files` as the session opened."""
    resumed: tuple[str, ...] = ()
    """The names that the run's earlier supervisors had spawned."""

    def __init__(
        self,
        *,
        providers: Sequence[str],
        address: Address | None,
        workspace: WorkspaceSpec | None,
        resume: str | None,
        types: Mapping[str, SubagentType],
        person: Person,
        limits: Limits,
        on_deadlock: Literal["warn", "fail"],
        home: Path,
    ) -> None:
        self._providers, self._remote, self._home = providers, address, home
        self._workspace_spec, self._resume = workspace, resume
        self._person = person
        self._redactor = Redactor()
        self._budget = Budget(limits)
        self._on_deadlock = on_deadlock
        self._roster = Roster(self._budget.max_agents, self._take_in, lambda: self._desk.wake())
        self._tree = Tree(self._roster, types)
        self._preflight = Preflight()
        self._desk: Desk = Desk(self._roster)
        self._board = Board(self._client)
        self._callbacks = Callbacks()
        self._deadlocks = Deadlocks(
            self._roster, self._tree, lambda: self._callbacks.any_running or person.is_being_asked
        )
        self._states = Listeners[Agent](self._callbacks)
        self._activities = Listeners[Activity](self._callbacks)
        self._mail = Mail(self._callbacks)
        self._resources = contextlib.AsyncExitStack()
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._orchestrator: AsyncClient | None = None
        self.context = Context(self._client, self._callbacks)
        self.unread: list[UnreadMessage] = []
        """Once the session has closed, the mail that nobody read."""

    async def __aenter__(self) -> Self:
        if self._opening or self._closing:
            raise SupervisorError("a Session can be entered only once; make a new one")
        self._opening = asyncio.create_task(self._open())
        try:
            await asyncio.shield(self._opening)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancel the agents that still run, destroy every sandbox and stop its own relay.

        It may be called again, and from anywhere. A cancellation takes effect when all is done.
        """
        await uninterrupted(self._begin_closing("cancelled", "the session closed"))

    def _client(self) -> AsyncClient:
        if self._orchestrator:
            return self._orchestrator
        if self._closing:
            raise SessionEnded("the session has closed")
        raise SupervisorError("the session is not open: use `async with Session(...) as session`")

    async def _open(self) -> None:
        """Never cancelled. `_close` undoes it in reverse, as far as it came."""
        resources = self._resources
        allow_open_files()
        scheduler = await resources.enter_async_context(Scheduler(self._providers, home=self._home))
        choice = await scheduler.choose()
        for kind in self._tree.types.values():
            await self._preflight.check_work(kind, scheduler)
        self.provider, self.isolation = choice.provider.name, choice.provider.isolation
        self.passed_over = choice.passed_over
        if self._remote:
            await remote.check(self._remote)

        spec, commons = self._workspace_spec, None
        run, link, past = await open_premises(
            resources, self._home, self._remote, spec.name if spec else None, self._resume
        )
        self.id, self.folder = run.id, run.folder
        resources.push_async_callback(self._settle, run, link, past)
        if not run.is_resumed:
            run.keep_token(link.session_token)
        if spec:
            commons = await resources.enter_async_context(open_commons(spec, run, past, self._home))
            self.workspace, self.taken = commons.workspace, commons.taken
        self.resumed = tuple(name for name, each in past.journals.items() if not each.depth)
        self._budget.charge(past.spent)
        self._roster.cursor = past.cursor
        self._board.earlier = await link.jobs() if run.is_resumed else []

        # The user's calls have a client of their own, so that they never queue before ours.
        client = await resources.enter_async_context(link.orchestrator())
        jobs = {
            "Following events": partial(self._roster.follow, link, self._mail.wake),
            "Delivering mail": partial(self._mail.serve, client),
            "Finding deadlocks": partial(self._deadlocks.watch, link, self._deadlocked),
        }
        tasks = [asyncio.create_task(keep_running(*job)) for job in jobs.items()]
        resources.push_async_callback(cancel_and_wait, *tasks)
        self._surroundings = Surroundings(
            scheduler=scheduler,
            link=link,
            run=run,
            home=self._home,
            budget=self._budget,
            person=self._person,
            redactor=self._redactor,
            tree=self._tree,
            past=past,
            commons=commons,
            work_class=work_class,
            state_changed=self._states.tell,
            deliver_mail=partial(self._mail.deliver, client),
            announce_failure=partial(self._roster.announce_failure, link),
        )
        await self._tree.open(self._surroundings)
        await self._desk.open(self._surroundings)
        self._orchestrator = client

        if timeout := self._budget.limits.timeout:
            cause = f"the session timed out after {timeout:g} s"
            loop = asyncio.get_running_loop()
            timer = loop.call_later(timeout, self._begin_closing, "failure", cause)
            resources.callback(timer.cancel)

    def _take_in(self, event: dict[str, Any]) -> None:
        self._desk.take_in(event)
        if event["kind"] == "activity":
            type, data = (
                event["data"]["type"],
                self._redactor.redact_data(event["data"].get("data")),
            )
            self._activities.tell(Activity(event["agent"], type, data, event["timestamp"]))
            if (event["agent"], type) == ("orchestrator", CANCEL_SESSION):
                self._begin_closing("cancelled", CANCELLED)

    def _deadlocked(self, description: str) -> None:
        if self._on_deadlock == "fail":
            self._begin_closing("failure", description)
        else:
            logger.warning("Deadlock: %s", description)

    def _begin_closing(self, status: str, cause: str) -> asyncio.Task[None]:
        if self._closing is None:
            self._roster.stop_all(status, cause)
            if self._orchestrator:
                self._surroundings.link.is_closing = True
            self._closing = asyncio.create_task(self._close())
        return self._closing

    async def _close(self) -> None:
        async with self._resources:
            if self._opening:
                await asyncio.gather(self._opening, return_exceptions=True)
            await self._roster.all_ended()
            if self._orchestrator:
                await self._tree.close()
                await self._desk.close()
                with contextlib.suppress(SandbankError):  # Listeners get the last activities.
                    await self._roster.catch_up(self._surroundings.link)
                await self._mail.deliver(self._orchestrator)
            await self._callbacks.close()
            self._orchestrator = None
            await self.context._close()

    async def _settle(self, run: LiveRun, link: Link, past: Past) -> None:
        """Make the counts and the jobs final. The run stays open for agents not yet resumed."""
        link.is_closing = True
        try:
            await self._roster.catch_up(link)
            if left := ", ".join(past.unfinished):
                logger.warning("Run %s can still be resumed, for: %s", run.id, left)
            else:
                run.can_be_resumed = False
                self.unread = await link.close_session()
            self._board.final = await link.jobs()
        except SandbankError as error:
            logger.warning("The session could not be closed on the relay: %s", error)
