"""The limits that are settings, on a relay where they are low."""

import pytest

from support.relay import RelayProcess
from support.wire import TOKENS, payloads, reason, refusal, request

LOW = {
    "SANDBANK_MAX_REQUEST_BYTES": "100000",
    "SANDBANK_MAX_INBOX_MESSAGES": "2",
    "SANDBANK_MAX_INBOX_STEER": "1",
    "SANDBANK_MAX_INBOX_BYTES": "50000",
    "SANDBANK_MAX_HISTORY_EVENTS": "5",
}


@pytest.fixture(scope="module")
def relay(store_url, tmp_path_factory):
    with RelayProcess(
        tmp_path_factory.mktemp("home"), store_url, patient=True, **TOKENS, **LOW
    ) as relay:
        yield relay


def forget_deletions(caller):
    for number in range(8):
        caller("context.set", key=f"gone {number}")
        caller("context.delete", key=f"gone {number}")


def test_a_large_request_is_refused_on_both_transports(team):
    error = refusal(team.ann.send, "bob", "x" * 100_000)
    assert (error.status, error.data) == (413, {"reason": "too_large", "limit": 100_000})
    with team.ann.socket() as ann:
        ann.begin("context.set", key="k", value="x" * 100_000)
        assert ann.close_code() == 1009


def test_a_full_inbox_refuses_the_new_message_and_still_takes_steer(team):
    team.ann.send("bob", 1)
    team.ann.send("bob", 2)
    assert reason(team.ann.send, "bob", 3, idempotencyKey="k") == "inbox_full"
    assert team.ann("message.broadcast", type="note") == {"ok": True, "skipped": ["bob"]}
    team.ann.send("bob", "stop", priority="steer")
    assert reason(team.ann.send, "bob", priority="steer") == "inbox_full"
    assert payloads(team.bob.recv()) == ["stop", 1, 2]
    team.ann.send("bob", 3, idempotencyKey="k")
    assert payloads(team.bob.recv()) == [3]


def test_an_inbox_is_also_full_by_size(team):
    team.ann.send("bob", "x" * 30_000)
    assert reason(team.ann.send, "bob", "x" * 30_000) == "inbox_full"


def test_trimmed_events_show_as_a_gap_and_cost_no_message(team):
    team.ann.send("bob", "kept")
    for number in range(20):
        team.ann("events.emit", type="line", data=number)
    page = team.boss("events.read")
    assert page["gap"]
    assert [event["data"]["data"] for event in page["events"]] == [15, 16, 17, 18, 19]
    assert "gap" not in team.boss("events.read", after=page["events"][0]["seq"])
    assert payloads(team.bob.recv()) == ["kept"]


def test_a_socket_whose_notifications_were_trimmed_is_closed(team):
    with team.bob.socket() as bob:
        team.ann.batch([request("message.broadcast", type="note")] * 20)
        assert bob.close_code() == 1013


def test_a_reader_that_missed_forgotten_deletions_starts_over(team):
    cursor = team.ann("context.set", key="kept")["version"]
    forget_deletions(team.ann)
    page = team.bob("context.changes", after=cursor)
    assert page["reset"]
    assert [change["key"] for change in page["changes"] if not change["deleted"]] == ["kept"]
    assert "reset" not in team.bob("context.changes", after=page["cursor"])


def test_keys_older_than_forgotten_deletions_can_be_paged_through(team):
    keys = [str(number) for number in range(1200)]
    for part in (keys[:600], keys[600:]):
        team.ann.batch([request("context.set", key=key) for key in part])
    forget_deletions(team.ann)
    first = team.bob("context.changes")
    second = team.bob("context.changes", after=first["cursor"])
    assert "reset" not in second
    changes = first["changes"] + second["changes"]
    assert [change["key"] for change in changes if not change["deleted"]] == keys

    team.ann("context.delete", key=keys[0])
    forget_deletions(team.ann)
    assert team.bob("context.changes", after=first["cursor"])["reset"]
