"""The user's listeners. A listener's exception is logged, and does not stop anything else."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from sandbank_agent import AsyncClient, Change, Message, SandbankError
from sandbank_agent.wire import PERSON_REQUESTS, REQUESTS
from sandbank_relay.limits import DELIVERY_ATTEMPTS

from ..waiting import cancel_and_wait, keep_running

T = TypeVar("T")
Listener = Callable[[T], object]
Cancel = Callable[[], None]
Afterwards = Callable[[list[Listener[T]]], Awaitable[None]]
"""Gets the listeners that have returned without an exception."""

MAX_RUNNING = 1000
"""While this many values are being handled, the session takes no more mail or changes."""
CLOSING_GRACE = 5.0
"""Seconds that running listeners get to finish when the session closes."""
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
        self, listeners: Iterable[Listener[T]], value: T, afterwards: Afterwards[T] | None = None
    ) -> None:
        """Call each listener with `value`, and run `afterwards` once all of them have ended."""
        succeeded, running = list[Listener[T]](), list[asyncio.Task[None]]()

        async def finish(listener: Listener[T], outcome: Awaitable[object]) -> None:
            with _logging_failure_of(listener):
                await outcome
                succeeded.append(listener)

        async def finish_all() -> None:
            await asyncio.gather(*running, return_exceptions=True)
            if afterwards:
                await afterwards(succeeded)

        for listener in listeners:
            with _logging_failure_of(listener):
                if inspect.isawaitable(outcome := listener(value)):
                    running.append(asyncio.create_task(finish(listener, outcome)))
                else:
                    succeeded.append(listener)
        if running or afterwards:
            self.running.add(task := asyncio.create_task(finish_all()))
            task.add_done_callback(self.running.discard)

    async def wait_for_room(self) -> None:
        while self.is_full:
            await asyncio.wait(self.running, return_when=asyncio.FIRST_COMPLETED)

    async def close(self) -> None:
        """This does not wait for cancelled listeners, since one may be closing the session."""
        if self.running:
            await asyncio.wait(self.running, timeout=CLOSING_GRACE)
        for task in self.running:
            task.cancel()


@contextlib.contextmanager
def _logging_failure_of(listener: object) -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.exception("The listener %r failed", listener)


class Listeners(Generic[T]):
    """The listeners for one kind of value, in the order in which they were added."""

    def __init__(self, callbacks: Callbacks) -> None:
        self._callbacks = callbacks
        self._listeners: dict[object, Listener[T]] = {}

    @property
    def current(self) -> list[Listener[T]]:
        return list(self._listeners.values())

    def add(self, listener: Listener[T]) -> Cancel:
        key = object()
        self._listeners[key] = listener

        def cancel() -> None:
            self._listeners.pop(key, None)

        return cancel

    def tell(self, value: T) -> None:
        self._callbacks.call(self.current, value)


class Mail:
    """Hands the orchestrator's mail to its listeners, and acknowledges it when they have ended.

    If a listener raises, the message goes back to the relay, which delivers it again and finally
    makes it a dead letter. While there is no listener, mail stays in the inbox. Requests to the
    supervisor reach no listener.
    """

    def __init__(self, client: Callable[[], AsyncClient], callbacks: Callbacks) -> None:
        self._client, self._callbacks = client, callbacks
        self._listeners = Listeners[Message](callbacks)
        self._has_news = asyncio.Event()
        self._delivering = asyncio.Lock()
        self._handled_by: dict[str, list[Listener[Message]]] = {}
        """For each message that will come again, the listeners that must not get it again."""

    @property
    def has_listeners(self) -> bool:
        return bool(self._listeners.current)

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
                if not self.has_listeners or not await self._deliver_batch():
                    return
            self.wake()

    async def _deliver_batch(self) -> bool:
        try:
            messages = await self._client().recv(limit=BATCH, auto_ack=False)
            for message in messages:
                is_ours = message.sender == "orchestrator" and message.type in PERSON_REQUESTS
                if is_ours or message.type in REQUESTS:
                    self._hand_over(message, [])
                elif self.has_listeners:
                    self._hand_over(message, self._listeners.current)
                else:  # The last listener was removed in the middle of the batch.
                    await message.retry()
        except SandbankError as error:
            logger.warning("The orchestrator's mail could not be read: %s", error)
            return False
        return bool(messages)

    def _hand_over(self, message: Message, listeners: list[Listener[Message]]) -> None:
        earlier = self._handled_by.pop(message.id, [])
        remaining = [listener for listener in listeners if listener not in earlier]

        async def settle(succeeded: list[Listener[Message]]) -> None:
            # If the call fails, the client repeats an acknowledgement, and a lease runs out.
            with contextlib.suppress(SandbankError):
                if len(succeeded) == len(remaining):
                    await message.ack()
                    return
                if message.attempt < DELIVERY_ATTEMPTS:
                    self._handled_by[message.id] = earlier + succeeded
                await message.retry()
                self.wake()

        self._callbacks.call(remaining, message, settle)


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
