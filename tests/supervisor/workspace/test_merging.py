import asyncio
import random
import shutil
from pathlib import Path

import pytest

from sandbank_supervisor.workspace import Conflict, WorkspaceError, limits, open_workspace
from sandbank_supervisor.workspace.sync.forks import fork


def text(**edits):
    return "".join(f"{edits.get(f'l{n}', n)}\n" for n in range(40))


async def test_children_and_their_parent_edit_one_file_at_once(parent, branch):
    parent.write({"a": text()})
    one, two = await asyncio.gather(branch("one"), branch("two"))
    one.child.write({"a": text(l0="one"), "new/one": "1"})
    two.child.write({"a": text(l39="two"), "new/two": "2"})
    (two.child.path / "a").chmod(0o755)
    parent.write({"a": text(l20="parent")})
    results = await asyncio.gather(one.merge(label="one"), two.merge(label="two"))
    assert [result.conflicts for result in results] == [(), ()]
    assert results[0].changed[0] == "a"
    merged = text(l0="one", l20="parent", l39="two")
    assert parent.read() == {"a": merged, "new/one": "1", "new/two": "2"}
    assert (parent.path / "a").stat().st_mode & 0o100


@pytest.mark.parametrize(
    ("kind", "base", "ours", "theirs"),
    [
        ("content", {"a": "0"}, {"a": "1"}, {"a": "2"}),
        ("binary", {"a": "\0" + text()}, {"a": "\0" + text(l0="x")}, {"a": "\0" + text(l9="y")}),
        ("add-add", {}, {"a": "1"}, {"a": "2"}),
        ("modify-delete", {"a": "0"}, {"a": "1"}, {"a": None}),
        ("delete-modify", {"a": "0"}, {"a": None}, {"a": "2"}),
        ("type", {}, {"a": "1"}, {"a/b": "2"}),
        ("type", {}, {"a/b": "1"}, {"a": "2"}),
        ("type", {}, {"a": Path("x")}, {"a": Path("y")}),
    ],
)
@pytest.mark.parametrize("resolution", ["keep-both", "fail", "workspace", "sandbox"])
async def test_a_conflict(parent, branch, folder, tmp_path, kind, base, ours, theirs, resolution):
    """A Task always keeps both versions. Only a workspace has the other policies."""
    parent.write(base)
    forked = await branch()
    ours = parent.write(ours).read()
    theirs = forked.child.write(theirs).read()
    forked.child.write({"other": "fine"})
    if resolution == "keep-both":
        merged = await forked.merge(label="../odd name")
    else:
        async with await open_workspace("w", url="", home=tmp_path) as ws:
            for path, content in base.items():
                await ws.write(f"/files/{path}", content)
            first = await ws.materialize(folder("first"), label="first")
            second = await ws.materialize(folder("second"), label="b", on_conflict=resolution)
            for name, source in (("first", parent), ("second", forked.child)):
                shutil.rmtree(tmp_path / name)
                source.path.rename(tmp_path / name)
            await first.sync()
            merged = await second.sync()
            await ws.export(parent)
    [conflict] = merged.conflicts
    assert (conflict.path, conflict.kind, conflict.resolution) == ("a", kind, resolution)
    expected = dict(theirs if resolution == "sandbox" else ours)
    if resolution != "fail":
        expected["other"] = "fine"
    if resolution == "keep-both" and theirs:
        assert conflict.copy.startswith(".sandbank-conflicts/___odd_name-")
        assert conflict.copy in merged.summary()
        expected |= {conflict.copy + name[1:]: content for name, content in theirs.items()}
    assert parent.read() == expected


