"""Measures the relay on SQLite at ten times the usual size, and beside a client that misbehaves.

For each size two relays take turns, one at the usual size and one at ten times that. The cost of an
operation is the relay's processor time, which a busy machine changes less than it does the clock's.
"""

import argparse
import resource
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from typing import NamedTuple

from compare import Server, serving
from rig import Line, batch, cpu_seconds, memory_mib, request

TURNS = 9
TEXT = "x" * 200

#: Does some operations, and says how many units they were.
Turn = Callable[[], int]


def team(relay: Server, session: str, agents: int) -> tuple[Line, list[str]]:
    """A new session's orchestrator, and the names of its agents."""
    boss, names = Line(relay, session), [f"a{number}" for number in range(agents)]
    boss.ask(batch([request("session.register", name=name, sandboxId=name) for name in names]))
    return boss, names


def subscribers(relay: Server, session: str, agents: int) -> tuple[Line, list[Line]]:
    boss, names = team(relay, session, agents)
    lines = [Line(relay, session, name) for name in names]
    for line in lines:
        line.call("message.subscribe")
    return boss, lines


def deliver(boss: Line, send: bytes, readers: list[Line]) -> None:
    """A message is sent, pushed under a lease, and acknowledged."""
    boss.ask(send)
    for reader in readers:
        reader.send(request("message.ack", ids=[reader.read()["params"]["id"]]))
    for reader in readers:
        assert reader.read()["result"]


def keep_alive(lines: list[Line]) -> None:
    """Until their relay ends. The list may still grow."""

    def run() -> None:
        with suppress(OSError):
            while True:
                time.sleep(20)
                for line in lines:
                    line.pong()

    threading.Thread(target=run, daemon=True).start()


