"""Compares two Python agents on the relay with two `nats-py` clients on JetStream, end to end.

Each agent is a process of its own. Both agents share one core, and the server has the other. Every
message is stored before its send returns, has a key against duplicates, is checked for its order by
the receiver, and is acknowledged. Needs nats-server, and the `bench` extra.
"""

import argparse
import asyncio
import json
import os
import secrets
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from itertools import count
from typing import Any, NamedTuple

import nats

from compare import GENERATOR_CORE, TOKEN, Server, serving
from rig import MIB, cpu_seconds, new_session
from sandbank_agent import connect

TEXT = "x" * 200
SENDS_UNDER_WAY, PREFETCH = 64, 100


class Agent(NamedTuple):
    """Sends a number to the other agent, and receives that agent's numbers."""

    send: Callable[[int], Awaitable[object]]
    receive: Callable[[], Awaitable[int]]


@asynccontextmanager
async def on_relay(port: int, run: str, me: str, other: str, prefetch: int) -> AsyncIterator[Agent]:
    url = f"http://127.0.0.1:{port}"
    async with connect(url, session_id=run, token=TOKEN, name=me) as client:
        messages = client.messages(prefetch=prefetch)

        async def receive() -> int:
            return (await anext(messages)).payload["number"]  # This acknowledges the last one.

        yield Agent(lambda n: client.send(other, "load", {"number": n, "text": TEXT}), receive)


@asynccontextmanager
async def on_nats(port: int, run: str, me: str, other: str, prefetch: int) -> AsyncIterator[Agent]:
    """A callback into a queue is the fastest way to consume, and a limit would only slow it."""
    async with await nats.connect(f"nats://127.0.0.1:{port}", token=TOKEN) as client:
        stream, keys, in_hand = client.jetstream(), count(), None
        queue = asyncio.Queue[Any]()
        await stream.add_stream(name=run, subjects=[f"{run}.*"])
        await stream.subscribe(f"{run}.{me}", cb=queue.put, manual_ack=True)

        def send(number: int) -> Awaitable[object]:
            message = {"from": me, "type": "load", "payload": {"number": number, "text": TEXT}}
            headers = {"Nats-Msg-Id": f"{me}{next(keys)}"}
            return stream.publish(f"{run}.{other}", json.dumps(message).encode(), headers=headers)

        async def receive() -> int:
            nonlocal in_hand
            if in_hand:
                await in_hand.ack()
            in_hand = await queue.get()
            return json.loads(in_hand.data)["payload"]["number"]

        yield Agent(send, receive)


async def expect(agent: Agent, number: int) -> None:
    if (received := await agent.receive()) != number:
        raise RuntimeError(f"expected message {number}, and received {received}")


async def stream(agent: Agent, is_first: bool, messages: int) -> None:
    """The first agent sends without waiting for the second, which reports when it has them all."""
    numbers = iter(range(messages))

    async def sender() -> None:
        for number in numbers:
            await agent.send(number)

    if is_first:
        await asyncio.gather(*(sender() for _ in range(SENDS_UNDER_WAY)))
        await expect(agent, messages)
    else:
        for number in numbers:
            await expect(agent, number)
        await agent.send(messages)


async def turns(agent: Agent, is_first: bool, messages: int) -> None:
    """Each agent answers the other's message."""
    for number in range(messages):
        if (number % 2 == 0) == is_first:
            await agent.send(number)
        else:
            await expect(agent, number)


class Scenario(NamedTuple):
    play: Callable[[Agent, bool, int], Awaitable[None]]
    messages: int
    prefetch: int


SCENARIOS = {
    "stream": Scenario(stream, 10_000, PREFETCH),
    "turns": Scenario(turns, 2_000, PREFETCH),
    "turns-prefetch-1": Scenario(turns, 2_000, 1),
}


def act(
    join: Callable[..., AbstractAsyncContextManager[Agent]],
    port: int,
    run: str,
    scenario: Scenario,
    is_first: bool,
) -> tuple[float, float]:
    """Runs one agent. Returns the seconds that the scenario took, and its processor seconds."""

    # asyncio allocates 256 KiB for each read. Until a larger block has been freed, glibc maps fresh
    # memory every time, which slows nats-py by a fifth in some runs and not in others.
    bytearray(4 * MIB)

    async def main() -> tuple[float, float]:
        me, other = "ab" if is_first else "ba"
        async with join(port, run, me, other, scenario.prefetch) as agent:
            await turns(agent, is_first, 20)  # Both are connected after this.
            start, cpu = time.perf_counter(), time.process_time()
            await scenario.play(agent, is_first, scenario.messages)
            return time.perf_counter() - start, time.process_time() - cpu

    return asyncio.run(main())


def measure(pool: ProcessPoolExecutor, server: Server, is_relay: bool, name: str) -> list[float]:
    """Messages a second, and the processor microseconds for each in the agents and the server."""
    run, scenario = secrets.token_hex(4), SCENARIOS[name]
    if is_relay:
        new_session(server, run, "ab")
    join, server_start = on_relay if is_relay else on_nats, cpu_seconds(server)
    agents = [pool.submit(act, join, server.port, run, scenario, first) for first in (True, False)]
    (seconds, first_cpu), (_, second_cpu) = (agent.result() for agent in agents)
    costs = (first_cpu + second_cpu, cpu_seconds(server) - server_start)
    return [scenario.messages / seconds, *(cost * 1e6 / scenario.messages for cost in costs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="runs of each scenario (7)")
    parser.add_argument("--scenario", choices=SCENARIOS, help="run only this scenario")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be positive")
    with (
        serving("relay", "client", None) as relay,
        serving("nats", "client", None) as jetstream,
        ProcessPoolExecutor(2, None, os.sched_setaffinity, (0, {GENERATOR_CORE})) as pool,
    ):
        print(f"{'':46}{'Sandbank':>10}{'nats-py':>10}{'ratio':>8}")
        for name in [args.scenario] if args.scenario else SCENARIOS:
            rounds = [
                (measure(pool, relay, True, name), measure(pool, jetstream, False, name))
                for _ in range(args.rounds)
            ]
            figures = ("messages a second", "agents' CPU µs for each", "server's CPU µs for each")
            for index, figure in enumerate(figures):
                ours, theirs = ([pair[side][index] for pair in rounds] for side in (0, 1))
                ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
                medians = f"{statistics.median(ours):10,.0f}{statistics.median(theirs):10,.0f}"
                print(f"{name:18}{figure:28}{medians}{ratio:8.2f}", flush=True)


if __name__ == "__main__":
    main()
