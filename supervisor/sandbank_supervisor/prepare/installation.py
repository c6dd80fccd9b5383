"""The installed files of one working folder: what `[prepare]` made, and what a parent added.

They reach the folder in one of three ways:

    an overlay mount   for a large prepared folder, where the provider has overlays
    a copy             for everything else in a sandbox on this machine
    an archive         for a remote sandbox
"""

import asyncio
import io
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ..disk import remove_tree
from ..sandboxes import Choice, Overlay, Sandbox, SandboxError
from ..state import StateFile
from ..workspace import limits
from ..workspace.store.trees import is_under, parents
from ..workspace.sync.ignore import is_key_file
from ..workspace.sync.repositories import repository_of
from ..workspace.sync.snapshot import LeftOut
from ..workspace.threads import in_stoppable_thread
from . import copying, relocate
from .cache import ARCHIVE, FILES, KEY_ARCHIVE, Prepared

NEVER_INSTALLED = {"__pycache__", ".sandbank"}
PACK = """
while IFS= read -r path; do { [ -e "$path" ] || [ -L "$path" ]; } && printf '%s\\n' "$path"; done |
  tar -cz -f - -T -
[ $? -le 1 ]  # The status is 1 if a file changed while it was read.
"""
UNPACK = ["tar", "--no-same-owner", "-xzf", "-"]
LIST_FILES = ["find", ".", "-path", "./.git", "-prune", "-o", "-print0"]
MAX_LISTING = 256 << 20
_NOT_INHERITED = "the sub-agent did not get the files that git ignores in its parent's folder"


class TooLarge(Exception):
    """The installed files are over the limit of what Sandbank copies."""


@dataclass(frozen=True)
class Parent:
    """The agent whose files a Task starts with."""

    installation: "Installation"
    sandbox: Sandbox
    left_out: Callable[[], Iterable[LeftOut]]
    """What the Task's copy of the parent's files left out. It is known once that copy is made."""


class Installation:
    """For one sandbox. Call `overlays` before creating it, and `install` once it has its files."""

    def __init__(
        self,
        file: StateFile,
        folder: Path,
        choice: Choice,
        prepared: Prepared | None,
        parent: Parent | None,
        note: Callable[[str], None],
    ) -> None:
        self.choice, self.prepared = choice, prepared
        self._file, self._folder, self._parent, self._note = file, folder, parent, note
        self._key = prepared.key if prepared else None
        self._changes = file.directory / "overlays"
        self._mounted: set[str] = set()

    async def overlays(self, filling: asyncio.Future[None]) -> list[Overlay]:
        """Make the mount points. Those in a subfolder wait until `filling` has made that folder."""
        prepared = self.prepared
        if not (prepared and prepared.record.large_folders):
            return []
        if not await self.choice.provider.can_overlay():
            return []
        if any("/" in path for path in prepared.record.large_folders):
            await asyncio.shield(filling)
        if self._file.state.prepared != self._key:  # The changes were made to other files.
            await asyncio.to_thread(remove_tree, self._changes)
        overlays = []
        for number, path in enumerate(prepared.record.large_folders):
            if copying.make_mount_point(self._folder, path):
                changes = self._changes / str(number)
                (changes / "upper").mkdir(parents=True, exist_ok=True)
                overlays.append(Overlay(prepared.directory / FILES / path, path, changes))
        if self._parent:
            source = self._parent.installation._changes
            uppers = [f"{overlay.changes.name}/upper" for overlay in overlays]
            await in_stoppable_thread(
                lambda stop: copying.copy(source, self._changes, uppers, stop, key_files=False)
            )
        self._mounted = {overlay.target for overlay in overlays}
        return overlays

    async def install(self, sandbox: Sandbox) -> None:
        """Add the files that are not mounted. A folder on this machine keeps them on a restart."""
        is_remote = not self.choice.provider.shares_files
        has_inherited = await self._inherit(sandbox, is_remote)
        if (prepared := self.prepared) and (is_remote or self._file.state.prepared != self._key):
            # A parent passes on all that was prepared, except for the key files.
            paths = prepared.record.key_files if has_inherited else prepared.record.paths
            made_in = prepared.record.workdir
            if paths and is_remote:
                name = KEY_ARCHIVE if has_inherited else ARCHIVE
                with open(prepared.directory / name, "rb") as archive:
                    await _unpack(sandbox, archive, made_in, paths)
            elif paths:
                await self._copy(
                    sandbox, prepared.directory / FILES, made_in, paths, key_files=True
                )
        if self._file.state.prepared != self._key:
            await self._file.save_progress(prepared=self._key, is_set_up=False)
        if self.prepared and (virtualenv := self.prepared.record.virtualenv):
            path = (await sandbox.exec('printf %s "$PATH"')).stdout
            sandbox.variables["PATH"] = f"{sandbox.workdir}/{virtualenv}/bin:{path}"

    async def _inherit(self, sandbox: Sandbox, is_remote: bool) -> bool:
        """Take the files that git ignores in the parent's folder. Returns whether that worked."""
        if not (parent := self._parent):
            return False
        ignored = {item.path for item in parent.left_out() if _is_inherited(item)}
        paths = sorted(path for path in ignored if not is_under(path, ignored))
        try:
            if paths and is_remote:
                await self._transfer(parent.sandbox, sandbox, paths)
            elif paths:
                source = parent.installation._folder
                own = {*paths}.difference(self.prepared.record.paths if self.prepared else ())
                size = await asyncio.to_thread(copying.measure, source, own)
                if size.entries > limits.MAX_ENTRIES or size.bytes > limits.MAX_BYTES:
                    raise TooLarge
                await self._copy(sandbox, source, parent.sandbox.workdir, paths, key_files=False)
        except TooLarge:
            self._note(
                f"{_NOT_INHERITED}, because they are over "
                f"{limits.MAX_ENTRIES:,} files or {limits.MAX_BYTES >> 30} GiB"
            )
            return False
        except SandboxError as error:
            self._note(f"{_NOT_INHERITED}: {error}")
            return False
        return True

    async def _copy(
        self, sandbox: Sandbox, source: Path, made_in: str, paths: Iterable[str], *, key_files: bool
    ) -> None:
        mounted = self._mounted
        if wanted := [path for path in paths if not (path in mounted or is_under(path, mounted))]:
            await in_stoppable_thread(
                lambda stop: copying.copy(source, self._folder, wanted, stop, key_files=key_files)
            )
            await _relocate(sandbox, made_in, wanted)

    async def _transfer(self, source: Sandbox, target: Sandbox, paths: Sequence[str]) -> None:
        """Copy these paths from one remote sandbox to another, except for the key files in them."""
        listing = await list_files(source)
        key_files = await asyncio.to_thread(key_files_in, listing, paths)
        # A folder with a key file in it is packed entry by entry.
        opened = {folder for path in key_files for folder in parents(path)}
        inner = {path for path in listing if path.rpartition("/")[0] in opened}
        inner = {path for path in inner if is_under(path, paths)}
        wanted = sorted({*paths, *inner} - opened - {*key_files})
        if wanted:
            with tempfile.TemporaryFile(dir=self._file.directory) as archive:
                await pack(source, wanted, archive)
                archive.seek(0)
                await _unpack(target, archive, source.workdir, wanted)


