"""Keeping the uncommitted edits that a sandbox's `git stash`, `reset`, `checkout` or `clean` undid.

A sandbox is given files with somebody else's uncommitted edits. If git puts such a file back, the
agent goes on from the committed version. That version is then the true base of the merge, and
with it the ordinary three-way merge keeps both the uncommitted edits and the agent's own.
"""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from .. import limits
from ..store.git import GitError
from ..store.objects import Entry, Store
from ..store.trees import (
    changed_files,
    files_at,
    find,
    is_folder,
    is_under,
    join,
    parents,
    with_entries,
)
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

    def has_grown(notes: str) -> bool:
        return find(store, now, notes) not in (None, find(store, given, notes))

    if history and not has_grown(RESETS):
        return {}
    by_repository = defaultdict[str, list[str]](list)
    for path in changed_files(store, given, now):
        if not repository_of(path):
            nested = (at for at in parents(path) if is_folder(find(store, given, f"{at}/.git")))
            by_repository[max(nested, default="")].append(path)
    resets = {}
    for folder, paths in by_repository.items():
        if not (history or has_grown(join(folder, RESETS))):
            continue
        versions = [dict(files_at(store, given, paths))]
        with contextlib.suppress(GitError):  # Git in the sandbox could not read them either.
            versions += _versions_in_git(store, given, folder, paths, history)
        found = dict(files_at(store, now, paths))
        for path in paths:
            choices = dict.fromkeys(files.get(path) for files in versions)
            closest = min(choices, key=lambda choice: _distance(store, choice, found.get(path)))
            if closest != versions[0].get(path):
                resets[path] = closest
    return {path: entry for path, entry in resets.items() if not is_under(path, resets)}


def without_notes(store: Store, given: Entry, now: Entry) -> Entry:
    """`now` without what the hooks have noted in nested repositories, which may be the user's."""
    notes = (path for path in changed_files(store, given, now) if path.endswith(f"/{RESETS}"))
    return with_entries(store, now, {path: find(store, given, path) for path in notes})


def _versions_in_git(
    store: Store, tree: Entry, folder: str, paths: Collection[str], history: SharedHistory | None
) -> Iterator[dict[str, Entry]]:
    """These files as the repository in `folder` has them staged, and then as it has committed."""
    repository, prefix = find(store, tree, join(folder, ".git")), folder and f"{folder}/"
    index, commit = store.children(repository).get("index"), read_refs(store, repository).commit
    with open_commits(store, repository, history.objects if history else None) as commits:
        committed = commits.changes(EMPTY_TREE, commit or EMPTY_TREE)[1]
        for files in (commits.staged(index) if index else committed, committed):
            stored = commits.to_store(
                {path: files.get(path.removeprefix(prefix)) for path in paths}
            )
            yield dict(files_at(store, stored, paths))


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
