"""One agent's life, from its registration to exactly one result.

An agent can complete itself, its runner can end, its time can run out, or it can be stopped.
Whichever happens first decides the result. If two happen together, the relay decides, because it
keeps the first result that it is given.
"""

import asyncio
import contextlib
import logging
import shutil
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, Protocol

from sandbank_agent import AgentCompleted, AsyncClient, Completion, SandbankError

from ..agents.access import Access
from ..agents.runner import Outcome, Runner
from ..errors import BudgetExhausted, SessionEnded, SupervisorError
from ..events import EarlierUsage, Report, UsageCharged, timestamp
from ..log import Log
from ..policy import Person
from ..sandboxes import Sandbox, SandboxError
from ..specs.agent import AgentSpec
from ..specs.budget import Budget, Usage
from ..specs.models import name_of_model
from ..specs.task import TaskRequest, TaskResult
from ..state import StateFile, note_delivered
from ..waiting import cancel_and_wait, first_of
from .agent import Agent, Reason, State, Verdict
from .agent_sandbox import AgentSandbox, Facilities, ReadySandbox, SetupFailed
from .folder import WorkingFolder
from .link import Link, new_token
from .review import Review
from .slots import Slot

MAX_SUMMARY = 100_000
"""Characters of a summary that the relay gets. All of a longer one is kept in a file."""
GRACE = 10.0
"""Seconds that an agent has to exit after it calls `complete`. A `cancelled` agent gets none."""
RECORDING_PATIENCE = 60.0
"""Seconds after which `Agent.wait` returns a result even though the relay has not recorded it."""
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 5.0
"""Seconds before a restart. The pause doubles, so that repeated crashes are no busy loop."""

TRY_AGAIN = "Fix that, and then give your whole answer again."

KnownAs = Literal["running", "ended"]
"""The state that the relay has for an agent that was registered before."""
LOW_DISK = 1 << 20
"""With fewer free bytes than this, a failure gets the reason `disk_full`."""

logger = logging.getLogger("sandbank.supervisor")


class RunningTask(Protocol):
    child: "Lifecycle"
    is_background: bool
    finished: asyncio.Task[TaskResult]

    def detach(self) -> None: ...


class Tasks(Protocol):
    """How an agent starts its Tasks. `tasks.Tasks` implements this."""

    async def run(self, parent: "Lifecycle", request: TaskRequest) -> TaskResult: ...

    def start(
        self, parent: "Lifecycle", request: TaskRequest, *, is_background: bool = False
    ) -> RunningTask: ...

    async def continue_for(self, parent: "Lifecycle") -> list[RunningTask]: ...


class Team(Protocol):
    """What one agent's life needs from the rest of its session. `team.Team` implements this."""

    @property
    def tasks(self) -> Tasks: ...

    async def runner_for(self, lifecycle: "Lifecycle") -> Runner: ...

    async def make_room(self) -> None: ...

    def state_changed(self, agent: Agent) -> None: ...

    async def process_replaced(self, name: str) -> None: ...

    def agent_ended(self, name: str) -> None: ...

    async def deliver_mail(self) -> None: ...

    async def announce_failure(self, failed: "Lifecycle", completion: Completion) -> None: ...


