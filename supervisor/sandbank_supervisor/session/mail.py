"""Hands the orchestrator's mail to its listeners."""

import asyncio
import logging
from collections.abc import Callable

from sandbank_agent import AsyncClient, Message, SandbankError

from .listeners import Callbacks, Cancel, Listener, Listeners

BATCH = 100
MAX_BATCHES = 120
"""More than an inbox holds, so that a delivery ends even while an agent keeps sending."""

logger = logging.getLogger("sandbank.supervisor")


class Mail:
    """While nobody listens, mail stays in the inbox. What `intercept` takes reaches no listener."""

    def __init__(self, callbacks: Callbacks, intercept: Callable[[Message], bool]) -> None:
        self._intercept = intercept
        self._must_search = False
        self._callbacks = callbacks
        self._listeners = Listeners[Message](callbacks)
        self._waiting = asyncio.Event()
        self._turn = asyncio.Lock()

    def listen(self, listener: Listener[Message]) -> Cancel:
        self.wake()
        return self._listeners.add(listener)

    def wake(self) -> None:
        self._waiting.set()

    def search(self) -> None:
        """Show `intercept` the head of the inbox, even if nobody listens."""
        self._must_search = True
        self.wake()

    async def serve(self, client: AsyncClient) -> None:
        """Deliver after each `wake`, until cancelled."""
        while await self._waiting.wait():
            await self._callbacks.room()
            self._waiting.clear()
            await self.deliver(client)

    async def deliver(self, client: AsyncClient) -> None:
        """Hand over what the inbox holds now. It never waits for a listener."""
        async with self._turn:
            for _ in range(MAX_BATCHES):
                if self._callbacks.busy:
                    break
                is_wanted = self._listeners or self._must_search
                self._must_search = False
                if not is_wanted or not await self._deliver_batch(client):
                    return
            self.wake()

    async def _deliver_batch(self, client: AsyncClient) -> bool:
        try:
            messages = await client.recv(limit=BATCH)
            for message in messages:
                if self._intercept(message):
                    continue
                if self._listeners:
                    self._listeners.tell(message)
                else:  # It was a search, or the last one left in the middle of the batch.
                    await message.retry()
        except SandbankError as error:
            logger.warning("The orchestrator's mail could not be read: %s", error)
            return False
        return bool(messages)
