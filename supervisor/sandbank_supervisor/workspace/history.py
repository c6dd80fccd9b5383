"""A workspace's history: a line of git commits, one for each revision.

A revision's objects are made durable first, and then the cell `HEAD` is swapped to name it. So a
process that dies at any point leaves either the old state or the new state, and holds no lock that
other writers would wait for.
"""

import json
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from . import limits
from .backends import HEAD, Backend
from .errors import NotFound, WorkspaceError, WriteConflict
from .state import ROOTS, Edit, State
from .store.objects import FOLDER, Entry
from .store.trees import new_objects

Ref = int | str
CURRENT = "current"
_RETRY_SECONDS = 60


@dataclass(frozen=True)
class Revision:
    """An entry in the workspace's log. A revision with a label is a checkpoint."""

    id: int
    op: str
    label: str | None
    data: Any
    time: float


@dataclass(frozen=True)
class Commit:
    id: str
    parent: str | None
    revision: Revision
    state: State


@dataclass(frozen=True)
class NewRevision:
    """A revision that is about to be committed.

    `holds` names a tree outside the workspace's files that must be durable too, such as the base
    of a checkout. It is a pair: a similar tree that is already durable, and that new tree.
    """

    op: str
    data: Any = field(default_factory=dict)
    edit: Edit | None = None
    label: str | None = None
    holds: tuple[Entry | None, Entry] | None = None


class History:
    """All methods block, so call them in a thread."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.store = backend, backend.store
        self._mutex = threading.Lock()

    def create(self) -> None:
        """Write the first revision, unless another process has just done so."""
        empty = self.store.add_folder({})
        edit = Edit(self.store.add_folder(dict.fromkeys(ROOTS, empty)))
        self.backend.keep([empty.id])
        self._attempt(None, State(self.store, empty, empty), NewRevision("create", edit=edit))

    def head(self) -> Commit:
        if not (id_ := self.backend.get(HEAD)):
            raise NotFound("the workspace has been deleted")
        return self._load(id_)

    def commits(self) -> Iterator[Commit]:
        """Every commit, newest first."""
        commit = self.head()
        yield commit
        while commit.parent:
            commit = self._load(commit.parent)
            yield commit

    def resolve(self, ref: Ref) -> Commit:
        """The commit for `current`, a revision's id, or a label's newest checkpoint."""
        for commit in self.commits():
            if str(ref) in (CURRENT, str(commit.revision.id), commit.revision.label):
                return commit
            if str(ref).isdecimal() and commit.revision.id < int(ref):
                break
        raise NotFound(
            f"there is no revision or checkpoint {ref!r}. `sandbank workspace log` lists them"
        )

    def fetch_folder(self, path: str, ref: Ref = CURRENT) -> Entry:
        """The folder at `path`, with all of its contents brought to this machine."""
        tree = self.resolve(ref).state.folder(path)
        self.backend.prefetch(tree)
        return tree

    def add(self, step: NewRevision) -> Revision:
        """Commit a revision that does not depend on the one before it."""
        return self.commit(lambda _: step).revision

    def commit(self, plan: Callable[[Commit], NewRevision | None]) -> Commit:
        """Commit what `plan` returns. It is called again if another writer commits first."""
        with self._mutex:
            deadline = time.monotonic() + _RETRY_SECONDS
            while True:
                head = self.head()
                if not (step := plan(head)):
                    return head
                if commit := self._attempt(head, head.state, step):
                    return commit
                if time.monotonic() > deadline:
                    raise WriteConflict(
                        "the change was not saved, because other writers kept changing the "
                        f"workspace for {_RETRY_SECONDS} s. Try again"
                    )
                time.sleep(random.uniform(0, 0.02))

    def rewrite(self, commits: Sequence[Commit], step: NewRevision) -> list[Commit]:
        """A new history of only `commits`, oldest first, and `step`. It is not durable yet."""
        last = commits[-1]
        revision = Revision(last.revision.id + 1, step.op, step.label, step.data, time.time())
        chain: list[Commit] = []
        for commit in (*commits, replace(last, revision=revision)):
            parent = chain[-1].id if chain else None
            id_ = self.store.add_commit(_encode(commit.revision, parent, commit.state))
            chain.append(replace(commit, id=id_, parent=parent))
        return chain

    def _attempt(self, head: Commit | None, old: State, step: NewRevision) -> Commit | None:
        number, parent = (head.revision.id + 1, head.id) if head else (1, None)
        revision = Revision(number, step.op, step.label, step.data, time.time())
        new = old.after(step.edit, number) if step.edit else old
        id_ = self.store.add_commit(_encode(revision, parent, new))
        pairs = [(old.tree, new.tree), (old.index, new.index), *filter(None, [step.holds])]
        self.backend.keep({id_}.union(*(new_objects(self.store, *pair) for pair in pairs)))
        return Commit(id_, parent, revision, new) if self.backend.swap(HEAD, parent, id_) else None

    def _load(self, id_: str) -> Commit:
        lines = self.store.content(id_).decode().split("\n")
        tree = Entry(FOLDER, lines[0].removeprefix("tree "))
        parent = lines[1].removeprefix("parent ") if lines[1].startswith("parent ") else None
        fields = json.loads(lines[-2])
        state = State(self.store, tree, Entry(FOLDER, fields.pop("index")))
        return Commit(id_, parent, Revision(**fields), state)


def check_name(what: str, name: str) -> None:
    if not (0 < len(name) <= limits.MAX_LABEL_LENGTH and name.isprintable()):
        raise WorkspaceError(
            f"the {what} must be 1 to {limits.MAX_LABEL_LENGTH} printable characters"
        )


def check_label(label: str) -> None:
    check_name("label", label)
    if label == CURRENT or label.isdecimal():
        raise WorkspaceError(
            f"{label!r} cannot be a label, because it refers to a revision. Add a word to it"
        )


def _encode(revision: Revision, parent: str | None, state: State) -> bytes:
    signature = f"Sandbank <> {int(revision.time)} +0000"
    lines = [
        f"tree {state.tree.id}",
        *([f"parent {parent}"] if parent else []),
        f"author {signature}",
        f"committer {signature}",
        "",
        f"{revision.id} {revision.op}" + (f": {revision.label}" if revision.label else ""),
        "",
        json.dumps({**vars(revision), "index": state.index.id}),
        "",
    ]
    return "\n".join(lines).encode()
