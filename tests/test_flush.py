"""Flushing on macOS, whose extra `fcntl` request is imitated here."""

import errno
import fcntl
import os
from contextlib import ExitStack

import pytest

from sandbank_relay.home import flush
from sandbank_relay.store.sqlite.database import open_database
from sandbank_supervisor.disk import write_durably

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
