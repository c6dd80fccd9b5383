"""Copying a workspace's files into a folder, and merging that folder's edits back.

Each revision that a checkout makes records the base of its next merge. Another process can
therefore take the checkout over after a crash, and no edit is merged twice.
"""

import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Literal, get_args

from ..waiting import uninterrupted
from .errors import NotFound, WorkspaceError, WriteConflict
from .history import Commit, History, NewRevision, check_name
from .locks import Lock
from .state import Edit
from .store.objects import FOLDER, Entry, Store
from .store.trees import Change, diff, find, is_under, parents, with_entries
from .sync.folder import Folder
from .sync.forks import Merged, collapse_repositories
from .sync.merge import (
    CONFLICT_ROOT,
    Conflict,
    OnConflict,
    check_policy,
    copy_folders,
    merge,
    to_keep,
    with_copies,
)
from .sync.repositories import obeyed, protect_repositories
from .sync.snapshot import FileTree, LeftOut, Snapshot
from .threads import in_thread

Consistency = Literal["branch-merge", "exclusive-lock", "none"]
USER_FOLDER_OPS = ("take", "apply")
_PATH = "files"


CHECKOUT_OPS = ("materialize", "sync", "take", "apply")


@dataclass(frozen=True)
class CheckoutOptions:
    label: str
    path: str
    consistency: Consistency
    on_conflict: OnConflict
    conflict_root: str
    lock_ttl: float

    def __post_init__(self) -> None:
        check_name("label", self.label)
        check_policy(self.on_conflict, self.conflict_root)
        if self.consistency not in get_args(Consistency):
            raise WorkspaceError(
                f"consistency is {self.consistency!r}: use one of {get_args(Consistency)}"
            )


def find_checkout(history: History, id_: str) -> tuple[CheckoutOptions, Entry] | None:
    """The options and the base that a checkout last recorded. It blocks."""
    for commit in history.commits():
        data = commit.revision.data
        if commit.revision.op in CHECKOUT_OPS and data["checkout"] == id_:
            return CheckoutOptions(**data["terms"]), Entry(FOLDER, data["base"])
    return None


class Checkout:
    """Made by `Workspace.materialize`. Its `id` is all that `Workspace.reattach` needs."""

    def __init__(
        self, history: History, files: FileTree, options: CheckoutOptions, id_: str | None = None
    ) -> None:
        self.id = id_ or os.urandom(16).hex()
        self._history, self._files, self._options = history, files, options
        self._lock = None
        if options.consistency == "exclusive-lock":
            self._lock = Lock(history.backend, f"/{options.path}", options.lock_ttl, self.id)

    async def sync(self) -> Merged:
        """Merge what changed since the last sync, as one checkpoint, even if cancelled."""
        return await uninterrupted(self._sync("sync"))

    async def close(self) -> None:
        """Free the lock of `exclusive-lock`. It does not sync."""
        if self._lock:
            await self._lock.release()

    async def _open(self, wait: float, *, fill: bool) -> None:
        if self._lock:
            await self._lock.acquire(wait)
        try:
            if fill:
                await self._fill()
        except BaseException:
            await self.close()
            raise

    async def _fill(self) -> None:
        history = self._history
        base = await copy_out(history, history.head, self._options.path, self._files)
        step = NewRevision("materialize", self._record(base))
        await in_thread(lambda _: history.commit(lambda _: step))

    def _base(self) -> Entry:
        if not (found := find_checkout(self._history, self.id)):
            raise NotFound("the revision that these files came from has been pruned")
        return found[1]

    def _record(self, base: Entry) -> dict[str, object]:
        return {"checkout": self.id, "terms": asdict(self._options), "base": base.id}

    async def _sync(self, op: str) -> Merged:
        async with self._files.lock:
            base = await in_thread(lambda _: self._base())
            snapshot = await self._files.snapshot(self._history.store, [base])
            changed, conflicts = await in_thread(lambda _: self._merge(op, base, snapshot.tree))
        return Merged(tuple(sorted(changed)), tuple(conflicts), snapshot.left_out)

    def _merge(self, op: str, base: Entry, theirs: Entry) -> tuple[set[str], list[Conflict]]:
        store, options = self._history.store, self._options
        by_line = options.consistency != "none"
        policy = options.on_conflict if by_line else "sandbox"
        changed: set[str] = set()
        conflicts: list[Conflict] = []

        def plan(head: Commit) -> NewRevision | None:
            nonlocal changed, conflicts
            ours = head.state.folder(options.path)
            merged, conflicts = merge(store, base, ours, theirs, policy, by_line=by_line)
            if conflicts and policy == "fail":
                changed = set()
                return None
            changed = {change.path for change in diff(store, ours, merged)}
            if kept := to_keep(store, conflicts, theirs):
                folders = copy_folders(options.conflict_root, options.label)
                folder = next(item for item in folders if _is_free(store, merged, item))
                merged = with_entries(
                    store, merged, {f"{folder}/{path}": kept[path] for path in kept}
                )
                conflicts = with_copies(conflicts, kept, folder)
            counts = {"changed": len(collapse_repositories(changed)), "conflicts": len(conflicts)}
            data = self._record(theirs) | counts
            edit = Edit(head.state.put(options.path, merged))
            return NewRevision(op, data, edit, f"after {options.label}", holds=(base, theirs))

        self._history.commit(plan)
        return changed, conflicts