async def test_a_text_over_the_limit_is_a_conflict(parent, branch, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MERGE_LINES", 10)
    parent.write({"a": text()})
    forked = await branch()
    parent.write({"a": text(l0="x")})
    forked.child.write({"a": text(l30="y")})
    assert (await forked.merge(label="c")).conflicts[0].kind == "too-large"


async def test_a_deleted_folder_keeps_what_the_other_side_added(parent, branch):
    parent.write({"d/old": "", "e/old": "", "f/old": ""})
    forked = await branch()
    parent.write({"d/new": "", "e": None})
    forked.child.write({"d": None, "e/new": "", "f": None})
    assert not (await forked.merge(label="c")).conflicts
    assert parent.read() == {"d/new": "", "e/new": ""}


def editing_before_each_write(place, monkeypatch, edits):
    apply, edits = place.apply, iter(edits)

    async def late(store, changes):
        place.write(next(edits, {}))
        return await apply(store, changes)

    monkeypatch.setattr(place, "apply", late)


async def test_an_edit_made_during_the_merge_is_merged_too(parent, branch, monkeypatch):
    parent.write({"a": text(), "gone": "0"})
    forked = await branch()
    forked.child.write({"a": text(l0="child"), "gone": None, "new": "child"})
    late = {"a": text(l30="late"), "gone": "late", "new": "late"}
    editing_before_each_write(parent, monkeypatch, [late])
    gone, new = (await forked.merge(label="c")).conflicts
    assert (gone, new.kind) == (Conflict("gone", "modify-delete", "keep-both"), "add-add")
    assert parent.read() == {**late, "a": text(l0="child", l30="late"), new.copy: "child"}


async def test_a_file_that_never_rests_keeps_both_versions(parent, branch, monkeypatch):
    parent.write({"a": text()})
    forked = await branch()
    forked.child.write({"a": text(l0="child")})
    editing_before_each_write(parent, monkeypatch, ({"a": text(l30=-n)} for n in range(99)))
    [conflict] = (await forked.merge(label="c")).conflicts
    assert conflict.kind == "blocked"
    assert parent.read()[conflict.copy] == text(l0="child")


async def test_a_cancelled_merge_finishes(parent, branch):
    forked = await branch()
    forked.child.write({"a": "1"})
    merging = asyncio.create_task(forked.merge(label="c"))
    await asyncio.sleep(0)
    merging.cancel()
    with pytest.raises(asyncio.CancelledError):
        await merging
    assert parent.read() == {"a": "1"}


async def test_a_grandchild_reaches_the_top(store, parent, branch, folder):
    parent.write({"a": text()})
    child = await branch()
    grandchild = await fork(store, child.child, folder("grandchild"))
    grandchild.child.write({"a": text(l0="g")})
    child.child.write({"a": text(l9="c")})
    await grandchild.merge(label="g")
    await child.merge(label="c")
    assert parent.read() == {"a": text(l0="g", l9="c")}


async def test_an_unknown_resolution_is_refused(folder, tmp_path):
    async with await open_workspace("w", url="", home=tmp_path) as ws:
        with pytest.raises(WorkspaceError, match="keep-both"):
            await ws.materialize(folder("box"), label="c", on_conflict="ours")


def scramble(place, chance, mark):
    for step in range(6):
        name = "/".join(chance.choices("ab", k=chance.randint(1, 3)))
        path = place.path / name
        if any(p.is_symlink() or p.is_file() for p in path.parents if place.path in p.parents):
            continue
        if path.is_symlink() or path.exists():
            place.write({name: None})
        content = f"{mark}{step}"
        place.write(chance.choice([{name: content}, {name: Path(content)}, {name + "/": ""}, {}]))


@pytest.mark.parametrize("seed", range(30))
async def test_random_edits_arrive_and_none_is_lost(parent, branch, seed):
    chance = random.Random(seed)
    scramble(parent, chance, "base")
    forked = await branch()
    scramble(forked.child, chance, "alone")
    await forked.merge(label="c")
    base = parent.read()
    assert base == forked.child.read()
    scramble(parent, chance, "ours")
    scramble(forked.child, chance, "theirs")
    written = {*parent.read().values(), *forked.child.read().values()} - {*base.values(), ""}
    await forked.merge(label="c")
    assert written <= set(parent.read().values())
