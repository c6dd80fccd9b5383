"""Reading mail under leases: what is held, when it is acknowledged, and when it is given back."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial

from .errors import ClientClosed, NotFound, SandbankError, Unauthorized, warn
from .idleness import Polls
from .waiting import HANG_UP, Pending, milliseconds
from .wire import TRACE_FIELDS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from .transport.core import Call
    from .transport.driver import Driver


class Envelope:
    """The fields of a message."""

    def __init__(self, wire: dict[str, Any]) -> None:
        self._wire = wire
        self.id: str = wire["id"]
        self.sender: str = wire["from"]
        self.to: str | None = wire["to"]
        self.type: str = wire["type"]
        self.payload: Any = wire["payload"]
        self.priority: str = wire["priority"]
        self.timestamp: str = wire["timestamp"]
        self.attempt: int = wire["attempt"]
        #: Whether its sender waits for a `reply`.
        self.ask: bool = wire.get("ask", False)
        #: The sender's `traceparent` and `tracestate`, if any: a carrier for OpenTelemetry.
        self.trace: dict[str, str] = {key: wire[key] for key in TRACE_FIELDS if key in wire}

    def __repr__(self) -> str:
        return f"<Message {self.id} {self.type!r} from {self.sender!r}, attempt {self.attempt}>"


class Message(Envelope):
    """A message that the client holds for you. Only the first `ack` or `retry` counts."""

    def __init__(self, wire: dict[str, Any], inbox: Inbox) -> None:
        super().__init__(wire)
        self._inbox = inbox
        self._auto_ack = False
        self._awaits_reply = self.ask
        self._unsettled: set[Message] = set()  # of the reader that handed it out

    async def ack(self) -> None:
        """Removes it from the inbox for good. If this is cancelled, the client sends it later."""
        if ids := self._inbox.owe([self]):
            await self._inbox.acknowledge(ids)

    async def reply(self, payload: Any = None) -> None:
        """Answers a question, and acknowledges it. The first answer stands."""
        if not self.ask:
            raise NotFound(f"{self!r} is no question, so nobody waits for a reply: use send()")
        await self._inbox.driver.call("message.reply", {"id": self.id, "payload": payload})
        self._awaits_reply = False
        self._inbox.owe([self])

    async def retry(self, delay: float = 0) -> None:
        """Gives it back, to come again after `delay` seconds with `attempt` raised."""
        self._awaits_reply = False
        if call := self._inbox.give_back([self], delay):
            await self._inbox.driver.wait(call, None)
            call.result()


class Inbox:
    """One lock guards it, since mail lands on the I/O thread and is read on any other."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._lease = driver.config.lease
        self._lock = threading.RLock()
        self._held: dict[str, Message] = {}
        self._unread: deque[Message] = deque()
        #: Acknowledged here, but not yet confirmed by the relay.
        self._owed: set[str] = set()
        #: For each fetch under way, the ids confirmed since it began. It may still bring them.
        self._fetches: dict[object, set[str]] = {}
        self._poll: Call | None = None
        self._acking: Call | None = None
        self._renewal: Call | None = None
        self._renew_at = 0.0
        self._settled: Pending | None = None
        self.is_closed = self.has_completed = False
        #: Handed out by `recv`.
        self.received: set[Message] = set()
        #: What loops had in hand when they ended, each with the time at which that loop began.
        self.left_behind: deque[tuple[float, set[Message]]] = deque()
        #: The ids that were given back for a new loop. They go ahead of all unread mail.
        self._expected_again: set[str] = set()
        self._has_warned = False
        driver.on_tick.append(self._renew)

    async def read(
        self, unsettled: set[Message], auto_ack: bool, limit: int, prefetch: int, wait: float
    ) -> list[Message]:
        """Up to `limit` messages, which join `unsettled`.

        Cancelling loses nothing: the fetch goes on, and what it brings is the next to be read.
        """
        empty = False
        with Polls(self.driver, wait) as polls:
            while True:
                left, idle = polls.poll(), None if self._unread else polls.idle()
                with self._lock:
                    if self.is_closed:
                        raise ClientClosed("cannot read messages: the client is closed")
                    if self._unread or (empty and not left):
                        self._send_owed()
                        count = min(limit, len(self._unread))
                        messages = [self._unread.popleft() for _ in range(count)]
                        for message in messages:
                            message._auto_ack, message._unsettled = auto_ack, unsettled
                        unsettled.update(messages)
                        return messages
                    if self._poll and left:
                        self._send_owed()
                        fetch, timeout = self._poll, left
                    else:
                        fetch, timeout = self._fetch(prefetch, left, idle), None
                await self.driver.wait(fetch, timeout)
                empty = fetch.done and not fetch.result()["messages"]

    async def room(self, unsettled: set[Message], size: int) -> int:
        """Waits until fewer than `size` are unsettled, and says how many fewer."""
        while True:
            with self._lock:
                if len(unsettled) < size or self.is_closed:
                    return size - len(unsettled)
                settled = self._settled = self._settled or Pending()
            await self.driver.wait(settled, None)

    def owe(self, messages: Iterable[Message]) -> list[str]:
        """Marks them as handled. The relay learns of it with the next read, or on closing."""
        with self._lock:
            ids = self._release(messages)
            self._owed.update(ids)
            return ids

    def disown(self, messages: Iterable[Message]) -> list[str]:
        """Stops extending their leases, and leaves it to the caller to settle them."""
        with self._lock:
            return self._release(messages)

    def owe_automatic(self, messages: Iterable[Message]) -> None:
        with self._lock:
            self.owe([message for message in messages if message._auto_ack])

    async def acknowledge(self, ids: list[str]) -> None:
        await self.driver.call("message.ack", {"ids": ids})
        self._confirm(ids)

    async def acknowledge_handled(self) -> None:
        with self._lock:
            self.owe_automatic(self._held.values())
            ids = list(self._owed)
        if ids:
            await self.acknowledge(ids)

    def give_back(self, messages: list[Message], delay: float = 0) -> Call | None:
        """Returns the call that tells the relay, unless the messages were settled already."""
        params = {"delay": milliseconds(delay)}
        with self._lock:
            ids = self._release(messages)
        return self.driver.send("message.nack", {"ids": ids, **params}) if ids else None

    async def redeliver(self, loop_start: float) -> None:
        """Has the messages that earlier loops left behind delivered again, before later mail.

        The relay does the delivering, so that a message that always fails becomes a dead letter.
        """
        with self._lock:
            earlier = [entry for entry in self.left_behind.copy() if entry[0] <= loop_start]
            for entry in earlier:
                self.left_behind.remove(entry)
            ids = self._release([message for _, messages in earlier for message in messages])
            if not ids:
                return
            call = self.driver.start("message.nack", {"ids": ids})
            if self._unread:
                self._expected_again = set(ids)
                call = self._fetch(len(ids), 0, None)
        if not self._has_warned:
            self._has_warned = True
            warn(
                "Message %s comes again, because its loop ended before it was acknowledged. Call "
                "message.ack() before `break`, or let agent.handle(handler) run the loop",
                ids[0],
            )
        await self.driver.wait(call, None)
        call.result()

    async def close(self, success: bool) -> None:
        """Acknowledges what was handled, and gives back the rest."""
        with self._lock:
            if self.is_closed:
                return
            self.is_closed, poll = True, self._poll
            if poll:
                self.driver.abandon(poll)
            if success:
                self.owe_automatic(self._held.values())
            handled, rest = list(self._owed), self._release(self._held.values())
        ack = self.driver.send("message.ack", {"ids": handled}) if handled else None
        if rest:
            delay = milliseconds(HANG_UP if poll else 0)
            self.driver.send("message.nack", {"ids": rest, "delay": delay})
        if ack and success:
            await self.driver.wait(ack, None)
            with suppress(Unauthorized):  # the inbox went with the agent's registration
                ack.result()

    def _release(self, messages: Iterable[Message]) -> list[str]:
        held = [message for message in messages if self._held.get(message.id) is message]
        for message in held:
            del self._held[message.id]
            message._unsettled.discard(message)
        if self._settled:
            self._settled.resolve()
            self._settled = None
        return [message.id for message in held]

    def _fetch(self, limit: int, wait: float, idle: int | None) -> Call:
        token, ack = object(), list(self._owed)
        lease, wait = milliseconds(self._lease), milliseconds(wait)
        params = {"limit": limit, "wait": wait, "lease": lease, "ack": ack or None, "idle": idle}
        call = self.driver.start("message.recv", params, partial(self._land, token, ack, wait > 0))
        self._fetches[token] = set()
        if wait:
            self._poll = call
        return call

    def _land(self, token: object, ack: list[str], polled: bool, result: Any) -> None:
        with self._lock:
            if polled:
                self._poll = None
            confirmed = self._fetches.pop(token).union(ack)
            if result is None:
                return
            self._confirm(ack)
            for wire in result["messages"]:
                # A lease that ran out during an outage brings back what a handler already has.
                if not any(wire["id"] in ids for ids in (self._held, self._owed, confirmed)):
                    message = self._held[wire["id"]] = Message(wire, self)
                    if message.id in self._expected_again:
                        self._expected_again.remove(message.id)
                        self._unread.appendleft(message)
                    else:
                        self._unread.append(message)

    def _send_owed(self) -> None:
        """One such call is under way at a time, so a quick reader's acknowledgements share it."""
        if self._owed and not self._acking:
            ids = list(self._owed)
            self._acking = self.driver.start("message.ack", {"ids": ids}, partial(self._acked, ids))

    def _acked(self, ids: list[str], result: Any) -> None:
        with self._lock:
            self._acking = None
            if result:
                self._confirm(ids)
                with suppress(ClientClosed):
                    self._send_owed()

    def _confirm(self, ids: list[str]) -> None:
        with self._lock:
            self._owed.difference_update(ids)
            for confirmed in self._fetches.values():
                confirmed.update(ids)

    def _renew(self, now: float) -> None:
        with self._lock, suppress(SandbankError):
            if now >= self._renew_at and (self._renewal is None or self._renewal.done):
                self._renew_at = now + self._lease / 4
                if self._held:
                    params = {"ids": list(self._held), "lease": milliseconds(self._lease)}
                    self._renewal = self.driver.start("message.extend", params)


