"""Whether an agent works or waits. Only a sub-agent that works counts towards `max_concurrent`."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Literal

PATIENCE = 1.0
"""Seconds of waiting for which it keeps its place, since most waits are over by then."""


class Place:
    def __init__(self) -> None:
        self.turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done while it need not queue."""
        self.turn.set_result(None)
        self.knows_every_wait = False
        """Whether all of them pass through `waiting`. Of the others, the relay tells."""
        self.waits_at_the_relay = False
        self._waits: list[str | None] = []
        self._waits_changed = 0.0
        self._finite_calls = 0
        self._is_aside = False
        self._fill: Callable[[], None] | None = None

    @property
    def is_waiting(self) -> bool:
        return bool(self._waits)

    @property
    def wants(self) -> list[str]:
        """Whether it waits for `mail` or a `job`. The relay sees its other waits."""
        return sorted({wanted for wanted in self._waits if wanted})

    @property
    def state(self) -> Literal["working", "waiting", "idle"]:
        """It is idle if it does nothing but wait without a time limit.

        A new wait does not count yet, because a question in the inbox may still interrupt it.
        """
        if not self._waits or time.monotonic() - self._waits_changed < 1.5 * PATIENCE:
            return "working"
        return "waiting" if self._finite_calls else "idle"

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

    @contextlib.contextmanager
    def finite_call(self) -> Iterator[None]:
        """Marks a tool call that ends by itself: it does work, or waits with a time limit."""
        self._finite_calls += 1
        try:
            yield
        finally:
            self._finite_calls -= 1

    @contextlib.asynccontextmanager
    async def waiting(self, wanted: str | None = None) -> AsyncIterator[None]:
        """If it gave up its place meanwhile, the last wait to end queues for one."""
        self._waits.append(wanted)
        self._waits_changed = time.monotonic()
        patience = asyncio.get_running_loop().call_later(PATIENCE, self.step_aside)
        try:
            yield
        finally:
            patience.cancel()
            self._waits.remove(wanted)
            self._waits_changed = time.monotonic()
            if self._fill and self._is_aside and not self.is_waiting:
                self._is_aside = False
                self.queue(self._fill)
        await asyncio.shield(self.turn)
