"""Times a claim among 10,000 jobs and a lock among 1,000, each against the same among 10.

The two sessions share a relay and take turns, so that a busy machine slows both. Prints the ratios
of their medians, on SQLite and on a Redis that it starts itself.
"""

import secrets
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from sandbank_agent import Client
from sandbank_relay import EmbeddedRelay, Settings

ROUNDS = 300
FEW = 10
HOUR_MS = 3_600_000

Round = Callable[[], float]


def timed(client: Client, method: str, **params: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = client.call(method, **params)
    return time.perf_counter() - start, result


def claim_among(count: int, other: Client, worker: Client) -> Round:
    for _ in range(count):
        other.call("job.add", title="job")

    def once() -> float:
        seconds, result = timed(worker, "job.claim")
        assert result["open"] == count
        worker.call("job.finish", id=result["job"]["id"], attempt=1)
        other.call("job.add", title="job")
        return seconds

    return once


def lock_among(count: int, other: Client, worker: Client) -> Round:
    for number in range(count):
        other.call("lock.acquire", name=f"src/{number}.py", ttl=HOUR_MS)

    def once() -> float:
        seconds, result = timed(worker, "lock.acquire", name="src/5x.py")
        assert result["acquired"]
        worker.call("lock.release", name="src/5x.py")
        return seconds

    return once


@contextmanager
def session(relay: EmbeddedRelay) -> Iterator[tuple[Client, Client]]:
    id, token = secrets.token_hex(8), secrets.token_hex(16)
    with Client(relay.url, session_id=id, token=relay.admin_token) as boss:
        boss.call("session.create")
        boss.call("session.register", name="worker", sandboxId="box", token=token)
        with Client(relay.url, session_id=id, token=token) as worker:
            yield boss, worker


@contextmanager
def redis(folder: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--dir", folder]
    command += ["--save", "", "--appendonly", "yes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            if not any("Ready to accept" in line for line in server.stdout):
                raise SystemExit("redis-server did not start")
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            server.kill()


def compare(
    relay: EmbeddedRelay, prepare: Callable[[int, Client, Client], Round], many: int
) -> str:
    with ExitStack() as stack:
        rounds = [prepare(count, *stack.enter_context(session(relay))) for count in (FEW, many)]
        times = [[once() for once in rounds] for _ in range(ROUNDS)]
    small, large = (statistics.median(column) * 1000 for column in zip(*times, strict=True))
    return f"{FEW}: {small:.2f} ms, {many:,}: {large:.2f} ms, ratio {large / small:.2f}"


def main() -> None:
    with tempfile.TemporaryDirectory() as home, redis(home) as redis_url:
        for name, store in [("SQLite", f"sqlite:///{home}/relay.db"), ("Redis", redis_url)]:
            with EmbeddedRelay(Settings(port=0, home=Path(home), store=store)) as relay:
                print(f"{name:6} claim among {compare(relay, claim_among, 10_000)}", flush=True)
                print(f"{name:6} lock among  {compare(relay, lock_among, 1_000)}", flush=True)
    print("target: each ratio 2 at most")


if __name__ == "__main__":
    main()