class Messages:
    """The iterator of `messages()`. Unlike a generator, it outlives a cancelled step."""

    def __init__(self, inbox: Inbox, auto_ack: bool, prefetch: int) -> None:
        self._inbox, self._auto_ack, self._prefetch = inbox, auto_ack, prefetch
        self._unsettled: set[Message] = set()
        self._start = time.monotonic()

    def __aiter__(self) -> Messages:
        """Each loop gets an iterator of its own, whose deletion shows that the loop was left."""
        if not self._auto_ack:
            return self
        loop = Messages(self._inbox, self._auto_ack, self._prefetch)
        loop._unsettled, self._unsettled = self._unsettled, set()
        return loop

    async def __anext__(self) -> Message:
        inbox, driver = self._inbox, self._inbox.driver
        if self._auto_ack:
            inbox.owe(self._unsettled)
        try:
            if inbox.left_behind:
                await inbox.redeliver(self._start)
            if driver.transport is None:
                await driver.call("session.ping", {})
            room = await inbox.room(self._unsettled, self._prefetch)
            if driver.base_relay:  # It could not take back what was fetched ahead.
                room = 1
            [message] = await inbox.read(self._unsettled, self._auto_ack, 1, room, math.inf)
        except ClientClosed:
            if inbox.is_closed:
                raise StopAsyncIteration from None
            raise
        return message

    def __del__(self) -> None:
        if self._auto_ack and self._unsettled:  # This can run anywhere, so it takes no lock.
            self._inbox.left_behind.append((self._start, self._unsettled))


async def handle(inbox: Inbox, handler: Callable[[Message], Any]) -> None:
    async for message in Messages(inbox, auto_ack=True, prefetch=1):
        try:
            result = handler(message)
            if hasattr(result, "__await__"):
                result = await result
            if message._awaits_reply and not inbox.is_closed:
                await message.reply(result)
        except Exception:
            warn("The handler failed on %r", message, exc_info=True)
            await message.retry()
        except BaseException:
            with suppress(SandbankError):
                inbox.give_back([message])
            raise
        if inbox.has_completed:
            return
