"""One thread with an event loop, which lives as long as the process.

Keepers are started from it because Linux ties a child's death signal to the thread that started
it. Gateways run on it so that agents keep their relay while the user's own loop is busy.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process id: a fork has no threads.
_pending: set[Future[Any]] = set()


def submit(job: Coroutine[Any, Any, T]) -> Future[T]:
    with _lock:
        if (loop := _loops.get(os.getpid())) is None:
            loop = _loops[os.getpid()] = asyncio.SelectorEventLoop()
            threading.Thread(target=loop.run_forever, name="sandboxes", daemon=True).start()
    future = asyncio.run_coroutine_threadsafe(job, loop)
    _pending.add(future)
    future.add_done_callback(_pending.discard)
    return future


async def result(future: Future[T]) -> T:
    """Wait for a job. Cancelling the wait leaves the job running, and drops its outcome."""
    ended = asyncio.wrap_future(future)
    ended.add_done_callback(lambda _: ended.cancelled() or ended.exception())
    return await asyncio.shield(ended)
