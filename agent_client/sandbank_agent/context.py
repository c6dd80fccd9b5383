"""The session's shared key-value store."""

from __future__ import annotations

from collections import deque

from .errors import Conflict
from .waiting import POLL, call_back, milliseconds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import AsyncIterator, Callable
    from typing import Any

    from .records import Change
    from .transport.driver import Driver


class Context:
    """`agent.context`: JSON values under string keys, which the whole session shares."""

    def __init__(self, driver: Driver) -> None:
        self._call = driver.call

    async def get(self, key: str, default: Any = None) -> Any:
        """Returns the key's value, or `default` if there is no such key."""
        entry = await self._call("context.get", {"key": key})
        return entry["value"] if entry["version"] else default

    async def set(self, key: str, value: Any) -> int:
        """Stores the value, and returns its version."""
        version: int = (await self._call("context.set", {"key": key, "value": value}))["version"]
        return version

    async def delete(self, key: str) -> None:
        """Removes the key, if it exists."""
        await self._call("context.delete", {"key": key})

    async def keys(self, prefix: str | None = None) -> list[str]:
        """Returns the keys, sorted."""
        return list((await self._call("context.keys", {"prefix": prefix or None}))["keys"])

    async def update(self, key: str, fn: Callable[[Any], Any]) -> Any:
        """Stores and returns `fn(value)`, without overwriting another agent's update.

        `fn` gets None for a missing key, and runs again whenever another writer got in between.
        """
        entry = await self._call("context.get", {"key": key})
        while True:
            value = await call_back(fn, entry.get("value"))
            params = {"key": key, "value": value, "ifVersion": entry["version"]}
            try:
                await self._call("context.set", params)
            except Conflict as conflict:
                entry = conflict.data
            else:
                return value

    def watch(self, prefix: str | None = None) -> AsyncIterator[Change]:
        """Yields a `Change` for every existing key, and then for each key that changes.

        If one key changes several times in quick succession, you may see only the last change.
        Neither a reconnect nor a cancelled step makes the iterator miss a key.
        """
        return Changes(self, prefix)


class Changes:
    """The iterator of `watch()`. Unlike a generator, it can go on after a cancelled step."""

    def __init__(self, context: Context, prefix: str | None) -> None:
        self._context, self._prefix = context, prefix or None
        self._cursor = 0
        self._versions: dict[str, int] = {}
        self._unread: deque[Change] = deque()

    def __aiter__(self) -> Changes:
        return self

    async def __anext__(self) -> Change:
        while not self._unread:
            await self._read_page()
        return self._unread.popleft()

    async def _read_page(self) -> None:
        from .records import Change, from_wire

        context, versions = self._context, self._versions
        params = {"prefix": self._prefix, "wait": milliseconds(POLL), "after": self._cursor}
        page = await context._call("context.changes", params)
        if page.get("reset"):  # The relay forgot some deletions, so compare the keys.
            for key in sorted(versions.keys() - await context.keys(self._prefix)):
                del versions[key]
                self._unread.append(Change(key, None, 0, None, True))
        self._cursor = page["cursor"]
        for change in page["changes"]:
            key, version, deleted = change["key"], change["version"], change["deleted"]
            known = versions.pop(key, None)
            if not deleted:
                versions[key] = version
            if known != version and not (deleted and known is None):
                self._unread.append(from_wire(Change, change))