async def copy_out(
    history: History, commit: Callable[[], Commit], path: str, files: FileTree
) -> Entry:
    """Fill `files` with a folder of that commit, and return it."""

    def work(_: object) -> Entry:
        tree = commit().state.folder(path)
        history.backend.prefetch(tree)
        return tree

    tree = await in_thread(work)
    async with files.lock:
        await files.fill(history.store, tree)
    return tree


def _is_free(store: Store, tree: Entry, folder: str) -> bool:
    return all(
        not (found := find(store, tree, path)) or found.mode == FOLDER for path in parents(folder)
    )


class UserCheckout(Checkout):
    """The user's own folder, which the workspace recognises by its host name and path."""

    def __init__(self, history: History, folder: Folder, on_conflict: OnConflict = "fail") -> None:
        if not folder.path.is_dir():
            raise NotFound(f"{folder.path} is not a folder")
        options = CheckoutOptions(
            "your edits", _PATH, "branch-merge", on_conflict, CONFLICT_ROOT, 0
        )
        super().__init__(
            history, folder, options, f"{socket.gethostname()}:{folder.path.resolve()}"
        )

    def _base(self) -> Entry:
        found = find_checkout(self._history, self.id)
        return found[1] if found else self._history.store.add_folder({})

    async def take(self) -> Merged:
        return await self._sync("take")

    async def apply(self) -> Merged:
        history, files = self._history, self._files
        base = await in_thread(lambda _: self._base())
        theirs = await in_thread(lambda _: history.head().state.folder(self._options.path))
        await in_thread(lambda _: history.backend.prefetch(theirs))
        async with files.lock:
            ours = await files.snapshot(history.store, [base, theirs])
            changes, spared = await in_thread(lambda _: self._plan(base, ours, theirs))
            if refused := await files.apply(history.store, changes):
                done = [change for change in reversed(changes) if change not in refused]
                await files.apply(history.store, [Change(at, new, old) for at, old, new in done])
                raise _refusal([Conflict(change.path, "blocked", "fail") for change in refused])
        changed = tuple(sorted({change.path for change in changes}))
        if theirs != base:
            step = NewRevision(
                "apply", self._record(theirs) | {"changed": len(collapse_repositories(changed))}
            )
            await in_thread(lambda _: history.commit(lambda _: step))
        return Merged(changed, (), spared)

    def _plan(
        self, base: Entry, ours: Snapshot, theirs: Entry
    ) -> tuple[list[Change], tuple[LeftOut, ...]]:
        store = self._history.store
        merged, conflicts = merge(store, base, ours.tree, theirs, "fail")
        unseen = {item.path for item in ours.left_out}
        changes, spared = protect_repositories([*diff(store, ours.tree, merged)], unseen)
        around_unseen = {parent for path in unseen for parent in parents(path)}
        settings = obeyed(unseen)
        conflicts += [
            Conflict(path, "blocked", "fail")
            for path, _, new in changes
            if path in unseen
            or is_under(path, unseen)
            or (new and not settings.isdisjoint([path.lower(), *parents(path.lower())]))
            or (path in around_unseen and new and new.mode != FOLDER)
        ]
        if conflicts:
            raise _refusal(conflicts)
        undone = rolled_back(self._history, self.id)
        if lost := [
            Conflict(path, "content" if new else "modify-delete", "fail")
            for path, old, new in changes
            if path in undone and old and old.mode != FOLDER
        ]:
            raise _refusal(lost, "a rollback has undone edits that were taken in from this folder")
        return changes, spared


def rolled_back(history: History, id_: str) -> set[str]:
    """The paths of the user's own edits that rollbacks since the last `apply` went past."""
    paths: set[str] = set()
    back_to, was_applied = None, False
    for commit, before in pairwise(history.commits()):
        op, data = commit.revision.op, commit.revision.data
        is_undone = back_to is not None and commit.revision.id > back_to
        if was_applied and not is_undone:
            break
        if op == "apply" and data["checkout"] == id_:
            was_applied = True
        elif op == "take" and data["checkout"] == id_ and is_undone:
            old, new = (each.state.folder(_PATH) for each in (before, commit))
            paths.update(change.path for change in diff(history.store, old, new))
        elif op == "rollback" and not is_undone:
            back_to = data["to"]
        elif op == "prune":
            paths.update(data["undone"].get(id_, ()))
            if not is_undone:
                break
    return paths


def _refusal(
    conflicts: Sequence[Conflict],
    cause: str = "the workspace's files would overwrite yours, or cannot be written",
) -> WriteConflict:
    return WriteConflict(
        f"Nothing was changed: {cause}.\n"
        f"{Merged((), tuple(conflicts), ()).summary()}\n"
        "Undo your edits to these, or export the workspace and copy its version over them."
    )