async def list_files(sandbox: Sandbox) -> set[str]:
    """Every path in the sandbox's working folder, except for its `.git`. Raises TooLarge."""
    listing = io.BytesIO()
    await sandbox.check_call(LIST_FILES, None, _writer(listing, MAX_LISTING))
    return {path.removeprefix("./") for path in os.fsdecode(listing.getvalue()).split("\0")}


def key_files_in(listing: Collection[str], paths: Collection[str]) -> list[str]:
    """The key files and key folders in a folder's `listing` that are at or in one of `paths`."""
    folders, paths = {path.rpartition("/")[0] for path in listing}, {*paths}
    found = {path for path in listing if is_key_file(path, path in folders)}
    outermost = (path for path in found if not is_under(path, found))
    return sorted(path for path in outermost if path in paths or is_under(path, paths))


async def pack(sandbox: Sandbox, paths: Iterable[str], archive: BinaryIO) -> None:
    """Write these paths of the sandbox to `archive` as a tar.gz. Raises TooLarge."""
    lines = "".join(f"./{path}\n" for path in paths if "\n" not in path and "\\" not in path)
    await sandbox.check_call(
        ["/bin/sh", "-c", PACK], io.BytesIO(os.fsencode(lines)), _writer(archive, limits.MAX_BYTES)
    )


def _writer(file: BinaryIO, limit: int) -> Callable[[bytes], None]:
    def write(chunk: bytes) -> None:
        if file.tell() > limit:
            raise TooLarge
        file.write(chunk)

    return write


async def _unpack(sandbox: Sandbox, archive: BinaryIO, made_in: str, paths: Sequence[str]) -> None:
    await sandbox.check_call(UNPACK, archive)
    await _relocate(sandbox, made_in, paths)


async def _relocate(sandbox: Sandbox, made_in: str, paths: Sequence[str]) -> None:
    if made_in != sandbox.workdir:
        program = Path(relocate.__file__).read_text()
        listing = io.BytesIO(os.fsencode("".join(f"{path}\0" for path in paths)))
        argv = ["python3", "-I", "-S", "-c", program, made_in, sandbox.workdir]
        await sandbox.check_call(argv, listing)


def _is_inherited(item: LeftOut) -> bool:
    return (
        item.reason == "ignored"
        and NEVER_INSTALLED.isdisjoint(item.path.split("/"))
        and not (is_key_file(item.path) or repository_of(item.path))
    )
