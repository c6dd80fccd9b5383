"""Leased pushes to a socket that called `message.subscribe`."""

import asyncio
import secrets
from collections.abc import Sequence

from .. import limits, shapes
from ..store.steps import Guard, Outcome, Refusal, Release, Step, Take, Taken, inbox_topic
from .committer import OnOutcome
from .connection import Connection, WebSocket

STREAM = "subscription"
_RETRY_SECONDS = 0.5


def arrival_topic(name: str) -> str:
    """A send wakes this topic before it is committed, so that the push can share its commit."""
    return "arriving " + name


def ack_topic(name: str) -> str:
    """An acknowledgement wakes this topic before it is committed, for the same reason."""
    return "acking " + name


class Subscription:
    """Pushes leased messages to a socket whenever its inbox changes, up to `prefetch` at a time.

    With a `key`, the leases outlive the socket, and `guards` fail once another socket has
    subscribed with the same key.
    """

    def __init__(
        self,
        connection: Connection,
        socket: WebSocket,
        prefetch: int,
        lease: int,
        key: str | None,
        guards: Sequence[Guard],
    ) -> None:
        self._node, self._caller, self._socket = connection.node, connection.caller, socket
        self._connection = connection
        self._prefetch, self._lease, self._guards = prefetch, lease, guards
        self._keyed, self._owner = key is not None, key or "socket " + secrets.token_hex(8)
        self._newest = 0  # the highest id pushed
        self._resuming = self._keyed  # the owner may hold messages that this socket has not seen
        self._busy = self._again = self._stopped = False
        self._expects_arrival = self._has_backlog = False
        name = self._caller.name
        self._listeners = {
            inbox_topic(name): self._wake,
            arrival_topic(name): self._on_arrival,
            ack_topic(name): self._on_ack,
        }
        for topic, listener in self._listeners.items():
            self._node.wakeups.listen(self._caller.session, topic, listener)
        connection.streams[STREAM] = self._stop
        self._wake()

    def _stop(self) -> None:
        self._stopped = True
        for topic, listener in self._listeners.items():
            self._node.wakeups.forget(self._caller.session, topic, listener)
        if not self._keyed:
            self._node.committer.submit(self._caller.step([Release(self._owner)]))

    def _on_arrival(self) -> None:
        self._expects_arrival = True
        self._wake()

    def _on_ack(self) -> None:
        """Looks early only if mail probably waits. If it does wait, the store wakes us anyway."""
        if self._has_backlog:
            self._wake()

    def _wake(self) -> None:
        self._again = True
        if not self._busy:
            self._busy = True
            self._look_again()

    def _look_again(self) -> None:
        self._connection.push_with(self._take)

    def _take(self) -> tuple[Step, OnOutcome] | None:
        if self._stopped:
            return None
        room = limits.PUSH_BYTES - self._socket.unsent
        if room <= 0:
            self._socket.when_drained(self._look_again)
            return None
        self._again = False
        resume = self._newest if self._resuming else None
        take = Take(limits.PAGE_ITEMS, room, self._lease, self._owner, self._prefetch, resume)
        return self._caller.step([take], self._guards), lambda outcome: self._push(outcome, room)

    def _push(self, outcome: Outcome, room: int) -> None:
        if outcome.refusal is Refusal.UNAVAILABLE:
            self._resuming = True
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._look_again)
        elif outcome.refusal is Refusal.STALE and not self._stopped:
            self._connection.end(1013, "Another socket has taken over this subscription")
        if outcome.refusal or self._stopped:
            return
        taken: Taken = outcome.results[0]
        self._node.metrics.note_taken(taken)
        self._resuming = taken.again
        self._has_backlog = bool(taken.messages) and not self._expects_arrival
        self._expects_arrival = False
        if taken.messages:
            pushes = shapes.pushes(taken.messages)
            room -= sum(map(len, pushes))
            self._newest = max(self._newest, *[message.id for message in taken.messages])
            # The receiver has work to do with these, so they leave before the senders' answers.
            self._socket.send_now(*pushes)
        if self._again or taken.again or room < 0 or len(taken.messages) == limits.PAGE_ITEMS:
            self._look_again()
        else:
            self._busy = False
