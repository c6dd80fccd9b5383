"""Files and archives, on the providers of this machine."""

import contextlib
import io
import tarfile

import pytest

from sandbank_supervisor.sandboxes import ProviderError


def pack(path, *entries):
    """An archive of (name, type, link target) entries, whose regular files say "new"."""
    with tarfile.open(path, "w:gz") as archive:
        for name, kind, target in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            entry.size = 3 if kind == tarfile.REGTYPE else 0
            archive.addfile(entry, io.BytesIO(b"new"))
    return path


@pytest.fixture
def outside(tmp_path):
    folder = tmp_path / "outside"
    folder.mkdir()
    (folder / "secret").write_text("private")
    yield folder
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"secret": "private"}


async def test_a_pipe_or_a_huge_file_cannot_trap_the_host(sandbox):
    await sandbox.exec("mkfifo pipe; head -c 2000000 /dev/zero > big")
    with pytest.raises(ProviderError, match="not a regular file"):
        await sandbox.read_file("pipe")
    with pytest.raises(ProviderError, match="not a regular file"):
        await sandbox.write_file("pipe", "x")
    with pytest.raises(ProviderError, match="over 1000 bytes"):
        await sandbox.read_file("big", limit=1000)


async def test_links_do_not_lead_the_host_outside(sandbox, outside, tmp_path):
    await sandbox.exec(f"ln -s {outside} folder; ln -s {outside}/secret file")
    for path in ("file", "folder/secret", "../outside/secret", f"{outside}/secret"):
        with pytest.raises((ProviderError, FileNotFoundError)):
            await sandbox.read_file(path)
    await sandbox.download_archive(tmp_path / "all.tgz")
    with tarfile.open(tmp_path / "all.tgz") as archive:
        assert [entry.name for entry in archive if not entry.issym()] == ["."]
    for path in ("file", "folder/new", "../outside/new"):
        with pytest.raises(ProviderError):
            await sandbox.write_file(path, "new")


async def test_archive_entries_stay_inside(sandbox, outside, tmp_path):
    await sandbox.exec(f"ln -s {outside} old; ln -s {outside}/secret file")
    file, link, hard = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
    for entries in (
        [("../outside/new", file, "")],
        [(f"{outside}/new", file, "")],
        [("old/new", file, "")],
        [("file", file, "")],
        [("fresh", link, str(outside)), ("fresh/new", file, "")],
        [("hard", hard, f"{outside}/secret"), ("hard", file, "")],
    ):
        with contextlib.suppress(ProviderError):
            await sandbox.upload_archive(pack(tmp_path / "odd.tgz", *entries))
        assert [path.read_text() for path in outside.iterdir()] == ["private"], entries
