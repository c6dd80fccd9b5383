"""Tokens, and how agents and sessions begin and end."""

import json
from contextlib import ExitStack

import pytest
from websockets.exceptions import InvalidStatus

from support.embedded import SWEEP, suspended
from support.wire import (
    ADMIN,
    LONG,
    OK,
    Caller,
    Team,
    open_socket,
    reason,
    refusal,
    request,
)


def test_every_wrong_credential_gets_the_same_answer(relay, team):
    strangers = [
        Caller(relay, team.id),
        Caller(relay, team.id, "wrong"),
        Caller(relay, "unknown", team.boss.token),
        Caller(relay, team.id, team.boss.token, "nobody"),
        Caller(relay, team.id, team.ann.token, "bob"),
        Caller(relay, Team(relay).id, team.ann.token),
    ]
    [(status, body)] = {stranger.post(request("session.ping")) for stranger in strangers}
    assert (status, json.loads(body)["error"]["data"]) == (403, {"reason": "unauthorized"})


@pytest.mark.parametrize(
    "method",
    [
        "session.register",
        "session.unregister",
        "session.close",
        "sandbox.restart",
        "sandbox.complete",
        "message.dead",
        "message.requeue",
        "events.read",
        "ops.sessions",
    ],
)
def test_an_agent_cannot_manage(team, method):
    assert reason(team.ann, method, name="bob") == "forbidden"


def test_the_viewer_reads_and_changes_nothing(team):
    team.ann("context.set", key="k", value=1)
    assert team.viewer("context.get", key="k")["value"] == 1
    assert reason(team.viewer, "context.set", key="k") == "forbidden"
    assert reason(team.viewer, "message.recv") == "forbidden"


def test_only_the_admin_creates_sessions_and_it_is_given_a_session_token(relay, team):
    assert reason(Caller(relay, "new", "guess"), "session.create") == "unauthorized"
    assert (
        reason(Caller(relay, "new", "guess"), "session.register", name="a", sandboxId="b")
        == "unauthorized"
    )
    assert reason(team.admin, "session.create") == "conflict"
    with open_socket(relay) as admin:
        token = admin("session.auth", sessionId=team.id, token=ADMIN)["token"]
    assert Caller(relay, team.id, token)("session.ping") == OK
    assert reason(Caller(relay, team.id, token), "ops.sessions") == "forbidden"


def test_a_socket_authenticates_by_its_first_call_or_by_headers(relay, team):
    with open_socket(relay) as ann:
        assert "authenticate" in refusal(ann, "session.ping").message
        assert reason(ann, "session.auth", sessionId=team.id, token="wrong") == "unauthorized"
        assert ann("session.auth", sessionId=team.id, token=team.ann.token)["sandboxName"] == "ann"
        assert refusal(ann, "session.auth", sessionId=team.id, token=ADMIN).code == -32600
    with open_socket(relay, team.ann.headers) as ann:
        assert ann("session.ping") == OK
    with (
        pytest.raises(InvalidStatus, match="403"),
        open_socket(relay, team.ann.headers | {"X-Auth-Token": "wrong"}),
    ):
        pass


def test_a_foreign_origin_is_refused(relay, team):
    assert team.ann.post(request("session.ping"), Origin=relay.url)[0] == 200
    assert team.ann.post(request("session.ping"), Origin="https://example.com")[0] == 403
    with (
        pytest.raises(InvalidStatus, match="403"),
        open_socket(relay, {"Origin": "https://example.com"}),
    ):
        pass


def test_a_name_and_a_token_belong_to_one_agent(team):
    def register(name, token=None):
        return team.boss("session.register", name=name, sandboxId="box", token=token)

    assert register("ann", team.ann.token) == OK
    assert reason(register, "ann") == "conflict"
    assert reason(register, "cat", team.ann.token) == "conflict"
    assert reason(register, "cat", team.boss.token) == "conflict"
    assert reason(register, "orchestrator") == "reserved"


