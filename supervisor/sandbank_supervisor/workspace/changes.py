"""What differs between two states of a workspace, and following it as it changes."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Literal

from .history import Commit, History
from .locks import POLL
from .state import State
from .store import FOLDER, Entry
from .threads import in_thread
from .trees import diff


@dataclass(frozen=True)
class Diff:
    """The paths of files, links and empty folders. A folder's ends in a slash."""

    added: tuple[str, ...]
    modified: tuple[str, ...]
    removed: tuple[str, ...]


@dataclass(frozen=True)
class FileEvent:
    path: str
    kind: Literal["added", "modified", "removed"]
    revision: int


def compare(old: State, new: State, path: str = "") -> Diff:
    store = old.store
    added, modified, removed = [], [], []

    def named(path: str, entry: Entry) -> list[str]:
        if store.children(entry):
            return []
        return [f"/{path}/" if entry.mode == FOLDER else f"/{path}"]

    for at, before, after in diff(store, old.find(path), new.find(path), path):
        if before and after:
            modified.append(f"/{at}")
        elif before:
            removed += named(at, before)
        elif after:
            added += named(at, after)
    return Diff(tuple(sorted(added)), tuple(sorted(modified)), tuple(sorted(removed)))


async def follow(history: History, seen: Commit, path: str) -> AsyncGenerator[FileEvent]:
    """Every change after `seen`, in order. They are read from the history, so none is missed."""

    def news(_: object) -> list[FileEvent]:
        nonlocal seen
        commits = [*takewhile(lambda item: item.revision.id > seen.revision.id, history.commits())]
        events = []
        for old, new in pairwise([seen, *reversed(commits)]):
            found, id_ = compare(old.state, new.state, path), new.revision.id
            events += [FileEvent(at, "removed", id_) for at in found.removed]
            events += [FileEvent(at, "added", id_) for at in found.added]
            events += [FileEvent(at, "modified", id_) for at in found.modified]
            seen = new
        return events

    while True:
        for event in await in_thread(news):
            yield event
        await asyncio.sleep(POLL)
