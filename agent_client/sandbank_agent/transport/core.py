"""Decides which calls to send, in which order, and when to retry them. This module does no I/O.

Calls that do not wait form one queue. Only one batch from that queue is under way at a time, so no
call can overtake a retry, and the calls made meanwhile share the next batch. A call that waits (a
long poll) is sent by itself, so that it holds up no other.
"""

from __future__ import annotations

import itertools
import os
import random
import time
from collections import deque
from functools import lru_cache

from .. import wire
from ..errors import ProtocolError, TooLarge, Unavailable, error_from_wire
from ..waiting import Pending

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from .config import Config

MAX_REQUEST = 8 * 1024 * 1024
MAX_BATCH_CALLS = 500
#: A batch this small is never split in halves, because sharing one commit gains more.
SMALL_BATCH = 16
MAX_BATCH_BYTES = 256 * 1024
MAX_WAIT = 300.0
FIRST_DELAY, MAX_DELAY = 0.05, 2.0
#: The relay remembers a key for ten minutes. A later retry could take effect a second time.
KEY_LIFETIME = 540.0

#: These get an idempotency key, so that a retry cannot take effect twice.
KEYED = {"message.send", "message.broadcast", "context.set", "context.delete"}
KEYED |= {"job.add", "job.claim"}
#: These work where a socket cannot: before their session exists, or while it is being closed.
OVER_HTTP = ("session.create", "session.register", "session.close", "ops.")

_REQUEST = b'{"jsonrpc":"2.0","id":%d,"method":%b,"params":%b}'
_encode_method = lru_cache(wire.dumps)
_ids = itertools.count(1)
# A program that seeds the global generator would repeat keys, and so lose messages.
_random = random.Random()
os.register_at_fork(after_in_child=_random.seed)


class NoAnswer(Unavailable):
    """An attempt timed out, as opposed to being refused or cut off."""


class Call(Pending):
    """One request, encoded at once, so that later changes to a payload do not reach the wire."""

    abandoned = False
    must_go_alone = False
    attempts = 0
    failing_since: float | None = None
    key: str | None = None
    waits = False
    wait_until = 0.0
    #: Called with the result, or with None after an error, before any waiter wakes.
    on_answer: Callable[[Any], None] | None = None

    def __init__(self, method: str, params: dict[str, Any], now: float) -> None:
        super().__init__()
        self.id, self.method = next(_ids), method
        params = {name: value for name, value in params.items() if value is not None}
        if method in KEYED or (method == "message.recv" and "lease" in params):
            # The key begins with the time, because the relay stores rising keys faster.
            key = (time.time_ns() << 64 | _random.getrandbits(64)).to_bytes(16, "big").hex()
            self.key = params.setdefault("idempotencyKey", key)
        self.over_http = method.startswith(OVER_HTTP)
        if "wait" in params and isinstance(params["wait"], (int, float)) and params["wait"] > 0:
            self.waits, self.wait_until = True, now + min(params.pop("wait") / 1000, MAX_WAIT)
        self.body = _REQUEST % (self.id, _encode_method(method), wire.dumps(params))
        if len(self.body) > MAX_REQUEST:
            raise TooLarge(
                f"this {method} is {len(self.body):,} bytes, and the limit is {MAX_REQUEST:,}: "
                "send the payload in parts, or put it in a file"
            )

    def encode(self, now: float) -> bytes:
        """A retry waits only for the time that is left."""
        if not self.waits:
            return self.body
        head = self.body[:-2]
        wait = max(0, round((self.wait_until - now) * 1000))
        return b'%s%s"wait":%d}}' % (head, b"" if head.endswith(b"{") else b",", wait)

    def resolve(self, value: Any = None, error: BaseException | None = None) -> None:
        if self.done:  # It was abandoned, and then answered after all.
            return
        if self.on_answer:
            try:
                self.on_answer(value)
            except (LookupError, TypeError) as flaw:  # This must not end the background thread.
                problem = f"the answer to {self.method} is not a Sandbank relay's ({flaw!r})"
                value, error = None, ProtocolError(f"{problem}: check the address")
        super().resolve(value, error)


