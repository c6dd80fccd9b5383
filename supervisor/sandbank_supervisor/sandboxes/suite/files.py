"""Files and archives."""

import random
from pathlib import Path

import pytest

from ..errors import ProviderError
from ..sandbox import Sandbox
from .base import Base


class Files(Base):
    async def test_bytes_come_back_as_written(self, sandbox: Sandbox, folder: str) -> None:
        for data in (random.Random(0).randbytes(self.large), b""):
            await sandbox.write_file(f"{folder}/a/data", data)
            assert await sandbox.read_file(f"{sandbox.workdir}/{folder}/a/data") == data

    async def test_odd_names_stay_names(self, sandbox: Sandbox, folder: str) -> None:
        names = sorted(["-n", ".hidden", "a b\nc", "$(touch x)*", "é'\""])
        for name in names:
            await sandbox.write_file(f"{folder}/{name}", name)
            assert await sandbox.read_file(f"{folder}/{name}") == name.encode()
        assert await sandbox.read_dir(folder) == names

    async def test_asking_about_paths(self, sandbox: Sandbox, folder: str) -> None:
        await sandbox.write_file(f"{folder}/file", "12345")
        paths = [folder, f"{folder}/file", "absent"]
        assert [await sandbox.file_exists(path) for path in paths] == [True, True, False]
        assert [await sandbox.is_directory(path) for path in paths] == [True, False, False]
        for call in (sandbox.read_file, sandbox.read_dir):
            with pytest.raises(FileNotFoundError, match="absent"):
                await call("absent")
        with pytest.raises(ProviderError, match="over 4 bytes"):
            await sandbox.read_file(f"{folder}/file", limit=4)

    async def test_an_archive_carries_a_folder(
        self, sandbox: Sandbox, folder: str, tmp_path: Path
    ) -> None:
        data = random.Random(2).randbytes(self.large // 10)
        await sandbox.write_file(f"{folder}/deep/data", data)
        await sandbox.exec("echo 'echo ran' > run; chmod +x run; ln -s run link; ln run to", folder)
        await sandbox.download_archive(tmp_path / "tree.tgz", folder)
        copy = f"{folder}-copy"
        for _ in range(2):
            await sandbox.upload_archive(tmp_path / "tree.tgz", copy)
        assert await sandbox.read_file(f"{copy}/deep/data") == data
        assert (await sandbox.exec("./link; ./to; readlink link", copy)).stdout == "ran\nran\nrun\n"

    async def test_failed_transfers_raise_and_lose_nothing(
        self, sandbox: Sandbox, tmp_path: Path
    ) -> None:
        kept = tmp_path / "kept.tgz"
        kept.write_text("not an archive")
        with pytest.raises(FileNotFoundError):
            await sandbox.download_archive(kept, "absent")
        with pytest.raises(ProviderError):
            await sandbox.upload_archive(kept)
        assert [file.read_text() for file in tmp_path.glob("kept*")] == ["not an archive"]
