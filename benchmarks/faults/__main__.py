"""Breaks two relay nodes and their Redis under load, then checks what the clients saw."""

import argparse
import asyncio
import json
import logging
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from itertools import cycle, islice
from pathlib import Path
from random import Random

ROOT = Path(__file__).resolve().parents[2]
sys.path[:1] = [str(ROOT / "benchmarks"), str(ROOT / "tests")]

from faults.checker import violations  # noqa: E402
from faults.deployment import FAULTS, start_deployment  # noqa: E402
from faults.load import record  # noqa: E402

MESSAGES_FOR_A_FAULT = 400  # with fewer, the load can end before the fault strikes


def main():
    parser = argparse.ArgumentParser(prog="python benchmarks/faults", description=__doc__)
    parser.add_argument("--messages", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--redis", choices=FAULTS, default="single")
    parser.add_argument("--replicas", type=int, help="SANDBANK_REDIS_REPLICAS; 0 loses messages")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--history", type=argparse.FileType("w"), help="save it as JSON lines")
    parser.add_argument("--keep", metavar="FOLDER", help="a new folder for the logs and data")
    options = parser.parse_args()
    if not 0 < options.faults <= options.messages / MESSAGES_FOR_A_FAULT:
        parser.error(f"give at least one fault, and {MESSAGES_FOR_A_FAULT} messages for each")

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("faults").setLevel(logging.INFO)
    random = Random(options.seed)
    faults = list(islice(cycle(FAULTS[options.redis]), options.faults))
    random.shuffle(faults)
    variables = {
        "SANDBANK_REDIS_REPLICAS": "" if options.replicas is None else str(options.replicas)
    }
    if options.keep:
        Path(options.keep).mkdir(parents=True)
    with (
        nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as folder,
        start_deployment(folder, options.redis, **variables) as deployment,
    ):
        history = asyncio.run(record(deployment, options.messages, faults, random))
    if options.history:
        with options.history as file:
            file.writelines(json.dumps(event) + "\n" for event in history)
    return report(history)


def report(history):
    counts = Counter(event["event"] for event in history)
    faults = Counter(event["name"] for event in history if event["event"] == "fault")
    for name, count in faults.most_common():
        print(f"{count:9,} {name.replace('_', ' ')}")
    for kind in ("fault", "confirmed", "stored", "delivered", "counted"):
        print(f"{counts[kind]:9,} {kind}")
    print(f"{sum(event.get('attempt', 1) > 1 for event in history):9,} delivered after a lease")
    found = violations(history)
    for promise, evidence in found.items():
        print(f"{len(evidence):9,} {promise.upper()}, such as {evidence[:5]}")
    print("FAILED" if found else "Every promise held.")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
