"""Deadlines, results that another thread hands over, and the two ways to wait for such a result.

The client is written once, as coroutines that await nothing but a `Waiter`. With `suspend` as the
waiter they are ordinary asyncio code. With `block` they never yield, so `run_blocking` can run them
without an event loop.
"""

from __future__ import annotations

import math
import os
import threading
import time
from functools import partial

from .errors import ConfigError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future
    from collections.abc import Awaitable, Callable, Coroutine
    from typing import Any, Optional, TypeVar

    T = TypeVar("T")
    Waiter = Callable[["Pending", Optional[float]], Awaitable[None]]

#: The longest that the client asks the relay to wait. Over HTTP, silence shows only after it.
POLL = 10.0
#: How long the client waits to give something back. After that it leaves the lease to run out.
CLOSE_TIMEOUT = 3.0
#: Time for the relay to see that a poll has disconnected. Until then the poll could still take
#: what the client gives back.
DISCONNECT_DELAY = 0.25


def milliseconds(seconds: float) -> int:
    if not math.isfinite(seconds):
        raise ConfigError(f"expected a number of seconds, got {seconds!r}")
    return math.ceil(seconds * 1000)


class Deadline:
    """The end of a wait of `timeout` seconds. With None, the wait has no end."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and math.isnan(timeout):
            raise ConfigError("timeout must be a number of seconds or None, not nan")
        self._end = math.inf if timeout is None else time.monotonic() + timeout

    def left(self) -> float:
        return max(0, self._end - time.monotonic())

    def poll(self) -> float:
        """How long the next poll should wait."""
        return min(POLL, self.left())

    def passed(self) -> bool:
        return time.monotonic() >= self._end


_lock = threading.Lock()


def _replace_lock() -> None:
    """A child of `fork` would wait for ever for a lock that another thread held."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_replace_lock)


class Pending:
    """A thread-safe future. The standard one would make every shell command import `logging`."""

    done = False
    value: Any = None
    error: BaseException | None = None

    def __init__(self) -> None:
        self._callbacks: list[Callable[[], object]] = []

    def on_done(self, callback: Callable[[], object]) -> None:
        with _lock:
            if not self.done:
                self._callbacks.append(callback)
                return
        callback()

    def resolve(self, value: Any = None, error: BaseException | None = None) -> None:
        with _lock:
            self.value, self.error, self.done = value, error, True
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self.value


async def block(pending: Pending, timeout: float | None) -> None:
    gate = threading.Lock()
    gate.acquire()
    pending.on_done(gate.release)
    gate.acquire(timeout=-1 if timeout is None else timeout)


async def call_back(function: Callable[[T], Any], argument: T) -> Any:
    """Calls a user's function, which may be a plain one or a coroutine function."""
    result = function(argument)
    return await result if hasattr(result, "__await__") else result


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    coroutine.close()
    raise TypeError(
        "the blocking Client cannot run an async function: give it a plain one, or use connect()"
    )


#: The futures on which tasks are waiting for the client.
suspended: set[Future[None]] = set()


async def suspend(pending: Pending, timeout: float | None) -> None:
    import asyncio

    future = asyncio.get_running_loop().create_future()
    pending.on_done(partial(_wake, future, threading.get_ident()))
    if timeout is not None:
        await asyncio.wait([future], timeout=timeout)
        return
    suspended.add(future)
    try:
        await future
    finally:
        suspended.discard(future)


# Waking a loop from another thread costs a system call, so the answers of a batch share one.
_ready: dict[AbstractEventLoop, list[Future[None]]] = {}


def _wake(future: Future[None], thread: int) -> None:
    loop = future.get_loop()
    if thread == threading.get_ident() and loop.is_running():
        if not future.done():
            future.set_result(None)
        return
    with _lock:
        futures = _ready.setdefault(loop, [])
        futures.append(future)
        if len(futures) > 1:
            return
    try:
        loop.call_soon_threadsafe(_wake_ready, loop)
    except RuntimeError:  # The loop is closed, so nobody waits.
        _ready.pop(loop, None)


def _wake_ready(loop: AbstractEventLoop) -> None:
    with _lock:
        futures = _ready.pop(loop)
    for future in futures:
        if not future.done():
            future.set_result(None)
