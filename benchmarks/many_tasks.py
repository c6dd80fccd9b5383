"""Runs 10,000 Tasks in turn in one Session, and compares the last tenth with the first.

Each Task is the command `cat` on the provider `local`, with a key. Time is the processor time of
this process, which holds the supervisor and its relay, so other programs hardly affect it.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

from sandbank_supervisor import Session, SubagentType

TARGET = 1.2


def memory_mib() -> float:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) / 1024


async def run(home: Path, tasks: int) -> list[float]:
    """Returns the milliseconds of processor time for one Task, in each tenth."""
    types, tenth, costs = {"echo": SubagentType(command="cat")}, tasks // 10, []
    options = {"subagents": types, "max_agents": None, "keep_task_folders": False}
    async with Session(["local"], home=home, **options) as session:
        for part in range(10):
            began, clock = time.process_time(), time.perf_counter()
            for number in range(part * tenth, (part + 1) * tenth):
                ended = await session.task(str(number), "echo", key=str(number))
                if ended.error or ended.result != str(number):
                    sys.exit(f"Task {number} went wrong: {ended}")
            costs.append(1000 * (time.process_time() - began) / tenth)
            elapsed = 1000 * (time.perf_counter() - clock) / tenth
            print(
                f"{(part + 1) * tenth:6,} Tasks: {costs[-1]:5.1f} ms of processor time and "
                f"{elapsed:5.0f} ms by the clock for each, {memory_mib():4.0f} MiB",
                flush=True,
            )
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=10_000)
    with tempfile.TemporaryDirectory() as home:
        costs = asyncio.run(run(Path(home), parser.parse_args().tasks))
    print(f"The last tenth costs {costs[-1] / costs[0]:.2f} times the first (target {TARGET})")


if __name__ == "__main__":
    main()
