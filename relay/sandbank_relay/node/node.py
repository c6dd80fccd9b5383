"""The parts that all connections of one relay process share."""

import asyncio
import time
from collections import Counter
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from ..rpc.table import Table
from ..settings import Settings
from ..store.protocol import Store
from .committer import Committer
from .meters import Meters
from .presence import Presence
from .turns import Turns
from .wakeups import Wakeups

if TYPE_CHECKING:
    from .connection import Connection
    from .feed import Feed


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
        self.connections: set[Connection] = set()
        self.feeds: dict[str, Feed] = {}
        self.waits = Counter[tuple[str, str]]()
        self.draining = False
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

    async def drain(self, seconds: float) -> None:
        """Ends every wait, and closes each socket once its calls are answered."""
        self.draining = True
        for connection in list(self.connections):
            connection.end(1012, "The relay is stopping")
        deadline = time.monotonic() + seconds
        while self.connections and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.store.close()
