"""Whether an agent works or waits. Only a sub-agent that works counts towards `max_concurrent`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

PATIENCE = 1.0
"""Seconds of waiting for which it keeps its place, since most waits are over by then."""


class Wait(NamedTuple):
    """For an `answer`, a `lock`, a `completion` or a `task`. `name` is a type, or a path."""

    waiter: str
    kind: str
    agent: str
    name: str | None = None


class Place:
    def __init__(self) -> None:
        self.turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done while it need not queue."""
        self.turn.set_result(None)
        self.knows_every_wait = False
        """Whether all of them pass through `waiting`. Of the others, the relay tells."""
        self.waits_at_the_relay = False
        self._waits = 0
        self._is_aside = False
        self._fill: Callable[[], None] | None = None

    @property
    def is_waiting(self) -> bool:
        return self._waits > 0

    @property
    def is_taken(self) -> bool:
        return self.turn.done() and not (self._is_aside or self.waits_at_the_relay)

    def queue(self, fill: Callable[[], None]) -> None:
        """`fill` hands out the turns, now and whenever there may be room."""
        self._fill = fill
        if self.turn.done():
            self.turn = asyncio.get_running_loop().create_future()
        fill()

    def leave(self) -> None:
        """It has ended, so nothing is held back for it any more."""
        self._fill = None
        if not self.turn.done():
            self.turn.set_result(None)

    def step_aside(self) -> None:
        """Make room for another, if it is waiting."""
        if self._fill and self.is_waiting:
            self._is_aside = True
            self._fill()

    @contextlib.asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """If it gave up its place meanwhile, the last wait to end queues for one."""
        self._waits += 1
        patience = asyncio.get_running_loop().call_later(PATIENCE, self.step_aside)
        try:
            yield
        finally:
            patience.cancel()
            self._waits -= 1
            if self._fill and self._is_aside and not self.is_waiting:
                self._is_aside = False
                self.queue(self._fill)
        await asyncio.shield(self.turn)