def test_the_first_completion_stands_and_wakes_who_waits(team):
    with team.bob.waiting("sandbox.wait", name="ann") as wait:
        team.ann("sandbox.complete", summary="done", result=[1])
        completion = wait.result()["completion"]
    assert (completion["status"], completion["result"]) == ("success", [1])
    team.boss("sandbox.complete", name="ann", status="failure")
    assert team.bob("sandbox.wait", name="ann")["completion"] == completion
    assert team.boss("events.read")["events"][-1]["kind"] == "agent.late"
    assert reason(team.bob.send, "ann", strict=True) == "recipient_gone"
    assert reason(team.bob, "sandbox.wait", name="cat") == "not_found"


def test_an_agent_is_lost_only_without_a_socket(team):
    with ExitStack() as sockets:
        with suspended(SWEEP):
            sockets.enter_context(team.add("quiet", lostAfter=500).socket())
            team.add("absent", lostAfter=600)
        lost = team.boss("sandbox.wait", name="absent", wait=LONG)["completion"]
        assert (lost["status"], lost["reason"]) == ("failure", "lost")
        assert team.agent("quiet")["state"] == "running"
        assert reason(team.ann, "sandbox.complete", reason="lost") == "forbidden"
        team.ann("sandbox.complete", status="failure", summary=lost["summary"])
        assert team.boss("sandbox.wait", name="ann")["completion"]["reason"] is None


def test_unregistering_revokes_at_once_and_frees_the_name(team):
    team.ann.send("bob", "old")
    with team.bob.socket() as bob, team.bob.waiting("context.changes", prefix="none") as poll:
        team.boss("session.unregister", name="bob")
        assert bob.close_code() == 1000
        assert poll.result()["changes"] == []
    assert team.ann("sandbox.wait", name="bob")["completion"]["status"] == "cancelled"
    assert team.add("bob").recv() == []
    assert reason(team.bob, "session.ping") == "unauthorized"


def test_a_restart_shuts_the_old_process_out_and_keeps_the_inbox(relay, team):
    team.ann.send("bob", "work")
    team.bob.recv(lease=LONG)
    new = Caller(relay, team.id, "the-new-token-of-bob")
    with team.bob.socket() as old, team.bob.waiting("message.recv") as poll:
        team.boss("sandbox.restart", name="bob", token=new.token)
        assert poll.result() == {"messages": []}
        assert old.close_code() == 1000
    assert reason(team.bob.recv) == "unauthorized"
    assert [(m["payload"], m["attempt"]) for m in new.recv()] == [("work", 2)]


def test_a_closed_session_can_only_be_read_and_only_by_admin_and_viewer(team):
    team.ann.send("bob", "unread")
    with team.boss.socket() as boss:
        assert boss("session.close") == OK
        assert boss.close_code() == 1000
    assert {reason(each, "session.ping") for each in (team.boss, team.ann)} == {"unauthorized"}
    assert reason(team.admin, "context.set", key="k") == "closed"
    assert [letter["message"]["payload"] for letter in team.letters()] == ["unread"]
    assert team.viewer("events.read")["events"][-1]["kind"] == "session.closed"
    [row] = [row for row in team.viewer("ops.sessions")["sessions"] if row["sessionId"] == team.id]
    assert (row["closed"], row["agents"], row["dead"]) == (True, 0, 1)


def test_only_the_admin_reopens_a_session_and_old_tokens_stay_revoked(relay, team):
    team.ann("context.set", key="k", value=1)
    team.ann("sandbox.complete", summary="done")
    team.boss("session.close")
    assert reason(team.boss, "session.create", reopen=True) == "unauthorized"
    assert reason(team.admin, "session.create") == "conflict"

    boss = Caller(relay, team.id, team.admin("session.create", reopen=True)["token"])
    assert boss("context.get", key="k")["value"] == 1
    assert reason(boss, "session.restore", name="nobody") == "not_found"
    assert boss("session.restore", name="ann") == boss("session.restore", name="ann") == OK
    [ann] = boss("session.agents")["agents"]
    assert (ann["name"], ann["state"], ann["summary"]) == ("ann", "completed", "done")
    assert reason(team.boss, "session.ping") == reason(team.ann, "session.ping") == "unauthorized"
