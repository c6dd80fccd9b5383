"""Forgetting old revisions, and what a long history costs."""

import asyncio
import os
from pathlib import Path

import pytest

from sandbank_supervisor.workspace import (
    Locked,
    NotFound,
    WorkspaceError,
    WriteConflict,
    open_workspace,
    prune_workspace,
)
from sandbank_supervisor.workspace.store.objects import Store
from support.postgres import execute


@pytest.fixture
def prune(ws, url, name):
    """Closes `ws`, and prunes from its machine."""

    async def prune(before, **options):
        await ws.close()
        home = next(path for path in ws.store.path.parents if path.name == "workspaces").parent
        return await prune_workspace(name, before, url=url, home=home, **options)

    return prune


def stored(ws, url):
    size = sum(path.stat().st_size for path in Path(ws.store.path, "objects").glob("??/*"))
    query = f"SELECT sum(length(data)) FROM sandbank.chunks WHERE workspace = '{ws.name}'"
    return max(size, execute(url, query)[0][0] if url else 0)


async def revisions(ws):
    return [(row["id"], row["op"]) for row in reversed(await ws.query("log"))]


async def test_space_is_freed_and_all_from_the_ref_on_stays(ws, url, connect, prune, folder):
    await ws.take(mine := folder("mine").write({"a": "1\n2\n3\n4\n", "gone": ""}))
    old = await ws.materialize(folder("old"), label="old")
    await ws.write("/files/large", large := os.urandom(500_000))
    async with ws.transaction() as change:
        await change.write("/files/a", "1\n2\n3\ntheirs\n")
        await change.remove("/files/gone")
        await change.remove("/files/large")
    await ws.checkpoint("cut")
    checkout = await ws.materialize(box := folder("box"), label="new")
    stat = await ws.stat("/files/a")
    assert stored(ws, url) > 500_000

    pruned = await prune("current", sparing=["cut", "of another workspace"])
    assert (pruned.revisions, pruned.first) == (3, 6)
    assert stored(ws, url) < 20_000
    ws = await connect()
    kept = [(1, "create"), (2, "take"), (6, "checkpoint"), (7, "materialize"), (8, "prune")]
    assert await revisions(ws) == kept
    assert await ws.stat("/files/a") == stat
    for gone in (ws.rollback(4), ws.reattach(folder("old"), old.id)):
        with pytest.raises(NotFound):
            await gone
    await (await ws.reattach(box.write({"b": ""}), checkout.id)).sync()
    await ws.apply(mine.write({"a": "mine\n2\n3\n4\n"}))
    assert mine.read() == {"a": "mine\n2\n3\ntheirs\n", "b": ""}
    await ws.write("/files/large", large)
    assert await (await connect()).read("/files/large") == large


async def test_a_rollback_that_is_forgotten_still_spares_your_edits(ws, connect, prune, folder):
    await ws.take(mine := folder("mine").write({"a": "one"}))
    await ws.take(mine.write({"a": "two"}))
    await ws.rollback(2)
    await ws.take(mine.write({"b": ""}))
    await ws.log("later")
    for _ in range(2):
        await prune("current")
    with pytest.raises(WriteConflict, match=r"(?s)a rollback has undone.*'a'"):
        await (await connect()).apply(mine)


async def test_a_workspace_that_is_open_here_is_not_pruned(tmp_path):
    async with await open_workspace("w", url="", home=tmp_path) as ws:
        await ws.log("note")
        with pytest.raises(Locked, match="in use"):
            await prune_workspace("w", "current", url="", home=tmp_path)
    with pytest.raises(NotFound, match="no revision"):
        await prune_workspace("w", "typo", url="", home=tmp_path)


async def test_a_writer_on_another_machine_loses_nothing(postgres, name, tmp_path, monkeypatch):
    def machine(n):
        return {"url": postgres.url(), "home": tmp_path / str(n)}

    async with await open_workspace(name, **machine(1)) as ws:
        backend, swap = ws._backend, ws._backend.swap

        def pruned_between_upload_and_swap(*arguments):
            monkeypatch.undo()
            asyncio.run(prune_workspace(name, "current", **machine(2)))
            return swap(*arguments)

        monkeypatch.setattr(backend, "swap", pruned_between_upload_and_swap)
        await ws.write("/files/a", "kept")
    async with await open_workspace(name, **machine(3)) as ws:
        assert await revisions(ws) == [(1, "create"), (2, "prune"), (3, "write")]
        assert await ws.read("/files/a") == b"kept"


async def test_pruning_that_stops_half_way_harms_nothing(ws, url, connect, prune, monkeypatch):
    for content in (os.urandom(100_000), "small"):
        await ws.write("/files/a", content)

    def fail(*_):
        raise OSError("stopped")

    for owner, step in ((type(ws._backend), "cut"), (Store, "keep_only")):
        with monkeypatch.context() as patch, pytest.raises(WorkspaceError, match="stopped"):
            patch.setattr(owner, step, fail)
            await prune("current")
        async with await connect() as again:
            assert await again.read("/files/a") == b"small"
    await prune("current")
    assert stored(ws, url) < 20_000


async def test_a_run_reads_no_more_after_many_others(tmp_path, folder, monkeypatch):
    opened, reads, open_ = [], [], Store._open
    monkeypatch.setattr(Store, "_open", lambda store, id_: opened.append(id_) or open_(store, id_))
    mine = folder("mine").write({"a": ""})
    for n in range(6):
        opened.clear()
        async with await open_workspace("w", url="", home=tmp_path) as ws:
            await ws.take(mine)
            await ws.checkpoint(f"before-{n}")
            checkout = await ws.materialize(box := folder(f"box{n}"), label="a")
            box.write({"a": str(n)})
            await checkout.sync()
            await ws.diff()
            await ws.diff(f"before-{n}")
            await ws.query("log", limit=3)
            await ws.apply(mine)
        reads.append(len(opened))
    assert reads[-1] <= reads[2]


async def test_a_clone_keeps_its_own_edit_after_pruning(folder, tmp_path):
    async with await open_workspace("w", url="", home=tmp_path) as ws:
        await ws.take(first := folder("first").write({"a": "an uncommitted edit"}))
        await ws.checkpoint("between")
        for _ in range(2):
            await ws.take(folder("second").write({"a": "as committed"}))
    await prune_workspace("w", "current", url="", home=tmp_path)
    async with await open_workspace("w", url="", home=tmp_path) as ws:
        await ws.apply(first)
    assert first.read() == {"a": "an uncommitted edit"}