class Exchange:
    """One HTTP request or WebSocket frame, which gets one answer."""

    def __init__(self, calls: list[Call], now: float) -> None:
        self.calls, self.first, self.sent = calls, calls[0], now
        self.wait = max(0.0, self.first.wait_until - now)
        bodies = [call.encode(now) for call in calls]
        self.body = bodies[0] if len(calls) == 1 else b"[%s]" % b",".join(bodies)


def replies_in(answer: Any) -> dict[Any, dict[str, Any]]:
    """The JSON-RPC responses in an answer, by id. Empty if it is anything else."""
    replies = {}
    for reply in answer if isinstance(answer, list) else [answer]:
        if type(reply) is dict and ("result" in reply or _is_error(reply.get("error"))):
            id = reply.get("id")
            if id is None or type(id) is int:
                replies[id] = reply
    return replies


def result_of(replies: dict[Any, dict[str, Any]]) -> Any:
    """The result of a call that was sent alone. Raises its error, if it has one."""
    reply = next(iter(replies.values()))
    if "result" not in reply:
        raise error_from_wire(reply["error"])
    return reply["result"]


def _is_error(error: Any) -> bool:
    return isinstance(error, dict) and isinstance(error.get("code"), int)


class Core:
    """The queues of calls. The driver asks it what to send, and tells it what happened."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._ordered: deque[Call] = deque()
        self._waiting: list[Call] = []
        self._under_way: set[Exchange] = set()
        self._delay = FIRST_DELAY
        self._last_size = 0
        #: The batch of ordered calls that is under way.
        self.batch: Exchange | None = None
        self.not_before = 0.0

    def submit(self, call: Call) -> None:
        (self._waiting if call.waits else self._ordered).append(call)

    def needs_connection(self, now: float) -> bool:
        """Whether a call is held up only because no transport has been chosen."""
        waiting = any(not call.abandoned for call in self._waiting)
        return now >= self.not_before and (waiting or self._next_is(over_http=False))

    def take(self, now: float, is_connected: bool) -> list[Exchange]:
        """Returns what to send now. Each must come back by `answered`, `failed` or `refused`."""
        if now < self.not_before:
            return []
        exchanges = []
        if self._next_is(over_http=True) or (is_connected and self._next_is(over_http=False)):
            self.batch = Exchange(self._next_batch(), now)
            exchanges.append(self.batch)
        if is_connected and self._waiting:
            exchanges += [Exchange([call], now) for call in self._waiting if not call.abandoned]
            self._waiting = []
        self._under_way.update(exchanges)
        return exchanges

    def answered(self, exchange: Exchange, replies: dict[Any, dict[str, Any]], now: float) -> None:
        if "error" in replies.get(None, ()):
            self.refused(exchange, error_from_wire(replies[None]["error"]), now)
            return
        self._end(exchange)
        again, cause = [], ""
        for call in exchange.calls:
            reply = replies.get(call.id)
            if reply is None:
                call.resolve(error=ProtocolError(f"the answer left out {call.method}"))
            elif "result" in reply:
                call.resolve(reply["result"])
            elif isinstance(error := error_from_wire(reply["error"]), Unavailable):
                again.append(call)
                cause = str(error)
            else:
                call.resolve(error=error)
        if again:
            self._retry(again, cause, now)
        else:
            self._delay = FIRST_DELAY

    def failed(self, exchange: Exchange, cause: str, now: float) -> None:
        """No answer came, so the calls may or may not have taken effect."""
        if exchange.sent + self._config.silence < now < exchange.first.wait_until:
            exchange.first.failing_since = None  # It was waiting normally, so this is a new outage.
        self._end(exchange)
        self._retry(exchange.calls, cause, now)

    def refused(self, exchange: Exchange, error: Exception, now: float) -> None:
        """The request was turned away as a whole."""
        if isinstance(error, Unavailable):
            self._excuse_pause(exchange.calls, error)
            self.failed(exchange, str(error), now)
            return
        self._end(exchange)
        if len(exchange.calls) == 1:
            exchange.first.resolve(error=error)
            return
        # One call that is too large or too deep must not take its neighbours with it.
        for call in exchange.calls:
            call.must_go_alone = True
        self._ordered.extendleft(reversed(exchange.calls))

    def requeue(self, exchange: Exchange) -> None:
        """Sends a wait again after the client itself disconnected, which is no failure."""
        self._end(exchange)
        self._waiting.append(exchange.first)

    def connecting_failed(self, error: Exception, now: float) -> None:
        """Choosing a transport failed."""
        if isinstance(error, Unavailable):
            self._excuse_pause(self._waiting, error)
            self._count_failure([*self._ordered, *self._waiting], str(error), now)
            return
        for call in [*self._ordered, *self._waiting]:
            if not call.over_http:
                call.resolve(error=error)
        self._drop_finished()

    def close(self, error: Exception) -> None:
        under_way = [call for exchange in self._under_way for call in exchange.calls]
        for call in [*under_way, *self._ordered, *self._waiting]:
            call.resolve(error=error)

    def _next_is(self, over_http: bool) -> bool:
        while self._ordered and self._ordered[0].abandoned:
            self._ordered.popleft()
        return not self.batch and bool(self._ordered) and self._ordered[0].over_http == over_http

    def _next_batch(self) -> list[Call]:
        """Takes half of the calls in circulation, so that the client and the relay work at once.

        If it took all, batches of one call and of all the rest would alternate, and each side would
        wait for the other.
        """
        half = (len(self._ordered) + self._last_size + 1) // 2
        most = min(max(half, SMALL_BATCH), MAX_BATCH_CALLS)
        first = self._ordered.popleft()
        calls, size = [first], len(first.body)
        if not (first.must_go_alone or first.over_http):
            for call in self._ordered:
                size += len(call.body)
                if len(calls) == most or size > MAX_BATCH_BYTES or call.over_http or call.abandoned:
                    break
                calls.append(call)
            for _ in calls[1:]:
                self._ordered.popleft()
        self._last_size = len(calls)
        return calls

    def _end(self, exchange: Exchange) -> None:
        self._under_way.remove(exchange)
        if exchange is self.batch:
            self.batch = None

    def _retry(self, calls: list[Call], cause: str, now: float) -> None:
        if not calls[0].waits:
            self._ordered.extendleft(reversed(calls))
            self._count_failure(list(self._ordered), cause, now)
        elif not calls[0].abandoned:
            self._waiting += calls
            self._count_failure(calls, cause, now)

    def _excuse_pause(self, calls: list[Call], error: Unavailable) -> None:
        """The time in which a run's own relay is suspended does not count towards `retry_for`."""
        if self._config.own_relay and isinstance(error, NoAnswer):
            for call in [*calls, *self._ordered]:
                call.failing_since = None

    def _count_failure(self, calls: Iterable[Call], cause: str, now: float) -> None:
        config = self._config
        for call in calls:
            call.attempts += 1
            if call.failing_since is None:
                call.failing_since = now
            spent = now - call.failing_since
            if spent >= (min(config.retry_for, KEY_LIFETIME) if call.key else config.retry_for):
                tried = f"{call.attempts} attempt{'s' * (call.attempts > 1)} in {spent:.1f} s"
                address = str(config.http).removesuffix("/rpc")
                message = (
                    f"cannot use the relay at {address} after {tried}: "
                    f"{cause}. Check that the relay runs at that address"
                )
                call.resolve(error=Unavailable(message))
        self._drop_finished()
        if now >= self.not_before:  # Calls that fail together back off only once.
            self.not_before = now + self._delay * _random.uniform(0.5, 1)
            self._delay = min(self._delay * 2, MAX_DELAY, max(config.retry_for / 4, FIRST_DELAY))

    def _drop_finished(self) -> None:
        self._ordered = deque(call for call in self._ordered if not call.done)
        self._waiting = [call for call in self._waiting if not call.done]
