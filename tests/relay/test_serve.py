"""`sandbank serve` as a process: its start, its end and its file."""

import re
import resource
import signal
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from sandbank_relay import Settings
from sandbank_relay.node.wakeups import Wakeups
from sandbank_relay.store import open_store
from support.command import Sandbank, finish
from support.relay import RelayProcess
from support.wire import ADMIN, LONG, OK, PATIENCE, TOKENS, Caller, Team, payloads, refusal


@pytest.fixture
def sandbank(tmp_path):
    return Sandbank(tmp_path)


def complaint(sandbank, *options, **env):
    done = finish(sandbank.start("serve", "--port", 0, *options, env=env), timeout=PATIENCE)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    return " ".join(done.stderr.split())


def test_it_starts_unconfigured_and_says_where(sandbank):
    process = sandbank.start("serve", "--port", 0)
    try:
        listening, storing, token = (process.stdout.readline() for _ in range(3))
        port = re.fullmatch(r"Listening on http://127.0.0.1:(\d+)\n", listening)[1]
        anyone = Caller(SimpleNamespace(port=int(port)), "new", "any token")
        assert anyone("session.register", name="ann", sandboxId="box") == OK
    finally:
        process.send_signal(signal.SIGINT)
        done = finish(process)
    assert (done.returncode, done.stderr) == (0, "")
    assert storing == f"Storing in {sandbank.home / 'relay.db'}\n"
    assert str(sandbank.home / "admin-token") in token
    for name in ("admin-token", "relay.db"):
        assert (sandbank.home / name).stat().st_mode & 0o777 == 0o600


def test_sigterm_ends_the_waits_and_the_state_outlives_it(store_url, tmp_path):
    with RelayProcess(tmp_path, store_url, patient=True, **TOKENS) as relay:
        team = Team(relay, "ann", "bob")
        sent = team.ann.send("bob", "kept", idempotencyKey="k")
        with (
            team.ann.socket() as ann,
            team.ann.waiting("message.recv") as poll,
            closing(team.ann.connection()) as stalled,
        ):
            stalled.request("POST", "/rpc", headers={"Content-Length": "10"})
            wait = ann.begin("sandbox.wait", name="bob", wait=LONG)
            ann("session.ping")
            relay.process.terminate()
            assert relay.process.wait(10) == 0  # A patient relay would drain for longer.
            assert stalled.getresponse().status == 503
            assert poll.result() == {"messages": []}
            assert ann.finish(wait) == {"completion": None}
            assert ann.close_code() == 1012
        assert "Traceback" not in relay.log.read_text()
        relay.start()
        assert team.ann.send("bob", "again", idempotencyKey="k") == sent
        assert payloads(team.bob.recv()) == ["kept"]


def test_a_second_relay_needs_its_own_file_and_port(sandbank, tmp_path):
    with RelayProcess(tmp_path, **TOKENS) as relay:
        assert "Another relay is using" in complaint(sandbank, "--store", relay.store)
        assert f"Port {relay.port} is in use" in complaint(sandbank, "--port", relay.port)
        assert Team(relay).boss("session.ping") == OK


def test_a_newer_format_is_refused_and_left_alone(sandbank):
    path = sandbank.folder / "newer.db"
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 999")
    before = path.read_bytes()
    assert "Upgrade Sandbank" in complaint(sandbank, "--store", f"sqlite:///{path}")
    assert path.read_bytes() == before


def test_an_open_relay_keeps_to_loopback(sandbank):
    assert "SANDBANK_ADMIN_TOKEN" in complaint(sandbank, "--host", "0.0.0.0")


@pytest.mark.parametrize(
    ("settings", "waits_for_disk"),
    [({}, False), ({"host": "0.0.0.0"}, True), ({"host": "0.0.0.0", "sync": "Normal"}, False)],
)
async def test_a_relay_for_other_machines_waits_for_the_disk(tmp_path, settings, waits_for_disk):
    store = await open_store(Settings(home=tmp_path, **settings), Wakeups())
    [(level,)] = store._db.execute("PRAGMA synchronous")
    await store.close()
    assert level == (2 if waits_for_disk else 1)


def test_wrong_settings_are_named_and_tokens_are_not_shown(sandbank):
    wrong = {"SANDBANK_ADMIN_TOKEN": "hunter2", "SANDBANK_SESSION_TTL": "inf"}
    said = complaint(sandbank, "--sync", "fast", **wrong)
    assert [name for name in ["--sync", *wrong] if name not in said] == []
    assert "hunter2" not in said


def test_a_token_may_come_with_the_line_end_of_its_file_and_none_is_stored(tmp_path):
    with RelayProcess(tmp_path, SANDBANK_ADMIN_TOKEN=ADMIN + "\r\n") as relay:
        team = Team(relay, "ann")
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert team.id.encode() in written
    assert [
        each for each in (team.admin, team.boss, team.ann) if each.token.encode() in written
    ] == []


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_a_full_disk_refuses_changes_until_there_is_room(tmp_path):
    confirmed = []

    def fill():
        for number in range(100):
            team.ann.send("bob", [number, "x" * 100_000])
            confirmed.append(number)

    with RelayProcess(tmp_path, **TOKENS) as relay:
        team = Team(relay, "ann", "bob")
        relay.limit_files_to(2_000_000)
        error = refusal(fill)
        assert (error.status, error.data["reason"]) == (503, "unavailable")
        assert team.agent("bob")["pending"] == len(confirmed) > 0
        assert "Calls are refused" in relay.log.read_text()
        relay.limit_files_to(None)
        team.ann.send("bob", ["after"])
        assert [payload[0] for payload in payloads(team.bob.recv())] == [*confirmed, "after"]
