"""A folder on this machine: reading it into the store, and writing stored files into it."""

import asyncio
import contextlib
import errno
import functools
import os
import stat
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .. import limits
from ..errors import WorkspaceError
from ..store.objects import (
    EXECUTABLE,
    FILE,
    FOLDER,
    LINK,
    PIECE,
    Entry,
    Store,
    blob_id,
    read_exactly,
    write_all,
)
from ..store.trees import Change, is_folder, parents
from ..threads import in_stoppable_thread, in_thread
from .ignore import Rules, Selector, is_ignored_gitignore, why_withheld
from .nofollow import CHANGED, Stamp, open_file, open_folder, read_start, stamp
from .remote_script import is_portable
from .repositories import (
    ALTERNATES,
    config_and_hooks,
    is_head,
    is_hook,
    is_index,
    looks_like_a_ref,
    plain_index,
    repository_of,
    size_limit,
)
from .snapshot import LeftOut, Reason, Snapshot

StatCache = dict[str, dict[str, tuple[Stamp, Entry]]]
"""For each folder's prefix, the files that need no reading while their stamp stays the same."""

_TICK = 20_000_000
"""Nanoseconds within which two writes may give a file the same time."""
_MANY_FILES = 1000
_ATTEMPTS = 3
_KINDS = {stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK, stat.S_IFREG: FILE}
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_UNREADABLE = CHANGED | {errno.EACCES}
_REFUSED = CHANGED | {errno.EACCES, errno.EPERM, errno.ENAMETOOLONG}


