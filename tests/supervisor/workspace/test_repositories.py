"""A nested repository comes back with its history, and with nothing that git would run."""

import hashlib
import os
import subprocess
from pathlib import Path

import pytest

from sandbank_supervisor.workspace import WriteConflict, open_workspace
from sandbank_supervisor.workspace.sync.forks import fork
from sandbank_supervisor.workspace.sync.mirror import Mirror

ENV = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}


def git(place, line, where="lib"):
    command = f'git() {{ command git -c user.name=A -c user.email=a@example.com "$@"; }}; {line}'
    done = subprocess.run(
        ["sh", "-ec", command], cwd=place.path / where, env=ENV, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def commit(name):
    return f"echo {name} > {name}; git add {name}; git commit -qm {name}"


def with_repository(place):
    git(place.write({"lib/": ""}), f"git init -qb main; {commit('first')}")
    return place


def history(place):
    """The subjects of a sound repository's commits, after whatever is not committed."""
    return git(place, "git fsck --no-dangling; git status --short; git log --format=%s")


def reasons(merged):
    return {item.path: item.reason for item in merged.left_out}


@pytest.fixture
async def local(tmp_path):
    async with await open_workspace("w", url="", home=tmp_path / "home") as workspace:
        yield workspace


async def test_history_makes_the_round_trip_and_settings_stay(ws, connect, folder):
    mine = with_repository(folder("mine").write({".gitignore": "*.pack\nindex\n"}))
    git(mine, "git remote add origin https://me:made-up@example.com/x; echo 2 > first; git stash")
    assert "'lib/.git' (all but its history)" in (await ws.take(mine)).summary()
    checkout = await (await connect()).materialize(box := folder("box"), label="a")
    assert history(box) == ["first"] and git(box, "git remote; git stash list") == []
    assert (await checkout.sync()).changed == ()

    ran = mine.path.parent / "ran"
    git(box, f"{commit('second')}; git tag v1; git gc -q --prune=now")
    git(box, f"echo 3 > staged; git add staged; git config core.fsmonitor 'touch {ran}'")
    box.write({"lib/.git/hooks/post-checkout": f"#!/bin/sh\ntouch {ran}"})
    (box.path / "lib/.git/hooks/post-checkout").chmod(0o755)
    merged = await checkout.sync()
    assert {"lib/.git/config", "lib/.git/hooks"} <= set(reasons(merged))
    assert merged.summary().startswith("Changed: 'lib/.git', 'lib/second', 'lib/staged'\n")

    git(mine, "touch first; git status")
    await ws.export(out := folder("out"))
    await ws.apply(mine)
    for place in (out, mine):
        assert history(place) == ["A  staged", "second", "first"]
        git(place, "git checkout -q v1")
    assert not ran.exists()
    assert git(mine, "git remote; git show stash:first") == ["origin", "2"]


async def test_branches_merge_and_so_do_commits_to_one_branch(local, folder):
    await local.take(with_repository(folder("mine")))
    work = {
        "a": f"{commit('a')}; git repack -adq",
        "b": f"git checkout -qb side; {commit('b')}; git checkout -q main",
        "c": commit("c"),
    }
    checkouts = {name: await local.materialize(folder(name), label=name) for name in work}
    for name, line in work.items():
        git(folder(name), line)
    assert [(await checkouts[name].sync()).conflicts for name in "abc"] == [(), (), ()]
    await local.export(out := folder("out"))
    assert sorted(history(out)) == ["Merge the work of c", "a", "c", "first"]
    assert git(out, "git log --format=%s side") == ["b", "first"]


async def test_apply_never_switches_a_branch(local, folder):
    await local.take(mine := with_repository(folder("mine")))
    checkout = await local.materialize(box := folder("box"), label="a")
    git(box, f"{commit('on-main')}; git checkout -qb side; {commit('on-side')}")
    await checkout.sync()
    await local.apply(mine)
    assert git(mine, "git branch") == ["* main", "  side"]
    assert history(mine) == ["?? on-side", "on-main", "first"]


async def test_what_one_side_prunes_stays_for_the_other(local, folder):
    await local.take(with_repository(folder("mine")))
    checkouts = [await local.materialize(folder(name), label=name) for name in "ab"]
    git(
        folder("a"),
        "git commit -q --amend -m other; git reflog expire --expire=all --all; git prune",
    )
    git(folder("b"), "git tag v1")
    assert [(await checkout.sync()).conflicts for checkout in checkouts] == [(), ()]
    await local.export(out := folder("out"))
    assert history(out) + git(out, "git log --format=%s v1") == ["other", "first"]


async def test_deleting_a_repository_that_another_commits_to_is_one_conflict(local, folder):
    await local.take(with_repository(folder("mine")))
    first, second = [await local.materialize(folder(name), label=name) for name in "ab"]
    git(folder("a"), commit("a"))
    folder("b").write({"lib/.git": None})
    await first.sync()
    assert [item.path for item in (await second.sync()).conflicts] == ["lib/.git"]
    await local.export(out := folder("out"))
    assert history(out) == ["a", "first"]


async def test_apply_neither_removes_a_repository_nor_replaces_a_submodule(local, folder):
    mine = with_repository(folder("mine")).write({"sub/.git": "gitdir: ../.git/modules/sub"})
    await local.take(mine)
    checkout = await local.materialize(box := folder("box"), label="a")
    git(box.write({"lib": None}), f"git init -q; {commit('new')}", "sub")
    await checkout.sync()
    applied = await local.apply(mine)
    assert applied.changed == ("lib", "lib/first", "sub/new")
    assert reasons(applied) == {"lib/.git": "repository", "sub/.git": "repository"}
    assert history(mine) == [" D first", "first"]


def renamed_in_index(old, new):
    def change(place):
        index = place.path / "lib/.git/index"
        body = index.read_bytes()[:-20].replace(old, new)
        index.write_bytes(body + hashlib.sha1(body).digest())

    return change


@pytest.mark.parametrize(
    ("change", "left"),
    [
        ({"lib/.git/objects/info/alternates": "/elsewhere"}, "lib/.git"),
        ({"lib/.git/commondir": "../elsewhere"}, "lib/.git"),
        ({"lib/.git/config": "[extensions]\n\tobjectFormat = sha256\n"}, "lib/.git"),
        ({"other/.git": "gitdir: ../elsewhere"}, "other/.git"),
        ({"other/.git": Path("../elsewhere")}, "other/.git"),
        ({"lib/.git/refs/heads/link": Path("/elsewhere")}, "lib/.git/refs/heads/link"),
        ({"lib/.git/rebase-merge/git-rebase-todo": "exec true"}, "lib/.git/rebase-merge"),
        ({"lib/.git/index": "DIRC"}, "lib/.git/index"),
        (renamed_in_index(b"abcd/x", b".GIT/x"), "lib/.git/index"),
        (renamed_in_index(b"abcd/x", b"../a/x"), "lib/.git/index"),
        (renamed_in_index(b"abcd/x", b"link/x"), "lib/.git/index"),
        ({"bare/HEAD": "ref: refs/heads/main", "bare/config": ""}, "bare/HEAD"),
        ({"bare/HEAD": Path("refs/heads/main")}, "bare/HEAD"),
    ],
)
async def test_what_git_would_obey_stays_in_the_sandbox(store, folder, far, tmp_path, change, left):
    place = folder("far").write({})
    (near := folder("near")).write({})
    await (mirror := Mirror(near.path)).connect(far, tmp_path)
    place.write({"lib/abcd/x": "", "lib/link": Path(".git"), "HEAD": "of a table"})
    git(place, "git init -q --template=; git add .")
    change(place) if callable(change) else place.write(change)
    for source in (place, mirror):
        forked = await fork(store, source, child := folder(f"child-{source.path.name}"))
        assert reasons(forked)[left] == "repository"
        assert (child.path / "HEAD").exists() and not os.path.lexists(child.path / left)
    assert not os.path.lexists(near.path / left)


async def test_apply_keeps_out_of_the_settings_of_your_bare_repository(local, folder):
    git(mine := folder("mine").write({}), "git init -q --bare lib", ".")
    await local.take(mine)
    await local.write("/files/lib/hooks/update", "true")
    with pytest.raises(WriteConflict, match="'lib/hooks/update'"):
        await local.apply(mine)


async def test_a_childs_commit_reaches_a_parent_in_a_remote_sandbox(store, folder, far, tmp_path):
    mirror = Mirror(with_repository(near := folder("near")).path)
    await mirror.connect(far, tmp_path)
    git(folder("far"), commit("parent"))
    forked = await fork(store, mirror, child := folder("child"))
    git(child, commit("child"))
    assert (await forked.merge(label="child")).conflicts == ()
    assert history(folder("far")) == ["child", "parent", "first"]
    await mirror.disconnect()
    assert history(near) == ["child", "parent", "first"]


async def test_a_gitignore_can_keep_a_history_at_home(local, folder):
    mine = with_repository(folder("mine"))
    assert "lib/.git/HEAD" in (await local.take(mine)).changed
    other = with_repository(folder("other")).write({".gitignore": ".git"})
    assert reasons(await local.take(other)) == {"lib/.git": "ignored"}


async def test_a_commit_that_the_parent_makes_during_the_merge_stays(parent, branch, monkeypatch):
    with_repository(parent)
    forked = await branch()
    git(forked.child, commit("child"))
    apply, late = parent.apply, [commit("late")]

    async def committing_first(store, changes):
        git(parent, late.pop() if late else "true")
        return await apply(store, changes)

    monkeypatch.setattr(parent, "apply", committing_first)
    assert (await forked.merge(label="c")).conflicts == ()
    assert sorted(history(parent)) == ["Merge the work of c", "child", "first", "late"]
