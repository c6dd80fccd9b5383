"""One agent's way to exactly one result.

Four things race: the agent completes, its work ends, its time runs out, or it is stopped. The
first decides. The relay keeps the first result that it is given, so it settles any tie.
"""

import asyncio
import contextlib
import logging
from datetime import UTC, datetime
from typing import Any

from sandbank_agent import AgentCompleted, Completion, SandbankError

from ..errors import BudgetExhausted, SessionEnded, SupervisorError
from ..link.link import new_token
from ..sandboxes import SandboxError
from ..specs.agent import AgentSpec
from ..waiting import cancel_and_wait
from .agent import Agent
from .assignment import Assignment, SetupFailed, Surroundings
from .work import Verdict, Work

MAX_SUMMARY = 100_000
"""Characters that the relay gets. A longer summary is kept whole in the agent's folder."""
GRACE = 10.0
"""Seconds that an agent has to end after it has completed, unless as `cancelled`."""
RECORDING_PATIENCE = 60.0
"""Seconds after which a wait gets a result that the relay has yet to record."""

logger = logging.getLogger("sandbank.supervisor")


class Lifecycle:
    def __init__(
        self,
        name: str,
        spec: AgentSpec,
        variables: dict[str, str],
        around: Surroundings,
    ) -> None:
        self.spec = spec
        self.agent = Agent(name, spec.daemon, around.run.agent_folder(name), self)
        self.assignment = Assignment(self.agent, spec, variables, around)
        self.work: Work | None = None
        self.verdict: Verdict | None = None
        """What the relay was offered as its result, once the race is decided."""
        self.recording: asyncio.Task[Completion] | None = None
        self.unlimited_waiters = 0
        """How many calls of the orchestrator wait for its end without a time limit."""
        self._children: dict[asyncio.Task[Any], Lifecycle] = {}
        self._around = around
        self._token = new_token()
        self._log = self.assignment.log
        loop = asyncio.get_running_loop()
        self._completed: asyncio.Future[None] = loop.create_future()
        self._stopped: asyncio.Future[Verdict] = loop.create_future()
        self._cut_short_by: str | None = None
        self._earlier_result = around.past.results.get(name)

    async def register(self) -> None:
        name, link, past = self.agent.name, self._around.link, self._around.past
        if self._earlier_result:
            return
        if name in past.running:  # The relay has its inbox, and what is left of its limit.
            past.running.remove(name)
            with contextlib.suppress(AgentCompleted):  # An operator has ended it meanwhile.
                await link.restart(name, self._token)
            return
        await self.assignment.save()
        if name in past.lost:
            past.lost.remove(name)
            await link.revive(name, self._token)
        else:
            await link.register(name, self._token, self.agent.parent)
        most = self.spec.max_messages
        if most is None and (self.spec.model or self.spec.runner):
            most = self._around.budget.limits.max_messages
        if most is not None:
            await link.limit(name, max(0, most - past.sent[name]))

    def start(self, team_registered: asyncio.Task[None]) -> None:
        self._task = asyncio.create_task(self._live(team_registered), name=self.agent.name)
        self._task.add_done_callback(lambda _: self.assignment.has_had_sandbox.set())

    @property
    def is_over(self) -> bool:
        return bool(self.verdict) or self._stopped.done() or self._completed.done()

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    async def unless_over(self, future: asyncio.Future[Any]) -> None:
        await _first([future, self._stopped, self._completed], None)

    def adopt(self, child: "Lifecycle", finished: asyncio.Task[Any]) -> None:
        """The agent's end cancels `child`, and waits for `finished`, which merges its files."""
        self._children[finished] = child
        finished.add_done_callback(self._children.pop)

    def completed(self) -> None:
        """Take note that the relay has a result for the agent."""
        if not self._completed.done():
            self._completed.set_result(None)

    def stop(self, status: str, summary: str) -> None:
        if not self._stopped.done():
            self._stopped.set_result(Verdict(status, summary))

    def session_ends(self, status: str, cause: str) -> None:
        """Stop the agent, and fail the waits on it unless its result was settled before."""
        if self.agent.completion is None and not self._stopped.done():
            self._cut_short_by = cause
        self.stop(status, cause)

    async def ended(self) -> Completion:
        return await asyncio.shield(self._task)

    async def wait(self, *, is_unlimited: bool) -> Completion:
        if self._task.done():
            return self._task.result()
        self.unlimited_waiters += is_unlimited
        try:
            completion = await self.ended()
        finally:
            self.unlimited_waiters -= is_unlimited
        if completion.summary == self._cut_short_by:
            raise SessionEnded(f"agent {self.agent.name!r} did not finish: {self._cut_short_by}")
        return completion

    async def _live(self, team_registered: asyncio.Task[None]) -> Completion:
        if completion := self._earlier_result:
            self.completed()
            self.agent.completion = completion = self._around.redactor.redact_completion(completion)
            self.assignment.set_state("completed")
            await self.assignment.close()
            return completion
        self._around.state_changed(self.agent)
        await asyncio.wait([team_registered])
        working = asyncio.create_task(self._work(team_registered))
        try:
            endings: list[asyncio.Future[Any]] = [working, self._stopped]
            await _first([*endings, self._completed], self.spec.timeout)
            lingers = self._completed.done()
            # Recorded before the process is asked to end, which might answer with a result.
            verdict = self._verdict(working)
            summary = self._around.redactor.redact_summary(verdict.status, verdict.summary)
            self.verdict = self._bounded(verdict._replace(summary=summary))
            for child in self._children.values():
                child.stop("cancelled", f"its parent {self.agent.name!r} ended")
            self.recording = asyncio.create_task(self._record(self.verdict))
            if await _first([self.recording], RECORDING_PATIENCE):
                completion = self.recording.result()
            else:
                completion = self.agent.completion or self._unrecorded(self.verdict, "no answer")
                self._end_with(completion)
            if lingers and completion.status != "cancelled" and not await _first(endings, GRACE):
                self._log.note(f"still running {GRACE:g} s after it completed; ending it")
        finally:
            await cancel_and_wait(working)
            await asyncio.gather(*self._children, return_exceptions=True)
            await self.assignment.close()
        return completion

    async def _work(self, team_registered: asyncio.Task[None]) -> Verdict:
        if self._stopped.done():
            return self._stopped.result()
        try:
            team_registered.result()
            await self.assignment.prepare_files()
            self.work = (await self._around.work_class(self.spec))(self.assignment)
            return await self.work.run(self._token)
        except SetupFailed as error:
            return Verdict("failure", str(error))
        except BudgetExhausted as error:
            return self._failure(str(error))
        except Exception as error:
            if not isinstance(error, OSError | SandboxError | SandbankError | SupervisorError):
                logger.exception("Running agent %r failed unexpectedly", self.agent.name)
            return self._failure(f"could not be run: {error}")

    def _failure(self, cause: str) -> Verdict:
        return self.work.failure(cause) if self.work else Verdict("failure", cause)

    def _verdict(self, working: asyncio.Task[Verdict]) -> Verdict:
        if working.done():
            return working.result()
        if self._stopped.done():
            return self._stopped.result()
        if self._completed.done():
            return Verdict("failure", "it completed, but its result could not be read")
        return self._failure(f"timed out after {self.spec.timeout:g} s and was killed")

    async def _record(self, verdict: Verdict) -> Completion:
        name = self.agent.name
        try:
            completion = await self._around.link.complete(name, *verdict)
        except SandbankError as error:
            completion = self._unrecorded(verdict, error)
        completion = self._around.redactor.redact_completion(completion)
        if completion.status != "success" and completion.summary == verdict.summary:
            self._log.note(verdict.summary.partition("\n")[0])
        # Listeners see an agent's last message before its end.
        await self._around.deliver_mail()
        self._end_with(completion)
        if completion.status != "success" and not self.agent.depth:
            await self._around.announce_failure(self, completion)
        return completion

    def _end_with(self, completion: Completion) -> None:
        self.agent.completion = completion
        self.assignment.set_state("completed")

    def _unrecorded(self, verdict: Verdict, why: object) -> Completion:
        name = self.agent.name
        logger.warning("The relay has not recorded the result of agent %r: %s", name, why)
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        return Completion(name, verdict.status, verdict.summary, None, now)

    def _bounded(self, verdict: Verdict) -> Verdict:
        if len(verdict.summary) <= MAX_SUMMARY:
            return verdict
        whole = self.assignment.folder / "summary.txt"
        try:
            whole.write_text(verdict.summary, encoding="utf-8", errors="replace")
            note = f"all of it is in {whole}"
        except OSError as error:
            note = f"the rest could not be stored: {error}"
        return verdict._replace(summary=f"{verdict.summary[:MAX_SUMMARY]}… ({note})")


async def _first(futures: list[asyncio.Future[Any]], timeout: float | None) -> bool:
    """Whether one of them was done in time. None is cancelled."""
    done, _ = await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)
