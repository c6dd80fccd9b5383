"""A folder that stands for another one, which only `remote_script` touches."""

import gzip
import json
import os

import pytest

from sandbank_supervisor.workspace import Folder, WorkspaceError
from sandbank_supervisor.workspace.store.objects import Store
from sandbank_supervisor.workspace.sync.forks import fork
from sandbank_supervisor.workspace.sync.mirror import Mirror


def packed(*parts):
    lines = (p if isinstance(p, bytes) else json.dumps(p).encode() + b"\n" for p in parts)
    return gzip.compress(b"".join(lines), mtime=0)


@pytest.fixture
async def mirror(tmp_path, far):
    (near := tmp_path / "near").mkdir()
    (near / "sub").mkdir()
    (near / "sub/text").write_text("a\nb\nc\nd\n")
    (near / "large").write_bytes(os.urandom(500_000))
    mirror = Mirror(near)
    await mirror.connect(far, tmp_path)
    return mirror


async def test_only_changes_travel_in_both_directions(mirror, far, tmp_path):
    far.bytes = 0
    forked = await fork(Store(tmp_path / "objects"), mirror, child := Folder(tmp_path / "child"))
    (child.path / "sub/text").write_text("A\nb\nc\nd\n")
    (child.path / "new").write_bytes(os.urandom(100_000))
    (far.folder / "sub/text").write_text("a\nb\nc\nD\n")
    assert not (await forked.merge(label="child")).conflicts
    await mirror.disconnect()
    for folder in (far.folder, mirror.path):
        assert (folder / "sub/text").read_text() == "A\nb\nc\nD\n"
        assert (folder / "new").read_bytes() == (child.path / "new").read_bytes()
    assert 100_000 < far.bytes < 120_000


async def test_a_path_may_change_its_kind_and_a_link_is_never_followed(mirror, far, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (far.folder / "large").unlink()
    (far.folder / "large").symlink_to(outside)
    await mirror.refresh()
    (far.folder / "large").unlink()
    (far.folder / "sub").rename(far.folder / "large")
    (far.folder / "sub").write_text("ñ")
    await mirror.refresh()
    assert (mirror.path / "large/text").is_file()
    assert (mirror.path / "sub").read_text() == "ñ"
    assert not list(outside.iterdir())


async def test_what_is_left_out_is_not_taken_for_deleted(mirror, far):
    (far.folder / ".gitignore").write_text("sub\n")
    (far.folder / "sub/text").write_text("still tracked")
    (far.folder / "large").unlink()
    os.mkfifo(far.folder / "large")
    await mirror.refresh()
    assert (mirror.path / "sub/text").read_text() == "still tracked"
    assert (mirror.path / "large").stat().st_size == 500_000


@pytest.mark.parametrize("path", ["../escaped", "/escaped", "..", ".git", "no/parent", "a\0"])
async def test_a_path_that_must_not_travel_is_refused(mirror, far, tmp_path, path):
    far.answers["list"] = packed(
        ["", "40000", 0, ""], ["ok", "100644", 1, ""], [path, "100644", 1, ""]
    )
    far.answers["fetch"] = packed([path, "100644", 1], b"x")
    with pytest.raises(WorkspaceError, match="not asked for"):
        await mirror.refresh()
    assert sorted(os.listdir(mirror.path)) == ["large", "sub"]
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("answer", [b"noise", packed(b""), packed([1, 2]), packed(b"{\n")[:-9]])
async def test_a_garbled_listing_deletes_nothing(mirror, far, answer):
    far.answers["list"] = answer
    with pytest.raises(WorkspaceError):
        await mirror.refresh()
    assert sorted(os.listdir(mirror.path)) == ["large", "sub"]


async def test_what_stays_in_the_sandbox_is_reported_after_it_has_gone(mirror, far, store):
    (far.folder / ".gitignore").write_text("dist/\n")
    for name in ("dist/app", "sub/.git/config", ".env"):
        (far.folder / name).parent.mkdir(exist_ok=True)
        (far.folder / name).touch()
    with open(far.folder / "weights", "wb") as sparse:
        sparse.truncate(3 << 30)
    await mirror.disconnect()
    store.prepare()
    assert {item.path: item.reason for item in (await mirror.snapshot(store)).left_out} == {
        ".env": "secret",
        "dist": "ignored",
        "sub/.git": "repository",
        "weights": "too-large",
    }
