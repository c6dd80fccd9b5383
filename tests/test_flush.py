"""What survives a power cut. The extra `fcntl` request of macOS is imitated here."""

import errno
import fcntl
import os
import shutil
from contextlib import ExitStack

import pytest

from sandbank_relay.home import flush
from sandbank_relay.store.sqlite.database import open_database
from sandbank_supervisor.disk import write_durably
from support.embedded import embedded
from support.relay import until
from support.wire import Team

F_FULLFSYNC = 51


def imitate_macos(monkeypatch, on_full_flush):
    def request(descriptor, number):
        assert number == F_FULLFSYNC
        on_full_flush(os.fstat(descriptor))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", request)


def test_a_record_reaches_the_disk_before_its_name_does(monkeypatch, tmp_path):
    record, flushed = tmp_path / "record", []
    imitate_macos(monkeypatch, lambda stat: flushed.append((stat.st_ino, record.exists())))
    write_durably(record, "text")
    assert flushed == [(record.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_file_system_without_the_request_works_but_a_failing_disk_is_reported(
    monkeypatch, tmp_path
):
    errors = [errno.ENOTSUP, errno.EIO]

    def fail(stat):
        raise OSError(errors.pop(0), "failed")

    imitate_macos(monkeypatch, fail)
    flush(tmp_path)
    with pytest.raises(OSError) as caught:
        flush(tmp_path)
    assert caught.value.errno == errno.EIO


@pytest.mark.parametrize("sync", ["normal", "full"])
def test_sqlite_flushes_fully_whenever_it_flushes(tmp_path, sync):
    with ExitStack() as resources:
        database = open_database(tmp_path / "relay.db", sync, resources)
        assert database.execute("PRAGMA fullfsync").fetchone() == (1,)


def test_a_confirmed_message_reaches_the_disk_without_a_checkpoint(monkeypatch, tmp_path):
    live, after_cut = tmp_path / "live", tmp_path / "after-cut"
    flushed_logs = [b""]
    monkeypatch.setattr(
        os, "fsync", lambda _: flushed_logs.append((live / "relay.db-wal").read_bytes())
    )
    with embedded(live, f"sqlite:///{live}/relay.db") as relay:
        team = Team(relay, "ann", "bob")
        team.ann("message.send", to="bob", type="note", payload="the last words")
        until(lambda: b"the last words" in flushed_logs[-1])
        after_cut.mkdir()
        shutil.copy(live / "relay.db", after_cut)
        (after_cut / "relay.db-wal").write_bytes(flushed_logs[-1])
    monkeypatch.undo()
    with embedded(after_cut, f"sqlite:///{after_cut}/relay.db") as relay:
        team.bob.relay = relay
        assert [message["payload"] for message in team.bob.recv()] == ["the last words"]
