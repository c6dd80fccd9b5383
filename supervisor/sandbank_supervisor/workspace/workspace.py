"""The durable workspace: opening it by name, and everything that users can do with it."""

import asyncio
import builtins
import contextlib
import json
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import Any, Literal, Self

from sandbank_agent.extras import install_command
from sandbank_relay.home import default_home

from ..errors import listed
from ..waiting import uninterrupted
from . import limits
from .backends import HEAD, Backend, Capability
from .backends.embedded import Embedded
from .checkout import (
    CHECKOUT_OPS,
    USER_FOLDER_OPS,
    Checkout,
    CheckoutOptions,
    Consistency,
    UserCheckout,
    copy_out,
    find_checkout,
)
from .errors import Locked, NotFound, Unsupported, WorkspaceError
from .history import CURRENT, Commit, History, NewRevision, Ref, Revision, check_label, check_name
from .locks import POLL, Lock
from .operations import Files, Operation, Transaction, check_limit
from .pruning import Pruned, prune
from .state import Edit, Stat, State, parse, parse_subtree
from .store import git
from .store.objects import FOLDER, Entry, Store
from .store.trees import diff
from .sync.folder import Folder
from .sync.forks import Merged
from .sync.merge import CONFLICT_ROOT, OnConflict
from .sync.snapshot import FileTree
from .sync.user_folder import UserFolder
from .threads import in_thread

URL_VARIABLE = "SANDBANK_WORKSPACE_URL"


@dataclass(frozen=True)
class Diff:
    """The paths of files, links and empty folders. The path of a folder ends in a slash."""

    added: tuple[str, ...]
    modified: tuple[str, ...]
    removed: tuple[str, ...]


@dataclass(frozen=True)
class FileEvent:
    path: str
    kind: Literal["added", "modified", "removed"]
    revision: int


