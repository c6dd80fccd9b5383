"""Looking changes nothing, and holds up nobody. A trace context goes where its message goes."""

import time

import jsonschema
import pytest

from sandbank_relay import limits
from sandbank_relay.rpc.table import METHODS
from support.embedded import embedded
from support.relay import until
from support.wire import LONG, Team, payloads, request

PARENT = "00-" + "a1" * 16 + "-" + "b2" * 8 + "-01"


def test_watching_consumes_nothing(crew):
    with crew.viewer.socket() as watcher:
        crew.ann.send("bob", 1)
        crew.ann.send("orchestrator", 2)
        for _ in range(2):
            events = watcher("events.read")["events"]
            assert payloads(e["data"] for e in events if e["kind"] == "message.sent") == [1, 2]
            for method in ("session.agents", "message.dead", "ops.sessions", "job.list"):
                crew.admin(method)
        assert crew.admin("events.read")["events"] == events
    mail = crew.bob.recv() + crew.boss.recv()
    assert [(message["payload"], message["attempt"]) for message in mail] == [(1, 1), (2, 1)]


def test_a_watcher_that_stops_reading_holds_up_no_agent(crew, monkeypatch):
    monkeypatch.setattr(limits, "UNSENT_BYTES", limits.MIB)
    with crew.viewer.socket() as watcher, crew.bob.socket() as bob:
        for number in range(40):
            watcher.begin("events.read", wait=LONG)  # all history again, and it reads none of it
            crew.ann.send("bob", [number, "x" * 50_000])
            assert bob.notified()["payload"][0] == number
        assert watcher.close_code() == 1013


def test_discover_describes_each_method_as_it_is_served(crew):
    methods = {method["name"]: method for method in crew.viewer("rpc.discover")["methods"]}
    assert set(methods) == set(METHODS)
    for method in methods.values():
        assert method["description"]
        for param in method["params"]:
            jsonschema.Draft7Validator.check_schema(param["schema"])
            assert "$ref" not in str(param["schema"])
            if not param["required"]:
                jsonschema.validate(param["schema"]["default"], param["schema"])
    send = {param["name"]: param for param in methods["message.send"]["params"]}
    assert {name for name in send if send[name]["required"]} == {"to", "type"}
    assert send["priority"]["schema"] == {"enum": ["normal", "steer"], "default": "normal"}
    assert "idempotencyKey" in send
    assert methods["message.subscribe"]["x-transports"] == ["websocket"]


def trace_of(message):
    return {key: value for key, value in message.items() if key.startswith("trace")}


def test_a_trace_survives_broadcast_death_and_requeue(crew):
    trace = {"traceparent": PARENT, "tracestate": "a=1,b@c=2"}
    crew.ann("message.broadcast", type="t", **trace)
    crew.boss("session.unregister", name="cy")
    [letter] = crew.letters()
    crew.boss("message.requeue", ids=[letter["id"]], to="bob")
    assert [trace_of(message) for message in [letter["message"], *crew.bob.recv()]] == [trace] * 3


def test_an_invalid_traceparent_is_dropped_and_the_message_is_not(crew):
    wrong = [None, 7, {}, "", "\ud800", PARENT.upper(), PARENT + "-x", "ff" + PARENT[2:]]
    wrong += [PARENT.replace("a1", "00"), PARENT.replace("b2", "00"), f"01{PARENT[2:]}-{'x' * 600}"]
    send = {"to": "bob", "type": "t", "tracestate": "a=1"}
    crew.ann.batch([request("message.send", traceparent=value, **send) for value in wrong])
    assert [trace_of(message) for message in crew.bob.recv()] == [{}] * len(wrong)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ([1], None),
        ("\ud800", None),
        ("a=1 ,, B=2,c=\x1b,\td=4", "a=1,d=4"),
        (",".join(f"{key}={'x' * 200}" for key in "abc"), f"a={'x' * 200},b={'x' * 200}"),
    ],
    ids=["list", "surrogate", "members", "long"],
)
def test_what_is_valid_of_a_tracestate_is_kept(crew, given, kept):
    later_version = f"01{PARENT[2:]}-more"
    crew.ann.send("bob", traceparent=later_version, tracestate=given)
    [message] = crew.bob.recv()
    assert (message["traceparent"], message.get("tracestate")) == (later_version, kept)


def test_a_session_is_interrupted_while_its_supervisor_is_silent(crew):
    def states():
        [row] = [
            row for row in crew.admin("ops.sessions")["sessions"] if row["sessionId"] == crew.id
        ]
        return row["state"], crew.viewer("session.overview")["state"]

    assert states() == ("open", "open")
    crew.boss("session.supervise", lostAfter=1)
    until(lambda: states() == ("interrupted", "interrupted"))
    crew.boss("session.supervise", lostAfter=LONG)
    assert states() == ("open", "open")
    crew.boss("session.supervise", lostAfter=1)
    crew.boss("session.close")
    assert states() == ("closed", "closed")


def test_time_in_which_the_relay_was_down_does_not_interrupt_a_session(tmp_path, monkeypatch):
    store, real_time_ns = f"sqlite:///{tmp_path}/relay.db", time.time_ns
    with embedded(tmp_path, store) as relay:
        team = Team(relay)
        team.boss("session.supervise", lostAfter=60_000)
    monkeypatch.setattr(time, "time_ns", lambda: real_time_ns() + 3600 * 10**9)
    with embedded(tmp_path, store) as team.admin.relay:
        assert team.admin("session.overview")["state"] == "open"
        assert [row["state"] for row in team.admin("ops.sessions")["sessions"]] == ["open"]
