"""Replicas and their promotion: by hand, by Sentinel, and in Redis Cluster."""

import asyncio
import re
import socket
import threading
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager
from statistics import median
from types import SimpleNamespace
from urllib.request import Request

import pytest

from sandbank_agent import Client
from sandbank_relay import Settings, StartupError
from sandbank_relay.node.wakeups import Wakeups
from sandbank_relay.store import open_store
from sandbank_relay.store.redis import keys
from sandbank_relay.store.redis.topology import ClusterTopology
from sandbank_relay.store.redis.url import RedisUrl
from sandbank_relay.store.steps import Emit, Open, Refusal, Step
from support.embedded import REAL_TIMEOUTS, SWEEP, embedded, patched, suspended
from support.faults import FaultProxy
from support.redis import (
    FAILOVER_SECONDS,
    PATIENT_MS,
    ClusterRedis,
    RedisProcess,
    ReplicatedRedis,
    SentinelRedis,
    frozen,
    is_primary,
    other_server,
)
from support.relay import DIRECT, until
from support.wire import ADMIN, LONG, Caller, Team, payloads, reason, succeeds


@pytest.fixture(params=["redis", "redis-6.2", "valkey"])
def program(request):
    return None if request.param == "redis" else other_server(request.param)


@pytest.fixture
def pair(tmp_path, program):
    """A primary and a replica. `url` is like a host name that `move_name` points elsewhere."""
    with ReplicatedRedis(tmp_path, program=program) as group, FaultProxy(group.url) as name:
        primary, replica = group.servers
        url = name.url.replace("http", "redis")
        yield SimpleNamespace(primary=primary, replica=replica, url=url, move_name=name.point_at)


def giving_up_on_replicas():
    """For commits that wait for a replica in vain, and would otherwise take seconds to fail."""
    return patched({"sandbank_relay.store.redis.primary._REPLICA_TIMEOUT_MS": 200})


def seconds_until_refused(call, *arguments, **params):
    """A pause can slow any one call, so tests put no bound on a single one."""
    began = time.monotonic()
    assert reason(call, *arguments, **params) == "unavailable"
    return time.monotonic() - began


def metric(relay, name):
    request = Request(f"http://127.0.0.1:{relay.port}/metrics")
    request.add_header("Authorization", f"Bearer {ADMIN}")
    with DIRECT.open(request) as response:
        return float(re.search(rf"^sandbank_{name} (.*)", response.read().decode(), re.M)[1])


def take_numbers(team, label):
    """A message id, a version, a fence and a job id, in this order."""
    return [
        int(succeeds(team.ann.send, "bob", label, idempotencyKey=label)["id"]),
        team.ann("context.set", key=label)["version"],
        team.ann("lock.acquire", name=label)["fence"],
        int(team.ann("job.add", title=label)["id"]),
    ]


def test_no_number_is_used_twice_and_cursors_go_on_after_a_lagging_replica_is_promoted(
    pair, tmp_path
):
    with embedded(tmp_path, pair.url, redis_replicas=0) as relay:
        team = Team(relay, "ann", "bob")
        with Client(
            f"http://127.0.0.1:{relay.port}", session_id=team.id, token=team.bob.token
        ) as bob:
            inbox = bob.messages()
            numbers = take_numbers(team, "kept")
            assert next(inbox).payload == "kept"
            until(lambda: pair.replica.has_caught_up_with(pair.primary))
            with pair.replica.lagging():
                for label in ("lost 1", "lost 2", "lost 3"):
                    numbers += take_numbers(team, label)
                    assert next(inbox).payload == label
                events_cursor = team.boss("events.read")["cursor"]
                changes_cursor = team.boss("context.changes")["cursor"]
                pair.primary.kill()
            pair.replica("REPLICAOF", "NO", "ONE")
            pair.move_name(pair.replica.url)
            new_labels = ["new 1", "new 2", "new 3"]
            for label in new_labels:
                numbers += take_numbers(team, label)
            received = (message.payload for message in inbox if message.payload != "kept")
            assert [next(received) for _ in new_labels] == new_labels
        assert team.boss("context.keys")["keys"] == ["kept", *new_labels]
        events = team.boss("events.read", after=events_cursor)["events"]
        assert payloads([e["data"] for e in events if e["kind"] == "message.sent"]) == new_labels
        changes = team.boss("context.changes", after=changes_cursor)["changes"]
        assert [change["key"] for change in changes] == new_labels

        # The first primary comes back, and knows nothing of what the second one did.
        pair.replica.kill()
        pair.primary.start()
        pair.move_name(pair.primary.url)
        numbers += take_numbers(team, "last")
    assert numbers == sorted(set(numbers))


