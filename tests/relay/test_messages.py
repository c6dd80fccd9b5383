"""Inboxes: order, leases, pushes, retries and dead letters."""

import json
from contextlib import closing, suppress

from websockets.frames import Frame, Opcode

from sandbank_relay import limits
from support.embedded import embedded
from support.relay import until
from support.wire import (
    LONG,
    OK,
    Team,
    payloads,
    reason,
    refusal,
    request,
)


def test_steer_comes_first_and_each_priority_keeps_its_order(team):
    for number, priority in enumerate(["normal", "steer", "normal", "steer"]):
        assert team.ann.send("bob", number, priority=priority) == OK
    assert payloads(team.bob.recv(limit=3)) == [1, 3, 0]
    [last] = team.bob.recv()
    assert (last["from"], last["to"], last["payload"], last["attempt"]) == ("ann", "bob", 2, 1)
    assert team.bob.recv() == []


def test_an_unknown_name_reaches_the_orchestrator_unless_the_send_is_strict(team):
    error = refusal(team.ann.send, "bbo", strict=True)
    assert error.data == {"reason": "unknown_recipient", "known": ["ann", "bob", "orchestrator"]}
    team.ann.send("bbo")
    assert [message["to"] for message in team.boss.recv()] == ["bbo"]


def test_a_broadcast_reaches_everyone_but_its_sender(team):
    team.ann("message.broadcast", type="note")
    assert [[m["to"] for m in each.recv()] for each in (team.ann, team.bob, team.boss)] == [
        [],
        [None],
        [None],
    ]


def test_a_waiting_call_goes_before_a_push(team):
    with team.bob.socket() as bob, team.bob.waiting("message.recv") as poll:
        team.ann.send("bob", "polled")
        assert payloads(poll.result()["messages"]) == ["polled"]
        team.ann.send("bob", "pushed")
        assert bob.notified()["payload"] == "pushed"


def test_an_abandoned_poll_takes_nothing(team):
    with closing(team.bob.connection()) as poll:
        poll.request(
            "POST", "/rpc", json.dumps(request("message.recv", wait=LONG)), team.bob.headers
        )
        until(lambda: team.agent("bob")["online"])
    until(lambda: not team.agent("bob")["online"])
    team.ann.send("bob", "kept")
    assert payloads(team.bob.recv()) == ["kept"]


def test_pushes_leave_the_backlog_and_keep_the_order_of_commit(team):
    team.ann.send("orchestrator", "backlog")
    with team.boss.socket() as boss:
        team.ann.batch(
            [
                request("context.set", key="k", value=1),
                request("message.send", to="orchestrator", type="note", payload="last"),
                request("sandbox.complete", summary="done"),
            ]
        )
        assert boss.notified("context.changed")["changedBy"] == "ann"
        assert boss.notified()["payload"] == "last"
        assert boss.notified("sandbox.state")["summary"] == "done"
    assert payloads(team.boss.recv()) == ["backlog"]


def test_a_lease_hides_a_message_until_it_runs_out(team):
    team.ann.send("bob")
    [first] = team.bob.recv(lease=LONG)
    assert team.bob.recv() == []
    team.bob("message.extend", ids=[first["id"]], lease=1)
    assert team.bob.recv(lease=LONG, wait=LONG) == [first | {"attempt": 2}]
    team.bob.recv(ack=[first["id"], "unknown"])
    assert team.agent("bob")["pending"] == 0


def test_a_subscription_keeps_its_window_and_its_leases_end_with_the_socket(team):
    for number in range(3):
        team.ann.send("bob", number)
    with team.bob.socket() as bob:
        bob("message.subscribe", lease=LONG)
        first = bob.notified()
        team.ann.send("bob", "stop", priority="steer")
        assert bob.notified()["payload"] == "stop"
        bob("message.ack", ids=[first["id"]])
        assert bob.notified()["payload"] == 1
    until(lambda: not team.agent("bob")["online"])
    assert [(m["payload"], m["attempt"]) for m in team.bob.recv()] == [("stop", 2), (1, 2), (2, 1)]


def test_a_key_takes_over_the_leases_of_a_socket_that_seems_alive(team):
    team.ann.send("bob")
    with team.bob.socket() as old, team.bob.socket() as new:
        old("message.subscribe", idempotencyKey="k")
        message = old.notified()
        new("message.subscribe", idempotencyKey="k")
        assert new.notified() == message
        team.ann.send("bob")
        assert old.close_code() == 1013
    assert team.bob.recv(lease=LONG, limit=1, idempotencyKey="k") == [message]


def test_a_key_makes_one_callers_send_happen_once(team):
    first = team.ann.send("bob", "first", idempotencyKey="k")
    assert team.ann.send("bob", "again", idempotencyKey="k") == first
    team.boss.send("bob", "other", idempotencyKey="k")
    assert payloads(team.bob.recv()) == ["first", "other"]


