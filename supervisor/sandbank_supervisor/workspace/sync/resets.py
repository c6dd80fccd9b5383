"""Keeping the uncommitted edits that `git stash`, `reset` or `checkout` has undone in a sandbox.

A sandbox is given files with somebody else's uncommitted edits. If git puts such a file back, the
agent goes on from the committed version. That version is then the true base of the merge, and
with it the ordinary three-way merge keeps both the uncommitted edits and the agent's own.
"""

import math
from collections import Counter

from .. import limits
from ..store.git import GitError
from ..store.objects import Entry, Store
from ..store.trees import changed_files, files_at, find, is_under
from .commits import EMPTY_TREE, open_commits, read_refs
from .repositories import RESETS, SharedHistory, repository_of


def find_resets(
    store: Store, given: Entry, now: Entry, history: SharedHistory | None
) -> dict[str, Entry | None]:
    """The files of a sandbox that git has put back, in the time between two of its snapshots.

    Each is returned with the version that git put back, or with None if git removed it.

    The hooks tell only that git has overwritten some files, and the agent may since have popped
    its stash. So a file counts if it is now closer to git's version than to the one it was given.
    """
    if not history or find(store, now, RESETS) in (None, find(store, given, RESETS)):
        return {}
    changed = {
        at: new for at, new in changed_files(store, given, now).items() if not repository_of(at)
    }
    repository = store.children(given).get(".git")
    try:
        with open_commits(store, repository, history.objects) as commits:
            committed = commits.changes(
                EMPTY_TREE, read_refs(store, repository).commit or EMPTY_TREE
            )[1]
            index = store.children(repository).get("index")
            staged = commits.staged(index) if index else committed
            trees = [
                commits.to_store({path: files.get(path) for path in changed})
                for files in (staged, committed)
            ]
    except GitError:
        return {}  # Git in the sandbox could not have read these versions either.
    versions = [dict(files_at(store, tree, changed)) for tree in (given, *trees)]
    resets = {}
    for path, entry in changed.items():
        choices = [*dict.fromkeys(files.get(path) for files in versions)]
        closest = min(choices, key=lambda choice: _distance(store, choice, entry))
        if closest != choices[0]:
            resets[path] = closest
    return {path: entry for path, entry in resets.items() if not is_under(path, resets)}


def _distance(store: Store, one: Entry | None, other: Entry | None) -> float:
    """0 for the same file. For two texts, it grows with each line that only one of them has."""
    if one == other:
        return 0
    if (
        not (one and other)
        or max(store.size(one.id), store.size(other.id)) > limits.MAX_MERGE_BYTES
    ):
        return math.inf
    first, second = (Counter(store.content(file.id).splitlines()) for file in (one, other))
    return 1 + (first - second).total() + (second - first).total()
