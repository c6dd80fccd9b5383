"""The shared context, as the orchestrator sees it."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from sandbank_agent import AsyncClient, Change

from ..waiting import cancel_and_wait, keep_running
from .listeners import Callbacks, Cancel, Listener


class Context:
    """`Session.context`: the client's methods, but watched through callbacks."""

    def __init__(self, client: Callable[[], AsyncClient], callbacks: Callbacks) -> None:
        self._client = client
        self._callbacks = callbacks
        self._watches: set[asyncio.Task[None]] = set()

    async def get(self, key: str, default: Any = None) -> Any:
        return await self._client().context.get(key, default)

    async def set(self, key: str, value: Any) -> int:
        """Returns the key's new version."""
        return await self._client().context.set(key, value)

    async def delete(self, key: str) -> None:
        await self._client().context.delete(key)

    async def keys(self, prefix: str | None = None) -> list[str]:
        return await self._client().context.keys(prefix)

    async def update(self, key: str, fn: Callable[[Any], Any]) -> Any:
        """Replace the value by `fn(value)`, which runs again if someone else wrote in between."""
        return await self._client().context.update(key, fn)

    def watch(self, key: str, listener: Listener[Change]) -> Cancel:
        """Call `listener` with the key's present state, if it has one, and as it changes."""
        return self._start(key, listener)

    def watch_all(self, listener: Listener[Change]) -> Cancel:
        """As `watch`, for every key."""
        return self._start(None, listener)

    def _start(self, key: str | None, listener: Listener[Change]) -> Cancel:
        watch = partial(self._watch, self._client(), key, listener)
        task = asyncio.create_task(keep_running("Watching the context", watch))
        self._watches.add(task)
        task.add_done_callback(self._watches.discard)

        def cancel() -> None:
            self._watches.discard(task)
            task.cancel()

        return cancel

    async def _watch(
        self, client: AsyncClient, key: str | None, listener: Listener[Change]
    ) -> None:
        async for change in client.context.watch(key):
            await self._callbacks.room()
            # A listener that cancels its own watch gets no more of the changes in hand.
            if asyncio.current_task() not in self._watches:
                return
            if key in (None, change.key):
                self._callbacks.call([listener], change)

    async def _close(self) -> None:
        await cancel_and_wait(*self._watches)
