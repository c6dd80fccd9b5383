"""Materialising and syncing, on every backend."""

import asyncio
import os
from pathlib import Path

import pytest

from sandbank_supervisor.workspace import Conflict, InvalidPath, Locked, NotFound, WriteConflict

TEXT = "".join(f"line {n}\n" for n in range(20))


@pytest.fixture
def files(connect, folder):
    async def files():
        out = folder(f"export-{os.urandom(4).hex()}")
        await (await connect()).export(out)
        return out.read()

    return files


async def test_everything_survives_the_round_trip(ws, connect, folder):
    tree = {"bin": "\0\udcff", "run": "#!", "empty/": "", "link": Path("/nowhere"), "repo/a": "a"}
    tree |= {
        "x" * 255: "",
        "naïve 名\n\udcfe": "n",
        "-rows": "r",
        "rows/x": "",
        ".gitignore": "*.o",
    }
    first = folder("first")
    checkout = await ws.materialize(first, label="a")
    first.write(tree | {".env": "KEY=1", "repo/.git/config": "", "a.o": ""})
    (first.path / "run").chmod(0o755)
    left_out = {item.path: item.reason for item in (await checkout.sync()).left_out}
    assert left_out == {".env": "secret", "repo/.git": "repository", "a.o": "ignored"}
    second = folder("second")
    checkout = await (await connect()).materialize(second, label="b")
    assert second.read() == tree
    assert os.access(second.path / "run", os.X_OK)
    second.write({"bin": None, "empty": None})
    await checkout.sync()
    assert (await ws.diff("after a", "after b")).removed == ("/files/bin", "/files/empty/")
    with pytest.raises(InvalidPath):
        await ws.write("/files/link/escape", "")


async def test_agents_that_sync_at_once_all_get_in(ws, connect, folder, files):
    await ws.write("/files/text", TEXT)
    checkouts, expected = [], TEXT
    for n in (2, 9, 17):
        checkouts.append(await (await connect()).materialize(place := folder(f"p{n}"), label="a"))
        place.write({"text": TEXT.replace(f"line {n}\n", f"edit {n}\n"), f"own{n}": ""})
        expected = expected.replace(f"line {n}\n", f"edit {n}\n")
    results = await asyncio.gather(*(checkout.sync() for checkout in checkouts))
    assert [result.conflicts for result in results] == [()] * 3
    assert await files() == {"text": expected, "own2": "", "own9": "", "own17": ""}


@pytest.mark.parametrize("policy", ["keep-both", "fail", "workspace", "sandbox"])
async def test_conflicts_follow_the_policy(ws, folder, files, policy):
    await ws.write("/files/a", "base")
    box = folder("box")
    checkout = await ws.materialize(box, label="a", on_conflict=policy, conflict_root="lost")
    box.write({"a": "sandbox", "b": ""})
    await ws.write("/files/a", "workspace")
    (conflict,) = (await checkout.sync()).conflicts
    assert (conflict.path, conflict.kind, conflict.resolution) == ("a", "content", policy)
    assert (
        await files()
        == {
            "keep-both": {"a": "workspace", "b": "", conflict.copy: "sandbox"},
            "fail": {"a": "workspace"},
            "workspace": {"a": "workspace", "b": ""},
            "sandbox": {"a": "sandbox", "b": ""},
        }[policy]
    )


async def test_a_file_in_the_way_of_the_copies_stays(ws, folder, files):
    checkout = await ws.materialize(box := folder("box"), label="a", conflict_root="a")
    box.write({"a": "sandbox"})
    await ws.write("/files/a", "workspace")
    (conflict,) = (await checkout.sync()).conflicts
    assert await files() == {"a": "workspace", conflict.copy: "sandbox"}


async def test_without_consistency_the_last_writer_wins_and_says_so(ws, folder, files):
    await ws.write("/files/text", TEXT)
    checkout = await ws.materialize(box := folder("box"), label="a", consistency="none")
    box.write({"text": TEXT + "end\n"})
    await ws.write("/files/text", "start\n" + TEXT)
    await ws.write("/files/untouched", "")
    assert (await checkout.sync()).conflicts == (Conflict("text", "content", "sandbox"),)
    assert await files() == {"text": TEXT + "end\n", "untouched": ""}


async def test_an_exclusive_checkout_makes_the_next_wait_for_its_work(ws, connect, folder):
    options = {"label": "a", "path": "/files/sub", "consistency": "exclusive-lock"}
    first, other = await ws.materialize(folder("first"), **options), await connect()
    with pytest.raises(Locked):
        await other.materialize(folder("second"), **options)
    waiting = asyncio.create_task(other.materialize(folder("second"), wait=100, **options))
    folder("first").write({"a": "a"})
    await first.sync()
    await first.close()
    await (await waiting).close()
    assert (folder("second").read(), await ws.read("/files/sub/a")) == ({"a": "a"}, b"a")


