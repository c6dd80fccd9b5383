"""What `sandbank run` shows while the agents work."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from .. import Agent, Session
from .terminal import harmless

_REFRESH_SECONDS = 0.2
_LINES_AROUND_ROWS = 4
_STYLES = {"success": "green", "cancelled": "yellow", "restarting": "yellow", "running": "cyan"}


def state_of(agent: Agent) -> Text:
    """The agent's state, or once it has ended, its status."""
    word = agent.completion.status if agent.completion else agent.state
    return Text(harmless(word), _STYLES.get(word, "red" if agent.completion else "dim"))


def announce(session: Session, console: Console) -> None:
    for name, reason in session.passed_over.items():
        console.print(Text(f"Not using {name}: {harmless(reason)}", "yellow"))
    style = "bold yellow" if session.provider == "local" else ""
    console.print(Text(f"Provider: {session.provider} ({session.isolation})", style))
    console.print(Text(f"Run {session.id}"))


@asynccontextmanager
async def showing_progress(session: Session, console: Console) -> AsyncIterator[None]:
    """A live table in a terminal, and elsewhere a line for each change of state."""
    started = time.monotonic()

    def print_line(agent: Agent) -> None:
        prefix = f"{time.monotonic() - started:6.1f}s  {harmless(agent.name)}: "
        console.print(Text(prefix) + state_of(agent))

    # Drawn from the event loop and not from rich's thread, since the loop changes the agents.
    async def keep_drawing() -> None:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            console.show_cursor()  # A hidden one would stay hidden after SIGKILL.
            while True:
                rows = max(1, console.height - _LINES_AROUND_ROWS)
                live.update(_table(session.agents, rows, time.monotonic() - started), refresh=True)
                await asyncio.sleep(_REFRESH_SECONDS)

    if console.is_interactive:
        drawing = asyncio.create_task(keep_drawing())
        try:
            yield
        finally:
            drawing.cancel()
    else:
        session.on_sandbox_state(print_line)  # It stays, for those that end as the session closes.
        yield


def _table(agents: Sequence[Agent], rows: int, seconds: float) -> Table:
    ended = sum(agent.completion is not None for agent in agents)
    caption = f"{ended} of {len(agents)} ended, {seconds:.0f} s"
    if len(agents) > rows:
        caption += f", {len(agents) - rows} not shown"
        agents = sorted(agents, key=lambda agent: agent.completion is not None)[:rows]
    table = Table(
        Column("Agent", no_wrap=True, max_width=30),
        Column("State", no_wrap=True, width=10),
        *(Column(title, justify="right") for title in ("Restarts", "Sent", "Received")),
        box=None,
        pad_edge=False,
        caption=Text(caption, "dim"),
        caption_justify="left",
    )
    for agent in agents:
        counts = (f"{count:,}" for count in (agent.attempt - 1, agent.sent, agent.received))
        table.add_row(Text(harmless(agent.name)), state_of(agent), *counts)
    return table
