"""Files and archives, on every provider."""

import contextlib
import io
import random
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


@pytest.mark.parametrize("size", [0, 20_000_000])
async def test_bytes_come_back_as_written(sandbox, size):
    data = random.Random(size).randbytes(size)
    await sandbox.write_file("a/b/data", data)
    assert await sandbox.read_file(f"{sandbox.workdir}/a/b/data") == data


async def test_odd_names_stay_names(sandbox):
    names = sorted(["-n", ".hidden", "a b\nc", "$(touch x)", "*", "é'\""])
    for name in names:
        await sandbox.write_file(name, name)
        assert await sandbox.read_file(name) == name.encode()
    assert await sandbox.read_dir() == names


async def test_asking_about_paths(sandbox):
    await sandbox.write_file("folder/file", "")
    paths = ["folder", "folder/file", "absent"]
    assert [await sandbox.file_exists(path) for path in paths] == [True, True, False]
    assert [await sandbox.is_directory(path) for path in paths] == [True, False, False]
    for call in (sandbox.read_file, sandbox.read_dir):
        with pytest.raises(FileNotFoundError, match="absent"):
            await call("absent")


async def test_a_pipe_or_a_huge_file_cannot_trap_the_host(sandbox):
    await sandbox.exec("mkfifo pipe; head -c 2000000 /dev/zero > big")
    with pytest.raises(ProviderError, match="not a regular file"):
        await sandbox.read_file("pipe")
    with pytest.raises(ProviderError, match="not a regular file"):
        await sandbox.write_file("pipe", "x")
    with pytest.raises(ProviderError, match="over 1000 bytes"):
        await sandbox.read_file("big", limit=1000)


async def test_an_archive_carries_a_folder_to_another_sandbox(provider, sandbox, tmp_path):
    data = random.Random(2).randbytes(3_000_000)
    await sandbox.write_file("tree/deep/data", data)
    await sandbox.exec("echo 'echo ran' > run; chmod +x run; ln -s run link; ln run hard", "tree")
    await sandbox.download_archive(tmp_path / "tree.tgz", "tree")
    other = await provider.create()
    for _ in range(2):
        await other.upload_archive(tmp_path / "tree.tgz", "copy")
    assert await other.read_file("copy/deep/data") == data
    assert (await other.exec("./link; ./hard; readlink link", "copy")).stdout == "ran\nran\nrun\n"


async def test_failed_transfers_raise_and_lose_nothing(sandbox, tmp_path):
    kept = tmp_path / "kept.tgz"
    kept.write_text("not an archive")
    with pytest.raises(FileNotFoundError):
        await sandbox.download_archive(kept, "absent")
    with pytest.raises(ProviderError):
        await sandbox.upload_archive(kept)
    assert [file.read_text() for file in tmp_path.glob("kept*")] == ["not an archive"]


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
