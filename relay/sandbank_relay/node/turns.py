"""A queue for heavy work, so that light work gets by between any two pieces of it."""

import asyncio
from collections import deque
from collections.abc import Callable


class Turns:
    """Calls one waiter back in each turn of the event loop, the oldest first."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()

    def wait(self, callback: Callable[[], None]) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._next)
        self._waiting.append(callback)

    def _next(self) -> None:
        callback = self._waiting.popleft()
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._next)
        callback()
