"""The user's own folder: a checkout that is known by its path, and that work is brought back to."""

import socket
from collections.abc import Sequence
from itertools import pairwise

from .checkout import Checkout, Terms, recall
from .copies import CONFLICT_ROOT
from .errors import NotFound, WriteConflict
from .folder import Folder
from .forks import Merged, in_brief
from .history import History, Step
from .merge import Conflict, OnConflict, merge
from .place import LeftOut, Snapshot
from .repositories import obeyed, sparing_history
from .store import FOLDER, Entry
from .threads import in_thread
from .trees import Change, diff, is_under, parents

APPLYING = ("take", "apply")
_PATH = "files"


class Project(Checkout):
    def __init__(self, history: History, folder: Folder, on_conflict: OnConflict = "fail") -> None:
        if not folder.path.is_dir():
            raise NotFound(f"{folder.path} is not a folder")
        terms = Terms("your edits", _PATH, "branch-merge", on_conflict, CONFLICT_ROOT, 0)
        super().__init__(history, folder, terms, f"{socket.gethostname()}:{folder.path.resolve()}")

    def _base(self) -> Entry:
        found = recall(self._history, self.id)
        return found[1] if found else self._history.store.add_folder({})

    async def take(self) -> Merged:
        return await self._sync("take")

    async def apply(self) -> Merged:
        history, place = self._history, self._place
        base = await in_thread(lambda _: self._base())
        theirs = await in_thread(lambda _: history.head().state.folder(self._terms.path))
        await in_thread(lambda _: history.backend.prefetch(theirs))
        async with place.lock:
            ours = await place.snapshot(history.store, [base, theirs])
            changes, spared = await in_thread(lambda _: self._plan(base, ours, theirs))
            if refused := await place.apply(history.store, changes):
                done = [change for change in reversed(changes) if change not in refused]
                await place.apply(history.store, [Change(at, new, old) for at, old, new in done])
                raise _refusal([Conflict(change.path, "blocked", "fail") for change in refused])
        changed = tuple(sorted({change.path for change in changes}))
        if theirs != base:
            step = Step("apply", self._record(theirs) | {"changed": len(in_brief(changed))})
            await in_thread(lambda _: history.commit(lambda _: step))
        return Merged(changed, (), spared)

    def _plan(
        self, base: Entry, ours: Snapshot, theirs: Entry
    ) -> tuple[list[Change], tuple[LeftOut, ...]]:
        store = self._history.store
        merged, conflicts = merge(store, base, ours.tree, theirs, "fail")
        unseen = {item.path for item in ours.left_out}
        changes, spared = sparing_history([*diff(store, ours.tree, merged)], unseen)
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
