"""The work of `sandbank run`: runs a team in one session, and reports how the run ended."""

import asyncio
import shlex
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console

from sandbank_agent import JobInfo, SandbankError

from .. import Activity, Agent, Session, SessionEnded, SupervisorError
from ..events import PrepareStarted
from ..policy import TerminalPerson
from ..runs import add_to_record
from ..sandboxes import SandboxError
from ..specs.team import Team
from . import report, report_work
from .detach import Background
from .display import Display
from .progress import announce, showing
from .streams import discard_output
from .terminal import complain

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_BEFORE_FORCE = 2


class TeamRun:
    def __init__(
        self,
        team: Team,
        file: Path,
        prompt: str | None,
        background: Background | None,
        options: Mapping[str, Any],
    ) -> None:
        """`options` are further keywords for `Session`, which raises ValueError for a bad one."""
        self._team, self._file, self._prompt, self._background = team, file, prompt, background
        is_terminal = False if background else None
        self._display = Display(Console(stderr=True, soft_wrap=True, force_terminal=is_terminal))
        options = {**team.session_options(file.parent), **options}
        if background:
            options["approvals"] = "wait"
        else:
            options["person"] = TerminalPerson(pause=self._display.paused, all_questions=True)
        self._session = Session(**options)
        self._job_ids: list[str] = []
        self._check_command = team.check
        self._check: Agent | None = None

    def run(self, as_json: bool) -> int:
        """Returns 0 if the jobs, the check and all agents but daemons succeeded, and else 1."""
        return asyncio.run(self._run_and_report(as_json))

    async def _run_and_report(self, as_json: bool) -> int:
        session = self._session
        work = asyncio.create_task(self._work())
        _cancel_on_signals(work)
        has_finished = False
        try:
            await work
            has_finished = True
        except asyncio.CancelledError:
            complain("Stopped by a signal. Agents that were still running are cancelled.")
        except (SupervisorError, SandboxError, SandbankError, OSError) as error:
            complain(f"The run failed: {error}")
        if not session.agents:
            return 1

        jobs = await _final_jobs(session)
        check = report.Check(self._check_command, self._check) if self._check_command else None
        awaited = [each.completion for each in session.agents if not (each.daemon or each.depth)]
        has_succeeded = (
            has_finished
            and report_work.is_whole(session)
            and (check is None or check.has_passed)
            and all(completion and completion.status == "success" for completion in awaited)
            and set(self._job_ids) <= {job.id for job in jobs if job.state == "success"}
        )
        lines = list(report.summary(session, jobs, check))
        results = report.as_json(session, jobs, self._file.parent, check)
        stored = report.StoredReport(
            int(not has_succeeded), [line.plain for line in lines], results
        )
        stored.save(session.folder)

        self._display.console.line()
        console = self._display.console if as_json else Console(soft_wrap=True)
        try:
            for line in lines:
                console.print(line)
            if as_json:
                print(results, flush=True)
        except OSError as error:
            discard_output()
            complain(f"Cannot print the results ({error}). Try `sandbank attach {session.id}`.")
            return 1
        return stored.status

    async def _work(self) -> None:
        """If this is cancelled, every agent gets a result, and the run can be resumed."""
        async with self._session as session:
            try:
                await self._begin(session)
                async with showing(session, self._display):
                    await self._run_team(session)
            except asyncio.CancelledError:
                await session.suspend()
                raise

    async def _begin(self, session: Session) -> None:
        how = {"teamFile": str(self._file), "prompt": self._prompt}
        await asyncio.to_thread(add_to_record, session.folder, **how)
        session.on_activity(self._leave_terminal_to_prepare)
        announce(session, self._display.console)
        self._display.started = time.time()

    def _leave_terminal_to_prepare(self, activity: Activity) -> None:
        """Installing dependencies can take minutes, so `--detach` does not wait for it."""
        if activity.type == PrepareStarted.type:
            self._leave_terminal()

    def _leave_terminal(self) -> None:
        if self._background:
            self._background.leave_terminal(self._session.id, self._session.folder)

    async def _run_team(self, session: Session) -> None:
        team = self._team
        for key, value in () if session.resumed else team.context.items():
            await session.context.set(key, value)
        self._job_ids = await session.add_jobs(team.jobs)
        await session.spawn_all(specs := team.specs(self._file.parent))
        self._leave_terminal()  # The user can now send messages to every agent.
        results = await session.wait_all()
        if not team.check and await asyncio.to_thread(report_work.changed_dependencies, session):
            # The agents' own checks ran with the old dependencies, so they must run again.
            checks = dict.fromkeys(spec.check for spec in specs if spec.check and not spec.daemon)
            self._check_command = " && ".join(f"sh -c {shlex.quote(line)}" for line in checks)
        if self._check_command:  # Daemons end first, so that the check sees their edits too.
            await asyncio.gather(*(each.cancel() for each in session.agents if each.daemon))
            has_failure = any(result.status != "success" for result in results)
            if has_failure and await asyncio.to_thread(report_work.changed_nothing, session):
                return  # The output of a check on unchanged files would only bury the failure.
            self._check = await session.check(self._check_command)


async def _final_jobs(session: Session) -> list[JobInfo]:
    try:
        return await session.list_jobs()
    except SessionEnded:
        complain("The job board could not be read from the relay, so no job counts as done.")
        return []


def _cancel_on_signals(work: asyncio.Task[None]) -> None:
    """Makes the first signal end the run in order, and a later signal end the process at once.

    A second signal within `_SECONDS_BEFORE_FORCE` is ignored, because `make` and `timeout` forward
    a signal that this process has already received.
    """
    loop = asyncio.get_running_loop()

    def stop() -> None:
        if not work.cancelling():
            work.cancel()
            for number in _STOP_SIGNALS:
                loop.call_later(_SECONDS_BEFORE_FORCE, signal.signal, number, signal.SIG_DFL)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop)
