"""The agents of a session: their names, the limits on their number, and their failure notices."""

import asyncio
import logging
from collections import Counter
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any

from sandbank_agent import Completion, SandbankError
from sandbank_relay.limits import AGENTS

from ..agents.registry import Runners
from ..agents.runner import Runner, RunnerConfig
from ..errors import SessionEnded, SupervisorError
from ..log import Log
from ..policy import Person
from ..redaction import Redactor
from ..runs import LOG, agent_folder
from ..specs.agent import AgentSpec, members, needs_of, tools_of, variables_of
from ..specs.budget import Budget
from ..specs.order import mistakes_in_order, prerequisites
from ..specs.subagents import UNNAMED, SubagentType
from ..state import AgentState, StateFile, state_file
from .agent import Agent, Verdict, was_interrupted
from .agent_sandbox import Facilities
from .folder import Folders, InPlace
from .lifecycle import Lifecycle
from .link import Link
from .listeners import Listeners, Mail
from .requests import RequestServer
from .resume import KEPT_AGENTS, Past, has_failed
from .slots import Slot
from .tasks import TaskKeys, Tasks

CLOSED = "the session has closed, so it cannot start any more agents"
FOR_A_CHECK = (
    "providers",
    "image",
    "resources",
    "mounts",
    "env",
    "setup",
    "user",
    "services",
    "network",
)
"""The options that a check takes from the first agent. Its `network` applies only in a cloud."""

logger = logging.getLogger("sandbank.supervisor")


