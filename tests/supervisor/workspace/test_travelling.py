"""What travels, what does not, and what is never touched."""

import os
import random
import subprocess
import threading
from pathlib import Path

import pytest

from sandbank_supervisor.workspace import WorkspaceError, limits
from sandbank_supervisor.workspace.sync import folder as scan

NAMES = [
    "é",
    "e\u0301",
    "a\nb",
    "-rf",
    " ",
    '"q"',
    "back\\slash",
    "*",
    "\udcff",
    "n" * 255,
    "git~1",
]
ODD = {
    **{f"names/{name}": name for name in NAMES},
    "binary": os.fsdecode(random.Random(0).randbytes(700_000)),
    "zeros": "\0" * 200_000,
    "crlf": "a\r\nb\n",
    "nothing": "",
    "empty/inner/": "",
    "link": Path("crlf"),
    "dangling": Path("../nowhere"),
}


def reasons(report):
    return {item.path: item.reason for item in report.left_out}


async def test_everything_survives_both_ways(parent, branch):
    first = await branch("first")
    first.child.write(ODD)
    (first.child.path / "crlf").chmod(0o4755)
    await first.merge(label="first")
    second = await branch("second")
    for place in (parent, second.child):
        assert place.read() == ODD
        assert (place.path / "crlf").stat().st_mode & 0o7100 == 0o100
    second.child.write(dict.fromkeys(os.listdir(second.child.path)))
    await second.merge(label="second")
    assert parent.read() == {}


async def test_git_can_read_the_store(store, parent, branch):
    parent.write({"a/b": "1", "a.b": "2", "a0": ODD["binary"], "e/": "", "l": Path("a")})
    tree = (await branch()).base.id
    git = ["git", f"--git-dir={store.path}"]
    subprocess.run([*git, "fsck", "--strict"], check=True, capture_output=True)
    assert subprocess.check_output([*git, "cat-file", "blob", f"{tree}:a/b"]) == b"1"


async def test_only_changes_are_read_and_written(parent, branch, monkeypatch):
    monkeypatch.setattr(scan, "is_settled", lambda *_: True)
    parent.write({"same": "0", "edited": "0"})
    (parent.path / "edited").chmod(0o600)
    forked = await branch()
    before = (parent.path / "same").stat().st_ctime_ns
    forked.child.write({"edited": "longer"})  # The file's time may not have moved yet.
    assert (await forked.merge(label="c")).changed == ("edited",)
    assert (parent.path / "same").stat().st_ctime_ns == before
    assert (parent.path / "edited").stat().st_mode & 0o777 == 0o600
    opened, open_file = [], scan.open_file
    monkeypatch.setattr(scan, "open_file", lambda *a: opened.append(a[1]) or open_file(*a))
    await branch("next")
    assert opened == ["edited"]


async def test_quick_edits_that_keep_size_and_time_are_seen(parent, branch):
    parent.write({"a": "-"})
    forked = await branch()
    for digit in "0123456789":
        forked.child.write({"a": digit})
        os.utime(forked.child.path / "a", (1, 1))
        await forked.merge(label="c")
        assert parent.read() == {"a": digit}


async def test_what_is_left_out_is_reported_and_stays(parent, branch):
    private = {".env": "key", "lib/.git": "x", "build/out": "x", "lib/a.log": "x"}
    shared = {
        ".gitignore": "\ufeffbuild/\r\n*.log\r\n",
        "lib/.gitignore": "!b.log",
        "lib/b.log": "",
    }
    parent.write(private | shared)
    os.mkfifo(parent.path / "pipe")
    forked = await branch()
    assert forked.child.read() == shared
    assert reasons(forked) == {
        ".env": "secret",
        "build": "ignored",
        "lib/.git": "repository",
        "lib/a.log": "ignored",
        "pipe": "special",
    }
    forked.child.write({"lib": None, ".GIT/hooks/pre-commit": "x", ".env": "other", "c.log": ""})
    merged = await forked.merge(label="c")
    assert reasons(merged) == {".GIT": "repository", ".env": "secret", "c.log": "ignored"}
    assert parent.read() == private | {".gitignore": shared[".gitignore"]}


async def test_ignoring_a_file_does_not_delete_it(parent, branch):
    parent.write({"d/a": "0", "d/b": "0"})
    forked = await branch()
    forked.child.write({".gitignore": "d/", "d/a": "1", "d/new": ""})
    assert reasons(await forked.merge(label="c")) == {"d/new": "ignored"}
    assert parent.read() == {".gitignore": "d/", "d/a": "1", "d/b": "0"}


async def test_an_ignored_file_of_the_parent_is_not_overwritten(parent, branch):
    parent.write({".gitignore": "a", "a": "mine"})
    forked = await branch()
    forked.child.write({".gitignore": None, "a": "theirs"})
    [conflict] = (await forked.merge(label="c")).conflicts
    assert parent.read() == {"a": "mine", conflict.copy: "theirs"}


