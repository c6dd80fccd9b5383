"""The operations of a workspace, on every backend."""

import asyncio
import os
import random
import shutil

import pytest

from sandbank_supervisor.workspace import (
    AlreadyExists,
    Diff,
    InvalidPath,
    Locked,
    NotFound,
    WorkspaceError,
    WriteConflict,
    limits,
)
from sandbank_supervisor.workspace.workspace import FileEvent
from support.relay import until


async def paths(ws, path="/files", **options):
    return [item.path for item in await ws.list(path, **options)]


async def test_files_are_written_listed_moved_and_removed(ws, connect):
    assert await paths(ws, "/") == ["/.artifacts", "/.runs", "/files", "/memory"]
    await ws.write("/files/a/run.sh", "é", executable=True)
    await ws.append("files//a/./run.sh", b"\0")
    await ws.write("/files/b", "")
    other = await connect()
    assert await other.read("/files/a/run.sh") == "é\0".encode()
    stat = await other.stat("/files/a/run.sh")
    assert (stat.kind, stat.size, stat.executable) == ("file", 3, True)
    assert await paths(other, recursive=True, limit=2) == ["/files/a", "/files/a/run.sh"]
    with pytest.raises(AlreadyExists):
        await ws.move("/files/a", "/files/b")
    await ws.move("/files/a", "/files/b", overwrite=True)
    assert (await ws.write("/files/b/run.sh", "new")).executable
    with pytest.raises(InvalidPath, match="recursive"):
        await ws.remove("/files/b")
    await ws.remove("/files/b", recursive=True)
    await ws.remove("/files/b", missing_ok=True)
    with pytest.raises(NotFound) as caught:
        await ws.remove("/files/b")
    assert (caught.value.code, await paths(other)) == ("NOT_FOUND", [])


async def test_bad_paths_and_values_change_nothing(ws, monkeypatch):
    await ws.write("/files/file", "x")
    before = await ws.query("log")
    bad = ["", "/files", "/etc/x", "/files/../x", "/files/\0", "/files/.GIT/config", "/memory/.env"]
    bad += ["/files/file/x", "/files/" + "x" * 256, "/files" + "/d" * 200, "/files/\ud800"]
    for path in bad:
        with pytest.raises(InvalidPath):
            await ws.write(path, "x")
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 3)
    for call in [
        ws.write("/files/big", "1234"),
        ws.append("/files/file", "123"),
        ws.checkpoint("12"),
        ws.checkpoint("two\nlines"),
        ws.log("sync"),
        ws.log("note", {"a": object()}),
        ws.log("note", "x" * 70_000),
        ws.query("tables"),
        ws.list("/", limit=-1),
        ws.rollback("nowhere"),
    ]:
        with pytest.raises(WorkspaceError):
            await call
    assert await ws.query("log") == before


async def test_every_write_raises_the_version_and_a_stale_one_conflicts(ws):
    first = await ws.write("/files/a", "same", if_match=0)
    await ws.write("/files/other", "")
    second = await ws.write("/files/a", "same", if_match=first.version)
    assert second.version > first.version
    for stale in (0, first.version):
        with pytest.raises(WriteConflict):
            await ws.write("/files/a", "lost", if_match=stale)
    assert await ws.stat("/files/a") == second


async def test_writers_at_once_lose_nothing(connect):
    async def work(n):
        ws = await connect()
        for i in range(5):
            await ws.append("/memory/log", f"{n}{i} ")
        return ws

    ws, *_ = await asyncio.gather(*map(work, range(3)))
    words = (await ws.read("/memory/log")).decode().split()
    assert sorted(words) == [f"{n}{i}" for n in range(3) for i in range(5)]


async def test_a_transaction_is_one_revision_and_keeps_concurrent_writes(ws, connect):
    other = await connect()
    async with ws.transaction() as tx:
        await tx.write("/files/d/a", "a")
        await tx.move("/files/d/a", "/files/d/b")
        await tx.append("/memory/log", "ours")
        assert await tx.read("/files/d/b") == b"a"
        assert await paths(other) == []
        await other.write("/files/d/theirs", "")
        await other.append("/memory/log", "theirs ")
    assert await paths(other, "/files/d") == ["/files/d/b", "/files/d/theirs"]
    assert await other.read("/memory/log") == b"theirs ours"
    assert [row["op"] for row in await ws.query("log", limit=2)] == ["transaction", "append"]
    with pytest.raises(WorkspaceError, match="ended"):
        await tx.write("/files/late", "")


async def test_a_failed_transaction_undoes_only_itself(ws):
    with pytest.raises(ZeroDivisionError):
        async with ws.transaction() as tx:
            await tx.write("/files/ours", "")
            await ws.write("/files/theirs", "")
            raise ZeroDivisionError
    assert await paths(ws) == ["/files/theirs"]


@pytest.mark.parametrize(
    "use",
    [
        lambda tx: tx.read("/files/d/a"),
        lambda tx: tx.write("/files/d/a", "ours"),
        lambda tx: tx.remove("/files/d", recursive=True),
    ],
)
async def test_a_transaction_conflicts_over_what_it_used(ws, use):
    await ws.write("/files/d/a", "old")
    with pytest.raises(WriteConflict):
        async with ws.transaction() as tx:
            await use(tx)
            await tx.write("/files/b", "")
            await ws.write("/files/d/a", "theirs")
    assert (await paths(ws), await ws.read("/files/d/a")) == (["/files/d"], b"theirs")


