"""The parts that all connections of one relay process share."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol
from weakref import WeakValueDictionary

from .. import limits, logs
from ..rpc.table import METHODS
from ..run_folder import RunFolder
from ..settings import Settings
from ..store.protocol import Store, Unavailable
from ..store.steps import UNAVAILABLE, Record, Step
from .committer import Committer
from .metrics import Metrics
from .presence import Presence
from .scope import Scope
from .wakeups import Wakeups
from .watchers import Watchers

logger = logs.logger_for(__name__)

_RETRY_SECONDS = 0.2
_HEALTH_SECONDS = 5


class OpenConnection(Protocol):
    """What the node needs in order to count a connection, and to end it."""

    @property
    def socket(self) -> object | None: ...

    def end(self, code: int, reason: str) -> None: ...


class Node:
    def __init__(
        self, settings: Settings, admin_token: str, store: Store, wakeups: Wakeups
    ) -> None:
        self.settings, self.admin_token = settings, admin_token
        self.store, self.wakeups = store, wakeups
        self.committer = Committer(store)
        self.metrics = Metrics(METHODS)
        self.presence = Presence(self.committer)
        self.watchers = Watchers()
        self.run_folder: RunFolder | None = None
        self.connections: set[OpenConnection] = set()
        self.waits = Counter[tuple[str, str]]()
        self.draining = self._closed = False
        self.failing: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._session_locks = WeakValueDictionary[str, asyncio.Lock]()

    def session_lock(self, session: str) -> asyncio.Lock:
        """A lock that saves conflicting calls from retrying. Correctness does not depend on it."""
        return self._session_locks.setdefault(session, asyncio.Lock())

    def ms_since_outage(self, session: str) -> int:
        """How long this node has been able to serve the session without a break."""
        since_store_failed = int((time.monotonic() - self.store.last_outage(session)) * 1000)
        return min(self.committer.ms_since_outage, since_store_failed)

    def expiry_of(self, held: Record, scope: Scope) -> int:
        """When a lock or a job's claim runs out, by the store's clock.

        Nobody can renew during an outage, so the holder gets its time again once the outage ends.
        """
        assert held.due is not None
        outage_ended = scope.now - self.ms_since_outage(scope.caller.session)
        granted = min(held.due - held.written, limits.RENEWAL_AFTER_OUTAGE_MS)
        return max(held.due, outage_ended + granted)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def repeat(self, name: str, job: Callable[[], Awaitable[None]], pause: float = 0) -> None:
        """Runs `job` again and again until the node closes, whatever it raises.

        From a failure until the next success, `name` is in `failing`, and `/healthz` says so.
        """

        async def run() -> None:
            while not self._closed:
                try:
                    await job()
                except Unavailable:
                    pass  # The job's next run tries again, and `problems` checks the store.
                except (Exception, asyncio.CancelledError):
                    if self._closed:
                        raise
                    if name not in self.failing:
                        logger.exception("A background task failed", extra=logs.fields(task=name))
                    self.failing.add(name)
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                self.failing.discard(name)
                if pause:
                    await asyncio.sleep(pause)

        self.spawn(run())

    async def problems(self) -> list[str]:
        """Names the parts of this node that are failing. The check takes the path of a call."""
        found = set()
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                await self.store.beat(self.presence.node)
                if await self.committer.commit(Step("", ())) is UNAVAILABLE:
                    found.add("commit")
        except Unavailable:
            found.add("store")
        except TimeoutError:
            found.add("commit")
        return sorted(found | self.failing)

    async def drain(self, seconds: float) -> None:
        """Ends every wait, and closes each socket once its calls are answered."""
        self.draining = True
        for connection in list(self.connections):
            connection.end(1012, "The relay is stopping")
        deadline = time.monotonic() + seconds
        while self.connections and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.store.close()