async def test_no_git_setting_is_obeyed(parent, branch, folder, monkeypatch):
    home = folder("home").write({".gitconfig": "[broken", "repository/config": "[broken"})
    monkeypatch.setenv("HOME", str(home.path))
    monkeypatch.setenv("GIT_DIR", str(home.path / "repository"))
    monkeypatch.setenv("GIT_CONFIG_PARAMETERS", "broken")
    rest = {".gitattributes": "* merge=binary eol=lf text", ".git/config": "[broken"}
    parent.write({"a": "1\r\n2\r\n3\r\n4\r\n", **rest})
    forked = await branch()
    parent.write({"a": "x\r\n2\r\n3\r\n4\r\n"})
    forked.child.write({"a": "1\r\n2\r\n3\r\ny\r\n"})
    await forked.merge(label="c")
    assert parent.read() == {"a": "x\r\n2\r\n3\r\ny\r\n", **rest}


async def test_a_folder_that_becomes_a_link_is_not_written_through(
    parent, branch, folder, monkeypatch
):
    outside = folder("outside").write({"a": "0", "b": "0"})
    parent.write({"d/a": "0", "d/b": "0", ".sandbank-conflicts": outside.path})
    forked = await branch()
    forked.child.write({"d/a": "1", "d/b": None, "d/c": "1"})
    apply = parent.apply

    async def swapping(store, changes):
        parent.write({"d": None}).write({"d": outside.path})
        return await apply(store, changes)

    monkeypatch.setattr(parent, "apply", swapping)
    [conflict] = (await forked.merge(label="c")).conflicts
    assert outside.read() == {"a": "0", "b": "0"}
    assert parent.read()[f"{conflict.copy}/c"] == "1"


@pytest.mark.parametrize("opener", ["open_file", "open_folder"])
async def test_what_becomes_a_link_is_not_read_through(parent, branch, folder, monkeypatch, opener):
    outside = folder("outside").write({"a": "private"})
    is_file = opener == "open_file"
    target = outside.path / "a" if is_file else outside.path
    parent.write({"x" if is_file else "x/a": ""})
    real = getattr(scan, opener)

    def swapping(start, *names):
        if names == ("x",):
            parent.write({"x": None}).write({"x": target})
        return real(start, *names)

    monkeypatch.setattr(scan, opener, swapping)
    assert (await branch()).child.read() == {"x": target}


async def test_what_is_over_a_limit_is_reported_and_not_deleted(parent, branch, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 5)
    monkeypatch.setattr(limits, "MAX_DEPTH", 1)
    parent.write({"a": "small"})
    forked = await branch()
    forked.child.write({"a": "too long", "d/e/f": "", "n/x": "new"})
    parent.write({"n/x": "too long"})
    merged = await forked.merge(label="c")
    assert reasons(merged) == {"a": "too-large", "d/e": "too-deep"}
    copy = merged.conflicts[0].copy
    assert parent.read() == {"a": "small", "d/": "", "n/x": "too long", copy: "new"}


@pytest.mark.parametrize("limit", ["MAX_ENTRIES", "MAX_BYTES"])
async def test_a_tree_over_the_limit_changes_nothing(parent, branch, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    forked = await branch()
    forked.child.write(dict.fromkeys("abc", "x"))
    with pytest.raises(WorkspaceError, match="List the large files in"):
        await forked.merge(label="c")
    assert parent.read() == {}


@pytest.mark.parametrize("found", ["git is not on PATH", "is 2.20"])
async def test_a_missing_or_old_git_is_named(branch, folder, monkeypatch, found):
    programs = folder("bin").write({"git": "#!/bin/sh\necho git version 2.20.1\n"})
    (programs.path / "git").chmod(0o755 if "2.20" in found else 0o644)
    monkeypatch.setenv("PATH", str(programs.path))
    with pytest.raises(WorkspaceError, match=f"needs git 2.29 or newer, and .*{found}"):
        await branch()


async def test_a_newer_store_is_refused(store, branch):
    await branch()
    config = store.path / "config"
    config.write_text(config.read_text().replace("\tformat = 1", "\tformat = 2"))
    with pytest.raises(WorkspaceError, match="Upgrade Sandbank"):
        await branch("next")


async def test_a_folder_can_be_forked_while_its_agent_changes_it(parent, branch, folder):
    outside = folder("outside").write({"a": "private"})
    stop = threading.Event()

    def work():
        while not stop.is_set():
            for files in ({"x/a": "mine"}, {"x": outside.path}, {"x": "mine"}):
                parent.write(files).write({"x": None})

    agent = threading.Thread(target=work)
    agent.start()
    try:
        for n in range(30):
            forked = await branch(f"child{n}")
            assert "private" not in forked.child.read().values()
            forked.child.write({f"new{n}": "child"})
            assert (await forked.merge(label="c")).changed == (f"new{n}",)
    finally:
        stop.set()
        agent.join()
