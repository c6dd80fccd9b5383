"""The durable workspace: files, their history and locks, on any backend."""

import builtins
import json
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, Literal, Self

from ..waiting import uninterrupted
from . import limits
from .backends import Capability
from .changes import Diff, FileEvent, compare, follow
from .checkout import RECORDING, Checkout, Consistency, Terms, copy_out, recall
from .copies import CONFLICT_ROOT
from .errors import NotFound, WorkspaceError
from .files import Files, Operation, check_limit
from .folder import Folder
from .forks import Merged
from .history import CURRENT, Commit, History, Ref, Revision, Step, check_label, check_name
from .locks import Lock
from .merge import OnConflict
from .namespace import parse, parse_subtree
from .place import Place
from .project import APPLYING, Project
from .state import Edit, Stat, State
from .threads import in_thread
from .transaction import Transaction


class Workspace(Files):
    """Made by `open_workspace`. Whatever a method has returned from is durable."""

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
        await in_thread(lambda _: self._backend.close())

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Transaction]:
        """All or nothing. `WriteConflict` if another changed a path that it read or replaced."""
        transaction = Transaction(self._history, await self._head())
        try:
            yield transaction
        except BaseException:
            transaction._end(commit=False)
            raise
        await in_thread(lambda _: transaction._end(commit=True))

    async def checkpoint(self, label: str | None = None) -> Revision:
        check_label(label := "checkpoint" if label is None else label)
        return await self._add(Step("checkpoint", label=label))

    async def diff(self, old: Ref | None = None, new: Ref = CURRENT, *, path: str = "/") -> Diff:
        """Without `old`, since a folder was last taken in or applied to."""
        resolve, path = self._history.resolve, parse(path)

        def work(_: object) -> Diff:
            met = (each for each in self._history.commits() if each.revision.op in APPLYING)
            start = (next(met, None) or resolve(1)) if old is None else resolve(old)
            return compare(start.state, resolve(new).state, path)

        return await in_thread(work)

    async def rollback(self, ref: Ref) -> Revision:
        """Bring back all files of `ref`, as a new revision. The one before it undoes that."""
        target = await in_thread(lambda _: self._history.resolve(ref))
        return await self._add(
            Step("rollback", {"to": target.revision.id}, Edit(target.state.tree))
        )

    async def log(self, op: str, data: Any = None) -> int:
        """Add a line of your own to the log, and return its id."""
        check_name("op", op)
        if op in (*RECORDING, "rollback", "prune"):
            raise WorkspaceError(f"the op {op!r} is the workspace's own: choose another word")
        if len(_json(data)) > limits.MAX_LOG_BYTES:
            raise WorkspaceError(f"log data is over {limits.MAX_LOG_BYTES:,} bytes: write a file")
        return (await self._add(Step(op, data))).id

    async def query(
        self,
        source: Literal["files", "log", "checkpoints", "sql"],
        text: str = "*",
        parameters: Sequence[Any] = (),
        *,
        limit: int = 100,
    ) -> builtins.list[dict[str, Any]]:
        """Rows. `text` is a pattern for the path, the op or the label, or a read-only query."""
        check_limit(limit)
        if limit > limits.MAX_ROWS:
            raise WorkspaceError(f"limit is {limit:,}: the most is {limits.MAX_ROWS:,}")

        def work(_: object) -> builtins.list[dict[str, Any]]:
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
        """Call a stored function that takes one `jsonb`."""
        check_name("function", function)
        _json(argument)
        return await in_thread(lambda _: self._backend.invoke(function, argument))

    @asynccontextmanager
    async def watch(self, path: str = "/") -> AsyncIterator[AsyncIterator[FileEvent]]:
        """The changes at or under `path` from the moment of entering, whoever makes them."""
        async with aclosing(follow(self._history, await self._head(), parse(path))) as events:
            yield events

    @asynccontextmanager
    async def lock(self, resource: str, ttl: float = 60, *, wait: float = 0) -> AsyncIterator[None]:
        """Raises `Locked` if another still holds it after `wait` seconds."""
        lock = Lock(self._backend, resource, ttl, os.urandom(16).hex())
        await lock.acquire(wait)
        try:
            yield
        finally:
            await lock.release()

    async def materialize(
        self,
        place: Place,
        *,
        label: str,
        path: str = "/files",
        consistency: Consistency = "branch-merge",
        on_conflict: OnConflict = "keep-both",
        conflict_root: str = CONFLICT_ROOT,
        lock_ttl: float = 1800,
        wait: float = 0,
    ) -> Checkout:
        """Copy the folder `path` into the empty `place`, to be synced back."""
        terms = Terms(label, parse_subtree(path), consistency, on_conflict, conflict_root, lock_ttl)
        checkout = Checkout(self._history, place, terms)
        await checkout._open(wait, fill=True)
        return checkout

    async def reattach(self, place: Place, id: str, *, wait: float = 0) -> Checkout:
        """Take over a checkout whose process has died. `place` still has its files."""
        if not (found := await in_thread(lambda _: recall(self._history, id))):
            raise NotFound(f"the workspace {self.name!r} has no checkout {id!r}")
        checkout = Checkout(self._history, place, found[0], id)
        await checkout._open(wait, fill=False)
        return checkout

    async def export(self, place: Place, *, path: str = "/files", ref: Ref = CURRENT) -> None:
        """Copy the folder `path` into the empty `place`, for good."""
        commit = await in_thread(lambda _: self._history.resolve(ref))
        await in_thread(lambda _: commit.state.need(parse(path)))
        await copy_out(self._history, lambda: commit, parse(path), place)

    async def take(self, folder: Folder, *, on_conflict: OnConflict = "sandbox") -> Merged:
        """Merge into `/files` what changed in a user's folder since its last `take` or `apply`."""
        return await uninterrupted(Project(self._history, folder, on_conflict).take())

    async def apply(self, folder: Folder) -> Merged:
        """Merge `/files` into a user's folder, or raise `WriteConflict` and change nothing."""
        return await uninterrupted(Project(self._history, folder).apply())

    def _view(self, path: str) -> State:
        return self._history.head().state

    def _change(self, operation: Operation) -> State:
        def plan(head: Commit) -> Step | None:
            if (edit := operation.run(head.state)) == Edit(head.state.tree):
                return None
            return Step(operation.name, {"paths": [f"/{path}" for path in operation.paths]}, edit)

        return self._history.commit(plan).state

    async def _head(self) -> Commit:
        return await in_thread(lambda _: self._history.head())

    async def _add(self, step: Step) -> Revision:
        return (await in_thread(lambda _: self._history.commit(lambda _: step))).revision


def _json(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise WorkspaceError(f"the value is not JSON: {error}") from None
