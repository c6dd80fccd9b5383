"""What survives a power cut. The extra `fcntl` request of macOS is imitated here."""

import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, closing

import pytest

from sandbank_relay.home import flush
from sandbank_relay.store.sqlite.database import open_database
from sandbank_relay.store.sqlite.flusher import Flusher
from sandbank_supervisor import Session, SubagentType, runs
from sandbank_supervisor.disk import write_durably
from sandbank_supervisor.session import folder
from sandbank_supervisor.workspace.team import work
from support.embedded import embedded
from support.relay import until
from support.wire import Team

F_FULLFSYNC = 51


def imitate_macos(monkeypatch, on_full_flush):
    caller = threading.current_thread()

    def request(descriptor, number):
        assert number == F_FULLFSYNC
        if threading.current_thread() is caller:  # A relay that other tests share may flush too.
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


def test_a_failed_flush_is_reported_and_repeated_without_another_write(
    monkeypatch, tmp_path, caplog
):
    log, attempts = tmp_path / "relay.db-wal", []

    def fail_twice(path):
        if path == log:
            attempts.append(path)
            if len(attempts) <= 2:
                raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr("sandbank_relay.store.sqlite.flusher.flush", fail_twice)
    monkeypatch.setattr("sandbank_relay.store.sqlite.flusher._RETRY_SECONDS", 0)
    with closing(Flusher(tmp_path / "relay.db")) as flusher:
        flusher.note_write()
        until(lambda: len(attempts) == 3)
    assert caplog.text.count(f"Cannot flush {log}: Too many open files") == 1


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDBANK_HOME", str(tmp_path / "home"))
    (project := tmp_path / "project").mkdir()
    (project / "app.py").write_text("the user's code")
    return project


async def test_work_reaches_the_disk_before_the_records_that_vouch_for_it(project, monkeypatch):
    flushes = []

    def note_flush(_):
        run, agent = session.folder, session.folder / "agents/a"
        record = json.loads((run / "work/1/work.json").read_text())
        state = json.loads((agent / "state.json").read_text())
        files = sorted(path.name for path in agent.glob("files/*.py"))
        is_merged = record["merged"] != record["given"]
        flushes.append((files, state["has_files"], is_merged, state["durability"]))

    for module in (folder, work):
        monkeypatch.setattr(module, "flush_file_system", note_flush)
    async with Session(["local"]) as session:
        await (await session.spawn("a", "echo new > new.py", files=project)).wait()
    assert flushes == [
        (["app.py"], False, False, "pending"),
        (["app.py", "new.py"], True, False, "pending"),
        (["app.py", "new.py"], True, True, "pending"),
    ]


async def test_only_a_task_that_a_resumed_run_relies_on_is_flushed(project, monkeypatch):
    flushes = []

    def note_flush(path):
        [key] = session.folder.glob("keys/*.json")
        flushes.append((path, (project / "f").read_text(), json.loads(key.read_text())["result"]))

    for module in (folder, work):
        monkeypatch.setattr(module, "flush_file_system", note_flush)
    async with Session(["local"], subagents={"w": SubagentType(command="echo x >> f")}) as session:
        await session.task("go", "w", files=project, merge=True)
        await session.task("go", "w", files=project, merge=True, key="k")
    assert flushes == [(project.resolve(), "x\nx\n", None)]


TEAM = """
import asyncio, sys
from sandbank_supervisor import Session, SubagentType

async def main(project):
    types = {"slow": SubagentType(command="touch began; sleep 600")}
    async with Session(["local"], subagents=types) as session:
        await (await session.spawn("early", "echo first | tee early.txt", files=project)).wait()
        late = "echo work > late.txt; sandbank-agent complete success first; touch began; sleep 600"
        await session.spawn("late", late, files=project)
        await session.spawn("checked", late, files=project, check="true")
        await session.task("go", "slow", files=project, merge=True, key="k")

asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.parametrize("resumes_twice", [False, True])
async def test_after_a_power_cut_a_resumed_run_trusts_only_flushed_work(
    project, monkeypatch, resumes_twice
):
    with subprocess.Popen([sys.executable, "-c", TEAM, project]) as supervisor:
        try:
            until(lambda: len([*project.parent.glob("home/runs/*/agents/*/files/began")]) == 3, 60)
        finally:
            supervisor.kill()
    [run] = runs.list_runs()
    for unflushed in ("late/files/late.txt", "slow-1/files/app.py"):
        (run.folder / "agents" / unflushed).write_text("")
    monkeypatch.setattr(runs, "boot_id", lambda: "the next boot")

    types = {"slow": SubagentType(command="cat app.py")}
    if resumes_twice:  # The second supervisor must still know which results are in doubt.
        async with Session(["local"], subagents=types, resume=run.id):
            pass
    async with Session(["local"], subagents=types, resume=run.id) as session:
        await session.spawn("early", "echo second", files=project)
        await session.spawn("late", "echo second | tee late.txt", files=project)
        await session.spawn("checked", "echo second", files=project, check="true")
        summaries = [result.summary for result in await session.wait_all()]
        assert summaries == ["first", "second", "second"]
        task = await session.task("go", "slow", files=project, merge=True, key="k")
    assert task.result == (project / "app.py").read_text() == "the user's code"
    assert list(run.folder.glob("agents/slow-1/before-restart-*/files/began"))