async def test_a_rollback_restores_every_folder_keeps_the_log_and_can_be_undone(ws, connect):
    everywhere = ("/.artifacts/x", "/.runs/x", "/files/x", "/memory/x")
    for path in (*everywhere, "/files/gone"):
        await ws.write(path, "old")
    await ws.checkpoint("good")
    for path in (*everywhere, "/files/new/x"):
        await ws.write(path, "new")
    await ws.remove("/files/gone")
    note = await ws.log("note", {"n": 1})
    assert await ws.diff("good") == Diff(("/files/new/x",), everywhere, ("/files/gone",))
    done = await (await connect()).rollback("good")
    assert await ws.diff("good", "current") == Diff((), (), ())
    assert (await ws.stat("/files/x")).version == done.id
    assert [(row["id"], row["data"]) for row in await ws.query("log", "note")] == [(note, {"n": 1})]
    assert [row["label"] for row in await ws.query("checkpoints")] == ["good"]
    await ws.rollback(done.id - 1)
    assert [row["path"] for row in await ws.query("files", "/files/*")] == [
        "/files/new/x",
        "/files/x",
    ]


async def test_watch_gives_every_change_under_a_path_in_order(ws, connect):
    other = await connect()
    await other.write("/files/d/earlier", "")
    async with ws.watch("/files/d") as events:
        first = (await other.write("/files/d/a", "1")).version
        await other.write("/files/dx", "")
        await other.write("/files/d/a", "2")
        await other.remove("/files/d/a")
        assert [await anext(events) for _ in range(3)] == [
            FileEvent("/files/d/a", "added", first),
            FileEvent("/files/d/a", "modified", first + 2),
            FileEvent("/files/d/a", "removed", first + 3),
        ]


async def test_a_lock_is_held_beyond_its_ttl_while_its_holder_lives(ws, connect, monkeypatch):
    other, now, looks = await connect(), 0, []
    monkeypatch.setattr(type(ws._backend), "now", lambda _: looks.append(now) or looks[-1])
    async with ws.lock("deploy", ttl=0.1), other.lock("another", ttl=5000):
        now = 1000
        await asyncio.to_thread(until, lambda: looks.count(now) > 1)  # One renewal is through.
        with pytest.raises(Locked):
            async with other.lock("deploy", wait=0.1):
                pass
    async with other.lock("deploy"):
        pass


async def test_a_holder_that_stalled_is_told_that_it_lost_its_lock(ws, connect, monkeypatch):
    other, now = await connect(), 0
    monkeypatch.setattr(type(ws._backend), "now", lambda _: now)
    async with ws.lock("deploy", ttl=900):
        now = 1000  # The lock has expired, but nobody has taken it.
    with pytest.raises(Locked, match="another holder"):
        async with ws.lock("deploy", ttl=900):
            now = 2000
            async with other.lock("deploy", ttl=900):
                pass


async def test_random_operations_match_a_plain_folder(ws, connect, folder):
    chance, plain = random.Random(8), folder("plain").write({})
    saved = {}

    def on_disk(op, a, b, text):
        if op in ("write", "append"):
            a.parent.mkdir(parents=True, exist_ok=True)
            with open(a, op[0]) as file:
                file.write(text)
        elif op == "remove":
            shutil.rmtree(a) if a.is_dir() else a.unlink()
        elif not a.exists() or b.exists() or a in b.parents:
            raise OSError
        else:
            b.parent.mkdir(parents=True, exist_ok=True)
            os.rename(a, b)

    async def step(files):
        op = chance.choice(["write", "write", "append", "remove", "move", "move"])
        a, b = ("/".join(chance.choices("aBé", k=chance.randint(1, 3))) for _ in "ab")
        text = "x" * chance.randrange(9)
        options = {"recursive": True} if op == "remove" else {}
        rest = {"remove": [], "move": [f"/files/{b}"]}.get(op, [text])
        call = getattr(files, op)(f"/files/{a}", *rest, **options)
        try:
            on_disk(op, plain.path / a, plain.path / b, text)
        except OSError:
            with pytest.raises((NotFound, AlreadyExists, InvalidPath)):
                await call
        else:
            await call
        assert {s.path: s.size for s in await files.list("/files", recursive=True)} == {
            f"/files/{path.relative_to(plain.path)}": path.stat().st_size if path.is_file() else 0
            for path in plain.path.rglob("*")
        }

    for n in range(60):
        if n % 5:
            await step(ws)
        else:
            async with ws.transaction() as tx:
                for _ in range(5):
                    await step(tx)
        if n % 10 == 0:
            saved[(await ws.checkpoint()).id] = plain.read()
        elif n % 23 == 0:
            await ws.rollback(ref := chance.choice(list(saved)))
            shutil.rmtree(plain.path)
            plain.write(saved[ref])
    other = await connect()
    for ref, files in {**saved, "current": plain.read()}.items():
        await other.export(folder(f"at-{ref}"), ref=ref)
        assert folder(f"at-{ref}").read() == files
