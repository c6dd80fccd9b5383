"""Copying a parent's folder for a child, and merging the child's edits back."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from ...errors import listed
from ...waiting import uninterrupted
from ..errors import WorkspaceError
from ..store import git
from ..store.objects import Entry, Store
from ..store.trees import Change, diff, find, is_folder, is_under, parents, with_entries
from ..threads import in_thread
from .folder import Folder
from .merge import (
    CONFLICT_ROOT,
    Conflict,
    copy_folders,
    merge,
    to_keep,
    with_copies,
)
from .repositories import collapse_repositories, is_index, protect_repositories, repository_of
from .resets import find_resets, without_notes
from .snapshot import LeftOut, Snapshot, outermost

_ATTEMPTS = 4
_SHOWN = 20


@dataclass(frozen=True)
class Merged:
    """What a merge changed, where it met conflicts, and which files were not copied."""

    changed: tuple[str, ...]
    conflicts: tuple[Conflict, ...]
    left_out: tuple[LeftOut, ...]

    @classmethod
    def of(
        cls, changed: Iterable[str], conflicts: Iterable[Conflict], left_out: Iterable[LeftOut]
    ) -> "Merged":
        """The `.git` at the top is Sandbank's own, so it does not count as a change."""
        paths = sorted(path for path in {*changed} if repository_of(path) != ".git")
        return cls(tuple(paths), tuple(conflicts), tuple(left_out))

    @classmethod
    def of_snapshot(
        cls, snapshot: Snapshot, changed: Iterable[str], conflicts: Sequence[Conflict]
    ) -> "Merged":
        """The result of merging a sandbox's `snapshot`, with a conflict for each of its resets."""
        paths = sorted(snapshot.resets.keys() - {item.path for item in conflicts})
        resets = [Conflict(path, "reset", "workspace") for path in paths]
        return cls.of(changed, [*conflicts, *resets], snapshot.left_out)

    @property
    def is_refused(self) -> bool:
        """Whether nothing was merged, because there was a conflict under `on_conflict="fail"`."""
        return any(item.resolution == "fail" for item in self.conflicts)

    def summary(self) -> str:
        """A few lines for a person or a model. Paths are quoted, because an agent chose them."""
        conflicts = [
            f"{_quoted(item.path)} ({item.kind}, {item.resolution}"
            + (f", other version at {_quoted(item.copy)})" if item.copy else ")")
            for item in self.conflicts
            if item.kind != "reset"
        ]
        resets = [_quoted(item.path) for item in self.conflicts if item.kind == "reset"]
        lists = {
            "Changed": [_quoted(path) for path in collapse_repositories(self.changed)],
            "Conflicts": conflicts,
            "Kept the uncommitted edits that the agent had undone": resets,
            "Left out": list(dict.fromkeys(map(_described, outermost(self.left_out)))),
        }
        lines = (f"{title}: {listed(items, _SHOWN)}" for title, items in lists.items() if items)
        return "\n".join(lines)


async def fork(store: Store, parent: Folder, child: Folder) -> "Fork":
    """Fill the empty `child` with the files of `parent` as they are now."""
    await in_thread(git.find)
    await in_thread(store.prepare)
    async with parent.lock:
        base = await parent.snapshot(store)
    async with child.lock:
        await child.fill(store, base.tree)
    return Fork(store, parent, child, base.tree, outermost(base.left_out))


