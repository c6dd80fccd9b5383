"""Hands the orchestrator's mail to its listeners."""

import asyncio
import contextlib
import logging
from functools import partial

from sandbank_agent import AsyncClient, Message, SandbankError
from sandbank_agent.wire import TASK_CANCEL, TASK_REQUEST

from .listeners import Callbacks, Cancel, Listener, Listeners

BATCH = 100
MAX_BATCHES = 120
"""More than an inbox holds, so that a delivery ends even while an agent keeps sending."""

logger = logging.getLogger("sandbank.supervisor")


class Mail:
    """While nobody listens, mail stays in the inbox. Requests for Tasks reach no listener."""

    def __init__(self, callbacks: Callbacks) -> None:
        self._callbacks = callbacks
        self._listeners = Listeners[Message](callbacks)
        self._waiting = asyncio.Event()
        self._turn = asyncio.Lock()

    def listen(self, listener: Listener[Message]) -> Cancel:
        self.wake()
        return self._listeners.add(listener)

    def wake(self) -> None:
        self._waiting.set()

    async def serve(self, client: AsyncClient) -> None:
        """Deliver after each `wake`, until cancelled."""
        self.wake()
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
                if not self._listeners or not await self._deliver_batch(client):
                    return
            self.wake()

    async def _deliver_batch(self, client: AsyncClient) -> bool:
        try:
            messages = await client.recv(limit=BATCH, auto_ack=False)
            handled = []
            for message in messages:
                if message.type in (TASK_REQUEST, TASK_CANCEL):
                    handled.append(message)
                elif not self._listeners:  # The last one left in the middle of the batch.
                    await message.retry()
                elif not self._listeners.tell(message, partial(_acknowledge, message)):
                    handled.append(message)
            await asyncio.gather(*map(_acknowledge, handled))
        except SandbankError as error:
            logger.warning("The orchestrator's mail could not be read: %s", error)
            return False
        return bool(messages)


async def _acknowledge(message: Message) -> None:
    with contextlib.suppress(SandbankError):  # The client repeats it with its next call.
        await message.ack()
