"""One call, as the method that serves it sees it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from .. import limits
from ..rpc import errors, frames
from ..rpc.errors import RpcError
from ..store.steps import Op, Outcome, Step
from .scope import Scope, Stale, revocation_topic

if TYPE_CHECKING:
    from .connection import Connection

T = TypeVar("T")

_RETRIES = 100


class Plan(Struct):
    """What a method returns if it is one step with a small result.

    Such a call needs no task and holds back no later one, so a whole batch shares a commit.
    """

    step: Step
    answer: Callable[[Outcome], object] = lambda _: frames.OK


class Exchange:
    """The responses to one frame. `deliver` gets it when the last of its calls has ended."""

    __slots__ = ("began", "deliver", "frame", "responses", "size", "statuses", "unanswered")

    def __init__(self, frame: frames.Frame, deliver: Callable[["Exchange"], None]) -> None:
        self.frame, self.deliver = frame, deliver
        self.unanswered = len(frame.requests)
        self.responses: list[bytes] = []
        self.statuses: list[int] = []  # of the calls that failed
        self.size = 0
        self.began: float | None = monotonic()  # None once a call has waited

    def check_room(self) -> None:
        if self.size > limits.BATCH_RESPONSE_BYTES:
            what = "bytes in the response to one batch"
            raise errors.over_limit(what, limits.BATCH_RESPONSE_BYTES, "repeat this call alone")


class Call(Scope):
    __slots__ = ("connection", "exchange", "id", "request")

    def __init__(
        self, connection: "Connection", exchange: Exchange, request: frames.Request | None
    ) -> None:
        self.committer, self.caller = connection.node.committer, connection.caller
        self.connection, self.exchange, self.conflicts = connection, exchange, 0
        self.request, self.id = request, request.id if request else frames.NULL

    def plan(self, *ops: Op[Any]) -> Plan:
        """One step, answered with `{ok}`."""
        return Plan(self.caller.step(ops))

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Starts over for as long as others change what the attempt has read."""
        for _ in range(_RETRIES):
            with suppress(Stale):
                return await attempt()
            self.conflicts += 1
        raise errors.unavailable("Too many others are changing the same thing")

    async def until(
        self,
        attempt: Callable[[], Awaitable[T]],
        done: Callable[[T], object],
        wait: float,
        topics: Sequence[str],
    ) -> T:
        """Repeats `attempt` whenever a topic wakes, and returns its last result.

        That is when it is `done` or `wait` milliseconds have passed, and also when the connection
        closes, the caller's token is revoked or the relay stops. No attempt starts after that.
        """
        if self.connection.gone:
            raise errors.unavailable()
        if wait <= 0:
            return await self.retrying(attempt)
        deadline = asyncio.get_running_loop().time() + min(wait, limits.WAIT_MS) / 1000
        with self._listening([*topics, revocation_topic(self.caller.name)]) as woken:
            result = await self.retrying(attempt)
            if done(result):
                return result
            with self._waiting():
                while not done(result) and await self._sleep(woken, deadline):
                    self.exchange.check_room()
                    try:
                        result = await self.retrying(attempt)
                    except RpcError as error:
                        if error.reason != "unauthorized":
                            raise
                        break
        return result

    async def _sleep(self, woken: asyncio.Event, deadline: float) -> bool:
        if not self.connection.ending:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await woken.wait()
                woken.clear()
                return not self.connection.ending
        return False

    @contextmanager
    def _listening(self, topics: list[str]) -> Iterator[asyncio.Event]:
        woken = asyncio.Event()
        connection, session = self.connection, self.caller.session
        connection.sleepers.add(woken)
        for topic in topics:
            connection.node.wakeups.listen(session, topic, woken.set)
        try:
            yield woken
        finally:
            connection.sleepers.remove(woken)
            for topic in topics:
                connection.node.wakeups.forget(session, topic, woken.set)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        waits = self.connection.node.waits
        who = (self.caller.session, self.caller.nonce)
        if waits[who] >= limits.WAITS_OF_CALLER:
            what = "waiting calls of one caller"
            raise errors.over_limit(what, limits.WAITS_OF_CALLER, "let one of them end first")
        waits[who] += 1
        self.exchange.began = None
        self.connection.step_aside(self)
        try:
            yield
        finally:
            waits[who] -= 1
            if not waits[who]:
                del waits[who]