def test_a_node_leaves_a_primary_that_has_become_a_replica(pair, tmp_path):
    with embedded(tmp_path, pair.url) as relay:
        team = Team(relay, "ann", "bob")
        succeeds(team.ann.send, "bob", 1, idempotencyKey="1")
        pair.replica("REPLICAOF", "NO", "ONE")
        pair.primary("REPLICAOF", "127.0.0.1", pair.replica.port)
        pair.move_name(pair.replica.url)  # the node's connection stays open
        succeeds(team.ann.send, "bob", 2, idempotencyKey="2")
        assert payloads(succeeds(team.bob.recv, lease=LONG, idempotencyKey="k")) == [1, 2]


@contextmanager
def counting_waits(server):
    def total():
        return server.client.info("commandstats").get("cmdstat_wait", {"calls": 0})["calls"]

    before = total()
    yield lambda: total() - before


async def test_a_commit_waits_once_and_a_retry_is_not_confirmed_before_the_replica_has_it(pair):
    sessions = [f"session {number}" for number in range(50)]
    first, second = [await open_store(Settings(store=pair.url), Wakeups()) for _ in range(2)]
    try:
        with counting_waits(pair.primary) as waits:
            created = await first.commit([Step(s, [Open("a", "n")], create=True) for s in sessions])
            assert [outcome.refusal for outcome in created] == [None] * 50 and waits() == 1
        step = Step(sessions[0], [Emit("note", None, b"{}")], actor="a", nonce="n", once="key")
        with giving_up_on_replicas(), frozen(pair.replica):
            for store in (first, second):
                [outcome] = await store.commit([step])
                assert outcome.refusal is Refusal.UNAVAILABLE
        while outcome.refusal is Refusal.UNAVAILABLE:
            [outcome] = await second.commit([step])
            await asyncio.sleep(0.01)
        assert (outcome.refusal, outcome.stamp) == (None, 1)
    finally:
        await first.close()
        await second.close()


def test_a_silent_replica_fails_calls_in_time_and_a_missing_one_is_reported(tmp_path, caplog):
    with ReplicatedRedis(tmp_path) as group, embedded(tmp_path, group.url) as relay:
        primary, replica = group.servers
        team = Team(relay, "ann", "bob")
        assert metric(relay, "store_replicas") == 1 and not caplog.messages
        with patched(REAL_TIMEOUTS), frozen(replica):
            seconds = [
                seconds_until_refused(team.ann.send, "bob", number, idempotencyKey=str(number))
                for number in (1, 2)
            ]
            assert min(seconds) < 5
            replica.kill()
        succeeds(team.ann.send, "bob", 1, idempotencyKey="1")
        assert payloads(team.bob.recv()) == [1]  # the second was refused before it took effect
        assert metric(relay, "store_replicas") == 0
        assert "does not answer" in caplog.text and "confirmed without one" in caplog.text
        group.restart_as_replica(replica, of=primary)
        until(lambda: "has a replica now" in caplog.text)
        assert metric(relay, "store_replicas") == 1


@asynccontextmanager
async def writing_to(url):
    """Gives a function that commits a change to the session `s`, and says if it was confirmed."""

    async def is_confirmed(once=None):
        if once:
            step = Step("s", [Emit("note", None, b"{}")], actor="a", nonce="n", once=once)
        else:
            step = Step("s", [Open("a", "n"), Emit("note", None, b"{}")], create=True)
        [outcome] = await store.commit([step])
        return outcome.refusal is None

    store = await open_store(Settings(store=url), Wakeups())
    try:
        yield is_confirmed
    finally:
        await store.close()


