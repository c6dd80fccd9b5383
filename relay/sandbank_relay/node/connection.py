"""A connection (one WebSocket, or one HTTP request) and its calls.

The calls take effect in the order in which they were sent, except that a call which waits lets
later calls pass.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from time import monotonic
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from msgspec import Struct

from .. import limits, logs
from ..rpc import errors, frames
from ..rpc.errors import RpcError
from ..rpc.frames import Frame, Request
from ..rpc.table import METHODS, Access, Method, Transport
from ..store.steps import Op, Outcome, Refusal, Step
from .committer import OnOutcome
from .node import Node
from .scope import Caller, Scope, Stale, checked, revocation_topic

logger = logs.logger_for(__name__)

T = TypeVar("T")

NOBODY = Caller("")  # the caller of a connection that has not authenticated
_MANAGING = (Access.MANAGE, Access.AUDIT)
_CHANGING = (Access.ACT, Access.MANAGE)
_RETRIES = 100
_VERIFY_AGAIN_SECONDS = 0.5
_GROUP_CALLS = 64
_GROUP_BYTES = 128 * 1024  # estimated from the average size of the batch's calls


class Plan(Struct):
    """What a method returns if its work is one step with a small result.

    Such a call needs no task and does not hold back later calls, so a whole batch shares a commit.
    """

    step: Step
    answer: Callable[[Outcome], object] = lambda _: frames.OK


class Exchange:
    """Collects the responses to one frame, and calls `deliver` once all its calls have ended."""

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
            raise errors.over_limit(what, limits.BATCH_RESPONSE_BYTES, "send this call by itself")


class Call(Scope):
    """One call, as the method that serves it sees it."""

    __slots__ = ("connection", "exchange", "id", "request")

    def __init__(
        self, connection: "Connection", exchange: Exchange, request: frames.Request | None
    ) -> None:
        self.committer, self.caller = connection.node.committer, connection.caller
        self.connection, self.exchange, self.conflicts = connection, exchange, 0
        self.request, self.id = request, request.id if request else frames.NULL

    @property
    def node(self) -> Node:
        return self.connection.node

    def plan(self, *ops: Op[Any]) -> Plan:
        """Returns a plan of these operations, whose answer is `{"ok": true}`."""
        return Plan(self.caller.step(ops))

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Runs `attempt` again each time another caller has changed what it read."""
        for _ in range(_RETRIES):
            with suppress(Stale):
                return await attempt()
            self.conflicts += 1
        raise errors.unavailable("Too many other calls are changing the same data at once")

    async def until(
        self,
        attempt: Callable[[], Awaitable[T]],
        done: Callable[[T], object],
        wait: float,
        topics: Sequence[str],
    ) -> T:
        """Repeats `attempt` whenever a topic wakes, and returns its last result.

        It stops when the result is `done`, `wait` milliseconds have passed, the connection closes,
        the caller's token is revoked or the relay stops. No attempt starts after that.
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
        connection.waiters.add(woken)
        for topic in topics:
            connection.node.wakeups.listen(session, topic, woken.set)
        try:
            yield woken
        finally:
            connection.waiters.remove(woken)
            for topic in topics:
                connection.node.wakeups.forget(session, topic, woken.set)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        waits = self.node.waits
        who = (self.caller.session, self.caller.nonce)
        if waits[who] >= limits.WAITS_OF_CALLER:
            what = "waiting calls of one caller"
            raise errors.over_limit(what, limits.WAITS_OF_CALLER, "let one of them end first")
        waits[who] += 1
        self.exchange.began = None
        self.connection.let_later_calls_pass(self)
        try:
            yield
        finally:
            waits[who] -= 1
            if not waits[who]:
                del waits[who]


class Credentials(NamedTuple):
    session: str | None = None
    token: str | None = None
    name: str | None = None


class WebSocket(Protocol):
    """The sending side of a WebSocket."""

    @property
    def unsent(self) -> int: ...

    def send(self, *items: bytes) -> None:
        """Sends in the next turn of the event loop, with whatever else is ready by then."""

    def send_now(self, *items: bytes) -> None:
        """Sends in this turn of the event loop, and so ahead of other sockets' output."""

    def when_drained(self, callback: Callable[[], object]) -> None:
        """Calls back once, when less than `limits.PUSH_BYTES` is unsent."""

    def start_base_push(self, since: int) -> None:
        """Starts the base protocol's notifications, with the first event after `since`."""

    def close(self, code: int, reason: str) -> None: ...


