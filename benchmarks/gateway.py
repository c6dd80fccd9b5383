"""Measures what a large download through the gateway costs the supervisor.

An agent on bubblewrap downloads with curl from a server in another process. The supervisor's
processor time and peak memory are compared with those of an agent that downloads one byte.
"""

import asyncio
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sandbank_supervisor import Session

MEGABYTES = 500
TARGET_SECONDS = 5
TARGET_GROWTH_MB = 50
CURL = "curl -fsS -o /dev/null -w '%{size_download}'"


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


async def measure(port: int) -> bool:
    url = f"http://127.0.0.1:{port}"
    os.environ["FILES_TOKEN"] = "made-up-0123456789"
    options = {
        "network": [f"127.0.0.1:{port}"],
        "secrets": [{"name": "FILES_TOKEN", "url": url, "url_variable": "FILES_URL"}],
    }
    ways = {
        "CONNECT, as for HTTPS": f"--noproxy '' --proxytunnel {url}",
        "Plain HTTP through the proxy": f"--noproxy '' {url}",
        "A loopback port": url,
        "An API in `secrets`": '-H "Authorization: $FILES_TOKEN" $FILES_URL',
        "CONNECT, to a reader of 100 MB/s": f"--limit-rate 100M --noproxy '' --proxytunnel {url}",
    }
    is_met = True
    async with Session(["bubblewrap"]) as session:

        async def download(name: str, way: str, size: int) -> float:
            start = time.process_time()
            agent = await session.spawn(name, f"{CURL} {way}/{size}", **options)
            result = await agent.wait()
            assert result.summary == str(size), result.summary
            return time.process_time() - start

        print(
            f"| {MEGABYTES} MB by way of | Processor time | Growth of peak memory |\n|---|---|---|"
        )
        for n, (title, way) in enumerate(ways.items()):
            baseline = await download(f"small-{n}", way, 1)
            peak = peak_megabytes()
            seconds = await download(f"large-{n}", way, MEGABYTES * 10**6) - baseline
            growth = peak_megabytes() - peak
            print(f"| {title} | {seconds:.2f} s | {growth:.1f} MB |")
            is_met &= seconds < TARGET_SECONDS and growth < TARGET_GROWTH_MB
    return is_met


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SANDBANK_HOME"] = f"{folder}/home"
        for size in (1, MEGABYTES * 10**6):
            with Path(folder, str(size)).open("wb") as file:
                file.truncate(size)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        argv = [sys.executable, "-um", "http.server", "-b", "127.0.0.1", "-d", folder, str(port)]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            try:
                assert server.stdout and server.stdout.readline()
                is_met = asyncio.run(measure(port))
            finally:
                server.kill()
    print(
        f"Target, under {TARGET_SECONDS} s and {TARGET_GROWTH_MB} MB:",
        "met" if is_met else "MISSED",
    )
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
