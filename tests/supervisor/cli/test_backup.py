"""`sandbank backup`."""

import itertools
import resource
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sandbank_agent import Client
from sandbank_relay import EmbeddedRelay, Settings
from sandbank_relay.store.sqlite.backup import BackupError, back_up
from support.command import finish
from support.relay import RelayProcess, until

ADMIN = "made-up-admin-token"


def client(relay, name=None):
    return Client(url=relay.url, session_id="s", token=ADMIN, name=name)


def serving(path):
    return EmbeddedRelay(
        Settings(port=0, home=path.parent, store=f"sqlite:///{path}", admin_token=ADMIN)
    )


@pytest.fixture
def store(sandbank):
    """The default store, of a relay that has stopped."""
    with serving(sandbank.home / "relay.db") as relay, client(relay) as orchestrator:
        orchestrator.call("session.create")
        orchestrator.context.set("key", "value")
    return sandbank.home / "relay.db"


def test_a_copy_made_under_traffic_serves_all_that_was_confirmed_before(sandbank, store):
    confirmed, done = [], threading.Event()

    def write(orchestrator):
        for n in itertools.takewhile(lambda _: not done.wait(0.002), range(9000)):
            orchestrator.send("reader", "number", n)
            orchestrator.context.set("last", n)
            confirmed.append(n)

    with (
        RelayProcess(sandbank.home, SANDBANK_ADMIN_TOKEN=ADMIN) as relay,
        client(relay) as orchestrator,
        ThreadPoolExecutor() as pool,
    ):
        orchestrator.call("session.register", name="reader", sandboxId="box")
        writing = pool.submit(write, orchestrator)
        try:
            before = until(lambda: len(confirmed) >= 50 and confirmed[-1])
            result = sandbank("backup", "a copy?#.db")
        finally:
            done.set()
        writing.result()

    assert result.returncode == 0, result.stderr
    (copy,) = sandbank.folder.iterdir()
    assert (copy.name, copy.stat().st_mode & 0o777) == ("a copy?#.db", 0o600)
    with serving(copy) as restored, client(restored, "reader") as reader:
        numbers = []
        while messages := reader.recv(limit=100):
            numbers += [message.payload for message in messages]
        last = reader.context.get("last")
    assert numbers == list(range(len(numbers)))
    assert before <= last <= numbers[-1] <= last + 1


def test_a_file_is_replaced_only_with_force(sandbank, store, tmp_path):
    source = store.rename(tmp_path / "100% odd?#.db")
    env = {"SANDBANK_STORE": f"sqlite:///{source}"}
    (copy := sandbank.folder / "copy.db").write_text("precious")
    refused = sandbank("backup", "copy.db", env=env)
    assert (refused.returncode, copy.read_text()) == (1, "precious")
    assert "--force" in refused.stderr
    assert sandbank("backup", "copy.db", "--force", env=env).returncode == 0
    with serving(copy) as restored, client(restored) as orchestrator:
        assert orchestrator.context.get("key") == "value"


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("relay.db", "part of the store itself"),
        ("relay.db.lock", "part of the store itself"),
        ("served.db", "may be in use"),
        (".", "is a folder"),
        ("missing/copy.db", "does not exist"),
    ],
)
def test_targets_that_not_even_force_allows(store, target, cause):
    with serving(store.parent / "served.db"), pytest.raises(BackupError, match=cause):
        back_up(store, store.parent / target, overwrite=True)


def test_what_is_no_store_is_not_copied(tmp_path):
    (tmp_path / "text").write_text("words " * 100)
    with closing(sqlite3.connect(tmp_path / "other")) as db:
        db.execute("CREATE TABLE t (x)")
    causes = {"absent": "no store at", "text": "not a database", "other": "not a Sandbank store"}
    for name, cause in causes.items():
        with pytest.raises(BackupError, match=cause):
            back_up(tmp_path / name, tmp_path / "copy.db")
    assert {path.name for path in tmp_path.iterdir()} == {"text", "other"}


def test_running_out_of_room_keeps_the_last_backup(sandbank, store):
    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    (copy := sandbank.folder / "copy.db").write_text("the last one")
    env = {"PYTHONDONTWRITEBYTECODE": "1"}  # Python would leave a cut-off .pyc for other tests.
    result = finish(sandbank.start("backup", "copy.db", "--force", env=env, preexec_fn=little_room))
    assert result.returncode == 1
    assert result.stderr.startswith("Cannot copy")
    assert (list(sandbank.folder.iterdir()), copy.read_text()) == ([copy], "the last one")


def test_for_redis_it_says_what_to_do_and_keeps_the_password_to_itself(sandbank):
    result = sandbank("backup", "copy.db", "--store", "rediss://:made-up@127.0.0.1:1")
    assert result.returncode == 2
    assert "redis-cli --rdb" in result.stderr
    assert "made-up" not in result.stderr
