"""A session that floods the relay gets only its share of each commit."""

import asyncio
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from sandbank_relay import limits
from sandbank_relay.node.committer import Committer
from sandbank_relay.node.presence import Presence
from sandbank_relay.store.steps import UNAVAILABLE, Broadcast, Enqueue, EnqueueEach
from sandbank_relay.web.socket import Turns
from support.embedded import SWEEP, suspended
from support.relay import until
from support.wire import Team, payloads, reason, refusal, request


def sends(count, size=0, method="message.send"):
    to = {"to": "ann"} if method == "message.send" else {}
    return [request(method, n, type="t", payload=[n, "x" * size], **to) for n in range(count)]


def mail_in(steps):
    mail = Counter()
    for step in steps:
        for op in step.ops:
            if isinstance(op, Enqueue | EnqueueEach | Broadcast):
                mail[step.session] += len(op.messages) if isinstance(op, EnqueueEach) else 1
    return mail


@pytest.fixture
def commits(monkeypatch):
    """For each commit that holds mail, how much each session has in it."""
    seen, commit = [], Committer._commit

    async def spy(self, steps):
        if mail := mail_in(steps):
            seen.append(mail)
        return await commit(self, steps)

    monkeypatch.setattr(Committer, "_commit", spy)
    return seen


@pytest.mark.parametrize(
    ("count", "size", "method", "most"),
    [
        (1_000, 0, "message.send", 704),
        (4, 1_000_000, "message.send", 1),
        (20, 0, "message.broadcast", 1),
    ],
)
def test_a_flood_is_spread_over_commits_in_order(crew, commits, count, size, method, most):
    crew.cy.batch(sends(count, size, method))
    assert max(mail[crew.id] for mail in commits) == most
    assert [n for n, _ in payloads(crew.ann.recv(limit=count))] == list(range(count))


def test_another_session_goes_ahead_of_the_rest_of_a_flood(crew, commits, monkeypatch):
    other, commit = Team(crew.relay, "ann"), Committer._commit
    monkeypatch.setattr(limits, "STEPS_OF_SESSION", 10)
    # The flood gives way only once in each share, and it would do so to these background steps too.
    monkeypatch.setattr(Presence, "flush", lambda self: None)
    with (
        suspended(SWEEP),
        crew.cy.socket(push=False) as loud,
        other.ann.socket(push=False) as quiet,
    ):
        begun = threading.Event()

        async def send_once_the_flood_has_begun(self, steps):
            if mail_in(steps) and not begun.is_set():
                begun.set()
                quiet.begin("message.send", to="ann", type="t")
            return await commit(self, steps)

        monkeypatch.setattr(Committer, "_commit", send_once_the_flood_has_begun)
        loud.websocket.send(json.dumps(sends(1_000)))
        loud.finish(999)
    assert Counter({other.id: 1}) in commits[:-1]


def test_a_broadcast_that_would_hold_up_everyone_is_refused_whole(crew):
    crew.boss.batch(
        [request("session.register", name=f"a{n}", sandboxId="box") for n in range(130)]
    )
    error = refusal(crew.cy, "message.broadcast", type="t", payload="x" * limits.MIB)
    assert error.data["reason"] == "limit" and "broadcast its key" in error.message
    assert crew.ann.recv() == []


def test_the_rest_of_a_batch_fails_with_its_first_share(crew, monkeypatch):
    commit, failed = Committer._commit, threading.Event()

    async def fail_once(self, steps):
        if mail_in(steps) and not failed.is_set():
            failed.set()
            return [UNAVAILABLE] * len(steps)
        return await commit(self, steps)

    monkeypatch.setattr(Committer, "_commit", fail_once)
    responses = json.loads(crew.cy.post(sends(1_000))[1])
    assert Counter(r["error"]["data"]["reason"] for r in responses) == {"unavailable": 1_000}
    assert crew.ann.recv() == []


def test_a_swamped_session_refuses_requests_until_it_has_caught_up(crew, monkeypatch):
    commit, begun, go_on = Committer._commit, threading.Event(), threading.Event()

    async def slow(self, steps):
        if mail_in(steps):
            begun.set()
            await asyncio.to_thread(go_on.wait, 20)
        return await commit(self, steps)

    monkeypatch.setattr(Committer, "_commit", slow)
    monkeypatch.setattr(limits, "WAITING_STEPS", 50)
    with crew.cy.socket(push=False) as loud:
        loud.websocket.send(json.dumps(sends(1_000)))
        until(begun.is_set)
        assert reason(crew.cy.send, "ann") == "unavailable"
        go_on.set()
        loud.finish(999)
    crew.cy.send("ann")
    assert crew.agent("ann")["pending"] == 1_001


def test_a_socket_that_brings_much_is_not_read_until_its_turn(crew, monkeypatch):
    waiting, wait = [], Turns.wait

    def hold_back(self, callback):
        loop = asyncio.get_running_loop()
        waiting.append(lambda: loop.call_soon_threadsafe(wait, self, callback))

    with crew.cy.socket(push=False) as loud, ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:
            patch.setattr(Turns, "wait", hold_back)
            sent = pool.submit(loud.send, "ann", "x" * 7_000_000)
            until(lambda: waiting)
            crew.bob.send("ann", "small")
            assert payloads(crew.ann.recv()) == ["small"]
        [give_turn] = waiting
        give_turn()
        sent.result()
    assert crew.agent("ann")["pending"] == 1


async def test_turns_come_one_in_each_turn_of_the_loop():
    turns, order = Turns(), []
    for number in range(3):
        turns.wait(partial(order.append, number))
    for count in range(1, 4):
        await asyncio.sleep(0)
        assert order == list(range(count))
