"""What a snapshot of a folder is, and the interface through which folders are merged."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from ..store.objects import Entry, Store
from ..store.trees import Change

Reason = Literal[
    "ignored", "secret", "repository", "special", "unreadable", "too-large", "too-deep"
]


@dataclass(frozen=True)
class LeftOut:
    """A file, or a folder with all in it, that did not travel."""

    path: str
    reason: Reason


@dataclass(frozen=True)
class Snapshot:
    tree: Entry
    left_out: tuple[LeftOut, ...]


class FileTree(Protocol):
    @property
    def lock(self) -> asyncio.Lock:
        """Held around each use, so that nobody copies half a merge. The agent does not heed it."""

    async def fill(self, store: Store, tree: Entry) -> None:
        """Write `tree` into this place, which is empty and in which nothing runs yet."""

    async def snapshot(self, store: Store, tracked: Sequence[Entry] = ()) -> Snapshot:
        """Store the files as they are now.

        No `.gitignore` hides a path that one of the `tracked` trees has. What cannot be read stays
        as the first of them has it. So being left out never looks like being deleted.
        """

    async def apply(self, store: Store, changes: Sequence[Change]) -> list[Change]:
        """Make each change whose path still holds its `old`, and return the others.

        A folder that still has something in it is not removed, and that counts as done.
        """
