"""A host folder that stands for a remote sandbox's folder while one is connected."""

import contextlib
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from . import far_answers, limits, write
from .errors import WorkspaceError
from .folder import Folder
from .place import LeftOut, Snapshot
from .store import Entry, Store
from .threads import in_thread
from .trees import Change, diff, graft

FarSide = Callable[[Sequence[str], IO[bytes] | None, Callable[[bytes], object]], Awaitable[None]]
"""Runs `far_side` in the sandbox's folder: its arguments, its input, and where its output goes."""


class Mirror(Folder):
    """Without a sandbox, a plain `Folder`. With one, the sandbox's files are the truth.

    They come back through a store and `write.apply`, so no path or link leads outside the folder.
    """

    _far: "_Far | None" = None
    _left_there: Sequence[LeftOut] = ()
    """What the last pull did not bring back."""

    async def connect(self, far_side: FarSide, scratch: Path) -> None:
        """Send the files to an empty sandbox. The folder `scratch` lasts till `disconnect`."""
        async with self.lock:
            far = _Far(far_side, Store(scratch / "store"), self.path)
            await far.fill()
            self._far = far

    async def recover(self, far_side: FarSide, scratch: Path) -> None:
        """Bring back the files of a sandbox that was still connected when its process died."""
        async with self.lock:
            far = _Far(far_side, Store(scratch / "store"), self.path)
            await far.note(await far.survey(), [])
            await self._pull(far)

    async def refresh(self) -> None:
        async with self.lock:
            await self._pull(self._far)

    async def disconnect(self) -> None:
        """Bring the files back for the last time."""
        async with self.lock:
            far, self._far = self._far, None
            await self._pull(far)

    async def snapshot(self, store: Store, tracked: Sequence[Entry] = ()) -> Snapshot:
        await self._pull(self._far)
        here = await super().snapshot(store, tracked)
        by_path = {item.path: item for item in (*here.left_out, *self._left_there)}
        return Snapshot(here.tree, tuple(by_path[path] for path in sorted(by_path)))

    async def apply(self, store: Store, changes: Sequence[Change]) -> list[Change]:
        if not self._far:
            return await super().apply(store, changes)
        refused = await self._far.push(store, changes)
        # Written here too, so that they need not travel back, and outlive the sandbox.
        done = [change for change in changes if change.path not in refused]
        await self._far.note(done, await super().apply(store, done))
        return [change for change in changes if change.path in refused]

    async def _pull(self, far: "_Far | None") -> None:
        if far:
            self._left_there = await far.pull()


class _Far:
    def __init__(self, far_side: FarSide, store: Store, path: Path) -> None:
        self._far_side, self._store, self._path = far_side, store, path
        self._known: dict[str, Entry] = {}
        """What the host folder holds, by path."""
        self._tracked: set[str] = set()

    async def survey(self) -> list[Change]:
        """The changes that make the host folder out of nothing."""
        await in_thread(lambda _: self._store.prepare())
        everything = await in_thread(lambda _: set(_paths(self._path)))
        tree = (await Folder(self._path, tracked=everything).snapshot(self._store)).tree
        return await in_thread(lambda _: list(diff(self._store, None, tree)))

    async def fill(self) -> None:
        changes = await self.survey()
        if refused := await self.push(self._store, changes):
            raise WorkspaceError(f"the sandbox did not take the file {min(refused)!r}")
        await self.note(changes, [])

    async def push(self, store: Store, changes: Sequence[Change]) -> set[str]:
        if not changes:
            return set()
        with self._file() as question, self._file() as answer:
            await in_thread(lambda _: far_answers.write_changes(question, store, changes))
            await self._ask(["apply"], question, answer)
            return await in_thread(lambda _: far_answers.read_refusals(answer))

    async def note(self, made: Sequence[Change], missed: Sequence[Change]) -> None:
        """The sandbox has all of `made`, and the host folder all but `missed`."""
        self._tracked.update(change.path for change in made)
        empty = await in_thread(lambda _: self._store.add_folder({}))
        skipped = set(missed)
        for path, _, new in (change for change in made if change not in skipped):
            if new:
                self._known[path] = empty if new.mode == empty.mode else new
            else:
                self._known.pop(path, None)

    async def pull(self) -> list[LeftOut]:
        store, known = self._store, self._known
        with self._file() as listing, self._file() as question, self._file() as answer:
            await self._ask(["list", str(limits.MAX_IGNORE_BYTES)], None, listing)
            entries, files, left_out = await in_thread(
                lambda _: far_answers.read_listing(listing, store, known, self._tracked)
            )
            if files:
                await in_thread(lambda _: far_answers.write_wishes(question, files, known))
                await self._ask(["fetch"], question, answer)
                fetched, unfit = await in_thread(
                    lambda _: far_answers.read_files(answer, store, files)
                )
                entries, left_out = entries | fetched, left_out + unfit

        def settle(_: object) -> None:
            changes = list(diff(store, graft(store, None, known), graft(store, None, entries)))
            refused = write.apply(store, self._path, changes)
            self._known = entries
            for path, old, _ in refused:  # The next pull tries them again.
                self._known.pop(path, None)
                self._known.update({path: known[path]} if old else {})

        await in_thread(settle)
        return left_out

    async def _ask(
        self, arguments: Sequence[str], question: IO[bytes] | None, answer: IO[bytes]
    ) -> None:
        def keep(piece: bytes) -> None:
            limits.check_total(far_answers.WHERE, 0, answer.tell())
            answer.write(piece)

        if question:
            question.seek(0)
        await self._far_side(arguments, question, keep)

    def _file(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        return tempfile.TemporaryFile(dir=self._store.path.parent)


def _paths(root: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        for name in (*folders, *files):
            yield os.path.relpath(os.path.join(folder, name), root)
