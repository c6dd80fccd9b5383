"""An agent's working folder: where its files come from, and where its edits go."""

import asyncio
import contextlib
import logging
import math
import os
import shutil
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sandbank_agent.wire import dumps

from ..errors import SupervisorError
from ..log import Log
from ..runs import LiveRun
from ..specs.session import WorkspaceSpec
from ..state import FolderState, StateFile
from ..workspace import Checkout, Folder, Merged, Workspace, WorkspaceError, open_workspace
from ..workspace.store.objects import FOLDER, Entry, Store
from ..workspace.sync.forks import Fork, fork
from ..workspace.sync.mirror import Mirror
from ..workspace.sync.private_copy import InPlace, private_copy, project_folder

RECORD_FORMAT = 1

logger = logging.getLogger("sandbank.supervisor")


class WorkingFolder:
    """A folder that starts empty, and whose edits stay in it. The subclasses do more."""

    fills_at_once = False
    """Whether it is filled as soon as the agent is registered, while its sandbox starts."""
    may_queue = False
    """Whether filling it may have to wait until another agent has ended."""
    merged: Merged | None = None
    """What closing it has merged into a parent's files."""

    def __init__(self, file: StateFile, log: Log, path: Path | None = None) -> None:
        self.files = Mirror(path or file.directory / "files")
        self._file, self._log = file, log

    @property
    def state(self) -> FolderState:
        return self._file.state.folder

    async def fill(self, about: dict[str, Any]) -> None:
        """Put the files in, unless an earlier supervisor has. `about` describes the agent."""
        if not (self.state.has_files or self.fills_at_once):
            await self._set_aside_half_a_copy()
        self.files.path.mkdir(parents=True, exist_ok=True)
        await self._fill(about)
        await self._file.save(folder=replace(self.state, has_files=True))

    async def sync(self) -> None:
        """Pass on the edits so far, between two attempts. A failure is noted, and not raised."""

    async def close(self, about: dict[str, Any] | None) -> None:
        """Pass on the last edits, once nothing writes to the folder any more."""

    async def hold_back(self) -> None:
        """The agent has not passed its check. If it is a Task, its edits stay where they are."""

    async def _fill(self, about: dict[str, Any]) -> None:
        """Copy the files into the folder, which exists."""

    async def _set_aside_half_a_copy(self) -> None:
        """It is kept under another name, because it may hold work after all."""
        own = self._file.directory / "files"
        if self.state.checkout:
            await self._update(checkout=None)
        if own.exists() and any(own.iterdir()):
            kept = own.rename(own.with_name(f"files-{os.urandom(4).hex()}"))
            self._log.note(note := f"its files are made anew; what it had is now in {kept}")
            logger.warning("Agent %r: %s", self._file.state.name, note)

    async def _update(self, **changes: Any) -> None:
        await self._file.save_progress(folder=replace(self.state, **changes))

    async def _note_failure(self, verb: str, error: Exception) -> None:
        problem = f"its files were not {verb}, and stay in {self.files.path}: {error}"
        self._log.note(problem)
        await self._update(merge_error=problem)


class CopiedFolder(WorkingFolder):
    """A private copy of a folder of the user's."""

    def __init__(self, file: StateFile, log: Log, source: Path, home: Path) -> None:
        super().__init__(file, log)
        self._source, self._home = source, home

    async def _fill(self, about: dict[str, Any]) -> None:
        if not self.state.has_files:
            copied = await private_copy(self._source, self.files.path, data_folder=self._home)
            self.files = Mirror(self.files.path, tracked=copied)


class ForkedFolder(WorkingFolder):
    """A Task's copy of its parent's files, which is merged into them at the end."""

    fills_at_once = True

    def __init__(self, file: StateFile, log: Log, origin: Folder, store: Store) -> None:
        super().__init__(file, log)
        self._origin, self._store = origin, store
        self._fork: Fork | None = None
        if self.state.fork:
            self._fork = Fork(store, origin, self.files, Entry(FOLDER, self.state.fork[1]))

    async def _fill(self, about: dict[str, Any]) -> None:
        self._fork = await fork(self._store, self._origin, self.files)
        await self._update(fork=(str(self._origin.path), self._fork.base.id))

    async def hold_back(self) -> None:
        if self._fork:
            self._fork = None
            await self._update(fork=None, is_held_back=True)

    async def close(self, about: dict[str, Any] | None) -> None:
        if not self._fork:
            return
        try:
            self.merged = await self._fork.merge(label=self._file.state.name)
        except (WorkspaceError, OSError) as error:
            await self._note_failure("merged", error)
        await self._update(fork=None)


@dataclass(frozen=True)
class RunWorkspace:
    """The workspace of one run, and the checkpoint at which the run began."""

    spec: WorkspaceSpec
    workspace: Workspace
    run_id: str
    taken: Merged | None
    checkpoint: int


