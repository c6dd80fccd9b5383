"""The work of `sandbank attach`: follows a run that another process supervises."""

import asyncio
import os
import sys
import time
from contextlib import suppress

from rich.console import Console

from sandbank_agent import SandbankError, connect

from ...policy.terminal import answer_at_terminal
from ...runs import Run, known_record
from ...waiting import cancel_and_wait
from ..display import Display, Row, as_tree, styled
from ..report import StoredReport
from ..terminal import complain, escaped, how_to_resume
from .access import Access
from .places import while_live
from .roster import Member, follow

_POLL_SECONDS = 0.2
_SECONDS_TO_REPORT = 60


def follow_to_the_end(run: Run, as_json: bool) -> int:
    """Returns the run's exit status."""
    try:
        if access := while_live(run):
            asyncio.run(_watch(run, access))
    except KeyboardInterrupt:
        complain(f"The run continues. To end it: sandbank cancel {run.id}")
        raise
    if run.state == "unstarted":
        complain(f"Run {run.id} ended before it started any agent, so it has no summary.")
        return 1
    if not (report := _report_of(run)):
        complain(f"Run {run.id} has left no summary. `sandbank agents {run.id}` shows its results.")
        if advice := how_to_resume(run.id, run.state):
            complain(advice)
        return int(run.state != "finished")
    for line in report.summary:
        for part in line.split("\n"):
            print(escaped(part), file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(report.results)
    return report.status


async def _watch(run: Run, access: Access) -> None:
    display = Display(Console(stderr=True, soft_wrap=True))
    display.started = run.started.timestamp()
    members: dict[str, Member] = {}

    def rows() -> list[Row]:
        return [_row(*each) for each in as_tree(members.values())]

    show = display.keep_drawing if display.console.is_interactive else display.keep_printing
    jobs = (follow(access, run.id, members), show(rows), _answer(run, access, display))
    running = [asyncio.create_task(job) for job in jobs]
    try:
        while run.live:
            await asyncio.sleep(_POLL_SECONDS)
    finally:
        await cancel_and_wait(*running)


async def _answer(run: Run, access: Access, display: Display) -> None:
    with suppress(SandbankError):
        async with connect(
            access.url, session_id=run.id, name="orchestrator", token=access.token, transport="http"
        ) as client:
            await answer_at_terminal(client, pause=display.paused)


def _row(depth: int, member: Member) -> Row:
    has_ended = member.state == "completed"
    state = styled(member.shown_state, has_ended=has_ended)
    doing = "" if has_ended else member.detail
    return Row(member.name, depth, state, has_ended, {"Inbox": member.pending}, member.usage, doing)


def _report_of(run: Run) -> StoredReport | None:
    """Waits for the report, which `sandbank run` writes just after its session has closed."""
    record, deadline = known_record(run), time.monotonic() + _SECONDS_TO_REPORT
    pid = record.get("pid")
    while True:
        may_come = "teamFile" in record and run.was_closed and _is_alive(pid)
        report = StoredReport.load(run.folder, pid)
        if report or not may_come or time.monotonic() > deadline:
            return report
        time.sleep(_POLL_SECONDS)


def _is_alive(pid: object) -> bool:
    try:
        os.kill(int(str(pid)), 0)
    except (OSError, ValueError):
        return False
    return True
