"""Copying a workspace's files into a folder, and merging that folder's edits back.

Each revision that a checkout makes records the base of its next merge. Another process can
therefore take the checkout over after a crash, and no edit is merged twice.
"""

import os
import socket
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from itertools import islice, pairwise
from typing import Literal, get_args

from ..errors import listed
from ..waiting import uninterrupted
from .errors import NotFound, WorkspaceError
from .history import CURRENT, Commit, History, NewRevision, Ref, check_name
from .locks import Lock
from .state import Edit
from .store.objects import FOLDER, Entry, Store
from .store.trees import copy_tree, diff, files_at, files_of, find, is_folder, with_entries
from .sync.folder import Folder
from .sync.forks import Merged
from .sync.ignore import is_key_file
from .sync.merge import CONFLICT_ROOT, Conflict, OnConflict, add_copies, check_policy, merge
from .sync.repositories import collapse_repositories, repository_of
from .sync.snapshot import FileTree
from .sync.user_folder import plan_application, protect_uncommitted, refusal, untracked
from .threads import in_thread

Consistency = Literal["branch-merge", "exclusive-lock", "none"]
USER_FOLDER_OPS = ("take", "apply")
CHECKOUT_OPS = ("materialize", "sync", *USER_FOLDER_OPS)
_PATH = "files"
_BASES_COMPARED = 20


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
                f"consistency cannot be {self.consistency!r}. "
                f"Use one of {listed(get_args(Consistency))}"
            )


def find_checkout(history: History, id_: str) -> tuple[CheckoutOptions, Entry] | None:
    """The options and the base that a checkout last recorded. This blocks."""
    for commit in history.commits():
        data = commit.revision.data
        if commit.revision.op in CHECKOUT_OPS and data["checkout"] == id_:
            return CheckoutOptions(**data["terms"]), Entry(FOLDER, data["base"])
    return None


class Checkout:
    """A copy of a workspace's files in a folder, made by `Workspace.materialize`.

    Another process can continue it by passing its `id` to `Workspace.reattach`.
    """

    def __init__(
        self, history: History, files: FileTree, options: CheckoutOptions, id_: str | None = None
    ) -> None:
        self.id = id_ or os.urandom(16).hex()
        self._history, self._files, self._options = history, files, options
        self._lock = None
        if options.consistency == "exclusive-lock":
            self._lock = Lock(history.backend, f"/{options.path}", options.lock_ttl, self.id)

    async def sync(self) -> Merged:
        """Merge the folder's new edits as one checkpoint, even if this call is cancelled."""
        return await uninterrupted(self._sync())

    async def close(self) -> None:
        """Release the lock of an `exclusive-lock` checkout. This does not sync."""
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
        base = await copy_out(self._history, self._options.path, self._files)
        await in_thread(self._history.add, NewRevision("materialize", self._record(base)))

    def _base(self) -> Entry | None:
        """The base that this checkout last recorded, all of which the backend has."""
        found = find_checkout(self._history, self.id)
        return found and found[1]

    def _record(self, base: Entry) -> dict[str, object]:
        return {"checkout": self.id, "terms": asdict(self._options), "base": base.id}

    async def _sync(self) -> Merged:
        async with self._files.lock:
            if not (base := await in_thread(self._base)):
                raise NotFound("the revision that these files came from has been pruned")
            snapshot = await self._files.snapshot(self._history.store, [base])
            base = await in_thread(snapshot.true_base, self._history.store, base)
            changed, conflicts = await in_thread(self._merge, "sync", base, snapshot.tree)
        return Merged.of_snapshot(snapshot, changed, conflicts)

    def _merge(
        self, op: str, base: Entry, theirs: Entry, **details: object
    ) -> tuple[set[str], list[Conflict]]:
        store, options = self._history.store, self._options
        by_line = options.consistency != "none"
        policy = options.on_conflict if by_line else "sandbox"
        changed: set[str] = set()
        conflicts: list[Conflict] = []

        def plan(head: Commit) -> NewRevision | None:
            nonlocal changed, conflicts
            ours = head.state.folder(options.path)
            merged, conflicts = merge(
                store, base, ours, theirs, policy, label=options.label, by_line=by_line
            )
            if conflicts and policy == "fail":
                changed = set()
                return None
            changed = {change.path for change in diff(store, ours, merged)}
            root, label = options.conflict_root, options.label
            merged, conflicts = add_copies(store, merged, theirs, conflicts, root, label)
            counts = {"changed": len(collapse_repositories(changed)), "conflicts": len(conflicts)}
            data = self._record(theirs) | counts | details
            edit = Edit(head.state.put(options.path, merged))
            return NewRevision(
                op, data, edit, f"after {options.label}", holds=(self._base(), theirs)
            )

        self._history.commit(plan)
        return changed, conflicts


async def copy_out(history: History, path: str, files: FileTree, ref: Ref = CURRENT) -> Entry:
    """Fill `files` with the workspace's folder at `path`, and return that folder."""
    tree = await in_thread(history.fetch_folder, path, ref)
    async with files.lock:
        await files.fill(history.store, tree)
    return tree


