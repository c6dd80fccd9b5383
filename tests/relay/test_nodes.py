"""Two nodes on one Redis, and what happens when one of the three fails."""

import itertools
import time
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest

from sandbank_relay.node import scope
from sandbank_relay.node.presence import KIND, Presence
from sandbank_relay.store.steps import Record
from support.embedded import REAL_TIMEOUTS, embedded, patched
from support.redis import RedisProcess, frozen
from support.relay import RelayProcess, until
from support.wire import TOKENS, Caller, Team, payloads, reason, succeeds


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    with (
        RedisProcess(folder) as redis,
        embedded(folder, redis.url) as near,
        RelayProcess(folder, redis.url, patient=True, **TOKENS) as far,
    ):
        yield SimpleNamespace(redis=redis, near=near, far=far)


@pytest.fixture
def team(site):
    """Bob calls the far node, and everyone else the near one."""
    team = Team(site.near, "ann", "bob")
    team.bob = via(site.far, team.bob)
    return team


def via(relay, caller):
    return Caller(relay, caller.session, caller.token)


@contextmanager
def connected_to(relay, team, **auth):
    """Gives the name, caller and socket of a new agent that is lost after a second of silence."""
    for name in map("live-{}".format, itertools.count()):
        began = time.monotonic()
        agent = team.add(name, lostAfter=1000)
        with via(relay, agent).socket(**auth) as socket:
            until(lambda: team.agent(name)["online"])  # noqa: B023
            if time.monotonic() - began < 1:  # Otherwise it may rightly be lost already.
                yield name, agent, socket
                return


def health(relay):
    with closing(Caller(relay).connection()) as connection:
        connection.request("GET", "/healthz")
        return connection.getresponse().status


def check_news_crosses(team):
    with team.bob.waiting("message.recv") as waiting:
        team.ann.send("bob", "awaited")
        assert payloads(waiting.result()["messages"]) == ["awaited"]
    with team.bob.socket() as socket:
        team.ann.send("bob", "pushed")
        assert socket.notified()["payload"] == "pushed"
        team.ann("context.set", key="plan", value=1)
        assert socket.notified("context.changed")["key"] == "plan"


def test_waits_and_pushes(team):
    check_news_crosses(team)
    with team.bob.waiting("sandbox.wait", name="ann") as waiting:
        team.ann("sandbox.complete", summary="done")
        assert waiting.result()["completion"]["summary"] == "done"


def test_a_revoked_token_ends_its_waits_and_sockets_everywhere(team):
    with team.bob.socket(push=False) as socket, team.bob.waiting("message.recv") as waiting:
        team.boss("session.unregister", name="bob")
        assert reason(team.bob, "session.ping") == "unauthorized"
        assert socket.close_code() == 1000
        until(waiting.done)


def test_a_socket_on_one_node_keeps_an_agent_alive_on_all(site, team):
    with connected_to(site.far, team) as (live, _, _):
        team.add("silent", lostAfter=1200)
        until(lambda: team.agent("silent")["status"] == "failure")
        assert team.agent(live)["online"] and team.agent(live)["state"] == "running"
    until(lambda: team.agent(live)["status"] == "failure")
    assert not team.agent(live)["online"]


def test_a_dead_node_loses_its_leases_and_its_agents(site, team):
    with connected_to(site.far, team, push=False) as (live, agent, socket):
        socket("message.subscribe", lease=1000)
        team.ann.send(live, "work")
        assert socket.notified()["attempt"] == 1
        site.far.kill()
    site.far.start()
    until(lambda: team.agent(live)["status"] == "failure")
    assert not team.agent(live)["online"]
    assert [(m["payload"], m["attempt"] > 1) for m in agent.recv()] == [("work", True)]


def test_a_cut_subscriber_misses_nothing(site, team):
    with team.bob.waiting("message.recv") as waiting:
        until(lambda: site.redis.client.client_kill_filter(_type="pubsub"))
        team.ann.send("bob", "unheard")
        assert payloads(waiting.result()["messages"]) == ["unheard"]
    until(lambda: len(site.redis.client.client_list("pubsub")) == 2)


def test_without_any_channel_news_is_only_late(tmp_path):
    acl = ["--user", "default", "on", "nopass", "~*", "resetchannels", "+@all"]
    with (
        RedisProcess(tmp_path, *acl) as redis,
        embedded(tmp_path, redis.url) as near,
        RelayProcess(tmp_path, redis.url, patient=True, **TOKENS) as far,
    ):
        team = Team(near, "ann", "bob")
        team.bob = via(far, team.bob)
        check_news_crosses(team)
        until(lambda: "may not subscribe" in far.log.read_text())


def test_an_outage_also_excuses_a_node_that_started_just_before_it():
    presence, ann = Presence(committer=None), scope.Caller("session", "ann", "nonce")
    entry = b'{"nonce": "nonce", "online": true, "waits": []}'
    online = Record(KIND, "ann\tfar", 1, 10_500, None, entry)
    presence.note_beats({presence.node: 10_000})
    presence.note_beats({presence.node: 60_000, "far": 10_500})
    assert presence.last_seen(ann, [online], 60_000).online
    for now in range(61_000, 67_000, 1_000):
        presence.note_beats({presence.node: now, "far": 10_500})
    assert not presence.last_seen(ann, [online], now).online


@contextmanager
def killed(redis):
    redis.kill()
    try:
        yield
    finally:
        redis.start()


@pytest.mark.parametrize("outage", [killed, frozen])
def test_all_carries_on_after_an_outage_and_no_live_agent_is_lost(site, team, outage):
    team.ann.send("bob", "before")
    with connected_to(site.far, team) as (live, _, socket):
        with ExitStack() as latecomer:
            with patched(REAL_TIMEOUTS), outage(site.redis):
                end = time.monotonic() + 5.5  # by then, each node's last beat has run out
                while time.monotonic() < end:
                    assert reason(team.ann.send, live, 1, idempotencyKey="one") == "unavailable"
                    assert health(site.far) == 503
                    time.sleep(0.2)
                latecomer.enter_context(frozen(site.far))
            until(lambda: health(site.near) == 200)
            site.redis.client.script_flush()
            team.add("silent", lostAfter=1500)
            until(lambda: team.agent("silent")["status"] == "failure")
        until(lambda: health(site.far) == 200)
        succeeds(team.ann.send, live, 1, idempotencyKey="one")
        team.ann.send(live, 2)
        assert payloads([socket.notified(), socket.notified()]) == [1, 2]
        assert payloads(team.bob.recv()) == ["before"]
        assert team.agent(live)["state"] == "running"
