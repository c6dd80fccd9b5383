"""What `sandbank run` shows while the agents work."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rich.console import Console
from rich.text import Text

from .. import Activity, Agent, Session
from ..events import PrepareEnded, PrepareStarted
from ..runs import Run
from ..waiting import cancel_and_wait
from .display import Display, Row, as_tree, styled
from .terminal import escaped
from .watch.access import live_access
from .watch.roster import Member, follow


def state_of(agent: Agent) -> Text:
    """Returns the agent's state, or its status if it has ended."""
    if agent.completion:
        return styled(agent.completion.status, has_ended=True)
    return styled(agent.state, has_ended=False)


def announce(session: Session, console: Console) -> None:
    for name, reason in session.passed_over.items():
        console.print(Text(f"Not using {name}: {escaped(reason)}", "yellow"))
    style = "bold yellow" if session.provider == "local" else ""
    console.print(Text(f"Provider: {session.provider} ({session.isolation})", style))
    session.on_sandbox_state(lambda agent: _announce_provider(agent, session, console))
    session.on_activity(lambda activity: _announce_preparing(activity, console))
    console.print(Text(f"Run {session.id}"))
    console.print(Text(f"Console: {_way_to_console(session)}"))


def _announce_preparing(activity: Activity, console: Console) -> None:
    if activity.agent != "orchestrator":
        return
    data = activity.data
    if activity.type == PrepareStarted.type:
        console.print(Text(escaped(f"Preparing. Its output is in {data['log']}")))
    elif activity.type == PrepareEnded.type:
        when = " in an earlier run" if data["cached"] else ""
        console.print(Text(escaped(f"Prepared{when}: {', '.join(data['paths']) or 'no files'}")))


def _announce_provider(agent: Agent, session: Session, console: Console) -> None:
    """Says so if an agent runs on a provider other than the session's."""
    if (agent.state, agent.attempt) == ("running", 1) and agent.provider != session.provider:
        reasons = "".join(f"; not {name}: {why}" for name, why in agent.passed_over.items())
        style = "bold yellow" if agent.provider == "local" else ""
        console.print(Text(escaped(f"{agent.name} runs on {agent.provider}{reasons}"), style))


def _way_to_console(session: Session) -> str:
    """Leaves the token out if the output may end up in a log. CI can have a terminal too."""
    command = f"sandbank console {session.id}"
    if not (access := live_access(Run.at(session.folder))):
        return command
    if sys.stderr.isatty() and not os.environ.get("CI"):
        return access.console_url(session.id, with_token=True)
    return f"{access.console_url(session.id, with_token=False)} (`{command}` adds the token)"


@asynccontextmanager
async def showing(session: Session, display: Display) -> AsyncIterator[None]:
    """Shows a live table in a terminal. Other outputs get a line for each change of state."""
    if not display.console.is_interactive:
        # The listener is never removed, because some agents end only as the session closes.
        session.on_sandbox_state(lambda agent: display.print_state(agent.name, state_of(agent)))
        yield
        return
    members: dict[str, Member] = {}

    def rows() -> list[Row]:
        return [_row(agent, members.get(agent.name)) for _, agent in as_tree(session.agents)]

    jobs = [asyncio.create_task(display.keep_drawing(rows))]
    if access := live_access(Run.at(session.folder)):
        jobs.append(asyncio.create_task(follow(access, session.id, members)))
    try:
        yield
    finally:
        await cancel_and_wait(*jobs)


def _row(agent: Agent, member: Member | None) -> Row:
    """Combines the session's view of the agent with what the relay says that it is doing."""
    state = state_of(agent)
    if agent.state == "running" and member and member.condition:
        state = styled(member.condition, has_ended=False)
    counts = {"Restarts": agent.attempt - 1, "Sent": agent.sent, "Received": agent.received}
    doing = member.detail if member and agent.state == "running" else ""
    return Row(agent.name, agent.depth, state, bool(agent.completion), counts, agent.usage, doing)