class UserCheckout(Checkout):
    """The user's own folder, which the workspace recognises by its host name and path.

    Two clones may share a workspace. If a file differs between them when the second clone is first
    imported, nothing says which version is newer. Such a path is recorded as `contested`: a run
    uses the version of the clone that it starts from, and no clone gets the other's version.
    """

    def __init__(self, history: History, folder: Folder) -> None:
        self._folder = folder
        if not folder.path.is_dir():
            raise NotFound(f"{folder.path} is not a folder")
        options = CheckoutOptions("your edits", _PATH, "branch-merge", "sandbox", CONFLICT_ROOT, 0)
        super().__init__(
            history, folder, options, f"{socket.gethostname()}:{folder.path.resolve()}"
        )

    async def take(self) -> Merged:
        store = self._history.store
        async with self._files.lock:
            base, contested = await in_thread(self._recall)
            snapshot = await self._files.snapshot(store, [base] if base else [])

            def work() -> tuple[set[str], list[Conflict]]:
                start = base or self._guess_base(snapshot.tree)
                edited = [item.path for item in diff(store, start, snapshot.tree) if item.old]
                paths = sorted(contested.intersection(edited) if base else edited)
                return self._merge("take", start, snapshot.tree, contested=paths)

            changed, conflicts = await in_thread(work)
        conflicts = [
            replace(item, resolution="yours") if item.resolution == "sandbox" else item
            for item in conflicts
        ]
        return Merged.of(changed, conflicts, snapshot.left_out)

    async def apply(self, force: bool) -> Merged:
        history, store = self._history, self._history.store
        known, contested = await in_thread(self._recall)
        base = known or await in_thread(lambda: store.add_folder({}))
        theirs = await in_thread(history.fetch_folder, _PATH)
        async with self._files.lock:
            ours = await self._files.snapshot(store, [base, theirs])
            plan = await in_thread(plan_application, store, base, ours, theirs)
            # A key file that another clone has stopped sharing does not count as deleted.
            keys = [item.path for item in plan.changes if not item.new and is_key_file(item.path)]
            kept = await in_thread(untracked, self._folder.path, keys)
            changes = [item for item in plan.changes if item.path not in kept]
            plan = replace(plan, changes=changes)
            undone = await in_thread(rolled_back, history, self.id)
            if lost := [
                Conflict(path, "content" if new else "modify-delete", "fail")
                for path, old, new in changes
                if path in undone and old and old.mode != FOLDER
            ]:
                raise refusal(
                    lost, "a rollback has undone edits that were imported from this folder"
                )
            if not force:
                await in_thread(protect_uncommitted, store, self._folder.path, changes)
            await plan.write(store, self._folder)
        if theirs != base:
            await in_thread(self._record_apply, theirs, contested, plan.merged)
        return plan.merged

    def note_applied(self, source: Store, old: Entry, new: Entry, applied: Merged) -> None:
        """Record that a run's changes from `old` to `new` are now in the folder. This blocks."""
        store = self._history.store
        base, contested = self._recall()
        if base:
            for tree in (old, new):
                copy_tree(source, store, tree)
            self._record_apply(merge(store, old, base, new, "sandbox")[0], contested, applied)

    def _record_apply(self, base: Entry, contested: Collection[str], applied: Merged) -> None:
        count = len(collapse_repositories(applied.changed))
        data = self._record(base) | {"changed": count, "contested": sorted(contested)}
        self._history.add(NewRevision("apply", data, holds=(self._base(), base)))

    def _recall(self) -> tuple[Entry | None, set[str]]:
        """The base of the folder's next merge, and the paths that are contested in it.

        If another clone has since imported its version of a contested file, that version goes
        into the base. This folder's version then looks like a newer edit, and so it stays.
        """
        store = self._history.store
        takes: list[tuple[Commit, Commit]] = []
        for commit, before in pairwise(self._history.commits()):
            op, data = commit.revision.op, commit.revision.data
            if op in USER_FOLDER_OPS and data["checkout"] == self.id:
                break
            if op == "take" and data.get("contested"):
                takes.append((before, commit))
        else:
            return None, set()
        base = Entry(FOLDER, data["base"])
        contested = {*data.get("contested", ())} if op == "apply" else set()
        for before, take in reversed(takes):
            paths = dict(files_at(store, base, take.revision.data["contested"])).keys()
            old, new = (
                with_entries(store, base, dict(files_at(store, each.state.folder(_PATH), paths)))
                for each in (before, take)
            )
            base = merge(store, old, base, new, "sandbox")[0]
            contested |= paths
        return base, contested

    def _guess_base(self, files: Entry) -> Entry:
        """A base for a folder's first import that does not undo the agents' earlier work.

        A version that another clone once had counts as unchanged. Any other version counts as an
        edit of the file that was last imported or applied.
        """
        store = self._history.store
        revisions = (commit.revision for commit in self._history.commits())
        ids = (item.data["base"] for item in revisions if item.op in USER_FOLDER_OPS)
        bases = [Entry(FOLDER, id_) for id_ in islice(ids, _BASES_COMPARED)]
        entries = {}
        for path, entry in files_of(store, files) if bases else ():
            versions = [found for base in bases if (found := find(store, base, path))]
            if versions and not is_folder(versions[0]) and not repository_of(path):
                entries[path] = entry if entry in versions else versions[0]
        return with_entries(store, None, entries)


def rolled_back(history: History, id_: str) -> set[str]:
    """The paths of a folder's imported edits that a rollback has undone since its last `apply`."""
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
