"""Times 100 bubblewrap agents that exchange a message each, against 100 bare Pythons.

The agents form a ring: each sends to the next and waits for the one before. Their time runs from
before the session opens, its relay included, until it has closed. Both sides start all at once.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable

from sandbank_supervisor import AgentSpec, Session

COUNT = 100
TARGET = 3
AGENT = f"""
import os, sys, sandbank_agent
me = int(os.environ["SANDBANK_REPLICA"])
with sandbank_agent.Client(transport=sys.argv[1]) as agent:
    agent.send(f"ring-{{me % {COUNT} + 1}}", "hello", me)
    [message] = agent.recv(wait=120)
    assert message.payload % {COUNT} + 1 == me
"""


def bare() -> None:
    command = [sys.executable, "-c", "import json, http.client"]
    # Linux may share the processors out by session, and each sandbox has one of its own.
    for process in [subprocess.Popen(command, start_new_session=True) for _ in range(COUNT)]:
        if process.wait():
            sys.exit("A bare Python failed.")


async def team(transport: str) -> None:
    with tempfile.TemporaryDirectory() as home:
        async with Session(["bubblewrap"], home=home) as session:
            command = f"python3 -c '{AGENT}' {transport}"
            await session.spawn_all([AgentSpec("ring", command, replicas=COUNT)])
            failed = [done for done in await session.wait_all() if done.status != "success"]
    if failed:
        sys.exit(f"{len(failed)} agents failed, such as: {failed[0].summary}")


def measure(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and on the processors for this process and all that it starts."""
    before = os.times()
    work()
    after = os.times()
    return after.elapsed - before.elapsed, sum(after[:4]) - sum(before[:4])


if __name__ == "__main__":
    transport = sys.argv[1] if sys.argv[1:] else "auto"  # or http
    measures = zip(measure(bare), measure(lambda: asyncio.run(team(transport))), strict=True)
    for title, (pythons, agents) in zip(("Clock", "Processor"), measures, strict=True):
        ratio = f"ratio {agents / pythons:.1f} (target {TARGET})"
        print(f"{title}: bare Pythons {pythons:.1f} s, agents {agents:.1f} s, {ratio}")
