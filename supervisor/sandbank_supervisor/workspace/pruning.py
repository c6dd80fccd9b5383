"""Deleting old revisions, and the file contents that only those revisions had."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from .checkout import CHECKOUT_OPS, USER_FOLDER_OPS, rolled_back
from .errors import WriteConflict
from .history import Commit, History, NewRevision, Ref
from .store.objects import FOLDER, Entry, Store


@dataclass(frozen=True)
class Pruned:
    revisions: int
    """How many revisions were deleted."""
    first: int
    """The id from which on all revisions are kept."""


def prune(history: History, before: Ref, sparing: Collection[str]) -> Pruned:
    """Delete the revisions before `before` and before every checkpoint in `sparing`. This blocks.

    The last `take` or `apply` of each folder is kept, because its next merge starts from there.
    """
    store, backend = history.store, history.backend
    with store.exclusive():
        commits = [*history.commits()]
        first = min(
            [history.resolve(before).revision.id]
            + [each.revision.id for each in commits if each.revision.label in sparing]
        )
        folders = {
            each.revision.data["checkout"]: each.revision.id
            for each in reversed(commits)
            if each.revision.op in USER_FOLDER_OPS
        }
        # A later take that contested a file is kept too, with the revision before it.
        older = {1, *folders.values()} | {
            each.revision.id - back
            for each in commits
            for back in (0, 1)
            if each.revision.op == "take"
            and each.revision.data.get("contested")
            and each.revision.id > min(folders.values())
        }
        kept = [each for each in commits if each.revision.id >= first or each.revision.id in older]
        undone = {folder: sorted(rolled_back(history, folder)) for folder in folders}
        # With a new revision, a writer on another machine starts again, and uploads what it needs.
        chain = history.rewrite(
            kept[::-1], NewRevision("prune", {"before": first, "undone": undone})
        )
        needed = {each.id for each in chain} | _objects(store, chain)
        backend.keep([each.id for each in chain])
        if not backend.cut(commits[0].id, chain[-1].id, needed):
            raise WriteConflict("the workspace changed meanwhile, so nothing was pruned. Try again")
        store.keep_only(needed)
    return Pruned(len(commits) - len(kept), first)


def _objects(store: Store, commits: Sequence[Commit]) -> set[str]:
    found: set[str] = set()
    waiting = [tree for commit in commits for tree in _trees(commit)]
    while waiting:
        if (entry := waiting.pop()).id not in found:
            found.add(entry.id)
            waiting += store.children(entry).values()
    return found


def _trees(commit: Commit) -> Iterator[Entry]:
    yield from (commit.state.tree, commit.state.index)
    if commit.revision.op in CHECKOUT_OPS:
        yield Entry(FOLDER, commit.revision.data["base"])
