"""What an open console costs the relay, and how it copes with a long session."""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.browser import chromium
from support.relay import RelayProcess
from support.wire import ADMIN, TOKENS, Team, request

ROUNDS, SECONDS, BATCH = 9, 2, 200
TRAFFIC = [
    *[request("message.send", to="bob", type="note", payload="x" * 200)] * BATCH,
    request("message.recv", limit=BATCH),
]
SCROLLING = """async (list) => {
  const frames = [];
  for (let last = performance.now(); frames.length < 120; ) {
    list.scrollTop = Math.random() * list.scrollHeight;
    await new Promise(requestAnimationFrame);
    frames.push(performance.now() - last);
    last = performance.now();
  }
  return frames;
}"""


def watch(page, team):
    page.goto(f"{team.relay.url}/console#token={ADMIN}&session={team.id}")
    page.get_by_role("status").get_by_text("live").wait_for(timeout=120_000)


def processor_ticks(relay):
    fields = Path(f"/proc/{relay.process.pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])


def rates(team):
    """Messages for each second, and for each tick of the relay's own processor time."""
    began, ticks, sent = time.perf_counter(), processor_ticks(team.relay), 0
    while (spent := time.perf_counter() - began) < SECONDS:
        team.bob.post(TRAFFIC)
        sent += BATCH
    return sent / spent, sent / (processor_ticks(team.relay) - ticks)


def compare_rates(relay, page):
    ratios = []
    for _ in range(ROUNDS):
        alone = rates(Team(relay, "bob"))
        watch(page, team := Team(relay, "bob"))
        ratios.append([watched / base for watched, base in zip(rates(team), alone, strict=True)])
        page.goto("about:blank")
        print(f"alone {alone[0]:,.0f} messages/s, watched {ratios[-1][0]:.2f} of that")
    by_clock, by_processor = map(median, zip(*ratios, strict=True))
    print(f"median ratio {by_clock:.2f}, and {by_processor:.2f} by the relay's processor time")


def open_long_session(relay, page):
    team = Team(relay, "bob")
    for _ in range(100_000 // BATCH):
        team.bob.post(TRAFFIC)
    began = time.perf_counter()
    watch(page, team)
    print(f"100,000 events read in {time.perf_counter() - began:.1f} s")
    frames = page.get_by_role("listbox", name="Messages").evaluate(SCROLLING)
    page.request_gc()
    heap = page.context.new_cdp_session(page).send("Runtime.getHeapUsage")["usedSize"]
    print(f"median frame while scrolling {median(frames):.0f} ms, heap {heap / 1e6:.0f} MB")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as home,
        RelayProcess(home, **TOKENS) as relay,
        chromium() as browser,
    ):
        page = browser.new_page()
        compare_rates(relay, page)
        open_long_session(relay, page)
