"""Waiting on an event loop. `relay.until` is for tests that may block."""

import asyncio


async def eventually(condition, timeout=30):
    """The condition's first true value."""
    async with asyncio.timeout(timeout):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value


def skip_ahead(seconds):
    """Move the running loop's clock forward, so that a long time limit ends when the test says."""
    loop = asyncio.get_running_loop()
    time = loop.time
    loop.time = lambda: time() + seconds
