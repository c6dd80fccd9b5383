"""Who waits for whom, and that nobody waits for the dead."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from sandbank_relay import maintenance
from sandbank_relay.methods import holdings, questions
from sandbank_relay.node import presence
from sandbank_relay.node.committer import Committer
from sandbank_relay.rpc.frames import NULL
from sandbank_relay.store.steps import UNAVAILABLE, Seal
from support.embedded import embedded
from support.relay import RelayProcess, until
from support.wire import LONG, TOKENS, Caller, Team, reason, request

NEW_TOKEN = "the-token-of-a-new-process"
ENDS = {"sandbox.complete": {}, "session.unregister": {}, "sandbox.restart": {"token": NEW_TOKEN}}


@contextmanager
def at_full_speed(caller, calls):
    """Repeats the calls, whatever their answers, from two connections."""
    stop, begun = threading.Event(), threading.Event()

    def repeat():
        while not stop.is_set():
            caller.post(calls * 25)
            begun.set()

    with ThreadPoolExecutor() as pool:
        loops = [pool.submit(repeat) for _ in range(2)]
        try:
            until(begun.is_set)
            yield
        finally:
            stop.set()
    for loop in loops:
        loop.result()


def test_a_circle_is_named_with_what_each_waits_for(crew):
    crew.cy("lock.acquire", name="src")
    question = crew.ann.send("bob", ask=True)["id"]
    with (
        crew.ann.waiting("message.await", id=question),
        crew.bob.waiting("lock.acquire", name="src/a.py"),
        crew.cy.waiting("sandbox.wait", name="ann"),
    ):
        until(lambda: all(crew.agent(name)["waitingFor"] for name in ("ann", "bob", "cy")))
        assert crew.boss("session.agents")["cycles"] == [["ann", "bob", "cy"]]
        assert [crew.agent(name)["waitingFor"] for name in ("ann", "bob", "cy")] == [
            [{"kind": "answer", "agent": "bob", "name": "note"}],
            [{"kind": "lock", "agent": "cy", "name": "src/a.py"}],
            [{"kind": "completion", "agent": "ann", "name": None}],
        ]
        crew.ann("sandbox.complete")
        crew.cy("sandbox.complete")
        crew.bob("message.reply", id=question)
    until(lambda: not any(row["waitingOn"] for row in crew.boss("session.agents")["agents"]))


def test_a_stall_is_named_only_while_everyone_is_idle_and_nothing_is_in_flight(crew, monkeypatch):
    def deadlocks():
        return crew.viewer("session.agents")["deadlocks"]

    monkeypatch.setattr(presence, "STANDSTILL_SECONDS", 0)
    crew.cy("sandbox.complete")
    with crew.ann.socket(push=False) as ann, crew.bob.socket(push=False) as bob:
        ann.begin("message.recv", wait=LONG, idle=1)
        bob.begin("sandbox.wait", name="ann", wait=LONG, idle=2)
        crew.boss("session.report", idle=True)
        assert deadlocks() == []  # The second of bob's waits is missing.
        second = bob.begin("message.recv", wait=LONG, idle=2, lease=LONG)
        [stall] = until(deadlocks)
        assert stall == {
            "kind": "stall",
            "waits": [
                {"waiter": "ann", "kind": "mail", "agent": None, "name": None},
                {"waiter": "bob", "kind": "completion", "agent": "ann", "name": None},
                {"waiter": "bob", "kind": "mail", "agent": None, "name": None},
            ],
        }
        conditions = [crew.agent(name)["condition"] for name in ("ann", "bob", "cy")]
        assert conditions == ["stalled", "stalled", None]
        assert (crew.agent("ann")["waitingFor"], crew.agent("ann")["waitingOn"]) == ([], [])

        for report in ({}, {"idle": True, "agents": {"ann": {"state": "working"}}}):
            crew.boss("session.report", **report)
            until(lambda: not deadlocks())
            crew.boss("session.report", idle=True)
            until(deadlocks)

        question = crew.ann.send("orchestrator", ask=True)["id"]
        assert deadlocks() == []
        crew.ann("message.abandon", id=question)
        until(deadlocks)

        crew.boss.send("bob")
        [message] = bob.finish(second)["messages"]
        bob("message.nack", ids=[message["id"]], delay=LONG)
        bob.begin("message.recv", wait=LONG, idle=2)
        bob("session.ping")
        assert deadlocks() == []
        bob("message.ack", ids=[message["id"]])
        until(deadlocks)
    assert reason(crew.ann, "session.report", idle=True) == "forbidden"


def test_a_question_that_nobody_awaits_is_open_but_no_wait(crew):
    for asker in (crew.ann, crew.cy):
        asker.send("bob", ask=True)
    assert (crew.agent("ann")["waitingOn"], crew.agent("ann")["waitingFor"]) == (["bob"], [])
    crew.boss("sandbox.restart", name="cy", token=NEW_TOKEN)
    assert crew.agent("cy")["waitingOn"] == []


def test_a_renewed_poll_is_the_same_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(presence.Presence, "flush", lambda self: None)  # It forgets a late poll.
    with embedded(tmp_path, None) as relay, (team := Team(relay, "ann", "bob")).bob.socket() as bob:
        team.ann("lock.acquire", name="src")
        assert not bob("lock.acquire", name="src", wait=1050)["acquired"]
        bob.begin("lock.acquire", name="src", wait=LONG)
        bob("session.ping")  # answered once the call before it waits
        assert bob("session.agents")["agents"][1]["waitingOn"] == ["ann"]


@pytest.mark.parametrize("end", ENDS)
def test_an_agent_at_full_speed_can_be_ended(crew, end):
    id = crew.boss("job.add", title="job")["id"]
    crew.bob("job.claim")
    crew.bob("lock.acquire", name="src/kept")
    calls = [
        request("lock.acquire", name="src/a"),
        request("job.extend", id=id, attempt=1, lease=LONG),
        request("lock.release", name="src/a"),
    ]
    with at_full_speed(crew.bob, calls):
        crew.boss(end, name="bob", **ENDS[end])
        assert crew.ann("lock.acquire", name="src", wait=LONG)["acquired"]
        assert crew.ann("job.claim", wait=LONG)["job"]["attempt"] == 2


def test_a_stream_of_questions_does_not_keep_a_silent_agent_alive(crew, monkeypatch):
    free, asked = holdings._free, []

    async def overtaken(scope, change, cleanup, upto):
        await free(scope, change, cleanup, upto)
        if cleanup.names == ["mute"] and Seal("mute") in change.ops:
            _, ops = questions.opening("ann", "mute", "q", NULL)
            asked.append(await scope.commit(ops, change.guards))

    monkeypatch.setattr(holdings, "_free", overtaken)
    crew.add("mute", lostAfter=1)
    assert crew.boss("sandbox.wait", name="mute", wait=LONG)["completion"]
    assert asked
    question = str(asked[0].stamp)
    assert reason(crew.ann, "message.await", id=question, wait=LONG) == "recipient_gone"


def test_what_is_left_for_the_sweep_is_of_no_more_use(crew, monkeypatch):
    async def no_sweep(node, session):
        pass

    monkeypatch.setattr(holdings, "CONFLICTS_BEFORE_DEFERRING", 0)
    monkeypatch.setattr(maintenance, "_sweep_session", no_sweep)
    held = {"id": crew.boss("job.add", title="job")["id"], "attempt": 1}
    crew.ann("job.claim")
    crew.ann("sandbox.complete")
    assert reason(crew.ann, "job.extend", **held, lease=LONG) == "conflict"
    assert reason(crew.ann, "job.finish", **held) == "conflict"

    old = crew.bob("lock.acquire", name="a")["fence"]
    crew.boss("sandbox.restart", name="bob", token=NEW_TOKEN)
    new = Caller(crew.relay, crew.id, NEW_TOKEN)("lock.acquire", name="a")["fence"]
    assert new > old

    monkeypatch.undo()
    assert crew.cy("job.claim", wait=LONG)["job"]["attempt"] == 2
    assert [lock["fence"] for lock in crew.boss("lock.list")["locks"]] == [new]


def test_a_revoked_socket_closes_though_the_store_failed_at_first(crew, monkeypatch):
    commit, failing, failed = Committer._commit, threading.Event(), threading.Event()

    async def flaky(self, steps):
        outcomes = await commit(self, steps)
        for index, step in enumerate(steps):
            if failing.is_set() and step.actor == "ann" and outcomes[index].refusal:
                outcomes[index] = UNAVAILABLE
                failed.set()
        return outcomes

    monkeypatch.setattr(Committer, "_commit", flaky)
    with crew.ann.socket(push=False) as socket:
        failing.set()
        crew.boss("session.unregister", name="ann")
        until(failed.is_set)
        failing.clear()
        assert socket.close_code() == 1000


def test_everything_survives_a_killed_relay(empty_store_url, tmp_path):
    with RelayProcess(tmp_path, empty_store_url, patient=True, **TOKENS) as relay:
        team = Team(relay, "ann", "bob")
        answered, open = (team.bob.send("ann", ask=True)["id"] for _ in range(2))
        team.ann("message.reply", id=answered, payload=1)
        held = team.ann("lock.acquire", name="a")
        team.boss("job.add", title="job")
        team.ann("job.claim")
        team.boss("sandbox.limit", name="bob", messages=0)
        relay.kill()
        relay.start()
        assert team.ann("lock.acquire", name="a") == held
        assert team.bob("job.claim") == {"job": None, "open": 1}
        assert team.bob("message.await", id=answered)["reply"]["payload"] == 1
        assert reason(team.bob.send, "ann") == "budget"
        team.ann("sandbox.complete")
        assert reason(team.bob, "message.await", id=open) == "recipient_gone"
        assert team.bob("lock.acquire", name="a")["fence"] > held["fence"]
        assert team.bob("job.claim")["job"]["attempt"] == 2
