"""A folder on this machine: reading it into the store, and writing stored files into it."""

import asyncio
import contextlib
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

from .. import limits
from ..errors import WorkspaceError
from ..store.objects import EXECUTABLE, FILE, FOLDER, LINK, PIECE, Entry, Store, blob_id
from ..store.trees import Change, is_folder, parents
from ..threads import in_thread
from .ignore import Patterns, size_limit, why_withheld
from .nofollow import CHANGED, Stamp, open_file, open_folder, stamp, write_all
from .remote_script import is_portable
from .repositories import is_index, needs_sanitizing, repository_of, sanitize
from .snapshot import LeftOut, Reason, Snapshot

# For each folder's prefix, the files that need no reading while their stamp stays the same.
StatCache = dict[str, dict[str, tuple[Stamp, Entry]]]

_ATTEMPTS = 3
_KINDS = {stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK, stat.S_IFREG: FILE}


_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_REFUSED = CHANGED | {errno.EACCES, errno.EPERM, errno.ENAMETOOLONG}


class Folder:
    """A `FileTree`. Keep one for each folder: it remembers which files it need not read again.

    No `.gitignore` hides the relative paths in `tracked`, nor what was last written or read here.
    With `only_tracked`, all else counts as ignored.
    """

    def __init__(
        self, path: Path, *, tracked: Collection[str] = (), only_tracked: bool = False
    ) -> None:
        self.path = path
        self.lock = asyncio.Lock()
        self._tracked, self._only_tracked = tracked, only_tracked
        self._store: Store | None = None
        self._known: StatCache = {}
        self._last: tuple[Entry, ...] = ()

    async def fill(self, store: Store, tree: Entry) -> None:
        def work(stop: threading.Event) -> StatCache:
            self.path.mkdir(parents=True, exist_ok=True)
            with open_folder(self.path) as folder:
                if os.listdir(folder):
                    raise WorkspaceError(f"{self.path} is not empty: copy into a new folder")
                known = _write_tree(store, tree, folder, "", stop)
            now = time.time_ns()
            return {
                prefix: {name: seen for name, seen in files.items() if is_settled(seen[0], now)}
                for prefix, files in known.items()
            }

        self._store, self._known, self._last = store, await in_thread(work), (tree,)

    async def snapshot(self, store: Store, tracked: Sequence[Entry] = ()) -> Snapshot:
        known, last = (self._known, self._last) if store is self._store else ({}, ())
        trees = [*tracked, *last] if tracked else [None, *last]

        def work(stop: threading.Event) -> tuple[Snapshot, StatCache]:
            scan = Scan(store, self.path, self._tracked, known, stop, self._only_tracked)
            return scan.run(list(dict.fromkeys(trees))), scan.new_cache

        snapshot, self._known = await in_thread(work)
        self._store, self._last = store, (snapshot.tree,)
        return snapshot

    async def apply(self, store: Store, changes: Sequence[Change]) -> list[Change]:
        return await in_thread(lambda _: apply_changes(store, self.path, changes))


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
    if needs_sanitizing(path):
        vetted = sanitize(path, b"".join(content))
        return None if vetted is None else store.add(vetted)
    return store.add(b"".join(content)) if size <= PIECE else store.add_stream(size, content)


@dataclass
class Scan:
    store: Store
    root: Path
    tracked_paths: Collection[str]
    known: StatCache
    stop: threading.Event
    only_tracked: bool = False
    new_cache: StatCache = field(default_factory=dict)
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
        known, new_cache = self.known.get(prefix, {}), self.new_cache.setdefault(prefix, {})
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
                        new_cache[name], entries[name] = seen, seen[1]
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
                        self.new_cache[prefix][name] = stamp(status), entry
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


def _write_tree(
    store: Store, tree: Entry, folder: int, prefix: str, stop: threading.Event
) -> StatCache:
    """Write all of `tree` into an empty folder, and return the stamps of its files."""
    known: StatCache = {prefix: {}}
    for name, entry in store.children(tree).items():
        if stop.is_set():
            break
        if entry.mode == FOLDER:
            os.mkdir(name, dir_fd=folder)
            with open_folder(folder, name) as inner:
                known.update(_write_tree(store, entry, inner, f"{prefix}{name}/", stop))
        elif written := _create(store, entry, folder, name):
            known[prefix][name] = written, entry
    return known


