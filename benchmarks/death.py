"""Times how soon those who wait for an agent are freed once it is killed.

The agent, on bubblewrap, holds a lock and a job and has a question in its inbox. It notes the time
and sends itself SIGKILL.
"""

import asyncio
import shlex
import statistics
import tempfile
import time
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path

from sandbank_agent import RecipientGone, connect
from sandbank_relay import EmbeddedRelay, Settings
from sandbank_supervisor import Session

ROUNDS = 15
WAIT_MS = 60_000
VICTIM = """
import os, signal, time
from sandbank_agent import Client
with Client() as agent, agent.lock("src"):
    for job in agent.jobs():
        agent.send("orchestrator", "holding")
        agent.recv(wait=60)
        time.sleep(0.2)
        print(time.time(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
"""


async def end_of(wait: Awaitable[object]) -> float:
    with suppress(RecipientGone):
        await wait
    return time.time()


async def delays(relay: EmbeddedRelay, home: Path) -> list[float]:
    """Until the lock, the job and the asker were free."""
    async with (
        Session(["bubblewrap"], relay=relay.url, admin_token=relay.admin_token, home=home) as team,
        connect(relay.url, session_id=team.id, token=relay.admin_token) as other,
    ):
        await other.add_job("job")
        holding = asyncio.Event()
        team.on_message(lambda _: holding.set())
        victim = await team.spawn("victim", f"exec python3 -c {shlex.quote(VICTIM)}")
        await holding.wait()
        freed = await asyncio.gather(
            end_of(other.call("lock.acquire", name="src", wait=WAIT_MS)),
            end_of(other.call("job.claim", wait=WAIT_MS)),
            end_of(other.ask("victim", "question")),
        )
        killed = float((await victim.wait()).summary.split()[-1])
    return [at - killed for at in freed]


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        with EmbeddedRelay(Settings(port=0, home=home)) as relay:
            rounds = [await delays(relay, home) for _ in range(ROUNDS)]
    for name, times in zip(("lock", "job", "asker"), zip(*rounds, strict=True), strict=True):
        median, worst = statistics.median(times) * 1000, max(times) * 1000
        print(f"{name:6} median {median:.0f} ms, worst {worst:.0f}")
    print("target: 1,000 ms at most")


if __name__ == "__main__":
    asyncio.run(main())
