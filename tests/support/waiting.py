"""Waiting for a condition on an event loop. `relay.until` is for tests that may block."""

import asyncio


async def eventually(condition, timeout=30):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.01)
