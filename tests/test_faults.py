"""The fault test of benchmarks/faults in short, and proof that it notices a missing guarantee."""

import asyncio
import math
from functools import partial
from random import Random

import pytest

from faults import deployment as faults
from faults.checker import violations
from faults.load import record
from sandbank_agent.transport import core
from sandbank_agent.transport.driver import Driver
from support.redis import PATIENT_MS

ROUND = 400


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with faults.start_deployment(tmp_path_factory.mktemp("deployment")) as deployment:
        yield deployment


@pytest.fixture(autouse=True)
def no_failover_by_accident(monkeypatch):
    for kind in ("sentinel", "cluster"):
        patient = partial(faults.REDIS_KINDS[kind], down_after_ms=PATIENT_MS)
        monkeypatch.setitem(faults.REDIS_KINDS, kind, patient)


async def history_of(deployment, *schedule):
    return await record(deployment, ROUND * len(schedule), schedule, Random(1))


def leave_out(monkeypatch, parameter):
    """Every client's calls go without this parameter."""
    build = core.Call.__init__

    def without(call, method, params, now):
        build(call, method, params | {parameter: None}, now)

    monkeypatch.setattr(core.Call, "__init__", without)


async def test_every_promise_holds_under_every_fault(deployment):
    history = await history_of(deployment, *faults.FAULTS["single"])
    assert violations(history) == {}
    events = [event["event"] for event in history]
    assert events.count("confirmed") >= ROUND * len(faults.FAULTS["single"])
    assert events.count("counted") > len(faults.FAULTS["single"])


async def test_a_retry_without_its_idempotency_key_counts_twice(deployment, monkeypatch):
    encode = core.Call.encode

    def with_a_new_key(call, now):
        return encode(call, now).replace(b'Key":"', b'Key":"%d-' % call.attempts)

    monkeypatch.setattr(core.Call, "encode", with_a_new_key)
    schedule = faults.lose_the_answer_to_a_send, faults.lose_the_answer_to_a_swap
    found = violations(await history_of(deployment, *schedule))
    assert found.keys() >= {"stored twice", "increment counted twice"}


async def test_without_leases_a_lost_answer_loses_messages(deployment, monkeypatch):
    leave_out(monkeypatch, "lease")
    monkeypatch.setattr("sandbank_agent.inbox.FLOW_MESSAGES", math.inf)  # Pushes have leases.
    found = violations(await history_of(deployment, faults.lose_a_delivery))
    assert found.keys() == {"confirmed but not delivered"}


async def test_without_versions_increments_are_lost(deployment, monkeypatch):
    call, first_writers, together = Driver.call, set(), asyncio.Barrier(2)

    async def two_read_before_either_writes(driver, method, params):
        if method == "context.set" and len(first_writers) < 2:
            first_writers.add(driver)
            await together.wait()
        return await call(driver, method, params)

    monkeypatch.setattr(Driver, "call", two_read_before_either_writes)
    leave_out(monkeypatch, "ifVersion")
    found = violations(await history_of(deployment, faults.cut_the_clients_off))
    assert found.keys() == {"increment lost"}


async def test_batches_sent_backwards_break_the_order(deployment, monkeypatch):
    next_batch = core.Core._next_batch
    monkeypatch.setattr(core.Core, "_next_batch", lambda self: next_batch(self)[::-1])
    found = violations(await history_of(deployment, faults.cut_the_clients_off))
    assert found.keys() == {"stored out of order", "delivered out of order"}


async def test_a_redis_with_only_snapshots_forgets_what_it_confirmed(tmp_path):
    def take_a_snapshot(deployment, random):
        deployment.redis.client.save()
        deployment.send_one_more()

    with faults.start_deployment(tmp_path, "single", "--appendonly", "no") as deployment:
        found = violations(await history_of(deployment, take_a_snapshot, faults.kill_redis))
    assert "confirmed but not stored" in found


@pytest.mark.parametrize("kind", ["sentinel", "cluster"])
async def test_every_promise_holds_when_replicas_are_promoted_and_slots_move(tmp_path, kind):
    schedule = [faults.promote_a_lagging_replica]
    schedule += [faults.move_the_session if kind == "cluster" else faults.force_a_failover]
    with faults.start_deployment(tmp_path, kind) as deployment:
        assert violations(await history_of(deployment, *schedule)) == {}


async def test_without_the_wait_for_a_replica_a_promotion_loses_messages(tmp_path):
    def lose_a_confirmed_message(deployment, random):
        primary, replica = deployment.redis.pair()
        with replica.lagging():
            deployment.send_one_more()
            primary.kill()
        deployment.redis.await_promotion(replica)
        deployment.redis.restart_as_replica(primary, of=replica)

    with faults.start_deployment(tmp_path, "sentinel", SANDBANK_REDIS_REPLICAS="0") as deployment:
        found = violations(await history_of(deployment, lose_a_confirmed_message))
    assert "confirmed but not stored" in found and "id used twice" not in found