class WorkspaceFolder(WorkingFolder):
    """A checkout of the run's workspace, which also keeps a record of the agent."""

    def __init__(self, file: StateFile, log: Log, shared: RunWorkspace) -> None:
        super().__init__(file, log)
        self.may_queue = shared.spec.consistency == "exclusive-lock"
        self._shared = shared
        self._checkout: Checkout | None = None

    async def _fill(self, about: dict[str, Any]) -> None:
        spec = self._shared.spec
        if self.state.checkout:
            checkout = await self._reattach(wait=math.inf)
        else:
            self._checkout = checkout = await self._shared.workspace.materialize(
                self.files,
                label=self._file.directory.name,
                consistency=spec.consistency,
                on_conflict=spec.on_conflict,
                conflict_root=spec.conflict_root,
                lock_ttl=spec.lock_ttl,
                wait=math.inf,
            )
        await self._update(checkout=checkout.id, is_synced=False)
        await self._record(about)

    async def sync(self) -> None:
        try:
            merged = await (await self._reattach(wait=0)).sync()
        except (WorkspaceError, OSError) as error:
            await self._note_failure("synced", error)
        else:
            await self._update(changes=_combined(self.state.changes, merged), merge_error=None)

    async def close(self, about: dict[str, Any] | None) -> None:
        if not self.state.awaits_sync:
            return
        await self.sync()
        try:
            if self._checkout:
                await self._checkout.close()
            if about:
                await self._record(about)
        except (WorkspaceError, OSError) as error:
            self._log.note(f"its record in the workspace is not complete: {error}")
        await self._update(is_synced=not self.state.merge_error)

    async def _reattach(self, wait: float) -> Checkout:
        self._checkout = self._checkout or await self._shared.workspace.reattach(
            self.files, str(self.state.checkout), wait=wait
        )
        return self._checkout

    async def _record(self, about: dict[str, Any]) -> None:
        record = {"format": RECORD_FORMAT, "checkpoint": self._shared.checkpoint, **about}
        path = f"/.runs/{self._shared.run_id}/{self._file.directory.name}.json"
        await self._shared.workspace.write(path, dumps(record) + b"\n")


def _combined(earlier: Merged | None, latest: Merged) -> Merged:
    """A conflict under `fail` settled nothing, so the later sync has met it again or got past."""
    if not earlier:
        return latest
    settled = [conflict for conflict in earlier.conflicts if conflict.resolution != "fail"]
    changed = tuple(sorted({*earlier.changed, *latest.changed}))
    return Merged(changed, (*settled, *latest.conflicts), latest.left_out)


class Folders:
    """Decides which kind of working folder each agent of a run gets."""

    def __init__(self, home: Path, store: Store, shared: RunWorkspace | None) -> None:
        self.shared = shared
        self._home, self._store = home, store
        self._merge_targets: dict[Path, Folder] = {}

    def for_agent(
        self,
        file: StateFile,
        log: Log,
        files: str | os.PathLike[str] | None,
        origin: Folder | None = None,
    ) -> WorkingFolder:
        """`files` is the option of that name, and `origin` the folder that a Task merges into."""
        if stored := file.state.folder.fork:
            origin = self.merge_target(Path(stored[0]))
        if origin:
            return ForkedFolder(file, log, origin, self._store)
        if isinstance(files, InPlace):
            return WorkingFolder(file, log, Path(files).resolve())
        if files is not None:
            return CopiedFolder(file, log, Path(files).absolute(), self._home)
        return WorkspaceFolder(file, log, self.shared) if self.shared else WorkingFolder(file, log)

    def merge_target(self, path: Path) -> Folder:
        """Tasks that merge into one folder share one object, and so its lock."""
        return self._merge_targets.setdefault(path, Folder(path))

    async def discard_forks(self) -> None:
        """Delete what merging the Tasks took, once all of them have ended."""
        await asyncio.to_thread(shutil.rmtree, self._store.path, ignore_errors=True)


@contextlib.asynccontextmanager
async def open_folders(
    run: LiveRun, home: Path, spec: WorkspaceSpec | None, *, had_agents: bool
) -> AsyncIterator[Folders]:
    """With a workspace, this takes in the user's edits and marks where the run begins."""
    async with contextlib.AsyncExitStack() as stack:
        shared = None
        if spec:
            workspace = await stack.enter_async_context(await open_workspace(spec.name, home=home))
            label = f"before-{run.id}"
            marked = await workspace.query("checkpoints", label, limit=1) if run.is_resumed else []
            if had_agents and not marked:
                raise SupervisorError(
                    f"run {run.id} did not begin in this workspace {spec.name!r}: "
                    "set SANDBANK_WORKSPACE_URL as it was then, and resume again"
                )
            taken = None
            if spec.files is not None:
                project = await project_folder(Path(spec.files), data_folder=home)
                taken = await workspace.take(project)
            checkpoint = marked[0]["id"] if marked else (await workspace.checkpoint(label)).id
            shared = RunWorkspace(spec, workspace, run.id, taken, checkpoint)
        yield Folders(home, Store(run.folder / "objects.git"), shared)