class Workspace(Files):
    """Files with a history, opened by `open_workspace`. A change is durable once it returns."""

    def __init__(self, name: str, history: History) -> None:
        self.name, self.store = name, history.store
        self.capabilities: frozenset[Capability] = history.backend.capabilities
        self._history, self._backend = history, history.backend

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self.store.release()
        await in_thread(self._backend.close)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Transaction]:
        """Commit several changes, or none. Raises `WriteConflict` if others changed their paths."""
        transaction = Transaction(self._history, await self._head())
        try:
            yield transaction
        except BaseException:
            transaction._end(commit=False)
            raise
        await in_thread(lambda: transaction._end(commit=True))

    async def checkpoint(self, label: str | None = None) -> Revision:
        """Add a labelled revision, so that you can return to the current files by that name."""
        check_label(label := "checkpoint" if label is None else label)
        return await in_thread(self._history.add, NewRevision("checkpoint", label=label))

    async def diff(self, old: Ref | None = None, new: Ref = CURRENT) -> Diff:
        """Compare two revisions. By default, `old` is the last `take` or `apply`."""
        resolve = self._history.resolve

        def work() -> Diff:
            syncs = (
                each for each in self._history.commits() if each.revision.op in USER_FOLDER_OPS
            )
            start = (next(syncs, None) or resolve(1)) if old is None else resolve(old)
            return compare(start.state, resolve(new).state)

        return await in_thread(work)

    async def rollback(self, ref: Ref) -> Revision:
        """Restore all files of `ref`. The rollback is a new revision, so it can be undone."""
        target = await in_thread(self._history.resolve, ref)
        step = NewRevision("rollback", {"to": target.revision.id}, Edit(target.state.tree))
        return await in_thread(self._history.add, step)

    async def log(self, op: str, data: Any = None) -> int:
        """Add your own entry to the log, and return its id."""
        check_name("op", op)
        if op in (*CHECKOUT_OPS, "rollback", "prune"):
            raise WorkspaceError(f"Sandbank uses the op {op!r} for its own entries. Choose another")
        if len(_json(data)) > limits.MAX_LOG_BYTES:
            raise WorkspaceError(
                f"the data of a log entry may have at most {limits.MAX_LOG_BYTES:,} bytes. "
                "Write larger data to a file"
            )
        return (await in_thread(self._history.add, NewRevision(op, data))).id

    async def query(
        self,
        source: Literal["files", "log", "checkpoints", "sql"],
        text: str = "*",
        parameters: Sequence[Any] = (),
        *,
        limit: int = 100,
    ) -> builtins.list[dict[str, Any]]:
        """The rows whose path, op or label matches the pattern `text`, or those of an SQL query."""
        check_limit(limit)
        if limit > limits.MAX_ROWS:
            raise WorkspaceError(f"limit may be at most {limits.MAX_ROWS:,}, and not {limit:,}")

        def work() -> builtins.list[dict[str, Any]]:
            revisions = (commit.revision for commit in self._history.commits())
            rows: Iterator[tuple[str | None, Stat | Revision]]
            match source:
                case "sql":
                    return self._backend.sql(text, parameters, limit)
                case "files":
                    stats = self._view("").walk("", recursive=True)
                    rows = ((item.path, item) for item in stats if item.kind != "folder")
                case "log":
                    rows = ((item.op, item) for item in revisions)
                case "checkpoints":
                    rows = ((item.label, item) for item in revisions)
                case _:
                    raise WorkspaceError(
                        f"cannot query {source!r}: use files, log, checkpoints or sql"
                    )
            found = (asdict(row) for key, row in rows if key and fnmatchcase(key, text))
            return [*islice(found, limit)]

        return await in_thread(work)

    async def invoke(self, function: str, argument: Any = None) -> Any:
        """Call a stored PostgreSQL function that takes one `jsonb` argument."""
        check_name("function", function)
        _json(argument)
        return await in_thread(self._backend.invoke, function, argument)

    @asynccontextmanager
    async def watch(self, path: str = "/") -> AsyncIterator[AsyncIterator[FileEvent]]:
        """Yield the changes that any process makes at or under `path` from now on."""
        async with aclosing(follow(self._history, await self._head(), parse(path))) as events:
            yield events

    @asynccontextmanager
    async def lock(self, resource: str, ttl: float = 60, *, wait: float = 0) -> AsyncIterator[None]:
        """Hold an advisory lock. Raises `Locked` if it is still taken after `wait` seconds.

        Leaving the block raises `Locked` too, if this process stalled and lost the lock meanwhile.
        """
        lock = Lock(self._backend, resource, ttl, os.urandom(16).hex())
        await lock.acquire(wait)
        try:
            yield
        finally:
            await lock.release()
        if lock.was_lost:
            raise Locked(
                f"the lock {resource!r} could not be renewed for {ttl:g} s, and another holder "
                "took it meanwhile. Check what both holders did, and use a longer `ttl`"
            )

    async def materialize(
        self,
        folder: FileTree,
        *,
        label: str,
        path: str = "/files",
        consistency: Consistency = "branch-merge",
        on_conflict: OnConflict = "keep-both",
        conflict_root: str = CONFLICT_ROOT,
        lock_ttl: float = 1800,
        wait: float = 0,
    ) -> Checkout:
        """Copy the workspace's `path` into the empty `folder`, to be synced back."""
        options = CheckoutOptions(
            label, parse_subtree(path), consistency, on_conflict, conflict_root, lock_ttl
        )
        checkout = Checkout(self._history, folder, options)
        await checkout._open(wait, fill=True)
        return checkout

    async def reattach(self, folder: FileTree, id: str, *, wait: float = 0) -> Checkout:
        """Take over a checkout whose process has died. `folder` still has its files."""
        if not (found := await in_thread(find_checkout, self._history, id)):
            raise NotFound(f"the workspace {self.name!r} has no checkout {id!r}")
        checkout = Checkout(self._history, folder, found[0], id)
        await checkout._open(wait, fill=False)
        return checkout

    async def export(self, folder: FileTree, *, path: str = "/files", ref: Ref = CURRENT) -> None:
        """Copy the workspace's `path` into the empty `folder`, never to be synced back."""
        commit = await in_thread(self._history.resolve, ref)
        await in_thread(lambda: commit.state.need(parse(path)))
        await copy_out(self._history, parse(path), folder, commit.revision.id)

    async def take(self, folder: Folder) -> Merged:
        """Merge into `/files` what changed in a user's folder since its last `take` or `apply`."""
        if not isinstance(folder, UserFolder):
            folder = UserFolder(folder.path)
        return await uninterrupted(UserCheckout(self._history, folder).take())

    async def apply(self, folder: Folder, *, force: bool = False) -> Merged:
        """Merge `/files` into a user's folder, or raise `WriteConflict` and change nothing.

        Without `force`, it refuses to delete a file that the user has not committed.
        """
        return await uninterrupted(UserCheckout(self._history, folder).apply(force))

    async def _files(self) -> Entry:
        """The tree of `/files`, with all of its objects on this machine."""
        return await in_thread(self._history.fetch_folder, "files")

    async def _note_applied(
        self, folder: Folder, source: Store, old: Entry, new: Entry, applied: Merged
    ) -> None:
        checkout = UserCheckout(self._history, folder)
        await in_thread(checkout.note_applied, source, old, new, applied)

    def _view(self, path: str) -> State:
        return self._history.head().state

    def _change(self, operation: Operation) -> State:
        def plan(head: Commit) -> NewRevision | None:
            if (edit := operation.run(head.state)) == Edit(head.state.tree):
                return None
            return NewRevision(
                operation.name, {"paths": [f"/{path}" for path in operation.paths]}, edit
            )

        return self._history.commit(plan).state

    async def _head(self) -> Commit:
        return await in_thread(self._history.head)


