"""A session: a relay, providers of sandboxes, and the agents that the user starts on them."""

import asyncio
import contextlib
import logging
import os
import resource
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, Self

from pydantic import TypeAdapter

from sandbank_agent import (
    AsyncClient,
    Completion,
    InvalidParams,
    JobInfo,
    LimitReached,
    Message,
    SandbankError,
    TooLarge,
)
from sandbank_agent.wire import REQUESTS
from sandbank_relay.limits import AGENTS

from ..agents.registry import Runners
from ..agents.skills.install import load_skills
from ..artifacts import Artifacts
from ..errors import SessionEnded, SupervisorError
from ..events import (
    CANCEL_SESSION,
    CANCELLED_BY_OPERATOR,
    Activity,
    ActivityEmitted,
    AgentCompleted,
    AgentProposed,
    Event,
    Gap,
    MessageReplied,
    MessageSent,
)
from ..redaction import Redactor
from ..runs import LiveRun
from ..sandboxes import Sandbox, Scheduler
from ..specs.agent import AgentSpec
from ..specs.budget import Budget, Usage
from ..specs.jobs import JobSpec, check_jobs, in_order
from ..specs.session import SessionOptions
from ..specs.subagents import UNNAMED, SubagentType, child_spec, type_for
from ..specs.task import TaskRequest, TaskResult
from ..waiting import cancel_and_wait, keep_running, uninterrupted
from ..workspace import Merged, Workspace
from .agent import Agent
from .agent_sandbox import Facilities
from .folder import open_folders
from .link import Link, UnreadMessage, check_remote, embedded_relay, remote_address
from .listeners import Callbacks, Cancel, Context, Listener, Listeners, Mail
from .prepare import Dependencies
from .questions import Questions
from .resume import Past
from .services import Services
from .tasks import TaskKeys
from .team import CLOSED, Team
from .waits import Orchestrator, poll_waits, way_out

Priority = Literal["normal", "steer"]

EVENT_POLL = 30.0
OPEN_FILES = 16 * AGENTS
"""An agent needs about ten open files, and the default limit is often 256 or 1,024."""

logger = logging.getLogger("sandbank.supervisor")