class Folder:
    """A folder that files are copied into and read back from.

    Keep one object for each folder, because it remembers which files are unchanged. A file that
    was once copied into or out of the folder counts as tracked, so no ignore rule hides it.
    With `only_tracked`, every other file counts as ignored, and is not even read.
    `author` is the name under which git commits in the folder, if it is given a `.git`.
    """

    follows_rules_only = False
    """Whether a file stops travelling once it is ignored, although it was copied before."""
    is_fork = False
    """Whether this is a Task's copy, whose nested repositories get hooks even without a history."""

    def __init__(
        self,
        path: Path,
        *,
        rules: Rules | None = None,
        only_tracked: bool = False,
        author: str = "agent",
    ) -> None:
        self.path, self.rules, self.only_tracked = path, rules or Rules(), only_tracked
        self.author = author
        self.lock = asyncio.Lock()
        self._store: Store | None = None
        self._cache: StatCache = {}
        self._last: tuple[Entry, ...] = ()
        self._written: set[str] = set()

    async def fill(self, store: Store, tree: Entry) -> None:
        def work(stop: threading.Event) -> StatCache:
            self.path.mkdir(parents=True, exist_ok=True)
            with open_folder(self.path) as folder:
                if {*os.listdir(folder)} - self.rules.hidden:  # Those may be mount points.
                    raise WorkspaceError(f"{self.path} is not empty. Choose a new or empty folder")
                cache = _write_tree(store, tree, folder, "", stop)
            folders = [prefix.removesuffix("/") for prefix in cache]
            for name, text in self.git_settings(folders).items():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).write_bytes(os.fsencode(text))
                if is_hook(name):
                    (self.path / name).chmod(0o755)
            if sum(map(len, cache.values())) >= _MANY_FILES:
                # Waiting for the stamps to settle is quicker than reading the last files again.
                time.sleep(_TICK / 1e9)
            now = time.time_ns()
            return {
                prefix: {name: seen for name, seen in files.items() if is_settled(seen[0], now)}
                for prefix, files in cache.items()
            }

        self._store, self._cache, self._last = store, await in_stoppable_thread(work), (tree,)

    @property
    def last_tree(self) -> Entry:
        """What was last written into the folder, or read from it."""
        return self._last[0]

    def remember(self, store: Store, tree: Entry) -> None:
        """Note that an earlier process filled the folder with `tree`."""
        self._store, self._cache, self._last = store, {}, (tree,)

    async def snapshot(self, store: Store, tracked: Sequence[Entry] = ()) -> Snapshot:
        return await in_stoppable_thread(lambda stop: self.scan(store, tracked, stop))

    def scan(
        self, store: Store, tracked: Sequence[Entry], stop: threading.Event | None = None
    ) -> Snapshot:
        """The blocking form of `snapshot`."""
        cache, last = (self._cache, self._last) if store is self._store else ({}, ())
        trees = list(dict.fromkeys([*tracked, *last] if tracked else [None, *last]))
        with Selector(self.rules) as selector, open_folder(self.path) as folder:
            scan = _Scan(self, store, selector, cache, stop or threading.Event())
            tree = scan.read_folder(folder, "", trees)
        self._store, self._cache, self._last = store, scan.new_cache, (tree,)
        return Snapshot(tree, tuple(sorted(scan.left_out, key=lambda item: item.path)))

    async def apply(self, store: Store, changes: Sequence[Change]) -> list[Change]:
        """Make each change whose path still holds its `old`, and return the others.

        A folder that still has something in it is not removed, and that counts as done.
        """
        refused = await in_thread(apply_changes, store, self.path, changes, self.rules)
        self.note_written({*changes} - {*refused})
        return refused

    def note_written(self, changes: Iterable[Change]) -> None:
        self._written.update(change.path for change in changes if change.new)

    def git_settings(self, folders: Collection[str], objects: str | None = None) -> dict[str, str]:
        """The files that complete each `.git` among `folders`. They do not travel.

        `objects` is where the sandbox has the history, if that is not the path on this machine.
        """
        nested = [path for path in folders if path.endswith("/.git")]
        if (history := self.rules.history) and ".git" in folders:
            excludes = self.rules.excludes.get("", "") + self.rules.gitignores.get("", "")
            return history.settings(self.author, excludes, objects or history.objects, nested)
        files: dict[str, str] = {}
        for repository in nested if self.is_fork and not history else ():
            files |= config_and_hooks(repository, self.author)
        return files

    async def borrow_history_from(self, objects: str) -> None:
        """Tell git where the next sandbox has the history. An agent may have deleted `.git`."""

        def work() -> None:
            *folders, name = ALTERNATES.split("/")
            with contextlib.suppress(OSError), open_folder(self.path, *folders) as folder:
                os.unlink(name, dir_fd=folder)
                with open(os.open(name, _NEW, 0o666, dir_fd=folder), "wb") as file:
                    file.write(os.fsencode(self.git_settings([".git"], objects)[ALTERNATES]))

        if self.rules.history:
            await in_thread(work)

    def _entering(self, prefix: str, folder: int) -> None:
        """Called before each folder is read, so that a subclass can add to the rules."""


def is_settled(status: Stamp, now: int) -> bool:
    """Whether a write after `now` must change the stamp. File times move in ticks."""
    changed = status[3]
    tick = _TICK if changed % 1_000_000_000 else 2_000_000_000
    return changed + tick < now


def mode_of(status: os.stat_result) -> str:
    return EXECUTABLE if status.st_mode & stat.S_IXUSR else FILE


def add_file(
    store: Store, path: str, size: int, content: Iterable[bytes], rules: Rules
) -> str | None:
    """Store a file and return its id. Returns None if git might obey the file on the host."""
    if is_index(path):
        index = plain_index(b"".join(content))
        return store.add(index) if index else None
    if is_head(path) and path not in rules.tracked:
        text = b"".join(content)
        return None if looks_like_a_ref(text) else store.add(text)
    return store.add_stream(size, content)


