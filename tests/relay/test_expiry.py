"""How sessions make room for others."""

from support.relay import RelayProcess, until
from support.wire import ADMIN, TOKENS, Caller, Team, reason


def test_sessions_are_limited_and_go_when_unused(store_url, tmp_path):
    def sessions():
        return {row["sessionId"] for row in Caller(relay, None, ADMIN)("ops.sessions")["sessions"]}

    settings = {"SANDBANK_MAX_SESSIONS": "2", "SANDBANK_SESSION_TTL": "2"}
    with RelayProcess(tmp_path, store_url, **TOKENS, **settings) as relay:
        connected = Team(relay, "ann")
        with connected.ann.socket():
            Team(relay)  # it has no agents, so it makes room
            unused = Team(relay, "bob")
            assert sessions() == {connected.id, unused.id}
            assert reason(Team, relay) == "limit"
            until(lambda: unused.id not in sessions())
            assert sessions() == {connected.id}
        assert reason(unused.bob, "session.ping") == "unauthorized"
