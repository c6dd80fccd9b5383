"""Ways to wait that asyncio lacks."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0

logger = logging.getLogger("sandbank.supervisor")


async def keep_running(what: str, job: Callable[[], Awaitable[object]]) -> None:
    """Run a vital background job until it returns. If it raises, log that and start it again."""
    pause = FIRST_PAUSE
    while True:
        try:
            await job()
        except Exception:
            logger.exception("%s failed, and starts again in %g s", what, pause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)
        else:
            return


async def uninterrupted(work: Awaitable[T]) -> T:
    """Wait until `work` has ended. A cancellation is raised only after that."""
    task = asyncio.ensure_future(work)
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation from None if task.cancelled() else task.exception()
    return task.result()


async def until_ready(fd: int, *, to_write: bool = False) -> None:
    """Wait until a file descriptor can be read, or written to, without blocking."""
    loop, is_ready = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_writer if to_write else loop.add_reader)(fd, is_ready.set)
    try:
        await is_ready.wait()
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(fd)


async def first_of(*futures: asyncio.Future[Any], timeout: float | None = None) -> bool:
    """Wait until one future is done, or return False after `timeout`. Cancels no future."""
    done, _ = await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)


async def cancel_and_wait(*tasks: asyncio.Task[Any]) -> None:
    """Cancel the tasks, and return once they have finished cleaning up."""
    for task in tasks:
        task.cancel()
    await uninterrupted(asyncio.gather(*tasks, return_exceptions=True))


async def settled(value: T | Awaitable[T]) -> T:
    """A callback's return value, awaited if the callback is async."""
    return await value if inspect.isawaitable(value) else value