@dataclass
class _Scan:
    """One walk through a folder in which an agent may be running."""

    root: Folder
    store: Store
    selector: Selector
    cache: StatCache
    stop: threading.Event
    new_cache: StatCache = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)
    _entries: int = 0
    _size: int = 0

    def read_folder(self, folder: int, prefix: str, tracked: Sequence[Entry | None]) -> Entry:
        with os.scandir(folder) as listing:
            items = {item.name: item for item in listing}
        self.root._entering(prefix, folder)
        self.selector.enter(
            prefix,
            read_start(folder, ".gitignore", limits.MAX_IGNORE_BYTES + 1)
            if ".gitignore" in items
            else b"",
            read_start(folder, ".git/index", limits.MAX_SANITIZED_BYTES)
            if ".git" in items
            else b"",
        )
        if prefix.endswith(".git/") and "objects" in items:
            # Git writes an object before the ref that names it, so we read in the other order.
            items["objects"] = items.pop("objects")
        before = [self.store.children(tree) for tree in tracked]
        cache, new_cache = self.cache.get(prefix, {}), self.new_cache.setdefault(prefix, {})
        entries: dict[str, Entry] = {}
        for name, item in items.items():
            self._entries += 1
            if (seen := cache.get(name)) and self._is_unchanged(item, prefix, seen[0]):
                new_cache[name], entries[name] = seen, seen[1]
                self._size += seen[0][1]
            elif entry := self._visit(folder, prefix, name, before):
                entries[name] = entry
        limits.check_total(self.root.path, self._entries, self._size)
        for tree, children in zip(tracked, before, strict=True):
            if is_folder(tree) and children == entries:
                return tree
        return self.store.add_folder(entries)

    def _is_unchanged(self, item: os.DirEntry[str], prefix: str, known: Stamp) -> bool:
        if self.root.follows_rules_only and self.selector.why_left_out(prefix + item.name, FILE):
            return False
        try:
            return stamp(item.stat(follow_symlinks=False)) == known
        except OSError:
            return False

    def _visit(
        self, folder: int, prefix: str, name: str, before: Sequence[Mapping[str, Entry]]
    ) -> Entry | None:
        if self.stop.is_set():
            raise WorkspaceError("cancelled")
        limits.check_total(self.root.path, self._entries, self._size)
        earlier = [children.get(name) for children in before]
        found: Entry | Reason = "unreadable"
        for _ in range(_ATTEMPTS):
            try:
                found = self._read(folder, prefix, name, earlier)
                break
            except OSError as error:
                if error.filename not in (name, None) or error.errno not in _UNREADABLE:
                    raise
                if error.errno == errno.ENOENT:
                    return None
        if isinstance(found, Entry):
            return found
        if not prefix.startswith(".git/"):  # Sandbank wrote those settings, so they are no loss.
            self.left_out.append(LeftOut(prefix + name, found))
        is_dropped = self.root.follows_rules_only and found in ("ignored", "secret")
        return None if is_dropped else earlier[0]

    def _read(
        self, folder: int, prefix: str, name: str, earlier: Sequence[Entry | None]
    ) -> Entry | Reason:
        root, path, mode = self.root, prefix + name, os.lstat(name, dir_fd=folder).st_mode
        was_copied = (any(earlier) or path in root._written) and not root.follows_rules_only
        repository = repository_of(path)
        if reason := self.selector.why_left_out(path, _KINDS.get(stat.S_IFMT(mode)), was_copied):
            return reason
        if root.only_tracked and not (was_copied or repository):
            return "ignored"
        if stat.S_ISDIR(mode):
            if prefix.count("/") >= limits.MAX_DEPTH:
                return "too-deep"
            with open_folder(folder, name) as inner:
                is_nested = prefix and path == repository
                if is_nested and not is_portable(functools.partial(read_start, inner, size=PIECE)):
                    return "repository"
                first = len(self.left_out)
                tree = self.read_folder(inner, path + "/", earlier)
            is_empty = not (was_copied or self.store.children(tree))
            if is_empty and (ignores := list(filter(is_ignored_gitignore, self.left_out[first:]))):
                # Such as .venv and .pytest_cache, which have a .gitignore of just `*`.
                self.left_out[first:] = ignores
                return "ignored"
            return tree
        if stat.S_ISLNK(mode):
            target = os.fsencode(os.readlink(name, dir_fd=folder))
            id_ = add_file(self.store, path, len(target), [target], root.rules)
            return Entry(LINK, id_) if id_ else "repository"
        return self._read_file(folder, prefix, name) if stat.S_ISREG(mode) else "special"

    def _read_file(self, folder: int, prefix: str, name: str) -> Entry | Reason:
        """A file that keeps changing, such as a log, is taken as the last attempt found it."""
        path = prefix + name
        for _ in range(_ATTEMPTS):
            with open_file(folder, name) as file:
                now, status = time.time_ns(), os.fstat(file.fileno())
                size = status.st_size
                if size > size_limit(path):
                    return "too-large"
                limits.check_total(self.root.path, self._entries, self._size + size)
                content = read_exactly(file, size)
                if not (id_ := add_file(self.store, path, size, content, self.root.rules)):
                    return "repository"
                entry = Entry(mode_of(status), id_)
                if stamp(os.fstat(file.fileno())) == stamp(status):
                    if is_settled(stamp(status), now):
                        self.new_cache[prefix][name] = stamp(status), entry
                    break
        self._size += size
        return entry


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


