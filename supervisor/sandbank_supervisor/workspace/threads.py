"""Running blocking file operations in a thread, so that the event loop stays free."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from ..waiting import uninterrupted
from .errors import WorkspaceError

T = TypeVar("T")


async def in_thread(work: Callable[[threading.Event], T]) -> T:
    """Cancelling sets the event that `work` was given, and waits until it has stopped."""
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
