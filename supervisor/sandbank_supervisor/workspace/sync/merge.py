"""The three-way merge of stored trees: path by path here, and line by line in git.

`ours` is the workspace, or the parent; `theirs` is the sandbox. A renamed file is one deleted and
one added, so a rename on one side and an edit on the other is a conflict.
"""

import os
import re
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from ...errors import listed
from .. import limits
from ..errors import WorkspaceError
from ..store.git import Git, GitError
from ..store.objects import EXECUTABLE, FILE, FOLDER, Entry, Store
from ..store.trees import find, is_folder, join, parents, with_entries
from .commits import RepositoryMerge
from .ignore import withheld
from .repositories import SharedHistory, repository_of

CONFLICT_ROOT = ".sandbank-conflicts"

OnConflict = Literal["keep-both", "fail", "workspace", "sandbox"]
Kind = Literal[
    "content",  # Both changed the same lines.
    "binary",  # Both changed a file that is not text.
    "too-large",  # Both changed a text that is over the limit for merging.
    "add-add",  # Both made it, differently.
    "modify-delete",  # We changed what they deleted.
    "delete-modify",  # We deleted what they changed.
    "type",  # Both changed it, and it is a link or a folder on one side.
    "blocked",  # It kept changing, or could not be written.
    "reset",  # The sandbox undid our uncommitted edits. They stay, and its other changes merge.
    "repository",  # Their commits could not be merged with ours. The files around them were.
]


@dataclass(frozen=True)
class Conflict:
    path: str
    kind: Kind
    resolution: OnConflict | Literal["yours"]  # `yours`: an import kept the user's version.
    copy: str | None = None  # Where `keep-both` put the sandbox's version, if it has one.


def merge(
    store: Store,
    base: Entry,
    ours: Entry,
    theirs: Entry,
    on_conflict: OnConflict,
    *,
    label: str = "an agent",
    history: SharedHistory | None = None,
    by_line: bool = True,
    keeps_branches: bool = False,
) -> tuple[Entry, list[Conflict]]:
    """The merged tree, and the conflicts.

    Under `workspace` and `sandbox`, that side wins the lines that collide, and the other lines
    merge. Under the other policies, the merged tree has our version of each conflicting file.
    With `keeps_branches`, no nested repository of ours is switched to another branch.
    """
    conflicts = []
    repositories = RepositoryMerge(
        store,
        lambda base, ours, theirs: merge(store, base, ours, theirs, on_conflict)[0],
        label,
        history.objects if history else None,
        keeps_branches,
    )

    def visit(
        path: str, base: Entry | None, ours: Entry | None, theirs: Entry | None
    ) -> Entry | None:
        if theirs in (base, ours) or (path == ".git" and not (ours and theirs)):
            return ours
        if ours == base and not (is_folder(ours) and is_folder(theirs)):
            return theirs
        is_repository = path == repository_of(path)
        if is_repository and is_folder(ours) and is_folder(theirs):
            try:
                merge_repository = repositories.top if path == ".git" else repositories.nested
                return merge_repository(base, ours, theirs)
            except GitError:
                conflicts.append(Conflict(path, "repository", "workspace"))
                return ours
        if not is_repository and all(side.mode == FOLDER for side in (ours, theirs) if side):
            sides = [store.children(side) for side in (base, ours, theirs)]
            children = {
                name: entry
                for name in sorted({*sides[1], *sides[2]})
                if (entry := visit(join(path, name), *(side.get(name) for side in sides)))
            }
            deleted = is_folder(base) and not (ours and theirs)
            return None if deleted and not children else store.add_folder(children)
        result, kind = _merge_files(store, base, ours, theirs, on_conflict if by_line else None)
        if kind:
            conflicts.append(Conflict(path, kind, on_conflict))
        return result or (theirs if on_conflict == "sandbox" else ours)

    return visit("", base, ours, theirs) or store.add_folder({}), conflicts