class Team:
    """Adding an agent never yields to the event loop, so concurrent calls cannot exceed a limit."""

    def __init__(
        self,
        *,
        run_folder: Path,
        past: Past,
        link: Link,
        facilities: Facilities,
        runners: Runners,
        folders: Folders,
        keys: TaskKeys,
        keeps_task_folders: bool,
        types: Mapping[str, SubagentType],
        budget: Budget,
        person: Person,
        redactor: Redactor,
        mail: Mail,
        state_listeners: Listeners[Agent],
    ) -> None:
        self.agents = {
            name: Agent(file, link.counts, redactor.redact_completion(past.results[name]))
            for file in past.subagents
            if (name := file.state.name) in past.results and not file.state.is_final_check
        }
        """Every spawned agent and the recent sub-agents, including those from before a resume."""
        self.live: dict[str, Lifecycle] = {}
        """The agents that are running or cleaning up, or whose result is still being recorded."""
        self.requests = RequestServer(link, self.live.get, facilities.artifacts)
        self.tasks = Tasks(
            self,
            link=link,
            scheduler=facilities.scheduler,
            keys=keys,
            types=types,
            budget=budget,
            keeps_folders=keeps_task_folders,
            earlier=past.subagents,
            earlier_results=past.results,
        )
        self._run_folder, self._past, self._link = run_folder, past, link
        self._facilities, self._runners, self._folders = facilities, runners, folders
        self._types, self._budget, self._person = types, budget, person
        self._redactor, self._mail, self._state_listeners = redactor, mail, state_listeners
        self._first_spec: AgentSpec | None = None
        self._ended = dict.fromkeys([*past.ended_on_relay, *self.agents])
        """The agents that have ended and may still be listed on the relay, the oldest first."""
        self._spawned = 0
        self._last_numbers = Counter[str]()
        self._jobs: set[asyncio.Task[Any]] = set()
        self._is_closing = False

    def __getitem__(self, name: str) -> Agent:
        if name not in self.agents:
            known = ", ".join(self.agents) or "none"
            raise SupervisorError(f"there is no agent {name!r}; the session has: {known}")
        return self.agents[name]

    # Starting agents

    async def prepare_for(self, specs: Sequence[AgentSpec]) -> None:
        """Run `[prepare]` before these agents start, so that its time is not a part of theirs."""
        dependencies = self._facilities.dependencies
        for spec in specs if dependencies.has_command else ():
            is_resumed = members(spec).keys() <= self._past.files.keys()
            if not (is_resumed or isinstance(spec.files, InPlace)):
                choice = await self._facilities.scheduler.choose(needs_of(spec))
                await dependencies.prepare(await self._folders.work_for(spec.files), choice)

    def spawn(self, specs: Sequence[AgentSpec]) -> list[Lifecycle]:
        """Add all of these agents, or raise and add none. All are registered before any starts."""
        self.check_room(sum(spec.replicas or 1 for spec in specs))
        for name, mistake in mistakes_in_order(specs, self.agents):
            raise ValueError(f"agent {name!r}: after: {mistake}")
        for name, uses in Counter(name for spec in specs for name in members(spec)).items():
            earlier = self._past.files.get(name)
            is_resumed = earlier and not earlier.state.depth and name not in self.agents
            if uses > 1 or (self._is_taken(name) and not is_resumed):
                raise SupervisorError(
                    f"the name {name!r} is taken by another agent: choose a new name"
                )
        self._first_spec = self._first_spec or next(iter(specs), None)
        team = [
            self.add(self.file_for(AgentState(name)), spec, Slot(), variables=variables)
            for spec in specs
            for name, variables in members(spec).items()
        ]
        self._spawned += len(team)
        registered, after = asyncio.create_task(self._register(team)), prerequisites(specs)
        for lifecycle in team:
            if completion := self._past.results.get(lifecycle.name):
                self.run(lifecycle, lifecycle.recall(completion))
            else:
                names = dict.fromkeys(after[lifecycle.name])
                lifecycle.prerequisites = [self.agents[name] for name in names]
                self.run(lifecycle, lifecycle.live(registered))
        return team

    def start_check(self, command: str) -> Agent:
        """Run `command` on the merged work, in a sandbox like the first agent's.

        The check runs as a sub-agent does, but it does not count towards any limit.
        """
        self.check_room(0, is_new=False)
        like = self._first_spec.given() if self._first_spec else {}
        name = self.free_name("check")
        spec = AgentSpec(name, command, **{key: like[key] for key in FOR_A_CHECK if key in like})
        file = self.file_for(AgentState(name, depth=1, is_final_check=True))
        lifecycle = self.add(file, spec, Slot())
        self.run(lifecycle, lifecycle.live(asyncio.create_task(lifecycle.register())))
        return self.agents.pop(name)

    async def _register(self, team: list[Lifecycle]) -> None:
        for lifecycle in team:
            if lifecycle.name not in self._past.results:
                if known_as := self._past.going_on.pop(lifecycle.name, None):
                    lifecycle.log.note("the run was resumed")
                await lifecycle.register(known_as)

    # Keeping track of agents

    def check_room(self, count: int, *, is_new: bool = True) -> None:
        if self._is_closing:
            raise SessionEnded(CLOSED)
        most, total = self._budget.limits.max_agents, self._spawned + self.tasks.started + count
        if is_new and most and total > most:
            raise SupervisorError(
                f"the session would have {total} agents, and max_agents allows {most}"
            )
        if (at_once := len(self.live) + count) > AGENTS:
            raise SupervisorError(
                f"the session would have {at_once} agents at one time, and the limit is {AGENTS}"
            )

    async def make_room(self) -> None:
        """Unregister the oldest agents that have ended, and forget those that are sub-agents."""
        while self._ended and len(self._ended) + len(self.live) > KEPT_AGENTS:
            del self._ended[name := next(iter(self._ended))]
            agent = self.agents.get(name)
            if agent and agent.depth and not (agent.sync_error or _may_go_on(agent)):
                del self.agents[name]
                agent._counts = self._link.counts.split_off(name)
            await self._link.unregister(name)

    def _is_taken(self, name: str) -> bool:
        is_known = name in self.agents or name in self.live
        return is_known or agent_folder(self._run_folder, name).exists()

    def free_name(self, type: str | None) -> str:
        type = type or UNNAMED
        while self._is_taken(name := f"{type}-{self._last_numbers[type] + 1}"):
            self._last_numbers[type] += 1
        return name

    def known_file(self, name: str) -> StateFile | None:
        if agent := self.agents.get(name):
            return agent._file
        return self._past.files.get(name) or state_file(agent_folder(self._run_folder, name))

    def file_for(self, state: AgentState) -> StateFile:
        """A new file with `state`, unless an earlier supervisor has stored this agent's state."""
        earlier = self._past.files.get(state.name)
        return earlier or StateFile(agent_folder(self._run_folder, state.name), state)

    def add(
        self,
        file: StateFile,
        spec: AgentSpec,
        slot: Slot,
        *,
        variables: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        parent: Lifecycle | None = None,
        merge_into: Path | None = None,
        budget: Budget | None = None,
    ) -> Lifecycle:
        name = file.state.name
        self._ended.pop(name, None)
        self._redactor.add_environment(variables_of(spec))
        log = Log(file.directory / LOG, self._redactor)
        self.live[name] = lifecycle = Lifecycle(
            file,
            spec,
            variables=variables or {},
            labels=labels or {},
            log=log,
            folder=self._folders.for_agent(
                file, log, spec.files, parent.folder if parent else None, merge_into
            ),
            slot=slot,
            parent=parent,
            facilities=self._facilities,
            link=self._link,
            budget=budget or self._budget,
            person=self._person,
            team=self,
        )
        self.agents[name] = lifecycle.agent
        return lifecycle

    def run(self, lifecycle: Lifecycle, life: Coroutine[Any, Any, None]) -> None:
        living = asyncio.create_task(life, name=lifecycle.name)

        def note_ended(_: object) -> None:
            if self.live.get(lifecycle.name) is lifecycle:  # Or it has been given a follow-up.
                del self.live[lifecycle.name]
                self._ended[lifecycle.name] = None

        living.add_done_callback(note_ended)
        self.watch(living)

    def watch(self, job: asyncio.Task[Any]) -> None:
        """Make `close` wait for the job, and log any exception that the job raises."""

        def done(_: object) -> None:
            self._jobs.remove(job)
            if not job.cancelled() and (error := job.exception()):
                logger.error("Supervising %s failed unexpectedly", job.get_name(), exc_info=error)

        self._jobs.add(job)
        job.add_done_callback(done)

    # What an agent's life needs from its team

    async def runner_for(self, lifecycle: Lifecycle) -> Runner:
        agent, shared = lifecycle.agent, self._folders.shared
        is_deepest = agent.depth == self._budget.limits.max_depth
        task = agent._file.state.task
        # A sub-agent has no memory, because its name means another agent in each run.
        remembers = shared and shared.spec.memories and not agent.depth
        config = RunnerConfig(
            name=agent.name,
            parent=agent.parent,
            spec=lifecycle.spec,
            tools=tuple(t for t in tools_of(lifecycle.spec) if not (is_deepest and t == "Task")),
            subagent_types=self._types,
            folder=lifecycle.directory,
            log=lifecycle.log,
            is_follow_up=bool(task and task.is_follow_up),
            memory=shared.workspace if shared and remembers else None,
            memories_recalled=shared.spec.memories if shared else 0,
            skills=self._runners.skills,
            warn=self._runners.warn_once,
        )
        return await self._runners.create(config, lifecycle)

    def state_changed(self, agent: Agent) -> None:
        self._state_listeners.tell(agent)

    async def process_replaced(self, name: str) -> None:
        await self.requests.cancel_requests_of(name)

    def agent_ended(self, name: str) -> None:
        self.requests.stop_answering(name)
        self.tasks.forget_caller(name)

    async def deliver_mail(self) -> None:
        await self._mail.deliver()

    async def announce_failure(self, failed: Lifecycle, completion: Completion) -> None:
        """Tell the running agents, except sub-agents and fellow replicas, which only do work."""
        if self._is_closing:
            return
        others = [
            name
            for name, other in self.live.items()
            if other.spec is not failed.spec and not (other.agent.completion or other.agent.depth)
        ]
        try:
            await self._link.announce_failure(completion, others)
        except SandbankError as error:
            logger.warning("Not every agent was told that %r failed: %s", completion.name, error)

    # Ending

    def stop_all(self, status: str, cause: str) -> None:
        self._is_closing = True
        for lifecycle in self.live.values():
            lifecycle.stop(Verdict(status, cause, "session_closed"))

    async def close(self) -> None:
        """Call this after `stop_all`. Returns once every agent has its result and no sandbox."""
        await self._facilities.dependencies.stop()
        await asyncio.gather(*self._jobs, return_exceptions=True)
        await self._facilities.services.close()
        await self.requests.close()

    def has_work_left(self, *, failed: bool) -> bool:
        """Whether a resumed run would have agents to continue, or with `failed`, to retry."""
        for agent in self.agents.values():
            if agent.completion and not (agent.daemon or agent.depth):
                is_interrupted = was_interrupted(agent.completion) or agent.sync_error
                if has_failed(agent.completion) if failed else is_interrupted:
                    return True
            elif not failed and _may_go_on(agent):
                return True
        return False


def _may_go_on(agent: Agent) -> bool:
    """Whether this is an unfinished Task that the orchestrator can ask for by its key."""
    task = agent._file.state.task
    return bool(agent.parent is None and task and not task.is_delivered)
