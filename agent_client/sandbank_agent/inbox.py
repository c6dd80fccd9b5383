"""Receiving mail: which messages the client holds, and when it acknowledges or returns them.

A message is leased from the moment the relay delivers it. It is first *unread*, then *in hand* once
the program has it, and finally *settled* by an acknowledgement or by being given back.

Mail normally arrives by long polls, so the client takes no message that the program has not asked
for. While one loop reads messages in quick succession over a WebSocket, the client subscribes
instead, which is much faster. It returns to polling as soon as the flow stops.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial

from .errors import ClientClosed, NotFound, SandbankError, Unauthorized, warn
from .idleness import Polls
from .waiting import CLOSE_TIMEOUT, DISCONNECT_DELAY, Pending, call_back, milliseconds, suspend
from .wire import TRACE_FIELDS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from .transport.core import Call
    from .transport.driver import Driver

#: A loop that reads this many messages within one `FLOW_INTERVAL` gets a subscription, and it keeps
#: the subscription until an interval passes in which it reads no message.
FLOW_MESSAGES, FLOW_INTERVAL = 5, 0.5
#: The largest window of a subscription. It limits the ids that `message.unsubscribe` lists.
MAX_WINDOW = 1000


class MessageFields:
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
        #: Whether the sender waits for a `reply`.
        self.ask: bool = wire.get("ask", False)

    @property
    def trace(self) -> dict[str, str]:
        """The sender's `traceparent` and `tracestate`, if any, as a carrier for OpenTelemetry."""
        return {key: self._wire[key] for key in TRACE_FIELDS if key in self._wire}

    def __repr__(self) -> str:
        return f"<Message {self.id} {self.type!r} from {self.sender!r}, attempt {self.attempt}>"


class Message(MessageFields):
    """A message that the client holds for you. Only the first `ack` or `retry` counts."""

    #: While the message is in hand, this is its reader's set of such messages.
    _in_hand: set[Message] | None = None
    _auto_ack = False
    _was_replied_to_or_retried = False

    def __init__(self, wire: dict[str, Any], inbox: Inbox) -> None:
        super().__init__(wire)
        self._inbox = inbox

    async def ack(self) -> None:
        """Removes the message from the inbox. If this is cancelled, the client does so later."""
        await self._inbox.acknowledge(self._inbox.mark_handled([self]))

    async def reply(self, payload: Any = None) -> None:
        """Answers a question, and acknowledges it. The first answer stands."""
        if not self.ask:
            raise NotFound(f"{self!r} is not a question, so nobody waits for a reply: use send()")
        await self._inbox.driver.call("message.reply", {"id": self.id, "payload": payload})
        self._was_replied_to_or_retried = True
        self._inbox.mark_handled([self])

    async def retry(self, delay: float = 0) -> None:
        """Gives the message back. It comes again after `delay` seconds, with a higher `attempt`."""
        if call := self._inbox.give_back([self], delay):
            self._was_replied_to_or_retried = True
            await self._inbox.driver.result(call)


