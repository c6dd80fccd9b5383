"""What `[prepare]` made, kept between runs under `SANDBANK_HOME`.

    prepared/KEY/in-use          every session that uses the entry holds a shared lock on this
    prepared/KEY/building        the one session that runs the command holds this lock
    prepared/KEY/files/          what it made in a sandbox on this machine, or
    prepared/KEY/files.tar.gz    what it made in a remote sandbox
    prepared/KEY/keys.tar.gz     the key files in that archive once more, for sub-agents
    prepared/KEY/record.json     written last, so an entry without it is incomplete

Once it has its record, an entry never changes: running sandboxes have it mounted.
"""

import asyncio
import contextlib
import fcntl
import json
import os
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from ..disk import remove_tree, try_lock, write_durably
from ..errors import SupervisorError
from ..runs import list_runs
from ..state import state_files
from .copying import Size, measure

FORMAT = 1
FILES, ARCHIVE, KEY_ARCHIVE = "files", "files.tar.gz", "keys.tar.gz"
_RECORD, _IN_USE, _BUILDING = "record.json", "in-use", "building"
_LOCK_POLL = 0.1


@dataclass(frozen=True)
class Record:
    format: int
    source: str | None
    """The user's folder, for `sandbank clean` to show."""
    provider: str
    workdir: str
    """The working folder's path in the command's sandbox, which installed files may contain."""
    paths: tuple[str, ...]
    """The files and folders that the command added, without those inside such a folder."""
    large_folders: tuple[str, ...]
    """Those of `paths` that are worth an overlay mount."""
    key_files: tuple[str, ...]
    """The key files at or in `paths`. A sub-agent gets these from here, and not from its parent."""
    virtualenv: str | None
    size: Size
    """The size of the stored files. Any other size means that the entry has been damaged."""


@dataclass(frozen=True)
class Prepared:
    directory: Path
    record: Record

    @property
    def key(self) -> str:
        return self.directory.name


class Cache:
    """One session's use of the cache. Until `close`, nobody prunes an entry that it has touched."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "prepared"
        self._held: dict[str, int] = {}

    async def find(self, key: str) -> Prepared | None:
        """The entry, if it is complete and undamaged."""
        directory = await self._hold(key)
        record = _read_record(directory)
        if record and record.size == await asyncio.to_thread(stored_size, directory):
            return Prepared(directory, record)
        return None

    @contextlib.asynccontextmanager
    async def turn_to_build(self, key: str) -> AsyncIterator[Path]:
        """Wait until no other process builds this entry. It may be complete by then."""
        directory = await self._hold(key)
        with open(directory / _BUILDING, "wb") as lock:
            while not try_lock(lock.fileno(), fcntl.LOCK_EX):
                await asyncio.sleep(_LOCK_POLL)
            yield directory

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])

    async def _hold(self, key: str) -> Path:
        directory = self._folder / key
        while key not in self._held:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            directory.mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
                lock = os.open(directory / _IN_USE, os.O_CREAT | os.O_RDWR, 0o600)
                undo.callback(os.close, lock)
                # `prune` may be holding the lock, or may have moved the entry away just now.
                is_locked = try_lock(lock, fcntl.LOCK_SH)
                if is_locked and os.path.samestat(os.fstat(lock), (directory / _IN_USE).stat()):
                    self._held[key] = lock
                    undo.pop_all()
                    break
            await asyncio.sleep(_LOCK_POLL)
        return directory


def stored_size(directory: Path) -> Size:
    return measure(directory, [FILES, ARCHIVE, KEY_ARCHIVE])


def clear(directory: Path) -> None:
    """Remove what a build that failed has left in an entry. This blocks."""
    for name in (_RECORD, ARCHIVE, KEY_ARCHIVE):
        (directory / name).unlink(missing_ok=True)
    remove_tree(directory / FILES)


def complete(directory: Path, record: Record) -> Prepared:
    """Make the entry usable. This blocks."""
    write_durably(directory / _RECORD, json.dumps(asdict(record)))
    return Prepared(directory, record)


def prune(home: Path, *, dry_run: bool = False) -> Iterator[str]:
    """Remove each entry that no live or resumable run uses, and yield a description of it."""
    wanted: set[str | None] = set()
    for run in list_runs(home):
        if not run.closed:
            with contextlib.suppress(SupervisorError, OSError):  # A damaged run cannot resume.
                wanted.update(file.state.prepared for file in state_files(run.folder).values())
    for directory in sorted((home / "prepared").glob("*/")):
        if directory.name in wanted:
            continue
        with contextlib.suppress(FileNotFoundError), open(directory / _IN_USE, "ab") as lock:
            if not try_lock(lock.fileno(), fcntl.LOCK_EX):
                continue
            record = _read_record(directory)
            if not dry_run:
                remove_tree(directory.rename(directory.with_name(f"old-{os.urandom(8).hex()}")))
            if record:
                size = f"{record.size.bytes / 1e6:,.0f} MB"
                folder = record.source or "an empty folder"
                yield f"the prepared dependencies of {folder} on {record.provider} ({size})"


def _read_record(directory: Path) -> Record | None:
    """`FORMAT` is a part of each key, so no release uses an entry of another format."""
    try:
        return TypeAdapter(Record).validate_python(json.loads((directory / _RECORD).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None
