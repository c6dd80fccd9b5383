"""A part of the workspace copied into a place, and that place's edits merged back.

Each revision that a checkout makes records the base of its next merge. So another process can
take it over after a crash, and no edit is merged twice.
"""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Literal, get_args

from ..waiting import uninterrupted
from .copies import check_policy, copy_folders, to_keep, with_copies
from .errors import NotFound, WorkspaceError
from .forks import Merged, in_brief
from .history import Commit, History, Step, check_name
from .locks import Lock
from .merge import Conflict, OnConflict, merge
from .place import Place
from .state import Edit
from .store import FOLDER, Entry, Store
from .threads import in_thread
from .trees import diff, find, graft, parents

Consistency = Literal["branch-merge", "exclusive-lock", "none"]
RECORDING = ("materialize", "sync", "take", "apply")


@dataclass(frozen=True)
class Terms:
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


def recall(history: History, id_: str) -> tuple[Terms, Entry] | None:
    """The terms and the base that a checkout last recorded. It blocks."""
    for commit in history.commits():
        data = commit.revision.data
        if commit.revision.op in RECORDING and data["checkout"] == id_:
            return Terms(**data["terms"]), Entry(FOLDER, data["base"])
    return None


class Checkout:
    """Made by `Workspace.materialize`. Its `id` is all that `Workspace.reattach` needs."""

    def __init__(
        self, history: History, place: Place, terms: Terms, id_: str | None = None
    ) -> None:
        self.id = id_ or os.urandom(16).hex()
        self._history, self._place, self._terms = history, place, terms
        self._lock = None
        if terms.consistency == "exclusive-lock":
            self._lock = Lock(history.backend, f"/{terms.path}", terms.lock_ttl, self.id)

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
        base = await copy_out(history, history.head, self._terms.path, self._place)
        step = Step("materialize", self._record(base))
        await in_thread(lambda _: history.commit(lambda _: step))

    def _base(self) -> Entry:
        if not (found := recall(self._history, self.id)):
            raise NotFound("the revision that these files came from has been pruned")
        return found[1]

    def _record(self, base: Entry) -> dict[str, object]:
        return {"checkout": self.id, "terms": asdict(self._terms), "base": base.id}

    async def _sync(self, op: str) -> Merged:
        async with self._place.lock:
            base = await in_thread(lambda _: self._base())
            snapshot = await self._place.snapshot(self._history.store, [base])
            changed, conflicts = await in_thread(lambda _: self._merge(op, base, snapshot.tree))
        return Merged(tuple(sorted(changed)), tuple(conflicts), snapshot.left_out)

    def _merge(self, op: str, base: Entry, theirs: Entry) -> tuple[set[str], list[Conflict]]:
        store, terms = self._history.store, self._terms
        by_line = terms.consistency != "none"
        policy = terms.on_conflict if by_line else "sandbox"
        changed: set[str] = set()
        conflicts: list[Conflict] = []

        def plan(head: Commit) -> Step | None:
            nonlocal changed, conflicts
            ours = head.state.folder(terms.path)
            merged, conflicts = merge(store, base, ours, theirs, policy, by_line=by_line)
            if conflicts and policy == "fail":
                changed = set()
                return None
            changed = {change.path for change in diff(store, ours, merged)}
            if kept := to_keep(store, conflicts, theirs):
                folders = copy_folders(terms.conflict_root, terms.label)
                folder = next(item for item in folders if _is_free(store, merged, item))
                merged = graft(store, merged, {f"{folder}/{path}": kept[path] for path in kept})
                conflicts = with_copies(conflicts, kept, folder)
            counts = {"changed": len(in_brief(changed)), "conflicts": len(conflicts)}
            data = self._record(theirs) | counts
            edit = Edit(head.state.put(terms.path, merged))
            return Step(op, data, edit, f"after {terms.label}", holds=(base, theirs))

        self._history.commit(plan)
        return changed, conflicts


async def copy_out(
    history: History, commit: Callable[[], Commit], path: str, place: Place
) -> Entry:
    """Fill `place` with a folder of that commit, and return it."""

    def work(_: object) -> Entry:
        tree = commit().state.folder(path)
        history.backend.prefetch(tree)
        return tree

    tree = await in_thread(work)
    async with place.lock:
        await place.fill(history.store, tree)
    return tree


def _is_free(store: Store, tree: Entry, folder: str) -> bool:
    return all(
        not (found := find(store, tree, path)) or found.mode == FOLDER for path in parents(folder)
    )
