"""A folder on this host, in which an agent may be running."""

import asyncio
import os
import threading
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from . import write
from .beneath import open_folder
from .errors import WorkspaceError
from .place import Snapshot
from .scan import Known, Scan, is_settled
from .store import Entry, Store
from .threads import in_thread
from .trees import Change


class Folder:
    """A `Place`. Keep one for each folder: it remembers which files it need not read again.

    No `.gitignore` hides the relative paths in `tracked`, nor what was last written or read here.
    With `only_tracked`, all else counts as ignored.
    """

    def __init__(
        self, path: Path, *, tracked: Collection[str] = (), only_tracked: bool = False
    ) -> None:
        self.path = path
        self.lock = asyncio.Lock()
        self._tracked, self._only_tracked = tracked, only_tracked
        self._store: Store | None = None
        self._known: Known = {}
        self._last: tuple[Entry, ...] = ()

    async def fill(self, store: Store, tree: Entry) -> None:
        def work(stop: threading.Event) -> Known:
            self.path.mkdir(parents=True, exist_ok=True)
            with open_folder(self.path) as folder:
                if os.listdir(folder):
                    raise WorkspaceError(f"{self.path} is not empty: copy into a new folder")
                known = write.fill(store, tree, folder, "", stop)
            now = time.time_ns()
            return {
                prefix: {name: seen for name, seen in files.items() if is_settled(seen[0], now)}
                for prefix, files in known.items()
            }

        self._store, self._known, self._last = store, await in_thread(work), (tree,)

    async def snapshot(self, store: Store, tracked: Sequence[Entry] = ()) -> Snapshot:
        known, last = (self._known, self._last) if store is self._store else ({}, ())
        trees = [*tracked, *last] if tracked else [None, *last]

        def work(stop: threading.Event) -> tuple[Snapshot, Known]:
            scan = Scan(store, self.path, self._tracked, known, stop, self._only_tracked)
            return scan.run(list(dict.fromkeys(trees))), scan.learnt

        snapshot, self._known = await in_thread(work)
        self._store, self._last = store, (snapshot.tree,)
        return snapshot

    async def apply(self, store: Store, changes: Sequence[Change]) -> list[Change]:
        return await in_thread(lambda _: write.apply(store, self.path, changes))
