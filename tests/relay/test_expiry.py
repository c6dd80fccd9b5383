"""When sessions, locks, claims and leases run out, and when they must not."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from sandbank_agent import Client
from sandbank_relay import Settings
from sandbank_relay.node.wakeups import Wakeups
from sandbank_relay.store import open_store
from support.embedded import PURGE, SWEEP, embedded, suspended
from support.redis import RedisProcess
from support.relay import RelayProcess, until
from support.wire import ADMIN, LONG, OK, TOKENS, Caller, Team, reason, refusal, succeeds

#: A test can be held up at any point, so it never checks that something this short has not run
#: out yet. It waits until it has, and checks that this was not too early.
SHORT = 500


def sessions(relay):
    return {row["sessionId"] for row in Caller(relay, None, ADMIN)("ops.sessions")["sessions"]}


def sleep_for_an_hour(monkeypatch):
    """What an SQLite store sees when its relay was suspended for that long."""
    clock = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: clock() + 3600 * 10**9)


def hold_briefly(team):
    team.ann("lock.acquire", name="src", ttl=SHORT)
    team.ann("job.claim", lease=SHORT)


def check_that_both_run_out_but_not_before(team, earliest):
    def take_over(method, **params):
        return succeeds(team.bob, method, wait=LONG, **params), time.monotonic()

    with ThreadPoolExecutor() as pool:
        waits = (
            pool.submit(take_over, "lock.acquire", name="src"),
            pool.submit(take_over, "job.claim"),
        )
        (lock, locked_at), (claim, claimed_at) = (wait.result() for wait in waits)
    assert lock["acquired"] and claim["job"]["attempt"] == 2
    assert min(locked_at, claimed_at) > earliest - 0.01  # The store counts whole milliseconds.


def test_a_session_goes_when_it_is_unused_and_has_no_socket(empty_store_url, tmp_path):
    with ExitStack() as stack:
        with suspended(PURGE):
            relay = stack.enter_context(embedded(tmp_path, empty_store_url, session_ttl=2))
            connected = Team(relay, "ann")
            stack.enter_context(connected.ann.socket())
            unused = Team(relay, "bob")
            assert sessions(relay) == {connected.id, unused.id}
        until(lambda: unused.id not in sessions(relay))
        assert sessions(relay) == {connected.id}
        assert reason(unused.bob, "session.ping") == "unauthorized"


def test_a_session_with_a_socket_outlasts_a_suspended_relay(tmp_path, monkeypatch):
    with ExitStack() as stack:
        with suspended(PURGE) as skipped:
            relay = stack.enter_context(embedded(tmp_path, None, session_ttl=2))
            connected, unused = Team(relay, "ann"), Team(relay)
            stack.enter_context(connected.ann.socket())
            sleep_for_an_hour(monkeypatch)
            skipped.clear()
            until(lambda: skipped)  # so that the next purge begins after the sleep
        until(lambda: unused.id not in sessions(relay))
        assert sessions(relay) == {connected.id}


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
        first = calls()
        sleep_for_an_hour(monkeypatch)
        assert calls() == first


def test_a_flood_of_sessions_removes_none_and_leaves_room_for_the_admin(empty_store_url, tmp_path):
    def create(id, token=None):
        return Caller(relay, id, Caller(relay, id, token)("session.create")["token"])

    with RelayProcess(tmp_path, empty_store_url, patient=True, SANDBANK_MAX_SESSIONS="3") as relay:
        mine = create("mine")
        mine("context.set", key="plan", value="kept")
        create("flood-1")
        create("flood-2")("session.register", name="ann", sandboxId="box")

        refused = refusal(create, "flood-3")
        assert refused.data == {"reason": "limit", "limit": 3}
        assert "admin token" in refused.message and "SANDBANK_SESSION_TTL" in refused.message
        assert create("admin", (tmp_path / "admin-token").read_text().strip())("session.ping") == OK
        assert mine("context.get", key="plan")["value"] == "kept"


def test_a_client_doubts_its_lock_and_claim_only_while_the_relay_is_down(store_url, tmp_path):
    with RelayProcess(tmp_path, store_url, patient=True, **TOKENS) as relay:
        team = Team(relay, "ann", "bob")
        team.boss("job.add", title="job")
        with Client(relay.url, session_id=team.id, token=team.ann.token, lease=600) as ann:
            leases = ann._inner._leases
            for job in ann.jobs():
                with ann.lock("src") as lock:
                    relay.kill()
                    leases.duration = 0.2  # as if ten minutes had passed
                    until(lambda: lock.lost and job.lost)  # noqa: B023
                    relay.start()
                    until(lambda: not (lock.lost or job.lost))  # noqa: B023
                    leases.duration = 600
        [done] = team.boss("job.list")["jobs"]
        assert (done["state"], done["attempt"]) == ("success", 1)


def test_a_lock_and_a_claim_get_their_time_again_after_a_restart(empty_store_url, tmp_path):
    with suspended(SWEEP), embedded(tmp_path, empty_store_url) as relay:
        team = Team(relay, "ann", "bob")
        team.boss("job.add", title="job")
        hold_briefly(team)
    time.sleep(SHORT / 1000)
    restarted = time.monotonic()
    with embedded(tmp_path, empty_store_url) as team.bob.relay:
        check_that_both_run_out_but_not_before(team, restarted + SHORT / 1000)


def test_a_lock_and_a_claim_get_their_time_again_after_an_outage_of_redis(tmp_path):
    with RedisProcess(tmp_path) as redis, embedded(tmp_path, redis.url) as relay:
        team = Team(relay, "ann", "bob")
        team.boss("job.add", title="job")
        with suspended(SWEEP):
            hold_briefly(team)
            redis.kill()
        time.sleep(SHORT / 1000)
        still_down = time.monotonic()
        assert reason(team.ann, "lock.acquire", name="src") == "unavailable"
        redis.start()
        check_that_both_run_out_but_not_before(team, still_down + SHORT / 1000)


def test_a_lock_outlasts_a_full_disk_and_then_expires(tmp_path):
    def fill_the_disk_while_the_lock_is_held():
        relay.limit_files_to(None)
        asked = time.monotonic()
        team.ann("lock.acquire", name="src", ttl=SHORT)
        relay.limit_files_to(1)
        return time.monotonic() - asked < SHORT / 1000

    with RelayProcess(tmp_path, **TOKENS) as relay:
        team = Team(relay, "ann", "bob")
        until(fill_the_disk_while_the_lock_is_held)
        time.sleep(SHORT / 1000)
        still_full = time.monotonic()
        assert reason(team.ann, "lock.acquire", name="src") == "unavailable"
        relay.limit_files_to(None)
        assert team.bob("lock.acquire", name="src", wait=LONG)["acquired"]
        assert time.monotonic() - still_full > SHORT / 1000 - 0.01


def test_time_in_which_the_relay_is_suspended_costs_nothing(tmp_path, monkeypatch):
    with embedded(tmp_path, None) as relay:
        team = Team(relay, "ann", "bob")
        ann = team.ann
        team.boss("job.add", title="job")
        team.boss.send("ann")
        fence = ann("lock.acquire", name="src", ttl=LONG)["fence"]
        job = ann("job.claim", lease=LONG)["job"]
        [message] = ann.recv(lease=LONG)

        sleep_for_an_hour(monkeypatch)

        assert ann.recv() == []
        assert ann("lock.acquire", name="src", ttl=1)["fence"] == fence
        assert ann("job.extend", id=job["id"], attempt=1, lease=1) == OK
        ann("message.extend", ids=[message["id"]], lease=1)

        # While the relay runs, they still run out.
        assert team.bob("lock.acquire", name="src", wait=LONG)["acquired"]
        assert team.bob("job.claim", wait=LONG)["job"]["attempt"] == 2
        assert ann.recv(wait=LONG)[0]["attempt"] == 2