def apply_changes(store: Store, root: Path, changes: Sequence[Change]) -> list[Change]:
    """See `FileTree.apply`."""
    refused = []
    with open_folder(root) as top:
        for change in changes:
            *folders, name = change.path.split("/")
            try:
                if not _travels(change):
                    raise PermissionError(errno.EPERM, "Not a path that travels")
                with open_folder(top, *folders) as folder:
                    _change(store, change, folder, name)
            except OSError as error:
                if error.errno not in _REFUSED:
                    raise
                refused.append(change)
    return refused


def _travels(change: Change) -> bool:
    path, old, new = change
    return not (
        any(name in ("", ".", "..") for name in path.split("/"))
        or any(why_withheld(parent, FOLDER) for parent in parents(path))
        or any(why_withheld(path, entry.mode) for entry in (old, new) if entry)
    )


def _change(store: Store, change: Change, folder: int, name: str) -> None:
    path, old, new = change
    if old and old.mode == FOLDER:
        try:
            os.rmdir(name, dir_fd=folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
                raise
    elif new and not is_folder(new):
        _replace(store, path, old, new, folder)
    elif new:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=folder)
        with open_folder(folder, name):  # Fails if something else has the name.
            pass
    elif old:
        _expect(old, folder, path)
        os.unlink(name, dir_fd=folder)


def _replace(store: Store, path: str, old: Entry | None, new: Entry, folder: int) -> None:
    """A reader sees the old file or the new one, and never a part."""
    name, temporary = os.path.basename(path), f".sandbank-{os.urandom(8).hex()}.tmp"
    try:
        permissions = None
        if old and LINK not in (old.mode, new.mode):
            permissions = os.lstat(name, dir_fd=folder).st_mode & 0o777
            if old.mode != new.mode:
                permissions &= 0o666
                permissions |= (permissions & 0o444) >> 2 if new.mode == EXECUTABLE else 0
        _create(store, new, folder, temporary, permissions)
        if old:
            _expect(old, folder, path)
            os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        else:  # Unlike a rename, this fails if the name has been taken meanwhile.
            os.link(temporary, name, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary, dir_fd=folder)


def _expect(entry: Entry, folder: int, path: str) -> None:
    """Raise unless `path`, which ends in the open `folder`, holds `entry`.

    No system call replaces a file only if it is unchanged. So this comes last: a write can be
    missed only in the instant after it, or through a descriptor that stays open on the old file.
    """
    status = os.lstat(name := os.path.basename(path), dir_fd=folder)
    if stat.S_ISLNK(status.st_mode):
        target = os.fsencode(os.readlink(name, dir_fd=folder))
        found = Entry(LINK, blob_id(len(target), [target]))
    elif is_index(path):
        with open_file(folder, name) as file:
            index = sanitize(path, file.read(limits.MAX_SANITIZED_BYTES)) or b""
        found = Entry(mode_of(status), blob_id(len(index), [index]))
    else:
        with open_file(folder, name) as file:
            found = Entry(mode_of(status), blob_id(status.st_size, pieces(file, status.st_size)))
    if found != entry or stamp(os.lstat(name, dir_fd=folder)) != stamp(status):
        raise OSError(errno.EINVAL, "Changed since it was read", name)


def _create(
    store: Store, entry: Entry, folder: int, name: str, permissions: int | None = None
) -> Stamp | None:
    if entry.mode == LINK:
        os.symlink(b"".join(store.read(entry.id)), name, dir_fd=folder)
        return None
    file = os.open(name, _NEW, 0o777 if entry.mode == EXECUTABLE else 0o666, dir_fd=folder)
    try:
        if permissions is not None:
            os.fchmod(file, permissions)
        for piece in store.read(entry.id):
            write_all(file, piece)
        return stamp(os.fstat(file))
    finally:
        os.close(file)
