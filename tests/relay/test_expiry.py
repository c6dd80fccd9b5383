"""When sessions, locks, claims and leases run out, and when they must not."""

import resource
import signal
import sqlite3
import time
from contextlib import closing

from sandbank_agent import Client
from sandbank_relay import Settings
from sandbank_relay.node.wakeups import Wakeups
from sandbank_relay.store import open_store
from support.embedded import embedded
from support.redis import RedisProcess
from support.relay import RelayProcess, until
from support.wire import ADMIN, OK, TOKENS, Caller, Team, reason, refusal


def test_a_session_goes_when_it_is_unused_and_has_no_socket(store_url, tmp_path):
    def sessions():
        return {row["sessionId"] for row in Caller(relay, None, ADMIN)("ops.sessions")["sessions"]}

    with RelayProcess(tmp_path, store_url, **TOKENS, SANDBANK_SESSION_TTL="2") as relay:
        connected = Team(relay, "ann")
        with connected.ann.socket():
            unused = Team(relay, "bob")
            assert sessions() == {connected.id, unused.id}
            until(lambda: unused.id not in sessions())
            assert sessions() == {connected.id}
        assert reason(unused.bob, "session.ping") == "unauthorized"


async def test_by_default_an_unused_session_is_kept(tmp_path):
    with embedded(tmp_path, None) as relay:
        team = Team(relay)
    with closing(sqlite3.connect(tmp_path / "relay.db")) as file, file:
        file.execute("UPDATE sessions SET used = used - 3650 * 86400000")  # ten years pass
    store = await open_store(Settings(home=tmp_path), Wakeups())
    try:
        await store.purge()
        assert await store.sessions("", 10) == [team.id]
    finally:
        await store.close()


def test_an_old_store_is_not_emptied_when_it_is_served_again(tmp_path):
    with embedded(tmp_path, None) as relay:
        team = Team(relay)
        team.boss("context.set", key="plan", value="kept")
    with closing(sqlite3.connect(tmp_path / "relay.db")) as store, store:
        store.execute("UPDATE sessions SET used = used - 8 * 86400000")  # eight days pass
    with embedded(tmp_path, None, session_ttl=7 * 86400) as team.boss.relay:
        assert team.boss("context.get", key="plan")["value"] == "kept"


def test_a_retry_after_a_long_sleep_takes_effect_once(tmp_path, monkeypatch):
    def calls():
        claim = team.ann("job.claim", idempotencyKey="claim")
        return team.ann.send("ann", idempotencyKey="send"), claim["job"]

    with embedded(tmp_path, None) as relay:
        team = Team(relay, "ann")
        team.boss("job.add", title="job")
        first, clock = calls(), time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: clock() + 3600 * 10**9)
        assert calls() == first


def test_a_flood_of_sessions_removes_none_and_leaves_room_for_the_admin(empty_store_url, tmp_path):
    def create(id, token=None):
        return Caller(relay, id, Caller(relay, id, token)("session.create")["token"])

    with RelayProcess(tmp_path, empty_store_url, SANDBANK_MAX_SESSIONS="3") as relay:
        mine = create("mine")
        mine("context.set", key="plan", value="kept")
        create("flood-1")
        create("flood-2")("session.register", name="ann", sandboxId="box")

        refused = refusal(create, "flood-3")
        assert refused.data == {"reason": "limit", "limit": 3}
        assert "admin token" in refused.message and "SANDBANK_SESSION_TTL" in refused.message
        assert create("admin", (tmp_path / "admin-token").read_text().strip())("session.ping") == OK
        assert mine("context.get", key="plan")["value"] == "kept"


def test_a_lock_and_a_claim_outlast_an_outage_of_the_relay(store_url, tmp_path):
    with RelayProcess(tmp_path, store_url, **TOKENS) as relay:
        team = Team(relay, "ann", "bob")
        team.boss("job.add", title="job")
        with Client(relay.url, session_id=team.id, token=team.ann.token, lease=2) as ann:
            for job in ann.jobs():
                with ann.lock("src") as lock:
                    relay.kill()
                    until(lambda: lock.lost and job.lost)  # noqa: B023
                    relay.start()
                    assert not team.bob("lock.acquire", name="src")["acquired"]
                    until(lambda: not (lock.lost or job.lost))  # noqa: B023
        [done] = team.boss("job.list")["jobs"]
        assert (done["state"], done["attempt"]) == ("success", 1)


def test_after_an_outage_a_holder_that_does_not_renew_loses_its_lock_and_claim(tmp_path):
    with RedisProcess(tmp_path) as redis, embedded(tmp_path, redis.url) as relay:
        team = Team(relay, "ann", "bob")
        team.boss("job.add", title="job")
        team.ann("lock.acquire", name="src", ttl=1_500)
        team.ann("job.claim", lease=1_500)
        redis.kill()
        time.sleep(1.5)
        redis.start()
        assert team.bob("job.claim", wait=400)["job"] is None
        assert [lock["holder"] for lock in team.bob("lock.list")["locks"]] == ["ann"]
        assert team.bob("lock.acquire", name="src", wait=10_000)["acquired"]
        assert team.bob("job.claim", wait=10_000)["job"]["attempt"] == 2


def test_a_lock_outlasts_a_full_disk_and_then_expires(tmp_path):
    with RelayProcess(tmp_path, **TOKENS) as relay:
        team = Team(relay, "ann", "bob")
        usual = resource.prlimit(relay.process.pid, resource.RLIMIT_FSIZE)
        team.ann("lock.acquire", name="src", ttl=1_000)
        resource.prlimit(relay.process.pid, resource.RLIMIT_FSIZE, (1, usual[1]))
        time.sleep(1)
        assert reason(team.ann, "lock.acquire", name="src") == "unavailable"
        resource.prlimit(relay.process.pid, resource.RLIMIT_FSIZE, usual)
        assert not team.bob("lock.acquire", name="src")["acquired"]
        assert team.bob("lock.acquire", name="src", wait=10_000)["acquired"]


def test_time_in_which_the_relay_is_suspended_costs_nothing(tmp_path):
    with RelayProcess(tmp_path, **TOKENS, SANDBANK_SESSION_TTL="2") as relay:
        team = Team(relay, "ann", "bob")
        ann = team.ann
        team.boss("job.add", title="job")
        team.boss.send("ann")
        with ann.socket(push=False):
            fence = ann("lock.acquire", name="src", ttl=2_000)["fence"]
            job = ann("job.claim", lease=2_000)["job"]
            ann.recv(lease=2_000)

            relay.process.send_signal(signal.SIGSTOP)
            time.sleep(2.5)
            relay.process.send_signal(signal.SIGCONT)

            assert ann.recv(lease=1) == []
            assert ann("lock.acquire", name="src", ttl=1)["fence"] == fence
            assert ann("job.extend", id=job["id"], attempt=1, lease=1) == OK

            # While the relay runs, they still run out.
            assert team.bob("lock.acquire", name="src", wait=10_000)["acquired"]
            assert team.bob("job.claim", wait=10_000)["job"]["attempt"] == 2
            assert ann.recv(wait=10_000)[0]["attempt"] == 2
