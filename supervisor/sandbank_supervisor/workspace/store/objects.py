"""Files and folders, stored by their hash in a bare git repository of our own.

Objects are read and written here, in git's loose format and in pieces: that starts no process, and
holds no large file in memory. They are never packed, so `git gc` must not run on a store. An object
appears whole or not at all, and any number of threads and processes may share a store.
"""

import contextlib
import errno
import fcntl
import hashlib
import io
import os
import re
import time
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

from ...disk import too_new, try_lock
from .. import limits
from ..errors import Locked, WorkspaceError

FORMAT = 1
PIECE = 256 << 10
CACHED_BYTES = 48 << 20
FILE, EXECUTABLE, LINK, FOLDER = "100644", "100755", "120000", "40000"

_CONFIG = f"""\
[core]
\trepositoryformatversion = 1
\tbare = true
[extensions]
\tobjectformat = sha256
\tpreciousObjects = true
[gc]
\tauto = 0
[sandbank]
\tformat = {FORMAT}
"""
_TREE_ENTRY = re.compile(rb"(\d+) ([^\0]+)\0(.{32})", re.DOTALL)


class Entry(NamedTuple):
    """A file, a link or a whole folder. Equal entries have equal contents."""

    mode: str
    id: str


def blob_id(size: int, pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256(b"blob %d\0" % size)
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def read_exactly(file: IO[bytes] | io.RawIOBase | io.BufferedIOBase, size: int) -> Iterator[bytes]:
    """The next `size` bytes in pieces, and no more even if the file grows."""
    while size:
        if not (piece := file.read(min(size, PIECE))):
            raise OSError(errno.EINVAL, "Shrank while it was read")
        size -= len(piece)
        yield piece


def write_all(file: int, data: bytes) -> None:
    written = os.write(file, data)
    while written < len(data):
        written += os.write(file, data[written:])


class Store:
    """All methods block, so call them in a thread. Call `prepare` before any other."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._objects = str(self.path / "objects")
        self._folders: dict[str, Mapping[str, Entry]] = {}
        self._cached_entries = 0
        self._contents: dict[str, bytes] = {}
        self._cached_bytes = 0
        self._hold: int | None = None

    def prepare(self) -> None:
        """Create the store if it does not exist. Raises if a newer Sandbank wrote it."""
        config = self.path / "config"
        if not config.exists():
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            for name in ("objects", "refs"):
                (self.path / name).mkdir(exist_ok=True)
            self._put(str(self.path / "HEAD"), b"ref: refs/heads/main\n")
            self._put(str(config), _CONFIG.encode())
        found = re.search(r"\[sandbank\]\s+format = (\d+)", config.read_text())
        if not found:
            raise WorkspaceError(f"{self.path} was not made by Sandbank. Choose another folder")
        if why := too_new(self.path, int(found[1]), FORMAT):
            raise WorkspaceError(why)

    def sweep(self) -> None:
        """Delete the unfinished objects that killed processes left a day or more ago."""
        for file in Path(self._objects).glob("tmp_obj_*"):
            with contextlib.suppress(OSError):
                if file.stat().st_mtime < time.time() - 86_400:
                    file.unlink()

    def hold(self) -> None:
        """Keep others from getting `exclusive` use, until `release` or this process ends."""
        self._hold = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._hold, fcntl.LOCK_SH)

    def release(self) -> None:
        if self._hold is not None:
            fcntl.flock(self._hold, fcntl.LOCK_UN)  # A forked process would keep the lock.
            os.close(self._hold)
            self._hold = None

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Raises `Locked` if anyone holds the store. Calls of `hold` wait for this to end."""
        folder = os.open(self.path, os.O_RDONLY)
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, folder)
            if not try_lock(folder, fcntl.LOCK_EX):
                raise Locked("the workspace is in use. Try again when its runs have ended")
            yield

    def keep_only(self, ids: Collection[str]) -> None:
        """Delete all other objects. Needs `exclusive` use, since writers skip existing objects."""
        for file in Path(self._objects).glob("??/*"):
            if file.parent.name + file.name not in ids:
                file.unlink()

    def add(self, content: bytes) -> str:
        return self._add(b"blob %d\0" % len(content) + content)

    def add_commit(self, content: bytes) -> str:
        return self._add(b"commit %d\0" % len(content) + content)

    def add_packed(self, id_: str, pieces: Iterable[bytes]) -> None:
        """Store an object that is already compressed, as another store's file has it."""
        with self._temporary() as (file, name):
            with open(file, "wb", closefd=False) as output:
                output.writelines(pieces)
            _publish(name, self.file(id_))

    def add_copy(self, source: "Store", id_: str) -> None:
        """Copy an object from another store, as a hard link if both are on one disk."""
        with open(source._open(id_), "rb") as file:
            try:
                os.link(source.file(id_), self.file(id_))
            except OSError:
                self.add_packed(id_, iter(lambda: file.read(PIECE), b""))

    def add_from(self, file: IO[bytes] | io.RawIOBase | io.BufferedIOBase, size: int) -> str:
        """Store the next `size` bytes of an open file."""
        return self.add_stream(size, read_exactly(file, size))

    def add_stream(self, size: int, pieces: Iterable[bytes]) -> str:
        """Store `pieces`, which add up to `size`. A large file is never held in memory."""
        if size <= PIECE:
            return self.add(b"".join(pieces))
        digest, packer = hashlib.sha256(), zlib.compressobj(0)  # Large files seldom compress.
        with self._temporary() as (file, name):
            with open(file, "wb", closefd=False) as output:
                for piece in chain([b"blob %d\0" % size], pieces):
                    digest.update(piece)
                    output.write(packer.compress(piece))
                output.write(packer.flush())
            _publish(name, self.file(digest.hexdigest()))
        return digest.hexdigest()

    def add_folder(self, entries: Mapping[str, Entry]) -> Entry:
        rows = []
        for name, (mode, id_) in entries.items():
            if name in ("", ".", "..") or "/" in name or "\0" in name:
                raise WorkspaceError(f"{name!r} cannot be the name of a file")
            raw = os.fsencode(name)
            order = raw + b"/" if mode == FOLDER else raw
            rows.append((order, b"%s %s\0%s" % (mode.encode(), raw, bytes.fromhex(id_))))
        content = b"".join(row for _, row in sorted(rows))
        return Entry(FOLDER, self._add(b"tree %d\0" % len(content) + content))

    def children(self, entry: Entry | None) -> Mapping[str, Entry]:
        """The entries of a folder by name. A file, a link and None have no entries."""
        if not entry or entry.mode != FOLDER:
            return {}
        if (children := self._folders.get(entry.id)) is None:
            if self._cached_entries > limits.MAX_ENTRIES:
                self._folders, self._cached_entries = {}, 0
            children = self._folders[entry.id] = self._parse_folder(entry.id)
            self._cached_entries += 1 + len(children)
        return children

    def read(self, id_: str) -> Iterator[bytes]:
        """The content, in pieces of at most `PIECE` bytes."""
        file = self._open(id_)
        try:
            unpacker = zlib.decompressobj()
            yield unpacker.decompress(os.read(file, 65536), PIECE).partition(b"\0")[2]
            while not unpacker.eof:
                packed = unpacker.unconsumed_tail or os.read(file, PIECE)
                piece = unpacker.decompress(packed, PIECE)
                if not (packed or piece or unpacker.eof):
                    raise zlib.error("cut short")
                yield piece
        except zlib.error as error:
            raise WorkspaceError(f"{self.file(id_)} is damaged: {error}") from None
        finally:
            os.close(file)

    def content(self, id_: str) -> bytes:
        return b"".join(self.read(id_))

    def read_for_copying(self, id_: str) -> Iterable[bytes]:
        """Like `read`, but small files stay in memory, because the next Task needs them again."""
        if (content := self._contents.get(id_)) is not None:
            return (content,)
        pieces = self.read(id_)
        start = list(islice(pieces, 2))
        if len(start) == 1 and self._cached_bytes < CACHED_BYTES:
            self._contents[id_] = start[0]
            self._cached_bytes += len(start[0]) + 200  # The rest is what an entry costs Python.
        return chain(start, pieces)

    def write_out(self, entry: Entry, path: Path) -> None:
        """Write a file or a link into a scratch folder, which nobody else may be able to change."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry.mode == LINK:
            os.symlink(self.content(entry.id), path)
            return
        with open(path, "xb") as file:
            file.writelines(self.read(entry.id))
        path.chmod(0o755 if entry.mode == EXECUTABLE else 0o644)

    def size(self, id_: str) -> int:
        with open(self._open(id_), "rb", buffering=0) as file:
            try:
                header = zlib.decompressobj().decompress(file.read(1024), 32)
                return int(header.partition(b"\0")[0].partition(b" ")[2])
            except (zlib.error, ValueError) as error:
                raise WorkspaceError(f"{self.file(id_)} is damaged: {error}") from None

    def has(self, id_: str) -> bool:
        """Whether the object exists. An empty file, as a power cut can leave, does not count."""
        try:
            return os.stat(self.file(id_)).st_size > 0
        except FileNotFoundError:
            return False

    def file(self, id_: str) -> str:
        return f"{self._objects}/{id_[:2]}/{id_[2:]}"

    def _open(self, id_: str) -> int:
        return os.open(self.file(id_), os.O_RDONLY)

    def _parse_folder(self, id_: str) -> Mapping[str, Entry]:
        rows = _TREE_ENTRY.findall(self.content(id_))
        return {os.fsdecode(name): Entry(mode.decode(), raw.hex()) for mode, name, raw in rows}

    def _add(self, whole: bytes) -> str:
        id_ = hashlib.sha256(whole).hexdigest()
        if not self.has(id_):
            self._put(self.file(id_), zlib.compress(whole, 1))
        return id_

    def _put(self, path: str, content: bytes) -> None:
        with self._temporary() as (file, name):
            write_all(file, content)
            _publish(name, path)

    @contextlib.contextmanager
    def _temporary(self) -> Iterator[tuple[int, str]]:
        name = f"{self._objects}/tmp_obj_{os.urandom(12).hex()}"
        file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            yield file, name
        except BaseException:
            os.unlink(name)
            raise
        finally:
            os.close(file)


def _publish(temporary: str, path: str) -> None:
    try:
        os.rename(temporary, path)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.rename(temporary, path)