class Inbox:
    """The client's mail. A lock guards it, since mail arrives on one thread and is read on others.

    Each reader, which is a loop or `recv`, is known by the set of messages that it has in hand.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.is_closed = self.has_completed = False
        #: What `recv` has in hand.
        self.received: set[Message] = set()
        #: What loops had in hand when they ended, each with the time at which that loop began.
        self.left_behind: deque[tuple[float, set[Message]]] = deque()
        self._lease = milliseconds(driver.config.lease)
        self._lock = threading.RLock()
        self._held: dict[str, Message] = {}  # unread or in hand
        self._unread: deque[Message] = deque()
        self._changed: Pending | None = None  # resolved when a reader should look again
        self._expected_again: set[str] = set()  # ids that go ahead of all unread mail
        self._has_warned = False

        self._unconfirmed_acks: set[str] = set()
        self._ack_call: Call | None = None
        self._poll: Call | None = None
        #: For each fetch under way, the ids that it may still bring although they are settled.
        self._stale_ids: dict[object, set[str]] = {}
        self._renewal: Call | None = None
        self._next_renewal = 0.0

        self._subscription_key = os.urandom(16).hex()
        self._is_subscribed = False
        self._window = 0
        self._unsubscribing: Call | None = None
        self._last_reader: set[Message] | None = None
        self._recent_reads = 0  # by the last reader, in this `FLOW_INTERVAL`
        self._next_flow_check = 0.0

        driver.on_tick += [self._renew_leases, self._check_flow]
        driver.on_push, driver.on_disconnect = self._on_push, self._unsubscribe

    # Reading

    async def receive(self, limit: int, wait: float, auto_ack: bool) -> list[Message]:
        """What `recv` does. If this is cancelled, the next read gets what the fetch brings."""
        with self._lock:
            self.mark_handled([message for message in self.received if message._auto_ack])
        return await self._read_by_polls(self.received, auto_ack, limit, limit, wait)

    async def next(self, in_hand: set[Message], prefetch: int, auto_ack: bool) -> Message:
        """One step of a loop, which has at most `prefetch` messages in hand."""
        while True:
            with self._lock:
                self._begin_read(in_hand)
                if auto_ack and in_hand:
                    self.mark_handled(in_hand)
                room = prefetch - len(in_hand)
                if room > 0 and self._unread:
                    self._send_acks_if_due()
                    return self._hand_out(in_hand, auto_ack)
                if room <= 0 or self._is_subscribed or self._subscribe_if_flowing(prefetch):
                    self._send_acks_if_due()
                    changed = self._changed = self._changed or Pending()
                else:
                    changed = None
            if changed:
                await self.driver.wait(changed, None)
            elif self.driver.transport is None:
                await self.driver.call("session.ping", {})  # The next step depends on the relay.
            else:
                # A relay with only the base protocol could not take back what was fetched ahead.
                limit = 1 if self.driver.base_relay else room
                [message] = await self._read_by_polls(in_hand, auto_ack, 1, limit, math.inf)
                return message

    async def redeliver(self, loop_start: float) -> None:
        """Has the messages that earlier loops left behind delivered again, before later mail.

        The relay does the delivering, so that a message that always fails becomes a dead letter.
        """
        with self._lock:
            earlier = [entry for entry in self.left_behind.copy() if entry[0] <= loop_start]
            for entry in earlier:
                self.left_behind.remove(entry)
            messages = [message for _, in_hand in earlier for message in in_hand]
            if not messages:
                return
            self._unsubscribe()
            call = self.give_back(messages)
            if self._unread or self._unsubscribing:
                self._expected_again = {message.id for message in messages}
                call = self._fetch(len(messages), 0, None)
        if not self._has_warned:
            self._has_warned = True
            warn(
                "%r comes again, because its loop ended before it was acknowledged. Call "
                "message.ack() before `break`, or let agent.handle(handler) run the loop",
                messages[0],
            )
        if call:
            await self.driver.result(call)

    def _begin_read(self, reader: set[Message]) -> None:
        if self.is_closed:
            raise ClientClosed("cannot read messages: the client is closed")
        if reader is not self._last_reader:  # A subscription's window fits only one reader.
            self._last_reader = reader
            self._unsubscribe()

    def _hand_out(self, in_hand: set[Message], auto_ack: bool) -> Message:
        message = self._unread.popleft()
        message._in_hand, message._auto_ack = in_hand, auto_ack
        in_hand.add(message)
        self._recent_reads += 1
        return message

    def _wake_readers(self) -> None:
        if self._changed:
            changed, self._changed = self._changed, None
            changed.resolve()

    # Polling

    async def _read_by_polls(
        self, reader: set[Message], auto_ack: bool, most: int, limit: int, wait: float
    ) -> list[Message]:
        """Hands out `most` messages at most. Each poll asks the relay for `limit`."""
        found_nothing = False
        with Polls(self.driver, wait) as polls:
            while True:
                left, idle = polls.poll(), None if self._unread else polls.idle()
                with self._lock:
                    self._begin_read(reader)
                    if self._unread or (found_nothing and not left):
                        self._send_acks()
                        count = min(most, len(self._unread))
                        return [self._hand_out(reader, auto_ack) for _ in range(count)]
                    if self._unsubscribing:  # It may bring mail that is older than a poll's.
                        fetch, timeout = self._unsubscribing, None
                    elif self._poll and left:
                        self._send_acks()
                        fetch, timeout = self._poll, left
                    else:
                        fetch, timeout = self._fetch(limit, left, idle), None
                await self.driver.wait(fetch, timeout)
                if fetch.done and not fetch.result()["messages"]:
                    found_nothing = fetch.method == "message.recv"

    def _fetch(self, limit: int, wait: float, idle: int | None) -> Call:
        acks = list(self._unconfirmed_acks)
        params = {"limit": limit, "wait": milliseconds(wait), "lease": self._lease, "idle": idle}
        call = self._start_fetch("message.recv", {**params, "ack": acks or None}, set(acks))
        if wait:
            self._poll = call
        return call

    def _start_fetch(self, method: str, params: dict[str, Any], stale_ids: set[str]) -> Call:
        def on_answer(result: Any) -> None:
            with self._lock:
                if call is self._poll:
                    self._poll = None
                if call is self._unsubscribing:
                    self._unsubscribing = None
                del self._stale_ids[on_answer]
                if result is not None:
                    self._confirm(params.get("ack") or ())
                    self._accept([m for m in result["messages"] if m["id"] not in stale_ids])

        call = self.driver.start(method, params, on_answer)
        self._stale_ids[on_answer] = stale_ids
        return call

    def _accept(self, arrived: list[dict[str, Any]]) -> None:
        for wire in arrived:
            id = wire["id"]
            # A lease that ran out during an outage brings back a message that is here already.
            if id not in self._held and id not in self._unconfirmed_acks:
                message = self._held[id] = Message(wire, self)
                if id in self._expected_again:
                    self._expected_again.remove(id)
                    self._unread.appendleft(message)
                else:
                    self._unread.append(message)
        self._wake_readers()

    # Subscribing

    def _subscribe_if_flowing(self, prefetch: int) -> bool:
        """Subscribes only while no message is held: the relay's window counts pushes alone."""
        if self._recent_reads < FLOW_MESSAGES or self.driver.transport != "websocket":
            return False
        if self._held or self._stale_ids:
            return False
        self._send_acks()
        self._window, key = min(prefetch, MAX_WINDOW), self._subscription_key
        params = {"prefetch": self._window, "lease": self._lease, "idempotencyKey": key}
        self.driver.start("message.subscribe", params, self._on_subscribed)
        self._is_subscribed = True
        if self.driver.wait is suspend:
            self.driver.join_event_loop()
        return True

    def _on_subscribed(self, result: Any) -> None:
        if result is None:  # The poll that follows will meet the same error, and raise it.
            self._unsubscribe()

    def _on_push(self, arrived: list[dict[str, Any]]) -> None:
        with self._lock:
            for stale_ids in self._stale_ids.values():
                stale_ids.update(wire["id"] for wire in arrived)
            self._accept(arrived)

    def _check_flow(self, now: float) -> None:
        with self._lock, suppress(SandbankError):
            if self._is_subscribed:
                self._send_acks()
            if now >= self._next_flow_check:
                if not self._recent_reads:
                    self._unsubscribe()
                self._next_flow_check, self._recent_reads = now + FLOW_INTERVAL, 0

    def end_loop(self, in_hand: set[Message]) -> None:
        """Has the I/O thread end that loop's subscription. Takes no lock, so `__del__` may call."""
        if self._is_subscribed and in_hand is self._last_reader:
            self._next_flow_check = self._recent_reads = 0
            self.driver.tick_now()

    def _unsubscribe(self) -> None:
        """Ends the subscription. The relay answers with any messages whose push did not arrive."""
        with self._lock, suppress(SandbankError):
            self._recent_reads = 0
            if self._is_subscribed:
                self._is_subscribed = False
                self.driver.leave_event_loop()
                self._wake_readers()
                self._send_acks()
                received = {*self._held, *self._unconfirmed_acks}
                key, ids = self._subscription_key, list(received)
                params = {"idempotencyKey": key, "lease": self._lease, "received": ids}
                self._unsubscribing = self._start_fetch("message.unsubscribe", params, received)

    # Settling

    def mark_handled(self, messages: Iterable[Message]) -> list[str]:
        """The acknowledgement is sent with the next read, or on closing. Returns the ids."""
        with self._lock:
            ids = self.release(messages)
            self._unconfirmed_acks.update(ids)
            return ids

    async def acknowledge(self, ids: list[str]) -> None:
        if ids:
            await self.driver.call("message.ack", {"ids": ids})
            self._confirm(ids)

    async def complete(self, success: bool) -> None:
        """Notes that the agent has completed. Success acknowledges the messages in hand."""
        with self._lock:
            self.has_completed = True
            self._unsubscribe()
            if not success:
                return
            self.mark_handled([message for message in self._held.values() if message._auto_ack])
            ids = list(self._unconfirmed_acks)
        await self.acknowledge(ids)

    def give_back(self, messages: Iterable[Message], delay: float = 0) -> Call | None:
        """Returns the call that tells the relay, unless the messages were settled already."""
        params = {"delay": milliseconds(delay)}
        ids = self.release(messages)
        return self.driver.send("message.nack", {"ids": ids, **params}) if ids else None

    def release(self, messages: Iterable[Message]) -> list[str]:
        """Stops holding the messages, and returns the ids of those that were still held."""
        with self._lock:
            ids = []
            for message in list(messages):
                if self._held.get(message.id) is message:
                    del self._held[message.id]
                    ids.append(message.id)
                    if message._in_hand:
                        message._in_hand.remove(message)
            self._wake_readers()
            return ids

    async def close(self, success: bool) -> None:
        """Acknowledges the messages that were handled, and gives back the rest."""
        with self._lock:
            if self.is_closed:
                return
            self._unsubscribe()
            self.is_closed, poll, unsubscribing = True, self._poll, self._unsubscribing
            if poll:
                self.driver.abandon(poll)
            if success:
                self.mark_handled([message for message in self._held.values() if message._auto_ack])
            self._wake_readers()
            handled = list(self._unconfirmed_acks)
        ack = self.driver.send("message.ack", {"ids": handled}) if handled else None
        if unsubscribing:
            await self.driver.wait(unsubscribing, CLOSE_TIMEOUT)
        self.give_back(self._held.values(), DISCONNECT_DELAY if poll else 0)
        if ack and success:
            with suppress(Unauthorized):  # The inbox went with the agent's registration.
                await self.driver.result(ack)

    def _send_acks_if_due(self) -> None:
        """While subscribed, acknowledgements wait for the next tick, or to fill half the window."""
        used = len(self._unconfirmed_acks) + len(self._held) - len(self._unread)
        if not self._is_subscribed or 2 * used >= self._window:
            self._send_acks()

    def _send_acks(self) -> None:
        """Only one `message.ack` is under way at a time, so a quick reader's ids share a call."""
        if self._unconfirmed_acks and not self._ack_call:
            ids = list(self._unconfirmed_acks)
            on_answer = partial(self._on_acks_answered, ids)
            self._ack_call = self.driver.start("message.ack", {"ids": ids}, on_answer)

    def _on_acks_answered(self, ids: list[str], result: Any) -> None:
        with self._lock:
            self._ack_call = None
            if result:
                self._confirm(ids)
                with suppress(SandbankError):
                    self._send_acks_if_due()

    def _confirm(self, ids: Iterable[str]) -> None:
        with self._lock:
            self._unconfirmed_acks.difference_update(ids)
            for stale_ids in self._stale_ids.values():
                stale_ids.update(ids)

    def _renew_leases(self, now: float) -> None:
        with self._lock, suppress(SandbankError):
            if now >= self._next_renewal and (self._renewal is None or self._renewal.done):
                self._next_renewal = now + self.driver.config.lease / 4
                if self._held:
                    params = {"ids": list(self._held), "lease": self._lease}
                    self._renewal = self.driver.start("message.extend", params)


