"""The push of Sandbank's base protocol, which its TypeScript clients rely on.

A socket that authenticates without `push: false` is sent `message`, `context.changed` and
`sandbox.state` notifications. They are made from the event log, so they keep its order. A message
that is pushed this way has no lease: it leaves the inbox as it is sent. Our own client uses
`message.subscribe` instead (subscription.py).
"""

import asyncio
from collections import deque

from msgspec import Raw, Struct
from msgspec.json import decode, encode

from .. import limits, shapes
from ..rpc import frames
from ..rpc.errors import RpcError
from ..store.steps import EVENTS, ORCHESTRATOR, Count, Event, Events, Outcome, Refusal, Step, Take
from . import subscription
from .committer import OnOutcome
from .connection import Connection, WebSocket
from .node import Node
from .scope import Caller, Scope, is_full_page

_RETRY_SECONDS = 0.5
_FELL_BEHIND = (1013, "This socket has missed notifications: connect again")


class _Completed(Struct):
    status: str
    summary: Raw
    unregistered: bool = False


class Follower:
    """Sends one socket its notifications in order.

    `_queue` holds finished notifications, and numbers. A number means: take the messages up to this
    id from the inbox, and push them.
    """

    def __init__(self, connection: Connection, socket: WebSocket, since: int) -> None:
        self.connection, self.name, self.since = connection, connection.caller.name, since
        self._socket = socket
        self._queue: deque[bytes | int] = deque()
        self._queued_bytes = 0
        self._pushed = since
        self._busy = False

    def add(self, item: bytes | int) -> None:
        if isinstance(item, bytes):
            self._queued_bytes += len(item)
        elif self._queue and isinstance(self._queue[-1], int):
            self._queue.pop()
        self._queue.append(item)
        if self._queued_bytes > limits.UNSENT_BYTES:
            self.connection.end(*_FELL_BEHIND)
        elif not self._busy:
            self._drain()

    def _drain(self) -> None:
        while self._queue and isinstance(item := self._queue[0], bytes):
            self._queue.popleft()
            self._queued_bytes -= len(item)
            self._socket.send(item)
        self._busy = bool(self._queue)
        if self._busy:
            self.connection.push_with(self._take)

    def _take(self) -> tuple[Step, OnOutcome] | None:
        connection, upto = self.connection, self._queue[0]
        assert isinstance(upto, int)
        room = limits.PUSH_BYTES - self._socket.unsent
        if connection.ending:
            return None
        if subscription.STREAM in connection.streams:
            self._passed(upto)
        elif room <= 0:
            self._socket.when_drained(self._drain)
        else:
            take = Take(limits.PAGE_ITEMS, room, after=self._pushed, upto=upto)
            return connection.caller.step([take]), lambda outcome: self._push(outcome, upto, room)
        return None

    def _push(self, outcome: Outcome, upto: int, room: int) -> None:
        if outcome.refusal is Refusal.UNAVAILABLE:
            self.connection.end(*_FELL_BEHIND)
        if outcome.refusal:
            return
        self.connection.node.metrics.note_taken(outcome.results[0])
        messages = sorted(outcome.results[0].messages, key=lambda message: message.id)
        room -= sum([len(message.body) for message in messages])
        self._socket.send(*shapes.pushes(messages))
        if room < 0 or len(messages) == limits.PAGE_ITEMS:
            self._drain()
        else:
            self._passed(upto)

    def _passed(self, upto: int) -> None:
        self._pushed = upto
        if self._queue[0] == upto:
            self._queue.popleft()
        self._drain()


class Feed:
    """Reads one session's events for all its followers on this node."""

    def __init__(self, feeds: dict[str, "Feed"], node: Node, session: str, cursor: int) -> None:
        self._feeds, self._node, self._session, self._cursor = feeds, node, session, cursor
        self._followers: dict[str, list[Follower]] = {}
        self._news = asyncio.Event()
        node.wakeups.listen(session, EVENTS, self._news.set)
        self._task = node.spawn(self._run())

    @classmethod
    def follow(
        cls, feeds: dict[str, "Feed"], connection: Connection, socket: WebSocket, since: int
    ) -> None:
        """Notifies the socket of the events after `since`, until it closes.

        `feeds` holds the node's running feeds, by session.
        """
        session = connection.caller.session
        if session not in feeds:
            feeds[session] = cls(feeds, connection.node, session, since)
        feed = feeds[session]
        follower = Follower(connection, socket, max(since, feed._cursor))
        feed._followers.setdefault(follower.name, []).append(follower)
        connection.streams["feed"] = lambda: feed._leave(follower)

    def _leave(self, follower: Follower) -> None:
        self._followers[follower.name].remove(follower)
        if not self._followers[follower.name]:
            del self._followers[follower.name]
        if not self._followers:
            self._task.cancel()
            self._node.wakeups.forget(self._session, EVENTS, self._news.set)
            del self._feeds[self._session]

    def _everyone(self) -> list[Follower]:
        return [follower for same_name in self._followers.values() for follower in same_name]

    async def _run(self) -> None:
        try:
            await self._read_events()
        except Exception:
            for follower in self._everyone():
                follower.connection.end_after_fault()

    async def _read_events(self) -> None:
        scope = Scope(self._node.committer, Caller(self._session))
        while True:
            self._news.clear()
            try:
                events, history = await scope.read(Events(self._cursor), Count(EVENTS))
            except RpcError:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            for follower in self._everyone() if history.forgotten > self._cursor else ():
                follower.connection.end(*_FELL_BEHIND)
            for event in events:
                self._cursor = event.seq
                self._announce(event)
            if not is_full_page([event.data for event in events]):
                await self._news.wait()

    def _announce(self, event: Event) -> None:
        item: bytes | int
        if event.kind == "message.sent":
            item, audience = event.seq, self._possible_recipients(event)
        elif event.kind == "context.changed":
            item = frames.notification(b"context.changed", shapes.event_data(event))
            audience = [follower for follower in self._everyone() if follower.name != event.agent]
        elif event.kind == "agent.completed":
            completed = decode(event.data, type=_Completed)
            state = {"name": event.agent, "state": "completed", "status": completed.status}
            item = frames.notification(
                b"sandbox.state", encode(state | {"summary": completed.summary})
            )
            audience = [] if completed.unregistered else list(self._followers.get(ORCHESTRATOR, ()))
        else:
            return
        for follower in audience:
            if event.seq > follower.since:
                follower.add(item)

    def _possible_recipients(self, event: Event) -> list[Follower]:
        """Returns the sockets that may find this message in their inbox.

        Listing too many does no harm, because only one of them can take the message.
        """
        to = decode(event.data, type=shapes.Body).to
        if to is None:
            return self._everyone()
        return [*self._followers.get(to, ()), *self._followers.get(ORCHESTRATOR, ())]
