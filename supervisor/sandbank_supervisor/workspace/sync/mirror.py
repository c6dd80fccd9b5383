"""A folder on this machine that mirrors the folder of a remote sandbox.

`remote_script` does the work inside the sandbox. An agent can tamper with its answers, so every
answer is checked here before anything is stored.
"""

import contextlib
import gzip
import json
import os
import tempfile
import zlib
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from .. import limits
from ..errors import WorkspaceError
from ..store.objects import EXECUTABLE, FILE, FOLDER, LINK, Entry, Store, read_exactly
from ..store.trees import Change, diff, is_folder, parents, with_entries
from ..threads import in_thread
from .folder import Folder, add_file, apply_changes
from .ignore import Rules, Selector, is_ignored_gitignore, why_withheld
from .nofollow import read_start
from .remote_script import write_line
from .repositories import is_hook, is_index, size_limit
from .snapshot import LeftOut, Reason, Snapshot

MAX_LISTED = 2_000_000
"""Entries of a remote folder, ignored ones included."""
MAX_LINE = 8 << 20  # JSON may need six bytes for each byte of a .gitignore.
REMOTE_HISTORY = ".git/history"
MAX_LINK = 4095
WHERE = "the remote sandbox's folder"

Entries = dict[str, Entry]


RunScript = Callable[[Sequence[str], IO[bytes] | None, Callable[[bytes], object]], Awaitable[None]]
"""Runs `remote_script` in the sandbox's folder, given its arguments, input and output sink."""


class Mirror(Folder):
    """A `Folder` that, while it is connected, follows the files of a remote sandbox.

    Files come back through a store and `apply_changes`, so no path or link leads out of the folder.
    """

    _connection: "_Connection | None" = None
    _left_remote: Sequence[LeftOut] = ()
    """What the last pull did not bring back."""

    async def connect(self, run_script: RunScript, scratch: Path) -> None:
        """Send the files to an empty sandbox. The folder `scratch` lasts till `disconnect`."""
        async with self.lock:
            connection = _Connection(run_script, Store(scratch / "store"), self)
            await connection.fill()
            self._connection = connection

    async def recover(self, run_script: RunScript, scratch: Path) -> None:
        """Bring back the files of a sandbox that was still connected when its process died."""
        async with self.lock:
            connection = _Connection(run_script, Store(scratch / "store"), self)
            await connection.record(await connection.list_host_files(), [])
            await self._pull(connection)

    async def refresh(self) -> None:
        async with self.lock:
            await self._pull(self._connection)

    async def disconnect(self) -> None:
        """Bring the files back for the last time."""
        async with self.lock:
            connection, self._connection = self._connection, None
            await self._pull(connection)

    async def snapshot(self, store: Store, tracked: Sequence[Entry] = ()) -> Snapshot:
        await self._pull(self._connection)
        here = await super().snapshot(store, tracked)
        by_path = {item.path: item for item in (*here.left_out, *self._left_remote)}
        return Snapshot(here.tree, tuple(by_path[path] for path in sorted(by_path)))

    async def apply(self, store: Store, changes: Sequence[Change]) -> list[Change]:
        if not self._connection:
            return await super().apply(store, changes)
        refused = await self._connection.push(store, changes)
        # Written here too, so that they need not travel back, and outlive the sandbox.
        done = [change for change in changes if change.path not in refused]
        await self._connection.record(done, await super().apply(store, done))
        return [change for change in changes if change.path in refused]

    async def _pull(self, connection: "_Connection | None") -> None:
        if connection:
            self._left_remote = await connection.pull()