class Messages:
    """The iterator of `messages()`. Unlike a generator, it can go on after a cancelled step."""

    def __init__(self, inbox: Inbox, auto_ack: bool, prefetch: int) -> None:
        self._inbox, self._auto_ack, self._prefetch = inbox, auto_ack, prefetch
        self._in_hand: set[Message] = set()
        self._start = time.monotonic()

    def __aiter__(self) -> Messages:
        """Each loop gets an iterator of its own, whose deletion shows that the loop was left."""
        if not self._auto_ack:
            return self
        loop = Messages(self._inbox, self._auto_ack, self._prefetch)
        loop._in_hand, self._in_hand = self._in_hand, set()
        return loop

    async def __anext__(self) -> Message:
        inbox = self._inbox
        try:
            if inbox.left_behind:
                await inbox.redeliver(self._start)
            return await inbox.next(self._in_hand, self._prefetch, self._auto_ack)
        except ClientClosed:
            if inbox.is_closed:
                raise StopAsyncIteration from None
            raise

    def __del__(self) -> None:
        if self._auto_ack and self._in_hand:  # This can run anywhere, so it takes no lock.
            self._inbox.left_behind.append((self._start, self._in_hand))
        self._inbox.end_loop(self._in_hand)


async def handle(inbox: Inbox, handler: Callable[[Message], Any]) -> None:
    async for message in Messages(inbox, auto_ack=True, prefetch=1):
        try:
            result = await call_back(handler, message)
            if message.ask and not (message._was_replied_to_or_retried or inbox.is_closed):
                await message.reply(result)
        except Exception:
            warn("The handler failed on %r", message, exc_info=True)
            await message.retry()
        except BaseException:
            inbox.give_back([message])
            raise
        if inbox.has_completed:
            return
