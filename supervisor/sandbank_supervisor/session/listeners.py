"""The user's callbacks. One that raises is logged, and disturbs neither others nor the session."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Listener = Callable[[T], object]
Cancel = Callable[[], None]

MAX_RUNNING = 1000
"""Async callbacks in progress at which the session stops taking mail and context changes."""
CLOSING_GRACE = 5.0
"""Seconds that callbacks in progress get when the session closes."""

logger = logging.getLogger("sandbank.supervisor")


class Callbacks:
    """Calls plain functions at once, and async ones as tasks, which may thus wait for agents."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    @property
    def busy(self) -> bool:
        return len(self._running) >= MAX_RUNNING

    @property
    def any_running(self) -> bool:
        return bool(self._running)

    def call(
        self,
        listeners: Iterable[Listener[T]],
        value: T,
        afterwards: Callable[[], Awaitable[None]] | None = None,
    ) -> bool:
        """Returns whether some are still running. If so, `afterwards` follows the last of them."""
        running = []
        for listener in listeners:
            try:
                if inspect.isawaitable(outcome := listener(value)):
                    running.append(asyncio.create_task(self._finish(listener, outcome)))
            except Exception:
                logger.exception("The listener %r failed", listener)

        async def finish_all() -> None:
            await asyncio.gather(*running)
            if afterwards:
                await afterwards()

        if running:
            self._running.add(task := asyncio.create_task(finish_all()))
            task.add_done_callback(self._running.discard)
        return bool(running)

    async def room(self) -> None:
        while self.busy:
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)

    async def close(self) -> None:
        """Does not wait for those it cancels: one of them may be what is closing the session."""
        if self._running:
            await asyncio.wait(self._running, timeout=CLOSING_GRACE)
        for task in self._running:
            task.cancel()

    @staticmethod
    async def _finish(listener: object, outcome: Awaitable[Any]) -> None:
        try:
            await outcome
        except Exception:
            logger.exception("The listener %r failed", listener)


class Listeners(Generic[T]):
    """Those who listen to one kind of thing, in the order in which they came."""

    def __init__(self, callbacks: Callbacks) -> None:
        self._callbacks = callbacks
        self._listeners: dict[object, Listener[T]] = {}

    def __bool__(self) -> bool:
        return bool(self._listeners)

    def add(self, listener: Listener[T]) -> Cancel:
        key = object()
        self._listeners[key] = listener

        def cancel() -> None:
            self._listeners.pop(key, None)

        return cancel

    def tell(self, value: T, afterwards: Callable[[], Awaitable[None]] | None = None) -> bool:
        return self._callbacks.call(list(self._listeners.values()), value, afterwards)
