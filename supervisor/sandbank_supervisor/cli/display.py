"""The live view of a team in a terminal, which `sandbank run` and `sandbank attach` share."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeVar

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from ..specs.budget import Usage
from .terminal import escaped

_REFRESH_SECONDS = 0.2
_LINES_AROUND_ROWS = 4
_STYLES = {
    "success": "green",
    "cancelled": "yellow",
    "restarting": "yellow",
    "running": "cyan",
    "deadlocked": "red",
    "stalled": "red",
}


class Row(NamedTuple):
    name: str
    depth: int
    state: Text
    has_ended: bool
    counts: Mapping[str, int]
    """Numbers to show, by the title of their column."""
    usage: Usage
    doing: str


class _HasParent(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def parent(self) -> str | None: ...


AnyAgent = TypeVar("AnyAgent", bound=_HasParent)


def as_tree(agents: Collection[AnyAgent]) -> Iterator[tuple[int, AnyAgent]]:
    """Yields each agent with its depth, followed by its descendants."""
    unlisted = {agent.name for agent in agents}
    children = defaultdict[str | None, list[AnyAgent]](list)
    for agent in agents:
        children[agent.parent if agent.parent in unlisted else None].append(agent)
    # Names can be reused, so parents can form a circle that no root leads to.
    stack = [(0, agent) for agent in reversed([*children[None], *agents])]
    while stack:
        depth, agent = stack.pop()
        if agent.name in unlisted:
            unlisted.remove(agent.name)
            yield depth, agent
            stack += [(depth + 1, child) for child in reversed(children[agent.name])]


def styled(state: str, *, has_ended: bool) -> Text:
    return Text(escaped(state), _STYLES.get(state, "red" if has_ended else "dim"))


def cost_of(usage: Usage) -> str:
    if usage.cost is None:
        return "price unknown" if usage.tokens else ""
    return f"${usage.cost:,.{2 if usage.cost >= 1 else 4}f}"


class Display:
    def __init__(self, console: Console) -> None:
        self.console = console
        self.started = time.time()
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._held_back: list[Text] | None = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops drawing and printing, so that the user can be asked a question."""
        lines: list[Text] = []
        self._held_back = lines
        self._live.stop()
        # If the old `Live` were restarted, it would erase lines that now hold the user's answer.
        self._live = Live(console=self.console, auto_refresh=False, transient=True)
        try:
            yield
        finally:
            self._held_back = None
            for line in lines:
                self.console.print(line)

    def print_state(self, name: str, state: Text) -> None:
        line = Text(f"{time.time() - self.started:6.1f}s  {escaped(name)}: ") + state
        if self._held_back is None:
            self.console.print(line)
        else:
            self._held_back.append(line)

    async def keep_printing(self, rows: Callable[[], Sequence[Row]]) -> None:
        """Prints a line for each change of state. Use this if the output is not a terminal."""
        shown: dict[str, Text] = {}
        while True:
            for row in rows():
                if shown.get(row.name) != row.state:
                    self.print_state(row.name, row.state)
                shown[row.name] = row.state
            await asyncio.sleep(_REFRESH_SECONDS)

    async def keep_drawing(self, rows: Callable[[], Sequence[Row]]) -> None:
        """Redraws the table. Rich's own thread is not used, because the event loop changes rows."""
        try:
            while True:
                if self._held_back is None:
                    if not self._live.is_started:
                        self._live.start()
                        self.console.show_cursor()  # SIGKILL would leave the cursor hidden.
                    most = max(1, self.console.height - _LINES_AROUND_ROWS)
                    table = _table(rows(), most, time.time() - self.started)
                    self._live.update(table, refresh=True)
                await asyncio.sleep(_REFRESH_SECONDS)
        finally:
            self._live.stop()


def _table(rows: Sequence[Row], most: int, seconds: float) -> Table:
    caption = f"{sum(row.has_ended for row in rows)} of {len(rows)} ended, {seconds:.0f} s"
    numbers = list(rows[0].counts) if rows else []
    has_spent = any(row.usage.tokens for row in rows)
    if len(rows) > most:
        caption += f", {len(rows) - most} not shown"
        rows = sorted(rows, key=lambda row: row.has_ended)[:most]
    table = Table(
        Column("Agent", no_wrap=True, max_width=30),
        Column("State", no_wrap=True, width=10),
        *(Column(title, justify="right") for title in numbers + ["Tokens", "Cost"] * has_spent),
        Column("Doing", no_wrap=True, ratio=1),
        box=None,
        expand=True,
        pad_edge=False,
        caption=Text(caption, "dim"),
        caption_justify="left",
    )
    for row in rows:
        counts = (f"{count:,}" for count in row.counts.values())
        spent = (f"{row.usage.tokens:,}", cost_of(row.usage)) if has_spent else ()
        name = Text("  " * row.depth + escaped(row.name))
        table.add_row(name, row.state, *counts, *spent, Text(escaped(row.doing), "dim"))
    return table
