"""Runs the same verified load against the relay and NATS JetStream, and prints the medians.

Needs Linux, with util-linux, g++, nats-server and sandbank on PATH. load/ defines the scenarios.
"""

import argparse
import json
import os
import resource
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

Figures = dict[str, float]

BOTH = ("relay", "nats")
SCENARIOS = {"single": BOTH, "pipelined": BOTH, "latency": BOTH, "http": ("relay",), "idle": BOTH}
CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, GENERATOR_CORE = CORES[-1], CORES[0]
TOKEN = "benchmark-session-token"  # as in load/client.hpp


class Server(NamedTuple):
    group: int
    port: int
    env: dict[str, str]


@contextmanager
def running(command: list[str], core: int, **options: Any) -> Iterator[subprocess.Popen[str]]:
    """A process group on one core, which ends with the block or with this program."""
    tied = ["setpriv", "--pdeathsig", "KILL", "taskset", "--cpu-list", str(core), *command]
    with subprocess.Popen(tied, start_new_session=True, text=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def serving(server: str, scenario: str, store: str | None) -> Iterator[Server]:
    """A fresh server with a scratch data folder."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as log:
        if server == "relay":
            store = store or f"sqlite:///{home}/relay.db"
            command = ["sandbank", "serve", "--host", "127.0.0.1", "--store", store]
        else:
            command = ["nats-server", "--addr", "127.0.0.1", "-js", "-sd", home, "--auth", TOKEN]
        command += ["--port", str(port)]
        env = {key: value for key, value in os.environ.items() if not key.startswith("SANDBANK_")}
        env["SANDBANK_SYNC"] = os.environ.get("SANDBANK_SYNC", "")
        # NATS is faster with a lazy garbage collector, and smaller with the default one.
        env.update(SANDBANK_HOME=home, GOGC="100" if scenario == "idle" else "400")
        with running(command, SERVER_CORE, env=env, stdout=log, stderr=log) as process:
            deadline = time.monotonic() + 30
            while not listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.02)
            yield Server(process.pid, port, env)


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def usage(group: int) -> tuple[float, int]:
    """The CPU seconds and resident bytes of a process group."""
    ticks = pages = 0
    for process in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # it may have ended meanwhile
            if os.getpgid(int(process)) == group:
                fields = Path("/proc", process, "stat").read_text().rpartition(")")[2].split()
                ticks += sum(map(int, fields[11:15]))  # utime, stime, cutime, cstime
                pages += int(fields[21])
    return ticks / os.sysconf("SC_CLK_TCK"), pages * resource.getpagesize()


@contextmanager
def built_generator() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as build:
        generator, source = f"{build}/load", Path(__file__).parent / "load/main.cpp"
        subprocess.run(["g++", "-std=c++17", "-O2", "-o", generator, source], check=True)
        yield generator


def measure(
    generator: str,
    server: str,
    scenario: str,
    args: argparse.Namespace,
    company: Callable[[Server], AbstractContextManager[object]] = nullcontext,
) -> Figures:
    """One run of one scenario. The server is sampled at the generator's two checkpoints.

    `company` is entered before the first, when the session exists and the load has paused.
    """
    samples = []
    with serving(server, scenario, args.store) as served, ExitStack() as stack:
        command = [generator, server, scenario, str(served.port), str(args.seconds)]
        with running(
            command, GENERATOR_CORE, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as load:
            assert load.stdout
            while (line := load.stdout.readline()) == "checkpoint\n":
                if not samples:
                    stack.enter_context(company(served))
                samples.append(usage(served.group))
                print(file=load.stdin, flush=True)
            if load.wait() != 0:
                sys.exit(f"{scenario} failed against {server}")
    run = json.loads(line)
    cpu, memory = (after - before for before, after in zip(*samples, strict=True))
    if scenario == "idle":
        return {"kib_per_connection": memory / 1024 / run["connections"]}
    return {
        "messages_per_second": run["messages"] / run["seconds"],
        "server_cpu_us_per_message": cpu * 1e6 / run["messages"],
        **{name: run[name] for name in ("p50_us", "p99_us") if name in run},
        "server_cpu_percent": 100 * cpu / run["seconds"],
        "generator_cpu_percent": 100 * run["cpu_seconds"] / run["seconds"],
    }


def compare(generator: str, scenario: str, args: argparse.Namespace) -> dict[str, Figures]:
    """For each figure: the median of each server, and their ratio."""
    runs: dict[str, list[Figures]] = {server: [] for server in SCENARIOS[scenario]}
    for _ in range(1 if scenario == "idle" else args.rounds):  # memory hardly varies
        for server, results in runs.items():
            results.append(measure(generator, server, scenario, args))
    table = {}
    for name in runs["relay"][0]:
        row = {server: statistics.median(run[name] for run in runs[server]) for server in runs}
        if row.get("nats") and not name.endswith("_percent"):
            row["ratio"] = row["relay"] / row["nats"]
        table[name] = {column: round(value, 3) for column, value in row.items()}
    return table


def print_table(results: dict[str, dict[str, Figures]]) -> None:
    print(f"{'':38}{'relay':>12}{'NATS':>12}{'relay/NATS':>12}")
    for scenario, table in results.items():
        for name, row in table.items():
            cells = [f"{row[server]:,.1f}" if server in row else "" for server in BOTH]
            ratio = f"{row['ratio']:.2f}" if "ratio" in row else ""
            print(f"{scenario:11}{name:27}{cells[0]:>12}{cells[1]:>12}{ratio:>12}".rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"any of {', '.join(SCENARIOS)} (all)")
    parser.add_argument("--seconds", type=float, default=0.7, help="length of each run (0.7)")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each scenario (3)")
    parser.add_argument("--store", help="redis://... of a scratch database (default: SQLite)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    args = parser.parse_args()
    scenarios = args.scenarios or list(SCENARIOS)
    if unknown := [name for name in scenarios if name not in SCENARIOS]:
        parser.error(f"no scenario is named {unknown[0]}; there are {', '.join(SCENARIOS)}")
    if args.seconds <= 0 or args.rounds < 1:
        parser.error("--seconds and --rounds must be positive")
    if missing := [name for name in ("g++", "nats-server", "sandbank") if not shutil.which(name)]:
        parser.error(f"not on PATH: {', '.join(missing)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    with built_generator() as generator:
        results = {scenario: compare(generator, scenario, args) for scenario in scenarios}

    redis = (args.store or "").startswith("redis")
    notes = ["Redis is not pinned, and its CPU and memory are not counted."] if redis else []
    if len(CORES) == 1:
        notes.append("The servers shared one core with the generator.")
    if args.json:
        report = {
            "seconds": args.seconds,
            "rounds": args.rounds,
            "notes": notes,
            "results": results,
        }
        print(json.dumps(report, indent=2))
    else:
        print_table(results)
        print(f"Medians of {args.rounds} runs of {args.seconds:g} s (idle: one run).", *notes)


if __name__ == "__main__":
    main()
