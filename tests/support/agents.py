"""Small agents for tests of the supervisor, and a way to wait for them."""

import asyncio
import shlex
import textwrap

AWAIT_MAIL = "sandbank-agent recv --wait 60"


def python(source):
    """A shell line that runs `source`, with a blocking client in `agent`."""
    prelude = "import os, sys\nfrom sandbank_agent import Client\nagent = Client()\n"
    return f"exec python3 -c {shlex.quote(prelude + textwrap.dedent(source))}"


async def eventually(condition, timeout=30):
    """The condition's first true value."""
    async with asyncio.timeout(timeout):
        while not (value := condition()):
            await asyncio.sleep(0.02)
    return value
