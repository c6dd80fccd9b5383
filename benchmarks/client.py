"""Compares one `sandbank_agent` client on the relay with one `nats-py` client on JetStream.

Both send the same JSON with a key against duplicates, and wait until the server has stored it.
Needs nats-server, and the `bench` extra.
"""

import argparse
import asyncio
import json
import os
import secrets
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import count

import nats

from compare import GENERATOR_CORE, TOKEN, Server, serving
from rig import new_session
from sandbank_agent import connect

PAYLOAD = {"text": "x" * 200}
#: How many tasks send at the same time, and how many messages they send in all.
SCENARIOS = {
    "one at a time": (1, 1_500),
    "64 at once": (64, 6_400),
    "1,000 at once": (1_000, 9_000),
}

Send = Callable[[], Awaitable[object]]


@asynccontextmanager
async def through_relay(server: Server, messages: int) -> AsyncIterator[Send]:
    async with connect(**new_session(server, secrets.token_hex(4), "ab"), name="a") as client:
        await client.agents()
        yield lambda: client.send("b", "load", PAYLOAD)
        assert (await client.agents())[1].pending == messages


@asynccontextmanager
async def through_nats(server: Server, messages: int) -> AsyncIterator[Send]:
    async with await nats.connect(f"nats://127.0.0.1:{server.port}", token=TOKEN) as client:
        stream, name, keys = client.jetstream(), secrets.token_hex(4), count()
        await stream.add_stream(name=name, subjects=[name])
        yield lambda: stream.publish(
            name,
            json.dumps({"from": "a", "type": "load", "payload": PAYLOAD}).encode(),
            headers={"Nats-Msg-Id": str(next(keys))},
        )
        assert (await stream.stream_info(name)).state.messages == messages


async def measure(send: Send, tasks: int, messages: int) -> tuple[float, float]:
    """Messages a second, and the client's processor microseconds for each."""

    async def task() -> None:
        for _ in range(messages // tasks):
            await send()

    start, cpu = time.perf_counter(), time.process_time()
    await asyncio.gather(*(task() for _ in range(tasks)))
    return messages / (time.perf_counter() - start), (time.process_time() - cpu) * 1e6 / messages


async def compare(relay: Server, jetstream: Server, rounds: int) -> None:
    print(f"{'':38}{'Sandbank':>10}{'nats-py':>10}{'ratio':>8}")
    for name, (tasks, messages) in SCENARIOS.items():
        ours, theirs = [], []
        for _ in range(rounds):
            async with through_relay(relay, messages) as send:
                ours.append(await measure(send, tasks, messages))
            async with through_nats(jetstream, messages) as send:
                theirs.append(await measure(send, tasks, messages))
        for index, figure in enumerate(("messages a second", "client CPU µs for each")):
            a, b = ([run[index] for run in runs] for runs in (ours, theirs))
            ratio = statistics.median(x / y for x, y in zip(a, b, strict=True))
            medians = f"{statistics.median(a):10,.0f}{statistics.median(b):10,.0f}"
            print(f"{name:15}{figure:23}{medians}{ratio:8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="runs of each scenario (7)")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be positive")
    with serving("relay", "client", None) as relay, serving("nats", "client", None) as jetstream:
        os.sched_setaffinity(0, {GENERATOR_CORE})
        asyncio.run(compare(relay, jetstream, rounds))


if __name__ == "__main__":
    main()
