"""What a snapshot of a folder is, and the interface through which folders are merged."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from ..store.objects import Entry, Store
from ..store.trees import is_under, with_entries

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
    resets: Mapping[str, Entry | None] = field(default_factory=dict)
    """The files whose uncommitted edits git has undone, each with the version that git put back."""

    def true_base(self, store: Store, base: Entry) -> Entry:
        """The files on which this snapshot builds, if the last merge took `base`. This blocks."""
        return with_entries(store, base, self.resets) if self.resets else base


def outermost(left_out: Sequence[LeftOut]) -> tuple[LeftOut, ...]:
    """Drop each path that lies in a folder which is itself left out."""
    paths = {item.path for item in left_out}
    return tuple(item for item in left_out if not is_under(item.path, paths))


class FileTree(Protocol):
    """A folder as a workspace sees it: something to fill, and to read back."""

    @property
    def lock(self) -> asyncio.Lock:
        """Held around each use, so that nobody copies half a merge. Agents do not take it."""

    async def fill(self, store: Store, tree: Entry) -> None:
        """Write `tree` into the folder, which is empty and in which nothing runs yet."""

    async def snapshot(self, store: Store, tracked: Sequence[Entry] = ()) -> Snapshot:
        """Store the files as they are now.

        No ignore rule hides a path that one of the `tracked` trees has. What cannot be read stays
        as the first of them has it, so that being left out never looks like being deleted.
        """
