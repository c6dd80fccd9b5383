"""The I/O thread. It alone touches the core, and it keeps going while the user's code blocks."""

from __future__ import annotations

import os
import selectors
import socket
import sys
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from functools import partial

from ..errors import ClientClosed, MethodNotFound, SandbankError, Unavailable
from ..waiting import FAREWELL, Deadline, Pending
from .core import Call, Core, Exchange, result_of
from .http import Http

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..waiting import Waiter
    from .base_relay import BaseRelay
    from .config import Config
    from .websocket import WebSocket


class Driver:
    """Public methods are for any thread. The thread starts with the first call."""

    def __init__(self, config: Config, wait: Waiter) -> None:
        self.config, self.wait = config, wait
        #: These run on the I/O thread, several times within one lease.
        self.on_tick: list[Callable[[float], None]] = []
        self._next_tick = 0.0
        #: The transport chosen last.
        self.transport: str | None = None
        self._core, self._http = Core(config), Http(config)
        self._socket: WebSocket | None = None
        #: Set if the relay has only the base protocol.
        self.base_relay: BaseRelay | None = None
        #: Set if the I/O thread has ended with an exception.
        self.failure: SandbankError | None = None
        self._routed = self._routing = self._tidy = False
        self._tasks: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self._unfinished: set[Pending] = set()
        self._stopping = False
        self._stopped = Pending()
        self._pid: int | None = None

    @property
    def gone(self) -> bool:
        """Whether the thread is gone without having stopped, so that a wait would never end."""
        return self._pid not in (None, os.getpid()) or sys.is_finalizing()

    async def call(self, method: str, params: dict[str, Any]) -> Any:
        call = self.start(method, params)
        try:
            await self.wait(call, None)
        except BaseException:
            self.abandon(call)
            raise
        return call.result()

    def start(
        self,
        method: str,
        params: dict[str, Any],
        then: Callable[[Any], None] | None = None,
        over_http: bool = False,
    ) -> Call:
        call = Call(method, params, time.monotonic())
        call.then = then
        call.over_http |= over_http
        if self.gone:
            raise ClientClosed(
                f"cannot call {method}: a client outlives neither fork() nor the end of Python. "
                "Make a new one in a child, and call it from no finalizer"
            )
        if not self._soon(partial(self._core.submit, call)):
            raise self.failure or ClientClosed(f"cannot call {method}: the client is closed")
        return call

    def send(self, method: str, params: dict[str, Any]) -> Call | None:
        """Starts a call that no cancellation stops. Returns None if the client is closed."""
        with suppress(ClientClosed):
            self.finish_before_closing(call := self.start(method, params))
            return call
        return None

    def finish_before_closing(self, pending: Pending) -> None:
        self._unfinished.add(pending)
        pending.on_done(partial(self._unfinished.discard, pending))

    async def drain(self) -> None:
        """Waits a little for what must finish. If the relay is away, the leases just run out."""
        deadline = Deadline(FAREWELL)
        while (unfinished := self._unfinished.copy()) and (left := deadline.left()):
            await self.wait(unfinished.pop(), left)

    def abandon(self, call: Call) -> None:
        """It is not sent, or not sent again. If it is under way it may still take effect."""
        call.abandoned = True
        if call.waits:
            self._soon(partial(self._end_wait, call))

    def tick_now(self) -> None:
        """Takes no lock, so a finalizer may call it."""
        if self._pid == os.getpid():
            self._next_tick = 0.0
            self._ring()

    def stop(self) -> Pending:
        with self._lock:
            self._stopping = True
            if self._pid is None:
                self._stopped.resolve()
            else:
                self._ring()
        return self._stopped

    def _soon(self, task: Callable[[], object]) -> bool:
        with self._lock:
            if self._stopping:
                return False
            if self._pid is None:
                self._bell, self._ear = socket.socketpair()
                self._bell.setblocking(False)
                self._selector = selectors.DefaultSelector()
                self._selector.register(self._ear, selectors.EVENT_READ)
                threading.Thread(target=self._run, name="sandbank-agent", daemon=True).start()
                self._pid = os.getpid()
            self._tasks.append(task)
            is_first = len(self._tasks) == 1
        if is_first:
            self._ring()  # not under the lock, which is the first thing the woken thread needs
        return True

    def _ring(self) -> None:
        with suppress(OSError):  # the thread has ended, or has plenty to wake it
            self._bell.send(b"!")

    def _run(self) -> None:
        interval = min(self.config.lease, self.config.silence) / 10
        try:
            while not self._stopping:
                now = time.monotonic()
                if now >= self._next_tick:
                    self._next_tick = now + interval
                    for on_tick in self.on_tick:
                        on_tick(now)
                    self._on_socket(lambda ws: ws.check(time.monotonic()))
                self._dispatch(now)
                tick, resume = self._next_tick, self._core.not_before
                timeout = (min(tick, resume) if resume > now else tick) - now
                for key, _ in self._selector.select(timeout):
                    if key.fileobj is self._ear:
                        self._ear.recv(1024)
                    else:
                        self._on_socket(self._read)
                if self._tasks:  # rung for or not: Ctrl-C can come between a task and its ring
                    self._run_tasks()
        except BaseException as error:
            self.failure = SandbankError(
                f"the client's background thread failed with {error!r}: make a new client"
            )
            raise
        finally:
            self._shut_down()

    def _run_tasks(self) -> None:
        with self._lock:
            tasks, self._tasks = self._tasks, deque()
        for task in tasks:
            task()

    def _shut_down(self) -> None:
        with self._lock:
            self._stopping = True
        closed = ClientClosed("the client was closed before the relay answered")
        with ExitStack() as steps:  # Each step runs even if another fails, the last one first.
            steps.callback(self._stopped.resolve)
            steps.callback(self._core.close, self.failure or closed)
            sockets = (self._selector, self._bell, self._ear, self._socket)
            for resource in (*sockets, self.base_relay, self._http):
                if resource:
                    steps.callback(resource.close)
            for task in reversed(self._tasks):
                steps.callback(task)

    def _dispatch(self, now: float) -> None:
        if self._tidy and not self._core.batch:
            self._tidy = False
            if self._socket and self._socket.cluttered():
                for exchange in self._hang_up(self._socket):
                    self._core.recall(exchange)
        if not (self._routed or self._routing) and self._core.needs_route(now):
            self._routing = True
            if not _in_background(self._route):
                self._route()
        for exchange in self._core.take(now, self._routed):
            if self._socket and not exchange.first.over_http:
                self._socket.send(exchange)
            elif not _in_background(partial(self._post, exchange)):
                if exchange.first.waits:  # on this thread it would hold up the renewals
                    self._post_failed(exchange, Unavailable("no thread could be started"))
                else:
                    self._post(exchange)
        self._on_socket(self._write)

    def _post(self, exchange: Exchange) -> None:
        try:
            replies = (self.base_relay or self._http).post(exchange)
        except Exception as error:
            self._soon(partial(self._post_failed, exchange, error))
        else:
            self._soon(lambda: self._core.answered(exchange, replies, time.monotonic()))

    def _post_failed(self, exchange: Exchange, error: Exception) -> None:
        if not (self._socket or exchange.first.abandoned):
            self._routed = False  # whatever serves next may well take WebSocket
        self._core.refused(exchange, error, time.monotonic())

    def _route(self) -> None:
        try:
            ws = self._choose()
        except Exception as error:
            self._soon(partial(self._route_failed, error))
        else:
            if not self._soon(partial(self._route_chosen, ws)) and ws:
                ws.close()

    def _choose(self) -> WebSocket | None:
        """Asks over HTTP first, which tells a relay that is down from a path without WebSocket.

        It also keeps a mistyped session from being created, as `session.auth` would do.
        """
        now = time.monotonic()
        try:
            result_of(self._http.post(Exchange([Call("session.ping", {}, now)], now)))
        except MethodNotFound:
            from .base_relay import BaseRelay, lacks

            if self.config.transport == "websocket":  # It would push mail that nobody asked for.
                raise lacks('WebSocket that this client can use (set transport="http")') from None
            self.base_relay = self.base_relay or BaseRelay(self._http)
            return None
        self.base_relay = None
        if self.config.transport == "http":
            return None

        from .websocket import WebSocket  # Imported late, because no shell command needs it.

        if self.config.transport == "websocket":
            return WebSocket(self.config)
        with suppress(SandbankError):
            return WebSocket(self.config)
        return None

    def _route_failed(self, error: Exception) -> None:
        self._routing = False
        self._core.no_route(error, time.monotonic())

    def _route_chosen(self, ws: WebSocket | None) -> None:
        self._routing, self._routed, self._socket = False, True, ws
        self.transport = "websocket" if ws else "http"
        if ws:
            self._selector.register(ws.sock, selectors.EVENT_READ)

    def _end_wait(self, call: Call) -> None:
        call.resolve(error=ClientClosed("the wait was given up"))  # for any others who share it
        self._http.drop_abandoned()
        self._tidy = True

    def _on_socket(self, action: Callable[[WebSocket], None]) -> None:
        if ws := self._socket:
            try:
                action(ws)
            except OSError as error:
                with suppress(OSError):
                    self._read(ws)  # a write can fail while the reason is still unread
                for exchange in self._hang_up(ws):
                    self._core.failed(exchange, f"WebSocket: {error}", time.monotonic())

    def _read(self, ws: WebSocket) -> None:
        for exchange, replies in ws.read():
            self._core.answered(exchange, replies, time.monotonic())

    def _write(self, ws: WebSocket) -> None:
        was_behind = ws.behind
        ws.flush()
        if ws.behind != was_behind:
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if ws.behind else 0)
            self._selector.modify(ws.sock, events)

    def _hang_up(self, ws: WebSocket) -> list[Exchange]:
        """Returns what it left unanswered."""
        self._socket, self._routed = None, False
        self._selector.unregister(ws.sock)
        ws.close()
        self._soon(lambda: None)  # another turn, for the calls that were queued behind these
        return list(ws.exchanges.values())


def _in_background(job: Callable[[], None]) -> bool:
    """False at a sandbox's limit of processes, and in the `atexit` handlers of Python 3.12."""
    try:
        threading.Thread(target=job, name="sandbank-agent-request", daemon=True).start()
    except RuntimeError:
        return False
    return True