class Lifecycle:
    """Takes one agent through its life. This is also the `Host` of the agent's runner."""

    def __init__(
        self,
        file: StateFile,
        spec: AgentSpec,
        *,
        variables: Mapping[str, str],
        labels: Mapping[str, str],
        log: Log,
        folder: WorkingFolder,
        slot: Slot,
        parent: "Lifecycle | None",
        facilities: Facilities,
        link: Link,
        budget: Budget,
        person: Person,
        team: Team,
    ) -> None:
        """The agent's processes get the `variables`, and its activities get the `labels`."""
        self.name, self.directory, self.spec = file.state.name, file.directory, spec
        self.labels, self.log, self.folder = labels, log, folder
        self.waits, self.budget, self.person = slot, budget, person
        self.agent = Agent(file, link.counts)
        self.agent.daemon, self.agent.files = spec.daemon, folder.files.path
        self.agent._lifecycle = self
        self.runner: Runner | None = None
        self.has_started = asyncio.Event()
        """Set once the agent has had a sandbox, or if it will not get one soon."""
        self.sandbox: AgentSandbox = AgentSandbox(
            self.agent,
            file,
            spec,
            folder=folder,
            log=log,
            facilities=facilities,
            parent=parent.sandbox if parent else None,
            on_created=self.has_started.set,
        )
        self.tasks: set[RunningTask] = set()
        self.prerequisites: list[Agent] = []
        """The agents in `after` that have not ended yet."""
        self.usage_of_descendants = Usage()
        self.unconfirmed: list[StateFile] = []
        """The sub-agents whose results the runner has received, but has not stored yet."""
        self.has_proposed = False
        self.unlimited_waiters = 0
        """How many calls of the orchestrator wait for the agent's end without a time limit."""
        self._file, self._variables, self._link, self._team = file, variables, link, team
        self._review = Review(spec, log, self.emit)
        self._env: Mapping[str, str] = {}
        self._token = new_token()
        self._reporter: AsyncClient | None = None
        self._filling: asyncio.Task[None] | None = None
        self._is_registered = self._is_decided = False
        self._has_lived_before = bool(file.state.started)
        self._completion: Completion | None = None
        self._has_files, self._has_ended = asyncio.Event(), asyncio.Event()
        loop = asyncio.get_running_loop()
        self._completed: asyncio.Future[None] = loop.create_future()
        self._stopped: asyncio.Future[Verdict] = loop.create_future()
        self._may_have_proposed, self._has_urgent_mail = asyncio.Event(), asyncio.Event()

    # What the session does with an agent

    async def register(self, known_as: KnownAs | None = None) -> None:
        name, link = self.name, self._link
        self._file.change(durability="pending")
        if known_as == "running":  # The relay still has the agent's inbox and message limit.
            try:
                await link.restart(name, self._token)
                self._is_registered = True
                await link.return_mail(name)
            except AgentCompleted:  # An operator has ended it meanwhile.
                self.note_completed()
            return
        await self._file.save(started=time.time(), is_daemon=self.spec.daemon)
        await self._team.make_room()
        if known_as:
            await link.unregister(name)
        await link.register(name, self._token, self.agent.parent, self._review.is_needed)
        self._is_registered = True
        if known_as:
            await link.return_mail(name)
            if self.usage.tokens:
                await self._send(EarlierUsage.type, EarlierUsage(**asdict(self.usage)).as_data())
        most = self.spec.max_messages
        if most is None and not self.spec.is_plain_command:
            most = self.budget.limits.max_messages
        if most is not None:
            await link.limit(name, max(0, most - self.agent.sent))

    async def live(self, registered: asyncio.Task[None]) -> None:
        """Run the agent. Returns once its sandbox is gone and its result is recorded."""
        self._team.state_changed(self.agent)
        await asyncio.wait([registered])
        if self.folder.fills_at_once and not registered.exception():
            self._start_filling()
        await self._await_prerequisites()
        await first_of(self.waits.turn, self._stopped, self._completed)
        working = asyncio.create_task(self._work(registered))
        try:
            await first_of(working, self._stopped, self._completed, timeout=self.spec.timeout)
            has_completed_itself = self._completed.done()
            verdict = self._decide(working)
            # Record the verdict first, because a process that gets SIGTERM might complete itself.
            recording = asyncio.create_task(self._record(verdict))
            if not (await first_of(recording, timeout=RECORDING_PATIENCE) or self.agent.completion):
                self._show(self._unrecorded(verdict, "the relay does not answer"))
            if has_completed_itself:
                await self._let_it_exit(working)
        finally:
            await cancel_and_wait(working, *filter(None, [self._filling]))
            await self._clean_up()
        await recording

    async def recall(self, completion: Completion) -> None:
        """In place of `live`, for an agent that got its result under an earlier supervisor."""
        self.note_completed()
        self._show(self.log.redactor.redact_completion(completion))
        await self._clean_up()

    def note_completed(self) -> None:
        """Take note that the relay has a result for the agent."""
        if not self._completed.done():
            self._completed.set_result(None)

    async def note_completion_reported(self) -> None:
        """If this name has lived before, the event may be an old one, so the relay is asked."""
        if not self._has_lived_before or (
            self._is_registered and not self.is_over and await self._link.completion(self.name)
        ):
            self.note_completed()

    def note_proposed(self) -> None:
        """Take note that the agent may have proposed a result."""
        self._may_have_proposed.set()

    def stop(self, verdict: Verdict) -> None:
        if not self._stopped.done():
            self._stopped.set_result(verdict)

    @property
    def is_over(self) -> bool:
        """Whether the agent is certain to end. It may still be cleaning up."""
        return self._is_decided or self._stopped.done() or self._completed.done()

    @property
    def was_stopped(self) -> bool:
        return self._stopped.done()

    @property
    def has_ended(self) -> bool:
        return self._has_ended.is_set()

    async def ended(self) -> Completion:
        """The result, once the sandbox is gone and the edits are merged."""
        await self._has_ended.wait()
        assert self.agent.completion
        return self.agent.completion

    async def wait(self, *, is_unlimited: bool) -> None:
        """Like `ended`, but raises SessionEnded if the agent ended because the session closed."""
        self.unlimited_waiters += is_unlimited
        try:
            completion = await self.ended()
        finally:
            self.unlimited_waiters -= is_unlimited
        if completion.reason == "session_closed":
            raise SessionEnded(f"agent {self.name!r} did not finish: {completion.summary}")

    def note_urgent_mail(self) -> None:
        self._has_urgent_mail.set()

    def adopt(self, task: RunningTask) -> None:
        """When the agent ends, it will cancel this Task and wait for the Task's edits."""

        def forget(finished: asyncio.Task[TaskResult]) -> None:
            self.tasks.remove(task)
            if not (finished.cancelled() or finished.exception()):
                self.usage_of_descendants += finished.result().usage

        self.tasks.add(task)
        task.finished.add_done_callback(forget)

    # What the agent's runner may ask: see `Host`

    @property
    def usage(self) -> Usage:
        return self._file.state.usage

    @property
    def access(self) -> Access:
        return self.sandbox.access

    def client(self) -> AsyncClient:
        return self._link.as_agent(self.name, self._token)

    async def emit(self, report: Report) -> None:
        await self._send(report.type, self.log.activity(report))

    async def charge(self, usage: Usage) -> None:
        self.budget.charge(usage)
        if self.runner and (warning := self.budget.root.warning_if_unpriced(usage)):
            self.runner.config.warn(warning)
        if (task := self._file.state.task) and task.is_follow_up:
            self._file.change(task=replace(task, is_follow_up=False))
        await self._file.save_progress(usage=self.usage + usage)
        await self._send(UsageCharged.type, UsageCharged(**asdict(usage)).as_data())

    def begin_step(self) -> None:
        self.budget.check()
        if (steps := self._file.state.steps) >= self.spec.max_steps:
            raise BudgetExhausted(
                f"the agent was not done after {steps} steps, which is its max_steps"
            )
        self._file.change(steps=steps + 1)

    async def review(self, answer: str) -> str | None:
        if not self._review.is_needed:
            return None
        assert self.sandbox.current
        objection = await self._review.objection(self.sandbox.current, self._env, answer)
        return objection and f"Your answer is not accepted, because {objection}\n\n{TRY_AGAIN}"

    async def task(self, request: TaskRequest) -> TaskResult:
        return await self._team.tasks.run(self, request)

    async def start_task(self, request: TaskRequest) -> str:
        child = self._team.tasks.start(self, request, is_background=True).child
        await child._has_files.wait()  # The child now has an inbox and a copy of the files.
        return child.name

    @property
    def has_background_tasks(self) -> bool:
        return any(task.is_background for task in self.tasks)

    async def conversation_saved(self) -> None:
        while self.unconfirmed:
            await note_delivered(self.unconfirmed.pop())

    async def _send(self, type: str, data: dict[str, Any]) -> None:
        """The agent keeps working even if the relay refuses an activity."""
        self._reporter = self._reporter or self._link.on_behalf_of(self.name)
        try:
            await self._reporter.call("events.emit", type=type, data={**data, **self.labels})
        except AgentCompleted:
            pass  # The relay takes no activities from a completed agent.
        except SandbankError as error:
            logger.warning("An activity of agent %r was not recorded: %s", self.name, error)

    # Working

    async def _await_prerequisites(self) -> None:
        """Wait for the agents in `after`. If one of them does not succeed, stop this agent."""
        if not self.prerequisites:
            return
        self.has_started.set()  # Spawning does not wait for them.
        self.folder.starts_from_merged_work = True
        endings = [asyncio.create_task(agent._ended()) for agent in self.prerequisites]
        try:
            while endings and not self.is_over:
                await first_of(*endings, self._stopped, self._completed)
                for ending in [each for each in endings if each.done()]:
                    endings.remove(ending)
                    self.prerequisites.remove(other := ending.result())
                    if not other._has_delivered():
                        summary = f"the agent comes after {other.name!r}, which did not succeed"
                        self.stop(Verdict("cancelled", summary, "prerequisite_failed"))
        finally:
            await cancel_and_wait(*endings)

    async def _work(self, registered: asyncio.Task[None]) -> Verdict:
        if self._stopped.done():
            return self._stopped.result()
        try:
            registered.result()
            if not self._filling:
                await self._start_filling()
            self.runner = runner = await self._team.runner_for(self)
            self.waits.sees_every_wait = runner.reports_every_wait
            return await self._attempts(runner)
        except SetupFailed as error:
            return Verdict("failure", str(error), "error")
        except BudgetExhausted as error:
            return self._failure(str(error), "steps")  # `_decide` may change this to "budget".
        except Exception as error:
            if not isinstance(error, OSError | SandboxError | SandbankError | SupervisorError):
                logger.exception("Running agent %r failed unexpectedly", self.name)
            return self._failure(f"could not be run: {error}", "error")

    def _start_filling(self) -> asyncio.Task[None]:
        if self.folder.may_queue:
            self.has_started.set()  # Spawning does not wait for the agent's turn.
        self._filling = asyncio.create_task(self._fill())
        self._filling.add_done_callback(lambda _: self._has_files.set())
        return self._filling

    async def _fill(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        self.agent.log.touch()
        await self.folder.fill(self._about())

    async def _attempts(self, runner: Runner) -> Verdict:
        pause = FIRST_PAUSE
        while True:
            # Each attempt has its own sandbox, so that no process survives from a crashed attempt.
            async with self._new_sandbox(runner) as (sandbox, env):
                self._set_state("running")
                await self._rejoin_tasks()
                if self._review.is_needed:
                    verdict = await self._reviewed_attempt(runner, sandbox, env)
                else:
                    verdict = Verdict(*await runner.run(sandbox, env), "ended")
                if verdict.status != "success":
                    verdict = verdict._replace(summary=self.access.explain_failure(verdict.summary))
            if verdict.status == "success" or verdict.reason != "ended" or not self.spec.restarts:
                return verdict
            cause, newline, rest = verdict.summary.partition("\n")
            cause += f" (attempt {self.agent.attempt})"
            restarts = self.agent.attempt - self._file.state.first_attempt
            if restarts >= self.spec.restarts or not await self._restart(cause):
                return verdict._replace(summary=cause + newline + rest)
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _rejoin_tasks(self) -> None:
        """In a resumed run, continue the agent's unfinished Tasks. Their results come as mail.

        A model was waiting for these Tasks, so it waits again until it is asked or steered.
        """
        awaited = await self._team.tasks.continue_for(self)
        if awaited and self.spec.command is None:
            ending = asyncio.create_task(asyncio.wait([task.finished for task in awaited]))
            interrupted = asyncio.create_task(self._has_urgent_mail.wait())
            try:
                async with self.waits.waiting():
                    await first_of(ending, interrupted)
            finally:
                await cancel_and_wait(ending, interrupted)

    async def _reviewed_attempt(
        self, runner: Runner, sandbox: Sandbox, env: Mapping[str, str]
    ) -> Verdict:
        """Make one attempt, and review a success that the runner reports or the agent proposes."""
        review, self._env = self._review, env
        outcome = Outcome("success", "")
        if not await self._link.proposal(self.name):  # A resumed agent may have proposed already.
            running = asyncio.create_task(runner.run(sandbox, env))
            lingering = asyncio.create_task(self._grace_after_proposal())
            try:
                await first_of(running, lingering)
            finally:
                await cancel_and_wait(running, lingering)
            outcome = outcome if running.cancelled() else running.result()
        proposal = await self._link.proposal(self.name)
        if not proposal and outcome.status != "success":
            return Verdict(*outcome, "ended")
        await self._end_tasks()  # The check must see their edits.
        if proposal:
            await review.objection(sandbox, env, proposal.summary, proposal.result)
        elif not (review.has_passed or review.last_objection):
            await review.objection(sandbox, env, runner.output())
        if review.last_objection:
            return Verdict("failure", review.last_objection, "rejected")
        if proposal:
            return Verdict("success", proposal.summary, None, review.result)
        return Verdict(*outcome, "ended", review.result)

    async def _grace_after_proposal(self) -> None:
        while await self._may_have_proposed.wait():
            self._may_have_proposed.clear()
            if await self._link.proposal(self.name):
                self.has_proposed = True
                await asyncio.sleep(GRACE)
                self._note_overstay()
                return

    async def _restart(self, cause: str) -> bool:
        """Returns False if the agent has its result already."""
        self._token = new_token()
        try:
            await self._link.restart(self.name, self._token)
        except AgentCompleted:
            return False
        for task in self.tasks:
            task.detach()
        await self._team.process_replaced(self.name)
        self.log.note(f"{cause}; restarting")
        await self._file.save_progress(attempt=self.agent.attempt + 1)
        self._set_state("restarting")
        await self.folder.sync()
        return True

    def _new_sandbox(self, runner: Runner) -> AbstractAsyncContextManager[ReadySandbox]:
        assert self._filling
        return self.sandbox.open(
            runner,
            self._filling,
            variables=self._variables,
            relay_variables=partial(self._link.variables, name=self.name, token=self._token),
        )

    # Ending

    def _decide(self, working: asyncio.Task[Verdict]) -> Verdict:
        if working.done():
            verdict = working.result()
        elif self._stopped.done():
            verdict = self._stopped.result()
        elif self._completed.done():
            verdict = Verdict("failure", "the agent's result could not be read", "error")
        else:
            cause = f"timed out after {self.spec.timeout:g} s and was killed"
            verdict = self._failure(cause, "timeout")
        if verdict.status == "failure" and verdict.reason in ("ended", "error", "steps"):
            verdict = verdict._replace(reason=self._shortage() or verdict.reason)
        self._is_decided = True
        self._stop_tasks()
        redactor = self.log.redactor
        summary = self._bounded(redactor.redact_summary(verdict.status, verdict.summary))
        return verdict._replace(summary=summary, result=redactor.redact_data(verdict.result))

    def _shortage(self) -> Reason | None:
        """Whether the budget or the disk has run out. A failed agent can then be resumed."""
        if self.budget.root.why_spent():
            return "budget"
        with contextlib.suppress(OSError):
            if shutil.disk_usage(self.directory.parent.parent).free < LOW_DISK:
                return "disk_full"
        return None

    def _stop_tasks(self) -> None:
        for task in self.tasks:
            task.child.stop(Verdict("cancelled", f"its parent {self.name!r} ended", "parent_ended"))

    async def _end_tasks(self) -> None:
        """Returns once the edits of the agent's children are in its folder."""
        self._stop_tasks()
        if self.tasks:
            await asyncio.wait([task.finished for task in self.tasks])

    def _failure(self, cause: str, reason: Reason) -> Verdict:
        outcome = self.runner.failure(cause) if self.runner else Outcome("failure", cause)
        if objection := self._review.last_objection:
            outcome = outcome._replace(summary=f"{outcome.summary}\nBefore that, {objection}")
        return Verdict(*outcome, reason)

    def _bounded(self, summary: str) -> str:
        if len(summary) <= MAX_SUMMARY:
            return summary
        whole = self.directory / "summary.txt"
        try:
            whole.write_text(summary, encoding="utf-8", errors="replace")
            note = f"all of it is in {whole}"
        except OSError as error:
            note = f"the rest could not be stored: {error}"
        return f"{summary[:MAX_SUMMARY]}… ({note})"

    async def _record(self, verdict: Verdict) -> None:
        """Offer the verdict to the relay until it answers, and show the result that it keeps."""
        try:
            completion = await self._link.complete(self.name, *verdict)
        except Exception as error:
            self._show(self._unrecorded(verdict, error))
            return
        completion = self.log.redactor.redact_completion(completion)
        if completion.status != "success" and completion.reason:
            self.log.note(completion.summary.partition("\n")[0])
        try:
            await self._team.deliver_mail()  # Listeners see an agent's last message before its end.
        finally:
            self._show(completion)
        if completion.status != "success" and not self.agent.depth:
            await self._team.announce_failure(self, completion)

    def _unrecorded(self, verdict: Verdict, why: object) -> Completion:
        logger.warning("The relay has not recorded the result of agent %r: %s", self.name, why)
        now = timestamp(datetime.now(UTC))
        return Completion(
            self.name, verdict.status, verdict.summary, verdict.result, now, verdict.reason
        )

    def _show(self, completion: Completion) -> None:
        self._completion = completion
        self.agent.completion = replace(completion, result=self._review.typed(completion))
        self._set_state("completed")

    def _set_state(self, state: State) -> None:
        if self.agent.state != "completed":
            self.agent.state = state
            self._team.state_changed(self.agent)

    async def _let_it_exit(self, working: asyncio.Task[Verdict]) -> None:
        if self.agent.completion and self.agent.completion.status == "cancelled":
            return
        if not await first_of(working, self._stopped, timeout=GRACE):
            self._note_overstay()

    def _note_overstay(self) -> None:
        self.log.note(f"stopping the agent, which is still running {GRACE:g} s after it completed")

    async def _clean_up(self) -> None:
        """Merge the sub-agents' edits into the agent's folder, and then merge the agent's edits."""
        try:
            await self._end_tasks()
            self._team.agent_ended(self.name)
            if self.spec.check and not (self._completion and self._completion.status == "success"):
                await self.folder.hold_back()
            await self.folder.close(self._about())
            await self.folder.keep_diff()
            if not self.agent.depth:
                await self.folder.flush()
            if self._reporter:
                await self._reporter.close()
        finally:
            self.log.close()
            self.agent._lifecycle = None
            for event in (self.has_started, self._has_files, self._has_ended):
                event.set()

    def _about(self) -> dict[str, Any]:
        """What a workspace keeps about the agent."""
        keys = ("command", "runner", "prompt", "system_prompt")
        given = {key: getattr(self.spec, key) for key in keys}
        given["model"] = name_of_model(self.spec.model)
        completion = self._completion
        return {
            "agent": self.name,
            "input": {key: value for key, value in given.items() if value},
            "state": "completed" if completion else "running",
            "attempt": self.agent.attempt,
            "usage": asdict(self.usage),
            "result": completion and asdict(completion),
        }