async def test_a_reattached_checkout_merges_nothing_twice(ws, connect, folder, files):
    checkout = await ws.materialize(box := folder("box"), label="a")
    box.write({"a": "first"})
    await ws.write("/files/b", "")
    await checkout.sync()
    await ws.write("/files/a", "second")
    box.write({"c": ""})
    merged = await (await (await connect()).reattach(folder("box"), checkout.id)).sync()
    assert (merged.changed, merged.conflicts) == (("c",), ())
    assert await files() == {"a": "second", "b": "", "c": ""}
    with pytest.raises(NotFound):
        await ws.reattach(box, "unknown")


async def test_take_and_apply_carry_each_sides_edits(ws, folder, files):
    mine = folder("mine").write({"text": TEXT, "old": "", ".git/HEAD": "mine"})
    await ws.take(mine)
    await ws.write("/files/text", TEXT + "theirs\n")
    await ws.remove("/files/old")
    await ws.take(mine.write({"new": ""}))
    assert await files() == {"text": TEXT + "theirs\n", "new": ""}
    assert (await ws.apply(mine.write({"text": "mine\n" + TEXT}))).changed == ("old", "text")
    assert mine.read() == {"text": f"mine\n{TEXT}theirs\n", "new": "", ".git/HEAD": "mine"}
    await ws.write("/files/text", TEXT + "again\n")
    await ws.apply(mine)
    assert (await ws.take(mine)).conflicts == ()
    assert (await files())["text"] == f"mine\n{TEXT}again\n"


@pytest.mark.parametrize(
    ("edit", "written"),
    [({"a": "mine"}, "a"), ({"a": None}, "a"), ({"x.o": "mine"}, "x.o"), ({"d/.env": "K"}, "d")],
)
async def test_apply_refuses_to_overwrite_and_changes_nothing(ws, folder, edit, written):
    mine = folder("mine").write({"a": "base", "d/x": "", ".gitignore": "*.o"})
    await ws.take(mine)
    await ws.remove("/files/d", recursive=True)
    for path in ("0", written):
        await ws.write(f"/files/{path}", "theirs")
    before = mine.write(edit).read()
    with pytest.raises(WriteConflict, match=f"'{written}'"):
        await ws.apply(mine)
    assert mine.read() == before


async def test_apply_backs_out_if_the_user_saves_meanwhile(ws, folder, monkeypatch):
    mine = folder("mine").write({"a": "base", "z": "base"})
    await ws.take(mine)
    for path in ("a", "new/x", "z"):
        await ws.write(f"/files/{path}", "theirs")
    apply = mine.apply
    monkeypatch.setattr(mine, "apply", lambda *given: mine.write({"z": "mine"}) and apply(*given))
    with pytest.raises(WriteConflict, match="'z'"):
        await ws.apply(mine)
    assert mine.read() == {"a": "base", "z": "mine"}


async def test_applying_a_rollback_undoes_agents_work_and_never_the_users_own(ws, folder):
    project = folder("project").write({"mine": "one"})
    await ws.take(project)
    await ws.checkpoint("first")
    await ws.take(project.write({"mine": "two", "new": "mine too"}))
    await ws.checkpoint("second")
    await ws.write("/files/theirs", "an agent's")
    await ws.apply(project)

    too_far = await ws.rollback("first")
    with pytest.raises(WriteConflict, match=r"(?s)a rollback has undone.*'new'.*'mine'"):
        await ws.apply(project)
    await ws.rollback(too_far.id - 1)
    await ws.rollback("second")
    await ws.write("/files/new", "changed by an agent")
    await ws.apply(project)
    assert project.read() == {"mine": "two", "new": "changed by an agent"}


async def test_only_the_lines_that_collide_with_the_users_edit_yield(ws, folder, files):
    await ws.take(mine := folder("mine").write({"text": TEXT}))
    agents = TEXT.replace("line 19", "agent")
    await ws.write("/files/text", agents.replace("line 0", "agent"))
    taken = await ws.take(mine.write({"text": TEXT.replace("line 0", "user")}))
    assert taken.conflicts == (Conflict("text", "content", "yours"),)
    assert await files() == {"text": agents.replace("line 0", "user")}


async def test_two_clones_keep_their_own_edits_and_get_the_agents_work(ws, folder, files):
    in_a, in_b = TEXT.replace("line 0", "in A"), TEXT.replace("line 9", "in B")
    a = folder("a").write({"text": in_a, "other": "old"})
    b = folder("b").write({"text": in_b, "other": "old"})
    await ws.take(a)
    await ws.write("/files/other", "an agent's")
    await ws.take(b)
    assert await files() == {"text": in_b, "other": "an agent's"}
    await ws.append("/files/text", "end\n")
    await ws.apply(a)
    assert a.read() == {"text": in_a + "end\n", "other": "an agent's"}
    await ws.take(a)
    assert await files() == a.read()
    await ws.apply(b)
    assert b.read() == {"text": in_b + "end\n", "other": "an agent's"}


async def test_a_file_that_the_user_now_ignores_leaves_the_workspace_only(ws, folder, files):
    await ws.take(mine := folder("mine").write({"token.txt": "made-up", "a": ""}))
    await ws.take(mine.write({".gitignore": "token.txt"}))
    assert set(await files()) == {".gitignore", "a"}
    await ws.apply(mine)
    assert mine.read()["token.txt"] == "made-up"
