"""Advisory locks. A lock lasts while its holder lives, and at most `ttl` seconds longer."""

import asyncio
import contextlib
import hashlib
import math
import time

from ..waiting import cancel_and_wait, keep_running, uninterrupted
from .backends import Backend
from .errors import Locked, WorkspaceError
from .threads import in_thread

POLL = 0.1


class Lock:
    def __init__(self, backend: Backend, resource: str, ttl: float, holder: str) -> None:
        if not 0 < ttl < math.inf:
            raise WorkspaceError(
                f"a lock's ttl must be a positive number of seconds, and not {ttl}"
            )
        self._backend, self._resource, self._ttl, self._holder = backend, resource, ttl, holder
        self._cell = "lock-" + hashlib.sha256(ascii(resource).encode()).hexdigest()
        self._renewing: asyncio.Task[None] | None = None
        self.was_lost = False
        """Whether another holder had the lock between `acquire` and `release`."""

    async def acquire(self, wait: float) -> None:
        deadline = time.monotonic() + wait
        try:
            while not await in_thread(self._take):
                if time.monotonic() >= deadline:
                    raise Locked(f"{self._resource!r} is locked. Wait until its holder is done")
                await asyncio.sleep(POLL)
        except asyncio.CancelledError:
            await self.release()
            raise
        self._renewing = asyncio.create_task(keep_running("Renewing a lock", self._renew))

    async def release(self) -> None:
        async def work() -> None:
            if self._renewing:
                await cancel_and_wait(self._renewing)
            await in_thread(self._free)

        await uninterrupted(work())

    async def _renew(self) -> None:
        while not self.was_lost:
            await asyncio.sleep(self._ttl / 3)
            with contextlib.suppress(WorkspaceError):  # The backend may be back by the next turn.
                self.was_lost = not await in_thread(self._extend)

    def _take(self) -> bool:
        found, now = self._backend.get(self._cell), self._backend.now()
        if found:
            holder, expires = found.split()
            if holder != self._holder and float(expires) > now:
                return False
        return self._backend.swap(self._cell, found, f"{self._holder} {now + self._ttl}")

    def _extend(self) -> bool:
        return self._replace_own(f"{self._holder} {self._backend.now() + self._ttl}")

    def _free(self) -> None:
        self.was_lost = not self._replace_own(None)

    def _replace_own(self, new: str | None) -> bool:
        found = self._backend.get(self._cell)
        is_ours = found is not None and found.split()[0] == self._holder
        return is_ours and self._backend.swap(self._cell, found, new)
