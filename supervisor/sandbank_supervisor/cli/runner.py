"""Takes a team through one session, and reports however that ends."""

import asyncio
import signal
from pathlib import Path

from rich.console import Console

from sandbank_agent import JobInfo, SandbankError

from .. import Agent, Session, SessionEnded, SupervisorError
from ..policy import TerminalPerson
from ..runs import keep_team_file
from ..sandboxes import SandboxError
from ..specs.team import Team
from . import report, report_work
from .progress import Display, announce
from .streams import discard_output
from .terminal import complain, fail

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_BEFORE_FORCE = 2


def run_team(
    team: Team, file: Path, as_json: bool, relay: str | None, resume: str | None, prompt: str | None
) -> bool:
    """Whether the team file's agents succeeded, daemons aside, and all of its jobs."""
    display = Display(Console(stderr=True, soft_wrap=True))
    try:
        session = Session(
            **team.session_options(file.parent),
            relay=relay,
            resume=resume,
            person=TerminalPerson(pause=display.paused, all_questions=True),
        )
    except ValueError as error:
        fail(f"--relay: {error}", status=2)
    return asyncio.run(_run_and_report(session, team, file, prompt, as_json, display))


async def _run_and_report(
    session: Session, team: Team, file: Path, prompt: str | None, as_json: bool, display: Display
) -> bool:
    stderr = display.console
    seeded: set[str] = set()
    checks: list[Agent] = []
    work = asyncio.create_task(_work(session, team, file, prompt, display, seeded, checks))
    _cancel_on_signals(work)
    failed = False
    try:
        await work
    except asyncio.CancelledError:
        complain("Stopped by a signal. Agents that were still running are cancelled.")
    except (SupervisorError, SandboxError, SandbankError, OSError) as error:
        complain(f"The run failed: {error}")
        failed = True

    if not session.agents:
        return False
    jobs = await _final_jobs(session)
    check = report.Check(team.check, next(iter(checks), None)) if team.check else None
    stderr.line()
    console = stderr if as_json else Console(soft_wrap=True)
    try:
        for line in report.summary(session, jobs, check):
            console.print(line)
        if as_json:
            print(report.as_json(session, jobs, file.parent, check), flush=True)
    except OSError as error:
        discard_output()
        complain(f"Cannot print the results ({error}). `sandbank agents {session.id}` has them.")
        failed = True
    awaited = [agent.completion for agent in session.agents if not (agent.daemon or agent.depth)]
    return (
        not failed
        and report_work.is_whole(session)
        and (check is None or check.has_passed)
        and all(completion and completion.status == "success" for completion in awaited)
        and seeded <= {job.id for job in jobs if job.state == "success"}
    )


async def _final_jobs(session: Session) -> list[JobInfo]:
    try:
        return await session.list_jobs()
    except SessionEnded:
        complain("The job board could not be read from the relay, so no job counts as done.")
        return []


async def _work(
    session: Session,
    team: Team,
    file: Path,
    prompt: str | None,
    display: Display,
    seeded: set[str],
    checks: list[Agent],
) -> None:
    """Cancelling this closes the session, which gives every agent a result."""
    async with session:
        await asyncio.to_thread(keep_team_file, session.folder, file, prompt)
        announce(session, display.console)
        async with display.showing(session):
            for key, value in () if session.resumed else team.context.items():
                await session.context.set(key, value)
            seeded.update(await session.add_jobs(team.jobs))
            await session.spawn_all(team.specs(file.parent))
            await session.wait_all()
            if team.check:  # Daemons end first, so that the check sees their edits too.
                await asyncio.gather(*(each.cancel() for each in session.agents if each.daemon))
                checks.append(await session.check(team.check))


def _cancel_on_signals(work: asyncio.Task[None]) -> None:
    """The first signal ends the run in order. A later one ends this process at once, and the
    sandboxes with it. One that follows closely is an echo: `make` and `timeout` pass signals on.
    """
    loop = asyncio.get_running_loop()

    def stop() -> None:
        if not work.cancelling():
            work.cancel()
            for number in _STOP_SIGNALS:
                loop.call_later(_SECONDS_BEFORE_FORCE, signal.signal, number, signal.SIG_DFL)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop)