async def eventually(is_confirmed):
    async with asyncio.timeout(FAILOVER_SECONDS):
        while not await is_confirmed():
            await asyncio.sleep(0.02)


@pytest.fixture
def no_time_to_reconnect(monkeypatch):
    """Leaves it to the other safeguards to notice that a missing replica still matters."""
    monkeypatch.setattr("sandbank_relay.store.redis.primary._RECONNECT_SECONDS", 0)


@pytest.fixture
def long_time_to_reconnect(monkeypatch):
    monkeypatch.setattr("sandbank_relay.store.redis.primary._RECONNECT_SECONDS", FAILOVER_SECONDS)


async def test_a_replica_counts_before_its_first_sync_and_a_backup_never(tmp_path, program):
    """Sentinel would promote such a replica, although it has old data or none."""
    with RedisProcess(tmp_path, "--repl-diskless-sync", "yes", program=program) as primary:
        primary("CONFIG", "SET", "repl-diskless-sync-delay", 600)
        async with writing_to(primary.url) as is_confirmed:
            with socket.create_connection(("127.0.0.1", primary.port)) as backup:
                backup.sendall(b"REPLCONF capa eof\r\n")  # as `redis-cli --rdb` does
                assert backup.recv(100) == b"+OK\r\n"
                backup.sendall(b"SYNC\r\n")
                until(lambda: primary.replication()["connected_slaves"] == 1)
                assert await is_confirmed()
                options = ("--replicaof", "127.0.0.1", str(primary.port))
                with RedisProcess(tmp_path / "replica", *options, program=program):
                    until(lambda: primary.replication()["connected_slaves"] == 2)
                    with giving_up_on_replicas():
                        assert not await is_confirmed()


async def test_a_change_waits_for_each_replica_because_any_may_be_promoted(tmp_path):
    with ReplicatedRedis(tmp_path) as group, RedisProcess(tmp_path / "second") as second:
        second("REPLICAOF", "127.0.0.1", group.servers[0].port)
        until(lambda: second.has_caught_up_with(group.servers[0]))
        async with writing_to(group.url) as is_confirmed:
            assert await is_confirmed()
            with second.lagging(), giving_up_on_replicas():
                assert not await is_confirmed()


async def test_a_change_and_its_retry_wait_for_a_replica_that_is_gone_for_a_moment(
    tmp_path, long_time_to_reconnect
):
    """In Valkey, as in Redis since 7.2, WAIT ignores what other connections have written."""
    with ReplicatedRedis(tmp_path, program=other_server("valkey")) as group:
        primary, replica = group.servers
        async with writing_to(group.url) as first, writing_to(group.url) as second:
            assert await first()
            until(lambda: replica.has_caught_up_with(primary))
            with replica.lagging(), giving_up_on_replicas():
                with replica.disconnected():
                    until(lambda: not primary.replication()["connected_slaves"])
                    calls = [asyncio.create_task(node(once="key")) for node in (first, second)]
                    await asyncio.wait(calls, timeout=0.2)
                assert await asyncio.gather(*calls) == [False, False]


async def test_a_new_primary_waits_a_moment_for_the_old_one_to_return(
    tmp_path, long_time_to_reconnect
):
    """Otherwise a second failover could promote the old primary without the newest changes."""
    with SentinelRedis(tmp_path, down_after_ms=PATIENT_MS) as group:
        old, new = group.servers
        async with writing_to(group.url) as is_confirmed:
            old.kill()
            group.switch_over()
            change = asyncio.create_task(eventually(is_confirmed))
            await asyncio.to_thread(until, lambda: new.client.exists(keys.of_session("s")[0]))
            await asyncio.wait([change], timeout=0.3)
            assert not change.done()
            group.restart_as_replica(old, of=new)
            await change


