"""A fault in a background task hangs no call, shows in /healthz, and passes."""

import json
import resource
from contextlib import closing, contextmanager

import pytest

from sandbank_relay.node.base_push import Feed
from sandbank_relay.node.committer import Committer
from sandbank_relay.node.metrics import Metrics
from sandbank_relay.node.presence import Presence
from sandbank_relay.store.sqlite import SqliteStore
from support.embedded import embedded
from support.relay import RelayProcess, until
from support.wire import OK, TOKENS, Caller, Team, payloads, reason


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    with embedded(tmp_path_factory.mktemp("home"), None) as relay:
        yield relay


def health(relay):
    with closing(Caller(relay).connection()) as connection:
        connection.request("GET", "/healthz")
        response = connection.getresponse()
        return response.status, json.load(response)


@contextmanager
def broken(owner, name):
    def fail(*arguments):
        raise RuntimeError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, fail)
        yield


@pytest.mark.parametrize("part", [(SqliteStore, "commit"), (Committer, "_take_shares")])
def test_while_commits_fail_calls_are_refused_and_afterwards_they_work(relay, team, part, caplog):
    with broken(*part):
        assert reason(team.ann.send, "bob") == "unavailable"
        assert health(relay) == (503, {"ok": False, "failing": ["commit"]})
    assert team.ann.send("bob", 1) == OK
    assert payloads(team.bob.recv()) == [1]
    assert health(relay) == (200, OK)
    assert caplog.messages == ["A background task failed"]


@pytest.mark.parametrize(
    ("task", "part"),
    [
        ("sweep", (SqliteStore, "due")),
        ("presence", (Presence, "flush")),
        ("heartbeat", (Presence, "note_beats")),
    ],
)
def test_a_failing_periodic_task_is_named_until_it_recovers(relay, task, part):
    with broken(*part):
        until(lambda: health(relay) == (503, {"ok": False, "failing": [task]}))
    until(lambda: health(relay) == (200, OK))


@pytest.mark.parametrize(
    ("subscribes", "part"),
    [
        (True, (Metrics, "note_taken")),
        (False, (Metrics, "note_taken")),
        (False, (Feed, "_announce")),
    ],
)
def test_a_socket_whose_pushes_fail_is_closed(relay, subscribes, part):
    team = Team(relay, "ann", "bob")
    with team.bob.socket(push=not subscribes) as socket:
        if subscribes:
            socket("message.subscribe")
        with broken(*part):
            team.ann.send("bob")
            assert socket.close_code() == 1011


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_is_named_until_there_is_room(tmp_path):
    with RelayProcess(tmp_path, **TOKENS) as relay:
        team = Team(relay, "ann")
        relay.limit_files_to(1)
        assert reason(team.ann.send, "ann") == "unavailable"
        assert health(relay) == (503, {"ok": False, "failing": ["store"]})
        relay.limit_files_to(None)
        assert health(relay) == (200, OK)