def _json(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise WorkspaceError(f"the value is not JSON: {error}") from None


def compare(old: State, new: State, path: str = "") -> Diff:
    store = old.store
    added, modified, removed = [], [], []

    def named(path: str, entry: Entry) -> list[str]:
        if store.children(entry):
            return []
        return [f"/{path}/" if entry.mode == FOLDER else f"/{path}"]

    for at, before, after in diff(store, old.find(path), new.find(path), path):
        if before and after:
            modified.append(f"/{at}")
        elif before:
            removed += named(at, before)
        elif after:
            added += named(at, after)
    return Diff(tuple(sorted(added)), tuple(sorted(modified)), tuple(sorted(removed)))


async def follow(history: History, seen: Commit, path: str) -> AsyncGenerator[FileEvent]:
    """Every change after `seen`, in order. They are read from the history, so none is missed."""

    def news() -> list[FileEvent]:
        nonlocal seen
        commits = [*takewhile(lambda item: item.revision.id > seen.revision.id, history.commits())]
        events = []
        for old, new in pairwise([seen, *reversed(commits)]):
            found, id_ = compare(old.state, new.state, path), new.revision.id
            events += [FileEvent(at, "removed", id_) for at in found.removed]
            events += [FileEvent(at, "added", id_) for at in found.added]
            events += [FileEvent(at, "modified", id_) for at in found.modified]
            seen = new
        return events

    while True:
        for event in await in_thread(news):
            yield event
        await asyncio.sleep(POLL)


async def open_workspace(
    name: str, *, url: str | None = None, home: Path | None = None, create: bool = True
) -> Workspace:
    """Open a workspace in the PostgreSQL database at `url`, or else in the folder `home`.

    `url` defaults to `SANDBANK_WORKSPACE_URL`, and `home` to `SANDBANK_HOME`.
    """

    def work() -> Workspace:
        with contextlib.ExitStack() as undo:
            history = _history(name, url, home, create)
            undo.callback(history.backend.close)
            history.store.hold()
            undo.callback(history.store.release)
            if create and not history.backend.get(HEAD):
                history.create()
            undo.pop_all()
        return Workspace(name, history)

    return await in_thread(work)


async def prune_workspace(
    name: str,
    before: Ref,
    *,
    sparing: Collection[str] = (),
    url: str | None = None,
    home: Path | None = None,
) -> Pruned:
    """Delete the revisions that are older than `before` and than every checkpoint in `sparing`.

    Raises `Locked` while the workspace is open on this machine.
    """

    def work() -> Pruned:
        history = _history(name, url, home, create=False)
        with contextlib.closing(history.backend):
            return prune(history, before, sparing)

    return await in_thread(work)


def _history(name: str, url: str | None, home: Path | None, create: bool) -> History:
    check_workspace_name(name)
    git.find()
    url, folder = _location(url, home)
    backend: Backend
    if url:
        backend = _postgres(url, name, folder / "cache" / name)
    elif create or (folder / f"{name}.git").exists():
        backend = Embedded(folder / f"{name}.git")
    else:
        others = listed(sorted(path.stem for path in folder.glob("*.git"))) or "none"
        raise NotFound(f"there is no workspace {name!r} in {folder}. Its workspaces are: {others}")
    backend.store.sweep()
    if not (create or backend.get(HEAD)):
        backend.close()
        raise NotFound(f"there is no workspace {name!r}")
    return History(backend)


async def list_workspaces(*, url: str | None = None, home: Path | None = None) -> list[str]:
    """The names of the workspaces where `open_workspace` would look, in alphabetical order."""

    def work() -> list[str]:
        address, folder = _location(url, home)
        if not address:
            return sorted(path.stem for path in folder.glob("*.git"))
        with contextlib.closing(_postgres(address, "", folder / "cache" / ".listing")) as backend:
            query = "SELECT workspace FROM sandbank.cells WHERE name = %s ORDER BY workspace"
            return [row["workspace"] for row in backend.sql(query, [HEAD], limits.MAX_ROWS)]

    return await in_thread(work)


def _location(url: str | None, home: Path | None) -> tuple[str, Path]:
    url = os.environ.get(URL_VARIABLE, "") if url is None else url
    return url.strip(), Path(home or default_home()) / "workspaces"


def check_workspace_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        # The message does not repeat the name, which may be a URL with a password.
        raise WorkspaceError(
            "a workspace's name must be 1 to 64 letters, digits, dots, dashes and underscores, "
            f"and begin with a letter or a digit. A database's URL goes in {URL_VARIABLE}"
        )


def _postgres(url: str, name: str, cache: Path) -> Backend:
    if not url.startswith(("postgresql://", "postgres://")):
        raise WorkspaceError("a workspace's URL must begin with postgresql://")
    try:
        from .backends.postgres import Postgres
    except ImportError as error:
        raise Unsupported(
            f"a workspace in PostgreSQL needs the extra `postgres` ({error}): "
            f"{install_command('postgres')}"
        ) from None
    return Postgres(url, name, cache)