def idle(relay: Server, connections: int) -> Turn:
    everyone: list[Line] = []
    keep_alive(everyone)
    pairs = []
    for number in range(connections // 100):
        boss, lines = subscribers(relay, f"s{number}", 100)
        everyone += [boss, *lines]
        pairs.append((boss, lines[:1]))
    teams = cycle(pairs)
    send = request("message.send", to="a0", type="t", payload=TEXT)

    def turn() -> int:
        for _ in range(300):
            boss, readers = next(teams)
            deliver(boss, send, readers)
        return 300

    return turn


def broadcast(relay: Server, agents: int) -> Turn:
    boss, lines = subscribers(relay, "s", agents)

    def turn() -> int:
        for _ in range(2_000 // agents):
            deliver(boss, request("message.broadcast", type="t", payload=TEXT), lines)
        return 2_000

    return turn


def waiting(relay: Server, messages: int) -> Turn:
    """Full inboxes. An operation takes the oldest message of one, and adds another."""
    boss, names = team(relay, "s", messages // 10_000)
    sends = {name: request("message.send", to=name, type="t", payload=TEXT) for name in names}
    for send in [*sends.values()] * 10:
        boss.ask(batch([send] * 1_000))
    assert sum(agent["pending"] for agent in boss.call("session.agents")["agents"]) == messages
    lines = [Line(relay, "s", name) for name in names]
    keep_alive([boss, *lines])
    readers = cycle(zip(lines, sends.values(), strict=True))

    def turn() -> int:
        for _ in range(200):
            reader, send = next(readers)
            [message] = reader.call("message.recv", limit=1, lease=30_000)["messages"]
            reader.call("message.ack", ids=[message["id"]])
            boss.ask(send)
        return 200

    return turn


def payload(relay: Server, size: int) -> Turn:
    boss, lines = subscribers(relay, "s", 1)
    send = request("message.send", to="a0", type="t", payload="x" * size)

    def turn() -> int:
        for _ in range(10_000_000 // size):
            deliver(boss, send, lines)
        return 10_000

    return turn


class Size(NamedTuple):
    prepare: Callable[[Server, int], Turn]
    usual: int
    unit: str


SIZES = {
    "idle": Size(idle, 1_000, "message"),
    "broadcast": Size(broadcast, 100, "recipient"),
    "waiting": Size(waiting, 100_000, "message"),
    "payload": Size(payload, 100_000, "kB"),
}


def cost(relay: Server, turn: Turn) -> float:
    before = cpu_seconds(relay)
    units = turn()
    return (cpu_seconds(relay) - before) * 1e6 / units


def compare_sizes(name: str) -> str:
    prepare, usual, unit = SIZES[name]
    with serving("relay", name, None) as small, serving("relay", name, None) as large:
        large_turn, small_turn = prepare(large, usual * 10), prepare(small, usual)
        costs = [(cost(small, small_turn), cost(large, large_turn)) for _ in range(TURNS)]
        few, many = map(statistics.median, zip(*costs, strict=True))
        return (
            f"{name}: {few:.1f} µs a {unit} at {usual:,}, {many:.1f} at {usual * 10:,}, "
            f"ratio {statistics.median(b / a for a, b in costs):.2f}; peak memory "
            f"{memory_mib(small, peak=True):.0f} and {memory_mib(large, peak=True):.0f} MiB"
        )


class Nuisance(NamedTuple):
    """Sockets of one session, which repeat a frame as fast as they can, and never read."""

    sockets: int
    agents: int
    frame: Callable[[], bytes]


def _flood(method: str, calls: int, **params: object) -> Callable[[], bytes]:
    return lambda: batch([request(method, id=None, type="t", **params)] * calls)


NUISANCES = {
    "sends": Nuisance(16, 1, _flood("message.send", 500, to="a0", payload=TEXT)),
    "large-sends": Nuisance(16, 1, _flood("message.send", 1, to="a0", payload="x" * 1_000_000)),
    "broadcasts": Nuisance(1, 1_000, _flood("message.broadcast", 100, payload=TEXT)),
    "unread": Nuisance(1, 1, lambda: request("context.get", key="large")),
}


@contextmanager
def bothering(relay: Server, nuisance: Nuisance) -> Iterator[None]:
    boss, _ = team(relay, "loud", nuisance.agents)
    boss.call("context.set", key="large", value="x" * 100_000)
    frame = Line.framed(nuisance.frame())

    def repeat(line: Line) -> None:
        with suppress(OSError):  # the end of the run, or the relay has hung up
            while True:
                line.socket.sendall(frame)

    def stop(line: Line, thread: threading.Thread) -> None:
        with suppress(OSError):
            line.socket.shutdown(socket.SHUT_RDWR)
        thread.join()

    with ExitStack() as stack:
        for line in [Line(relay, "loud") for _ in range(nuisance.sockets)]:
            thread = threading.Thread(target=repeat, args=(line,))
            thread.start()
            stack.callback(stop, line, thread)
        yield


def latencies(relay: Server, boss: Line, readers: list[Line], seconds: float) -> str:
    """Of a delivery: by the clock, and by how long the relay worked meanwhile, for anyone."""
    send, waits, work = request("message.send", to="a0", type="t", payload=TEXT), [], []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        cpu, start = cpu_seconds(relay), time.perf_counter()
        deliver(boss, send, readers)
        waits.append((time.perf_counter() - start) * 1000)
        work.append((cpu_seconds(relay) - cpu) * 1000)
        time.sleep(0.005)
    return ", ".join(
        f"{name} median {statistics.median(times):.1f} ms, worst {max(times):.0f}"
        for name, times in (("clock", waits), ("processor", work))
    )


def compare_company(name: str) -> str:
    with serving("relay", name, None) as relay:
        quiet = subscribers(relay, "quiet", 1)
        alone = latencies(relay, *quiet, seconds=1)
        with bothering(relay, NUISANCES[name]):
            bothered = latencies(relay, *quiet, seconds=4)
        memory = memory_mib(relay, peak=True)
        return f"{name}: {bothered} (alone: {alone}); peak memory {memory:.0f} MiB"


def main() -> None:
    parts = {**dict.fromkeys(SIZES, compare_sizes), **dict.fromkeys(NUISANCES, compare_company)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    names = parser.parse_args().parts or list(parts)
    if unknown := [name for name in names if name not in parts]:
        parser.error(f"no part is named {unknown[0]}; there are {', '.join(parts)}")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if "idle" in names and most_files < 12_000:
        parser.error("idle needs 12,000 open files: raise the hard limit (ulimit -Hn)")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for name in names:
        print(parts[name](name), flush=True)


if __name__ == "__main__":
    main()
