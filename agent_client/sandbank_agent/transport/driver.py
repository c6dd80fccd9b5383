"""Moves calls between the core and the network, on a background thread.

The thread keeps leases alive and retries calls even while the user's code blocks. Other threads
reach it only through a queue of tasks. While mail flows quickly, the user's event loop can take
over the thread's turns, because switching threads costs more than handling a message.
"""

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
from ..waiting import CLOSE_TIMEOUT, Deadline, Pending
from .core import Call, Core, Exchange, result_of
from .http import Http

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Callable
    from typing import Any

    from ..waiting import Waiter
    from .base_relay import BaseRelay
    from .config import Config
    from .websocket import WebSocket


class Driver:
    """Any thread may call the public methods. The background thread starts with the first call.

    The `on_` callbacks run during a turn, so they must not block.
    """

    def __init__(self, config: Config, wait: Waiter) -> None:
        self.config, self.wait = config, wait
        #: Called with the time, at least ten times within one lease.
        self.on_tick: list[Callable[[float], None]] = []
        self.on_push: Callable[[list[dict[str, Any]]], None] = lambda messages: None
        self.on_disconnect: Callable[[], None] = lambda: None
        #: The transport that was chosen last: http or websocket.
        self.transport: str | None = None
        #: Set if the relay has only the base protocol.
        self.base_relay: BaseRelay | None = None

        # Only the thread that holds `_turn_lock` may use these.
        self._turn_lock = threading.Lock()
        self._core, self._http = Core(config), Http(config)
        self._socket: WebSocket | None = None
        self._is_connected = self._is_connecting = self._has_abandoned_waits = False
        self._next_tick = 0.0

        self._lock = threading.Lock()
        self._tasks: deque[Callable[[], object]] = deque()
        self._unfinished: set[Pending] = set()
        self._pid: int | None = None
        self._is_stopping = False
        self._stopped = Pending()
        self._failure: SandbankError | None = None

        self._loop: AbstractEventLoop | None = None
        self._loop_thread: int | None = None
        self._thread_is_needed = threading.Event()

    # Calls

    async def call(self, method: str, params: dict[str, Any]) -> Any:
        """Makes a call and returns its result. Cancelling abandons the call."""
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
        on_answer: Callable[[Any], None] | None = None,
        over_http: bool = False,
    ) -> Call:
        call = Call(method, params, time.monotonic())
        call.on_answer = on_answer
        call.over_http |= over_http
        if self.has_lost_thread:
            raise ClientClosed(
                f"cannot call {method}: a client cannot be used after fork() or while Python is "
                "exiting. Create a new client in the child, and do not call it from a finalizer"
            )
        if not self._schedule(partial(self._core.submit, call)):
            raise self._failure or ClientClosed(f"cannot call {method}: the client is closed")
        return call

    async def result(self, call: Call) -> Any:
        """Waits for a call that goes on even if this wait is cancelled."""
        await self.wait(call, None)
        return call.result()

    def send(self, method: str, params: dict[str, Any]) -> Call | None:
        """Starts a call that closing waits for. Returns None if the client is closed already."""
        with suppress(ClientClosed):
            self.finish_before_closing(call := self.start(method, params))
            return call
        return None

    def finish_before_closing(self, pending: Pending) -> None:
        self._unfinished.add(pending)
        pending.on_done(partial(self._unfinished.discard, pending))

    def abandon(self, call: Call) -> None:
        """The call is not sent, or not sent again. If it is under way it may still take effect."""
        call.abandoned = True
        if call.waits:
            self._schedule(partial(self._end_wait, call))

    # The thread

    @property
    def has_lost_thread(self) -> bool:
        """True after `fork`, and while Python shuts down. A wait would then never end."""
        return self._pid not in (None, os.getpid()) or sys.is_finalizing()

    def tick_now(self) -> None:
        """Takes no lock, so `__del__` may call it."""
        if self._pid == os.getpid():
            self._next_tick = 0.0
            self._wake()

    async def drain(self) -> None:
        """Waits a little for what must finish. If the relay is away, the leases just run out."""
        deadline = Deadline(CLOSE_TIMEOUT)
        while (unfinished := self._unfinished.copy()) and (left := deadline.left()):
            await self.wait(unfinished.pop(), left)

    def stop(self) -> Pending:
        """The result is resolved once the thread has ended."""
        with self._lock:
            self._is_stopping = True
            if self._pid is None:
                self._stopped.resolve()
                return self._stopped
        self.leave_event_loop()
        self._wake()
        return self._stopped

    def join_event_loop(self) -> None:
        """Lets the running event loop take the turns. If it blocks, the thread still ticks."""
        import asyncio

        loop = asyncio.get_running_loop()
        with self._lock, suppress(AttributeError, NotImplementedError):  # It needs epoll or kqueue.
            if self._loop is None and not self._is_stopping:
                # A copy, so that the loop never watches a number that has been closed and reused.
                self._watched = os.dup(self._selector.fileno())
                loop.add_reader(self._watched, self._take_turn_on_loop, True)
                self._loop, self._loop_thread = loop, threading.get_ident()
                self._thread_is_needed.clear()
        self._wake()

    def leave_event_loop(self) -> None:
        with self._lock:
            loop, self._loop, self._loop_thread = self._loop, None, None
            if loop is None:
                return
            watched = self._watched
            self._thread_is_needed.set()

        def stop_watching() -> None:
            loop.remove_reader(watched)
            os.close(watched)

        try:
            loop.call_soon_threadsafe(stop_watching)
        except RuntimeError:  # The loop is closed.
            os.close(watched)

    def _schedule(self, task: Callable[[], object]) -> bool:
        """Has the task run in the next turn. Returns False if there will be none."""
        with self._lock:
            if self._is_stopping:
                return False
            if self._pid is None:
                self._start_thread()
            self._tasks.append(task)
            if len(self._tasks) > 1:
                return True
            loop = self._loop if self._loop_thread == threading.get_ident() else None
        if loop and loop.is_running():
            loop.call_soon(self._take_turn_on_loop, False)
        else:
            self._wake()  # Not under the lock, which is the first thing that the thread needs.
        return True

    def _start_thread(self) -> None:
        self._wakeup_sender, self._wakeup_receiver = socket.socketpair()
        self._wakeup_sender.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._wakeup_receiver, selectors.EVENT_READ)
        threading.Thread(target=self._run, name="sandbank-agent", daemon=True).start()
        self._pid = os.getpid()

    def _wake(self) -> None:
        with suppress(OSError):  # The thread has ended, or has plenty to wake it.
            self._wakeup_sender.send(b"!")

    def _run(self) -> None:
        try:
            while not self._is_stopping:
                with self._turn_lock:
                    self._take_turn(0 if self._loop else self._time_to_next_turn())
                if self._loop:
                    self._thread_is_needed.wait(self._time_to_next_turn())
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            with self._turn_lock:
                self._shut_down()

    def _take_turn_on_loop(self, is_readable: bool) -> None:
        if not self._turn_lock.acquire(blocking=False):
            self._wake()  # The thread has the turn, and may be waiting for input.
            if not (self._loop and self._turn_lock.acquire(timeout=0.005)):
                return
        try:
            if not self._is_stopping:
                self._take_turn(0 if is_readable else None)
        except BaseException as error:  # Such as Ctrl-C, which may have cut a frame in two.
            self._fail(error)
            raise
        finally:
            self._turn_lock.release()

    def _fail(self, error: BaseException) -> None:
        problem = f"the client's connection was ended by {error!r}: make a new client"
        self._failure = SandbankError(problem)
        self.stop()

    def _shut_down(self) -> None:
        closed = ClientClosed("the client was closed before the relay answered")
        with ExitStack() as steps:  # Each step runs even if another fails, the last one first.
            steps.callback(self._stopped.resolve)
            steps.callback(self.on_disconnect)
            steps.callback(self._core.close, self._failure or closed)
            sockets = (self._selector, self._wakeup_sender, self._wakeup_receiver, self._socket)
            for resource in (*sockets, self.base_relay, self._http):
                if resource:
                    steps.callback(resource.close)
            steps.callback(self._run_tasks)

    # One turn

    def _time_to_next_turn(self) -> float:
        now, retry = time.monotonic(), self._core.not_before
        return max(0, (min(self._next_tick, retry) if retry > now else self._next_tick) - now)

    def _take_turn(self, timeout: float | None) -> None:
        """Waits up to `timeout` for input and handles it, then sends. None skips the input."""
        if timeout is not None:
            for key, _ in self._selector.select(timeout):
                if key.fileobj is self._wakeup_receiver:
                    self._wakeup_receiver.recv(1024)
                else:
                    self._use_socket(self._read)
        now = time.monotonic()
        if now >= self._next_tick:
            self._next_tick = now + min(self.config.lease, self.config.silence) / 10
            for on_tick in self.on_tick:
                on_tick(now)
            self._use_socket(lambda ws: ws.check(now))
        if self._tasks:  # Also without a wake-up, since Ctrl-C can come between the two.
            self._run_tasks()
        self._dispatch(time.monotonic())

    def _run_tasks(self) -> None:
        with self._lock:
            tasks, self._tasks = self._tasks, deque()
        for task in tasks:
            task()

    def _dispatch(self, now: float) -> None:
        core = self._core
        if self._has_abandoned_waits and not core.batch:
            self._has_abandoned_waits = False
            if self._socket and self._socket.must_drop_abandoned_waits():
                for exchange in self._disconnect(self._socket):
                    core.requeue(exchange)
        if not (self._is_connected or self._is_connecting) and core.needs_connection(now):
            self._is_connecting = True
            if not _run_in_thread(self._connect):
                self._connect()
        for exchange in core.take(now, self._is_connected):
            if self._socket and not exchange.first.over_http:
                self._socket.send(exchange)
            elif not _run_in_thread(partial(self._post, exchange)):
                if exchange.first.waits:  # On this thread it would hold up the renewals.
                    self._on_post_failed(exchange, Unavailable("no thread could be started"))
                else:
                    self._post(exchange)
        if self._socket and self._socket.needs_flush:
            self._use_socket(self._write)

    def _end_wait(self, call: Call) -> None:
        call.resolve(error=ClientClosed("the wait was cancelled"))  # Others may share the call.
        self._http.drop_abandoned()
        self._has_abandoned_waits = True

    # Connecting and HTTP. These block, so each runs on a thread of its own.

    def _connect(self) -> None:
        try:
            ws = self._open_transport()
        except Exception as error:
            self._schedule(partial(self._on_connect_failed, error))
        else:
            if not self._schedule(partial(self._on_connected, ws)) and ws:
                ws.close()

    def _open_transport(self) -> WebSocket | None:
        """Returns None for HTTP.

        A ping over HTTP comes first. It tells a relay that is down from a path without WebSocket,
        and it keeps `session.auth` from creating a session whose id was mistyped.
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

    def _on_connected(self, ws: WebSocket | None) -> None:
        self._is_connecting, self._is_connected, self._socket = False, True, ws
        self.transport = "websocket" if ws else "http"
        if ws:
            self._selector.register(ws.sock, selectors.EVENT_READ)

    def _on_connect_failed(self, error: Exception) -> None:
        self._is_connecting = False
        self._core.connecting_failed(error, time.monotonic())

    def _post(self, exchange: Exchange) -> None:
        try:
            replies = (self.base_relay or self._http).post(exchange)
        except Exception as error:
            self._schedule(partial(self._on_post_failed, exchange, error))
        else:
            self._schedule(lambda: self._core.answered(exchange, replies, time.monotonic()))

    def _on_post_failed(self, exchange: Exchange, error: Exception) -> None:
        if not (self._socket or exchange.first.abandoned):
            self._is_connected = False  # The server that answers next may well take WebSocket.
        self._core.refused(exchange, error, time.monotonic())

    # The WebSocket

    def _use_socket(self, action: Callable[[WebSocket], None]) -> None:
        if ws := self._socket:
            try:
                action(ws)
            except OSError as error:
                with suppress(OSError):
                    self._read(ws)  # A write can fail while the reason is still unread.
                for exchange in self._disconnect(ws):
                    self._core.failed(exchange, f"WebSocket: {error}", time.monotonic())

    def _read(self, ws: WebSocket) -> None:
        for exchange, replies in ws.read(self.on_push):
            self._core.answered(exchange, replies, time.monotonic())

    def _write(self, ws: WebSocket) -> None:
        was_behind = ws.is_behind
        ws.flush()
        if ws.is_behind != was_behind:
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if ws.is_behind else 0)
            self._selector.modify(ws.sock, events)

    def _disconnect(self, ws: WebSocket) -> list[Exchange]:
        """Returns the exchanges that the socket left unanswered."""
        self._socket, self._is_connected = None, False
        self._selector.unregister(ws.sock)
        ws.close()
        self.on_disconnect()
        self._wake()  # The calls that were queued behind these need another turn.
        return list(ws.exchanges.values())


def _run_in_thread(job: Callable[[], None]) -> bool:
    """Returns False at a sandbox's limit of processes, and in Python 3.12's `atexit` handlers."""
    try:
        threading.Thread(target=job, name="sandbank-agent-request", daemon=True).start()
    except RuntimeError:
        return False
    return True
