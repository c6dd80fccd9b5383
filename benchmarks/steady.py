"""Keeps a relay on SQLite under a steady load, and says whether its memory and disk level off.

Four agents send to four others through `sandbank_agent`, so each send has an idempotency key, and
each message is leased and acknowledged. Exits with 1 if a message is amiss or growth goes on.
"""

import argparse
import asyncio
import sys
import time

from compare import Server, serving
from rig import cpu_seconds, disk_mib, memory_mib, new_session
from sandbank_agent import AsyncClient, connect

PAIRS = 4
BURST = 25
SAMPLES = 40
LEVEL = 1.02  # the most that the last quarter's peak may be of the second quarter's


async def send(client: AsyncClient, to: str, bursts: int, interval: float) -> None:
    start = time.monotonic()
    for burst in range(bursts):
        await asyncio.sleep(start + burst * interval - time.monotonic())
        numbers = range(burst * BURST, (burst + 1) * BURST)
        await asyncio.gather(*(client.send(to, "load", [n, "x" * 200]) for n in numbers))


async def receive(client: AsyncClient, count: int) -> None:
    expected = 0
    while expected < count:
        if not (messages := await client.recv(wait=30)):
            sys.exit(f"message {expected} never reached {client.name}")
        for message in messages:
            if message.payload[0] != expected:
                sys.exit(f"{client.name} got message {message.payload[0]}, not {expected}")
            expected += 1


async def pair(session: dict[str, str], number: int, seconds: float, rate: float) -> int:
    interval = BURST * PAIRS / rate
    bursts = int(seconds / interval)
    async with (
        connect(**session, name=f"from{number}") as sender,
        connect(**session, name=f"to{number}") as reader,
    ):
        await asyncio.gather(
            send(sender, f"to{number}", bursts, interval), receive(reader, bursts * BURST)
        )
    return bursts * BURST


async def sample(relay: Server, seconds: float) -> list[tuple[float, float]]:
    start, samples = time.monotonic(), []
    print("second  memory MiB  disk MiB")
    for number in range(1, SAMPLES + 1):
        await asyncio.sleep(start + seconds * number / SAMPLES - time.monotonic())
        memory, disk = memory_mib(relay), disk_mib(relay)
        samples.append((memory, disk))
        print(f"{time.monotonic() - start:6.0f}{memory:12.1f}{disk:10.1f}", flush=True)
    return samples


async def run(relay: Server, seconds: float, rate: float) -> bool:
    session = new_session(
        relay, "steady", [f"{e}{n}" for n in range(PAIRS) for e in ("from", "to")]
    )
    start, relay_cpu, own_cpu = time.monotonic(), cpu_seconds(relay), time.process_time()
    samples, counts = await asyncio.gather(
        sample(relay, seconds),
        asyncio.gather(*(pair(session, number, seconds, rate) for number in range(PAIRS))),
    )
    spent = time.monotonic() - start
    print(
        f"{sum(counts):,} messages in {spent:,.0f} s, each delivered once and in order. "
        f"Of one core the relay used {(cpu_seconds(relay) - relay_cpu) / spent:.0%}, "
        f"and the clients {(time.process_time() - own_cpu) / spent:.0%}."
    )
    level, quarter = True, SAMPLES // 4
    for name, series in zip(("Memory", "Disk"), zip(*samples, strict=True), strict=True):
        early, late = max(series[quarter : 2 * quarter]), max(series[-quarter:])
        levels_off = late <= early * LEVEL
        level &= levels_off
        verdict = "levels off" if levels_off else "still grows"
        print(f"{name} {verdict}: {early:.1f} MiB in the second quarter, {late:.1f} in the last.")
    return level


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="length of the run (20)")
    parser.add_argument("--rate", type=float, default=800, help="messages a second (800)")
    args = parser.parse_args()
    if args.minutes <= 0 or args.rate <= 0:
        parser.error("--minutes and --rate must be positive")
    with serving("relay", "steady", None) as relay:
        sys.exit(not asyncio.run(run(relay, args.minutes * 60, args.rate)))


if __name__ == "__main__":
    main()
