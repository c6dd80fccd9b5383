"""The three-way merge of stored trees: path by path here, and line by line in git.

`ours` is the workspace, or the parent; `theirs` is the sandbox. A renamed file is one deleted and
one added, so a rename on one side and an edit on the other is a conflict.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from .. import limits
from ..errors import WorkspaceError
from ..store import git
from ..store.objects import EXECUTABLE, FILE, FOLDER, Entry, Store
from ..store.trees import find, is_folder, join, with_entries
from .ignore import withheld
from .repositories import repository_of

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
]


@dataclass(frozen=True)
class Conflict:
    path: str
    kind: Kind
    resolution: OnConflict
    copy: str | None = None  # Where `keep-both` put the sandbox's version, if it has one.


def merge(
    store: Store,
    base: Entry,
    ours: Entry,
    theirs: Entry,
    on_conflict: OnConflict,
    *,
    by_line: bool = True,
) -> tuple[Entry, list[Conflict]]:
    """The merged tree, which has our side of each conflict unless `on_conflict` is `sandbox`."""
    conflicts = []

    def visit(
        path: str, base: Entry | None, ours: Entry | None, theirs: Entry | None
    ) -> Entry | None:
        if theirs in (base, ours):
            return ours
        if ours == base:
            return theirs
        is_repository = path == repository_of(path)
        if is_repository and ours and theirs:  # Each side may need what the other has pruned.
            base = with_entries(store, base, {"objects": None})
        is_half_gone = is_repository and not (ours and theirs)
        if not is_half_gone and all(side.mode == FOLDER for side in (ours, theirs) if side):
            sides = [store.children(side) for side in (base, ours, theirs)]
            children = {
                name: entry
                for name in sorted({*sides[1], *sides[2]})
                if (entry := visit(join(path, name), *(side.get(name) for side in sides)))
            }
            deleted = is_folder(base) and not (ours and theirs)
            return None if deleted and not children else store.add_folder(children)
        result = _merge_files(store, base, ours, theirs, by_line)
        if isinstance(result, Entry):
            return result
        conflicts.append(Conflict(path, result, on_conflict))
        return theirs if on_conflict == "sandbox" else ours

    return visit("", base, ours, theirs) or store.add_folder({}), conflicts


def _merge_files(
    store: Store, base: Entry | None, ours: Entry | None, theirs: Entry | None, by_line: bool
) -> Entry | Kind:
    if not ours:
        return "delete-modify"
    if not theirs:
        return "modify-delete"
    if not {ours.mode, theirs.mode} <= {FILE, EXECUTABLE}:
        return "type"
    if not base or base.mode not in (FILE, EXECUTABLE):
        return "add-add"
    mode = theirs.mode if ours.mode == base.mode else ours.mode
    if theirs.id in (base.id, ours.id):
        return Entry(mode, ours.id)
    if ours.id == base.id:
        return Entry(mode, theirs.id)
    text = _merge_texts(store, ours.id, base.id, theirs.id) if by_line else "content"
    return Entry(mode, store.add(text)) if isinstance(text, bytes) else text


def _merge_texts(store: Store, *ids: str) -> bytes | Kind:
    with tempfile.TemporaryDirectory(prefix="tmp_merge_", dir=store.path) as scratch:
        files = [Path(scratch, id_) for id_ in ids]
        for file in files:
            text = bytearray()
            for piece in store.read(file.name):
                text += piece
                if b"\0" in piece:
                    return "binary"
                if len(text) > limits.MAX_MERGE_BYTES:
                    return "too-large"
            if text.count(b"\n") > limits.MAX_MERGE_LINES:
                return "too-large"
            file.write_bytes(text)
        try:
            answer = git.run(store.path, "merge-file", "--stdout", *files)
        except subprocess.TimeoutExpired:
            return "too-large"
    if not 0 <= answer.returncode < 128:  # Otherwise it is the number of conflicts.
        raise WorkspaceError(f"git merge-file failed: {answer.stderr.decode(errors='replace')}")
    return "content" if answer.returncode else answer.stdout


def check_policy(on_conflict: str, conflict_root: str) -> None:
    if on_conflict not in get_args(OnConflict):
        raise WorkspaceError(f"on_conflict is {on_conflict!r}: use one of {get_args(OnConflict)}")
    if any(name in ("", ".", "..") or withheld(name) for name in conflict_root.split("/")):
        raise WorkspaceError(f"conflict_root is {conflict_root!r}: use a plain relative path")


def to_keep(store: Store, conflicts: Sequence[Conflict], theirs: Entry) -> dict[str, Entry]:
    return {
        item.path: entry
        for item in conflicts
        if item.resolution == "keep-both" and (entry := find(store, theirs, item.path))
    }


def copy_folders(root: str, label: str) -> tuple[str, str]:
    """A new folder for the copies, and another for when a file is in the way of `root`."""
    name = re.sub(r"[^\w-]", "_", label, flags=re.ASCII)[:64] + "-" + os.urandom(4).hex()
    return f"{root}/{name}", f"{CONFLICT_ROOT}-{name}"


def with_copies(
    conflicts: Sequence[Conflict], kept: Collection[str], folder: str
) -> list[Conflict]:
    return [
        replace(item, copy=f"{folder}/{item.path}") if item.path in kept else item
        for item in conflicts
    ]