@pytest.mark.parametrize(
    "deployment", [SentinelRedis, pytest.param(ClusterRedis, marks=pytest.mark.slow)]
)
async def test_a_primary_confirms_alone_only_when_its_replica_cannot_be_promoted(
    tmp_path, deployment, no_time_to_reconnect
):
    key = keys.of_session("s")[0]
    # A Sentinel learns of a death from the lost connection, but a cluster only from its timeout.
    down_after_ms = 5000 if deployment is ClusterRedis else PATIENT_MS
    with deployment(tmp_path, down_after_ms=down_after_ms) as group:
        async with writing_to(group.url) as is_confirmed:
            await eventually(is_confirmed)
            primary, replica = group.pair(key)
            if deployment is ClusterRedis:  # It lists a replica once gossip shows it has data.
                until(lambda: all(lists(server, replica) for server in group.servers))
            with replica.disconnected():
                until(lambda: not primary.replication()["connected_slaves"])
                assert not await is_confirmed()
                async with writing_to(group.url) as is_confirmed_by_a_new_node:
                    assert not await is_confirmed_by_a_new_node()
            replica.kill()
            await eventually(is_confirmed)


def lists(server, replica):
    return any(node[1] == replica.port for row in server("CLUSTER", "SLOTS") for node in row[2:])


async def test_a_minority_of_sentinels_cannot_let_a_primary_confirm_alone(
    tmp_path, no_time_to_reconnect
):
    """This is what a node sees when it is cut off together with the primary and one Sentinel."""
    with SentinelRedis(tmp_path, down_after_ms=PATIENT_MS) as group:
        primary, replica = group.servers
        *majority, last = group.sentinels
        async with writing_to(group.url) as is_confirmed:
            for server in (*majority, replica):
                server.kill()
            until(lambda: last.client.sentinel_slaves(group.NAME)[0]["is_disconnected"])
            until(lambda: not primary.replication()["connected_slaves"])
            assert not await is_confirmed()
            majority[0].start()
            await eventually(is_confirmed)


def test_a_demanded_number_of_replicas_is_never_waived(tmp_path, caplog):
    with (
        ReplicatedRedis(tmp_path) as group,
        embedded(tmp_path, group.url, redis_replicas=1) as relay,
    ):
        primary, replica = group.servers
        team = Team(relay, "ann", "bob")
        replica.kill()
        until(lambda: "SANDBANK_REDIS_REPLICAS demands 1" in caplog.text)
        assert reason(team.ann.send, "bob", "refused") == "unavailable"
        group.restart_as_replica(replica, of=primary)
        succeeds(team.ann.send, "bob", "accepted", idempotencyKey="key")
        assert payloads(team.bob.recv()) == ["accepted"]


@contextmanager
def sending_all_along(team):
    """Ann sends rising numbers to Bob during the block. Each must be stored, and only once."""
    confirmed, errors, stop = [], [], threading.Event()

    def send():
        try:
            while not stop.wait(0.005):
                number = len(confirmed)
                succeeds(team.ann.send, "bob", number, idempotencyKey=str(number))
                confirmed.append(number)
        except BaseException as error:
            errors.append(error)

    def wait_for_progress():
        target = len(confirmed) + 5
        until(lambda: errors or len(confirmed) >= target, FAILOVER_SECONDS)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        wait_for_progress()
        yield wait_for_progress
        wait_for_progress()
    finally:
        stop.set()
        sender.join()
    assert not errors
    stored, page = [], {"cursor": 0}
    while (page := succeeds(team.boss, "events.read", after=page["cursor"]))["events"]:
        stored += [event["data"] for event in page["events"] if event["kind"] == "message.sent"]
    assert payloads(stored) == confirmed


@pytest.mark.parametrize("deployment", [SentinelRedis, ClusterRedis])
@pytest.mark.parametrize("server", ["valkey", pytest.param("redis", marks=pytest.mark.slow)])
def test_nothing_confirmed_is_lost_in_an_automatic_or_a_forced_failover(
    tmp_path, deployment, server
):
    """tests/test_faults.py does the same to Redis, under a heavier load."""
    program = other_server(server) if server == "valkey" else None
    with (
        deployment(tmp_path, program=program, down_after_ms=PATIENT_MS) as group,
        embedded(tmp_path, group.url) as relay,
        patched(REAL_TIMEOUTS),
    ):
        team = succeeds(Team, relay, "ann", "bob")
        key = keys.of_session(team.id)[0]
        with sending_all_along(team) as wait_for_progress:
            group.pair(key)
            group.switch_over(key)
            wait_for_progress()
            primary, replica = group.pair(key)
            primary.kill()
            group.await_promotion(replica)