class _Connection:
    def __init__(self, run_script: RunScript, store: Store, folder: Folder) -> None:
        self._run_script, self._store, self._folder = run_script, store, folder
        self._path, self._rules = folder.path, folder.rules
        self._known: dict[str, Entry] = {}
        """What the host folder holds, by path."""
        self._tracked: set[str] = set()

    async def list_host_files(self) -> list[Change]:
        """The changes that would turn an empty folder into the host folder."""
        await in_thread(self._store.prepare)
        everything = await in_thread(lambda: set(_paths(self._path)))
        folder = Folder(self._path, rules=replace(self._rules, tracked=everything))
        tree = (await folder.snapshot(self._store)).tree
        return await in_thread(lambda: list(diff(self._store, None, tree)))

    async def fill(self) -> None:
        changes = await self.list_host_files()
        settings = await in_thread(self._git_settings, changes)
        if refused := await self.push(self._store, [*changes, *settings]):
            raise WorkspaceError(f"the file {min(refused)!r} could not be written in the sandbox")
        await self.record(changes, [])

    def _git_settings(self, changes: Sequence[Change]) -> list[Change]:
        """The changes that complete `.git`, with a copy of the history. They never come back."""
        store, history = self._store, self._rules.history
        paths = [change.path for change in changes]
        texts = self._folder.git_settings(paths, f"../../{REMOTE_HISTORY}")
        files = {
            path: Entry(EXECUTABLE if is_hook(path) else FILE, store.add(os.fsencode(text)))
            for path, text in texts.items()
        }
        if history and files:
            for path in filter(Path.is_file, Path(history.objects).rglob("*")):
                with path.open("rb") as file:
                    entry = Entry(FILE, store.add_from(file, path.stat().st_size))
                files[f"{REMOTE_HISTORY}/{path.relative_to(history.objects)}"] = entry
        return list(diff(store, None, with_entries(store, None, files)))

    async def push(self, store: Store, changes: Sequence[Change]) -> set[str]:
        if not changes:
            return set()
        with self._file() as request, self._file() as response:
            await in_thread(write_changes, request, store, changes)
            await self._ask(["apply"], request, response)
            return await in_thread(read_refusals, response)

    async def record(self, made: Sequence[Change], missed: Sequence[Change]) -> None:
        """Note that the sandbox has all of `made`, and the host folder all but `missed`."""
        self._tracked.update(change.path for change in made)
        empty = await in_thread(lambda: self._store.add_folder({}))
        skipped = set(missed)
        for path, _, new in (change for change in made if change not in skipped):
            if new:
                self._known[path] = empty if new.mode == empty.mode else new
            else:
                self._known.pop(path, None)

    async def pull(self) -> list[LeftOut]:
        """Bring the host folder up to date, and return what stays in the sandbox."""
        indexes = {path: entry for path, entry in self._known.items() if is_index(path)}
        left_out = await self._pull_once()
        is_staged = any(is_index(at) and indexes.get(at) != new for at, new in self._known.items())
        # An index that has just arrived may track a file that was left out: `git add --force`.
        if is_staged and any(item.reason in ("ignored", "secret") for item in left_out):
            return await self._pull_once()
        return left_out

    async def _pull_once(self) -> list[LeftOut]:
        store, known = self._store, self._known
        with self._file() as listing, self._file() as request, self._file() as response:
            await self._ask(["list", str(limits.MAX_IGNORE_BYTES + 1)], None, listing)
            entries, files, left_out = await in_thread(
                read_listing, listing, store, self._folder, known, self._tracked
            )
            if files:
                await in_thread(write_requests, request, files, known)
                await self._ask(["fetch"], request, response)
                fetched, unfit = await in_thread(read_files, response, store, files, self._rules)
                entries, left_out = entries | fetched, left_out + unfit

        def settle() -> None:
            changes = list(
                diff(store, with_entries(store, None, known), with_entries(store, None, entries))
            )
            refused = apply_changes(store, self._path, changes, self._rules)
            self._known = entries
            self._folder.note_written(changes)
            for path, old, _ in refused:  # The next pull tries them again.
                self._known.pop(path, None)
                self._known.update({path: known[path]} if old else {})

        await in_thread(settle)
        return left_out

    async def _ask(
        self, arguments: Sequence[str], request: IO[bytes] | None, response: IO[bytes]
    ) -> None:
        def keep(piece: bytes) -> None:
            limits.check_total(WHERE, 0, response.tell())
            response.write(piece)

        if request:
            request.seek(0)
        await self._run_script(arguments, request, keep)

    def _file(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        return tempfile.TemporaryFile(dir=self._store.path.parent)


def _paths(root: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        for name in (*folders, *files):
            yield os.path.relpath(os.path.join(folder, name), root)


def write_changes(file: IO[bytes], store: Store, changes: Sequence[Change]) -> None:
    with gzip.GzipFile(fileobj=file, mode="wb", compresslevel=1) as out:
        for path, old, new in changes:
            blob = new.id if new and not is_folder(new) else None
            write_line(out, path, old, new and new.mode, store.size(blob) if blob else 0)
            out.writelines(store.read(blob) if blob else ())


def write_requests(file: IO[bytes], paths: Collection[str], known: Mapping[str, Entry]) -> None:
    with gzip.GzipFile(fileobj=file, mode="wb", compresslevel=1) as out:
        for path in paths:
            write_line(out, path, known.get(path))


def read_refusals(file: IO[bytes]) -> set[str]:
    with _reading(file) as source:
        return {str(path)[:MAX_LINK] for (path,) in _lines(source)}


def read_listing(
    file: IO[bytes],
    store: Store,
    host: Folder,
    known: Mapping[str, Entry],
    tracked: Collection[str],
) -> tuple[Entries, set[str], list[LeftOut]]:
    """Check a sandbox's list of its files.

    Returns the entries that travel, with each file as it was last known, then the files to fetch,
    and then what is left out.
    """
    folders: set[str] = set()
    entries: Entries = {}
    files, unreadable, total, empty = set(), set(), 0, store.add_folder({})
    left_out: list[LeftOut] = []

    def leave_out(path: str, reason: Reason) -> None:
        if len(left_out) < limits.MAX_ENTRIES and not path.startswith(".git/"):
            left_out.append(LeftOut(path, reason))

    with _reading(file) as source, Selector(host.rules) as selector:
        for path, mode, size, gitignore in _lines(source):
            parent, _, name = path.rpartition("/")
            if path:
                if parent not in folders or path.startswith("/") or not _is_name(name):
                    continue
                reason = selector.why_left_out(path, mode, path in known or path in tracked)
                if reason or path.count("/") >= limits.MAX_DEPTH:
                    if reason != "ignored":
                        unreadable.add(path)
                    leave_out(path, reason or "too-deep")
                    continue
            if mode == FOLDER:
                prefix = path and f"{path}/"
                index = b""
                if (at := f"{prefix}.git/index") in known:
                    index = read_start(host.path, at, limits.MAX_SANITIZED_BYTES)
                selector.enter(prefix, gitignore.encode("latin-1"), index)
                folders.add(path)
                entries[path], total = empty, total + len(gitignore)
            elif mode and 0 <= size <= size_limit(path):
                files.add(path)
                total += size
            else:
                unreadable.add(path)
                leave_out(path, "too-large" if mode else "unreadable")
            limits.check_total(WHERE, len(entries) + len(files) + len(unreadable), total)
    if entries.pop("", None) is None:
        raise WorkspaceError(f"{WHERE} cannot be read")
    # A folder such as .venv or .pytest_cache, which has a .gitignore of just `*`, stays behind.
    if caches := {
        at for item in filter(is_ignored_gitignore, left_out) for at in parents(item.path)
    }:
        in_use = set().union(*map(parents, {*entries, *files} - caches))
        entries = {path: entries[path] for path in entries.keys() - (caches - in_use - {*known})}
    # Being left out must not look like being deleted.
    for path, entry in known.items():
        is_hidden = unreadable and not unreadable.isdisjoint([path, *parents(path)])
        if is_hidden or (path in files and not is_folder(entry)):
            entries[path] = entry
    return entries, files - {""}, left_out


def read_files(
    file: IO[bytes], store: Store, wanted: Collection[str], rules: Rules
) -> tuple[Entries, list[LeftOut]]:
    entries: Entries = {}
    left_out: dict[str, LeftOut] = {}
    total = 0
    with _reading(file) as source:
        for path, mode, size in _lines(source):
            largest = MAX_LINK if mode == LINK else size_limit(path)
            if path not in wanted or mode not in (FILE, EXECUTABLE, LINK) or size < 0:
                raise ValueError("it has a file that was not asked for")
            if size > largest:
                raise ValueError(f"{path!r} has grown over {largest:,} bytes")
            limits.check_total(WHERE, len(entries), total := total + size)
            pieces = read_exactly(source, size)
            if mode == LINK and (not size or b"\0" in source.peek(size)[:size]):
                raise ValueError("it has a link whose target is empty or contains a NUL")
            if why_withheld(path, mode, rules):
                raise ValueError("it has a link that was listed as a file")
            if blob := add_file(store, path, size, pieces, rules):
                entries[path] = Entry(mode, blob)
            elif path != ".git/index":
                left_out[path] = LeftOut(path, "repository")
    return entries, [*left_out.values()]


def _is_name(name: str) -> bool:
    fits = len(os.fsencode(name)) <= limits.MAX_NAME_BYTES
    return fits and name not in ("", ".", "..") and "\0" not in name


@contextmanager
def _reading(file: IO[bytes]) -> Iterator[gzip.GzipFile]:
    file.seek(0)
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as source:
            yield source
    except (ValueError, TypeError, AttributeError, EOFError, RecursionError, zlib.error) as error:
        raise WorkspaceError(
            f"the remote sandbox sent an invalid copy of its folder: {error}"
        ) from error


def _lines(source: gzip.GzipFile) -> Iterator[Any]:
    for _ in range(MAX_LISTED):
        if not (line := source.readline(MAX_LINE)):
            return
        yield json.loads(line)
    raise WorkspaceError(
        f"{WHERE} has over {MAX_LISTED:,} entries. Keep large data outside that folder"
    )
