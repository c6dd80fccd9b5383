"""`/metrics`, read with Prometheus's own parser."""

import asyncio
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sandbank_relay.node.committer import Committer
from sandbank_relay.store.steps import Oldest
from sandbank_relay.web import metrics
from support.embedded import embedded
from support.redis import RedisProcess
from support.relay import until
from support.wire import ADMIN, LONG, VIEWER, Caller, Team, refusal, request

MANUAL = Path(__file__).parents[2] / "docs/reference/relay.md"


@pytest.fixture
def relay(empty_store_url, tmp_path):
    with embedded(tmp_path, empty_store_url) as relay:
        yield relay


def fetch(relay, authorization=f"Bearer {VIEWER}"):
    with closing(Caller(relay).connection()) as connection:
        connection.request("GET", "/metrics", headers={"Authorization": authorization})
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape(relay):
    """Values by the short name and the labels' values, as in `calls_total message.send`."""
    return {
        " ".join([sample.name.removeprefix("sandbank_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(fetch(relay)[1])
        for sample in family.samples
    }


def test_only_the_admin_and_the_viewer_may_scrape(relay):
    session_token = Team(relay).boss.token
    for wrong in ("", "Bearer", f"Bearer {session_token}", f"Basic {ADMIN}", "Bearer \xff"):
        assert fetch(relay, wrong)[0] == 401
    assert fetch(relay, f"bearer  {ADMIN}")[0] == 200


def test_calls_are_counted_and_waits_are_not_timed(relay):
    team = Team(relay, "ann")
    team.boss.batch([request("message.send", to="ann", type="t")] * 3)
    refusal(team.boss.send, "nobody", strict=True)
    refusal(team.boss, "message.send")
    refusal(Caller(relay, team.id, "wrong"), "session.ping")
    team.boss.post(b"{")
    team.boss.post([7])
    with team.ann.socket(), team.boss.waiting("message.recv") as poll:
        during = scrape(relay)
        team.ann.send("orchestrator")
        poll.result()
    assert during["connections websocket"] == during["waiting_calls"] == 1
    seen = scrape(relay)
    assert seen["calls_total message.send"] == seen["call_seconds_bucket +Inf message.send"] == 6
    assert seen["call_seconds_sum message.send"] > 0
    assert seen["calls_total message.recv"] == 1 and "call_seconds_sum message.recv" not in seen
    assert {key: n for key, n in seen.items() if "errors" in key or "rejected" in key} == {
        "call_errors_total message.send unknown_recipient": 1,
        "call_errors_total message.send invalid_params": 1,
        "call_errors_total unknown invalid_request": 1,
        "rejected_requests_total unauthorized": 1,
        "rejected_requests_total parse_error": 1,
    }
    assert seen["commit_steps_total"] > 6 and seen["commit_seconds_sum"] > 0


def test_mail_is_measured(relay):
    team, other = Team(relay, "ann", "bob"), Team(relay, "cy")
    before = time.time()
    team.boss.send("ann")
    sent = time.time()
    for boss, name in [(team.boss, "ann"), (team.boss, "bob"), (other.boss, "cy")]:
        boss.send(name)
    team.boss("session.unregister", name="bob")
    [message] = team.ann.recv(limit=1, lease=LONG)
    team.ann("message.nack", ids=[message["id"]])
    with team.ann.socket() as socket:
        socket("message.subscribe")
        assert socket.notified()["attempt"] == 2
        least = time.time() - sent
        seen = scrape(relay)
    assert least - 0.002 <= seen["oldest_pending_seconds"] <= time.time() - before + 0.002
    expected = {"sessions": 2, "agents": 2, "pending_messages": 3, "deepest_inbox_messages": 2}
    expected |= {"dead_letters": 1, "deliveries_total": 2, "redeliveries_total": 1, "store_up": 1}
    assert {key: seen[key] for key in expected} == expected
    team.boss("message.requeue", ids=[letter["id"] for letter in team.letters()], to="ann")
    seen = scrape(relay)
    assert (seen["dead_letters"], seen["dead_messages_total"]) == (0, 1)


def test_no_series_comes_with_a_name_and_scraping_uses_no_session(relay):
    def series_after_a_team(name):
        team = Team(relay, name)
        refusal(team.boss, f"made.up.{name}")
        refusal(team.boss.send, name * 2, strict=True)
        return set(scrape(relay))

    assert series_after_a_team("ann") == series_after_a_team("bob")
    viewer = Caller(relay, token=VIEWER)

    def scraping_changes_nothing():
        listed = viewer("ops.sessions")
        scrape(relay)
        return viewer("ops.sessions") == listed

    until(scraping_changes_nothing)  # the callers' presence is written a moment after their calls


def test_counting_takes_few_sessions_at_a_time_and_is_shared(relay, monkeypatch):
    for _ in range(60):
        Team(relay)
    counted, commit = [], Committer._commit

    async def spy(self, steps):
        counted.append(sum(Oldest() in step.ops for step in steps))
        return await commit(self, steps)

    monkeypatch.setattr(Committer, "_commit", spy)
    with ThreadPoolExecutor(4) as pool:
        assert [seen["sessions"] for seen in pool.map(scrape, [relay] * 4)] == [60] * 4
    assert max(counted) == 25


def test_a_slow_count_gives_way_to_the_last_one(relay, monkeypatch):
    Team(relay)
    first = scrape(relay)

    async def endless(self):
        await asyncio.Event().wait()

    monkeypatch.setattr(metrics, "_COUNT_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(metrics.StoreCounter, "_count", endless)
    when = "store_counted_timestamp_seconds"
    assert scrape(relay)[when] == first[when]


def test_a_store_that_is_down_is_reported_and_not_taken_for_empty(tmp_path):
    with RedisProcess(tmp_path) as server, embedded(tmp_path, server.url) as relay:
        assert scrape(relay)["store_up"] == 1
        server.kill()
        until(lambda: scrape(relay)["store_up"] == 0)
        assert "pending_messages" not in scrape(relay)


def test_the_manual_names_every_metric_and_no_other(embedded_nodes, store_url):
    served = re.findall(r"# TYPE (sandbank_\w+)", fetch(embedded_nodes[0])[1])
    named = re.findall(r"sandbank_(?!relay)\w+", MANUAL.read_text())
    unserved = set() if store_url.startswith("redis") else {"sandbank_store_replicas"}
    assert {name.removesuffix("_bucket") for name in named} - unserved == set(served)
