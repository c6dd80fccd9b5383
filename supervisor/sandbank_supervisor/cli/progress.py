"""What `sandbank run` shows while the agents work."""

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from .. import Activity, Agent, Session, Usage
from ..events import PrepareEnded, PrepareStarted
from ..runs import list_runs
from .terminal import harmless
from .watch.access import live_access
from .watch.console import console_address

_REFRESH_SECONDS = 0.2
_LINES_AROUND_ROWS = 4
_STYLES = {"success": "green", "cancelled": "yellow", "restarting": "yellow", "running": "cyan"}


def state_of(agent: Agent) -> Text:
    """The agent's state, or once it has ended, its status."""
    word = agent.completion.status if agent.completion else agent.state
    return Text(harmless(word), _STYLES.get(word, "red" if agent.completion else "dim"))


def as_tree(agents: Sequence[Agent]) -> Iterator[Agent]:
    """Each agent, followed by its descendants."""
    children: dict[str | None, list[Agent]] = {}
    for agent in reversed(agents):
        children.setdefault(agent.parent, []).append(agent)
    stack = children.get(None, [])
    while stack:
        yield (agent := stack.pop())
        stack += children.get(agent.name, [])


def cost_of(usage: Usage) -> str:
    if usage.cost is None:
        return "price unknown" if usage.tokens else ""
    return f"${usage.cost:,.{2 if usage.cost >= 1 else 4}f}"


def announce(session: Session, console: Console) -> None:
    for name, reason in session.passed_over.items():
        console.print(Text(f"Not using {name}: {harmless(reason)}", "yellow"))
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
        console.print(Text(harmless(f"Preparing. Its output is in {data['log']}")))
    elif activity.type == PrepareEnded.type:
        when = " in an earlier run" if data["cached"] else ""
        console.print(Text(harmless(f"Prepared{when}: {', '.join(data['paths']) or 'no files'}")))


def _announce_place(agent: Agent, session: Session, console: Console) -> None:
    if (agent.state, agent.attempt) == ("running", 1) and agent.provider != session.provider:
        reasons = "".join(f"; not {name}: {why}" for name, why in agent.passed_over.items())
        style = "bold yellow" if agent.provider == "local" else ""
        console.print(Text(harmless(f"{agent.name} runs on {agent.provider}{reasons}"), style))


def _way_to_console(session: Session) -> str:
    """A log gets the address without its token. CI may have a terminal too."""
    command = f"sandbank console {session.id}"
    for run in list_runs():
        if run.id == session.id and (access := live_access(run)):
            if sys.stderr.isatty() and not os.environ.get("CI"):
                return console_address(access.url, run.id, access.token)
            return f"{console_address(access.url, run.id, None)} (`{command}` adds the token)"
    return command


class Display:
    """A live table in a terminal, and elsewhere a line for each change of state."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._started = time.monotonic()
        self._held_back: list[Text] | None = None

    @asynccontextmanager
    async def showing(self, session: Session) -> AsyncIterator[None]:
        self._started = time.monotonic()
        if not self.console.is_interactive:
            session.on_sandbox_state(self._print_line)  # It stays, for those that end at closing.
            yield
            return
        drawing = asyncio.create_task(self._keep_drawing(session))
        try:
            yield
        finally:
            drawing.cancel()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the terminal to a question."""
        lines: list[Text] = []
        self._held_back = lines
        self._live.stop()
        # A restarted one would first erase as many lines as it had drawn, the answer among them.
        self._live = Live(console=self.console, auto_refresh=False, transient=True)
        try:
            yield
        finally:
            self._held_back = None
            for line in lines:
                self.console.print(line)

    def _print_line(self, agent: Agent) -> None:
        prefix = f"{time.monotonic() - self._started:6.1f}s  {harmless(agent.name)}: "
        line = Text(prefix) + state_of(agent)
        if self._held_back is None:
            self.console.print(line)
        else:
            self._held_back.append(line)

    async def _keep_drawing(self, session: Session) -> None:
        """From the event loop and not from rich's thread, since the loop changes the agents."""
        try:
            while True:
                if self._held_back is None:
                    if not self._live.is_started:
                        self._live.start()
                        self.console.show_cursor()  # A hidden one would stay so after SIGKILL.
                    rows = max(1, self.console.height - _LINES_AROUND_ROWS)
                    agents, seconds = (
                        list(as_tree(session.agents)),
                        time.monotonic() - self._started,
                    )
                    self._live.update(_table(agents, rows, seconds), refresh=True)
                await asyncio.sleep(_REFRESH_SECONDS)
        finally:
            self._live.stop()


def _table(agents: Sequence[Agent], rows: int, seconds: float) -> Table:
    ended = sum(agent.completion is not None for agent in agents)
    caption = f"{ended} of {len(agents)} ended, {seconds:.0f} s"
    spending = ("Tokens", "Cost") if any(agent.usage.tokens for agent in agents) else ()
    if len(agents) > rows:
        caption += f", {len(agents) - rows} not shown"
        agents = sorted(agents, key=lambda agent: agent.completion is not None)[:rows]
    table = Table(
        Column("Agent", no_wrap=True, max_width=30),
        Column("State", no_wrap=True, width=10),
        *(Column(title, justify="right") for title in ("Restarts", "Sent", "Received", *spending)),
        box=None,
        pad_edge=False,
        caption=Text(caption, "dim"),
        caption_justify="left",
    )
    for agent in agents:
        counts = (f"{count:,}" for count in (agent.attempt - 1, agent.sent, agent.received))
        spent = (f"{agent.usage.tokens:,}", cost_of(agent.usage)) if spending else ()
        name = Text("  " * agent.depth + harmless(agent.name))
        table.add_row(name, state_of(agent), *counts, *spent)
    return table