async def test_after_a_forced_failover_neither_primary_confirms_alone(tmp_path):
    with SentinelRedis(tmp_path, down_after_ms=PATIENT_MS) as group:
        old, new = group.servers
        async with writing_to(group.url) as is_confirmed:
            # These block the event loop, so the store's monitoring does not see them happen.
            group.switch_over()
            until(lambda: old.replication()["connected_slaves"] == 0)
            with patched(REAL_TIMEOUTS):
                await eventually(is_confirmed)
            # The old primary is running, so a second failover could promote it at any moment.
            assert not is_primary(old)
            events = keys.of_session("s")[-1]
            assert old.client.xrange(events) == new.client.xrange(events) != []


def test_sentinels_may_have_their_own_password_and_some_may_be_down(tmp_path):
    def complaint(url):
        with pytest.raises(StartupError) as caught, embedded(tmp_path, url):
            pass
        assert "hunter" not in str(caught.value)
        return str(caught.value)

    with SentinelRedis(tmp_path, down_after_ms=PATIENT_MS) as group:
        assert "is a Sentinel" in complaint(group.sentinels[0].url)
        assert "No such master" in complaint(group.url.replace(group.NAME, "other"))
        assert "Name the primary" in complaint(group.servers[1].url)
        for sentinel in group.sentinels:
            sentinel("ACL", "SETUSER", "relay", "on", ">hunter+2@", "+sentinel|master")
            sentinel("ACL", "SETUSER", "relay", "+sentinel|slaves")
            sentinel("ACL", "SETUSER", "default", "off")
        group.servers[0]("ACL", "SETUSER", "app", "on", ">hunter3", "~*", "&*", "+@all")
        group.servers[0]("ACL", "SETUSER", "default", "off")
        url = group.url.replace("://", "://app:hunter3@").removesuffix("/0") + "/2"
        assert "sentinel_password" in complaint(url)
        group.sentinels[0].kill()
        with embedded(
            tmp_path, url + "?sentinel_username=relay&sentinel_password=hunter+2%40"
        ) as relay:
            Team(relay, "ann")
        assert list(group.servers[0].client.info("keyspace")) == ["db2"]


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with ExitStack() as stack:
        group = stack.enter_context(ClusterRedis(folder, replicas=False, down_after_ms=PATIENT_MS))
        group.nodes = [stack.enter_context(embedded(folder, s.url)) for s in group.servers[:2]]
        yield group


@pytest.fixture
def cluster(shared_cluster):
    """That cluster, once both nodes have recovered from whatever test came before."""
    for node in shared_cluster.nodes:
        succeeds(Caller(node, None, ADMIN), "ops.sessions")
    return shared_cluster


def team_on(cluster, server):
    """A new team whose session is on this server."""
    while True:
        team = Team(cluster.nodes[0], "ann", "bob")
        if cluster.primary(keys.of_session(team.id)[0]) is server:
            return team


def test_sessions_spread_over_the_shards(cluster):
    sessions = [f"spread-{number}" for number in range(20)] + ["}{", "/"]
    for session in sessions:
        Caller(cluster.nodes[0], session, ADMIN)("session.create")
    DIRECT.open(f"{cluster.nodes[0].url}/healthz").close()
    assert all(server.client.keys("*spread-*") for server in cluster.servers)
    listed = Caller(cluster.nodes[1], None, ADMIN)("ops.sessions")["sessions"]
    assert {row["sessionId"] for row in listed} >= set(sessions)
    for group in [keys.INDEX, *map(keys.of_session, ["", *sessions])]:
        slots = {cluster.servers[0]("CLUSTER", "KEYSLOT", key) for key in group}
        assert slots == {keys.slot_of(group[0])}


