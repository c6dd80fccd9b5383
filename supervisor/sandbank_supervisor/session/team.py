"""The agents of a session: who may join, what each is given, and what they learn of each other."""

import asyncio
import logging
from collections import Counter
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any

from sandbank_agent import Completion, SandbankError

from ..agents.registry import Runners
from ..agents.runner import Runner, RunnerConfig
from ..artifacts import Artifacts
from ..errors import SessionEnded, SupervisorError, TaskRefused
from ..log import Log
from ..policy import Person
from ..prepare.installation import Installation
from ..redaction import Redactor
from ..runs import LOG, agent_folder
from ..sandboxes import Choice, Needs, SandboxError, Scheduler
from ..specs.agent import AgentSpec, members, needs_of, passed_variables, tools_of
from ..specs.budget import DEFAULT_SUBAGENTS, Budget
from ..specs.order import mistakes_in_order, prerequisites
from ..specs.subagents import UNNAMED, SubagentType, child_spec, type_for
from ..specs.task import TaskRequest
from ..state import AgentState, StateFile
from .agent import Agent, Lifecycle, Verdict
from .folder import Folders, InPlace
from .link import Link
from .listeners import Listeners, Mail
from .prepare import Dependencies
from .requests import RequestServer
from .resume import Past
from .services import Services
from .slots import Slot, Slots
from .tasks import Task

FOR_A_CHECK = ("providers", "image", "resources", "mounts", "env", "setup", "user", "services")
"""The options that a check takes from the first agent. It gets no network and no secret."""

logger = logging.getLogger("sandbank.supervisor")


