"""The parts that all connections of one relay process share."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from .. import logs
from ..rpc.table import Table
from ..run_folder import RunFolder
from ..settings import Settings
from ..store.protocol import Store, Unavailable
from ..store.steps import UNAVAILABLE, Step
from .committer import Committer
from .meters import Meters
from .presence import Presence
from .turns import Turns
from .wakeups import Wakeups
from .watchers import Watchers

if TYPE_CHECKING:
    from .connection import Connection
    from .feed import Feed

logger = logs.logger_for(__name__)

_RETRY_SECONDS = 0.2
_HEALTH_SECONDS = 5


class Node:
    def __init__(
        self, settings: Settings, admin_token: str, methods: Table, store: Store, wakeups: Wakeups
    ) -> None:
        self.settings, self.admin_token, self.methods = settings, admin_token, methods
        self.store, self.wakeups = store, wakeups
        self.committer = Committer(store)
        self.meters = Meters(methods)
        self.long_reads = Turns()
        self.presence = Presence(self.committer)
        self.watchers = Watchers()
        self.run_folder: RunFolder | None = None
        self.connections: set[Connection] = set()
        self.feeds: dict[str, Feed] = {}
        self.waits = Counter[tuple[str, str]]()
        self.draining = self._closed = False
        self.failing: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._turns = WeakValueDictionary[str, asyncio.Lock]()

    def turn(self, session: str) -> asyncio.Lock:
        """For calls that would mostly make each other start over if they ran at once."""
        return self._turns.setdefault(session, asyncio.Lock())

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def repeat(self, name: str, chore: Callable[[], Awaitable[None]], pause: float = 0) -> None:
        """Runs `chore` again and again until the node closes, whatever it raises.

        From a failure until the next success, `name` is in `failing`, and `/healthz` says so.
        """

        async def run() -> None:
            while not self._closed:
                try:
                    await chore()
                except Unavailable:
                    self.committer.note_trouble()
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
        """What keeps this node from serving. The check takes the same path as a call."""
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