@dataclass
class Fork:
    """A child's copy of its parent's folder. A conflict between the two keeps both versions."""

    store: Store
    parent: Folder
    child: Folder
    base: Entry
    """The child's files when they were copied, or when they were last merged."""
    left_out: tuple[LeftOut, ...] = ()
    keeps_branches: bool = False
    """Set when the parent is the user's folder, where no branch may be switched."""
    keeps_files: Collection[str] = ()
    """The files that stay in the parent's folder even if the child deletes them."""

    async def merge(self, *, label: str) -> Merged:
        """Merge the child's edits since `base` into the parent, even if this call is cancelled."""
        return await uninterrupted(self._merge(label))

    async def _merge(self, label: str) -> Merged:
        async with self.child.lock:
            snapshot = await self.child.snapshot(self.store, [self.base])
        theirs = snapshot.tree
        if theirs == self.base:
            return Merged((), (), snapshot.left_out)
        snapshot = replace(snapshot, resets=await in_thread(self._resets, theirs))
        if not self.child.rules.history:
            theirs = await in_thread(without_notes, self.store, self.base, theirs)
        self.base = await in_thread(snapshot.true_base, self.store, self.base)
        async with self.parent.lock:
            changes = await in_thread(lambda: list(diff(self.store, self.base, theirs)))
            conflicts: list[Conflict] = []
            # Plain edits need no look at the parent's whole folder: `_apply` merges each file
            # that turns out to have changed there too.
            if not all(map(_is_plain_edit, changes)):
                changes, conflicts = await self._plan(theirs, label)
            changed, late_conflicts = await self._apply(changes, theirs, label)
            conflicts = await self._keep_copies(conflicts + late_conflicts, theirs, label)
            self.base = theirs
        return Merged.of_snapshot(snapshot, changed, conflicts)

    def _resets(self, theirs: Entry) -> dict[str, Entry | None]:
        store, base = self.store, self.base
        deleted = (
            at for at in self.keeps_files if find(store, base, at) and not find(store, theirs, at)
        )
        return find_resets(store, base, theirs, self.child.rules.history) | dict.fromkeys(deleted)

    async def _plan(self, theirs: Entry, label: str) -> tuple[list[Change], list[Conflict]]:
        """The changes that would merge `theirs` into the parent's folder as it is now."""
        ours = await self.parent.snapshot(self.store, [self.base, theirs])

        def work() -> tuple[list[Change], list[Conflict]]:
            merged, conflicts = merge(
                self.store,
                self.base,
                ours.tree,
                theirs,
                "keep-both",
                label=label,
                history=self.parent.rules.history,
                keeps_branches=self.keeps_branches,
            )
            unseen = {item.path for item in ours.left_out}
            changes, _ = protect_repositories([*diff(self.store, ours.tree, merged)], unseen)
            return changes, conflicts

        return await in_thread(work)

    async def _apply(
        self, changes: Sequence[Change], theirs: Entry, label: str
    ) -> tuple[set[str], list[Conflict]]:
        """Write `changes`, and merge again each path that the parent has edited meanwhile."""
        changed: set[str] = set()
        conflicts: list[Conflict] = []
        for attempts_left in reversed(range(_ATTEMPTS)):
            refused = {change.path for change in await self.parent.apply(self.store, changes)}
            changed |= {change.path for change in changes} - refused
            if not refused or not attempts_left:
                break
            # A commit that the parent has just made needs a new merge commit, and a new index.
            refused = {repository_of(path) or path for path in refused}
            again = refused.union(*map(parents, refused))
            changes, found = await self._plan(theirs, label)
            changes = [
                item for item in changes if item.path in again or is_under(item.path, refused)
            ]
            conflicts += [
                item for item in found if item.path in again or is_under(item.path, refused)
            ]
        blocked = sorted(path for path in refused if not is_under(path, refused))
        conflicts += [
            Conflict(path, "repository", "workspace")
            if repository_of(path)
            else Conflict(path, "blocked", "keep-both")
            for path in collapse_repositories(blocked)
        ]
        return changed, conflicts

    async def _keep_copies(
        self, conflicts: Sequence[Conflict], theirs: Entry, label: str
    ) -> list[Conflict]:
        """Write the child's version of each conflicting file into the parent's folder."""
        conflicts = sorted({item.path: item for item in conflicts}.values(), key=lambda c: c.path)
        if not (kept := to_keep(self.store, conflicts, theirs)):
            return conflicts
        for folder in copy_folders(CONFLICT_ROOT, label):
            if await self._add({f"{folder}/{path}": entry for path, entry in kept.items()}):
                return with_copies(conflicts, kept, folder)
        raise WorkspaceError(
            f"the conflicting files could not be saved under {CONFLICT_ROOT}: {listed([*kept])}"
        )

    async def _add(self, entries: dict[str, Entry]) -> bool:
        store = self.store
        changes = await in_thread(
            lambda: list(diff(store, None, with_entries(store, None, entries)))
        )
        return not await self.parent.apply(store, changes)


def _is_plain_edit(change: Change) -> bool:
    is_file = all(entry and not is_folder(entry) for entry in (change.old, change.new))
    return is_file and not repository_of(change.path)


def _described(item: LeftOut) -> str:
    path, reason = item.path, item.reason
    repository = repository_of(path)
    if repository and repository != path and reason == "repository" and not is_index(path):
        return f"{_quoted(repository)} (all but its history)"
    return f"{_quoted(path)} ({reason})"


def _quoted(path: str) -> str:
    return repr(path if len(path) <= 300 else f"{path[:150]}...{path[-150:]}")
