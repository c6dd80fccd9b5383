"""A relay, a provider of sandboxes, and the agents that the user starts on them."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from sandbank_agent import AsyncClient, Completion, JobInfo, Message, SandbankError
from sandbank_relay.home import default_home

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
from ..link.link import CANCEL_SESSION, CANCELLED, DeadLetter, Link
from ..policy import Person
from ..runs import LiveRun
from ..sandboxes import Sandbox, Scheduler
from ..specs.agent import AgentSpec
from ..specs.budget import Budget, Limits, Usage
from ..specs.jobs import JobSpec
from ..specs.profiles import load_profiles
from ..specs.subagents import TYPE_RULE, SubagentType, is_type_name
from ..specs.task import TaskRequest, TaskResult
from ..specs.workspace import WorkspaceSpec
from ..waiting import cancel_and_wait, uninterrupted
from ..workspace import Merged, Workspace
from .activity import Activity
from .board import Board
from .context import Context
from .deadlocks import Deadlocks
from .listeners import Callbacks, Cancel, Listener, Listeners
from .mail import Mail
from .messaging import Messaging
from .open_files import allow_open_files
from .premises import open_premises

logger = logging.getLogger("sandbank.supervisor")


class Session(Messaging):
    """Use it once, with `async with`. docs/supervisor.md has the rules of an agent's life.

    Each agent gets the first of `providers` that has what it needs, and never an unlisted one.
    docs/task.md has `subagents`, `profiles` and the limits. After `timeout` seconds it closes.
    Without a `person`, approvals and questions are refused.
    It starts a relay of its own, unless `relay` is the URL of one. When agents wait for each
    other in a circle it logs a warning, or with `on_deadlock="fail"` it closes.
    With `resume`, the id of a run whose supervisor died, spawning a name again carries it on.
    """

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
        providers: Sequence[str] = ("bubblewrap",),
        *,
        relay: str | None = None,
        admin_token: str | None = None,
        workspace: WorkspaceSpec | None = None,
        resume: str | None = None,
        subagents: Mapping[str, SubagentType] | None = None,
        profiles: str | os.PathLike[str] | None = None,
        person: Person | None = None,
        max_agents: int | None = None,
        max_depth: int = Limits.max_depth,
        max_concurrent: int = Limits.max_concurrent,
        max_tokens: int = Limits.max_tokens,
        max_cost: float = Limits.max_cost,
        max_messages: int = Limits.max_messages,
        timeout: float | None = None,
        on_deadlock: Literal["warn", "fail"] = "warn",
        home: str | os.PathLike[str] | None = None,
    ) -> None:
        self._budget = Budget(
            Limits(
                max_agents=max_agents,
                max_depth=max_depth,
                max_concurrent=max_concurrent,
                max_tokens=max_tokens,
                max_cost=max_cost,
                max_messages=max_messages,
                timeout=timeout,
            )
        )
        for name, kind in (subagents or {}).items():
            if not (is_type_name(name) and isinstance(kind, SubagentType)):
                raise ValueError(f"subagents[{name!r}]: {TYPE_RULE}, and it is a SubagentType")
        shared = {} if profiles is None else load_profiles(Path(profiles).expanduser())
        if on_deadlock not in ("warn", "fail"):
            raise ValueError(f"`on_deadlock` must be 'warn' or 'fail', not {on_deadlock!r}")
        if admin_token is not None and relay is None:
            raise ValueError("`admin_token` is for a remote relay: give its URL as `relay`")
        if not isinstance(workspace, WorkspaceSpec | None):
            raise ValueError("`workspace` must be a WorkspaceSpec")
        self._workspace_spec, self._resume = workspace, resume
        self._providers = providers
        self._person = person or Person()
        self._home = default_home() if home is None else Path(home).expanduser().absolute()
        self._remote = None if relay is None else remote.address_of(relay, admin_token, self._home)
        self._on_deadlock = on_deadlock
        self._deadlocks = Deadlocks()
        self._roster = Roster(self._budget.max_agents, self._take_in, lambda: self._mail.search())
        self._tree = Tree(self._roster, {**shared, **(subagents or {})})
        self._preflight = Preflight()
        self._desk = Desk(self._roster)
        self._board = Board(self._client)
        self._callbacks = Callbacks()
        self._states = Listeners[Agent](self._callbacks)
        self._activities = Listeners[Activity](self._callbacks)
        self._mail: Mail = Mail(
            self._callbacks, lambda m: self._desk.take(m.id, m.sender, m.type, m.payload)
        )
        self._resources = contextlib.AsyncExitStack()
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._orchestrator: AsyncClient | None = None
        self.context = Context(self._client, self._callbacks)
        self.unread: list[DeadLetter] = []
        """Once the session has closed, the mail that nobody read."""

    async def __aenter__(self) -> "Session":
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

    @property
    def agents(self) -> list[Agent]:
        """Every agent so far, in the order of spawning."""
        return [lifecycle.agent for lifecycle in self._roster.lifecycles.values()]

    @property
    def subagents(self) -> Mapping[str, SubagentType]:
        """The types that Task can start, those from `profiles` included."""
        return MappingProxyType(self._tree.types)

    @property
    def usage(self) -> Usage:
        """What all of its agents have used so far."""
        return self._budget.spent

    async def spawn(self, name: str, command: str | None = None, **options: Any) -> Agent:
        """Start one agent. The options are the fields of `AgentSpec`; see `spawn_all`."""
        if options.get("replicas") is not None:
            raise ValueError("spawn starts one agent; for replicas use spawn_all([AgentSpec(...)])")
        (agent,) = await self.spawn_all([AgentSpec(name, command, **options)])
        return agent

    async def spawn_all(self, specs: Iterable[AgentSpec]) -> list[Agent]:
        """Register all of these agents, then start them. Returns once each has its sandbox.

        A used name, too many agents, a model without its key or an option that the provider
        cannot honour raises, and then none starts. What goes wrong later is that agent's
        `failure`. Cancelling the call leaves the agents starting, in `agents`.
        """
        if self._closing:
            raise SessionEnded("the session has closed, and starts no more agents")
        self._client()
        specs = list(specs)
        for spec in specs:
            await self._preflight.check_work(spec, self._surroundings.scheduler)
        team = self._roster.start(specs, self._surroundings)
        for lifecycle in team:
            await lifecycle.assignment.has_had_sandbox.wait()
        if self._closing:
            raise SessionEnded("the session closed while the agents were starting")
        return [lifecycle.agent for lifecycle in team]

    async def task(
        self,
        prompt: str,
        subagent_type: str | None = None,
        *,
        description: str = "",
        system_prompt: str | None = None,
        tools: Sequence[str] | None = None,
        model: str | None = None,
        files: str | os.PathLike[str] | None = None,
        merge: bool = False,
    ) -> TaskResult:
        """Run a sub-agent in a private copy of `files`, and return however it ends.

        With `merge`, its changes are merged into `files` first.
        Raises TaskRefused if it does not start. Cancelling the call cancels the sub-agent.
        """
        self._client()
        request = TaskRequest(
            prompt, subagent_type, description=description, system_prompt=system_prompt, tools=tools
        )
        await self._preflight.check_request(request, self.subagents.get(subagent_type or ""), model)
        if merge and not (files and os.path.isdir(files)):
            raise ValueError(f"`merge` needs a folder as `files`, not {files!r}")
        own: dict[str, Any] = {"model": model} if model else {}
        own |= {"merge_into": Path(files).resolve()} if merge and files else {"files": files}
        return await self._tree.start(None, request, **own).result()

    def get_sandbox(self, name: str) -> Sandbox | None:
        """The agent's sandbox: None between two attempts, and after its end."""
        return self._roster[name].assignment.current_sandbox

    def list_sandboxes(self) -> list[str]:
        """The names of the agents that have a sandbox now."""
        return [name for name in self._roster.lifecycles if self.get_sandbox(name)]

    async def add_jobs(self, specs: Iterable[JobSpec]) -> list[str]:
        """Put jobs on the board, in any order, and return their ids. Do it before workers start.

        A used title, an unknown one in `after` or a circle raises ValueError, and none is added.
        """
        return await self._board.add(list(specs))

    async def list_jobs(self) -> list[JobInfo]:
        """Every job with its state and result. After closing, as the session left them."""
        if self._board.final is not None:
            return list(self._board.final)
        return await self._client().list_jobs()

    def on_message(self, listener: Listener[Message]) -> Cancel:
        """Call `listener` with the orchestrator's mail, from the oldest that is still unread."""
        return self._mail.listen(listener)

    def on_sandbox_state(self, listener: Listener[Agent]) -> Cancel:
        """Call `listener` with an agent when it is spawned, and whenever its `state` changes."""
        return self._states.add(listener)

    def on_activity(self, listener: Listener[Activity]) -> Cancel:
        """Call `listener` with each tool call, decision, usage figure and Task event from now."""
        return self._activities.add(listener)

    async def wait_for(self, name: str, timeout: float | None = None) -> Completion:
        """As `Agent.wait`."""
        return await self._roster[name].agent.wait(timeout)

    async def wait_all(self, timeout: float | None = None) -> list[Completion]:
        """As `Agent.wait`, for all spawned so far, in order, daemons and sub-agents aside."""
        agents = [agent for agent in self.agents if not (agent.daemon or agent.depth)]
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.gather(*(agent.wait() for agent in agents))
        except TimeoutError:
            late = ", ".join(agent.name for agent in agents if agent.completion is None)
            raise TimeoutError(
                f"after {timeout:g} s these had not ended: {late or 'some that have completed'}"
            ) from None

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
        for kind in self.subagents.values():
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
            commons = await resources.enter_async_context(open_commons(spec, run, self._home))
            self.workspace, self.taken = commons.workspace, commons.taken
        self.resumed = tuple(name for name, each in past.journals.items() if not each.depth)
        self._budget.charge(past.spent)
        self._roster.cursor = past.cursor
        self._board.earlier = await link.jobs() if run.is_resumed else []

        # The user's calls have a client of their own, so that they never queue before ours.
        client = await resources.enter_async_context(link.orchestrator())
        resources.push_async_callback(
            cancel_and_wait,
            asyncio.create_task(self._roster.follow(link, self._mail.wake)),
            asyncio.create_task(self._mail.serve(client)),
            asyncio.create_task(self._deadlocks.watch(link, self._deadlocked)),
        )
        self._surroundings = Surroundings(
            scheduler=scheduler,
            link=link,
            run=run,
            home=self._home,
            budget=self._budget,
            person=self._person,
            tree=self._tree,
            past=past,
            commons=commons,
            work_class=work_class,
            state_changed=self._states.tell,
            deliver_mail=partial(self._mail.deliver, client),
            announce_failure=partial(self._roster.announce_failure, link),
        )
        await self._tree.open(self._surroundings)
        self._desk.open(self._surroundings)
        self._orchestrator = client

        if timeout := self._budget.limits.timeout:
            cause = f"the session timed out after {timeout:g} s"
            loop = asyncio.get_running_loop()
            timer = loop.call_later(timeout, self._begin_closing, "failure", cause)
            resources.callback(timer.cancel)

    def _take_in(self, event: dict[str, Any]) -> None:
        self._deadlocks.take_in(event)
        self._desk.take_in(event)
        if event["kind"] == "activity":
            type, data = event["data"]["type"], event["data"].get("data")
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
        try:
            await self._roster.catch_up(link)
            if left := ", ".join(sorted(past.running | past.lost)):
                logger.warning("Run %s can still be resumed, for: %s", run.id, left)
            else:
                run.can_be_resumed = False
                self.unread = await link.close_session()
            self._board.final = await link.jobs()
        except SandbankError as error:
            logger.warning("The session could not be closed on the relay: %s", error)