def test_a_session_and_the_index_move_between_shards_while_in_use(cluster):
    team = Team(cluster.nodes[0], "ann", "bob", "cy")
    team.cy.relay = cluster.nodes[1]
    with team.cy.socket(push=False) as socket:
        socket("message.subscribe")
        with sending_all_along(team) as wait_for_progress:
            for key in [keys.of_session(team.id)[0], keys.INDEX[0]] * 2:
                with cluster.moving_slot(key):
                    time.sleep(0.05)  # so that calls meet the migration
                wait_for_progress()
        team.ann.send("cy", "from the other node")
        assert socket.notified()["payload"] == "from the other node"


def test_a_stuck_migration_or_a_frozen_shard_fails_only_its_own_sessions(cluster):
    with_index = cluster.primary(keys.INDEX[0])
    troubled = next(server for server in cluster.servers if server is not with_index)
    victim, bystander = team_on(cluster, troubled), team_on(cluster, with_index)

    def check_only_the_victim_fails():
        seconds = []
        for _ in range(20):
            seconds.append(seconds_until_refused(victim.ann, "context.get", key="k"))
            succeeds(bystander.ann, "context.set", key="k")
        assert median(seconds) < 0.4  # A call that waits takes half a second or more.

    with patched(REAL_TIMEOUTS), frozen(troubled):
        check_only_the_victim_fails()
    succeeds(victim.ann, "context.set", key="k", value=1)
    with cluster.moving_slot(keys.of_session(victim.id)[0]):
        check_only_the_victim_fails()
    assert succeeds(victim.ann, "context.get", key="k")["value"] == 1


@pytest.mark.parametrize("trouble", ["frozen shard", "stuck migration"])
def test_an_outage_extends_only_the_locks_of_the_sessions_that_it_affects(cluster, trouble):
    with_index = cluster.primary(keys.INDEX[0])
    troubled = next(server for server in cluster.servers if server is not with_index)
    victim, bystander = team_on(cluster, troubled), team_on(cluster, with_index)
    victim.bob.relay = cluster.nodes[1]  # so that both nodes meet the outage
    slot_key = keys.of_session(victim.id)[0]

    def is_free_while_the_victim_fails():
        last_failure[:] = [time.monotonic()]
        for caller in (victim.ann, victim.bob):
            assert reason(caller, "session.ping") == "unavailable"
        return succeeds(bystander.bob, "lock.acquire", name="src")["acquired"]

    last_failure = []
    with ExitStack() as outage:
        with suspended(SWEEP):
            victim.ann("lock.acquire", name="src", ttl=1_000)
            bystander.ann("lock.acquire", name="src", ttl=1_000)
            outage.enter_context(patched(REAL_TIMEOUTS))
            is_frozen = trouble == "frozen shard"
            outage.enter_context(frozen(troubled) if is_frozen else cluster.moving_slot(slot_key))
        until(is_free_while_the_victim_fails)
        is_free_while_the_victim_fails()  # By now, the victim's lock is overdue as well.
    assert succeeds(victim.bob, "lock.acquire", name="src", wait=LONG)["acquired"]
    assert time.monotonic() - last_failure[0] > 0.99


async def test_a_node_notes_the_outage_of_a_shard_that_no_call_has_met(cluster):
    """Locks and claims in that shard's sessions are extended from then on."""
    victim, bystander = (team_on(cluster, server).id for server in cluster.servers[:2])
    store = await open_store(Settings(store=cluster.url), Wakeups())
    try:
        began = time.monotonic()
        cluster.servers[0].kill()
        await asyncio.to_thread(until, lambda: store.last_outage(victim) > began)
        assert store.last_outage(bystander) < began
    finally:
        await store.close()
        cluster.servers[0].start()


async def test_a_lookup_of_the_shards_can_be_cancelled_at_any_moment(cluster):
    """Otherwise a node that is stopped during a lookup never ends."""
    topology = ClusterTopology(RedisUrl(cluster.url))
    for turns in range(40):
        lookup = asyncio.create_task(topology.refresh())
        for _ in range(turns):
            await asyncio.sleep(0)
        if lookup.cancel():
            with pytest.raises(asyncio.CancelledError):
                await lookup