class Team:
    """Admitting an agent never yields to the event loop, so concurrent calls cannot overbook."""

    def __init__(
        self,
        *,
        run_folder: Path,
        past: Past,
        link: Link,
        scheduler: Scheduler,
        runners: Runners,
        folders: Folders,
        dependencies: Dependencies,
        services: Services,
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
        """Every agent so far, beginning with the sub-agents of earlier supervisors."""
        self.live: dict[str, Lifecycle] = {}
        """The agents that are running or cleaning up, or whose result is still being recorded."""
        self.services = services
        self.slots = Slots(budget.limits.max_concurrent)
        self.artifacts = Artifacts(run_folder)
        self.requests = RequestServer(link, self.live.get, self.artifacts)
        self.dependencies = dependencies
        self._run_folder, self._past, self._link = run_folder, past, link
        self._scheduler, self._runners, self._folders = scheduler, runners, folders
        self._types, self._budget, self._person = types, budget, person
        self._redactor, self._mail, self._state_listeners = redactor, mail, state_listeners
        self._first_spec: AgentSpec | None = None
        self._names = {f.state.name for f in past.subagents if not f.state.is_final_check}
        """The names that are taken."""
        self._subagents_started = len(self._names)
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
        for spec in specs if self.dependencies.has_command else ():
            is_resumed = members(spec).keys() <= self._past.files.keys()
            if not (is_resumed or isinstance(spec.files, InPlace)):
                choice = await self._scheduler.choose(needs_of(spec))
                await self.dependencies.prepare(await self._folders.work_for(spec.files), choice)

    def spawn(self, specs: Sequence[AgentSpec]) -> list[Lifecycle]:
        """Admit all of these agents or none. All are registered before any starts."""
        self._check_room(sum(spec.replicas or 1 for spec in specs))
        for name, mistake in mistakes_in_order(specs, self.agents):
            raise ValueError(f"agent {name!r}: after: {mistake}")
        self._take_names([name for spec in specs for name in members(spec)])
        self._first_spec = self._first_spec or next(iter(specs), None)
        team = [
            self._add(AgentState(name), spec, Slot(), variables=variables)
            for spec in specs
            for name, variables in members(spec).items()
        ]
        registered, after = asyncio.create_task(self._register(team)), prerequisites(specs)
        for lifecycle in team:
            if completion := self._past.results.get(lifecycle.name):
                self._run(lifecycle, lifecycle.recall(completion))
            else:
                names = dict.fromkeys(after[lifecycle.name])
                lifecycle.prerequisites = [self.agents[name] for name in names]
                self._run(lifecycle, lifecycle.live(registered))
        return team

    def start_check(self, command: str) -> Agent:
        """Run `command` on the merged work, in a sandbox like the first agent's.

        It has a life like a sub-agent's, but is no member of the team and counts for no limit.
        """
        self._check_room(0)
        like = self._first_spec.given() if self._first_spec else {}
        name = self._free_name("check")
        spec = AgentSpec(name, command, **{key: like[key] for key in FOR_A_CHECK if key in like})
        lifecycle = self._add(AgentState(name, depth=1, is_final_check=True), spec, Slot())
        self._last_numbers["check"] += 1
        self._run(lifecycle, lifecycle.live(asyncio.create_task(lifecycle.register())))
        return self.agents.pop(name)

    async def _register(self, team: list[Lifecycle]) -> None:
        for lifecycle in team:
            if lifecycle.name not in self._past.results:
                if known_as := self._past.unfinished.pop(lifecycle.name, None):
                    lifecycle.log.note("the run was resumed")
                await lifecycle.register(known_as)

    def start_task(
        self,
        parent: Lifecycle | None,
        request: TaskRequest,
        *,
        is_background: bool = False,
        merge_into: Path | None = None,
        **options: Any,
    ) -> Task:
        """Start a sub-agent, or raise TaskRefused. Only the orchestrator has further `options`."""
        depth = parent.agent.depth + 1 if parent else 1
        kind = type_for(request, self._types)
        try:
            self._check_task(parent, depth)
            type_name = request.subagent_type or UNNAMED
            name = self._free_name(type_name)
            spec = child_spec(request, kind, parent.spec if parent else None, name=name, **options)
            self._scheduler.check(_needs(spec, parent))
            self._check_room(1)
            self._take_names([name])
        except (SupervisorError, SandboxError) as error:
            raise TaskRefused(str(error)) from None
        self._subagents_started += 1
        state = AgentState(
            name,
            parent.name if parent else None,
            depth,
            has_check=bool(spec.check),
            background_task=request.description if is_background else None,
        )
        child = self._add(
            state,
            spec,
            self.slots.add(name, depth),
            labels={"subagent": name, "description": request.description},
            parent=parent,
            merge_into=merge_into,
        )
        task = Task(child, parent, self._link, is_background=is_background)
        task.finished.add_done_callback(lambda _: self.slots.remove(name))
        self._watch(task.finished)
        self._run(child, child.live(task.registered))
        return task

    def _check_task(self, parent: Lifecycle | None, depth: int) -> None:
        limits = self._budget.limits
        self._budget.check()
        if parent and parent.is_over:
            raise TaskRefused(f"agent {parent.name!r} has ended")
        if parent and "Task" not in tools_of(parent.spec):
            raise TaskRefused(f"agent {parent.name!r} does not have the tool Task")
        if depth > limits.max_depth:
            raise TaskRefused(
                f"that would be depth {depth}, and max_depth allows {limits.max_depth}"
            )
        if limits.max_agents is None and self._subagents_started >= DEFAULT_SUBAGENTS:
            raise TaskRefused(
                f"{DEFAULT_SUBAGENTS} sub-agents have been started, "
                "which is the limit unless max_agents is set"
            )

    def _free_name(self, type: str) -> str:
        while True:
            name = f"{type}-{self._last_numbers[type] + 1}"
            if name not in self._names and name not in self._past.files:
                return name
            self._last_numbers[type] += 1

    def _check_room(self, count: int) -> None:
        if self._is_closing:
            raise SessionEnded("the session has closed, and starts no more agents")
        if (total := len(self._names) + count) > self._budget.max_agents:
            raise SupervisorError(
                f"that would make {total} agents in this session, "
                f"and max_agents allows {self._budget.max_agents}"
            )

    def _take_names(self, names: list[str]) -> None:
        for name, uses in Counter(names).items():
            if uses > 1 or name in self._names:
                raise SupervisorError(f"the name {name!r} is taken; each agent needs its own")
        self._names.update(names)

    def _add(
        self,
        state: AgentState,
        spec: AgentSpec,
        slot: Slot,
        *,
        variables: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        parent: Lifecycle | None = None,
        merge_into: Path | None = None,
    ) -> Lifecycle:
        """An agent that an earlier supervisor knew goes on from its stored state, not `state`."""
        name = state.name
        file = self._past.files.get(name) or StateFile(agent_folder(self._run_folder, name), state)
        self._redactor.add_environment({**passed_variables(spec.pass_env), **spec.env})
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
            link=self._link,
            budget=self._budget,
            person=self._person,
            team=self,
        )
        self.agents[name] = lifecycle.agent
        return lifecycle

    def _run(self, lifecycle: Lifecycle, life: Coroutine[Any, Any, None]) -> None:
        living = asyncio.create_task(life, name=lifecycle.name)
        living.add_done_callback(lambda _: self.live.pop(lifecycle.name))
        self._watch(living)

    def _watch(self, job: asyncio.Task[Any]) -> None:
        """Closing waits for the job, and an exception in it is never silent."""

        def done(_: object) -> None:
            self._jobs.remove(job)
            if not job.cancelled() and (error := job.exception()):
                logger.error("Supervising %s failed unexpectedly", job.get_name(), exc_info=error)

        self._jobs.add(job)
        job.add_done_callback(done)

    # What an agent's life needs from its team

    async def provider_for(self, lifecycle: Lifecycle) -> Choice:
        parent = self.live.get(lifecycle.agent.parent or "")
        return await self._scheduler.choose(_needs(lifecycle.spec, parent))

    async def installation_for(
        self, lifecycle: Lifecycle, file: StateFile, choice: Choice
    ) -> Installation | None:
        """An agent that works in the user's own folder has the user's own dependencies."""
        if isinstance(lifecycle.spec.files, InPlace):
            return None
        own = file, lifecycle.folder, choice, lifecycle.log
        if parent := self.live.get(lifecycle.agent.parent or ""):
            return await self.dependencies.for_task(*own, parent.installation, parent.sandbox)
        return await self.dependencies.for_folder(*own)

    async def runner_for(self, lifecycle: Lifecycle) -> Runner:
        agent, shared = lifecycle.agent, self._folders.shared
        is_deepest = agent.depth >= self._budget.limits.max_depth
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

    async def deliver_mail(self) -> None:
        await self._mail.deliver()

    async def announce_failure(self, failed: Lifecycle, completion: Completion) -> None:
        """Fellow replicas and sub-agents are spared: they wait for work, or do their own."""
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

    def note_completed(self, name: str) -> None:
        if lifecycle := self.live.get(name):
            lifecycle.note_completed()

    def note_proposed(self, name: str) -> None:
        if lifecycle := self.live.get(name):
            lifecycle.note_proposed()

    def stop_all(self, status: str, cause: str) -> None:
        self._is_closing = True
        for lifecycle in self.live.values():
            lifecycle.stop(Verdict(status, cause, "session_closed"))

    async def close(self) -> None:
        """After `stop_all`. Returns once every agent has its result, and nothing of it is left."""
        await self.dependencies.stop()
        await asyncio.gather(*self._jobs, return_exceptions=True)
        await self.services.close()
        await self.requests.close()
        await self._folders.discard_forks()


def _needs(spec: AgentSpec, parent: Lifecycle | None) -> Needs:
    return needs_of(spec, isolated=bool(parent and parent.is_isolated))
