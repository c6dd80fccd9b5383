"""Running blocking file operations in a thread, so that the event loop stays free."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from ..waiting import uninterrupted
from .errors import WorkspaceError

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


async def in_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Call `work` in a thread. A cancellation waits for it, so no file is written afterwards."""
    return await in_stoppable_thread(lambda _: work(*arguments))


async def in_stoppable_thread(work: Callable[[threading.Event], T]) -> T:
    """For long work. Cancelling sets the event that `work` is given, and waits until it returns."""
    stop = threading.Event()
    running = asyncio.ensure_future(asyncio.to_thread(work, stop))
    try:
        await asyncio.wait([running])
    except asyncio.CancelledError:
        stop.set()
        with contextlib.suppress(OSError, WorkspaceError):
            await uninterrupted(running)
        raise
    try:
        return running.result()
    except OSError as error:
        raise WorkspaceError(f"could not copy files: {error}") from error
