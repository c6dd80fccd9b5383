"""What `sandbank run` shows while the agents work."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager

from rich.console import Console
from rich.text import Text

from .. import Activity, Agent, Session
from ..events import PrepareEnded, PrepareStarted
from ..runs import list_runs
from ..waiting import cancel_and_wait
from .display import Display, Row, styled
from .terminal import escaped
from .watch.access import Access, live_access
from .watch.console import console_address
from .watch.team import Member, follow


def state_of(agent: Agent) -> Text:
    """The agent's state, or once it has ended, its status."""
    if agent.completion:
        return styled(agent.completion.status, has_ended=True)
    return styled(agent.state, has_ended=False)


def as_tree(agents: Sequence[Agent]) -> Iterator[Agent]:
    """Each agent, followed by its descendants."""
    children: dict[str | None, list[Agent]] = {}
    for agent in reversed(agents):
        children.setdefault(agent.parent, []).append(agent)
    stack = children.get(None, [])
    while stack:
        yield (agent := stack.pop())
        stack += children.get(agent.name, [])


def announce(session: Session, console: Console) -> None:
    for name, reason in session.passed_over.items():
        console.print(Text(f"Not using {name}: {escaped(reason)}", "yellow"))
    style = "bold yellow" if session.provider == "local" else ""
    console.print(Text(f"Provider: {session.provider} ({session.isolation})", style))
    session.on_sandbox_state(lambda agent: _announce_place(agent, session, console))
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


def _announce_place(agent: Agent, session: Session, console: Console) -> None:
    if (agent.state, agent.attempt) == ("running", 1) and agent.provider != session.provider:
        reasons = "".join(f"; not {name}: {why}" for name, why in agent.passed_over.items())
        style = "bold yellow" if agent.provider == "local" else ""
        console.print(Text(escaped(f"{agent.name} runs on {agent.provider}{reasons}"), style))


def _way_to_console(session: Session) -> str:
    """A log gets the address without its token. CI may have a terminal too."""
    command = f"sandbank console {session.id}"
    if not (access := _access_to(session)):
        return command
    if sys.stderr.isatty() and not os.environ.get("CI"):
        return console_address(access.url, session.id, access.token)
    return f"{console_address(access.url, session.id, None)} (`{command}` adds the token)"


def _access_to(session: Session) -> Access | None:
    return next((live_access(run) for run in list_runs() if run.id == session.id), None)


@asynccontextmanager
async def showing(session: Session, display: Display) -> AsyncIterator[None]:
    """A live table in a terminal, and elsewhere a line for each change of state."""
    if not display.console.is_interactive:
        # The listener stays, for the agents that end as the session closes.
        session.on_sandbox_state(lambda agent: display.print_state(agent.name, state_of(agent)))
        yield
        return
    members: dict[str, Member] = {}

    def rows() -> list[Row]:
        return [_row(agent, members.get(agent.name)) for agent in as_tree(session.agents)]

    jobs = [asyncio.create_task(display.keep_drawing(rows))]
    if access := _access_to(session):
        jobs.append(asyncio.create_task(follow(access, session.id, members)))
    try:
        yield
    finally:
        await cancel_and_wait(*jobs)


def _row(agent: Agent, member: Member | None) -> Row:
    """The session knows the agent's life, and the relay what it does and waits for."""
    state = state_of(agent)
    if agent.state == "running" and member and member.condition:
        state = styled(member.condition, has_ended=False)
    counts = {"Restarts": agent.attempt - 1, "Sent": agent.sent, "Received": agent.received}
    doing = member.detail if member and agent.state == "running" else ""
    return Row(agent.name, agent.depth, state, bool(agent.completion), counts, agent.usage, doing)