def test_the_tenth_failure_makes_a_dead_letter_that_can_be_requeued(team):
    team.ann.send("bob", "poison")
    for attempt in range(1, 11):
        [message] = team.bob.recv(lease=LONG, wait=LONG)
        assert message["attempt"] == attempt
        team.bob("message.nack", ids=[message["id"]])
    [letter] = until(team.letters)
    assert (letter["inbox"], letter["reason"]) == ("bob", "attempts")
    for _ in range(2):
        team.boss("message.requeue", ids=[letter["id"]])
    assert [(m["from"], m["payload"], m["attempt"]) for m in team.bob.recv()] == [
        ("ann", "poison", 1)
    ]
    assert team.letters() == []


def test_the_dead_letters_of_one_inbox_are_found_behind_a_page_of_others(team):
    team.ann.batch([request("message.send", to="bob", type="note")] * limits.PAGE_ITEMS)
    for number in range(3):
        team.boss.send("ann", number)
    for name in ("bob", "ann"):
        team.boss("session.unregister", name=name)
    first = team.boss("message.dead", inbox="ann", limit=2)["letters"]
    rest = team.boss("message.dead", inbox="ann", after=first[-1]["id"])["letters"]
    assert [payloads([each["message"] for each in page]) for page in (first, rest)] == [[0, 1], [2]]
    assert team.boss("message.dead", inbox="ann", after=rest[-1]["id"])["letters"] == []


def test_a_requeue_moves_all_its_letters_or_none(team):
    team.boss.send("ann", "stale", ttl=1)
    until(team.letters)
    team.boss.send("bob", "orphan")
    team.boss("session.unregister", name="bob")
    assert [letter["reason"] for letter in team.letters()] == ["expired", "recipient_gone"]
    ids = [letter["id"] for letter in team.letters()]
    assert reason(team.boss, "message.requeue", ids=ids) == "unknown_recipient"
    assert team.ann.recv() == []
    assert [letter["id"] for letter in team.letters(after=ids[0])] == ids[1:]
    team.boss("message.requeue", ids=ids, to="ann")
    assert payloads(team.ann.recv()) == ["stale", "orphan"]


def test_a_slow_reader_leaves_its_messages_in_the_inbox_and_gets_them_in_order(team):
    with team.bob.socket() as bob:
        for number in range(40):
            team.ann.send("bob", [number, "x" * 500_000])
        assert team.agent("bob")["pending"] > 10
        assert [bob.notified()["payload"][0] for _ in range(40)] == list(range(40))


def test_a_socket_that_falls_too_far_behind_is_closed(team):
    with team.bob.socket() as bob:
        for _ in range(60):
            team.ann("context.set", key="k", value="x" * 1_000_000)
            if not team.agent("bob")["online"]:
                break
        assert bob.close_code() == 1013


def test_answers_to_pings_count_as_unsent(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNSENT_BYTES", 100_000)
    pings = Frame(Opcode.PING, b"x" * 125).serialize(mask=True) * 4_000
    with embedded(tmp_path, None) as relay, (team := Team(relay, "bob")).bob.socket() as bob:
        for _ in range(4):  # unread answers make the client stop reading
            bob.begin("session.ping")
        with suppress(OSError):
            for _ in range(40):  # more than the system's buffers hold
                bob.websocket.socket.sendall(pings)
                if not team.agent("bob")["online"]:
                    break
        until(lambda: not team.agent("bob")["online"])


def test_kept_mail_is_acknowledged_by_the_next_keep_or_by_success(team):
    def pending():
        return {a["name"]: a["pending"] for a in team.boss("session.agents")["agents"]}["bob"]

    team.ann.send("bob", 1)
    team.ann.send("bob", 2)
    for left in (2, 1):
        [message] = team.bob.recv(limit=1, lease=LONG)
        for _ in range(2):  # The second call stands for a retry.
            team.bob("message.keep", ids=[message["id"]])
        assert pending() == left
    team.boss("sandbox.complete", name="bob")
    assert pending() == 0


def test_unsubscribing_by_key_gives_what_was_not_received_and_takes_nothing_more(team):
    with team.bob.socket() as socket:
        socket("message.subscribe", prefetch=2, idempotencyKey="k")
        for number in range(3):
            team.ann.send("bob", number)
        first, _ = socket.notified(), socket.notified()
        missed = team.bob("message.unsubscribe", idempotencyKey="k", received=[first["id"]])
        assert payloads(missed["messages"]) == [1]
        team.bob("message.ack", ids=[first["id"]])
        assert payloads(team.bob.recv()) == [2]
