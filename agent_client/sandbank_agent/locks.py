"""Locks on paths. The relay keeps agents apart; this keeps one client's tasks and threads apart."""

from __future__ import annotations

import threading
from contextvars import ContextVar

from .errors import LockLost
from .idleness import Polls
from .leases import Hold
from .waiting import CLOSE_TIMEOUT, DISCONNECT_DELAY, Deadline, Pending, run_blocking
from .wire import lock_key

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .leases import Holds
    from .transport.core import Call

#: The `with` blocks around the running code. A task inherits those that it was started in.
_around: ContextVar[tuple[_PathHold, ...]] = ContextVar("sandbank_locks", default=())


def overlap(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)


class _PathHold(Hold):
    def __init__(self, holds: Holds, path: str) -> None:
        super().__init__(holds)
        self.path, self.key, self.fence = path, lock_key(path), 0
        #: Resolved once others in this client may have the path.
        self.gone = Pending()
        self.release: Call | None = None
        self._request: Call | None = None
        self._ended = False

    async def acquire(self, timeout: float | None) -> None:
        holds, deadline = self.holds, Deadline(timeout)
        late = f"{self.path!r} was not free in time"
        while rival := self._enter():
            if deadline.passed():
                raise TimeoutError(f"{late}: another task or thread here locks {rival.path!r}")
            await holds.driver.wait(rival.gone, deadline.poll())
        wait, idle = 0.0, None
        with Polls(holds.driver, deadline.left()) as polls:
            while True:
                with holds.mutex:
                    self._check_wanted()
                    self._request = call = holds.request(*self.renewal(), wait, idle)
                await holds.driver.wait(call, None)
                with holds.mutex:
                    self._check_wanted()
                    result = call.result()
                    if result["acquired"]:
                        self.fence = result["fence"]
                        self.keep()
                        return
                    self._request = None
                if deadline.passed():
                    raise TimeoutError(f"{late}: {result['holder']!r} holds it")
                wait, idle = polls.poll(), polls.idle()

    def renewal(self) -> tuple[str, dict[str, Any]]:
        return "lock.acquire", {"name": self.path, "ttl": self.holds.lease_ms}

    def renewed(self, result: Any) -> None:
        if not result["acquired"]:
            self.lose(f"{result['holder']!r} holds it now")
        elif result["fence"] != self.fence:
            self.lose("it was free for a while, so another agent may have held it")

    def end(self, error: object = None) -> None:
        if self._ended or self not in self.holds.all:
            return
        self._ended = True
        self.stop_renewing()
        request = self._request
        if request and not request.done:
            self.holds.driver.abandon(request)
            if request.waits:  # the relay may grant it until it sees the hang-up
                self.holds.driver.finish_before_closing(self.gone)
                timer = threading.Timer(DISCONNECT_DELAY, self._leave)
                timer.daemon = True
                timer.start()
                return
        self._leave()

    def _check_wanted(self) -> None:
        if self._ended:
            raise LockLost(f"cannot lock {self.path!r}: the agent completed or closed its client")

    def _others(self) -> list[_PathHold]:
        return [h for h in self.holds.all if isinstance(h, _PathHold) and h is not self]

    def _enter(self) -> _PathHold | None:
        """Takes its place in this client, or returns the one that is in the way."""
        with self.holds.mutex:
            for other in self._others():
                if overlap(other.key, self.key) and other not in _around.get():
                    return other
            self.holds.all.append(self)
            return None

    def _leave(self) -> None:
        with self.holds.mutex:
            self.holds.all.remove(self)
            if not any(other.key == self.key for other in self._others()):
                self.release = self.holds.driver.send("lock.release", {"name": self.path})
        self.gone.resolve()


class HeldLock:
    """What the `with` block gets. `fence` is greater than that of any earlier holder."""

    def __init__(self, hold: _PathHold) -> None:
        self._hold = hold
        self.path, self.fence = hold.path, hold.fence

    @property
    def lost(self) -> bool:
        """Whether another agent may have had the path since the block began."""
        return self._hold.loss() is not None


class _Lock:
    def __init__(self, holds: Holds, path: str, timeout: float | None) -> None:
        self._holds, self._path, self._timeout = holds, path, timeout
        self._entered: list[_PathHold] = []

    async def _acquire(self) -> HeldLock:
        hold = _PathHold(self._holds, self._path)
        try:
            await hold.acquire(self._timeout)
        except BaseException:
            with self._holds.mutex:
                hold.end()
            raise
        self._entered.append(hold)
        _around.set((*_around.get(), hold))
        return HeldLock(hold)

    async def _release(self, failing: bool) -> None:
        with self._holds.mutex:
            around = _around.get()
            hold = ([h for h in around if h in self._entered] or self._entered)[-1]
            self._entered.remove(hold)
            _around.set(tuple(h for h in around if h is not hold))
            loss = hold.loss()
            hold.end()
        if hold.release:  # should this fail, the lease runs out
            await self._holds.driver.wait(hold.release, CLOSE_TIMEOUT)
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
