"""Asking, replying, and learning that no reply can come."""

import pytest

from sandbank_relay import limits
from support.wire import LONG, OK, reason, refusal, request


def ask(asker, to, **params):
    return asker.send(to, "?", ask=True, **params)["id"]


def test_the_first_reply_stands_and_only_the_asker_reads_it(crew):
    id = ask(crew.ann, "bob")
    assert reason(crew.cy, "message.reply", id=id) == "not_found"
    assert reason(crew.bob, "message.await", id=id) == "not_found"
    assert crew.ann("message.await", id=id) == {"reply": None}
    with crew.ann.waiting("message.await", id=id) as answer:
        crew.bob("message.reply", id=id, payload=1)
        assert answer.result()["reply"]["payload"] == 1
    assert crew.bob("message.reply", id=id, payload=2) == OK
    crew.bob("sandbox.complete")
    assert crew.ann("message.await", id=id) == answer.result()
    assert crew.ann.recv() == crew.bob.recv() == []


@pytest.mark.parametrize("id", ["", "x", "1", "9" * 400])
def test_an_id_of_no_question_is_not_found(crew, id):
    assert reason(crew.ann, "message.await", id=id) == "not_found"
    assert reason(crew.ann, "message.reply", id=id) == "not_found"


@pytest.mark.parametrize("end", ["sandbox.complete", "session.unregister"])
def test_the_recipients_end_wakes_the_asker(crew, end):
    with crew.bob.waiting("message.await", id=ask(crew.bob, "ann")) as answer:
        crew.boss(end, name="ann")
        assert reason(answer.result) == "recipient_gone"


def test_a_restart_fails_only_the_questions_that_were_taken(crew):
    taken, unread = ask(crew.ann, "bob"), ask(crew.ann, "bob")
    crew.bob.recv(limit=1)
    crew.boss("sandbox.restart", name="bob", token="the-second-token-of-bob")
    assert reason(crew.ann, "message.await", id=taken) == "recipient_gone"
    assert crew.ann("message.await", id=unread) == {"reply": None}


def test_a_question_that_expires_fails_and_is_requeued_as_plain_mail(crew):
    id = ask(crew.bob, "ann", ttl=50)
    assert reason(crew.bob, "message.await", id=id, wait=LONG) == "dead_letter"
    crew.boss("message.requeue", ids=[crew.letters()[0]["id"]])
    [message] = crew.ann.recv()
    assert not message.get("ask")


def test_a_question_that_runs_out_of_attempts_fails(crew):
    id = ask(crew.bob, "ann")
    for _ in range(limits.DELIVERY_ATTEMPTS):
        crew.ann.recv(lease=LONG, wait=LONG)
        crew.ann("message.nack", ids=[id])
    assert reason(crew.bob, "message.await", id=id, wait=LONG) == "dead_letter"


def test_open_questions_are_limited(crew):
    question = request("message.send", to="cy", type="q", ask=True)
    for number in range(limits.OPEN_QUESTIONS // 1000):
        asked = crew.ann.batch([question] * 1000)
        assert len(crew.cy.recv(limit=1000)) == 1000, number
    assert "10,000" in refusal(ask, crew.ann, "bob").message
    assert crew.ann.send("bob") == OK
    crew.cy("message.reply", id=asked[0]["id"])
    assert ask(crew.ann, "bob")


def test_a_budget_stops_questions_but_not_replies(crew):
    id = ask(crew.ann, "bob")
    crew.boss("sandbox.limit", name="bob", messages=1)
    ask(crew.bob, "ann")
    assert reason(ask, crew.bob, "ann") == "budget"
    assert crew.bob("message.reply", id=id) == OK


def test_open_questions_to_the_orchestrator_are_listed_until_they_are_settled(crew):
    ask(crew.ann, "bob")
    first, second = (crew.ann.send("orchestrator", {"n": n}, ask=True)["id"] for n in (1, 2))

    def listed(**params):
        questions = crew.viewer("message.questions", **params)["questions"]
        return [(each["id"], each["from"], each["payload"]["n"]) for each in questions]

    assert listed() == [(first, "ann", 1), (second, "ann", 2)]
    assert listed(after=first) == [(second, "ann", 2)]
    assert reason(crew.ann, "message.questions") == "forbidden"
    assert [message["attempt"] for message in crew.boss.recv()] == [1, 1]
    crew.boss("message.reply", id=first)
    assert listed() == [(second, "ann", 2)]


@pytest.mark.parametrize("end", ["message.reply", "message.abandon", "sandbox.complete"])
def test_an_agent_waits_for_a_question_that_is_asked_on_its_behalf(crew, end):
    def ann():
        return next(row for row in crew.boss("session.agents")["agents"] if row["name"] == "ann")

    question = {"to": "orchestrator", "type": "may-i", "ask": True, "onBehalfOf": "ann"}
    assert reason(crew.bob, "message.send", **question) == "forbidden"
    crew.boss("session.report", agents={"ann": {"state": "working"}})
    id = crew.boss("message.send", **question)["id"]
    assert (ann()["condition"], ann()["waitingOn"]) == ("waiting", ["orchestrator"])
    assert ann()["waitingFor"] == [{"kind": "answer", "agent": "orchestrator", "name": "may-i"}]
    assert reason(crew.ann, "message.reply", id=id) == "not_found"
    assert reason(crew.ann, "message.abandon", id=id) == "not_found"
    assert reason(crew.viewer, "message.reply", id=id) == "forbidden"

    crew.boss(end, **{"name": "ann"} if end == "sandbox.complete" else {"id": id})
    assert ann()["condition"] != "waiting" and ann()["waitingFor"] == []
    assert all(each["abandoned"] for each in crew.boss("message.questions")["questions"])
    assert reason(crew.boss, "message.reply", id=id, strict=True) == "conflict"
