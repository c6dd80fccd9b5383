"""The policy for conflicts, and where `keep-both` puts the sandbox's versions."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import get_args

from .errors import WorkspaceError
from .ignore import withheld
from .merge import Conflict, OnConflict
from .store import Entry, Store
from .trees import find

CONFLICT_ROOT = ".sandbank-conflicts"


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
