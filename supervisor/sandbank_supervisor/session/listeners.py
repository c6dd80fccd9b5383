"""The user's callbacks. One that raises is logged, and disturbs neither others nor the session."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

from sandbank_agent import AsyncClient, Change, Message, SandbankError
from sandbank_agent.wire import PERSON_REQUESTS, REQUESTS

from ..waiting import cancel_and_wait, keep_running

T = TypeVar("T")
Listener = Callable[[T], object]
Cancel = Callable[[], None]
Afterwards = Callable[[], Awaitable[None]]

MAX_RUNNING = 1000
"""Values with async listeners in progress, at which the session stops taking mail and changes."""
CLOSING_GRACE = 5.0
"""Seconds that listeners in progress get when the session closes."""
BATCH = 100
MAX_BATCHES = 120
"""More than an inbox holds, so that a delivery ends even while an agent keeps sending."""

logger = logging.getLogger("sandbank.supervisor")


class Callbacks:
    """Calls plain functions at once. Async ones run as tasks, so they may wait for agents."""

    def __init__(self) -> None:
        self.running: set[asyncio.Task[None]] = set()

    @property
    def is_full(self) -> bool:
        return len(self.running) >= MAX_RUNNING

    def call(
        self, listeners: Iterable[Listener[T]], value: T, afterwards: Afterwards | None = None
    ) -> bool:
        """Returns whether some are still running. If so, `afterwards` follows the last of them."""
        running = []
        for listener in listeners:
            try:
                if inspect.isawaitable(outcome := listener(value)):
                    running.append(asyncio.create_task(_finish(listener, outcome)))
            except Exception:
                logger.exception("The listener %r failed", listener)

        async def finish_all() -> None:
            await asyncio.gather(*running)
            if afterwards:
                await afterwards()

        if running:
            self.running.add(task := asyncio.create_task(finish_all()))
            task.add_done_callback(self.running.discard)
        return bool(running)

    async def wait_for_room(self) -> None:
        while self.is_full:
            await asyncio.wait(self.running, return_when=asyncio.FIRST_COMPLETED)

    async def close(self) -> None:
        """Does not wait for those it cancels, because one of them may be closing the session."""
        if self.running:
            await asyncio.wait(self.running, timeout=CLOSING_GRACE)
        for task in self.running:
            task.cancel()


async def _finish(listener: object, outcome: Awaitable[Any]) -> None:
    try:
        await outcome
    except Exception:
        logger.exception("The listener %r failed", listener)


class Listeners(Generic[T]):
    """The listeners for one kind of value, in the order in which they were added."""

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

    def tell(self, value: T, afterwards: Afterwards | None = None) -> bool:
        """As `Callbacks.call`."""
        return self._callbacks.call(list(self._listeners.values()), value, afterwards)


class Mail:
    """Hands the orchestrator's mail to its listeners, and acknowledges it when they have ended.

    While nobody listens, mail stays in the inbox. Requests to the supervisor reach no listener.
    """

    def __init__(self, client: Callable[[], AsyncClient], callbacks: Callbacks) -> None:
        self._client, self._callbacks = client, callbacks
        self._listeners = Listeners[Message](callbacks)
        self._has_news = asyncio.Event()
        self._delivering = asyncio.Lock()

    def listen(self, listener: Listener[Message]) -> Cancel:
        self.wake()
        return self._listeners.add(listener)

    def wake(self) -> None:
        self._has_news.set()

    async def serve(self) -> None:
        """Deliver after each `wake`, until cancelled."""
        while True:
            await self._callbacks.wait_for_room()
            self._has_news.clear()
            await self.deliver()
            await self._has_news.wait()

    async def deliver(self) -> None:
        """Hand over what the inbox holds now. This never waits for a listener."""
        async with self._delivering:
            for _ in range(MAX_BATCHES):
                if self._callbacks.is_full:
                    break
                if not self._listeners or not await self._deliver_batch():
                    return
            self.wake()

    async def _deliver_batch(self) -> bool:
        try:
            messages = await self._client().recv(limit=BATCH, auto_ack=False)
            handled = []
            for message in messages:
                is_ours = message.sender == "orchestrator" and message.type in PERSON_REQUESTS
                if is_ours or message.type in REQUESTS:
                    handled.append(message)
                elif not self._listeners:  # The last listener left in the middle of the batch.
                    await message.retry()
                elif not self._listeners.tell(message, partial(_acknowledge, message)):
                    handled.append(message)
            await asyncio.gather(*map(_acknowledge, handled))
        except SandbankError as error:
            logger.warning("The orchestrator's mail could not be read: %s", error)
            return False
        return bool(messages)


async def _acknowledge(message: Message) -> None:
    with contextlib.suppress(SandbankError):  # The client repeats it with its next read.
        await message.ack()


class Context:
    """`Session.context`: the client's methods, except that watching goes through callbacks."""

    def __init__(self, client: Callable[[], AsyncClient], callbacks: Callbacks) -> None:
        self._client, self._callbacks = client, callbacks
        self._watches: set[asyncio.Task[None]] = set()

    async def get(self, key: str, default: Any = None) -> Any:
        return await self._client().context.get(key, default)

    async def set(self, key: str, value: Any) -> int:
        """Returns the key's new version."""
        return await self._client().context.set(key, value)

    async def delete(self, key: str) -> None:
        await self._client().context.delete(key)

    async def keys(self, prefix: str | None = None) -> list[str]:
        return await self._client().context.keys(prefix)

    async def update(self, key: str, fn: Callable[[Any], Any]) -> Any:
        """Replace the value by `fn(value)`, which runs again if someone else wrote in between."""
        return await self._client().context.update(key, fn)

    def watch(self, key: str, listener: Listener[Change]) -> Cancel:
        """Call `listener` with the key's present state, if it has one, and as it changes."""
        return self._start(key, listener)

    def watch_all(self, listener: Listener[Change]) -> Cancel:
        """As `watch`, for every key."""
        return self._start(None, listener)

    def _start(self, key: str | None, listener: Listener[Change]) -> Cancel:
        client = self._client()

        async def watch() -> None:
            async for change in client.context.watch(key):
                await self._callbacks.wait_for_room()
                if task not in self._watches:  # The listener has cancelled its own watch.
                    return
                if key in (None, change.key):
                    self._callbacks.call([listener], change)

        def cancel() -> None:
            self._watches.discard(task)
            task.cancel()

        task = asyncio.create_task(keep_running("Watching the context", watch))
        self._watches.add(task)
        task.add_done_callback(self._watches.discard)
        return cancel

    async def _close(self) -> None:
        await cancel_and_wait(*self._watches)
