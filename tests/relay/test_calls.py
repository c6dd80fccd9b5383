"""JSON-RPC itself, the fixed limits, context and events."""

import json

import pytest

from support.wire import (
    LONG,
    reason,
    refusal,
    request,
)


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        pytest.param(b"{", 400, -32700, id="cut"),
        pytest.param(b'"\xff"', 400, -32700, id="not UTF-8"),
        pytest.param(request("context.set", key="k", value=float("nan")), 400, -32700, id="NaN"),
        pytest.param(7, 200, -32600, id="no request"),
        pytest.param([], 200, -32600, id="empty batch"),
        pytest.param([request("session.ping")] * 1001, 200, -32600, id="long batch"),
        pytest.param(b"[" * 100_000, 200, -32600, id="deep"),
        pytest.param(request("nothing"), 200, -32601, id="unknown method"),
        pytest.param(request("message.subscribe"), 200, -32601, id="other transport"),
    ],
)
def test_a_bad_request_gets_its_error(team, body, status, code):
    got, response = team.ann.post(body)
    assert (got, json.loads(response)["error"]["code"]) == (status, code)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("to", None),
        ("to", ""),
        ("to", "a\n"),
        ("type", "x" * 513),
        ("priority", "high"),
        ("ttl", -1),
    ],
    ids=range(6),
)
def test_a_wrong_parameter_is_named(team, name, value):
    error = refusal(team.ann, "message.send", **{"to": "bob", "type": "note", name: value})
    assert error.code == -32602
    assert f"`{name}`" in error.message


@pytest.mark.parametrize("value", [b"1" + b"0" * 40, b"1e400", rb'"\u0000"', rb'"cut \ud83d"'])
def test_json_comes_out_as_it_went_in(team, value):
    call = json.dumps(request("message.send", to="bob", type="note", payload="VALUE")).encode()
    team.ann.post(b"\xef\xbb\xbf" + call.replace(b'"VALUE"', value))
    assert b'"payload":' + value in team.bob.post(request("message.recv"))[1]


def test_a_bad_member_of_a_batch_fails_alone_and_notifications_get_no_answer(team):
    notification = {"jsonrpc": "2.0", "method": "context.set", "params": {"key": "k"}}
    assert team.ann.post([notification]) == (204, b"")
    _, body = team.ann.post([1, notification, request("context.keys")])
    bad, good = json.loads(body)
    assert (bad["error"]["code"], good["result"]) == (-32600, {"keys": ["k"]})


def test_a_caller_has_a_hundred_waits_and_they_hold_up_nothing(team):
    with team.ann.socket() as ann:
        waits = [ann.begin("sandbox.wait", name="bob", wait=LONG) for _ in range(101)]
        assert reason(ann.finish, waits.pop()) == "limit"
        team.bob("sandbox.complete")
        assert all(ann.finish(wait)["completion"] for wait in waits)


def test_the_response_to_a_batch_is_bounded(team):
    team.ann("context.set", key="k", value="x" * 7_000_000)
    responses = json.loads(team.ann.post([request("context.get", key="k")] * 6)[1])
    assert ["result" in response for response in responses] == [True] * 5 + [False]
    assert responses[-1]["error"]["data"]["reason"] == "limit"


def test_a_page_stops_after_8_mib(team):
    for _ in range(4):
        team.ann.send("bob", "x" * 3_000_000)
    assert [len(team.bob.recv()) for _ in range(2)] == [3, 1]


def test_limit_is_clamped(team):
    for _ in range(2):
        team.ann.batch([request("message.send", to="bob", type="note")] * 600)
    assert [len(team.bob.recv(limit=limit, wait=-1)) for limit in (0, 5000)] == [1, 1000]


def test_a_write_with_an_old_version_is_refused_with_the_current_state(team):
    version = team.ann("context.set", key="k", value="ann", ifVersion=0)["version"]
    error = refusal(team.bob, "context.set", key="k", ifVersion=0)
    assert error.data == {"reason": "conflict", "value": "ann", "version": version}
    team.bob("context.delete", key="k", ifVersion=version)
    assert team.ann("context.get", key="k") == {"value": None, "version": 0}
    assert team.ann("context.set", key="k")["version"] > version


def test_changes_come_in_pages_with_the_latest_state_of_each_key(team):
    keys = [f"a/{number:04}" for number in range(1200)]
    for part in (keys[:600], keys[600:], ["b"]):
        team.ann.batch([request("context.set", key=key) for key in part])
    team.ann("context.delete", key=keys[0])
    first = team.bob("context.changes", prefix="a/")
    second = team.bob("context.changes", prefix="a/", after=first["cursor"])
    assert len(first["changes"]) == 1000
    seen = [(change["key"], change["deleted"]) for change in first["changes"] + second["changes"]]
    assert seen == [(key, False) for key in keys[1:]] + [(keys[0], True)]
    assert team.bob("context.keys", prefix="a/")["keys"] == keys[1:]
    with team.bob.waiting("context.changes", prefix="a/", after=second["cursor"]) as poll:
        team.ann("context.set", key="a/new")
        assert [change["key"] for change in poll.result()["changes"]] == ["a/new"]


def test_events_tell_the_story_page_by_page(team):
    team.ann.send("bob")
    [message] = team.bob.recv(lease=LONG)
    team.bob("message.ack", ids=[message["id"]])
    team.bob("events.emit", type="tool", data=1)
    first = team.boss("events.read", limit=2)
    events = team.boss("events.read", after=first["cursor"])["events"]
    assert [event["kind"] for event in first["events"]] == ["agent.registered"] * 2
    assert [event["kind"] for event in events] == [
        "message.sent",
        "message.delivered",
        "message.acked",
        "activity",
    ]
    assert events[0]["data"] == message
    assert events[-1]["data"] == {"type": "tool", "data": 1}
