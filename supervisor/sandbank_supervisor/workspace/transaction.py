"""Several operations that become one revision, or none."""

import threading

from .errors import WorkspaceError, WriteConflict
from .files import Files, Operation
from .history import Commit, History, Step
from .namespace import shown
from .state import Edit, State

_PATHS_LOGGED = 20


class Transaction(Files):
    """Sees the files as they were when it began, with its own changes."""

    def __init__(self, history: History, start: Commit) -> None:
        self._history, self._start, self._state = history, start, start.state
        self._operations: list[Operation] = []
        self._relied_on: set[str] = set()
        self._turn = threading.Lock()
        self._ended = False

    def _view(self, path: str) -> State:
        with self._turn:
            self._check_open()
            self._relied_on.add(path)
            return self._state

    def _change(self, operation: Operation) -> State:
        with self._turn:
            self._check_open()
            if operation.name != "append":  # It goes after whatever is there by then.
                self._relied_on.update(operation.paths)
            self._state = self._state.after(operation.run(self._state), self._start.revision.id + 1)
            self._operations.append(operation)
            return self._state

    def _end(self, commit: bool) -> None:
        with self._turn:
            self._ended = True
        if commit and self._operations:
            self._history.commit(self._plan)

    def _plan(self, head: Commit) -> Step:
        """Do it all again on the newest revision, so that what others wrote meanwhile stays."""
        state = head.state
        for path in sorted(self._relied_on):
            if state.version(path) != self._start.state.version(path):
                raise WriteConflict(f"{shown(path)} changed during the transaction: run it again")
        written: set[str] = set()
        for operation in self._operations:
            edit = operation.edit(state)
            state = state.after(edit, head.revision.id + 1)
            written.update(edit.written)
        paths = sorted({f"/{path}" for item in self._operations for path in item.paths})
        return Step("transaction", {"paths": paths[:_PATHS_LOGGED]}, Edit(state.tree, written))

    def _check_open(self) -> None:
        if self._ended:
            raise WorkspaceError("the transaction has ended: begin another")
