"""Reading a live host folder into the store."""

import errno
import functools
import io
import os
import stat
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import limits
from .beneath import CHANGED, Stamp, open_file, open_folder, stamp
from .errors import WorkspaceError
from .far_side import is_portable
from .ignore import Patterns, size_limit, why_withheld
from .place import LeftOut, Reason, Snapshot
from .repositories import is_vetted, repository_of, vet
from .store import EXECUTABLE, FILE, FOLDER, LINK, PIECE, Entry, Store
from .trees import is_folder

# For each folder's prefix, the files that need no reading while their stamp stays the same.
Known = dict[str, dict[str, tuple[Stamp, Entry]]]

_ATTEMPTS = 3
_KINDS = {stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK, stat.S_IFREG: FILE}


def is_settled(status: Stamp, now: int) -> bool:
    """Whether a write after `now` must change the stamp. File times move in ticks."""
    changed = status[3]
    tick = 20_000_000 if changed % 1_000_000_000 else 2_000_000_000
    return changed + tick < now


def mode_of(status: os.stat_result) -> str:
    return EXECUTABLE if status.st_mode & stat.S_IXUSR else FILE


def pieces(file: io.FileIO, size: int) -> Iterator[bytes]:
    """Exactly `size` bytes, even if the file grows."""
    while size:
        if not (piece := file.read(min(size, PIECE))):
            raise OSError(errno.EINVAL, "Shrank while it was read")
        size -= len(piece)
        yield piece


def add_file(store: Store, path: str, size: int, content: Iterable[bytes]) -> str | None:
    """Store what travels of a file, if anything does."""
    if is_vetted(path):
        vetted = vet(path, b"".join(content))
        return None if vetted is None else store.add(vetted)
    return store.add(b"".join(content)) if size <= PIECE else store.add_stream(size, content)


@dataclass
class Scan:
    store: Store
    root: Path
    tracked_paths: Collection[str]
    known: Known
    stop: threading.Event
    only_tracked: bool = False
    learnt: Known = field(default_factory=dict)
    _left_out: list[LeftOut] = field(default_factory=list)
    _entries: int = 0
    _size: int = 0

    def run(self, tracked: Sequence[Entry | None]) -> Snapshot:
        with open_folder(self.root) as folder:
            tree = self._folder(folder, "", Patterns(), tracked)
        return Snapshot(tree, tuple(sorted(self._left_out, key=lambda item: item.path)))

    def _folder(
        self, folder: int, prefix: str, rules: Patterns, tracked: Sequence[Entry | None]
    ) -> Entry:
        rules = rules.entering(prefix, folder)
        before = [self.store.children(tree) for tree in tracked]
        known, learnt = self.known.get(prefix, {}), self.learnt.setdefault(prefix, {})
        entries: dict[str, Entry] = {}
        with os.scandir(folder) as listing:
            for item in listing:
                name = item.name
                self._entries += 1
                if seen := known.get(name):
                    try:
                        unchanged = stamp(item.stat(follow_symlinks=False)) == seen[0]
                    except OSError:
                        unchanged = False
                    if unchanged:
                        learnt[name], entries[name] = seen, seen[1]
                        self._size += seen[0][1]
                        continue
                if entry := self._visit(folder, prefix, name, rules, before):
                    entries[name] = entry
        limits.check_total(self.root, self._entries, self._size)
        for tree, children in zip(tracked, before, strict=True):
            if is_folder(tree) and children == entries:
                return tree
        return self.store.add_folder(entries)

    def _visit(
        self,
        folder: int,
        prefix: str,
        name: str,
        rules: Patterns,
        before: Sequence[Mapping[str, Entry]],
    ) -> Entry | None:
        if self.stop.is_set():
            raise WorkspaceError("cancelled")
        limits.check_total(self.root, self._entries, self._size)
        earlier = [children.get(name) for children in before]
        found: Entry | Reason = "unreadable"
        for _ in range(_ATTEMPTS):
            try:
                found = self._read(folder, prefix, name, rules, earlier)
                break
            except OSError as error:
                if error.filename not in (name, None) or error.errno not in {
                    *CHANGED,
                    errno.EACCES,
                }:
                    raise
                if error.errno == errno.ENOENT:
                    return None
        if isinstance(found, Entry):
            return found
        self._left_out.append(LeftOut(prefix + name, found))
        return earlier[0]

    def _read(
        self, folder: int, prefix: str, name: str, rules: Patterns, earlier: Sequence[Entry | None]
    ) -> Entry | Reason:
        path, mode = prefix + name, os.lstat(name, dir_fd=folder).st_mode
        if why := why_withheld(path, _KINDS.get(stat.S_IFMT(mode))):
            return why
        repository = repository_of(path)
        is_tracked = any(earlier) or path in self.tracked_paths
        is_unlisted = self.only_tracked and not repository  # Git lists nothing of a `.git`.
        if not is_tracked and (is_unlisted or rules.ignores(path, stat.S_ISDIR(mode))):
            return "ignored"
        if stat.S_ISDIR(mode):
            if prefix.count("/") >= limits.MAX_DEPTH:
                return "too-deep"
            with open_folder(folder, name) as inner:
                if path == repository and not is_portable(functools.partial(_start_of, inner)):
                    return "repository"
                return self._folder(inner, path + "/", rules, earlier)
        if stat.S_ISLNK(mode):
            target = os.fsencode(os.readlink(name, dir_fd=folder))
            id_ = add_file(self.store, path, len(target), [target])
            return Entry(LINK, id_) if id_ else "repository"
        return self._file(folder, prefix, name) if stat.S_ISREG(mode) else "special"

    def _file(self, folder: int, prefix: str, name: str) -> Entry | Reason:
        """A file that never rests, such as a log, is taken as the last attempt found it."""
        for _ in range(_ATTEMPTS):
            with open_file(folder, name) as file:
                now, status = time.time_ns(), os.fstat(file.fileno())
                size = status.st_size
                if size > size_limit(prefix + name):
                    return "too-large"
                limits.check_total(self.root, self._entries, self._size + size)
                if not (id_ := add_file(self.store, prefix + name, size, pieces(file, size))):
                    return "repository"
                entry = Entry(mode_of(status), id_)
                if stamp(os.fstat(file.fileno())) == stamp(status):
                    if is_settled(stamp(status), now):
                        self.learnt[prefix][name] = stamp(status), entry
                    break
        self._size += size
        return entry


def _start_of(folder: int, path: str) -> bytes:
    *parents, name = path.split("/")
    try:
        with open_folder(folder, *parents) as inner, open_file(inner, name) as file:
            return file.read(PIECE)
    except OSError:
        return b""
