"""The log tells what happened, and nothing that a caller has sent."""

import json
import logging

import pytest

from support.embedded import embedded
from support.relay import DIRECT, RelayProcess, until
from support.wire import ADMIN, TOKENS, VIEWER, Caller, Team, open_socket, refusal

SECRET = "the-secret-payload"
FAULTS = """
import asyncio
from functools import partial
from sandbank_relay.methods import tracing

def fail(value, _):
    asyncio.get_running_loop().call_soon(partial(int, bytes(value)))
    try:
        {}[bytes(value)]
    except KeyError as error:
        error.add_note(str(bytes(value)))
        raise ValueError(bytes(value)) from error

tracing.valid = fail
"""


def misbehave(relay):
    """Gives the team, and all that must not be logged."""
    team = Team(relay, "ann\u202e")
    ann = getattr(team, "ann\u202e")
    refusal(ann.send, SECRET, SECRET, strict=True)
    refusal(ann.send, "orchestrator", priority=SECRET)
    refusal(ann, SECRET)
    refusal(Caller(relay, SECRET, SECRET), "session.ping")
    ann.post(SECRET.encode())
    with open_socket(relay, ann.headers) as socket:
        assert refusal(socket.send, "orchestrator", SECRET, traceparent=SECRET).code == -32603
    with open_socket(relay) as socket:
        refusal(socket, "session.auth", sessionId=team.id, token=SECRET)
    return team, [SECRET, ADMIN, VIEWER, team.boss.token, ann.token]


@pytest.mark.parametrize("form", ["json", "text"])
def test_the_log_of_serve(form, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    options = {"SANDBANK_LOG_FORMAT": form.upper(), "SANDBANK_LOG_LEVEL": "info"}
    with RelayProcess(tmp_path, PYTHONPATH=str(tmp_path), **TOKENS, **options) as relay:
        team, secrets = misbehave(relay)
        assert relay.stop() == 0
    log = relay.log.read_text()
    assert [secret for secret in [*secrets, "\u202e"] if secret in log] == []
    assert "KeyError" in log and "in fail" in log and "A task or callback failed" in log
    if form == "text":
        assert 'INFO A call was refused method="message.send" reason="unknown_recipient"' in log
        return
    lines = [line for line in log.splitlines() if not line.startswith(("Listening", "Storing"))]
    [fault] = [entry for entry in map(json.loads, lines) if entry["message"] == "A call failed"]
    expected = {"level": "error", "method": "message.send", "session": team.id}
    assert expected.items() < fault.items() and fault["traceback"].endswith("ValueError")


def test_a_host_program_that_logs_everything_gets_no_secret(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("sandbank_relay.methods.tracing.valid", None)  # restores it afterwards
    exec(FAULTS, {})
    caplog.set_level(logging.WARNING, "websockets.client")
    caplog.set_level(logging.DEBUG)
    with embedded(tmp_path, f"sqlite:///{tmp_path}/relay.db") as relay:
        _, secrets = misbehave(relay)
        until(lambda: "A task or callback failed" in caplog.text)
    assert "KeyError" in caplog.text
    assert [secret for secret in secrets if secret in caplog.text] == []


def test_a_host_program_keeps_its_own_uvicorn_log(tmp_path, caplog, monkeypatch):
    for name in ("uvicorn", "uvicorn.access", "uvicorn.error"):
        caplog.set_level(logging.INFO, name)
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
    with embedded(tmp_path, f"sqlite:///{tmp_path}/relay.db") as relay:
        DIRECT.open(f"{relay.url}/healthz").close()
        logging.getLogger("uvicorn.access").info("the host's request")
        logging.getLogger("uvicorn.error").info("the host's start")
    records = [each.getMessage() for each in caplog.records if each.name.startswith("uvicorn")]
    assert records == ["the host's request", "the host's start"]
