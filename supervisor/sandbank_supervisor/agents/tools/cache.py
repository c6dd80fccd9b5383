"""A cache for the results of tools."""

import hashlib
import json
import time
from collections.abc import Awaitable, Callable, Collection, MutableMapping
from dataclasses import dataclass

from ...sandboxes import Sandbox
from .output import files_in
from .tool import Result

CACHED_TOOLS = frozenset({"Read", "Glob", "Grep", "WebSearch", "WebFetch"})
MAX_ENTRY = 256 << 10
"""The most characters that a cached result may have."""


@dataclass(frozen=True)
class CacheStats:
    hits: int
    misses: int
    hit_rate: float
    size: int


class ResultCache:
    """Remembers the results of read-only tools. Several `Tools` can share one cache.

    `store` must keep its keys in the order in which they were added, as a dict does.
    """

    def __init__(
        self,
        tools: Collection[str] = CACHED_TOOLS,
        *,
        ttl: float = 300,
        max_entries: int = 1000,
        store: MutableMapping[str, str] | None = None,
    ) -> None:
        self.tools = tools
        self._ttl = ttl
        self._max_entries = max_entries
        self._store = {} if store is None else store
        self._hits = self._misses = self._invalidations = 0

    def stats(self) -> CacheStats:
        rate = self._hits / (self._hits + self._misses or 1)
        return CacheStats(self._hits, self._misses, rate, len(self._store))

    def clear(self) -> None:
        self._invalidate("")

    def files_changed(self, sandbox: Sandbox) -> None:
        self._invalidate(_prefix(sandbox, reads_files=True))

    async def get_or_run(
        self,
        sandbox: Sandbox,
        identity: object,
        run: Callable[[], Awaitable[Result]],
        *,
        reads_files: bool,
    ) -> Result:
        """Return the cached result for `identity`, which is any JSON, or else call `run`."""
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        key = _prefix(sandbox, reads_files) + digest
        if entry := self._store.pop(key, None):
            expiry, kept = json.loads(entry)
            if time.time() < expiry:
                self._store[key] = entry
                self._hits += 1
                return dict(kept)
        self._misses += 1
        invalidations = self._invalidations
        result = await run()
        if files_in(result):
            return result
        entry = json.dumps([time.time() + self._ttl, result], default=str)
        # A result that was read while the files changed may already be out of date.
        if (
            "error" not in result
            and invalidations == self._invalidations
            and len(entry) <= MAX_ENTRY
        ):
            self._store[key] = entry
            while len(self._store) > self._max_entries:
                del self._store[next(iter(self._store))]
        return result

    def _invalidate(self, prefix: str) -> None:
        self._invalidations += 1
        for key in [key for key in self._store if key.startswith(prefix)]:
            del self._store[key]


def _prefix(sandbox: Sandbox, reads_files: bool) -> str:
    return f"{sandbox.provider.name}/{sandbox.id}/{'files' if reads_files else 'other'}/"