class Session:
    """Runs agents in sandboxes. Use it once, with `async with`.

    Each agent gets the first of `providers` that meets its needs. The keywords are the fields of
    `SessionOptions`. The session starts its own relay, unless you give a relay's URL as `relay`.
    To continue a run that has stopped, give its id as `resume`, and spawn the same agents again.
    See docs/reference/supervisor.md.
    """

    id: str
    folder: Path
    """Holds the agents' files and logs, which outlast the session."""
    provider: str
    isolation: str
    """One sentence that says what the provider isolates."""
    passed_over: dict[str, str]
    """For each provider listed before the chosen one, why it does not work here."""
    workspace: Workspace | None = None
    taken: Merged | None = None
    """The changes that the workspace imported from its `files` when the session opened."""
    resumed: tuple[str, ...] = ()
    """The names that the run's earlier supervisors had spawned."""

    def __init__(self, providers: Sequence[str] = ("bubblewrap",), **keywords: Any) -> None:
        self._options = options = SessionOptions(providers=providers, **keywords)
        self._remote = None
        if options.relay is not None:
            self._remote = remote_address(options.relay, options.admin_token, options.home)
        self._types = options.subagent_types()
        self._budget = Budget(options)
        self._redactor = Redactor()
        self._callbacks = Callbacks()
        self._mail = Mail(self._client, self._callbacks)
        self._state_listeners = Listeners[Agent](self._callbacks)
        self._activity_listeners = Listeners[Activity](self._callbacks)
        self._job_ids: dict[str, str] = {}
        self._earlier_job_ids: dict[str, str] = {}
        self._final_jobs: list[JobInfo] | None = None
        self._adding_jobs = asyncio.Lock()
        self._resources = contextlib.AsyncExitStack()
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._orchestrator: AsyncClient | None = None
        self._team: Team | None = None
        self._has_followed_events = self._is_suspended = False
        self.context = Context(self._client, self._callbacks)
        self.unread: list[UnreadMessage] = []
        """Once the session has closed, the mail that nobody acknowledged."""

    # Agents

    @property
    def agents(self) -> list[Agent]:
        """Every agent so far, in the order of spawning."""
        return list(self._team.agents.values()) if self._team else []

    @property
    def subagents(self) -> Mapping[str, SubagentType]:
        """The types that Task can start, those from `profiles` included."""
        return MappingProxyType(self._types)

    @property
    def usage(self) -> Usage:
        """What all of the session's agents have used so far."""
        return self._budget.spent

    async def spawn(self, name: str, command: str | None = None, **options: Any) -> Agent:
        """Start one agent. The options are the fields of `AgentSpec`; see `spawn_all`."""
        if options.get("replicas") is not None:
            raise ValueError("spawn starts one agent; for replicas use spawn_all([AgentSpec(...)])")
        (agent,) = await self.spawn_all([AgentSpec(name, command, **options)])
        return agent

    async def spawn_all(self, specs: Iterable[AgentSpec]) -> list[Agent]:
        """Register all of these agents, then start them. Returns once each has its sandbox.

        If a name is in use, there are too many agents, a model has no key, or no provider supports
        an option, this raises and starts no agent. Anything that goes wrong later ends that agent
        as `failure`. If the call is cancelled, the agents still start, and are listed in `agents`.
        """
        if self._closing:
            raise SessionEnded(CLOSED)
        team, specs = self._opened_team(), list(specs)
        for spec in specs:
            await self._runners.check(spec)
            await self._facilities.services.check(spec.services, f"the agent {spec.name!r}")
        await team.prepare_for(specs)
        spawned = team.spawn(specs)
        for lifecycle in spawned:
            await lifecycle.has_started.wait()
        if self._closing:
            raise SessionEnded("the session closed while the agents were starting")
        return [lifecycle.agent for lifecycle in spawned]

    async def task(
        self,
        prompt: str,
        subagent_type: str | None = None,
        *,
        description: str = "",
        system_prompt: str | None = None,
        tools: Sequence[Any] | None = None,
        model: Any = None,
        files: str | os.PathLike[str] | None = None,
        merge: bool = False,
        output_type: Any = None,
        key: str | None = None,
        resume: str | None = None,
        max_tokens: int | None = None,
        max_cost: float | None = None,
    ) -> TaskResult:
        """Run a sub-agent in a private copy of `files`, and return its result, even if it fails.

        With `merge`, the sub-agent's edits are merged into `files`. A call that repeats a `key`
        gets the earlier call's Task, even in a resumed run. With `resume`, the finished sub-agent
        of that name gets the prompt as a follow-up. `max_tokens` and `max_cost` are a budget for
        this Task alone.

        Raises TaskRefused if the Task cannot start. Cancelling the call cancels the sub-agent.
        """
        self._client()
        request = TaskRequest(
            prompt,
            subagent_type,
            description=description,
            system_prompt=system_prompt,
            tools=tools,
            key=key,
            resume=resume,
        )
        await self._runners.check_request(request, self._types.get(subagent_type or ""), model)
        if merge and not (files and os.path.isdir(files)):
            raise ValueError(f"`merge` needs a folder as `files`, not {files!r}")
        options: dict[str, Any] = {"model": model} if model else {}
        if output_type is not None:
            options |= {"output_type": output_type, "result_schema": None}
        team = self._opened_team()
        if self._facilities.dependencies.has_command and resume is None:
            kind = type_for(request, self._types)
            await team.prepare_for(
                [child_spec(request, kind, None, name=UNNAMED, files=files, **options)]
            )
        if files is not None:
            options |= (
                {"merge_into": Path(files).resolve(), "files": None}
                if merge
                else {"files": files, "merge_into": None}
            )
        if max_tokens is not None or max_cost is not None:
            options["budget"] = self._budget.part(max_tokens, max_cost)
        ended = await team.tasks.run(None, request, **options)
        if output_type is not None and not ended.error:  # A result from the disk is plain JSON.
            return replace(ended, result=TypeAdapter(output_type).validate_python(ended.result))
        return ended

    async def check(self, command: str) -> Agent:
        """Run a shell line on the work that has been merged so far, in a fresh sandbox.

        Returns the check as an `Agent` that has ended, with its `completion` and its `log`.
        """
        self._client()
        agent = self._opened_team().start_check(command)
        try:
            await agent.wait()
        except asyncio.CancelledError:
            await uninterrupted(agent.cancel())
            raise
        return agent

    async def wait_for(self, name: str, timeout: float | None = None) -> Completion:
        """Wait for the agent of this name, as `Agent.wait` does."""
        return await self._opened_team()[name].wait(timeout)

    async def wait_all(self, timeout: float | None = None) -> list[Completion]:
        """Wait for all agents so far, except daemons and sub-agents. Results are in spawn order."""
        agents = [agent for agent in self.agents if not (agent.daemon or agent.depth)]
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.gather(*(agent.wait(timeout) for agent in agents))
        except TimeoutError:
            late = ", ".join(agent.name for agent in agents if agent._lifecycle)
            raise TimeoutError(f"after {timeout:g} s, these agents had not ended: {late}") from None

    def get_sandbox(self, name: str) -> Sandbox | None:
        """The agent's sandbox. There is none between two attempts, or after the agent's end."""
        team = self._opened_team()
        lifecycle = team.live.get(team[name].name)
        return lifecycle.sandbox.current if lifecycle else None

    def list_sandboxes(self) -> list[str]:
        """The names of the agents that have a sandbox now."""
        live = self._team.live if self._team else {}
        return [name for name, lifecycle in live.items() if lifecycle.sandbox.current]

    # Mail and jobs

    async def send(
        self,
        to: str,
        type: str,
        payload: Any = None,
        *,
        priority: Priority = "normal",
        ttl: float | None = None,
    ) -> str:
        """Returns the message's id. A refusal raises the client's error for its reason."""
        return await self._client().send(to, type, payload, priority=priority, ttl=ttl)

    async def ask(
        self,
        to: str,
        type: str,
        payload: Any = None,
        *,
        priority: Priority = "normal",
        timeout: float | None = None,
    ) -> Any:
        """The agent's reply. Raises RecipientGone as soon as none can come, or TimeoutError."""
        return await self._client().ask(to, type, payload, priority=priority, timeout=timeout)

    async def broadcast(
        self, type: str, payload: Any = None, *, priority: Priority = "normal"
    ) -> None:
        """Send to every agent. If an inbox is full, this raises after sending to the others."""
        if full := await self._client().broadcast(type, payload, priority=priority):
            raise SupervisorError(
                f"the broadcast reached all agents but {', '.join(full)}, whose inbox is full"
            )

    async def add_jobs(self, specs: Iterable[JobSpec]) -> list[str]:
        """Put jobs on the board, and return their ids. Call this before you start the workers.

        If a title is repeated, or `after` has an unknown title or forms a circle, this raises
        ValueError and adds no job. In a resumed run, a job that is on the board is not added again.
        """
        specs, ids = list(specs), self._job_ids
        async with self._adding_jobs:
            check_jobs(specs, ids)
            for spec in in_order(specs):
                ids[spec.title] = self._earlier_job_ids.get(spec.title) or await self._add_job(spec)
        return [ids[spec.title] for spec in specs]

    async def _add_job(self, spec: JobSpec) -> str:
        after = [self._job_ids[title] for title in spec.after]
        try:
            return await self._client().add_job(
                spec.title, spec.payload, after=after, max_attempts=spec.max_attempts
            )
        except (InvalidParams, LimitReached, TooLarge) as error:
            raise SupervisorError(f"the relay refused the job {spec.title!r}: {error}") from error

    async def list_jobs(self) -> list[JobInfo]:
        """Every job with its state and result. After closing, as the session left them."""
        jobs = await self._client().list_jobs() if self._final_jobs is None else self._final_jobs
        return [replace(job, result=self._redactor.redact_data(job.result)) for job in jobs]

    # Listening

    def on_message(self, listener: Listener[Message]) -> Cancel:
        """Call `listener` with the orchestrator's mail, from the oldest that is still unread."""
        return self._mail.listen(listener)

    def on_sandbox_state(self, listener: Listener[Agent]) -> Cancel:
        """Call `listener` with an agent when it is spawned, and whenever its `state` changes."""
        return self._state_listeners.add(listener)

    def on_activity(self, listener: Listener[Activity]) -> Cancel:
        """Call `listener` with each tool call, decision, usage figure and Task event from now."""
        return self._activity_listeners.add(listener)

    # Opening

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

    async def _open(self) -> None:
        """This is never cancelled. `_close` undoes it in reverse, as far as it has come."""
        options, enter = self._options, self._resources.enter_async_context
        _allow_open_files()
        scheduler = await enter(Scheduler(options.providers, home=options.home))
        choice = await scheduler.choose()
        self.provider, self.isolation = choice.provider.name, choice.provider.isolation
        self.passed_over = choice.passed_over
        self._runners = Runners(scheduler, self._budget)
        self._runners.skills = await load_skills(options.skills)
        for kind in self._types.values():
            await self._runners.check(kind)

        run, past = await self._open_run()
        link, keys = self._link, TaskKeys(run.folder)
        self._folders = folders = await enter(
            open_folders(run, options, had_agents=bool(past.files))
        )
        if folders.shared:
            self.workspace, self.taken = folders.shared.workspace, folders.shared.taken
        if run.is_resumed:
            self.resumed = tuple(name for name, file in past.files.items() if not file.state.depth)
            for usage in past.spent:
                self._budget.charge(usage)
            self._earlier_job_ids = {job.title: job.id for job in reversed(await link.jobs())}
            await past.end_tasks(link, folders, keys)

        dependencies = Dependencies(options.prepare, options.home, run.folder, self._redactor, link)
        self._resources.callback(dependencies.close)

        # The user's calls have their own client, so that they never delay the supervisor's calls.
        self._orchestrator = await enter(link.orchestrator())
        self._questions = Questions(
            link,
            self._orchestrator,
            run.id,
            options,
            self._redactor,
            waiting=lambda name: team.live[name].waits.waiting(),
        )
        services = Services(options.services, run.folder, scheduler, dependencies, self._redactor)
        for name, kind in self._types.items():
            await services.check(kind.services, f"the type of sub-agent {name!r}")
        self._facilities = Facilities(scheduler, dependencies, services, Artifacts(run.folder))
        self._team = team = Team(
            run_folder=run.folder,
            past=past,
            link=link,
            facilities=self._facilities,
            runners=self._runners,
            folders=folders,
            keys=keys,
            keeps_task_folders=options.keep_task_folders,
            types=self._types,
            budget=self._budget,
            person=self._questions.person,
            redactor=self._redactor,
            mail=self._mail,
            state_listeners=self._state_listeners,
        )
        if run.is_resumed:
            await team.requests.refuse_all()
            await self._questions.withdraw_earlier()
        jobs = {
            "Following the events": self._follow_events,
            "Delivering mail": self._mail.serve,
            "Serving requests": team.requests.serve,
            "Asking the person": self._questions.serve,
            "Watching waits": self._watch_waits,
        }
        running = [asyncio.create_task(keep_running(*job)) for job in jobs.items()]
        self._resources.push_async_callback(cancel_and_wait, *running)
        if options.timeout:
            cause = f"the session timed out after {options.timeout:g} s"
            loop = asyncio.get_running_loop()
            timer = loop.call_later(options.timeout, self._begin_closing, "failure", cause)
            self._resources.callback(timer.cancel)

    async def _open_run(self) -> tuple[LiveRun, Past]:
        """Create the run's folder and its session on a relay, or reopen both to resume a run."""
        options, enter = self._options, self._resources.enter_async_context
        if self._remote:
            await check_remote(self._remote)
        run = await asyncio.to_thread(LiveRun, options.home, options.resume, options.retry_failed)
        self._resources.callback(run.release)
        self.id, self.folder = run.id, run.folder
        run.require_same(
            remote=self._remote.url if self._remote else None,
            workspace=options.workspace.name if options.workspace else None,
        )
        past = Past(run.folder)
        await past.end_sandboxes(options.home)
        if run.may_have_lost_power:
            await past.distrust_unflushed_work()
        address = self._remote or await enter(
            embedded_relay(run.folder, options.home, self._redactor)
        )
        await asyncio.to_thread(run.record, address.url)
        if run.is_resumed:  # Once the session is reopened, only this token can open it again.
            await asyncio.to_thread(run.keep_token)
        self._link = await enter(Link(address, run.id, run.token))
        if run.is_resumed:
            await past.read(self._link, retry_failed=options.retry_failed)
        self._resources.push_async_callback(self._close_run, run, past)
        if not run.is_resumed:
            await asyncio.to_thread(run.keep_token)
        return run, past

    def _client(self) -> AsyncClient:
        if self._orchestrator:
            return self._orchestrator
        if self._closing:
            raise SessionEnded("the session has closed")
        raise SupervisorError(_NOT_OPEN)

    def _opened_team(self) -> Team:
        if not self._team:
            raise SupervisorError(_NOT_OPEN)
        return self._team

    # Following the relay

    async def _follow_events(self) -> None:
        """One waiting call serves any number of agents."""
        if (
            self._has_followed_events
        ):  # The exception that ended the last loop may have lost events.
            await self._look_again()
        self._has_followed_events = True
        while True:
            for event in await self._link.next_events(EVENT_POLL):
                await self._dispatch(event)
            self._mail.wake()

    async def _catch_up(self) -> None:
        while events := await self._link.next_events():
            for event in events:
                await self._dispatch(event)

    async def _dispatch(self, event: Event) -> None:
        """The one place where the session acts on an event."""
        team = self._opened_team()
        match event:
            case AgentCompleted() if agent := team.live.get(event.agent):
                await agent.note_completion_reported()
            case AgentProposed() if agent := team.live.get(event.agent):
                agent.note_proposed()
            case MessageSent(to="orchestrator") if event.type in REQUESTS:
                team.requests.wake()
            case MessageSent(to="orchestrator") if event.ask:
                self._questions.note_question(event.agent)
            case MessageReplied():
                self._questions.note_reply(event.id)
            case MessageSent(to=str(name)) if event.ask or event.priority == "steer":
                if agent := team.live.get(name):
                    agent.note_urgent_mail()
            case ActivityEmitted():
                data, timestamp = self._redactor.redact_data(event.data), event.raw["timestamp"]
                self._activity_listeners.tell(Activity(event.agent, event.type, data, timestamp))
                if (event.agent, event.type) == ("orchestrator", CANCEL_SESSION):
                    self._begin_closing("cancelled", CANCELLED_BY_OPERATOR)
            case Gap():
                await self._look_again()

    async def _look_again(self) -> None:
        """Events were missed, so ask the relay how things stand now."""
        team = self._opened_team()
        team.requests.wake()
        self._questions.look_again()
        for listed in await self._link.agents():
            if agent := team.live.get(listed.name):
                agent.note_proposed()
                if listed.state == "completed":
                    await agent.note_completion_reported()

    async def _watch_waits(self) -> None:
        team = self._opened_team()

        def orchestrator() -> Orchestrator:
            answers = self._mail.has_listeners or self._questions.is_attended
            is_busy = bool(self._callbacks.running)
            return Orchestrator(is_busy, answers or team.requests.is_moving_artifacts)

        async for waits in poll_waits(self._link, team, orchestrator):
            team.tasks.slots.note_waits_at_the_relay(waits.waiters)
            for description in waits.new_deadlocks:
                if self._options.on_deadlock == "fail":
                    self._begin_closing("failure", description)
                else:
                    logger.warning("Deadlock: %s\n%s", description, way_out(description))

    # Closing

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancel the agents that still run, destroy every sandbox and stop the session's own relay.

        You can call this more than once. If the call is cancelled, it still finishes closing.
        """
        await uninterrupted(self._begin_closing("cancelled", "the session closed"))

    async def suspend(self) -> None:
        """Close the session, and leave its run resumable even if no agent was at work."""
        self._is_suspended = self._is_suspended or self._closing is None
        await self.close()

    def _begin_closing(self, status: str, cause: str) -> asyncio.Task[None]:
        if self._closing is None:
            if self._team:
                self._team.stop_all(status, cause)
            self._closing = asyncio.create_task(self._close())
        return self._closing

    async def _close(self) -> None:
        async with self._resources:
            if self._opening:
                await asyncio.gather(self._opening, return_exceptions=True)
            if self._team:
                self._link.begin_closing()
                await self._team.close()
                with contextlib.suppress(SandbankError):  # Listeners get the last events and mail.
                    await self._catch_up()
                    await self._mail.deliver()
            await self._callbacks.close()
            self._orchestrator = None
            await self.context._close()

    async def _close_run(self, run: LiveRun, past: Past) -> None:
        """Make the counts and the jobs final, and note whether the run has anything left to do."""
        link, team = self._link, self._team
        link.begin_closing()
        try:
            while await link.next_events():
                pass
            self.unread = await link.close_session()
            self._final_jobs = await link.jobs()
        except SandbankError as error:
            logger.warning("The session could not be closed on the relay: %s", error)
            return

        def has_work_left(*, failed: bool) -> bool:
            return past.not_spawned(failed=failed) or bool(
                team and team.has_work_left(failed=failed)
            )

        is_unsynced = any(file.state.folder.awaits_sync for file in past.files.values())
        is_cut_short = self._is_suspended or is_unsynced or (run.is_resumed and not team)
        unfinished = is_cut_short or has_work_left(failed=False)
        failed = has_work_left(failed=True)
        await asyncio.to_thread(run.note_closed, unfinished=unfinished, failed=failed)
        if team and not (unfinished or failed):
            await self._folders.discard_forks()


_NOT_OPEN = "the session is not open: use `async with Session(...) as session`"


def _allow_open_files() -> None:
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if most == resource.RLIM_INFINITY else min(OPEN_FILES, most)
    if 0 <= allowed < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