def _merge_files(
    store: Store,
    base: Entry | None,
    ours: Entry | None,
    theirs: Entry | None,
    on_conflict: OnConflict | None,
) -> tuple[Entry | None, Kind | None]:
    """The merged file, a conflict, or both. Without a policy, texts are not merged by line."""
    if not ours:
        return None, "delete-modify"
    if not theirs:
        return None, "modify-delete"
    if not {ours.mode, theirs.mode} <= {FILE, EXECUTABLE}:
        return None, "type"
    if not base or base.mode not in (FILE, EXECUTABLE):
        return None, "add-add"
    mode = theirs.mode if ours.mode == base.mode else ours.mode
    if theirs.id in (base.id, ours.id):
        return Entry(mode, ours.id), None
    if ours.id == base.id:
        return Entry(mode, theirs.id), None
    if not on_conflict:
        return None, "content"
    text, kind = _merge_texts(store, (ours.id, base.id, theirs.id), on_conflict)
    return None if text is None else Entry(mode, store.add(text)), kind


def _merge_texts(
    store: Store, ids: Sequence[str], on_conflict: OnConflict
) -> tuple[bytes | None, Kind | None]:
    with tempfile.TemporaryDirectory(prefix="tmp_merge_", dir=store.path) as scratch:
        files = [Path(scratch, id_) for id_ in ids]
        for file in files:
            text = bytearray()
            for piece in store.read(file.name):
                text += piece
                if b"\0" in piece:
                    return None, "binary"
                if len(text) > limits.MAX_MERGE_BYTES:
                    return None, "too-large"
            if text.count(b"\n") > limits.MAX_MERGE_LINES:
                return None, "too-large"
            file.write_bytes(text)
        git = Git.isolated(store.path)
        try:
            answer = git.run("merge-file", "--stdout", *files)
        except GitError:
            return None, "too-large"
        if not 0 <= answer.returncode < 128:  # Otherwise it is the number of conflicts.
            raise WorkspaceError(f"git merge-file failed: {answer.stderr.decode(errors='replace')}")
        if not answer.returncode:
            return answer.stdout, None
        winner = {"workspace": "--ours", "sandbox": "--theirs"}.get(on_conflict)
        return git("merge-file", "--stdout", winner, *files) if winner else None, "content"


def check_policy(on_conflict: str, conflict_root: str) -> None:
    if on_conflict not in get_args(OnConflict):
        raise WorkspaceError(
            f"on_conflict cannot be {on_conflict!r}. Use one of {listed(get_args(OnConflict))}"
        )
    if any(name in ("", ".", "..") or withheld(name) for name in conflict_root.split("/")):
        raise WorkspaceError(
            f"conflict_root must be a plain relative path, and not {conflict_root!r}"
        )


def to_keep(store: Store, conflicts: Sequence[Conflict], theirs: Entry) -> dict[str, Entry]:
    """Their version of each file whose conflict keeps both versions."""
    return {
        item.path: entry
        for item in conflicts
        if item.resolution == "keep-both" and (entry := find(store, theirs, item.path))
    }


def copy_folders(root: str, label: str) -> tuple[str, str]:
    """A new folder for the copies, and another for when a file is in the way of `root`."""
    name = re.sub(r"[^\w-]", "_", label, flags=re.ASCII)[:64] + "-" + os.urandom(4).hex()
    return f"{root}/{name}", f"{CONFLICT_ROOT}-{name}"


def add_copies(
    store: Store, tree: Entry, theirs: Entry, conflicts: Sequence[Conflict], root: str, label: str
) -> tuple[Entry, list[Conflict]]:
    """`tree` with their version of each `keep-both` conflict, and the conflicts with `copy` set."""
    if not (kept := to_keep(store, conflicts, theirs)):
        return tree, list(conflicts)
    folder = next(
        folder
        for folder in copy_folders(root, label)
        if all(is_folder(find(store, tree, path) or tree) for path in parents(folder))
    )
    copies = {f"{folder}/{path}": entry for path, entry in kept.items()}
    return with_entries(store, tree, copies), with_copies(conflicts, kept, folder)


def with_copies(
    conflicts: Sequence[Conflict], kept: Collection[str], folder: str
) -> list[Conflict]:
    return [
        replace(item, copy=f"{folder}/{item.path}") if item.path in kept else item
        for item in conflicts
    ]
