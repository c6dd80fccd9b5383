"""Locks on paths.

The relay makes agents exclude each other. This module does the same for the tasks and threads that
share one client.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from contextvars import ContextVar

from .errors import LockLost
from .idleness import Polls
from .leases import Lease
from .waiting import CLOSE_TIMEOUT, DISCONNECT_DELAY, Deadline, Pending, run_blocking
from .wire import lock_key

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .leases import Leases
    from .transport.core import Call

#: The locks whose `with` blocks enclose the running code. A new task inherits them.
_enclosing: ContextVar[tuple[_PathLease, ...]] = ContextVar("sandbank_locks", default=())


def overlap(one: str, other: str) -> bool:
    """Whether one of two results of `lock_key` covers the other."""
    return one.startswith(other) or other.startswith(one)


class _PathLease(Lease):
    def __init__(self, leases: Leases, path: str) -> None:
        super().__init__(leases)
        self.path, self.key, self.fence = path, lock_key(path), 0
        #: Resolved once other tasks and threads of this client may lock the path.
        self.released = Pending()
        self.release: Call | None = None
        self._request: Call | None = None
        self._ended = False

    async def acquire(self, timeout: float | None) -> None:
        leases, deadline = self.leases, Deadline(timeout)
        late = f"cannot lock {self.path!r} within the timeout"
        while blocker := self._reserve():
            if deadline.passed():
                holder = "another task or thread of this client"
                raise TimeoutError(f"{late}: {holder} holds {blocker.path!r}")
            await leases.driver.wait(blocker.released, deadline.poll())
        wait, idle = 0.0, None
        with Polls(leases.driver, deadline.left()) as polls:
            while True:
                with leases.mutex:
                    self._check_wanted()
                    self._request = call = leases.request(*self.renewal_call(), wait, idle)
                await leases.driver.wait(call, None)
                with leases.mutex:
                    self._check_wanted()
                    result = call.result()
                    if result["acquired"]:
                        self.fence = result["fence"]
                        self.start_renewing()
                        return
                    self._request = None
                if deadline.passed():
                    raise TimeoutError(f"{late}: {result['holder']!r} holds it")
                wait, idle = polls.poll(), polls.idle()

    def renewal_call(self) -> tuple[str, dict[str, Any]]:
        return "lock.acquire", {"name": self.path, "ttl": self.leases.duration_ms}

    def on_renewed(self, result: Any) -> None:
        if not result["acquired"]:
            self.mark_lost(f"{result['holder']!r} holds it now")
        elif result["fence"] != self.fence:
            self.mark_lost("it was free for a while, so another agent may have held it")

    def end(self, error: object = None) -> None:
        if self._ended or self not in self.leases.active:
            return
        self._ended = True
        self.stop_renewing()
        request = self._request
        if request and not request.done:
            self.leases.driver.abandon(request)
            if request.waits:  # The relay may grant the lock until it sees the disconnect.
                self.leases.driver.finish_before_closing(self.released)
                timer = threading.Timer(DISCONNECT_DELAY, self._unreserve)
                timer.daemon = True
                with suppress(RuntimeError):  # A sandbox may be at its limit of threads.
                    timer.start()
                    return
        self._unreserve()

    def _check_wanted(self) -> None:
        if self._ended:
            raise LockLost(f"cannot lock {self.path!r}: the agent completed or closed its client")

    def _others(self) -> list[_PathLease]:
        return [h for h in self.leases.active if isinstance(h, _PathLease) and h is not self]

    def _reserve(self) -> _PathLease | None:
        """Reserves the path within this client, or returns the lease that is in the way."""
        with self.leases.mutex:
            for other in self._others():
                if overlap(other.key, self.key) and other not in _enclosing.get():
                    return other
            self.leases.active.append(self)
            return None

    def _unreserve(self) -> None:
        with self.leases.mutex:
            self.leases.active.remove(self)
            if not any(other.key == self.key for other in self._others()):
                self.release = self.leases.driver.send("lock.release", {"name": self.path})
        self.released.resolve()


class HeldLock:
    """What the `with` block gets. `fence` is greater than that of any earlier holder."""

    def __init__(self, lease: _PathLease) -> None:
        self._lease = lease
        self.path, self.fence = lease.path, lease.fence

    @property
    def lost(self) -> bool:
        """Whether another agent may have had the path since the block began."""
        return self._lease.why_lost() is not None


class _Lock:
    def __init__(self, leases: Leases, path: str, timeout: float | None) -> None:
        self._leases, self._path, self._timeout = leases, path, timeout
        self._entered: list[_PathLease] = []

    async def _acquire(self) -> HeldLock:
        lease = _PathLease(self._leases, self._path)
        try:
            await lease.acquire(self._timeout)
        except BaseException:
            with self._leases.mutex:
                lease.end()
            raise
        self._entered.append(lease)
        _enclosing.set((*_enclosing.get(), lease))
        return HeldLock(lease)

    async def _release(self, failing: bool) -> None:
        with self._leases.mutex:
            enclosing = _enclosing.get()
            lease = ([h for h in enclosing if h in self._entered] or self._entered)[-1]
            self._entered.remove(lease)
            _enclosing.set(tuple(h for h in enclosing if h is not lease))
            loss = lease.why_lost()
            lease.end()
        if lease.release:  # If this call fails, the lease runs out by itself.
            await self._leases.driver.wait(lease.release, CLOSE_TIMEOUT)
        if loss and not failing:
            raise LockLost(f"the lock on {self._path!r} was lost: {loss}")


class Lock(_Lock):
    """What `agent.lock(path)` returns, to use in `async with`."""

    async def __aenter__(self) -> HeldLock:
        return await self._acquire()

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._release(kind is not None)


class BlockingLock(_Lock):
    """A `Lock` to use in `with`."""

    def __enter__(self) -> HeldLock:
        return run_blocking(self._acquire())

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        run_blocking(self._release(kind is not None))
