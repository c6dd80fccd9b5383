"""Reading and writing a workspace's files, one operation at a time or in a transaction."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TypeVar

from . import limits
from .errors import AlreadyExists, InvalidPath, WorkspaceError, WriteConflict
from .history import Commit, History, NewRevision
from .state import Edit, Stat, State, parse, parse_inner, shown
from .store.objects import EXECUTABLE, FILE, FOLDER, LINK, Entry
from .store.trees import is_folder, is_under, with_entries
from .threads import in_thread

_PATHS_LOGGED = 20


T = TypeVar("T")


@dataclass(frozen=True)
class Operation:
    """A change to some paths, which can be repeated on a newer state."""

    name: str
    paths: tuple[str, ...]
    edit: Callable[[State], Edit]
    expected: Mapping[str, int] = field(default_factory=dict)
    """The version that each of these paths must have."""

    def run(self, state: State) -> Edit:
        for path, version in self.expected.items():
            if (found := state.version(path)) != version:
                raise WriteConflict(
                    f"{shown(path)} is at version {found}, and not {version}. Read it again"
                )
        return self.edit(state)


class Files(ABC):
    """The file operations that a `Workspace` and a `Transaction` share."""

    @abstractmethod
    def _view(self, path: str) -> State:
        """Return the state in which to read `path`. This blocks."""

    @abstractmethod
    def _change(self, operation: Operation) -> State:
        """Run the operation and return the new state. This blocks."""

    async def read(self, path: str) -> bytes:
        """A file's content, or a link's target."""

        def work(state: State, path: str) -> bytes:
            if (entry := state.need(path)).mode == FOLDER:
                raise InvalidPath(f"{shown(path)} is a folder. Use `list` to see what is in it")
            return state.store.content(entry.id)

        return await self._look(path, work)

    async def stat(self, path: str) -> Stat:
        return await self._look(path, State.stat)

    async def list(
        self, path: str = "/", *, recursive: bool = False, limit: int | None = None
    ) -> list[Stat]:
        check_limit(limit)
        return await self._look(path, lambda state, at: [*islice(state.walk(at, recursive), limit)])

    async def write(
        self,
        path: str,
        content: bytes | str,
        *,
        if_match: int | None = None,
        executable: bool | None = None,
    ) -> Stat:
        """Create or replace a file. `if_match` is the version it must have, or 0 for no file."""
        path, data = parse_inner(path), _bytes(content)

        def edit(state: State) -> Edit:
            if (old := state.find(path)) and old.mode == FOLDER:
                raise InvalidPath(
                    f"{shown(path)} is a folder. Remove it before you write a file there"
                )
            _check_size(path, len(data))
            runs = bool(old and old.mode == EXECUTABLE) if executable is None else executable
            entry = Entry(EXECUTABLE if runs else FILE, state.store.add(data))
            return Edit(state.put(path, entry), [path])

        expected = {} if if_match is None else {path: if_match}
        return await self._make(Operation("write", (path,), edit, expected))

    async def append(self, path: str, content: bytes | str) -> Stat:
        path, data = parse_inner(path), _bytes(content)

        def edit(state: State) -> Edit:
            store = state.store
            old = state.find(path) or Entry(FILE, store.add(b""))
            if old.mode in (FOLDER, LINK):
                raise InvalidPath(f"{shown(path)} is not a file")
            _check_size(path, size := store.size(old.id) + len(data))
            id_ = store.add_stream(size, chain(store.read(old.id), [data]))
            return Edit(state.put(path, Entry(old.mode, id_)), [path])

        return await self._make(Operation("append", (path,), edit))

    async def remove(self, path: str, *, recursive: bool = False, missing_ok: bool = False) -> None:
        path = parse_inner(path)

        def edit(state: State) -> Edit:
            if missing_ok and not state.find(path):
                return Edit(state.tree)
            if state.store.children(state.need(path)) and not recursive:
                raise InvalidPath(f"{shown(path)} is not empty. Pass recursive=True to remove it")
            return Edit(with_entries(state.store, state.tree, {path: None}))

        await in_thread(lambda: self._change(Operation("remove", (path,), edit)))

    async def move(self, source: str, target: str, *, overwrite: bool = False) -> Stat:
        source, target = parse_inner(source), parse_inner(target)

        def edit(state: State) -> Edit:
            entry = state.need(source)
            if source == target or is_under(target, [source]) or is_under(source, [target]):
                raise InvalidPath(
                    f"cannot move {shown(source)} to {shown(target)}, as one contains the other"
                )
            if state.find(target) and not overwrite:
                raise AlreadyExists(
                    f"{shown(target)} already exists. Pass overwrite=True to replace it"
                )
            if is_folder(entry):
                for inner in state.walk(source, recursive=True):
                    parse(target + inner.path.removeprefix(f"/{source}"))
            return Edit(
                with_entries(state.store, state.put(target, entry), {source: None}), [target]
            )

        return await self._make(Operation("move", (source, target), edit))

    async def _look(self, path: str, work: Callable[[State, str], T]) -> T:
        path = parse(path)
        return await in_thread(lambda: work(self._view(path), path))

    async def _make(self, operation: Operation) -> Stat:
        return await in_thread(lambda: self._change(operation).stat(operation.paths[-1]))


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 0:
        raise WorkspaceError(f"limit must be 0 or more, and not {limit}")


def _bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else bytes(memoryview(content))


def _check_size(path: str, size: int) -> None:
    if size > limits.MAX_FILE_BYTES:
        raise WorkspaceError(f"{shown(path)} would be over {limits.MAX_FILE_BYTES:,} bytes")


class Transaction(Files):
    """A transaction sees the files as they were when it began, plus its own changes."""

    def __init__(self, history: History, start: Commit) -> None:
        self._history, self._start, self._state = history, start, start.state
        self._operations: list[Operation] = []
        self._relied_on: set[str] = set()
        self._mutex = threading.Lock()
        self._ended = False

    def _view(self, path: str) -> State:
        with self._mutex:
            self._check_open()
            self._relied_on.add(path)
            return self._state

    def _change(self, operation: Operation) -> State:
        with self._mutex:
            self._check_open()
            if operation.name != "append":  # An append does not depend on the content.
                self._relied_on.update(operation.paths)
            self._state = self._state.after(operation.run(self._state), self._start.revision.id + 1)
            self._operations.append(operation)
            return self._state

    def _end(self, commit: bool) -> None:
        with self._mutex:
            self._ended = True
        if commit and self._operations:
            self._history.commit(self._plan)

    def _plan(self, head: Commit) -> NewRevision:
        """Replay the operations on the newest revision, to keep what others have written."""
        state = head.state
        for path in sorted(self._relied_on):
            if state.version(path) != self._start.state.version(path):
                raise WriteConflict(
                    f"{shown(path)} changed during the transaction, so nothing was committed. "
                    "Run the transaction again"
                )
        written: set[str] = set()
        for operation in self._operations:
            edit = operation.edit(state)
            state = state.after(edit, head.revision.id + 1)
            written.update(edit.written)
        paths = sorted({f"/{path}" for item in self._operations for path in item.paths})
        return NewRevision(
            "transaction", {"paths": paths[:_PATHS_LOGGED]}, Edit(state.tree, written)
        )

    def _check_open(self) -> None:
        if self._ended:
            raise WorkspaceError("this transaction has ended. Begin a new one")
