"""A workspace in a bare git repository on this machine, with its history on the branch `main`."""

import fcntl
import os
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sandbank_relay.home import flush

from ..errors import Unsupported
from ..store.objects import Entry, Store
from . import HEAD, Capability

_FLUSHERS = 16  # A file system's journal serves flushes that wait together with one write.


class Embedded:
    capabilities: frozenset[Capability] = frozenset()

    def __init__(self, path: Path) -> None:
        self.store = Store(path)
        self._path = path = self.store.path
        self._head, self._cells = path / "refs/heads/main", path / "cells"
        self.store.prepare()
        for folder in (self._head.parent, self._cells):
            folder.mkdir(exist_ok=True)
        for made in (
            *(path / name for name in ("config", "HEAD", "refs")),
            path,
            *path.parents[:2],
        ):
            flush(made)

    def keep(self, ids: Collection[str]) -> None:
        files = [self.store.file(id_) for id_ in ids]
        paths = [*files, *set(map(os.path.dirname, files)), str(self._path / "objects")]
        shares = [paths[n::_FLUSHERS] for n in range(min(_FLUSHERS, len(paths)))]
        with ThreadPoolExecutor(_FLUSHERS) as pool:
            list(pool.map(lambda share: flush(*share), shares))

    def prefetch(self, tree: Entry) -> None:
        """There is nothing to fetch, because every object is on this machine."""

    def get(self, cell: str) -> str | None:
        try:
            return self._file(cell).read_text().strip()
        except FileNotFoundError:
            return self._packed_head() if cell == HEAD else None

    def swap(self, cell: str, old: str | None, new: str | None) -> bool:
        # Unlike git's own lock files, this lock is released when its holder dies.
        with open(self._path / "swap.lock", "w") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)
            if self.get(cell) != old:
                return False
            file, draft = self._file(cell), self._path / "swap.new"
            if new is None:
                file.unlink(missing_ok=True)
            else:
                draft.write_text(new + "\n")
                flush(draft)
                draft.rename(file)
            flush(file.parent)
            return True

    def cut(self, old: str, new: str, needed: Collection[str]) -> bool:
        return self.swap(HEAD, old, new)

    def now(self) -> float:
        return time.time()

    def sql(self, statement: str, parameters: Sequence[Any], limit: int) -> list[dict[str, Any]]:
        raise Unsupported("SQL needs a workspace in PostgreSQL. Open the workspace with a `url`")

    def invoke(self, function: str, argument: Any) -> Any:
        raise Unsupported(
            "`invoke` needs a workspace in PostgreSQL. Open the workspace with a `url`"
        )

    def close(self) -> None:
        """Nothing stays open."""

    def _file(self, cell: str) -> Path:
        return self._head if cell == HEAD else self._cells / cell

    def _packed_head(self) -> str | None:
        """Read the branch from `packed-refs`, where it is if somebody has run `git gc` here."""
        try:
            lines = (self._path / "packed-refs").read_text().splitlines()
        except FileNotFoundError:
            return None
        return next((line[:64] for line in lines if line[64:] == " refs/heads/main"), None)
