"""Waiting on an event loop. `relay.until` is for tests that may block."""

import asyncio
import time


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


async def cancel_at_each_step(call, steps=6):
    """Cancel `call()` after one turn of the loop, then after two, and so on. It must end."""
    for turns in range(1, steps + 1):
        task = asyncio.create_task(call())
        for _ in range(turns):
            await asyncio.sleep(0)
        time.sleep(0.05)  # As on a busy machine, a new process gets ahead of the loop.
        task.cancel()
        await eventually(task.done)
        assert task.cancelled()