class Connection:
    """Runs one peer's calls in order.

    An HTTP request has no `socket`. It passes `on_wait` to learn when one of its calls waits.
    """

    def __init__(
        self,
        node: Node,
        credentials: Credentials,
        socket: WebSocket | None = None,
        on_wait: Callable[[], None] | None = None,
    ) -> None:
        self.node, self.credentials, self.socket = node, credentials, socket
        self.caller = NOBODY
        self.batching = False  # responses and notifications may share a frame
        self.ending = node.draining  # no call may wait any more
        self.gone = False
        self.open_calls = 0
        self.waiters: set[asyncio.Event] = set()
        self.streams: dict[str, Callable[[], None]] = {}  # for each kind of push, what stops it
        self._on_wait = on_wait
        self._allowed: dict[str, Method] = {}  # what this caller is known to be permitted
        self._transport = Transport.SOCKET if socket else Transport.HTTP
        self._queue: deque[tuple[list[Request | None], Exchange]] = deque()
        self._blocker: Call | None = None  # the call that holds back those in the queue
        self._blocker_work: Callable[[], Awaitable[object]] | None = None  # until it starts
        self._plans = 0  # calls whose one step is on its way to the store
        self._close_frame: tuple[int, str] | None = None
        node.connections.add(self)

    def admit(self, caller: Caller) -> None:
        if self.gone:
            return
        self.caller = caller
        self._allowed.clear()
        self.node.presence.enter(caller, at_once=self.socket is not None)
        if self.socket:
            self.node.wakeups.listen(caller.session, revocation_topic(caller.name), self._verify)
            self._verify()

    def receive(self, frame: Frame, deliver: Callable[[Exchange], None]) -> None:
        exchange = Exchange(frame, deliver)
        self.open_calls += len(frame.requests)
        if frame.is_batch:
            self._queue += [(group, exchange) for group in _groups(frame)]
        else:
            self._queue.append((frame.requests, exchange))
        self._advance()

    def let_later_calls_pass(self, call: Call) -> None:
        """Lets later calls go ahead of one that waits."""
        if self._on_wait:
            self._on_wait()
        self._release(call)

    def end(self, code: int, reason: str) -> None:
        """Ends the waits as if they had timed out, then closes the socket."""
        self._close_frame = self._close_frame or (code, reason)
        self._stop()
        self._close_if_idle()

    def push_with(self, prepare: Callable[[], tuple[Step, OnOutcome] | None]) -> None:
        """Adds a step that pushes messages to the end of the next commit.

        If `prepare` or the step's callback raises, the socket is closed. Its client then connects
        again, where it would otherwise wait for pushes that never come.
        """

        def submit() -> None:
            try:
                if prepared := prepare():
                    self.node.committer.submit(prepared[0], partial(finish, prepared[1]))
            except Exception:
                self.end_after_fault()

        def finish(then: OnOutcome, outcome: Outcome) -> None:
            try:
                then(outcome)
            except Exception:
                self.end_after_fault()

        self.node.committer.before_commit(submit)

    def end_after_fault(self) -> None:
        """Logs the exception that is being handled, and closes the socket."""
        logger.exception("Pushing to a socket failed")
        self.end(1011, "Internal error: connect again")

    def close(self) -> None:
        """Notes that the peer has gone.

        Calls that it has sent still take effect, unless they would take a message, lock or job.
        """
        if self.gone:
            return
        self.gone = True
        self._stop()
        self.node.connections.remove(self)
        if (caller := self.caller) is not NOBODY:
            self.node.presence.leave(caller)
            if self.socket:
                self.node.wakeups.forget(
                    caller.session, revocation_topic(caller.name), self._verify
                )

    def _stop(self) -> None:
        self.ending = True
        for waiter in self.waiters:
            waiter.set()
        while self.streams:
            self.streams.popitem()[1]()

    def _close_if_idle(self) -> None:
        if self._close_frame and self.socket and not self.open_calls:
            self.socket.close(*self._close_frame)

    def _verify(self) -> None:
        if not self.ending:
            self.node.committer.submit(self.caller.step(()), self._verified)

    def _verified(self, outcome: Outcome) -> None:
        if outcome.refusal is Refusal.REVOKED:
            self.end(1000, "The token is revoked")
        elif outcome.refusal is Refusal.UNAVAILABLE:
            asyncio.get_running_loop().call_later(_VERIFY_AGAIN_SECONDS, self._verify)

    def _advance(self) -> None:
        while self._queue and self._blocker is None:
            requests, exchange = self._queue.popleft()
            call = Call(self, exchange, requests[0])
            if len(requests) == 1:
                try:
                    self._start(call, requests[0])
                except Exception as error:
                    self._fail(call, error)
            elif not self._start_group(call, cast(list[Request], requests)):
                self._queue.extendleft([([request], exchange) for request in reversed(requests)])

    def _start_group(self, call: Call, requests: list[Request]) -> bool:
        """Starts calls of one method together. Returns False if they must start one by one."""
        try:
            method = self._allowed.get(name := requests[0].method) or self._permitted(name)
            call.exchange.check_room()
            if not (method.group_handler and (params := method.params.read_all(requests))):
                return False
            plan: Plan | None = method.group_handler(call, params)
        except Exception:  # each call then meets the same error, and is answered with it
            return False
        if plan:
            self._plans += 1
            then = partial(self._group_committed, call.exchange, requests, plan.answer)
            self.node.committer.submit(plan.step, then)
        return bool(plan)

    def _start(self, call: Call, request: Request | None) -> None:
        if request is None:
            raise frames.not_a_request()
        method = self._allowed.get(request.method) or self._permitted(request.method)
        call.exchange.check_room()
        params = method.params.read(request.params)
        if method.is_plan:
            plan: Plan = method.handler(call, params)
            self._plans += 1
            self.node.committer.submit(plan.step, partial(self._committed, call, plan.answer))
        else:
            self._blocker = call
            self._blocker_work = partial(method.handler, call, params)
            self._run_blocker()

    def _permitted(self, name: str) -> Method:
        method, caller = METHODS.get(name), self.caller
        if caller is NOBODY and not (method and method.access is Access.OWN):
            if self.socket:
                raise RpcError(errors.INVALID_REQUEST, "Call session.auth to authenticate first")
            raise errors.unauthorized()
        if method is None:
            raise RpcError(errors.UNKNOWN_METHOD, f"Unknown method: {name[:100]}")
        if method.transport is not Transport.BOTH and method.transport is not self._transport:
            other = "HTTP" if self.socket else "a WebSocket"
            raise RpcError(errors.UNKNOWN_METHOD, f"{name} works only over {other}")
        if method.access in _MANAGING and not (caller.manages or caller.is_viewer):
            raise errors.refused("forbidden", f"Only the orchestrator may call {name}")
        if not caller.nonce and method.access in _CHANGING:
            if caller.is_viewer:
                raise errors.refused("forbidden", f"The viewer token may not call {name}")
            raise errors.refused("closed", "The session is closed, and can only be read")
        self._allowed[name] = method
        return method

    def _run_blocker(self) -> None:
        """Starts the blocking call, once no call before it can still need a retry."""
        if self._blocker and self._blocker_work and not self._plans:
            self.node.spawn(self._run(self._blocker, self._blocker_work))
            self._blocker_work = None

    async def _run(self, call: Call, handler: Callable[[], Awaitable[object]]) -> None:
        try:
            self._succeed(call, await call.retrying(handler))
        except Exception as error:
            self._fail(call, error)
        self._release(call)

    def _release(self, call: Call) -> None:
        if self._blocker is call:
            self._blocker = None
            self._advance()

    def _committed(self, call: Call, answer: Callable[[Outcome], Any], outcome: Outcome) -> None:
        self._plans -= 1
        try:
            self._succeed(call, answer(checked(outcome)))
        except Exception as error:
            self._fail(call, error)
        if self._blocker_work:
            self._run_blocker()

    def _group_committed(
        self,
        exchange: Exchange,
        requests: list[Request],
        answer: Callable[[Outcome], Any],
        outcome: Outcome,
    ) -> None:
        self._plans -= 1
        try:
            results: list[bytes | Exception] = answer(checked(outcome))
        except Exception as error:
            results = [error] * len(requests)
        responses, succeeded = [], 0
        for request, result in zip(requests, results, strict=True):
            if isinstance(result, bytes):
                succeeded += 1
                if request.id:
                    responses.append(frames.SUCCESS % (request.id, result))
            else:
                self._respond(exchange, responses, succeeded)
                responses, succeeded = [], 0
                self._fail(Call(self, exchange, request), result)
        self._respond(exchange, responses, succeeded)
        if self._blocker_work:
            self._run_blocker()

    def _succeed(self, call: Call, result: object) -> None:
        self._respond(call.exchange, [frames.success(call.id, result)] if call.id else [], 1)

    def _fail(self, call: Call, problem: Exception) -> None:
        if isinstance(problem, RpcError):
            error = problem
            if logger.isEnabledFor(logging.INFO):
                logger.info("A call was refused", extra=self._about(call, reason=error.cause))
        else:
            logger.error("A call failed", exc_info=problem, extra=self._about(call))
            error = errors.internal()
        overtakers = self._take_unstarted() if error.reason == "unavailable" else []
        for failed in [call, *overtakers]:
            self.node.metrics.note_error(failed.request, error)
            failed.exchange.statuses.append(error.status)
            responses = [frames.failure(failed.id, error)] if failed.id else []
            self._respond(failed.exchange, responses, 1)

    def _about(self, call: Call, **more: str) -> dict[str, object]:
        """Returns log fields. Unknown methods and callers are left out: they may be secrets."""
        if self.caller is not NOBODY:
            more |= {"session": self.caller.session, "agent": self.caller.name}
        return logs.fields(method=self.node.metrics.method_of(call.request), **more)

    def _take_unstarted(self) -> list[Call]:
        """Removes and returns the queued calls, which would overtake an earlier call's retry."""
        calls = [
            Call(self, exchange, request) for group, exchange in self._queue for request in group
        ]
        self._queue.clear()
        if self._blocker and self._blocker_work:
            calls.insert(0, self._blocker)
            self._blocker = self._blocker_work = None
        return calls

    def _respond(self, exchange: Exchange, responses: list[bytes], calls: int) -> None:
        """Ends this many calls. Those that were sent as notifications have no response."""
        if not calls:
            return
        exchange.responses += responses
        for response in responses:
            exchange.size += len(response)
        self.open_calls -= calls
        exchange.unanswered -= calls
        if not exchange.unanswered:
            self.node.metrics.note_frame(exchange.frame.requests, exchange.began)
            exchange.deliver(exchange)
            self._close_if_idle()


def _groups(frame: Frame) -> Iterator[list[Request | None]]:
    """Cuts a batch into runs of one method. A run is committed whole, so it is kept small."""
    most = min(_GROUP_CALLS, max(1, _GROUP_BYTES * len(frame.requests) // frame.size))
    for name, same in groupby(frame.requests, lambda request: request and request.method):
        run, size = list(same), most if name else 1
        for first in range(0, len(run), size):
            yield run[first : first + size]