def apply_changes(
    store: Store, root: Path, changes: Sequence[Change], rules: Rules
) -> list[Change]:
    """The blocking form of `Folder.apply`."""
    refused = []
    with open_folder(root) as top:
        for change in changes:
            *folders, name = change.path.split("/")
            try:
                if not _travels(change, rules):
                    raise PermissionError(errno.EPERM, "Not a path that travels")
                with open_folder(top, *folders) as folder:
                    _change(store, change, folder, name)
            except OSError as error:
                if error.errno not in _REFUSED:
                    raise
                refused.append(change)
    return refused


def _travels(change: Change, rules: Rules) -> bool:
    path, old, new = change
    return not (
        any(name in ("", ".", "..") for name in path.split("/"))
        or any(why_withheld(parent, FOLDER, rules) for parent in parents(path))
        or any(why_withheld(path, entry.mode, rules) for entry in (old, new) if entry)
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
    """Write a file so that a reader sees the old content or the new, and never a part."""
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

    No system call replaces a file only if it is unchanged. So callers make this check last, and
    miss a write only in the instant after it, or if the writer still has the old file open.
    """
    status = os.lstat(name := os.path.basename(path), dir_fd=folder)
    if stat.S_ISLNK(status.st_mode):
        target = os.fsencode(os.readlink(name, dir_fd=folder))
        found = Entry(LINK, blob_id(len(target), [target]))
    elif is_index(path):
        with open_file(folder, name) as file:
            index = plain_index(file.read(limits.MAX_SANITIZED_BYTES)) or b""
        found = Entry(mode_of(status), blob_id(len(index), [index]))
    else:
        with open_file(folder, name) as file:
            found = Entry(
                mode_of(status), blob_id(status.st_size, read_exactly(file, status.st_size))
            )
    if found != entry or stamp(os.lstat(name, dir_fd=folder)) != stamp(status):
        raise OSError(errno.EINVAL, "Changed since it was read", name)


def _create(
    store: Store, entry: Entry, folder: int, name: str, permissions: int | None = None
) -> Stamp | None:
    if entry.mode == LINK:
        os.symlink(store.content(entry.id), name, dir_fd=folder)
        return None
    file = os.open(name, _NEW, 0o777 if entry.mode == EXECUTABLE else 0o666, dir_fd=folder)
    try:
        if permissions is not None:
            os.fchmod(file, permissions)
        for piece in store.read_for_copying(entry.id):
            write_all(file, piece)
        return stamp(os.fstat(file))
    finally:
        os.close(file)
