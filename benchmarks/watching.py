"""The relay's rate with a console and a tail on the loaded session, against its rate without.

Needs what compare.py needs, except for NATS, and chromium. The load is that of compare.py.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from compare import CORES, GENERATOR_CORE, TOKEN, built_generator, measure, running

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.browser import chromium
from support.relay import until

FIGURES = ("messages_per_second", "server_cpu_us_per_message", "server_cpu_percent")


@contextmanager
def watchers(page, server):
    """Both have read the backlog when the load begins, and both must read on under it."""
    listed = subprocess.check_output(["sandbank", "sessions", "--json"], env=server.env)
    session = json.loads(listed)["sessionId"]
    output = Path(server.env["SANDBANK_HOME"], "tail.txt")
    command = ["sandbank", "tail", session, "--follow"]
    with (
        output.open("w") as file,
        running(command, GENERATOR_CORE, env=server.env, stdout=file) as tail,
    ):
        page.goto(f"http://127.0.0.1:{server.port}/console#token={TOKEN}&session={session}")
        status = page.get_by_role("status")
        status.get_by_text("live").wait_for()
        until(lambda: output.stat().st_size)
        before = output.stat().st_size
        yield
        page.get_by_role("listbox", name="Messages").get_by_role("option").first.wait_for()
        if "connect" in status.first.inner_text():
            sys.exit("the console stopped reading")
        page.goto("about:blank")
        if tail.poll() is not None or output.stat().st_size == before:
            sys.exit("the tail stopped reading")


def compare(generator, page, scenario, args):
    """Each ratio is of two neighbouring runs, which take turns at going first."""
    run = partial(measure, generator, "relay", scenario, args)
    ways = {"alone": run, "watched": partial(run, partial(watchers, page))}
    rounds = [
        {way: ways[way]() for way in sorted(ways, reverse=bool(number % 2))}
        for number in range(args.rounds)
    ]
    for name in FIGURES:
        alone, watched = (median(each[way][name] for each in rounds) for way in ways)
        ratios = [each["watched"][name] / each["alone"][name] for each in rounds]
        print(
            f"{scenario:11}{name:27}{alone:>10,.1f}{watched:>10,.1f}{median(ratios):>7.2f}"
            f"  ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="length of each run (2)")
    parser.add_argument("--rounds", type=int, default=5, help="pairs of runs (5)")
    parser.add_argument("--scenario", choices=("single", "pipelined", "http"), default="single")
    parser.set_defaults(store=None)
    args = parser.parse_args()
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    os.sched_setaffinity(0, CORES[:-1] or CORES)  # The browser keeps off the relay's core.
    with built_generator() as generator, chromium() as browser:
        page = browser.new_page()  # Only one: a new window keeps Chromium busy for seconds.
        print(f"{'':38}{'alone':>10}{'watched':>10}{'ratio':>7}")
        compare(generator, page, args.scenario, args)


if __name__ == "__main__":
    main()
