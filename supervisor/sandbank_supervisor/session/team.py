"""The agents of a session: who may join, what each is given, and what they learn of each other."""

import asyncio
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sandbank_agent import Completion, SandbankError
from sandbank_relay.limits import AGENTS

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
from ..specs.budget import Budget
from ..specs.order import mistakes_in_order, prerequisites
from ..specs.subagents import UNNAMED, SubagentType, child_spec, type_for
from ..specs.task import TaskRequest, TaskResult
from ..state import AgentState, StateFile, TaskState, note_delivered, state_file
from .agent import Agent, Lifecycle, RunningTask, Verdict, was_interrupted
from .folder import Folders, InPlace
from .link import Link
from .listeners import Listeners, Mail
from .prepare import Dependencies
from .requests import RequestServer
from .resume import KEPT_AGENTS, Past, has_failed, result_on_record
from .services import Services
from .slots import Slot, Slots
from .tasks import Task, TaskKeys, digest, mail_result

FOR_A_CHECK = ("providers", "image", "resources", "mounts", "env", "setup", "user", "services")
"""The options that a check takes from the first agent. It gets no network and no secret."""

STORED = ("model", "files", "merge_into")
"""The orchestrator's options for a Task that a follow-up need not give again."""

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
        """Every agent that was spawned, and the recent sub-agents, earlier supervisors' too."""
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
        self._keys, self._keeps_task_folders = keys, keeps_task_folders
        self._tasks: dict[str, Task] = {}
        self._ended = dict.fromkeys([*past.ended_on_relay, *self.agents])
        """The agents that have ended and may still be listed on the relay, the oldest first."""
        self._subagents_started = sum(not file.state.is_final_check for file in past.subagents)
        self._spawned = 0
        self._undelivered = defaultdict[str | None, list[StateFile]](list)
        """By parent, the Tasks of earlier supervisors whose caller has not got the result."""
        for file in past.subagents:
            if file.state.task and not file.state.task.is_delivered:
                self._undelivered[file.state.parent].append(file)
        self._unclaimed = defaultdict[str, list[StateFile]](list)
        """By parent, those of them without a key that the parent may ask for again."""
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
        for name, uses in Counter(name for spec in specs for name in members(spec)).items():
            earlier = self._past.files.get(name)
            is_resumed = earlier and not earlier.state.depth and name not in self.agents
            if uses > 1 or (self._is_taken(name) and not is_resumed):
                raise SupervisorError(f"the name {name!r} is taken; each agent needs its own")
        self._first_spec = self._first_spec or next(iter(specs), None)
        team = [
            self._add(self._file_for(AgentState(name)), spec, Slot(), variables=variables)
            for spec in specs
            for name, variables in members(spec).items()
        ]
        self._spawned += len(team)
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
        self._check_room(0, is_new=False)
        like = self._first_spec.given() if self._first_spec else {}
        name = self._free_name("check")
        spec = AgentSpec(name, command, **{key: like[key] for key in FOR_A_CHECK if key in like})
        file = self._file_for(AgentState(name, depth=1, is_final_check=True))
        lifecycle = self._add(file, spec, Slot())
        self._run(lifecycle, lifecycle.live(asyncio.create_task(lifecycle.register())))
        return self.agents.pop(name)

    async def _register(self, team: list[Lifecycle]) -> None:
        for lifecycle in team:
            if lifecycle.name not in self._past.results:
                if known_as := self._past.going_on.pop(lifecycle.name, None):
                    lifecycle.log.note("the run was resumed")
                await lifecycle.register(known_as)

    # Tasks

    async def run_task(
        self, parent: Lifecycle | None, request: TaskRequest, **options: Any
    ) -> TaskResult:
        """The result of the Task that this request started earlier, or else of a new one."""
        interrupted = self._claim(parent, request) if parent and request.key is None else None
        while (task := self._running_task(parent, request, interrupted)) and task.child.was_stopped:
            await asyncio.wait([task.finished])
        if not task and interrupted and (before := interrupted.state.task) and before.result:
            await note_delivered(interrupted)
            return TaskResult.from_dict(before.result)
        if task and request.key is not None:
            _check_same_prompt(request, digest(task.request.prompt))
        elif request.key is not None and (keyed := self._keys.find(_name_of(parent), request.key)):
            _check_same_prompt(request, keyed.prompt_digest)
            if keyed.result:
                return keyed.result
            file = self._known_file(keyed.subagent)
            if file and file.state.task and file.state.task.key == request.key:
                interrupted = file
        task = task or self.start_task(parent, request, interrupted=interrupted, **options)
        if parent:
            parent.waits.step_aside()
        return await task.result()

    def _claim(self, parent: Lifecycle, request: TaskRequest) -> StateFile | None:
        """Without a key, a caller that was started again is known by making the same request."""
        for file in (files := self._unclaimed.get(parent.name, [])):
            if (before := file.state.task) and before.prompt == request.prompt:
                is_same_type = before.subagent_type == request.subagent_type
                if request.resume == file.state.name or (is_same_type and not request.resume):
                    files.remove(file)
                    return file
        return None

    def _running_task(
        self, parent: Lifecycle | None, request: TaskRequest, claimed: StateFile | None
    ) -> Task | None:
        if request.key is None:
            return self._tasks.get(claimed.state.name) if claimed else None
        tasks = (task for task in self._tasks.values() if task.parent is parent)
        return next((task for task in tasks if task.request.key == request.key), None)

    def start_task(
        self,
        parent: Lifecycle | None,
        request: TaskRequest,
        *,
        is_background: bool = False,
        interrupted: StateFile | None = None,
        budget: Budget | None = None,
        **options: Any,
    ) -> Task:
        """Start a sub-agent, or let an `interrupted` one go on. Raises TaskRefused.

        Only the orchestrator has further `options`: fields of the child's spec, and `merge_into`.
        """
        depth, budget = parent.agent.depth + 1 if parent else 1, budget or self._budget
        try:
            earlier = interrupted or self._followed_up(parent, request.resume)
            if earlier and (before := earlier.state.task):
                request = _as_first_asked(request, before)
                options = {**before.options, **options}
            if not interrupted:
                (parent.budget if parent else budget).check()
            self._check_task(parent, depth, is_new=not earlier)
            name = earlier.state.name if earlier else self._free_name(request.subagent_type)
            stored = {key: os.fspath(options[key]) for key in STORED if _is_text(options.get(key))}
            merge_into = options.pop("merge_into", None)
            kind = type_for(request, self._types)
            spec = child_spec(request, kind, parent.spec if parent else None, name=name, **options)
            self._scheduler.check(_needs(spec, parent))
        except (SupervisorError, SandboxError) as error:
            raise TaskRefused(str(error)) from None

        file = earlier or self._file_for(AgentState(name, _name_of(parent), depth))
        can_go_on = parent is not None or request.key is not None
        is_follow_up = bool(earlier and earlier.state.task and earlier.state.task.is_follow_up)
        state = TaskState(
            request.description,
            request.prompt if can_go_on else None,
            request.subagent_type,
            request.system_prompt,
            request.tools and [tool for tool in request.tools if isinstance(tool, str)],
            request.key,
            stored,
            is_background=is_background and not interrupted,
            is_follow_up=is_follow_up if interrupted else bool(earlier),
            is_delivered=not can_go_on,
        )
        file.change(task=state, has_check=bool(spec.check))
        if not interrupted:
            file.change(steps=0)
        elif budget is not self._budget:
            budget.note_earlier(file.state.usage)
        self._subagents_started += not earlier
        child = self._add(
            file,
            spec,
            self.slots.add(name, depth),
            labels={"subagent": name, "description": request.description},
            parent=parent,
            merge_into=Path(merge_into) if merge_into else None,
            budget=parent.budget if parent else budget,
        )
        self._tasks[name] = task = Task(
            child,
            file,
            parent,
            request,
            link=self._link,
            keys=self._keys,
            known_as="ended" if earlier else None,
            is_background=is_background,
            keeps_folder=self._keeps_task_folders,
        )

        def forget(_: object) -> None:
            del self._tasks[name]
            self.slots.remove(name)

        task.finished.add_done_callback(forget)
        if parent:
            parent.adopt(task)
        self._watch(task.finished)
        self._run(child, child.live(task.registered))
        return task

    async def continue_tasks(self, parent: Lifecycle) -> list[RunningTask]:
        """Let the agent's Tasks go on. A model gets their results as mail; a command asks again."""
        awaited: list[RunningTask] = []
        is_model = parent.spec.command is None
        for file in self._undelivered.pop(parent.name, ()):
            before = file.state.task
            assert before
            result, by_mail = before.result, is_model and before.key is None
            if before.key is None:
                self._unclaimed[parent.name].append(file)
            if result is None and before.prompt is not None:
                request = TaskRequest(before.prompt, description=before.description, key=before.key)
                try:
                    task = self.start_task(parent, request, is_background=by_mail, interrupted=file)
                except TaskRefused as error:
                    parent.log.note(f"its Task {file.state.name!r} cannot go on: {error}")
                else:
                    task.is_unclaimed = True
                    awaited += [] if before.is_background else [task]
                    continue
            if is_model:
                completion = self._past.results.get(file.state.name)
                result = result or result_on_record(file.state, completion).as_dict()
                await mail_result(self._link, file, result)
        return awaited

    def _followed_up(self, parent: Lifecycle | None, name: str | None) -> StateFile | None:
        if name is None:
            return None
        file = self._known_file(name)
        if not (file and file.state.task and file.state.parent == _name_of(parent)):
            raise TaskRefused(f"there is no sub-agent {name[:100]!r} of yours to resume")
        if name in self._tasks:
            raise TaskRefused(f"{name!r} is still working: send it a message, or wait for it")
        return file

    def _check_task(self, parent: Lifecycle | None, depth: int, *, is_new: bool) -> None:
        limits = self._budget.limits
        if parent and parent.is_over:
            raise TaskRefused(f"agent {parent.name!r} has ended")
        if parent and "Task" not in tools_of(parent.spec):
            raise TaskRefused(f"agent {parent.name!r} does not have the tool Task")
        if limits.max_depth is not None and depth > limits.max_depth:
            raise TaskRefused(
                f"that would be depth {depth}, and max_depth allows {limits.max_depth}"
            )
        if is_new and (most := limits.max_subagents) and self._subagents_started >= most:
            raise TaskRefused(
                f"{most} sub-agents have been started, which is the limit unless max_agents is set"
            )
        self._check_room(1, is_new=is_new)

    # Keeping track of agents

    def _check_room(self, count: int, *, is_new: bool = True) -> None:
        if self._is_closing:
            raise SessionEnded("the session has closed, and starts no more agents")
        most, total = (
            self._budget.limits.max_agents,
            self._spawned + self._subagents_started + count,
        )
        if is_new and most and total > most:
            raise SupervisorError(
                f"that would make {total} agents in this session, and max_agents allows {most}"
            )
        if (at_once := len(self.live) + count) > AGENTS:
            raise SupervisorError(
                f"that would make {at_once} agents at one time, and a relay takes {AGENTS}"
            )

    async def make_room(self) -> None:
        """The oldest agents that have ended leave the relay. Sub-agents are forgotten here too."""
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

    def _free_name(self, type: str | None) -> str:
        type = type or UNNAMED
        while self._is_taken(name := f"{type}-{self._last_numbers[type] + 1}"):
            self._last_numbers[type] += 1
        return name

    def _known_file(self, name: str) -> StateFile | None:
        if agent := self.agents.get(name):
            return agent._file
        return self._past.files.get(name) or state_file(agent_folder(self._run_folder, name))

    def _file_for(self, state: AgentState) -> StateFile:
        """An agent that an earlier supervisor knew goes on from its stored state, not `state`."""
        earlier = self._past.files.get(state.name)
        return earlier or StateFile(agent_folder(self._run_folder, state.name), state)

    def _add(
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
            budget=budget or self._budget,
            person=self._person,
            team=self,
        )
        self.agents[name] = lifecycle.agent
        return lifecycle

    def _run(self, lifecycle: Lifecycle, life: Coroutine[Any, Any, None]) -> None:
        living = asyncio.create_task(life, name=lifecycle.name)

        def note_ended(_: object) -> None:
            if self.live.get(lifecycle.name) is lifecycle:  # Or it has been given a follow-up.
                del self.live[lifecycle.name]
                self._ended[lifecycle.name] = None

        living.add_done_callback(note_ended)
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
        self._unclaimed.pop(name, None)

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

    async def note_completed(self, name: str) -> None:
        if lifecycle := self.live.get(name):
            await lifecycle.note_completion_reported()

    def note_urgent_mail(self, name: str) -> None:
        if lifecycle := self.live.get(name):
            lifecycle.note_urgent_mail()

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

    def has_work_left(self, *, failed: bool) -> bool:
        """Whether a resumed run would have agents to go on with, or `failed` ones to retry."""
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


def _check_same_prompt(request: TaskRequest, first_digest: str) -> None:
    """The caller would otherwise take the answer to another prompt for its own."""
    if digest(request.prompt) != first_digest:
        raise TaskRefused(
            f"the key {request.key!r} belongs to a Task with another prompt: "
            "repeat that prompt, or use a new key"
        )


def _as_first_asked(request: TaskRequest, before: TaskState) -> TaskRequest:
    """A sub-agent keeps its type and tools. Python tools are not stored, so they come anew."""
    own = [tool for tool in request.tools or () if not isinstance(tool, str)]
    return replace(
        request,
        subagent_type=before.subagent_type,
        system_prompt=before.system_prompt,
        tools=None if before.tools is None else [*before.tools, *own],
    )


def _name_of(parent: Lifecycle | None) -> str | None:
    return parent.name if parent else None


def _is_text(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _needs(spec: AgentSpec, parent: Lifecycle | None) -> Needs:
    return needs_of(spec, isolated=bool(parent and parent.is_isolated))
